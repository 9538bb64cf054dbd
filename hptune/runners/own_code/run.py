"""What the function and the command task share: a trial's folder and state, kept at each report."""

import json
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.core.errors import BadParameter, CannotResume, TrialFailed
from hptune.core.events import Checkpoint, Evaluation, Finished
from hptune.core.facts import RunFacts
from hptune.core.files import STATE_FILE, copy_files
from hptune.core.protocols import Artifacts, RunConfig
from hptune.runners.hf_trainer.in_process import with_trainer_reports
from hptune.runners.hf_trainer.link import TrainerReport
from hptune.runners.hf_trainer.progress import STORED_FOLDER, TrainerProgress
from hptune.runners.own_code.final_files import Listing, keep_final_files, listing
from hptune.runners.own_code.resuming import RestoredFiles, RestoredState
from hptune.runners.user_calls import as_metrics, work_in

_MAX_INLINE_STATE = 32_000


class OwnCodeTrial:
    """What an objective is given beside its parameters.

    Attributes:
        number: The trial's number, or None under `hptune train` with the defaults.
        seed: The seed to train with.
        epoch: The epochs already done: 0, unless the trial is being continued.
        state: JSON values, saved at each `yield`.
        directory: A folder whose files are saved at each `yield`.
    """

    def __init__(self, number: int | None, seed: int, directory: Path) -> None:
        self.number, self.seed, self.directory = number, seed, directory
        self.state: dict[str, Any] = {}
        self._epoch, self._epoch_was_read = 0, False

    @property
    def epoch(self) -> int:
        self._epoch_was_read = True
        return self._epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        self._epoch = value

    def __repr__(self) -> str:
        return f"Trial(number={self.number}, seed={self.seed}, directory={self.directory!r}, epoch={self._epoch})"


@dataclass(frozen=True)
class Report:
    result: Any
    saved: bool = True
    """Whether the code has finished writing its state and files for this result."""
    final: bool = False
    """Whether it is the result of the whole run, not of one epoch."""
    from_trainer: bool = False


class OwnCodeTask:
    source: str
    epoch_name: str
    """What the code reads to learn how many epochs are done."""
    runs_in_process = True

    def __init__(self, study: Study, data: None) -> None:
        self.study = study
        self.ignores_checkpoints = False
        """Set once a resumed run has ignored its checkpoint, so that no further trial is paused."""
        work_in(study.folder)

    def reports(self, settings: Settings, trial: OwnCodeTrial) -> Generator[Report | TrainerReport, None, None]:
        raise NotImplementedError

    def reads_epoch(self, trial: OwnCodeTrial) -> bool:
        return trial._epoch_was_read

    def problems(self) -> Iterator[BadParameter]:
        return iter(())

    def start(self, config: RunConfig) -> "OwnCodeRun":
        return OwnCodeRun(self, config)


