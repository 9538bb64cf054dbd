"""The writes of a trial whose objective suggests its own parameters. They are fenced like any other."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import optuna
import sqlalchemy as sql

from hptune.config.space import Branch
from hptune.core.events import Evaluation
from hptune.core.protocols import Artifacts
from hptune.search.records import State, TrialRecord
from hptune.search.suggestions import CONSTRAINTS, DOMAINS, USER_ATTRS, domain_as_json, widened_outline
from hptune.search.view import Encoding
from hptune.storage import catalog, optuna_compat, tables
from hptune.storage.claims import Claims
from hptune.storage.trial_writer import Change, TrialWriter

T = TypeVar("T")

_evaluations = tables.evaluations
_HUGE = 1e100
BATCH_SECONDS = 0.25
"""Reports that come faster than this are stored together, and judged by the same view of the other trials."""


class ObjectiveWriter(TrialWriter):
    """It stores the pruner's notes with the next write, and the result and the constraints when the trial ends."""

    def __init__(self, claims: Claims, trial: TrialRecord, artifacts: Artifacts) -> None:
        super().__init__(claims, trial, artifacts)
        self.curve: dict[int, float] = {}
        self.pruner_notes: dict[str, Any] = {}
        self.result: dict[str, float] | None = None
        """What the objective returned, or no metrics if it rejected its settings."""
        self.constraints: dict[str, float] = {}
        self.stops_study = self._has_reported = False
        self._unwritten_steps: list[int] = []
        self._next_write = 0.0

    def _write(self, work: Callable[[Change], None], lock_study: bool = False) -> None:
        def after_reports(change: Change) -> None:
            change.trial.memo = change.trial.memo | self.pruner_notes
            # They are stored already if this same write was committed before, and only the answer was lost.
            if self._unwritten_steps and change.trial.epochs < len(self.curve):
                self._insert_reports(change)
            work(change)

        super()._write(after_reports, lock_study)
        self._unwritten_steps, self._next_write = [], time.monotonic() + BATCH_SECONDS

    def _insert_reports(self, change: Change) -> None:
        trial, reports = change.trial, {step: self.curve[step] for step in self._unwritten_steps}
        shared = {"study": trial.study, "trial": trial.number, "usage": {}, "details": {"steps": [], "histograms": {}}}
        rows = []
        for count, (step, value) in enumerate(reports.items(), len(self.curve) - len(reports) + 1):
            # Only Optuna's table can hold a NaN or an infinity.
            if math.isfinite(value):
                rows.append({**shared, "step": step, "epoch": count, "value": value, "metrics": self._named(value)})
        if rows:
            change.tx.execute(_evaluations.insert(), rows)
        optuna_compat.insert_intermediate_values(change.tx.connection, change.optuna_id, reports)
        trial.epochs = len(self.curve)

    def _named(self, value: float) -> dict[str, float]:
        return {self._goals.metrics[0].name: value}

    def rewind(self, to_start: bool = False) -> None:
        """An earlier attempt's reports stay until this one reports: the objective may have a checkpoint of its own."""

        def read_reports(change: Change) -> None:
            self.curve = dict(sorted(change.tx.optuna.get_trial(change.optuna_id).intermediate_values.items()))

        self.seconds = 0.0
        if self.stored.generation:
            self._write(read_reports)

    def _drop_reports(self, first_step: int) -> None:
        self.curve = {step: value for step, value in self.curve.items() if step < first_step}

        def work(change: Change) -> None:
            self._delete_evaluations(change, after_step=first_step - 1)
            change.trial.epochs = len(self.curve)
            if not self.curve:
                change.trial.memo = optuna_compat.without_rung_values(change.trial.memo)

        self._write(work)

    def set_param(self, branch: Branch, value: Any, is_new: bool) -> None:
        """`is_new` says that no other trial is known to have suggested this name from this domain."""
        name, encoding = branch.name, Encoding(branch)
        internal = encoding.distribution.to_internal_repr(encoding.to_optuna(value))

        def work(change: Change) -> None:
            trial = change.trial
            if name in trial.params:
                return
            if is_new:
                query = sql.select(tables.studies.c.outline).where(tables.studies.c.id == trial.study)
                outline = widened_outline(change.tx.execute(query).scalar_one(), branch)
                catalog.update_row(change.tx, self.claims.record, outline=outline)
            change.tx.optuna.set_trial_param(change.optuna_id, name, internal, encoding.distribution)
            trial.params, trial.settings = trial.params | {name: value}, trial.settings | {name: value}
            trial.memo = _with_entry(trial.memo, DOMAINS, name, domain_as_json(branch.domain))

        if name not in self.stored.params:
            self._write(work, lock_study=is_new)

    def report(self, value: float, step: int) -> Evaluation | None:
        """Returns the evaluation to show, unless the value is not finite."""
        if step >= 2**31 and not self.claims.database.file:
            raise ValueError(f"The step is {step}, but this database stores steps below 2**31. Count in larger units.")
        if self.curve and not self._has_reported:
            self._drop_reports(first_step=step)
        self._has_reported = True
        if step in self.curve:
            # An earlier attempt reported its steps in another order.
            return None
        self.curve[step] = value
        self._unwritten_steps.append(step)
        self.flush()
        return Evaluation(step, len(self.curve), self._named(value)) if math.isfinite(value) else None

    def flush(self) -> None:
        """Stores the reports that have waited long enough."""
        if self._unwritten_steps and time.monotonic() >= self._next_write:
            self._write(lambda change: None)

    def set_attr(self, kind: str, key: str, value: Any) -> None:
        """`kind` is USER_ATTRS or SYSTEM_ATTRS."""

        def work(change: Change) -> None:
            storage = change.tx.optuna
            write = storage.set_trial_user_attr if kind == USER_ATTRS else storage.set_trial_system_attr
            write(change.optuna_id, key, value)
            change.trial.memo = _with_entry(change.trial.memo, kind, key, value)

        self._write(work)

    def use_study(self, work: Callable[[optuna.Study], T]) -> T:
        name, results = self.claims.record.name, []
        self._write(lambda change: results.append(work(optuna.Study(name, change.tx.optuna))), lock_study=True)
        return results[-1]

    def _close(self, change: Change, state: State, reason: str | None) -> None:
        trial, last_step = change.trial, max(self.curve, default=None)
        if state is State.COMPLETE:
            trial.set_best(self._goals, None, self.result, trial.model)
            trial.epochs = max(trial.epochs, 1)
        elif self.result is None and last_step is not None and math.isfinite(self.curve[last_step]):
            # As in Optuna, a pruned trial counts with its last report.
            trial.set_best(self._goals, None, self._named(self.curve[last_step]), None)
        if self.constraints:
            optuna_compat.set_constraints(change.tx.optuna, change.optuna_id, self.constraints)
            # hptune's JSON has no infinity.
            finite = {name: min(max(value, -_HUGE), _HUGE) for name, value in self.constraints.items()}
            trial.memo = trial.memo | {CONSTRAINTS: finite}
            trial.feasible = trial.feasible and max(finite.values()) <= 0
        super()._close(change, state, reason)
        if self.stops_study:
            catalog.update_row(change.tx, self.claims.record, stopped=True)

    def _why_infeasible(self, trial: TrialRecord) -> str:
        broken = [f"{name} is {value:.4g}" for name, value in self.constraints.items() if value > 0]
        return f"outside its constraints: {', '.join(broken)}" if broken else super()._why_infeasible(trial)


def _with_entry(memo: dict[str, Any], section: str, key: str, value: Any) -> dict[str, Any]:
    return memo | {section: memo.get(section, {}) | {key: value}}
