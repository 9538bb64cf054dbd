"""Finds out whether code that was given its checkpoint continues from it, or trains from its first epoch again."""

import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


class RestoredState(dict[str, Any]):
    """A `trial.state` that notes whether the code reads a restored value before it overwrites it."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self._restored, self.was_read = set(values), False

    def __setitem__(self, key: str, value: Any) -> None:
        self._restored.discard(key)
        super().__setitem__(key, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `torch.load` refuses classes that it does not know.
        return OrderedDict, (list(self.items()),)


def _noting_reads(name: str) -> Callable[..., Any]:
    def method(state: RestoredState, *arguments: Any) -> Any:
        reads_one_key = name in ("__getitem__", "get", "setdefault", "pop")
        if (arguments[0] in state._restored) if reads_one_key else state._restored:
            state.was_read = True
        return getattr(dict, name)(state, *arguments)

    return method


for _name in ("__getitem__", "get", "setdefault", "pop", "__iter__", "__len__", "keys", "items", "values", "copy"):
    setattr(RestoredState, _name, _noting_reads(_name))


class RestoredFiles:
    """Notes whether any restored file is read, by its access time."""

    def __init__(self, directory: Path) -> None:
        # A second link to each file outlives the code's replacing or deleting it.
        self._links = tempfile.TemporaryDirectory(prefix="restored-")
        for index, path in enumerate(path for path in directory.rglob("*") if path.is_file()):
            os.utime(path, ns=(0, path.stat().st_mtime_ns))
            Path(self._links.name, str(index)).hardlink_to(path)

    def were_read(self) -> bool:
        """Can be asked once."""
        with self._links as links:
            return any(link.stat().st_atime_ns for link in Path(links).iterdir())
