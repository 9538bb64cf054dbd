"""One worker's time on one study: it takes trials until none is left."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from hptune.artifacts.store import ArtifactStore
from hptune.config.errors import HptuneError
from hptune.config.study import Study
from hptune.objective import Attempt
from hptune.runner.process import Child
from hptune.search import queries
from hptune.search.database import Database
from hptune.search.lease import Lease, LeaseLost
from hptune.search.ledger import Ledger, NoTrial
from hptune.search.presence import Worker
from hptune.search.records import State, StudyRecord, TrialRecord
from hptune.tracking.observer import Observer, Observers, Outlook, TrialEnd
from hptune.tracking.trackers import trackers
from hptune.workers.heartbeat import Heartbeat
from hptune.workers.scoring import Scorer
from hptune.workers.signals import Shutdown

_FAILURES_ALIKE = 4
_OUTAGE_PATIENCE = 900.0
_POLL = 0.25
LOG = "output.log"


class Session:
    def __init__(
        self,
        database: Database,
        record: StudyRecord,
        study: Study,
        store: ArtifactStore,
        child: Child,
        observer: Observer,
        shutdown: Shutdown,
    ) -> None:
        self._database, self._record, self._study, self._store = database, record, study, store
        self._child, self._shutdown = child, shutdown
        self._ledger = Ledger(database, record, study, Worker.this_process())
        self._heartbeat = Heartbeat(self._ledger)
        self._observer = Observers([observer, *trackers(study, record.id, store, observer)])
        self._scorer = Scorer(self._ledger, child, store, observer)
        self._failures: list[str] = []
        self._best: TrialRecord | None = None
        self._leaving = False

    @contextmanager
    def attending(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self._database, "keep_trying", self._database.keep_trying)
            self._database.keep_trying, self._leaving = self._keep_trying, False
            stack.callback(self._observer.close)
            stack.enter_context(self._heartbeat)
            stack.callback(setattr, self, "_leaving", True)
            yield

    def _keep_trying(self, seconds: float) -> bool:
        if seconds > 3:
            self._observer.activity(f"Waiting for the database {self._database}")
        return seconds < (2 if self._leaving or self._shutdown.number else _OUTAGE_PATIENCE)

    def run(self) -> NoTrial:
        """Works until the study ends, and says why it has."""
        with self.attending():
            self._scorer.before_trials()
            while True:
                self._shutdown.check()
                outcome = self.advance()
                if outcome is None:
                    continue
                if outcome is not NoTrial.WAIT and self.conclude():
                    return outcome
                # Staying on means that a worker which dies now leaves nothing unfinished.
                self._observer.activity("Waiting for the other workers")
                time.sleep(_POLL)

    def advance(self) -> NoTrial | None:
        """Runs one trial, or says why there is none."""
        if self._heartbeat.out_of_time:
            self._heartbeat.beat()
        claimed = self._ledger.claim()
        if isinstance(claimed, NoTrial):
            return claimed
        self._look_ahead()
        lease = Lease(self._ledger, claimed, self._store.remove)
        attempt = Attempt(lease, self._study, self._child, self._store, self._observer, self._halted)
        try:
            self._attempt(attempt, lease)
        except LeaseLost as loss:
            self._observer.notice(f"Trial {claimed.number} is no longer this worker's: {loss}.")
            self._observer.trial_dropped()
            return None
        self._stop_if_all_fail(lease.trial)
        return None

    def _halted(self) -> bool:
        return self._shutdown.number is not None or self._heartbeat.out_of_time

    def _attempt(self, attempt: Attempt, lease: Lease) -> None:
        try:
            if not self._halted():
                attempt.run(self._record.resolved)
        except (HptuneError, KeyboardInterrupt):
            self._leaving = True
            with suppress(HptuneError, LeaseLost):
                self._let_go(attempt, lease)
            raise
        finally:
            self._save_output(lease.trial)
        self._let_go(attempt, lease)

    def _let_go(self, attempt: Attempt, lease: Lease) -> None:
        if lease.trial.state == State.RUNNING:
            # With no finished model yet, the work is kept for a longer time limit to continue.
            if self._heartbeat.out_of_time and self._best and not lease.trial.defaults:
                lease.finish(State.PRUNED, NoTrial.TIME.value)
            else:
                lease.release(attempt.checkpoint)
        trial = lease.trial
        leads = trial.model and trial.state == State.COMPLETE and self._leads(trial)
        self._observer.trial_ended(
            TrialEnd(
                attempt.start,
                str(trial.state),
                trial.value,
                trial.reason,
                trial.seconds,
                history=lambda: self._database.read(lambda tx: queries.evaluations(tx, trial)),
                winning_model=partial(self._store.reading, trial.model) if trial.model and leads else None,
            )
        )

    def _leads(self, trial: TrialRecord) -> bool:
        best = self._best
        return best is None or self._study.metric.better(trial.value or 0.0, best.value or 0.0)

    def _save_output(self, trial: TrialRecord) -> None:
        if output := self._child.take_output():
            self._store.append(f"{trial.home}/{LOG}", self._database.redact(output.decode(errors="replace")))

    def _look_ahead(self) -> None:
        trials, budget = self._ledger.history.trials.values(), self._heartbeat.budget
        complete = [trial for trial in trials if trial.state == State.COMPLETE]
        self._best = best = min(complete, key=lambda trial: self._study.metric.rank(trial.value or 0.0), default=None)
        finished = len(trials) - len(self._ledger.history.unfinished)
        spent = {"trials": finished, "timeout": self._heartbeat.active_seconds}
        spent["total_epochs"] = sum(trial.epochs for trial in trials) if budget["total_epochs"] else 0
        share = max(spent[name] / limit for name, limit in budget.items() if limit)
        self._observer.outlook(Outlook(finished, (best.number, best.value or 0.0) if best else None, min(share, 1.0)))

    def _stop_if_all_fail(self, trial: TrialRecord) -> None:
        if self._best or trial.state != State.FAILED or not trial.reason:
            return
        self._failures.append(re.sub(r"0x\w+|[-+]?\d[\d.e+-]*", "#", trial.reason))
        if self._failures[-_FAILURES_ALIKE:] == self._failures[-1:] * _FAILURES_ALIKE:
            log = f"{trial.home}/{LOG}"
            see = (
                f" The output of the last is in {self._store.roots[0]}/{log}."
                if log in self._store.children(trial.home)
                else ""
            )
            raise HptuneError(
                f"The first {_FAILURES_ALIKE} trials all failed alike, so the study stops: {trial.reason}.{see} "
                "Mend the cause and run again; --retry-failed repeats their settings."
            )

    def conclude(self) -> bool:
        """Takes the closing scores and tidies up. False while another worker is still scoring."""
        if not self._scorer.after_trials():
            return False
        self._database.read(self._ledger.history.refresh)
        # Finished trials are noted first: a model that is kept later belongs to a trial that is not swept.
        finished = {trial.home for trial in self._ledger.history.trials.values() if trial.finished}
        kept = {
            trial.model for trial in self._database.read(lambda tx: queries.trials(tx, self._record, with_model=True))
        }
        for home in finished.intersection(self._store.children()):
            inside = set(self._store.children(home))
            unused = inside - kept - {f"{home}/{LOG}"}
            for key in [home] if unused == inside else unused:
                self._store.remove(key)
        return True
