"""The connection to a storage. This is the one module that leans on Optuna's internals.

Optuna's storage methods each commit by themselves. Here they are made to join hptune's transaction instead, so a
trial is created together with its share of the budget, and every write to it is checked against its lease.
"""

import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql
from filelock import FileLock
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError
from sqlalchemy.orm import Session

from hptune.config.errors import HptuneError, InputError, missing_extra
from hptune.search import tables, urls

T = TypeVar("T")

_CLOCKS = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
    "mysql": "(unix_timestamp(now(6)) + 0E0)",
}
_SCHEMA_LOCKS = {
    "postgresql": ("SELECT pg_advisory_lock(7526752396011333)", "SELECT pg_advisory_unlock(7526752396011333)"),
    "mysql": ("SELECT GET_LOCK('hptune_schema', 600)", "SELECT RELEASE_LOCK('hptune_schema')"),
}


_SHORTEST_FROZEN_LIMIT = 10
"""Seconds. A sampler thinks inside a transaction, and must not be taken for frozen."""


class StorageError(HptuneError):
    pass


class Transaction:
    def __init__(self, database: "Database", connection: sql.Connection) -> None:
        self._database, self.connection = database, connection
        self.execute = connection.execute
        self.now = database.now

    @functools.cached_property
    def optuna(self) -> RDBStorage:
        """Optuna's storage, reading and writing inside this transaction."""
        storage = self._database.joined_storage
        storage.scoped_session.registry.set(Session(self.connection, join_transaction_mode="rollback_only"))
        return storage


