"""What the optuna task does with the callback's reports: it passes them to the trial, and keeps a model."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from hptune.config.study import Study
from hptune.runners.hf_trainer.checkpoints import link_model, model_files
from hptune.runners.hf_trainer.link import Link, TrainerFolder, TrainerReport, listening
from hptune.runners.hf_trainer.scores import require_one_training, study_metrics
from hptune.runners.objective.trial import ObjectiveTrial


class TrainerPruned(BaseException):
    """Ends the objective. Its `except Exception` must not take this for a failed training."""


class ObjectiveTrainer:
    def __init__(self, study: Study, trial: ObjectiveTrial) -> None:
        self._study, self._trial = study, trial
        self._folder = TrainerFolder(trial.directory)
        self._best_model = self._folder.path / "best"
        self._best_score: float | None = None
        self._latest: TrainerReport | None = None
        self._evaluations = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        try:
            with listening(Link(self._folder, self._accept)):
                yield
        finally:
            shutil.rmtree(self._folder.path, ignore_errors=True)

    def _accept(self, report: TrainerReport) -> None:
        require_one_training(report, self._latest)
        self._latest = report
        # Optuna takes no reports in a study with several objectives.
        if report.after_training or len(self._study.goals.metrics) > 1:
            return
        metric = self._study.metric
        score = study_metrics(report, self._study, may_infer=True)[metric.name]
        is_best = self._best_score is None or metric.better(score, self._best_score)
        if is_best and report.checkpoint and not math.isnan(score):
            self._best_score = score
            link_model(self._folder.path / report.checkpoint, self._best_model)
        if len(self._trial._reports) > self._evaluations:
            # The objective reports for itself. Two ways of counting steps would mix in one curve.
            return
        self._evaluations += 1
        self._trial.report(score, self._evaluations)
        # Pruning a training that is over would save no time.
        if not report.is_last and self._trial.should_prune():
            raise TrainerPruned

    def keep_model(self, returned: float) -> None:
        """Puts the model that has the returned score in the trial's directory, unless the objective saved one there."""
        if self._best_score is not None and math.isclose(returned, self._best_score, rel_tol=1e-6):
            model = self._best_model
        elif self._latest and (ended_with := self._latest.best_checkpoint or self._latest.checkpoint):
            model = self._folder.path / ended_with
        else:
            return
        if model.is_dir() and not any((self._trial.directory / path.name).exists() for path in model_files(model)):
            link_model(model, self._trial.directory)
