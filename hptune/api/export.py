"""Writes a kept model to a folder, ready to load without hptune."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hptune.api.trials import kept_model, stored_trial
from hptune.config.paths import model_folder
from hptune.core.errors import Damaged, HptuneError, InputError, one_line
from hptune.core.files import ADAPTER_CONFIG, ADAPTER_FOLDER, copy_files, is_adapter
from hptune.core.isolation import call_in_new_process
from hptune.core.user_code import load_object
from hptune.data.model_inputs import ModelInputs
from hptune.reporting.model_card import fixed_study, model_card, untuned_card, weights_notes
from hptune.reporting.status import status
from hptune.search.records import TrialRecord, trial_subject
from hptune.storage import queries
from hptune.storage.catalog import StudyRecord
from hptune.storage.staging import staged
from hptune.study import projects
from hptune.study.identity import refuse_changes
from hptune.study.open import Target, as_stored
from hptune.tasks.base import Study, StudyData
from hptune.tasks.registry import TASKS
from hptune.worker.child_process import Child
from hptune.worker.messages import Convert, SaveUntuned, run_config


def export(target: Target, to: Path, number: int | None = None, format: str = "hf") -> dict[str, Any]:
    """The folder appears whole or not at all."""
    with target.database() as database:
        record = target.record(database)
        trial = stored_trial(database, record, number)
        study_status = status(database, record, target.store(record))
        scores = database.read(lambda tx: queries.standing(tx, record)).scores
    test = scores.get((trial_subject(trial.number), "test"), {}).get(record.metric.name)
    project = projects.project_document(record, database.file).folder
    project = project if project.is_dir() else target.document.folder
    documents = {
        "README.md": model_card(record, trial, study_status, test, project, as_adapter=format == "adapter"),
        "study.yaml": fixed_study(record, trial, project),
    }
    result: dict[str, Any] = {"trial": trial.number, "metric": record.metric.name, "value": trial.value}
    result["notes"] = [f"It is {trial.reason}."] if trial.reason and not trial.feasible else []
    result["notes"] += weights_notes(trial)
    if not project.is_dir():
        result["notes"].append(f"The study's folder {project} is not here. Set `folder` in study.yaml before training.")
    key = kept_model(record, trial)
    try:
        with _new_folder(to) as staging, target.store(record).reading(key) as folder:
            if format == "onnx":
                study, data = _open(target, record, format)
                with Child(study, data) as child:
                    result["difference"] = child.ask(Convert(run_config(trial, study), folder, staging))
            elif format == "adapter":
                _copy_adapter(folder, staging, trial, base_folder(target, trial, project))
            elif is_adapter(folder):
                call_in_new_process(key, _merge, folder, staging, base_folder(target, trial, project))
            else:
                copy_files(folder, staging, [ADAPTER_FOLDER] if is_adapter(folder / ADAPTER_FOLDER) else [])
            _write_inputs(target, record, trial, staging)
            for name, text in documents.items():
                # A user's own code may have saved a file of that name.
                (staging / (f"hptune-{name}" if (staging / name).exists() else name)).write_text(text, "utf-8")
    except Damaged as error:
        raise HptuneError(f"{error}.", f"`hptune train STUDY --trial {trial.number}` makes the model again.") from None
    return {**result, "folder": str(to.expanduser().absolute())}


def model_inputs(target: Target, record: StudyRecord, trial: TrialRecord) -> ModelInputs | None:
    """None for a task without `predict`. A study of release 1 did not store them, so its data is read."""
    if not (task := TASKS.get(record.identity["task"])) or not task.predictor:
        return None
    if stored := record.definition.get("inputs"):
        inputs = ModelInputs.from_json(stored)
    else:
        study, data = target.open()
        assert study.spec.data and data
        inputs = ModelInputs.of(task.name, study.spec.data, data)
    return replace(inputs, chat_template=bool(trial.settings.get("chat_template")))


def _write_inputs(target: Target, record: StudyRecord, trial: TrialRecord, folder: Path) -> None:
    # A model can be exported after its data has gone.
    with suppress(InputError):
        if inputs := model_inputs(target, record, trial):
            inputs.write(folder)


def base_folder(target: Target, trial: TrialRecord, project: Path) -> Path | None:
    """Where the trial's base model is now, if it is a folder. A fixed path may have moved since the trial ran."""
    params = target.document.values.get("params") or {}
    written = params.get("model") if "model" not in trial.params else None
    if isinstance(written, str) and "${" not in written:
        return model_folder(written, target.document.folder)
    return model_folder(trial.settings.get("model"), project)


