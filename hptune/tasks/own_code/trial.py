"""What the function and the command task share: a trial's folder and state, kept at each report."""

import json
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hptune.artifacts.store import MANIFEST
from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.tasks.own_results import as_metrics
from hptune.tasks.protocol import Checkpoint, Recipe, Shelf
from hptune.training.events import Evaluation, TrialFailed

_STATE_FILE = "hptune-state.json"
_LARGEST_INLINE = 32_000


@dataclass
class Trial:
    """What an objective is given beside its parameters.

    Attributes:
        number: The trial's number, or None under `hptune train` with the defaults.
        seed: The seed to train with.
        epoch: The epochs already done: 0, unless the trial is being continued.
        state: JSON values, saved at each `yield`.
        directory: A folder whose files are saved at each `yield`.
    """

    number: int | None
    seed: int
    directory: Path
    epoch: int = 0
    state: dict[str, Any] = field(default_factory=dict)

    def __getattribute__(self, name: str) -> Any:
        if name == "epoch":
            vars(self)["_epoch_was_read"] = True
        return super().__getattribute__(name)


@dataclass(frozen=True)
class Report:
    result: Any
    saved: bool = True
    """Whether the trial's state and folder are at rest, and belong to this result."""
    final: bool = False
    """Whether it is the result of the whole run, not of one epoch."""


class OwnCodeTask:
    source: str

    def __init__(self, study: Study, data: None) -> None:
        self.study = study
        # The code finds its files in the same place whether it runs here, on a queue's worker or on a cluster.
        if study.folder.is_dir():
            os.chdir(study.folder)

    def reports(self, settings: Settings, trial: Trial) -> Generator[Report, None, None]:
        raise NotImplementedError

    def problems(self) -> Iterator[tuple[str, str]]:
        return iter(())

    def start(self, recipe: Recipe) -> "OwnCodeRun":
        return OwnCodeRun(self, recipe)

    def score(self, recipe: Recipe, weights: Path | None, split: str) -> dict[str, float]:
        raise NotImplementedError("own code scores its own weights")

    def convert(self, recipe: Recipe, weights: Path, to: Path) -> float:
        raise NotImplementedError("own code writes its own formats")


class OwnCodeRun:
    abandonable = suspendable = False

    def __init__(self, task: OwnCodeTask, recipe: Recipe) -> None:
        self._task, self._settings = task, recipe.settings
        self._trial = Trial(recipe.number, recipe.seed, Path(tempfile.mkdtemp(prefix="trial-")))
        self._directory = self._trial.directory
        self._done, self._saved = 0, False
        self.facts: dict[str, Any] = {}
        self.notices: list[str] = []

    @property
    def pausable(self) -> bool:
        # A function may save something at each epoch with no thought of being continued.
        return "_epoch_was_read" in vars(self._trial)

    def events(self) -> Generator[Evaluation, None, None]:
        task = self._task
        try:
            with closing(task.reports(self._settings, self._trial)) as reports:
                for report in reports:
                    metrics = as_metrics(report.result, task.study.metric.name, task.source)
                    self._done, self._saved = self._done + 1, report.saved
                    epoch = max(self._done, self._settings.get("epochs", 1)) if report.final else self._done
                    yield Evaluation(self._done, epoch, metrics, last=report.final)
                    self._trial.epoch = self._done
            if not self._done:
                raise TrialFailed(f"{task.source} ended without reporting a score")
        finally:
            shutil.rmtree(self._directory, ignore_errors=True)

    def keep(self, shelf: Shelf, model: bool, checkpoint: bool) -> tuple[str | None, Checkpoint | None]:
        files = self._saved and any(self._directory.iterdir())
        if not (files or (self._saved and self._trial.state)):
            return None, None
        state = self._state()
        if not files and len(state) < _LARGEST_INLINE:
            return None, {"state": state} if checkpoint else None
        if not (checkpoint or (model and files)):
            return None, None

        def write(folder: Path) -> None:
            shutil.copytree(self._directory, folder, ignore=_without_contents, dirs_exist_ok=True)
            (folder / _STATE_FILE).write_text(state)

        # One copy serves as both.
        key = shelf.put("epoch", write)
        return key if model and files else None, key if checkpoint else None

    def _state(self) -> str:
        try:
            text = json.dumps({"epoch": self._done, "state": self._trial.state})
        except (TypeError, ValueError) as error:
            raise TrialFailed(f"trial.state must hold JSON values ({error}); put the rest in trial.directory") from None
        if _has_other_keys(self._trial.state):
            raise TrialFailed("trial.state has a key that is not text, and would not come back the same; use str(key)")
        return text

    def resume(self, shelf: Shelf, checkpoint: Checkpoint) -> None:
        if isinstance(checkpoint, str):
            with shelf.store.reading(checkpoint) as folder:
                ignore = shutil.ignore_patterns(MANIFEST, _STATE_FILE)
                shutil.copytree(folder, self._directory, ignore=ignore, dirs_exist_ok=True)
                saved = json.loads((folder / _STATE_FILE).read_text())
        else:
            saved = json.loads(checkpoint["state"])
        self._trial.epoch = self._done = saved["epoch"]
        self._trial.state = saved["state"]


def _without_contents(folder: str, names: list[str]) -> list[str]:
    """Sockets, pipes and links to nothing."""
    return [name for name in names if not (Path(folder, name).is_file() or Path(folder, name).is_dir())]


def _has_other_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return any(not isinstance(key, str) or _has_other_keys(child) for key, child in value.items())
    return isinstance(value, list | tuple) and any(map(_has_other_keys, value))
