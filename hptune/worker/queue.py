"""A worker that stays up and serves every queued study."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from hptune.core.errors import HptuneError
from hptune.search.decisions import NoTrial
from hptune.storage import catalog, presence, urls
from hptune.storage.catalog import StudyRecord
from hptune.storage.claims import StudyGone
from hptune.storage.database import Database, StorageError
from hptune.study.open import open_bundle
from hptune.tracking.progress import Progress
from hptune.worker.child_process import Child
from hptune.worker.session import RepeatedFailure, Session
from hptune.worker.signals import Shutdown

_WARM_STUDIES = 2
"""How many training children stay alive. Each keeps its models in memory."""
_POLL_SECONDS = 0.5
_RETRY_SECONDS = 60.0


@dataclass
class _ServedStudy:
    """This worker's state for one submission of a study."""

    seconds: float
    """Time spent on it. A new study starts level with the least-served one."""
    not_before: float = 0.0
    refused: bool = False
    session: Session | None = None
    child: Child | None = None
    resources: ExitStack = field(default_factory=ExitStack)


class QueueWorker:
    def __init__(self, database: Database, progress: Progress, shutdown: Shutdown) -> None:
        self._database, self._progress, self._shutdown = database, progress, shutdown
        self._studies: dict[str, _ServedStudy] = {}
        self._failing: list[str] = []

    def serve(self, until_idle: bool) -> None:
        try:
            while True:
                self._shutdown.check()
                queued = self._queued()
                if until_idle and all(self._studies[key].refused for key in queued):
                    if queued:
                        raise HptuneError(f"This worker could not serve {', '.join(r.name for r in queued.values())}.")
                    if self._failing:
                        raise HptuneError(f"Stopped because their trials kept failing: {', '.join(self._failing)}.")
                    return
                ready = [key for key in queued if self._studies[key].not_before <= time.monotonic()]
                if not ready:
                    self._progress.activity(f"Waiting for work in {self._database}")
                    time.sleep(_POLL_SECONDS)
                    continue
                # Workers spread over the studies first, and then each shares its own time evenly.
                busy = self._worker_counts(queued) if len(ready) > 1 else {}
                key = min(ready, key=lambda key: (busy.get(key, 0), self._studies[key].seconds))
                self._run_one_trial(queued[key], key)
        finally:
            for entry in self._studies.values():
                entry.resources.close()

    def _queued(self) -> dict[str, StudyRecord]:
        queued = {record.bundle["key"]: record for record in catalog.listing(self._database, True) if record.bundle}
        for key in self._studies.keys() - queued.keys():
            self._studies.pop(key).resources.close()
        least_seconds = min((entry.seconds for entry in self._studies.values() if not entry.not_before), default=0.0)
        self._studies |= {key: _ServedStudy(least_seconds) for key in queued if key not in self._studies}
        return queued

    def _worker_counts(self, queued: dict[str, StudyRecord]) -> dict[str, int]:
        return self._database.read(
            lambda tx: {key: len(presence.living(tx, record.id)) for key, record in queued.items()}
        )

    def _run_one_trial(self, record: StudyRecord, key: str) -> None:
        # Moved to the end, so that the dict is ordered from the least recently served study.
        entry = self._studies[key] = self._studies.pop(key)
        for other in list(self._studies.values())[:-_WARM_STUDIES]:
            if other.child:
                other.child.kill()
        self._progress.switch_to(record.name, record.metric.name)
        start, entry.not_before, entry.refused = time.monotonic(), 0.0, False
        try:
            entry.session = entry.session or self._open(record, entry)
            outcome = entry.session.run_one()
            if outcome is NoTrial.WAIT:
                entry.not_before = time.monotonic() + _POLL_SECONDS
            elif outcome not in (None, NoTrial.STOPPED):
                catalog.dequeue(self._database, record)
                self._progress.notice(f"The study has ended: {outcome.value}.")
        except StorageError:
            raise
        except StudyGone as error:
            self._progress.notice(str(error))
        except RepeatedFailure as error:
            self._failing.append(record.name)
            catalog.dequeue(self._database, record)
            self._progress.notice(str(error))
        except HptuneError as error:
            # The problem may affect this machine only, and may be fixed while the worker runs.
            self._progress.notice(f"{error}\nThis worker leaves the study for now, and serves the others.")
            entry.resources.close()
            entry.session, entry.not_before, entry.refused = None, time.monotonic() + _RETRY_SECONDS, True
        finally:
            entry.seconds += time.monotonic() - start
            self._progress.switch_to("", "")

    def _open(self, record: StudyRecord, entry: _ServedStudy) -> Session:
        folder = Path(entry.resources.enter_context(tempfile.TemporaryDirectory(prefix="hptune-")))
        study, data = open_bundle(record, record.store(), folder, urls.passwords(self._database.url))
        entry.child = entry.resources.enter_context(Child(study, data, self._shutdown.check))
        session = Session(self._database, record, study, record.store(), entry.child, self._progress, self._shutdown)
        entry.resources.callback(session.close)
        return session
