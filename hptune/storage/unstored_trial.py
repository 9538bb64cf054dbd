"""The trial of `hptune train`, which belongs to no study."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import optuna

from hptune.config.space import Branch, Settings
from hptune.config.study import Study
from hptune.core.errors import HptuneError, TrialCrashed
from hptune.core.events import Checkpoint, Evaluated, Evaluation
from hptune.core.facts import RunFacts
from hptune.core.protocols import Artifacts, RunConfig
from hptune.search.records import State, TrialRecord
from hptune.search.scheduler import BudgetLeft, Decide, Decision
from hptune.search.suggestions import GIVEN
from hptune.storage.objective_writer import ObjectiveTrial
from hptune.storage.trial_writer import Trial

T = TypeVar("T")


class UnstoredTrial(Trial):
    """It is never paused or pruned."""

    def __init__(self, study: Study, config: RunConfig, artifacts: Artifacts) -> None:
        settings = study.space.used(config.settings)
        self.stored = TrialRecord("", 0, State.RUNNING, study.space.params(settings), study.secrets.settings(settings))
        self.artifacts, self.seconds = artifacts, 0.0
        self.failure: str | None = None
        self._goals = study.goals
        self._evaluations: list[Evaluation] = []

    def set_facts(self, facts: RunFacts) -> None:
        self.stored.facts = facts

    def record(self, evaluated: Evaluated, decide: Decide) -> Decision:
        if evaluated.evaluation.is_best and self.stored.model:
            self.artifacts.remove(self.stored.model)
        self.stored.add(evaluated, self._goals)
        self._evaluations.append(evaluated.evaluation)
        decision, _ = decide(self.stored, evaluated, BudgetLeft())
        self.stored.state, self.stored.seconds = decision.value, self.seconds
        return decision

    def finish(self, state: State, reason: str | None = None, model: str | None = None) -> None:
        if model and self.stored.model:
            self.artifacts.remove(self.stored.model)
        self.stored.state, self.stored.seconds, self.failure = state, self.seconds, reason
        self.stored.model = model or self.stored.model
        if state is State.FAILED:
            self.stored.set_best(self._goals, None, None, None)

    def rewind(self, to_start: bool = False) -> None:
        """It has no checkpoint to go back to."""

    def release(self, checkpoint: Checkpoint | None = None) -> None:
        """No other worker can continue it."""

    def retry_after(self, crash: TrialCrashed) -> bool:
        raise HptuneError(str(crash))

    def evaluations(self) -> list[Evaluation]:
        return self._evaluations

    def is_best(self) -> bool:
        return self.stored.state == State.COMPLETE


class UnstoredObjective(UnstoredTrial, ObjectiveTrial):
    """A parameter that is not given takes the middle of its range, or its first choice."""

    def __init__(
        self,
        study: Study,
        config: RunConfig,
        artifacts: Artifacts,
        given: Settings,
        open_study: Callable[[], optuna.Study],
    ) -> None:
        super().__init__(study, config, artifacts)
        self.stored.memo[GIVEN] = given
        self._open_study = functools.cache(open_study)

    def sample(self, branch: Branch) -> Any:
        return branch.domain.fallback

    def set_param(self, branch: Branch, value: Any) -> None:
        self.stored.params[branch.name] = self.stored.settings[branch.name] = value

    def report(self, value: float, step: int) -> Evaluation | None:
        self.stored.epochs += 1
        if not math.isfinite(value):
            return None
        self._evaluations.append(Evaluation(step, self.stored.epochs, {self._goals.metrics[0].name: value}))
        return self._evaluations[-1]

    def set_result(self, metrics: dict[str, float]) -> None:
        self.stored.set_best(self._goals, None, metrics, None)

    def use_study(self, work: Callable[[optuna.Study], T]) -> T:
        return work(self._open_study())

    def should_prune(self) -> bool:
        return False

    def stop_study(self) -> bool:
        return False

    def flush(self) -> None:
        """Nothing is stored."""

    def set_attr(self, kind: str, key: str, value: Any) -> None:
        self.stored.memo.setdefault(kind, {})[key] = value

    def set_constraints(self, constraints: dict[str, float]) -> None:
        """It competes with no other trial."""
