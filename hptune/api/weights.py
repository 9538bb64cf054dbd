"""Trains once, scores weights and exports them."""

import re
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

from hptune.api.target import Target
from hptune.artifacts.store import MANIFEST, ArtifactStore, Damaged
from hptune.config.errors import HptuneError, InputError
from hptune.config.study_keys import TASKS
from hptune.objective import recipe_of
from hptune.reporting.model_card import fixed_study, model_card
from hptune.reporting.status import status
from hptune.runner.messages import Convert, Inspect, Open, Score
from hptune.runner.process import Child
from hptune.search import catalog, queries
from hptune.search.database import Database
from hptune.search.records import StudyRecord, TrialRecord, trial_subject
from hptune.tasks.protocol import Recipe
from hptune.tracking.progress import Progress
from hptune.workers.preparing import identify, refuse_changes
from hptune.workers.single import train_once


def _trial(database: Database, record: StudyRecord, number: int | None) -> TrialRecord:
    """The trial with this number, or else the best."""
    if number is None:
        if best := database.read(lambda tx: queries.standing(tx, record)).best:
            return best
        within = " within search.constraints" * bool(record.goals.bounds)
        raise InputError(
            f"No trial of {record.name} has completed{within}, so there is no best model. Run the study on."
        )
    if trial := database.read(lambda tx: queries.trial(tx, record, number)):
        return trial
    raise InputError(f"The study {record.name} has no trial {number}. `hptune trials` lists them.")


def _kept_model(record: StudyRecord, trial: TrialRecord) -> str:
    if trial.model is None and "data.train" not in record.identity:
        raise InputError(
            f"Trial {trial.number} has no kept files. Only what code saves in the trial's directory is kept."
        )
    if trial.model is None:
        raise InputError(
            f"The weights of trial {trial.number} ({trial.state}) are not kept: only those of the best few and of the "
            f"defaults are. `hptune train STUDY --trial {trial.number}` makes them again."
        )
    return trial.model


def train(target: Target, number: int | None = None) -> dict[str, Any]:
    """One training outside the search: the defaults, or a trial again."""

    study, data = target.prepare()
    recipe, recorded = Recipe(study.space.defaults(), study.spec.search.seed), None
    with target.database() as database:
        record = catalog.find(database, target.name) if number is None else target.record(database)
        if record and number is not None:
            refuse_changes(record, identify(study, data), study)
            trial = _trial(database, record, number)
            recipe, recorded = (
                recipe_of(trial, study),
                {"state": trial.state, "value": trial.value, "epochs": trial.epochs},
            )
    store = target.store(record) if record else ArtifactStore((target.output(),))
    with Progress() as display, Child(Open(study, data)) as child:
        display.metric = study.metric.name
        for notice in data.notices if data else ():
            display.notice(notice)
        display.activity("Checking the study")
        child.ask(Inspect())
        result = train_once(study, recipe, child, store, time.strftime("train-%Y%m%d-%H%M%S"), display)
    return {"name": target.name, "trial": number, "recorded": recorded, "metric": study.metric.name, **result}


def evaluate(target: Target, weights: str = "best", split: str = "validation") -> dict[str, Any]:

    study, data = target.prepare()
    if data is None:
        raise InputError("Only your own code knows how to score its weights. `hptune train` runs it again.")
    if split not in data.splits:
        raise InputError(f"--split {split}: this study has no such split. Use one of: {', '.join(data.splits)}.")
    if data.shapes[split].name != data.shapes["validation"].name:
        raise InputError(f"--split {split}: {data.shapes[split].name} do not give {study.metric.name}. Use validation.")
    numbered = re.fullmatch(r"trial:(\d+)", weights)
    stored, folder, trial = None, None, None
    with target.database() as database:
        if numbered or weights == "best":
            record = target.record(database)
            trial = _trial(database, record, int(numbered[1]) if numbered else None)
            stored = (target.store(record), _kept_model(record, trial))
        elif weights == "pretrained":
            found = catalog.find(database, target.name)
            trial = database.read(lambda tx: queries.standing(tx, found)).best if found else None
        elif not (folder := Path(weights).expanduser().absolute()).is_dir():
            raise InputError(f"--weights {weights}: no such folder. Use best, pretrained, trial:N or a model's folder.")
    known = trial.params if trial else {}
    settings = study.space.assign(lambda branch: known.get(branch.name, (*branch.default, branch.domain.fallback)[0]))
    with Child(Open(study, data)) as child:
        metrics = child.ask(Score(Recipe(settings, study.spec.search.seed), split, stored, folder))
    name = study.metric.name
    return {"weights": weights, "split": split, "metric": name, "value": metrics[name], "metrics": dict(metrics)}


def export(target: Target, to: Path, number: int | None = None, format: str = "hf") -> dict[str, Any]:
    """Writes a kept model to a folder that appears whole or not at all."""
    with target.database() as database:
        record = target.record(database)
        trial = _trial(database, record, number)
        standing = status(database, record, target.store(record))
        scores = database.read(lambda tx: queries.standing(tx, record)).scores
    test = scores.get((trial_subject(trial.number), "test"), {}).get(record.metric.name)
    home = Path(record.definition["folder"])
    home = home if home.is_dir() else target.document.folder
    papers = {
        "README.md": model_card(record, trial, standing, test, home),
        "study.yaml": fixed_study(record, trial, home),
    }
    result: dict[str, Any] = {"trial": trial.number, "metric": record.metric.name, "value": trial.value}
    result["notes"] = [f"It is {trial.reason}."] if trial.reason else []
    if not home.is_dir():
        result["notes"].append(f"The study's folder {home} is not here. Set `folder` in study.yaml before training.")
    key, to = _kept_model(record, trial), to.expanduser().absolute()
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} exists and is not an empty folder, and hptune overwrites nothing. Choose another --to.")
    scratch = to.with_name(f".{to.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with target.store(record).reading(key) as folder:
            if format == "onnx":
                result["difference"] = _convert(target, trial, folder, scratch)
            else:
                shutil.copytree(folder, scratch, ignore=shutil.ignore_patterns(MANIFEST))
        for name, text in papers.items():
            # A user's own code may have saved a file of that name.
            (scratch / (f"hptune-{name}" if (scratch / name).exists() else name)).write_text(text, "utf-8")
        scratch.rename(to)
    except Damaged as error:
        raise HptuneError(f"{error}. `hptune train STUDY --trial {trial.number}` makes the model again.") from None
    except OSError as error:
        raise HptuneError(f"{to}: cannot write the export: {error.strerror or error}. Choose another --to.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return {**result, "folder": str(to)}


def _convert(target: Target, trial: TrialRecord, weights: Path, to: Path) -> float:
    study, data = target.prepare()
    if "onnx" not in study.task.formats:
        able = ", ".join(name for name, task in TASKS.items() if "onnx" in task.formats)
        raise InputError(f"--format onnx covers these tasks: {able}. For {study.task.name}, leave --format out.")
    with Child(Open(study, data)) as child:
        return child.ask(Convert(recipe_of(trial, study), weights, to))
