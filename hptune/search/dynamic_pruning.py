"""Answers an objective's `should_prune`. Such a trial cannot be paused, and its steps need not be epochs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hptune.config.study import Study
from hptune.core.metrics import Point
from hptune.search.history import History
from hptune.search.promotion import Candidate, Promoter, PromotionRules, rung_steps
from hptune.search.pruning import Pruner
from hptune.search.records import State, TrialRecord
from hptune.search.suggestions import CONSTRAINTS


class DynamicPruner:
    def __init__(self, study: Study, history: History) -> None:
        self._history, self._pruner = history, Pruner(study)
        method = study.spec.search.pruner
        self._promoter = (
            _ReportPromoter(PromotionRules(**method.arguments), history) if method.name == "promote" else None
        )
        self.active = method.name != "none"

    def should_prune(self, trial: TrialRecord, curve: dict[int, float], judged: int) -> tuple[bool, dict[str, Any]]:
        """The answer, and the trial's memo with the pruner's notes. It was last asked after `judged` reports."""
        if self._promoter is None:
            return self._pruner.should_prune_curve(self._history, trial.number, curve, trial.memo)
        at_rung = any(judged < rung <= len(curve) for rung in self._promoter.rungs(trial))
        if not at_rung or trial.retry_of is not None:
            return False, trial.memo
        if not math.isfinite(curve[max(curve)]):
            return True, trial.memo
        goals = self._history.goals
        finite = {step: value for step, value in sorted(curve.items()) if math.isfinite(value)}
        points = {step: goals.point({goals.metrics[0].name: value}) for step, value in finite.items()}
        standings = self._promoter.standings((replace(trial, epochs=len(curve)), points))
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
