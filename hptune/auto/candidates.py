"""What `model: auto` and a known base model add to a study file's parameters."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hptune.auto import base_models
from hptune.auto.base_models import AUTO, BaseModel
from hptune.auto.planning import by_model
from hptune.config.paths import model_folder
from hptune.config.schema import StudySpec
from hptune.config.space import Space
from hptune.config.study import Study, StudyData
from hptune.core.errors import Problem
from hptune.data.language import guess_language
from hptune.data.shapes import DataTraits
from hptune.models.model_trust import KEY_FIX, why_untrusted
from hptune.tasks.base import TaskSpec

_LANGUAGE_SAMPLE = 500


def asks_for_auto(spec: StudySpec, folder: Path) -> bool:
    """A folder named `auto` stays a folder."""
    return (spec.params or {}).get("model") in (AUTO, {"value": AUTO}) and not model_folder(AUTO, folder)


def auto_problems(study: Study) -> Iterator[Problem]:
    spec, task, place = study.spec, study.task, study.document.place
    if task.has_base_model and not task.has_auto_model and asks_for_auto(spec, study.folder):
        cause = f"params.model cannot be auto for the {task.name} task."
        yield Problem(place("params", "model"), cause, "Name a model, or remove it to use the default.")
    elif spec.search.models and not study.recipe:
        cause = "search.models lists the candidates of `model: auto`, which this study does not use."
        yield Problem(place("search", "models"), cause, "Set params.model to auto, or remove the list.")
    for name in spec.search.models:
        if (folder := model_folder(name, study.folder)) and not folder.is_dir():
            cause = f"search.models names the folder {folder}, which does not exist."
            yield Problem(place("search", "models"), cause, "Check the path.")
        elif folder and not spec.trust_remote_code and (reason := why_untrusted(folder)):
            yield Problem(place("search", "models"), f"search.models names {name}, where {reason}.", KEY_FIX)


def candidates(study: Study, data: StudyData) -> list[BaseModel]:
    assert study.recipe and data
    if study.spec.search.models:
        return list(map(BaseModel, dict.fromkeys(study.spec.search.models)))
    rows = data.splits["train"]
    sample = rows.take(np.unique(np.linspace(0, len(rows) - 1, _LANGUAGE_SAMPLE).astype(int)))
    columns = [sample[role].to_pylist() for role in data.shapes["train"].texts]
    if data.shapes["train"].texts == ("tokens",):
        columns = [[" ".join(json.loads(cell)) for cell in columns[0]]]
    texts = [" ".join(text[:150] for text in row) for row in zip(*columns, strict=True)]
    return base_models.candidates(study.recipe.use, guess_language(texts))


def model_defaults(task: TaskSpec, space: Space, data: DataTraits, written: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the space's base models are known to need, as `params` would say them."""
    if not task.has_base_model:
        return {}
    models = [str(model) for branch in space.branches if branch.name == "model" for model in branch.domain]
    params = by_model({model: task.model_defaults(model, data) for model in models})
    return {name: entries for name, entries in params.items() if name not in written}
