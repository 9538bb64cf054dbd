"""What an objective is given in place of `optuna.Trial`. It imports no Optuna: the supervisor does that work."""

import copy
import datetime
import math
import threading
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hptune.config.space import Choices, Range, canonical_json
from hptune.core.protocols import RunConfig
from hptune.runners.objective.channel import Channel
from hptune.runners.objective.plain_values import plain, plain_choices
from hptune.runners.objective.storage import Storage
from hptune.runners.objective.study import ObjectiveStudy

_lock = threading.RLock()
"""Makes two threads that suggest one name get one value. It is global, because a trial with a lock would not pickle."""


class _Suggested(NamedTuple):
    domain: Choices | Range
    value: Any


class ObjectiveTrial:
    """Has the methods and the properties of `optuna.Trial`, and two attributes more.

    Attributes:
        seed: The value of `search.seed`, or a fresh seed under `hptune confirm`.
        directory: An empty folder. The files that it holds when the objective returns are the trial's model.
    """

    def __init__(self, channel: Channel, study: ObjectiveStudy, config: RunConfig, directory: Path) -> None:
        self.study, self.seed, self.directory = study, config.seed, directory
        self._channel, self._started = channel, datetime.datetime.now()
        self._trial_id = config.number or 0
        self._suggested: dict[str, _Suggested] = {}
        self._reports: dict[int, float] = {}
        self._constraints: dict[str, float] = {}
        self._user_attrs: dict[str, Any] = channel.call("user_attrs")
        self.storage = study._storage = Storage(self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The trial has no {name} under hptune, whose sampler and storage run in another process. "
            "Use its public methods, such as suggest_float, report and set_user_attr."
        )

    def __repr__(self) -> str:
        return f"Trial(number={self.number}, params={self.params})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ObjectiveTrial":
        # scikit-learn copies an estimator's callbacks, and the copies must still report to this trial.
        return self

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        domain = Range(float(low), float(high), log=bool(log), step=None if step is None else float(step))
        return self._suggest(name, domain)

    def suggest_uniform(self, name: str, low: float, high: float) -> float:
        return self.suggest_float(name, low, high)

    def suggest_loguniform(self, name: str, low: float, high: float) -> float:
        return self.suggest_float(name, low, high, log=True)

    def suggest_discrete_uniform(self, name: str, low: float, high: float, q: float) -> float:
        return self.suggest_float(name, low, high, step=q)

    def suggest_int(self, name: str, low: int, high: int, *, step: int = 1, log: bool = False) -> int:
        if step <= 0:
            raise ValueError(f"{name}: step must be above 0, not {step}.")
        return self._suggest(name, Range(int(low), int(high), True, bool(log), None if step == 1 else int(step)))

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        originals = tuple(choices)
        return self._suggest(name, Choices(plain_choices(originals)), originals)

    def _suggest(self, name: str, domain: Choices | Range, originals: tuple[Any, ...] = ()) -> Any:
        with _lock:
            if earlier := self._suggested.get(name):
                _check_repeat(name, earlier.domain, domain)
                return earlier.value
            value = self._channel.call("suggest", str(name), domain)
            if isinstance(domain, Choices):
                value = originals[list(map(canonical_json, domain)).index(canonical_json(value))]
            self._suggested[name] = _Suggested(domain, value)
            return value

    def report(self, value: float, step: int) -> None:
        self._require_one_objective("report")
        value = _as_float(value)
        try:
            step = int(step)
        except (TypeError, ValueError):
            raise TypeError(f"The step is {type(step).__name__}, not an int.") from None
        if step < 0:
            raise ValueError(f"The step must be 0 or more, not {step}.")
        with _lock:
            if step in self._reports:
                warnings.warn(f"The value is ignored, because step {step} is already reported.", stacklevel=2)
                return
            self._channel.call("report", value, step)
            self._reports[step] = value

    def should_prune(self) -> bool:
        self._require_one_objective("should_prune")
        return self._channel.call("should_prune")

    def _require_one_objective(self, method: str) -> None:
        if self.study._is_multi_objective():
            raise NotImplementedError(f"Trial.{method} is not supported for multi-objective optimization.")

    def set_user_attr(self, key: str, value: Any) -> None:
        self._channel.call("set_user_attr", str(key), plain(value))
        self._user_attrs[key] = value

    def set_constraint(self, key: str, value: float) -> None:
        if math.isnan(value := _as_float(value)):
            raise ValueError(f"The constraint {key} is NaN, which is not allowed.")
        if str(key) in self._constraints:
            warnings.warn(f"The value is ignored, because the constraint {key} is already set.", stacklevel=2)
            return
        self._channel.call("set_constraint", str(key), value)
        self._constraints[str(key)] = value

    def _set_constraints(self, source: str, values: Iterable[float]) -> None:
        for index, value in enumerate(values):
            self.set_constraint(f"{source}[{index}]", value)

    def _frozen(self, values: list[float] | None = None) -> Any:
        """An `optuna.trial.FrozenTrial`. Its choices and user attributes are the objective's own objects."""
        frozen = self._channel.call("frozen", self.number)
        frozen.params, frozen.distributions, frozen.values = self.params, self.distributions, values
        frozen.user_attrs, frozen.intermediate_values = dict(self._user_attrs), dict(self._reports)
        frozen.datetime_start = self._started
        return frozen

    @property
    def params(self) -> dict[str, Any]:
        with _lock:
            return copy.deepcopy({name: suggested.value for name, suggested in self._suggested.items()})

    @property
    def distributions(self) -> dict[str, Any]:
        with _lock:
            return self._channel.call("distributions", {name: entry.domain for name, entry in self._suggested.items()})

    @property
    def user_attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._user_attrs)

    @property
    def constraints(self) -> dict[str, float]:
        return dict(self._constraints)

    @property
    def datetime_start(self) -> datetime.datetime | None:
        return self._started

    @property
    def number(self) -> int:
        return self._trial_id


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"The value is {type(value).__name__}, not a number.") from None


def _check_repeat(name: str, first: Choices | Range, again: Choices | Range) -> None:
    """As in Optuna, the first value stands if only the bounds differ."""
    if first == again:
        return
    difference = f"{name} was suggested from {first}, and now from {again}"
    if (
        isinstance(first, Range)
        and isinstance(again, Range)
        and (first.integer, first.log) == (again.integer, again.log)
    ):
        warnings.warn(f"{difference}. It keeps its first value.", RuntimeWarning, stacklevel=4)
    else:
        raise ValueError(f"{difference}. Give each its own name.")
