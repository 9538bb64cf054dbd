"""Temporary patches on one object. Its class is never changed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

Patch = Callable[[], AbstractContextManager[Any]]

_active: list[Patch] = []


@contextmanager
def applied(patch: Patch) -> Iterator[None]:
    """Applies the patch, and lists it among those that `current_patches` can apply again."""
    _active.append(patch)
    try:
        with patch():
            yield
    finally:
        _active.remove(patch)


def current_patches() -> AbstractContextManager[None]:
    """For a layer that runs again in the backward pass: applies the patches that are active now."""
    return _Reapplied(tuple(_active))


class _Reapplied:
    """It can be entered more than once, because a loss may differentiate one forward pass twice."""

    def __init__(self, patches: tuple[Patch, ...]) -> None:
        self._patches, self._entered = patches, ExitStack()

    def __enter__(self) -> None:
        for patch in self._patches:
            self._entered.enter_context(patch())

    def __exit__(self, *_: object) -> None:
        self._entered.close()


@contextmanager
def _replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


def patch_attribute(owner: object, name: str, value: Any) -> AbstractContextManager[None]:
    return applied(partial(_replaced, owner, name, value))


def patch_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace the module's forward pass. Its hooks still run."""
    return patch_attribute(module, "forward", forward)
