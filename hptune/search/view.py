"""Shows hptune's search space and trials to Optuna's samplers and pruners, in memory."""

import json
from collections.abc import Container, Mapping
from datetime import datetime
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hptune.config.space import Branch, Choices, Space, canonical_json
from hptune.core.metrics import Goals
from hptune.search.records import State

OPTUNA_STATES = {
    State.COMPLETE: TrialState.COMPLETE,
    State.PRUNED: TrialState.PRUNED,
    State.FAILED: TrialState.FAIL,
    State.RUNNING: TrialState.RUNNING,
    State.PAUSED: TrialState.WAITING,
}


class Encoding:
    """One searched branch in Optuna's terms."""

    def __init__(self, branch: Branch) -> None:
        self._key, self._domain = branch.key, branch.domain
        self._labels: dict[str, Any] = {}
        self.distribution: BaseDistribution
        if isinstance(domain := branch.domain, Choices):
            labels = _choice_labels(domain)
            self._labels = dict(zip(map(canonical_json, domain), labels, strict=True))
            self.distribution = CategoricalDistribution(labels)
        elif domain.integer:
            self.distribution = IntDistribution(int(domain.low), int(domain.high), domain.log, int(domain.step or 1))
        else:
            self.distribution = FloatDistribution(domain.low, domain.high, domain.log, domain.step)

    def to_optuna(self, value: Any) -> Any:
        return self._labels[canonical_json(value)] if self._labels else value

    def from_optuna(self, value: Any) -> Any:
        if isinstance(domain := self._domain, Choices):
            return next(option for option in domain if self.to_optuna(option) == value)
        return domain.snap(value)

    def suggest(self, trial: optuna.Trial) -> Any:
        key, domain = self._key, self._domain
        if isinstance(domain, Choices):
            return self.from_optuna(trial.suggest_categorical(key, list(self._labels.values())))
        if isinstance(integers := self.distribution, IntDistribution):
            return trial.suggest_int(key, integers.low, integers.high, step=integers.step, log=integers.log)
        return domain.snap(trial.suggest_float(key, domain.low, domain.high, step=domain.step, log=domain.log))


def _choice_labels(choices: Choices) -> list[Any]:
    """Optuna stores only scalars, and cannot tell 1 from true or 1.0. Such choices are written as JSON."""
    labels = list(choices)
    if any(isinstance(option, list | dict) for option in choices):
        labels = [option if isinstance(option, str) else json.dumps(option) for option in choices]
    return labels if len(set(labels)) == len(labels) else [json.dumps(option) for option in choices]


class Encodings(dict[str, Encoding]):
    def __init__(self, space: Space) -> None:
        super().__init__({branch.key: Encoding(branch) for branch in space.searched})
        self._space = space

    def to_optuna(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The `params` and `distributions` of an Optuna trial with these settings."""
        active = self._space.active(settings)
        params = {branch.key: self[branch.key].to_optuna(settings[branch.name]) for branch in active}
        return {"params": params, "distributions": {key: self[key].distribution for key in params}}


def directions(goals: Goals) -> list[StudyDirection]:
    return [StudyDirection[metric.direction.upper()] for metric in goals.metrics]


def frozen_trial(
    number: int, state: TrialState, constraints: Mapping[str, float] | None = None, **fields: Any
) -> FrozenTrial:
    """Like `optuna.create_trial`, but with a number, by which samplers refer to trials."""
    for name in ("params", "distributions", "user_attrs", "system_attrs", "intermediate_values"):
        fields[name] = dict(fields.get(name, {}))
    now = datetime.now()
    fields |= {"datetime_start": now, "datetime_complete": now if state.is_finished() else None}
    trial = FrozenTrial(number, state, fields.pop("value", None), trial_id=number, **fields)
    for name, excess in (constraints or {}).items():
        trial.set_constraint(name, excess)
    return trial


class StudyView(InMemoryStorage):
    """A storage that shows a list of trials without copying it. Only `current`, one of them, is written to."""

    def __init__(self, trials: list[FrozenTrial], current: FrozenTrial, study_attrs: dict[str, Any]) -> None:
        super().__init__()
        self._visible_trials, self._current, self._study_attrs = trials, current, study_attrs

    def as_study(self, name: str, goals: Goals, sampler: Any, pruner: Any) -> optuna.Study:
        self.create_new_study(directions(goals), name)
        return optuna.Study(name, self, sampler, pruner)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self._visible_trials if states is None or trial.state in states]

    def get_trial(self, trial_id: int) -> FrozenTrial:
        if trial_id == self._current.number:
            return self._current
        return next(trial for trial in self._visible_trials if trial.number == trial_id)

    def set_trial_param(
        self, trial_id: int, param_name: str, param_value_internal: float, distribution: BaseDistribution
    ) -> None:
        self._current.params[param_name] = distribution.to_external_repr(param_value_internal)
        self._current.distributions[param_name] = distribution

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._current.system_attrs[key] = value

    def get_study_system_attrs(self, study_id: int) -> dict[str, Any]:
        return self._study_attrs

    def set_study_system_attr(self, study_id: int, key: str, value: Any) -> None:
        self._study_attrs[key] = value
