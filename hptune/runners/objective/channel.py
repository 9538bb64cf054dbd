"""Carries an objective's calls to the supervisor, one at a time."""

import os
import threading
from collections.abc import Callable
from typing import Any

from hptune.core.events import Answer, Call


class Channel:
    def __init__(self, ask: Callable[[Call], Answer] | None) -> None:
        self._ask, self._process = ask, os.getpid()
        self._lock = threading.Lock()

    def call(self, name: str, *arguments: Any) -> Any:
        if os.getpid() != self._process:
            raise _out_of_reach()
        with self._lock:
            if self._ask is None:
                raise _out_of_reach()
            answer = self._ask(Call(name, arguments))
        if answer.error:
            raise answer.error
        return answer.value

    def close(self) -> None:
        """A thread that outlives the objective must not write to the next trial."""
        with self._lock:
            self._ask = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Frameworks pickle a trial along with a model's arguments or its callbacks.
        return Channel, (None,)


def _out_of_reach() -> RuntimeError:
    return RuntimeError(
        "This trial has ended, or is a copy in another process. Use it in the objective's process, from any thread, "
        "before the objective returns."
    )