def _merge(folder: Path, to: Path, base: Path | None) -> None:
    """Runs in a process of its own, because it imports torch. It needs none of the study's data."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        load_object("hptune.tasks.lora_adapter:merge", None)(folder, to, base)
    except HptuneError:
        raise
    except Exception as error:
        raise HptuneError(f"cannot write the merged model ({one_line(error)}).", "Choose another --to.") from None


def _copy_adapter(folder: Path, to: Path, trial: TrialRecord, base: Path | None) -> None:
    if is_adapter(folder):
        copy_files(folder, to)
    elif is_adapter(folder / ADAPTER_FOLDER):
        merged = [path.name for path in folder.glob("model*.safetensors*")]
        copy_files(folder, to, [*merged, "config.json", "language_model", ADAPTER_FOLDER])
        copy_files(folder / ADAPTER_FOLDER, to)
    else:
        raise _no_adapter(trial)
    config = json.loads((to / ADAPTER_CONFIG).read_text())
    recorded = Path(config["base_model_name_or_path"])
    if recorded.is_absolute() and not recorded.is_dir() and base and base.is_dir():
        (to / ADAPTER_CONFIG).write_text(json.dumps({**config, "base_model_name_or_path": str(base)}, indent=2))


def _no_adapter(trial: TrialRecord) -> InputError:
    fix = "Leave --format out to export the whole model."
    if "total_steps" not in trial.facts or trial.settings.get("adaptation") != "lora":
        cause = f"trial {trial.number} was not trained with hptune's `adaptation: lora`."
    elif reason := trial.facts.get("no_adapter"):
        cause = f"trial {trial.number} cannot be written as an adapter, because {reason}."
    else:
        cause = f"an earlier release merged trial {trial.number}'s adapter into its model, and kept only that."
        fix = f"`hptune train STUDY --trial {trial.number}` makes it again, in the model's folder `{ADAPTER_FOLDER}`."
    return InputError(cause, fix, place="--format adapter")


def export_untuned(target: Target, to: Path, format: str = "hf") -> dict[str, Any]:
    """The model that the best trial started from, with the study's prompts, length limit and probe."""
    with target.database() as database:
        record = target.record(database)
        best = stored_trial(database, record, None)
        verdict = status(database, record, target.store(record))["verdict"]
    study, data = _open(target, record, format)
    refuse_changes(record, study, data)
    if not study.task.has_base_model or best.facts.get("from_scratch"):
        raise InputError("this study starts from no pretrained model.", "Leave it out.", place="--weights pretrained")
    config, scores = run_config(best, study), verdict["untuned"] or {"validation": None}
    result = {"trial": None, "metric": record.metric.name, "value": scores["validation"], "notes": []}
    with _new_folder(to) as staging, Child(study, data) as child, tempfile.TemporaryDirectory() as weights:
        child.ask(SaveUntuned(config, Path(weights) if format == "onnx" else staging))
        if format == "onnx":
            result["difference"] = child.ask(Convert(config, Path(weights), staging))
        _write_inputs(target, record, best, staging)
        (staging / "README.md").write_text(untuned_card(record, best.settings, scores), "utf-8")
    return {**result, "folder": str(to.expanduser().absolute())}


@contextmanager
def _new_folder(to: Path) -> Iterator[Path]:
    to = to.expanduser().absolute()
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        cause = f"{to} exists and is not an empty folder, and hptune overwrites nothing."
        raise InputError(cause, "Choose another --to.")
    try:
        with staged(to) as staging:
            yield staging
    except OSError as error:
        cause = f"cannot write the export: {error.strerror or error}."
        raise HptuneError(cause, "Choose another --to.", place=str(to)) from None


def _open(target: Target, record: StudyRecord, format: str) -> tuple[Study, StudyData]:
    study, data = target.open()
    if format == "onnx" and format not in study.task.formats:
        tasks = ", ".join(name for name, task in TASKS.items() if "onnx" in task.formats)
        raise InputError(f"--format onnx covers these tasks: {tasks}.", f"For {study.task.name}, leave --format out.")
    return as_stored(study, record), data
