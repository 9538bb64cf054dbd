"""Decides whether a running trial goes on, pauses or is pruned. It reads the history, and writes nothing."""

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

from hptune.auto.order import FIRST_TRY
from hptune.config.study import Study
from hptune.core.events import Evaluated, Evaluation
from hptune.search.history import History
from hptune.search.methods import make_promoter
from hptune.search.pruning import Pruner
from hptune.search.records import LEADER_RERUN, State, TrialRecord


class Decision(Enum):
    """The value is the trial's state afterwards."""

    CONTINUE = State.RUNNING
    PAUSE = State.PAUSED
    PRUNE = State.PRUNED
    COMPLETE = State.COMPLETE


class BudgetLeft(NamedTuple):
    """Infinite where the study sets no limit."""

    trials: float = math.inf
    epochs: float = math.inf
    seconds: float = math.inf


Decide = Callable[[TrialRecord, Evaluated, BudgetLeft], tuple[Decision, dict[str, Any]]]
"""Returns the decision on a trial's new evaluation, and the pruner's notes to store with the trial."""


def train_to_the_end(trial: TrialRecord, evaluated: Evaluated, budget: BudgetLeft) -> tuple[Decision, dict[str, Any]]:
    return Decision.COMPLETE if evaluated.evaluation.last else Decision.CONTINUE, trial.memo


class Scheduler:
    def __init__(self, study: Study, history: History) -> None:
        self._history, self._pruner = history, Pruner(study)
        self._has_auto_model = study.shortlist is not None
        self.promoter = make_promoter(study, history)

    def compares(self, trial: TrialRecord, evaluation: Evaluation) -> bool:
        """Whether the decision depends on the other trials, so that the history must be up to date."""
        if evaluation.last or evaluation.epoch == trial.settings.get("epochs") or trial.origin == FIRST_TRY:
            return False
        if trial.outdated or trial.origin == LEADER_RERUN:
            return False
        if self.promoter is None:
            return self._pruner.active
        return not trial.defaults and trial.retry_of is None and evaluation.number in self.promoter.rungs(trial)

    def decide(self, trial: TrialRecord, evaluated: Evaluated, budget: BudgetLeft) -> tuple[Decision, dict[str, Any]]:
        """The history does not hold this evaluation yet."""
        evaluation = evaluated.evaluation
        if not self.compares(trial, evaluation):
            return train_to_the_end(trial, evaluated, budget)
        if self.promoter is None:
            prune, memo = self._pruner.should_prune(self._history, trial.number, evaluation.number, evaluation.metrics)
            return Decision.PRUNE if prune and not trial.defaults else Decision.CONTINUE, memo

        point = self._history.goals.point(evaluation.metrics)
        points = self._history.points[trial.number] | {evaluation.number: point}
        standings = self.promoter.standings((replace(trial, epochs=evaluation.epoch), points))
        candidate = standings.unfinished[trial.number]
        if not (evaluated.pausable and evaluated.checkpoint):
            return Decision.CONTINUE if standings.keeps_running(candidate) else Decision.PRUNE, trial.memo
        epochs = budget.epochs + trial.reserved_epochs - evaluation.epoch
        closing = budget.trials <= 0 or epochs < trial.settings.get("epochs", 1)
        promoted = candidate in standings.due(epochs, budget.seconds, closing)
        return Decision.CONTINUE if promoted else Decision.PAUSE, trial.memo

    def decide_at_time_limit(self, trial: TrialRecord) -> Decision:
        """A trial is kept for a longer time limit if no trial is complete, if it is the defaults, or if it is ahead.

        Under `model: auto` there are few runs, so one that is ahead ends there and can be exported.
        """
        ahead = trial.value is not None and self._history.beats_best(trial)
        if ahead and self._has_auto_model and trial.retry_of is None:
            return Decision.COMPLETE
        ahead = ahead and self.promoter is not None
        return Decision.PAUSE if self._history.best is None or trial.defaults or ahead else Decision.PRUNE
