"""Renews a worker's lease in the background, and brings back what the study's other users have decided."""

import math
import threading
import time
from contextlib import suppress

from hptune.config.errors import HptuneError
from hptune.search import presence
from hptune.search.database import Transaction
from hptune.search.ledger import Ledger

_LONGEST_PAUSE = 2.0


class Heartbeat:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lease = ledger.study.spec.search.lease
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="hptune-heartbeat")
        self._since: float | None = None
        self._last = time.monotonic()
        self._doubt_until = 0.0
        self.budget = ledger.record.budget
        self._active = ledger.record.active_seconds
        ledger.trusts_clock = self._steady

    def __enter__(self) -> "Heartbeat":
        self.beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

        def leave(tx: Transaction) -> None:
            presence.renew(tx, self._ledger.worker, self._ledger.record.id, self._lease, self._since)
            presence.leave(tx, self._ledger.worker)

        # If the database is away, the lease runs out by itself.
        with suppress(HptuneError):
            self._ledger.database.write(leave)

    def _run(self) -> None:
        while not self._done.wait(min(self._lease / 4, _LONGEST_PAUSE)):
            # The worker's own next write meets the same error, and reports it.
            with suppress(HptuneError):
                self.beat()

    def beat(self) -> None:
        ledger = self._ledger

        def renew(tx: Transaction) -> tuple[float, float, dict[str, float | None]]:
            # A worker that was frozen or cut off for a whole lease was not active meanwhile.
            since = self._since if time.monotonic() - self._last < max(self._lease, 2 * _LONGEST_PAUSE) else None
            now = presence.renew(tx, ledger.worker, ledger.record.id, self._lease, since)
            row = ledger.row(tx)
            return now, row.active_seconds, row.budget

        first = self._since is None
        self._since, active, self.budget = ledger.database.write(renew)
        if not first and self._late():
            self._doubt_until = time.monotonic() + self._lease
        self._active, self._last = active, time.monotonic()

    def _late(self) -> bool:
        return time.monotonic() - self._last > self._lease * 0.6

    def _steady(self) -> bool:
        return not self._late() and time.monotonic() >= self._doubt_until

    @property
    def active_seconds(self) -> float:
        return self._active + min(time.monotonic() - self._last, _LONGEST_PAUSE)

    @property
    def out_of_time(self) -> bool:
        return self.active_seconds >= (self.budget["timeout"] or math.inf)
