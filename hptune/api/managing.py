"""Lists, reads and deletes stored studies."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from hptune.api.target import Target
from hptune.reporting import status
from hptune.search import catalog
from hptune.search.database import Database


def studies(storage: str) -> list[dict[str, Any]]:
    with Database(storage) as database:
        return [status.status(database, record, record.store()) for record in catalog.listing(database)]


def trials(target: Target) -> list[dict[str, Any]]:
    with target.database() as database:
        record = target.record(database)
        return status.trials(database, record, target.store(record))


def delete(target: Target) -> None:
    with target.database() as database:
        record = target.record(database)
        stores = []
        for own in (*catalog.listing(database, parent=record.id), record):
            catalog.delete(database, own)
            stores.append(target.store(own))
    for store in stores:
        store.remove()
    with suppress(OSError):
        Path(store.roots[0]).parent.rmdir()
