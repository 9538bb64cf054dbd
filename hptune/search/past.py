"""A study's trials as Optuna's samplers see them."""

import bisect
import copy
import math
from collections.abc import Callable, Sequence

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from hptune.config.schema import Method
from hptune.core.metrics import Goals
from hptune.search.history import History
from hptune.search.records import TrialRecord

_MAX_TPE_TRIALS, _BEST_TRIALS, _LATEST_TRIALS = 400, 50, 50

ToOptuna = Callable[[int, TrialRecord, dict[int, float]], FrozenTrial]
"""Converts a trial, given its index and its curve."""


class Past:
    def __init__(self, goals: Goals, to_optuna: ToOptuna) -> None:
        self._goals, self._to_optuna = goals, to_optuna
        self.trials: list[FrozenTrial] = []
        """Each is numbered by its index in this list."""
        self._unfinished_indices: list[int] = []
        self._best_finished: list[tuple[tuple[float, ...], int]] = []

    def update(self, trials: Sequence[TrialRecord], history: History) -> None:
        changed = [*self._unfinished_indices, *range(len(self.trials), len(trials))]
        self._unfinished_indices = [index for index in changed if not trials[index].finished]
        for index in changed:
            trial = trials[index]
            frozen = self._to_optuna(index, trial, history.curves[trial.number])
            self.trials[index : index + 1] = [frozen]
            if trial.finished and frozen.values:
                # TPE's order: by the constraints, then complete trials, then pruned ones by how far they came.
                violation = math.fsum(max(0.0, excess) for excess in frozen.constraints.values())
                steps = len(frozen.intermediate_values) if frozen.state is TrialState.PRUNED else math.inf
                loss = self._goals.metrics[0].rank(frozen.values[0])
                bisect.insort(self._best_finished, ((violation, -steps, loss), index))
        del self._best_finished[_BEST_TRIALS:]

    def for_sampler(self, method: Method, generator: np.random.Generator) -> list[FrozenTrial]:
        return self._for_tpe(method, generator) if method.name == "tpe" else self._with_pruned_as_worst()

    def _for_tpe(self, method: Method, generator: np.random.Generator) -> list[FrozenTrial]:
        """TPE's cost grows with every trial that it sees, so in a long study it sees a fixed number of them.

        It models the 25 best trials against all others, and a fresh random sample stands in for those others.
        """
        count = len(self.trials)
        limit = max(_MAX_TPE_TRIALS, 2 * int(method.arguments.get("n_startup_trials", 0)))
        # With several metrics, the trials that TPE counts as good are a share of all, and have no fixed number.
        if count <= limit or len(self._goals.metrics) > 1:
            return self.trials
        kept = {*self._unfinished_indices, *range(count - _LATEST_TRIALS, count)}
        kept.update(index for _, index in self._best_finished)
        others = np.delete(np.arange(count), list(kept))
        kept.update(generator.choice(others, max(0, limit - len(kept)), replace=False).tolist())
        return [self.trials[index] for index in sorted(kept)]

    def _with_pruned_as_worst(self) -> list[FrozenTrial]:
        """The other samplers learn only from complete trials, so a pruned one is shown with the worst values."""
        past = list(self.trials)
        if not (scores := [trial.values for trial in past if trial.state is TrialState.COMPLETE]):
            return past
        worst = [max((row[i] for row in scores), key=metric.rank) for i, metric in enumerate(self._goals.metrics)]
        for index, trial in enumerate(past):
            if trial.state is TrialState.PRUNED:
                past[index] = copy.copy(trial)
                past[index].state, past[index].values = TrialState.COMPLETE, worst
        return past
