"""Serves optuna-dashboard."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna_dashboard

from hptune.core.errors import HptuneError, InputError
from hptune.reporting.dashboard import publish_verdict
from hptune.reporting.dashboard_guard import guarded
from hptune.reporting.status import status
from hptune.storage import catalog
from hptune.storage.database import Database


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def listen(
    storage: str, name: str | None, host: str, port: int, allowed_hosts: Sequence[str]
) -> tuple[WSGIServer, str]:
    """Returns the server, which is not serving yet, and the URL of the study's page."""
    with Database(storage) as database:
        if database.file and not database.file.exists():
            raise InputError(f"There is no storage at {database}.", "Name a study file, or give --storage.")
        database.create()
        record = catalog.find(database, name) if name else None
        # A study that the queue ran has none yet. A database that cannot be written is still worth showing.
        with suppress(HptuneError):
            for study in [record] if record else catalog.listing(database):
                publish_verdict(database, study, status(database, study, study.store()))
        own_names = [socket.gethostname(), socket.getfqdn()] if host not in ("127.0.0.1", "localhost") else []
        dashboard = guarded(optuna_dashboard.wsgi(database.storage()), [host, *own_names, *allowed_hosts])
        try:
            server = make_server(host, port, dashboard, _Server, _QuietHandler)
        except OSError as error:
            raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}.", "Choose another --port.") from None
    page = f"dashboard/studies/{record.optuna_id}" if record else "dashboard"
    return server, f"http://{host}:{server.server_port}/{page}"
