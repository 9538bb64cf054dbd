"""Queues a study for `hptune worker`."""

from hptune.storage.urls import sqlite_file
from hptune.study.bundles import Bundle
from hptune.study.open import Target
from hptune.worker.outages import wait_for_database
from hptune.worker.supervisor import supervise


def submit(target: Target, *, fresh: bool = False, retry_failed: bool = False, keep_scores: bool = False) -> str:
    """Stores the study with its files, and says in which storage it waits."""
    study, data = target.open(None if fresh else target.find(wait_for_database))
    bundle = Bundle(study, sqlite_file(target.storage))
    with supervise(target, study, data, remote=True) as supervisor:
        record = supervisor.register(fresh, retry_failed, keep_scores)
        for notice in bundle.notices():
            supervisor.progress.notice(notice)
        bundle.submit(supervisor.database, record, target.store(record), queued=True)
        return str(supervisor.database)
