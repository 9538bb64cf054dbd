"""The writes of a trial whose objective suggests its own parameters. They are fenced like any other."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import optuna
import sqlalchemy as sql

from hptune.config.space import Branch
from hptune.core.events import Evaluation
from hptune.core.protocols import Artifacts
from hptune.search.dynamic_pruning import DynamicPruner
from hptune.search.dynamic_sampling import DynamicSampler
from hptune.search.records import State, TrialRecord
from hptune.search.suggestions import CONSTRAINTS, DOMAINS, USER_ATTRS, domain_as_json, widened_outline
from hptune.search.view import Encoding
from hptune.storage import catalog, optuna_compat, tables
from hptune.storage.claims import Claims
from hptune.storage.earlier_study import study_before
from hptune.storage.trial_writer import Change, Trial, TrialWriter

T = TypeVar("T")

_evaluations = tables.evaluations
_HUGE = 1e100
_BATCH_SECONDS = 0.25
"""Reports that come faster than this are stored together, and judged by the same view of the other trials."""


class ObjectiveTrial(Trial, Protocol):
    """Where an objective's calls go."""

    def sample(self, branch: Branch) -> Any:
        """A value for a parameter that the trial is not given."""

    def set_param(self, branch: Branch, value: Any) -> None:
        """Stores a value before the objective gets it, so that a rerun after a crash gets the same."""

    def report(self, value: float, step: int) -> Evaluation | None:
        """Returns the evaluation to show, which a value that is not finite does not make."""

    def flush(self) -> None:
        """Stores the reports that have waited long enough."""

    def should_prune(self) -> bool: ...

    def set_attr(self, kind: str, key: str, value: Any) -> None:
        """`kind` is USER_ATTRS or SYSTEM_ATTRS."""

    def set_constraints(self, constraints: dict[str, float]) -> None:
        """They are stored when the trial ends."""

    def set_result(self, metrics: dict[str, float]) -> None:
        """What the objective returned, or no metrics if it rejected its settings. It is stored when the trial ends."""

    def use_study(self, work: Callable[[optuna.Study], T]) -> T: ...

    def stop_study(self) -> bool:
        """Pauses the search when this trial ends. Returns False if the trial is no part of a search."""


