"""A worker's copy of a study's trials, refreshed by reading only what can have changed."""

from collections import defaultdict

import sqlalchemy as sql

from hptune.config.goals import Goals, Point
from hptune.config.space import canonical
from hptune.search import tables
from hptune.search.database import Transaction
from hptune.search.records import State, TrialRecord

_trials, _evaluations = tables.trials, tables.evaluations


class History:
    def __init__(self, study: str, goals: Goals) -> None:
        self._study, self._goals = study, goals
        self.first_complete: TrialRecord | None = None
        self.points: dict[int, dict[int, Point]] = {}
        """Each trial's evaluations by step."""
        self.best: TrialRecord | None = None
        self.trials: dict[int, TrialRecord] = {}
        self.curves: dict[int, dict[int, float]] = {}
        """Each trial's main metric by step."""
        self.tried: set[str] = set()
        self.unfinished: dict[int, TrialRecord] = {}

    def refresh(self, tx: Transaction) -> None:
        """Call before the transaction writes any trial: what is read here is kept even if it rolls back."""
        newest = next(reversed(self.trials), -1)
        stale = set(self.unfinished)
        if resting := {(number, trial.generation) for number, trial in self.unfinished.items() if trial.resting}:
            # Nothing changes a resting trial but being claimed, which raises its generation.
            still = sql.select(_trials.c.number, _trials.c.generation).where(
                _trials.c.study == self._study, _trials.c.state == State.PAUSED
            )
            stale -= {number for number, _ in resting.intersection(map(tuple, tx.execute(still)))}
        changed = sql.or_(_trials.c.number > newest, _trials.c.number.in_(stale))
        rows = tx.execute(
            _trials.select().where(_trials.c.study == self._study, changed).order_by(_trials.c.number)
        ).all()
        if not rows:
            return
        goals, plain = self._goals, len(self._goals.names) == 1
        curves: dict[int, dict[int, dict[str, float]]] = defaultdict(dict)
        changed = sql.or_(_evaluations.c.trial > newest, _evaluations.c.trial.in_(stale))
        columns = sql.select(
            _evaluations.c.trial, _evaluations.c.step, _evaluations.c.value if plain else _evaluations.c.metrics
        )
        for number, step, read in tx.execute(columns.where(_evaluations.c.study == self._study, changed)):
            curves[number][step] = {goals.names[0]: read} if plain else read
        for row in rows:
            trial = self.trials[row.number] = TrialRecord(**row._mapping)
            own = sorted(curves[trial.number].items())
            self.curves[trial.number] = {step: values[goals.metrics[0].name] for step, values in own}
            self.points[trial.number] = {step: goals.point(values) for step, values in own}
            self.tried.add(canonical(trial.params))
            self.unfinished[trial.number] = trial
            if trial.finished:
                del self.unfinished[trial.number]
            if trial.state == State.COMPLETE:
                self.first_complete = min(self.first_complete or trial, trial, key=lambda t: (t.ended, t.number))
                self.best = trial if self.beats_best(trial) else self.best

    def beats_best(self, trial: TrialRecord) -> bool:
        better = self.best is None or self._goals.metrics[0].better(trial.value or 0.0, self.best.value or 0.0)
        return better and trial.feasible
