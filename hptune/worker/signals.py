"""The first SIGINT or SIGTERM asks a worker to stop cleanly; a second Ctrl-C ends it at once."""

import os
import signal
import threading
from typing import Any

from hptune.core.notebooks import is_interactive


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number

    def _render_traceback_(self) -> list[str]:
        """What IPython shows instead of a traceback."""
        return ["The study was interrupted. Run it again to continue."]


class Shutdown:
    def __init__(self) -> None:
        self.number: int | None = None
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> "Shutdown":
        if threading.current_thread() is threading.main_thread():
            handled = [signal.SIGINT, signal.SIGTERM]
            # Under nohup a hang-up is meant to be ignored.
            if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
                handled.append(signal.SIGHUP)
            self._previous_handlers = {number: signal.signal(number, self._handle) for number in handled}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        # A scheduler and a parent may each pass on one SIGTERM, so only a second Ctrl-C ends it at once.
        if self.number is not None and number == signal.SIGINT:
            if is_interactive():
                raise Interrupted(number)
            # The training child sees its supervisor vanish, and ends too.
            os._exit(128 + number)
        self.request(number)

    def request(self, number: int = signal.SIGTERM) -> None:
        self.number = self.number or number

    def check(self) -> None:
        if self.number is not None:
            raise Interrupted(self.number)