class ObjectiveWriter(TrialWriter, ObjectiveTrial):
    def __init__(self, claims: Claims, trial: TrialRecord, artifacts: Artifacts, pruner: DynamicPruner) -> None:
        super().__init__(claims, trial, artifacts)
        assert isinstance(claims.sampler, DynamicSampler)
        self._sampler, self._pruner = claims.sampler, pruner
        self._curve: dict[int, float] = {}
        self._unwritten_steps: list[int] = []
        self._pruner_notes: dict[str, Any] = {}
        self._has_reported = self._pruned_at_rung = self._stops_study = False
        self._judged_reports = 0
        self._next_write = self._next_refresh = 0.0
        self._result: dict[str, float] | None = None
        self._constraints: dict[str, float] = {}
        self._earlier_study: optuna.Study | None = None

    def _write(self, work: Callable[[Change], None], lock_study: bool = False) -> None:
        def after_reports(change: Change) -> None:
            change.trial.memo = change.trial.memo | self._pruner_notes
            # They are stored already if this same write was committed before, and only the answer was lost.
            if self._unwritten_steps and change.trial.epochs < len(self._curve):
                self._insert_reports(change)
            work(change)

        super()._write(after_reports, lock_study)
        self._unwritten_steps, self._next_write = [], time.monotonic() + _BATCH_SECONDS

    def _insert_reports(self, change: Change) -> None:
        trial, reports = change.trial, {step: self._curve[step] for step in self._unwritten_steps}
        shared = {"study": trial.study, "trial": trial.number, "usage": {}, "details": {"steps": [], "histograms": {}}}
        rows = []
        for count, (step, value) in enumerate(reports.items(), len(self._curve) - len(reports) + 1):
            # Only Optuna's table can hold a NaN or an infinity.
            if math.isfinite(value):
                rows.append({**shared, "step": step, "epoch": count, "value": value, "metrics": self._named(value)})
        if rows:
            change.tx.execute(_evaluations.insert(), rows)
        optuna_compat.insert_intermediate_values(change.tx.connection, change.optuna_id, reports)
        trial.epochs = len(self._curve)

    def _named(self, value: float) -> dict[str, float]:
        return {self._goals.metrics[0].name: value}

    def rewind(self, to_start: bool = False) -> None:
        """An earlier attempt's reports stay until this one reports: the objective may have a checkpoint of its own."""

        def read_reports(change: Change) -> None:
            self._curve = dict(sorted(change.tx.optuna.get_trial(change.optuna_id).intermediate_values.items()))

        self.seconds = 0.0
        if self.stored.generation:
            self._write(read_reports)

    def _drop_reports(self, first_step: int) -> None:
        self._curve = {step: value for step, value in self._curve.items() if step < first_step}

        def work(change: Change) -> None:
            trial, columns = change.trial, _evaluations.c
            dropped = (columns.study == trial.study, columns.trial == trial.number, columns.step >= first_step)
            change.tx.execute(_evaluations.delete().where(*dropped))
            optuna_compat.delete_intermediate_values(change.tx.connection, change.optuna_id, after_step=first_step - 1)
            trial.epochs = len(self._curve)
            if not self._curve:
                trial.memo = optuna_compat.without_rung_values(trial.memo)

        self._write(work)

    def sample(self, branch: Branch) -> Any:
        return self._sampler.sample(self._claims.history, self.stored, branch)

    def set_param(self, branch: Branch, value: Any) -> None:
        name, encoding, is_new = branch.name, Encoding(branch), not self._sampler.has_seen(branch)
        internal = encoding.distribution.to_internal_repr(encoding.to_optuna(value))

        def work(change: Change) -> None:
            trial = change.trial
            if name in trial.params:
                return
            if is_new:
                query = sql.select(tables.studies.c.outline).where(tables.studies.c.id == trial.study)
                outline = widened_outline(change.tx.execute(query).scalar_one(), branch)
                catalog.update_row(change.tx, self._claims.record, outline=outline)
            change.tx.optuna.set_trial_param(change.optuna_id, name, internal, encoding.distribution)
            trial.params, trial.settings = trial.params | {name: value}, trial.settings | {name: value}
            trial.memo = _with_entry(trial.memo, DOMAINS, name, domain_as_json(branch.domain))

        if name not in self.stored.params:
            self._write(work, lock_study=is_new)

    def report(self, value: float, step: int) -> Evaluation | None:
        if step >= 2**31 and not self._claims.database.file:
            raise ValueError(f"The step is {step}, but this database stores steps below 2**31. Count in larger units.")
        if self._curve and not self._has_reported:
            self._drop_reports(first_step=step)
        self._has_reported = True
        if step in self._curve:
            # An earlier attempt reported its steps in another order.
            return None
        self._curve[step] = value
        self._unwritten_steps.append(step)
        self.flush()
        return Evaluation(step, len(self._curve), self._named(value)) if math.isfinite(value) else None

    def flush(self) -> None:
        if self._unwritten_steps and time.monotonic() >= self._next_write:
            self._write(lambda change: None)

    def should_prune(self) -> bool:
        if not (self._pruner.active and self._curve) or self._pruned_at_rung:
            return self._pruned_at_rung
        if (start := time.monotonic()) >= self._next_refresh:
            self._claims.database.read(self._claims.history.refresh)
            # A refresh reads every running trial's reports, which may be many thousands.
            self._next_refresh = start + max(_BATCH_SECONDS, 10 * (time.monotonic() - start))
        trial = replace(self.stored, memo=self.stored.memo | self._pruner_notes)
        prune, memo = self._pruner.should_prune(trial, self._curve, self._judged_reports)
        self._pruner_notes |= {key: value for key, value in memo.items() if key not in trial.memo}
        self._judged_reports = len(self._curve)
        # `promote` judges only at rungs, but an objective may not act on the first answer.
        self._pruned_at_rung = prune and self._claims.study.spec.search.pruner.name == "promote"
        return bool(prune)

    def set_attr(self, kind: str, key: str, value: Any) -> None:
        def work(change: Change) -> None:
            storage = change.tx.optuna
            write = storage.set_trial_user_attr if kind == USER_ATTRS else storage.set_trial_system_attr
            write(change.optuna_id, key, value)
            change.trial.memo = _with_entry(change.trial.memo, kind, key, value)

        self._write(work)

    def set_constraints(self, constraints: dict[str, float]) -> None:
        self._constraints = constraints

    def set_result(self, metrics: dict[str, float]) -> None:
        self._result = metrics

    def use_study(self, work: Callable[[optuna.Study], T]) -> T:
        database, record, results = self._claims.database, self._claims.record, []
        if record.parent and (number := self.stored.retry_of) is not None:
            if self._earlier_study is None:
                self._earlier_study = study_before(database, self._claims.study, (record.parent, number))
            return work(self._earlier_study)
        self._write(lambda change: results.append(work(optuna.Study(record.name, change.tx.optuna))), lock_study=True)
        return results[-1]

    def stop_study(self) -> bool:
        self._stops_study = self._claims.record.parent is None
        return self._stops_study

    def _close(self, change: Change, state: State, reason: str | None) -> None:
        trial, last_step = change.trial, max(self._curve, default=None)
        if state is State.COMPLETE:
            trial.set_best(self._goals, None, self._result, trial.model)
            trial.epochs = max(trial.epochs, 1)
        elif self._result is None and last_step is not None and math.isfinite(self._curve[last_step]):
            # As in Optuna, a pruned trial counts with its last report.
            trial.set_best(self._goals, None, self._named(self._curve[last_step]), None)
        if self._constraints:
            optuna_compat.set_constraints(change.tx.optuna, change.optuna_id, self._constraints)
            # hptune's JSON has no infinity.
            finite = {name: min(max(value, -_HUGE), _HUGE) for name, value in self._constraints.items()}
            trial.memo = trial.memo | {CONSTRAINTS: finite}
            trial.feasible = trial.feasible and max(finite.values()) <= 0
        super()._close(change, state, reason)
        if self._stops_study:
            catalog.update_row(change.tx, self._claims.record, stopped=True)

    def _why_infeasible(self, trial: TrialRecord) -> str:
        broken = [f"{name} is {value:.4g}" for name, value in self._constraints.items() if value > 0]
        return f"outside its constraints: {', '.join(broken)}" if broken else super()._why_infeasible(trial)


def _with_entry(memo: dict[str, Any], section: str, key: str, value: Any) -> dict[str, Any]:
    return memo | {section: memo.get(section, {}) | {key: value}}
