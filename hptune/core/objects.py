"""The Python objects that `hptune.run` was given in place of data files and of `file.py:name`.

The study's values hold a reference to each, such as `__memory__:objective`, and only that is stored. Other processes
get the objects as one pickle, which they open only if they use one. So a worker's supervisor stays free of torch.
"""

import io
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from types import FunctionType
from typing import Any

from hptune.core.errors import InputError, one_line
from hptune.core.fingerprint import fingerprints

_PREFIX = "__memory__:"
_active: ContextVar["Objects"] = ContextVar("objects")


def is_in_memory(text: object) -> bool:
    """Whether it is a reference to an object."""
    return isinstance(text, str) and text.startswith(_PREFIX)


def active_objects() -> "Objects":
    """The objects of the study that this process is opening or training."""
    return _active.get(None) or Objects()


class Objects:
    def __init__(self) -> None:
        self.keys: dict[str, str] = {}
        """The study's key that holds each reference."""
        self._values: dict[str, Any] = {}
        self._staying: set[str] = set()
        self._pickled: bytes | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def add(self, value: Any, name: str, key: str) -> str:
        """Returns the object's reference, which is the same whenever the same study is written again."""
        for reference, known in self._values.items():
            if known is value and re.fullmatch(rf"{_PREFIX}{name}(_\d+)?", reference):
                return reference
        reference, count = _PREFIX + name, 1
        while reference in self.keys:
            count += 1
            reference = f"{_PREFIX}{name}_{count}"
        self.keys[reference], self._values[reference] = key, value
        return reference

    def get(self, reference: str) -> Any:
        if reference not in self._values and self._pickled:
            self._values = self._unpickle(self._pickled)
        return self._values[reference]

    @cached_property
    def fingerprints(self) -> dict[str, list[str]]:
        """Of the functions and classes. Data has a digest of its own, among what a study may not change."""
        code = [reference for reference, key in self.keys.items() if not key.startswith("data.")]
        return {reference: fingerprints(self.get(reference)) for reference in code}

    def keep_here(self, reference: str) -> None:
        """Leaves a split out of the pickle, because other processes get its parsed rows."""
        self._staying.add(reference)

    def activate(self) -> None:
        """For a process that serves only this study."""
        _active.set(self)

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def pack(self) -> None:
        """Pickles the objects once, so that every trial gets them as they are now."""
        sent = {reference: value for reference, value in self._values.items() if reference not in self._staying}
        if self._pickled or not sent:
            return
        try:
            self._pickled = _pickle(sent)
        except Exception as error:
            culprit = next((reference for reference in sent if not _can_pickle(sent[reference])), next(iter(sent)))
            cause = f"{culprit.removeprefix(_PREFIX)} cannot be sent to the training process ({one_line(error)})."
            fix = "If it uses a variable that holds an open file, a connection or a lock, make that inside it instead."
            raise InputError(cause, fix, place=self.keys[culprit]) from None

    def __getstate__(self) -> dict[str, Any]:
        self.pack()
        keys = {reference: key for reference, key in self.keys.items() if reference not in self._staying}
        return {**vars(self), "keys": keys, "_values": {}}

    def _unpickle(self, pickled: bytes) -> dict[str, Any]:
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        try:
            values, definitions = unpickler.load(), unpickler.load()
        except Exception as error:
            cause = f"the training process cannot load it ({one_line(error)})."
            fix = "The modules that it uses must be installed, or be in a folder on sys.path."
            raise InputError(cause, fix, place=", ".join(dict.fromkeys(self.keys.values()))) from error
        # `torch.save(model)` and `pickle.dump` look a class up by its name in `__main__`.
        vars(sys.modules["__main__"]).update(definitions)
        return values


def _pickle(values: dict[str, Any]) -> bytes:
    """Two pickles: the values, and by name the functions and classes of `__main__` that are among them."""
    import cloudpickle

    main, definitions = vars(sys.modules["__main__"]), {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
                name = value.__name__
                if main.get(name) is value:
                    definitions[name] = value
            return super().reducer_override(value)

    pickler = Pickler(file := io.BytesIO())
    pickler.dump(values)
    pickler.dump(dict(definitions))
    return file.getvalue()


def _can_pickle(value: Any) -> bool:
    try:
        _pickle({"": value})
    except Exception:
        return False
    return True
