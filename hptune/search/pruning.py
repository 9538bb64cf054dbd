"""Asks one of Optuna's pruners about a running trial."""

from collections.abc import Mapping
from typing import Any

from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from hptune.config.space import Space
from hptune.config.study import Study
from hptune.core.metrics import Goals
from hptune.search.history import History
from hptune.search.methods import make_pruner, quiet_optuna
from hptune.search.records import State, TrialRecord
from hptune.search.view import OPTUNA_STATES, StudyView, frozen_trial


class Pruner:
    def __init__(self, study: Study, history: History, space: Space | None) -> None:
        """`space` is given if its `epochs` tell how many steps a run has."""
        self._study, self._history = study, history
        self._pruner = make_pruner(study.spec.search.pruner, space, study.spec.search.folds)
        self._sampler = RandomSampler()
        self._finished: dict[int, FrozenTrial] = {}
        self.active = study.spec.search.pruner.name not in ("none", "promote")

    def should_prune(self, number: int, step: int, metrics: Mapping[str, float]) -> tuple[bool, dict[str, Any]]:
        """Whether to prune a trial after this new evaluation, and the pruner's notes to store with the trial."""
        history, goals = self._history, self._history.goals
        curve = {**history.curves[number], step: metrics[goals.metrics[0].name]}
        prune, memo = self.should_prune_curve(number, curve, history.trials[number].memo)
        # Optuna's pruners see only the main metric. A trial may be behind in it and still be on the Pareto front.
        if prune and len(goals.names) > 1:
            point = goals.point(metrics)
            rivals = (history.points[other.number] for other in history.current if other.number != number)
            prune = any(points[step].covers(point) for points in rivals if step in points)
        return prune, memo

    def should_prune_curve(
        self, number: int, curve: Mapping[int, float], memo: Mapping[str, Any]
    ) -> tuple[bool, dict[str, Any]]:
        """The same for a trial with this curve of the main metric, whatever the history holds of it."""
        index = list(self._history.trials).index(number)
        current = frozen_trial(index, TrialState.RUNNING, intermediate_values=curve, system_attrs=memo)
        trials = [self._to_optuna(*numbered) for numbered in enumerate(self._history.trials.values())]
        # Halving notes the trial's value on `current`, and would count it twice if it found it in the list too.
        trials[index] = frozen_trial(index, TrialState.RUNNING, intermediate_values=curve, system_attrs=memo)
        with quiet_optuna():
            view = StudyView(trials, current, {})
            study = view.as_study(self._study.spec.name, Goals((self._study.metric,)), self._sampler, self._pruner)
            return self._pruner.prune(study, current), current.system_attrs

    def _to_optuna(self, index: int, trial: TrialRecord) -> FrozenTrial:
        if index in self._finished:
            return self._finished[index]
        # Pruners ignore failed trials, and a starting point has no curve to compare.
        state = OPTUNA_STATES[State(trial.state)] if trial.trains and not trial.outdated else TrialState.FAIL
        curve = self._history.curves[trial.number]
        frozen = frozen_trial(index, state, value=trial.value, intermediate_values=curve, system_attrs=trial.memo)
        if trial.finished:
            self._finished[index] = frozen
        return frozen
