"""Answers, in the supervisor, the calls that an Optuna objective makes on its trial."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from hptune.config.space import Branch, Choices, Range
from hptune.config.study import Study
from hptune.core.errors import TrialFailed
from hptune.core.events import Answer, Call
from hptune.core.metrics import as_list
from hptune.search.methods import quiet_optuna
from hptune.search.suggestions import GIVEN, SYSTEM_ATTRS, USER_ATTRS, given_value, within
from hptune.search.view import Encoding, directions, frozen_trial
from hptune.storage.objective_writer import ObjectiveTrial
from hptune.tracking import formatting
from hptune.tracking.observer import Tracker

_MAX_NAME_LENGTH = 400
"""Optuna's columns hold 512 characters, with its own prefixes."""


class ObjectiveCalls:
    """A call is answered by the method of its name. `repeats` is the trial that `train` or `confirm` runs again."""

    def __init__(
        self,
        trial: ObjectiveTrial,
        study: Study,
        tracker: Tracker,
        notice_once: Callable[[str], None],
        repeats: int | None,
    ) -> None:
        self._trial, self._study, self._tracker = trial, study, tracker
        self._notice_once, self._repeats = notice_once, repeats
        self._asked: set[str] = set()
        self._constraints: dict[str, float] = {}

    def while_waiting(self) -> None:
        self._trial.flush()

    def answer(self, call: Call) -> Answer:
        try:
            with quiet_optuna():
                return Answer(getattr(self, call.name)(*call.arguments))
        except (ValueError, ArithmeticError) as error:
            # Optuna would raise it in the objective, which may expect it.
            return Answer(error=error)

    def suggest(self, name: str, domain: Choices | Range) -> Any:
        stored = self._trial.stored
        given = self._study.space.defaults() | stored.memo.get(GIVEN, {}) | stored.params
        try:
            branch = _branch(_storable(name), domain)
            if name in given:
                value = self._given(given[name], branch)
            elif self._repeats is not None:
                raise TrialFailed(f"the objective asks for {name}, which trial {self._repeats} has no value for")
            else:
                value = self._trial.sample(branch)
            self._trial.set_param(branch, value)
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"cannot suggest {name} from {domain}: {error}") from None
        self._asked.add(name)
        return value

    def _given(self, given: Any, branch: Branch) -> Any:
        value = given_value(given, branch)
        if not within(value, branch.domain):
            setting = formatting.settings({branch.name: value})
            self._notice_once(f"{setting} is used as given, though the objective suggests from {branch.domain}.")
        return value

    def report(self, value: float, step: int) -> None:
        if evaluation := self._trial.report(value, step):
            self._tracker.evaluation(evaluation)

    def should_prune(self) -> bool:
        return self._trial.should_prune()

    def user_attrs(self) -> dict[str, Any]:
        """The attributes that the trial set before it crashed, if it is running again."""
        return self._trial.stored.memo.get(USER_ATTRS, {})

    def set_user_attr(self, key: str, value: Any) -> None:
        self._trial.set_attr(USER_ATTRS, _storable(key), self._study.secrets.without_credentials(value))

    def frozen(self, number: int) -> FrozenTrial:
        return frozen_trial(number, TrialState.RUNNING, system_attrs=self._trial.stored.memo.get(SYSTEM_ATTRS, {}))

    def set_system_attr(self, key: str, value: Any) -> None:
        self._trial.set_attr(SYSTEM_ATTRS, _storable(key), self._study.secrets.without_credentials(value))

    def set_constraint(self, key: str, value: float) -> None:
        self._constraints[_storable(key)] = value
        self._trial.set_constraints(self._constraints)

    def distributions(self, domains: dict[str, Choices | Range]) -> dict[str, Any]:
        return {name: Encoding(_branch(name, domain)).distribution for name, domain in domains.items()}

    def reject(self) -> None:
        self._trial.set_result({})

    def set_result(self, metrics: dict[str, float]) -> None:
        stored = self._trial.stored
        self._trial.set_result(metrics)
        if self._repeats is not None and (unused := stored.memo[GIVEN].keys() - self._asked):
            self._notice_once(f"The objective no longer asks for {', '.join(sorted(unused))} of trial {self._repeats}.")
        listed = stored.memo.get(GIVEN, {}) if stored.origin else {}
        for key, names in (("params", self._study.space.defaults()), ("search.try_first", listed)):
            for name in sorted(names.keys() - self._asked):
                self._notice_once(f"{key} has {name}, but a trial ended without suggesting that name.")

    def directions(self) -> list[Any]:
        return directions(self._study.goals)

    def read_study(self, name: str) -> Any:
        if name in ("best_params", "best_value", "best_trial") and len(self._study.goals.metrics) > 1:
            raise TrialFailed(f"a study with several objectives has no {name}; use study.best_trials")
        value = self._trial.use_study(attrgetter(name))
        for trial in as_list(value):
            if isinstance(trial, FrozenTrial):
                # `trial.storage` knows each trial by its number.
                trial._trial_id = trial.number
        return value

    def set_study_attr(self, key: str, value: Any) -> None:
        self._trial.use_study(
            lambda study: study.set_user_attr(_storable(key), self._study.secrets.without_credentials(value))
        )

    def stop_study(self) -> None:
        if self._trial.stop_study():
            self._notice_once(f"Trial {self._trial.stored.number} called study.stop(), so the study pauses after it.")


def _storable(name: str) -> str:
    if len(name) > _MAX_NAME_LENGTH or "\0" in name:
        raise ValueError(f"A name must have at most {_MAX_NAME_LENGTH} characters, and no NUL.")
    return name


def _branch(name: str, domain: Choices | Range) -> Branch:
    """Optuna checks the bounds, and lowers `high` to the last step."""
    branch = Branch(name, domain, searched=True)
    distribution: Any = Encoding(branch).distribution
    return branch if isinstance(domain, Choices) else replace(branch, domain=replace(domain, high=distribution.high))
