"""The policy for an objective that suggests its own parameters. Its trials cannot be paused."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.core.metrics import Point
from hptune.search.decisions import Agenda, Proposal
from hptune.search.dynamic_sampling import DynamicSampler
from hptune.search.forecast import Forecast, WholeTrialForecast
from hptune.search.history import History
from hptune.search.policy import SearchPolicy
from hptune.search.promotion import Candidate, Promoter, PromotionRules, rung_steps
from hptune.search.records import State, TrialRecord
from hptune.search.suggestions import CONSTRAINTS, GIVEN, PLANNED


class ObjectivePolicy(SearchPolicy):
    space_is_declared = steps_are_epochs = False

    def __init__(self, study: Study, history: History) -> None:
        super().__init__(study, history)
        self.suggestions = DynamicSampler(study, history)
        self._report_promoter = _ReportPromoter(self._rules, history) if self._rules else None
        self.prunes = study.spec.search.pruner.name != "none"
        self.judges_only_at_rungs = self._rules is not None

    def _make_promoter(self, history: History) -> None:
        return None

    def forecast(self, history: History, worker_id: str) -> Forecast:
        return WholeTrialForecast(self.study, history, None, worker_id)

    def propose(self, agenda: Agenda) -> Proposal:
        return self.suggestions.propose(agenda)

    def repeat(self, params: Settings, code_edited: bool = False) -> Proposal:
        """After an edit, a value outside the range that the objective now suggests from is drawn anew."""
        return Proposal(self.study.space.defaults(), {PLANNED if code_edited else GIVEN: params})

    def should_prune(self, trial: TrialRecord, curve: dict[int, float], judged: int) -> tuple[bool, dict[str, Any]]:
        """The answer, and the trial's memo with the pruner's notes. It was last asked after `judged` reports."""
        if self._report_promoter is None:
            return self._pruner.should_prune_curve(trial.number, curve, trial.memo)
        at_rung = any(judged < rung <= len(curve) for rung in self._report_promoter.rungs(trial))
        if not at_rung or trial.retry_of is not None:
            return False, trial.memo
        if not math.isfinite(curve[max(curve)]):
            return True, trial.memo
        goals = self.history.goals
        finite = {step: value for step, value in sorted(curve.items()) if math.isfinite(value)}
        points = {step: goals.point({goals.metrics[0].name: value}) for step, value in finite.items()}
        standings = self._report_promoter.standings((replace(trial, epochs=len(curve)), points))
        return not standings.keeps_running(standings.unfinished[trial.number]), trial.memo


class _ReportPromoter(Promoter):
    """Counts a run in reports, whatever their steps. A parameter named `epochs` says nothing of their number."""

    def __init__(self, rules: PromotionRules, history: History) -> None:
        self._longest = self._measured = 0
        super().__init__(rules, history, declared_steps=None, steps_per_epoch=1)

    @property
    def _max_steps(self) -> int | None:
        for trial in self._history.finished[self._measured :]:
            if trial.state == State.COMPLETE:
                self._longest = max(self._longest, len(self._history.curves[trial.number]))
        self._measured = len(self._history.finished)
        return self._longest or None

    def _exact_rungs(self, trial: TrialRecord) -> tuple[float, ...]:
        return tuple(rung_steps(length)) if (length := self._max_steps) else ()

    def _steps(self, trial: TrialRecord, length: int) -> int:
        return length

    def _candidate(self, trial: TrialRecord, points: Mapping[int, Point], paused: bool) -> Candidate:
        # A trial that breaks its own constraints cannot win, so its reports must not make the others look hopeless.
        violation = math.fsum(max(0.0, excess) for excess in trial.memo.get(CONSTRAINTS, {}).values())
        by_count = {count: Point(violation, point.losses) for count, point in enumerate(points.values(), 1)}
        return super()._candidate(trial, by_count, paused)
