"""Answers, in the supervisor, the calls that an Optuna objective makes on its trial."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from hptune.config.space import Branch, Choices, Range
from hptune.core.errors import TrialFailed
from hptune.core.events import Answer, Call
from hptune.core.metrics import as_list
from hptune.core.protocols import Artifacts
from hptune.search.methods import quiet_optuna
from hptune.search.objective_policy import ObjectivePolicy
from hptune.search.records import TrialRecord
from hptune.search.suggestions import GIVEN, SYSTEM_ATTRS, USER_ATTRS, OutOfDomain, coerce_to_domain, outside_range
from hptune.search.view import Encoding, directions, frozen_trial
from hptune.storage import optuna_compat
from hptune.storage.claims import Claims
from hptune.storage.objective_writer import BATCH_SECONDS, ObjectiveWriter
from hptune.storage.trial_writer import TrialWriter
from hptune.tracking import formatting
from hptune.tracking.trackers import Trackers

EarlierStudy = Callable[[], optuna.Study]
"""Gives what a trial outside the search sees as `trial.study`."""
_MAX_NAME_LENGTH = 400
"""Optuna's columns hold 512 characters, with its own prefixes."""


class ObjectiveCalls:
    """A call is answered by the method of its name."""

    def __init__(
        self, trial: ObjectiveWriter, policy: ObjectivePolicy, tracker: Trackers, earlier_study: EarlierStudy
    ) -> None:
        self._trial, self._policy, self._study, self._tracker = trial, policy, policy.study, tracker
        self._notice_once, self._in_search = tracker.notice_once, trial.stored.in_search
        self._earlier_study = functools.cache(earlier_study)
        self._repeats = None if self._in_search else trial.stored.retry_of
        self._asked: set[str] = set()
        self._judged_reports, self._pruned_at_rung, self._next_refresh = 0, False, 0.0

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
        stored, sampler = self._trial.stored, self._policy.suggestions
        given = self._study.space.defaults() | stored.memo.get(GIVEN, {}) | stored.params
        try:
            branch = _branch(_storable(name), domain)
            if name in given:
                value = self._given(given[name], branch)
            elif self._repeats is not None:
                raise TrialFailed(f"the objective asks for {name}, which trial {self._repeats} has no value for")
            else:
                value = sampler.sample(stored, branch) if self._in_search else branch.domain.fallback
            # It is stored before the objective gets it, so that a rerun after a crash gets the same.
            self._trial.set_param(branch, value, is_new=not sampler.has_seen(branch))
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"cannot suggest {name} from {domain}: {error}") from None
        self._asked.add(name)
        return value

    def _given(self, given: Any, branch: Branch) -> Any:
        with suppress(OutOfDomain):
            return coerce_to_domain(given, branch.domain)
        value = outside_range(given, branch)
        setting = formatting.settings({branch.name: value})
        self._notice_once(f"{setting} is used as given, though the objective suggests from {branch.domain}.")
        return value

    def report(self, value: float, step: int) -> None:
        if evaluation := self._trial.report(value, step):
            self._tracker.evaluation(evaluation)

    def should_prune(self) -> bool:
        writer, policy = self._trial, self._policy
        if not (policy.prunes and writer.curve and self._in_search) or self._pruned_at_rung:
            return self._pruned_at_rung
        if (start := time.monotonic()) >= self._next_refresh:
            writer.claims.database.read(writer.claims.history.refresh)
            # A refresh reads every running trial's reports, which may be many thousands.
            self._next_refresh = start + max(BATCH_SECONDS, 10 * (time.monotonic() - start))
        trial = replace(writer.stored, memo=writer.stored.memo | writer.pruner_notes)
        prune, memo = policy.should_prune(trial, writer.curve, self._judged_reports)
        writer.pruner_notes |= {key: value for key, value in memo.items() if key not in trial.memo}
        # An objective may not act on the first answer.
        self._judged_reports, self._pruned_at_rung = len(writer.curve), prune and policy.judges_only_at_rungs
        return bool(prune)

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
        self._trial.constraints[_storable(key)] = value

    def distributions(self, domains: dict[str, Choices | Range]) -> dict[str, Any]:
        return {name: Encoding(_branch(name, domain)).distribution for name, domain in domains.items()}

    def reject(self) -> None:
        self._trial.result = {}

    def set_result(self, metrics: dict[str, float]) -> None:
        stored, self._trial.result = self._trial.stored, metrics
        if self._repeats is not None and (unused := stored.memo[GIVEN].keys() - self._asked):
            self._notice_once(f"The objective no longer asks for {', '.join(sorted(unused))} of trial {self._repeats}.")
        listed = stored.memo.get(GIVEN, {}) if stored.retry_of is None else {}
        for key, names in (("params", self._study.space.defaults()), ("search.try_first", listed)):
            for name in sorted(names.keys() - self._asked):
                self._notice_once(f"{key} has {name}, but a trial ended without suggesting that name.")

    def directions(self) -> list[Any]:
        return directions(self._study.goals)

    def _use_study(self, work: Callable[[optuna.Study], Any]) -> Any:
        return self._trial.use_study(work) if self._in_search else work(self._earlier_study())

    def read_study(self, name: str) -> Any:
        if name in ("best_params", "best_value", "best_trial") and len(self._study.goals.metrics) > 1:
            raise TrialFailed(f"a study with several objectives has no {name}; use study.best_trials")
        value = self._use_study(attrgetter(name))
        # `trial.storage` knows each trial by its number.
        optuna_compat.use_numbers_as_ids(trial for trial in as_list(value) if isinstance(trial, FrozenTrial))
        return value

    def set_study_attr(self, key: str, value: Any) -> None:
        shown = self._study.secrets.without_credentials(value)
        self._use_study(lambda study: study.set_user_attr(_storable(key), shown))

    def stop_study(self) -> None:
        if self._in_search:
            self._trial.stops_study = True
            self._notice_once(f"Trial {self._trial.stored.number} called study.stop(), so the study pauses after it.")


def writer_and_calls(
    claims: Claims, claimed: TrialRecord, artifacts: Artifacts, tracker: Trackers, earlier_study: EarlierStudy
) -> tuple[TrialWriter, ObjectiveCalls | None]:
    """Where a claimed trial is recorded and, if it is an objective's, what answers its calls."""
    if not isinstance(claims.policy, ObjectivePolicy):
        return TrialWriter(claims, claimed, artifacts), None
    writer = ObjectiveWriter(claims, claimed, artifacts)
    return writer, ObjectiveCalls(writer, claims.policy, tracker, earlier_study)


def _storable(name: str) -> str:
    if len(name) > _MAX_NAME_LENGTH or "\0" in name:
        raise ValueError(f"A name must have at most {_MAX_NAME_LENGTH} characters, and no NUL.")
    return name


def _branch(name: str, domain: Choices | Range) -> Branch:
    """Optuna checks the bounds, and lowers `high` to the last step."""
    branch = Branch(name, domain, searched=True)
    distribution: Any = Encoding(branch).distribution
    return branch if isinstance(domain, Choices) else replace(branch, domain=replace(domain, high=distribution.high))
