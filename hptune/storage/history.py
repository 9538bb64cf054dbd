"""Keeps a worker's history up to date by reading only what can have changed."""

from collections import defaultdict

import sqlalchemy as sql

from hptune.core.metrics import Goals
from hptune.search.history import History
from hptune.search.records import State
from hptune.storage import tables
from hptune.storage.database import Transaction

_trials, _evaluations = tables.trials.c, tables.evaluations.c


class StoredHistory(History):
    def __init__(self, study_id: str, goals: Goals) -> None:
        super().__init__(goals)
        self._study_id = study_id

    def refresh(self, tx: Transaction) -> None:
        """Call before the transaction writes any trial: what is read here is kept even if it rolls back."""
        newest, stale = next(reversed(self.trials), -1), self._stale_numbers(tx)

        def read_changed(query: sql.Select, number: sql.ColumnElement) -> sql.Result:
            # With OR in place of the union, SQLite reads every row of the study.
            return tx.execute(sql.union_all(query.where(number > newest), query.where(number.in_(stale))))

        rows = read_changed(tables.trials.select().where(_trials.study == self._study_id), _trials.number).all()
        if not rows:
            return
        names = self.goals.names
        # A single metric has a column to itself, which saves parsing JSON.
        column = _evaluations.value if len(names) == 1 else _evaluations.metrics
        query = sql.select(_evaluations.trial, _evaluations.step, column).where(_evaluations.study == self._study_id)
        evaluations: dict[int, dict[int, dict[str, float]]] = defaultdict(dict)
        for number, step, stored in read_changed(query, _evaluations.trial):
            evaluations[number][step] = {names[0]: stored} if len(names) == 1 else stored
        for row in sorted(rows, key=lambda row: row.number):
            self.update(tables.trial_record(row), evaluations[row.number])

    def _stale_numbers(self, tx: Transaction) -> set[int]:
        """The unfinished trials that may have changed. One paused at a rung changes only with its generation."""
        at_rung = {(number, trial.generation) for number, trial in self.unfinished.items() if trial.awaiting_promotion}
        if at_rung:
            paused = (_trials.study == self._study_id, _trials.state == State.PAUSED)
            at_rung &= set(map(tuple, tx.execute(sql.select(_trials.number, _trials.generation).where(*paused))))
        outdated = {number for number, trial in self.outdated.items() if not trial.finished}
        return outdated | self.unfinished.keys() - {number for number, _ in at_rung}
