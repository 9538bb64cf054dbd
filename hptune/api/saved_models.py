"""Finds the model that `predict` is to run: in a study, or in an export's folder."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from hptune.api.export import base_folder, export_untuned, model_inputs
from hptune.api.trials import kept_model, stored_trial
from hptune.core.errors import Damaged, HptuneError, InputError
from hptune.data import model_inputs as inputs_file
from hptune.data.model_inputs import ModelInputs, SavedModel
from hptune.study import projects
from hptune.study.open import Target


def is_export(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (inputs_file.FILE, "config.json", "modules.json"))


def in_folder(folder: Path, trust_remote_code: bool) -> SavedModel:
    if (folder / "model.onnx").is_file():
        raise InputError("this is an ONNX export.", "Name the study, or an export without --format.", place=str(folder))
    if (folder / inputs_file.FILE).is_file():
        return SavedModel(folder, ModelInputs.read(folder), trust_remote_code)
    fix = "Name its study instead, or export it again."
    if not (folder / "study.yaml").is_file():
        raise InputError("hptune did not export this model, so what it reads is not known.", fix, place=str(folder))
    # An export of release 1 says what it reads only through the study that trained it.
    try:
        study, data = Target.of(folder / "study.yaml").open()
    except InputError as error:
        cause = f"this export does not say what it reads, and its study does not open ({error.problems[0].cause})"
        raise InputError(cause, fix, place=str(folder)) from None
    if not data or not study.spec.data:
        raise InputError("only your own code knows how to run this model.", place=str(folder))
    return SavedModel(folder, ModelInputs.of(study.spec.task, study.spec.data, data), trust_remote_code)


@contextmanager
def in_study(target: Target, weights: str) -> Iterator[SavedModel]:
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
    saved = SavedModel(Path(), inputs, bool(as_run.get("trust_remote_code")), as_run.get("fast_path") is not False)
    if is_folder:
        if not (folder := Path(weights).expanduser().absolute()).is_dir():
            fix = "Use best, pretrained, trial:N or a model's folder."
            raise InputError("no such folder.", fix, place=f"--weights {weights}")
        yield replace(saved, folder=folder)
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