class OwnCodeRun:
    abandonable = suspendable = False

    def __init__(self, task: OwnCodeTask, config: RunConfig) -> None:
        self._task, self._settings = task, config.settings
        self._directory = Path(tempfile.mkdtemp(prefix="trial-"))
        self._trial = OwnCodeTrial(config.number, config.seed, self._directory)
        self._trainer = TrainerProgress(task.study, self._directory)
        self._done, self._saved, self._from_trainer = 0, False, False
        self._last_saved: Listing = {}
        self._first_metrics: dict[str, float] | None = None
        self._last_metrics: dict[str, float] | None = None
        self._resumed_at = 0
        self._restored: tuple[RestoredState, RestoredFiles] | None = None
        self.facts: RunFacts = {}
        self.notices: list[str] = []

    @property
    def pausable(self) -> bool:
        # A function may save something at each epoch without being able to resume.
        can_resume = self._trainer.resumable if self._from_trainer else self._trial._epoch_was_read
        return can_resume and not self._task.ignores_checkpoints

    def _reports(self) -> Generator[Report, None, None]:
        """The code's own reports, and those of `hptune.TrainerCallback`."""
        task, trainer = self._task, self._trainer
        reports = task.reports(self._settings, self._trial)
        if task.runs_in_process:
            reports = with_trainer_reports(reports, trainer.folder)
        with closing(reports):
            for report in reports:
                if isinstance(report, TrainerReport):
                    try:
                        metrics = trainer.accept(report, resumed=self._resumed_at > 0)
                    except CannotResume:
                        task.ignores_checkpoints = True
                        raise
                    if metrics:
                        yield Report(metrics, from_trainer=True)
                elif report.final and trainer.scores:
                    trainer.check_returned(report.result, task.source)
                else:
                    yield report
        if not self._done and (metrics := trainer.final_metrics()):
            yield Report(metrics, final=True)

    def events(self) -> Generator[Evaluation, None, None]:
        task = self._task
        with closing(self._reports()) as reports:
            for report in reports:
                metrics = as_metrics(report.result, task.study.metric.name, task.source)
                if self._resumed_at and not (report.final or report.from_trainer):
                    self._check_that_it_continued(metrics)
                self._done, self._saved, self._last_metrics = self._done + 1, report.saved, metrics
                self._from_trainer = report.from_trainer
                if self._done == 1:
                    self._first_metrics = metrics
                epoch = max(self._done, self._settings.get("epochs", 1)) if report.final else self._done
                yield Evaluation(self._done, epoch, metrics, last=report.final)
                self._trial.epoch = self._done
        if not self._done:
            raise TrialFailed(f"{task.source} ended without reporting a score")

    def finish(self, artifacts: Artifacts | None, best_model: str | None, best_step: int | None) -> Finished:
        if artifacts is None:
            return Finished()
        return keep_final_files(self._directory, self._last_saved, artifacts, best_model, best_step == self._done)

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
        self._trainer.close()

    def _check_that_it_continued(self, metrics: dict[str, float]) -> None:
        """Raises rather than let a first epoch be recorded as a later one. Starting over is always safe."""
        task, reads_epoch = self._task, self._task.reads_epoch(self._trial)
        advice = f"To be continued, it must begin after {task.epoch_name}"
        if self._restored:
            (state, files), self._restored = self._restored, None
            if not (files.were_read() or state.was_read or reads_epoch):
                task.ignores_checkpoints = True
                raise CannotResume(f"{task.source} did not read its checkpoint. {advice}")
            if metrics == self._first_metrics and metrics != self._last_metrics:
                raise CannotResume(f"{task.source} reported its first epoch again. {advice}")
        if not reads_epoch and self._done == self._settings.get("epochs"):
            raise CannotResume(f"{task.source} went on past its {self._done} epochs when it was resumed. {advice}")

    def save(self, artifacts: Artifacts, model: bool, checkpoint: bool) -> tuple[str | None, Checkpoint | None]:
        if not self._saved:
            return None, None
        self._last_saved = listing(self._directory)
        if self._from_trainer:
            return self._save_trainer(artifacts, model, checkpoint and self.pausable)
        files = any(self._directory.iterdir())
        if not (files or self._trial.state):
            return None, None
        state = self._state()
        if not files and len(state) < _MAX_INLINE_STATE:
            return None, {"state": state} if checkpoint else None
        if not (checkpoint or (model and files)):
            return None, None

        def write(folder: Path) -> None:
            copy_files(self._directory, folder)
            if checkpoint:
                (folder / STATE_FILE).write_text(state)

        # One copy serves as both.
        key = artifacts.put("epoch", write)
        return key if model and files else None, key if checkpoint else None

    def _save_trainer(self, artifacts: Artifacts, model: bool, checkpoint: bool) -> tuple[str | None, str | None]:
        """Two folders, so that an export holds no optimizer state."""

        def write_checkpoint(folder: Path) -> None:
            copy_files(self._directory, folder, without=self._trainer.model_names)
            self._trainer.save(folder)
            (folder / STATE_FILE).write_text(self._state())

        model_key = artifacts.put("model", lambda folder: copy_files(self._directory, folder)) if model else None
        return model_key, artifacts.put("checkpoint", write_checkpoint) if checkpoint else None

    def _state(self) -> str:
        try:
            reports = {"first": self._first_metrics, "last": self._last_metrics}
            text = json.dumps({"epoch": self._done, "state": self._trial.state, **reports})
        except (TypeError, ValueError) as error:
            raise TrialFailed(f"trial.state must hold JSON values ({error}); put the rest in trial.directory") from None
        if _has_non_text_keys(self._trial.state):
            raise TrialFailed("trial.state has a key that is not text, and would not come back the same; use str(key)")
        return text

    def resume(self, artifacts: Artifacts, checkpoint: Checkpoint) -> None:
        if isinstance(checkpoint, str):
            with artifacts.reading(checkpoint) as folder:
                copy_files(folder, self._directory, without=[STORED_FOLDER])
                self._trainer.restore(folder)
                saved = json.loads((folder / STATE_FILE).read_text())
        else:
            saved = json.loads(checkpoint["state"])
        self._trial.epoch = self._done = self._resumed_at = saved["epoch"]
        self._first_metrics, self._last_metrics = saved.get("first"), saved.get("last")
        self._trial.state = state = RestoredState(saved["state"])
        self._restored = state, RestoredFiles(self._directory)
        self._last_saved = listing(self._directory)


def _has_non_text_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return any(not isinstance(key, str) or _has_non_text_keys(child) for key, child in value.items())
    return isinstance(value, list | tuple) and any(map(_has_non_text_keys, value))
