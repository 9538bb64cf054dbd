"""Hands out a study's trials to one worker, within the budget that all its workers share."""

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Any

import sqlalchemy as sql
from optuna.trial import TrialState

from hptune.config.study import Study
from hptune.core.errors import HptuneError
from hptune.search.code_versions import Digests, comparable, current_index
from hptune.search.dynamic_sampling import DynamicSampler
from hptune.search.forecast import Forecast
from hptune.search.promotion import Standings
from hptune.search.records import LEADER_RERUN, TIME_LIMIT, State, TrialRecord
from hptune.search.sampling import NoTimeForARun, Proposal, Sampler
from hptune.search.scheduler import BudgetLeft, Scheduler
from hptune.search.view import Encodings, frozen_trial
from hptune.storage import catalog, optuna_compat, presence, tables
from hptune.storage.catalog import StudyRecord
from hptune.storage.database import Database, Transaction
from hptune.storage.history import StoredHistory

_studies, _trials = tables.studies, tables.trials
_CHANGING_COLUMNS = ("budget", "active_seconds", "sampler_memo", "retries", "warm_start", "plan", "stopped", "outputs")
_MAX_RENEWAL_LAG = 2.0
"""Active time is counted up to the latest renewal of a lease, which is at most this many seconds ago."""


class NoTrial(Enum):
    """Why a worker gets no trial. Except for WAIT, the value says why the study has ended."""

    WAIT = "other workers are finishing their trials"
    TRIALS = "the budget of trials is spent"
    EPOCHS = "the budget of epochs cannot pay for another trial"
    TIME = TIME_LIMIT
    STOPPED = "it was paused by `hptune stop`"
    SPACE = "every setting of the search space has been tried"
    CODE = "its code has been changed meanwhile"


class StudyGone(HptuneError):
    pass


