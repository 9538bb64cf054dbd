"""A worker's copy of a study's trials, refreshed by reading only what can have changed."""

from collections import defaultdict

import sqlalchemy as sql

from hptune.config.space import canonical
from hptune.config.task import Metric
from hptune.search import tables
from hptune.search.database import Transaction
from hptune.search.records import State, TrialRecord

_trials, _evaluations = tables.trials, tables.evaluations


class History:
    def __init__(self, study: str, metric: Metric) -> None:
        self._study, self._metric = study, metric
        self.best: TrialRecord | None = None
        self.trials: dict[int, TrialRecord] = {}
        self.curves: dict[int, dict[int, float]] = {}
        """Each trial's main metric by step."""
        self.tried: set[str] = set()
        self.unfinished: dict[int, TrialRecord] = {}

    def refresh(self, tx: Transaction) -> None:
        """Call before the transaction writes any trial: what is read here is kept even if it rolls back."""
        newest = next(reversed(self.trials), -1)
        changed = sql.or_(_trials.c.number > newest, _trials.c.number.in_(self.unfinished))
        rows = tx.execute(
            _trials.select().where(_trials.c.study == self._study, changed).order_by(_trials.c.number)
        ).all()
        if not rows:
            return
        curves: dict[int, dict[int, float]] = defaultdict(dict)
        changed = sql.or_(_evaluations.c.trial > newest, _evaluations.c.trial.in_(self.unfinished))
        columns = sql.select(_evaluations.c.trial, _evaluations.c.step, _evaluations.c.value)
        for number, step, value in tx.execute(columns.where(_evaluations.c.study == self._study, changed)):
            curves[number][step] = value
        for row in rows:
            trial = self.trials[row.number] = TrialRecord(**row._mapping)
            self.curves[trial.number] = dict(sorted(curves[trial.number].items()))
            self.tried.add(canonical(trial.params))
            self.unfinished[trial.number] = trial
            if trial.finished:
                del self.unfinished[trial.number]
            if trial.state == State.COMPLETE and self.beats_best(trial):
                self.best = trial

    def beats_best(self, trial: TrialRecord) -> bool:
        return self.best is None or self._metric.better(trial.value or 0.0, self.best.value or 0.0)
