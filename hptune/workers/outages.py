"""How long a worker waits for its database."""

from hptune.search.database import Database
from hptune.tracking.observer import Observer
from hptune.workers.signals import Shutdown

_PATIENCE = 900.0
_FIRST_CONTACT = 3.0
"""A database that has never answered is more likely misspelled than restarting."""


def ride_out_outages(database: Database, shutdown: Shutdown, observer: Observer) -> None:
    def keep_trying(seconds: float) -> bool:
        if seconds > 4:
            observer.activity(f"Waiting for the database {database}")
        if shutdown.number:
            return seconds < 2
        return seconds < (_PATIENCE if database.has_answered or database.file else _FIRST_CONTACT)

    database.keep_trying = keep_trying