class Claims:
    def __init__(self, database: Database, record: StudyRecord, study: Study, worker: presence.Worker) -> None:
        self.database, self.record, self.study, self.worker = database, record, study, worker
        self.trusts_clock: Callable[[], bool] = lambda: True
        """False just after an outage, when the other workers need time to renew their leases."""
        self.out_of_time: Callable[[], bool] = lambda: False
        self.history = StoredHistory(record.id, study.goals)
        self.outputs = record.outputs
        self.scheduler = Scheduler(study, self.history)
        self.sampler = DynamicSampler(study) if study.task.suggests_params else Sampler(study)
        self._encodings = Encodings(study.space)
        self._code_versions, self._code_version = record.code, len(record.code) - 1
        self._promoter = self.scheduler.promoter
        # The forecast reads in the middle of a trial, when `history` must stay as it was at the claim.
        self._forecast_history = StoredHistory(record.id, study.goals)
        self._forecast = Forecast(study, self._forecast_history, worker.id)

    def row(self, tx: Transaction, lock: bool = False) -> Any:
        """The study's changing columns. With `lock`, other workers wait here until the transaction ends."""
        since_renewal = (tx.now - _studies.c.active_until).label("since_renewal")
        # Deleting or renaming a study in the dashboard leaves hptune's rows behind, and frees Optuna's id.
        in_optuna = optuna_compat.study_has_attribute(self.record.optuna_id, catalog.ID_ATTRIBUTE, self.record.id)
        columns = (_studies.c[name] for name in _CHANGING_COLUMNS)
        query = sql.select(*columns, since_renewal).where(_studies.c.id == self.record.id, in_optuna)
        if row := tx.execute(query.with_for_update(of=_studies) if lock else query).first():
            return row
        raise StudyGone(f"The study {self.record.name} was deleted or renamed in {self.database} while it ran.")

    def living_others(self, tx: Transaction) -> set[str]:
        return presence.living(tx, self.record.id, expired_too=not self.trusts_clock()).keys() - {self.worker.id}

    def optuna_id(self, tx: Transaction, number: int) -> int:
        return tx.optuna.get_trial_id_from_study_id_trial_number(self.record.optuna_id, number)

    def claim(self, code: Digests | None = None) -> TrialRecord | NoTrial:
        """An unfinished trial that no live worker holds, or else a new one. `code` is what it would run."""
        return self.database.write(lambda tx: self._claim(tx, code))

    def _is_current(self, tx: Transaction, code: Digests) -> bool:
        """Whether the study still runs this code, and the history still knows which trials are outdated."""
        search = self.record.parent or self.record.id
        versions = tx.execute(sql.select(_studies.c.code).where(_studies.c.id == search)).scalar_one()
        if (index := current_index(versions, code)) is None:
            return False
        self._code_versions, self._code_version = versions, index
        return comparable(self.record.code) == [i for i in comparable(versions) if i < len(self.record.code)]

    def _claim(self, tx: Transaction, code: Digests | None) -> TrialRecord | NoTrial:
        row = self.row(tx, lock=True)
        self.outputs = row.outputs
        if row.stopped:
            return NoTrial.STOPPED
        if code and not self._is_current(tx, code):
            return NoTrial.CODE
        self.history.refresh(tx)
        unfinished = list(self.history.unfinished.values())
        living = self.living_others(tx) if unfinished else set()
        free = [trial for trial in unfinished if trial.owner not in living and not trial.resting]
        out_of_time = row.active_seconds >= (row.budget["timeout"] or math.inf)
        if out_of_time:
            # A trial left by a dead worker is still taken, to be closed.
            free = [trial for trial in free if trial.state == State.RUNNING or trial.reason]
        for trial in free:
            if taken := self._take(tx, trial):
                return taken
        standings = None
        if self._promoter and (row.budget["timeout"] or any(trial.resting for trial in unfinished)):
            standings = self._promoter.standings()
        outcome = NoTrial.TIME if out_of_time else self._next(tx, row, standings)
        if isinstance(outcome, TrialRecord):
            return outcome
        if any(trial.state == State.RUNNING for trial in unfinished):
            return NoTrial.WAIT
        # With no finished model, paused trials are kept for a larger budget to continue.
        if standings and standings.paused and self.history.best:
            return self._take(tx, standings.paused[0].trial, reason="it was not promoted") or NoTrial.WAIT
        # Until now they were kept, in case the edit was undone or declared harmless.
        if (left := [trial for trial in self.history.outdated.values() if not trial.finished]) and self.history.best:
            is_free = left[0].owner not in self.living_others(tx)
            return (is_free and self._take(tx, left[0], reason="the code has changed since it began")) or NoTrial.WAIT
        return outcome

    def _next(self, tx: Transaction, row: Any, standings: Standings | None) -> TrialRecord | NoTrial:
        """A promoted trial, or else a new one, or else a leader to finish."""
        if standings is None:
            return self._create(tx, row)
        _, epochs, seconds = self.budget_left(row)
        if not (due := standings.due(epochs, seconds, closing=False)):
            if evicted := standings.trial_to_evict():
                return self._take(tx, evicted.trial, reason="it made room for more promising trials") or NoTrial.WAIT
            # Under `model: auto` runs differ in length, and the sampler picks a model that has time to finish.
            too_late = self.history.best and seconds < standings.run_seconds()
            too_late = too_late and not (row.retries or self.study.shortlist)
            outcome = NoTrial.TIME if too_late else self._create(tx, row, standings.reserved_epochs(epochs))
            if not isinstance(outcome, NoTrial):
                return outcome
            if not (due := standings.due(epochs, seconds, closing=True)):
                return outcome
        return self._take(tx, due[0].trial, reserved_epochs=due[0].trial.epochs + due[0].epochs_left) or NoTrial.WAIT

    def _take(self, tx: Transaction, trial: TrialRecord, **columns: Any) -> TrialRecord | None:
        orphaned = trial.owner not in (None, self.worker.id)
        where = (_trials.c.study == trial.study, _trials.c.number == trial.number)
        # Its owner may wake and write right now. The row's lock puts that write before or after this one.
        unchanged = (_trials.c.generation == trial.generation, _trials.c.state == trial.state)
        taken = {"state": State.RUNNING, "owner": self.worker.id, "resting": False, **columns}
        counters = {"generation": trial.generation + 1, "lost_workers": _trials.c.lost_workers + int(orphaned)}
        if not tx.execute(_trials.update().where(*where, *unchanged).values(**taken, **counters)).rowcount:
            return None
        optuna_id = self.optuna_id(tx, trial.number)
        if tx.optuna.get_trial(optuna_id).state is TrialState.WAITING:
            tx.optuna.set_trial_state_values(optuna_id, TrialState.RUNNING)
        return TrialRecord(**tx.execute(_trials.select().where(*where)).one()._mapping)

    def _create(self, tx: Transaction, row: Any, reserved_epochs: float = 0) -> TrialRecord | NoTrial:
        if row.plan:
            return self._rerun(tx, row.plan)
        if leader := self.history.leader_to_rerun(self._code_versions):
            rerun = replace(
                self.sampler.repeat_after_edit(leader.params), defaults=leader.defaults, origin=LEADER_RERUN
            )
            return self._insert(tx, rerun, retry_of=leader.number)
        if row.retries:
            failed = self.history.trials[row.retries[0]]
            catalog.update_row(tx, self.record, retries=row.retries[1:])
            retry = replace(self.sampler.repeat(failed.params), defaults=failed.defaults)
            return self._insert(tx, retry, retry_of=failed.number)
        if self.budget_left(row).trials <= 0:
            return NoTrial.TRIALS
        memo = dict(row.sampler_memo)
        try:
            proposal = self.sampler.propose(self.history, memo, row.warm_start, self.budget_left(row).seconds)
        except NoTimeForARun:
            return NoTrial.TIME
        if proposal is None:
            return NoTrial.SPACE
        # A trial reserves all its epochs at the start, so that the budget never ends it early.
        first_rung = self._promoter.epochs_to_first_rung(proposal.settings) if self._promoter else 0
        if max(proposal.settings.get("epochs", 1), first_rung + reserved_epochs) > self.budget_left(row).epochs:
            return NoTrial.EPOCHS
        if memo != row.sampler_memo:
            catalog.update_row(tx, self.record, sampler_memo=memo)
        return self._insert(tx, proposal)

    def _rerun(self, tx: Transaction, plan: dict[str, Any]) -> TrialRecord | NoTrial:
        """The next run that `hptune confirm` asks for."""
        if not (missing := self.history.missing_reruns(plan)):
            return NoTrial.TRIALS
        planned, seed = missing[0]
        facts = {"precision": planned["precision"]} if planned["precision"] else {}
        proposal = self.sampler.repeat(planned["params"])
        return self._insert(tx, proposal, retry_of=planned["number"], seed=seed, facts=facts)

    def _insert(self, tx: Transaction, proposal: Proposal, **columns: Any) -> TrialRecord:
        attributes = {"defaults": True} if proposal.defaults else {}
        encoded = self._encodings.to_optuna(proposal.settings)
        template = frozen_trial(0, TrialState.RUNNING, user_attrs=attributes, **encoded)
        number = tx.optuna.get_trial_number_from_id(tx.optuna.create_new_trial(self.record.optuna_id, template))
        space = self.study.space
        params = space.params(proposal.settings)
        settings = self.study.secrets.settings(space.used(proposal.settings))
        trial = TrialRecord(self.record.id, number, State.RUNNING, params, settings, owner=self.worker.id, **columns)
        trial.defaults, trial.origin, trial.code = proposal.defaults, proposal.origin, self._code_version
        # Until an objective has asked for its values, TPE's note of its draw keeps other workers away from them.
        trial.memo = proposal.memo if self.study.task.suggests_params else optuna_compat.without_tpe_draw(proposal.memo)
        trial.reserved_epochs = proposal.settings.get("epochs", 1)
        tx.execute(_trials.insert(), vars(trial))
        return trial

    def estimate_seconds_left(self, active_seconds: float) -> float | None:
        """How long the study will still train, or None if it is too early to tell."""

        def read(tx: Transaction) -> tuple[Any, int]:
            self._forecast_history.refresh(tx)
            return self.row(tx), 1 + len(self.living_others(tx))

        row, workers = self.database.read(read)
        return self._forecast.seconds_left(row.budget, row.retries, row.plan, workers, active_seconds)

    def budget_left(self, row: Any) -> BudgetLeft:
        """As of the history's last refresh."""
        limits = {name: limit or math.inf for name, limit in row.budget.items()}
        trials = limits["trials"] - self.history.budgeted_trials
        epochs = limits["total_epochs"] - self.history.charged_epochs + 1e-9
        return BudgetLeft(trials, epochs, limits["timeout"] - active_seconds_now(row))


def active_seconds_now(study_row: Any) -> float:
    return study_row.active_seconds + min(max(0.0, study_row.since_renewal), _MAX_RENEWAL_LAG)
