"""Writes the run on all rows that gives a cross-validated trial its model.

The trial is complete, so its row's owner, generation and checkpoint are free to serve that run.
"""

from typing import Any

from hptune.search.records import TrialRecord
from hptune.storage import tables
from hptune.storage.database import Transaction
from hptune.storage.trial_writer import LeaseLost, TrialWriter

_trials = tables.trials


class RefitWriter(TrialWriter):
    def claim(self) -> bool:
        """False if another worker is training it, or has just done so."""

        def write(tx: Transaction) -> TrialRecord | None:
            self.claims.row(tx, lock=True)
            trial = tables.trial_record(tx.execute(_trials.select().where(*self._where).with_for_update()).one())
            if trial.model or trial.owner in self.claims.living_others(tx):
                return None
            trial.owner, trial.generation = self.claims.worker.id, trial.generation + 1
            tx.execute(_trials.update().where(*self._where).values(owner=trial.owner, generation=trial.generation))
            return trial

        claimed = self.claims.database.write(write)
        self.stored = claimed or self.stored
        return claimed is not None

    def store(self, **columns: Any) -> None:
        """Sets these columns, and removes the checkpoint that they replace."""
        update = _trials.update().where(*self._where, _trials.c.generation == self.stored.generation).values(columns)
        if not self.claims.database.write(lambda tx: tx.execute(update).rowcount):
            raise LeaseLost("another worker has taken it over")
        before = self.stored.checkpoint
        vars(self.stored).update(columns)
        if before and before != self.stored.checkpoint:
            self.artifacts.remove(before)
