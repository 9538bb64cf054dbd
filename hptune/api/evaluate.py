"""Scores weights on a study's data."""

import re
from pathlib import Path
from typing import Any

from hptune.api.trials import kept_model, stored_trial
from hptune.core.errors import InputError
from hptune.core.protocols import RunConfig
from hptune.storage import catalog, queries
from hptune.study.open import Target, as_stored, with_stored_revision
from hptune.tracking.progress import Progress
from hptune.worker.child_process import Child
from hptune.worker.messages import Score
from hptune.worker.screening import screened


def evaluate(target: Target, weights: str = "best", split: str = "validation") -> dict[str, Any]:
    study, data = target.open()
    if data is None:
        raise InputError("Only your own code knows how to score its weights.", "`hptune train` runs it again.")
    if split not in data.splits:
        cause = "this study has no such split."
        raise InputError(cause, f"Use one of: {', '.join(data.splits)}.", place=f"--split {split}")
    if data.shapes[split].name != data.shapes["validation"].name:
        cause = f"{data.shapes[split].name} do not give {study.metric.name}."
        raise InputError(cause, "Use validation.", place=f"--split {split}")
    numbered = re.fullmatch(r"trial:(\d+)", weights)
    stored, folder, trial = None, None, None
    with target.database() as database:
        if numbered or weights == "best":
            record = target.record(database)
            trial = stored_trial(database, record, int(numbered[1]) if numbered else None)
            stored, study = (target.store(record), kept_model(record, trial)), as_stored(study, record)
        elif weights == "pretrained":
            found = catalog.find(database, target.name)
            trial = database.read(lambda tx: queries.standing(tx, found)).best if found else None
            study = as_stored(study, found)
        elif not (folder := Path(weights).expanduser().absolute()).is_dir():
            cause = "no such folder."
            raise InputError(cause, "Use best, pretrained, trial:N or a model's folder.", place=f"--weights {weights}")
        else:
            study = with_stored_revision(study, catalog.find(database, target.name))
    with Progress() as progress, Child(study, data) as child:
        if weights == "pretrained":
            study = screened(study, data, child, progress)
        params = trial.params if trial else {}
        settings = study.space.assign(lambda b: params.get(b.name, (*b.default, b.domain.fallback)[0]))
        metrics = child.ask(Score(RunConfig(settings, study.spec.search.seed), split, stored, folder))
    name = study.metric.name
    return {"weights": weights, "split": split, "metric": name, "value": metrics[name], "metrics": dict(metrics)}
