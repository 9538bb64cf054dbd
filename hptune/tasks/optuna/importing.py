"""Adapts Optuna once the user's code has imported it. The training child never imports it by itself."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from hptune.core.errors import InputError


class _Finder:
    """Calls its actions at the end of `import optuna`."""

    def __init__(self) -> None:
        self.actions: list[Callable[[ModuleType], object]] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != "optuna" or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for action in self.actions:
                action(module)

        loader.exec_module = exec_module
        return spec


_finder = _Finder()


def once_imported(action: Callable[[ModuleType], object]) -> None:
    if "optuna" in sys.modules:
        action(sys.modules["optuna"])
        return
    _finder.actions.append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


@contextmanager
def patched(replacements: Callable[[ModuleType], list[tuple[object, str, object]]]) -> Iterator[None]:
    """Replaces attributes of Optuna within the block. Each is given as its owner, its name and its new value."""

    def patch(optuna: ModuleType) -> None:
        for owner, name, value in replacements(optuna):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

    try:
        with ExitStack() as undo:
            once_imported(patch)
            yield
    finally:
        with suppress(ValueError):
            _finder.actions.remove(patch)


class _SearchStarted(BaseException):
    """No `except Exception` in the user's script catches it."""


@contextmanager
def refusing_searches() -> Iterator[None]:
    """A script without a main guard would run its whole search whenever a worker imports it."""

    def refuse(*_: object, **__: object) -> None:
        raise _SearchStarted

    try:
        with patched(lambda optuna: [(optuna.Study, "optimize", refuse), (optuna.Study, "ask", refuse)]):
            yield
    except _SearchStarted as started:
        # The innermost line at a module's top level is the one to guard.
        line = [frame for frame in traceback.extract_tb(started.__traceback__) if frame.name == "<module>"][-1]
        cause = "this line starts an Optuna search of its own whenever hptune imports the file."
        fix = 'Move it, with the lines that create and use that study, under `if __name__ == "__main__":`.'
        raise InputError(cause, fix, place=f"{line.filename}:{line.lineno}") from None