class Database:
    def __init__(self, url: str) -> None:
        self.url = urls.parse_url(url)
        self.backend = self.url.get_backend_name()
        self.file = Path(self.url.database or "") if self.backend == "sqlite" else None
        self.now = sql.literal_column(_CLOCKS[self.backend], sql.Double)
        """The database's clock, in seconds: workers' own clocks need not agree."""
        self.keep_trying: Callable[[float], bool] = lambda seconds: (
            seconds < (60 if self.file or self.has_answered else 1)
        )
        """Whether to wait for a database that has been busy or away this long."""
        self.has_answered = False
        self._away_since: float | None = None
        self._frozen_limit = 60
        try:
            # SQLite's own wait is kept short, because no signal gets through while it lasts.
            self._engine = sql.create_engine(self.url, json_serializer=_to_json, **self._engine_options(busy_seconds=1))
        except ImportError:
            raise missing_extra(
                f"The storage {self}", "postgres" if self.backend == "postgresql" else "mysql"
            ) from None
        if self.file:
            sql.event.listen(self._engine, "begin", _begin_sqlite)
        else:
            sql.event.listen(self._engine, "connect", self._set_up_session)

    def __str__(self) -> str:
        return urls.shown(self.url)

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.dispose()

    def end_frozen_transactions(self, seconds: float) -> None:
        """Has the server end a transaction that this process leaves idle, so that its locks do not stall the others."""
        limit = max(math.ceil(seconds), _SHORTEST_FROZEN_LIMIT)
        if not self.file and limit != self._frozen_limit:
            self._frozen_limit = limit
            self._engine.dispose()

    def _set_up_session(self, connection: Any, _: object) -> None:
        # Waits for a lock are kept short and repeated, because no signal gets through while one lasts.
        idle = self._frozen_limit
        with closing(connection.cursor()) as cursor:
            if self.backend == "postgresql":
                cursor.execute(f"SET lock_timeout = '2s'; SET idle_in_transaction_session_timeout = '{idle}s'")
            else:
                # MariaDB runs what is in this comment. MySQL has no such setting.
                cursor.execute(f"SET SESSION innodb_lock_wait_timeout = 2 /*M!, idle_transaction_timeout = {idle} */")
        connection.commit()

    def _engine_options(self, busy_seconds: float = 60) -> dict[str, Any]:
        if self.file:
            return {"connect_args": {"timeout": busy_seconds}}
        # A server that vanishes without a word would otherwise be waited for for hours.
        probes = {"keepalives_idle": 10, "tcp_user_timeout": 30_000} if self.backend == "postgresql" else {}
        arguments = {key: value for key, value in {"connect_timeout": 5, **probes}.items() if key not in self.url.query}
        return {"pool_pre_ping": True, "isolation_level": "READ COMMITTED", "connect_args": arguments}

    def storage(self, *, create: bool = False) -> RDBStorage:
        """An ordinary Optuna storage on this database."""
        # Optuna passes the URL through str.format.
        text = self.url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
        try:
            return RDBStorage(text, engine_kwargs=self._engine_options(), skip_table_creation=not create)
        except RuntimeError as error:
            raise InputError(f"{self}: {self._redact(str(error))}") from None

    @functools.cached_property
    def joined_storage(self) -> RDBStorage:
        storage = self.storage()
        storage.engine.dispose()
        return storage

    def exists(self) -> bool:
        """Whether hptune has used this storage. Looking changes nothing."""
        if self.file and not self.file.exists():
            return False
        version = self.read(_format)
        if version is not None and version > tables.FORMAT:
            raise InputError(
                f"{self} has format {version}, and this hptune reads up to {tables.FORMAT}. Upgrade hptune."
            )
        if version is not None:
            # Its set-up has a connection of its own, so it must come before any transaction takes a lock.
            self._persist(lambda: self.joined_storage)
        return version is not None

    def create(self) -> None:
        if not self.exists():
            self._persist(self._create)
            self.exists()

    def _create(self) -> None:
        with self._schema_lock():
            if not self.exists():
                self.storage(create=True).engine.dispose()
                self.write(lambda tx: tables.metadata.create_all(tx.connection))
                # The version goes in last: it says that every table is there.
                self.write(lambda tx: tx.execute(tables.formats.insert().values(version=tables.FORMAT)))

    @contextmanager
    def _schema_lock(self) -> Iterator[None]:
        if self.file:
            try:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                lock = FileLock(f"{self.file}.lock").acquire()
            except OSError as error:
                raise InputError(f"{self}: cannot create it: {error.strerror}. Choose another `storage`.") from None
            with lock:
                yield
            return
        take, release = _SCHEMA_LOCKS[self.backend]
        with self._engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql(take)
            try:
                yield
            finally:
                connection.exec_driver_sql(release)

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._run(work, writes=False)

    def write(self, work: Callable[[Transaction], T]) -> T:
        return self._run(work, writes=True)

    def _run(self, work: Callable[[Transaction], T], writes: bool) -> T:
        def once() -> T:
            with self._engine.connect() as connection, connection.execution_options(hptune_writes=writes).begin():
                return work(Transaction(self, connection))

        return self._persist(once)

    def _persist(self, action: Callable[[], T]) -> T:
        """Tries an action again and again, while the database is busy or away."""
        pause, since = 0.05, math.inf
        while True:
            try:
                result = action()
            except (DBAPIError, StorageInternalError) as error:
                cause = _root(error)
                self._away_since = self._away_since or time.monotonic()
                since = min(since, self._away_since or since)
                if not self._may_pass(cause) or not self.keep_trying(time.monotonic() - since):
                    text = self._redact(str(getattr(cause, "orig", cause)).strip().partition("\n")[0])
                    raise StorageError(f"{self}: {text}. Check the storage, then run again to continue.") from None
                time.sleep(pause)
                pause = min(2 * pause, 1.0)
            else:
                self.has_answered, self._away_since = True, None
                return result

    def _may_pass(self, error: BaseException) -> bool:
        if self.file:
            return "locked" in str(getattr(error, "orig", ""))
        return isinstance(error, OperationalError | InterfaceError) or getattr(error, "connection_invalidated", False)

    def _redact(self, text: str) -> str:
        for password in urls.passwords(self.url):
            text = text.replace(password, "***")
        return text


def _format(tx: Transaction) -> int | None:
    known = sql.inspect(tx.connection).has_table(tables.formats.name)
    return tx.connection.scalar(sql.select(tables.formats.c.version)) if known else None


def _root(error: BaseException) -> BaseException:
    """The driver's error behind Optuna's, and behind its retries in a transaction that is already over."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, DBAPIError):
        cause = cause.__cause__ or cause.__context__
    return cause or OperationalError(None, None, ConnectionError("the connection was lost"))


def _begin_sqlite(connection: sql.Connection) -> None:
    # A transaction that reads first and writes later fails at once when another writer came between.
    connection.exec_driver_sql(
        "BEGIN IMMEDIATE" if connection.get_execution_options().get("hptune_writes") else "BEGIN"
    )


def _to_json(value: Any) -> str:
    """Strict JSON, which is all that the servers accept: NaN and infinity become null."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))
