"""Finds the model that `predict` is to run: in a study, or in an export's folder."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hptune.api.export import base_folder, export_untuned, model_inputs
from hptune.api.trials import kept_model, stored_trial
from hptune.config import yaml_text
from hptune.config.schema import DataSpec
from hptune.core.errors import Damaged, HptuneError, InputError
from hptune.data import model_inputs as inputs_file
from hptune.data.loading import template_role
from hptune.data.model_inputs import ModelInputs, SavedModel
from hptune.data.templates import placeholders
from hptune.data.writers import SUFFIXES
from hptune.models.model_trust import FLAG_FIX, refuse_untrusted
from hptune.study import projects
from hptune.study.open import Target
from hptune.tasks.registry import TASKS

_NO_FOR_YES = {"1": "0", "1.0": "0.0", "true": "false", "yes": "no"}


def is_export(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (inputs_file.FILE, "config.json", "modules.json"))


def in_folder(folder: Path, trust_remote_code: bool) -> SavedModel:
    if (folder / "model.onnx").is_file():
        raise InputError("this is an ONNX export.", "Name the study, or an export without --format.", place=str(folder))
    if not trust_remote_code:
        refuse_untrusted(folder, FLAG_FIX)
    if (folder / inputs_file.FILE).is_file():
        return SavedModel(folder, ModelInputs.read(folder), trust_remote_code)
    fix = "Name its study instead, or export it again."
    if not (folder / "study.yaml").is_file():
        raise InputError("hptune did not export this model, so what it reads is not known.", fix, place=str(folder))
    try:
        return SavedModel(folder, _inputs_of_release_1(folder), trust_remote_code)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError("its study.yaml and config.json do not say what it reads.", fix, place=str(folder)) from None


def _inputs_of_release_1(folder: Path) -> ModelInputs:
    """Such an export has no file of inputs. Its study is read as plain values: opening it would run its loaders."""
    file = folder / "study.yaml"
    study, _ = yaml_text.parse(yaml_text.read_file(file, "a study file"), str(file))
    if not (task := TASKS.get(study["task"])) or not task.predictor:
        raise InputError("only your own code knows how to run this model.", place=str(folder))
    data = DataSpec.model_validate(study["data"])
    columns = {role: names for role, names in data.columns.items() if names is not None}
    roles = (
        {"anchor", "positive"}
        if data.beir
        else {*columns, *filter(None, [data.template and template_role(task.shapes)])}
    )
    shapes, classes = list(task.shapes), list[str]()
    if task.name == "classification":
        target, labels, classes = _outputs(json.loads((folder / "config.json").read_bytes()))
        shapes = [shape for shape in shapes if (shape.target, shape.labels) == (target, labels)]
    shape = min((shape for shape in shapes if roles <= set(shape.roles)), key=lambda shape: len(shape.roles))
    positions = [name for name in (*data.named_columns, *placeholders(data.template or "")) if isinstance(name, int)]
    return ModelInputs(
        task=task.name,
        shape=shape.name if roles & set(shape.texts) else "",
        texts=list(shape.texts),
        target=shape.target,
        labels=shape.labels,
        classes=classes,
        columns=columns,
        template=data.template,
        width=max(positions) + 1 if positions and shape.target in columns else 0,
        layout="table" if columns or Path(data.train or "").suffix in SUFFIXES else "labelled lines",
        chat_template=study.get("params", {}).get("chat_template") is True,
    )


def _outputs(config: dict[str, Any]) -> tuple[str, str, list[str]]:
    """A classifier's target, its kind of labels and its classes."""
    names = list(config["id2label"].values())
    if names == ["score"]:
        return "score", "class", []
    if len(names) == 1 and (no := _NO_FOR_YES.get((yes := names[0]).lower())):
        return "label", "class", [no.upper() if yes.isupper() else no.title() if yes.istitle() else no, yes]
    return "label", "set" if config["problem_type"] == "multi_label_classification" else "class", names


@contextmanager
def in_study(target: Target, weights: str, trust_remote_code: bool = False) -> Iterator[SavedModel]:
    numbered = re.fullmatch(r"trial:(\d+)", weights)
    is_folder = not numbered and weights not in ("best", "pretrained")
    with target.database() as database:
        record = target.record(database)
        trial = stored_trial(database, record, int(numbered[1]) if numbered else None)
        project = projects.project_document(record, database.file).folder
    if not (inputs := model_inputs(target, record, trial)):
        raise InputError(
            f"predict covers the built-in tasks on text, and not {record.identity['task']}.", "Use `hptune export`."
        )
    as_run = record.definition["as_run"]
    is_trusted = trust_remote_code or bool(as_run.get("trust_remote_code"))
    saved = SavedModel(Path(), inputs, is_trusted, as_run.get("fast_path") is not False)
    if is_folder:
        if not (folder := Path(weights).expanduser().absolute()).is_dir():
            fix = "Use best, pretrained, trial:N or a model's folder."
            raise InputError("no such folder.", fix, place=f"--weights {weights}")
        if not is_trusted:
            refuse_untrusted(folder, FLAG_FIX)
        yield replace(saved, folder=folder, base_folder=base_folder(target, trial, project))
    elif weights == "pretrained":
        with tempfile.TemporaryDirectory(prefix="hptune-") as scratch:
            export_untuned(target, Path(scratch, "untuned"))
            yield replace(saved, folder=Path(scratch, "untuned"))
    else:
        try:
            with target.store(record).reading(kept_model(record, trial)) as folder:
                yield replace(saved, folder=folder, base_folder=base_folder(target, trial, project))
        except Damaged as error:
            raise HptuneError(
                f"{error}.", f"`hptune train STUDY --trial {trial.number}` makes the model again."
            ) from None
