"""A digest of a function or a class, with the code and the values that it uses.

A pickle would not do: it holds file names, line numbers and addresses, which differ after a kernel's restart.
"""

import dis
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from hptune.core.source_text import without_layout

_MAX_ITEMS = 5000
"""Of a longer list or table, only this many rows count."""
_MAX_VALUES = 300_000
_CLASS_BOOKKEEPING = ("__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "__dataclass_fields__")


class _Source(bytes):
    """The contents of one of the project's modules."""


def fingerprints(value: Any) -> list[str]:
    """With the modules that it uses as they are written, and without their comments and layout."""
    return [fingerprint(value), fingerprint(value, lambda source: without_layout(source, "module.py"))]


def fingerprint(value: Any, read_source: Callable[[bytes], bytes] = bytes) -> str:
    """A library's object counts by its class alone, unless it is an array or a table."""
    digest, pending = xxhash.xxh3_64(), [value]
    seen: set[int] = set()
    # Breadth first, so that the limit leaves out the cells of large data, and not the code that reads them.
    for value in pending:
        if isinstance(value, bytes):
            digest.update(read_source(value) if isinstance(value, _Source) else value)
        elif isinstance(value, str | int | float | complex | range | Path | None):
            digest.update(repr(value).encode(errors="replace") + b"\0")
        elif len(pending) < _MAX_VALUES and id(value) not in seen:
            # Equal constants are one object or two, depending on how a cell was compiled.
            if not isinstance(value, tuple | frozenset):
                seen.add(id(value))
            # An object that cannot be inspected counts by its class alone.
            with suppress(Exception):
                pending.extend(_parts(value))
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[Any]:
    yield type(value).__name__
    if isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, ModuleType):
        yield from (value.__name__, _project_source(value.__name__))
    elif isinstance(value, type | FunctionType):
        yield from _definition_parts(value)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, Mapping):
        yield list(value.items())
    elif isinstance(value, list | tuple):
        yield len(value)
        yield from (value[index] for index in _sample(len(value)))
    elif isinstance(value, set | frozenset):
        yield from sorted(map(fingerprint, value))
    elif not _is_library(type(value).__module__):
        yield from (type(value), vars(value))
    else:
        yield from _array_parts(value)


def _sample(length: int) -> range:
    return range(0, length, 1 + length // _MAX_ITEMS)


def _definition_parts(value: type | FunctionType) -> Iterator[Any]:
    yield value.__qualname__
    if _is_library(value.__module__):
        # A library's decorator, such as `torch.no_grad()`, may wrap the user's function.
        yield getattr(value, "__wrapped__", None)
    elif value.__module__ != "__main__" and "<" not in value.__qualname__:
        # The training process imports it, so what counts is the file as it is now.
        yield _project_source(value.__module__)
    elif isinstance(value, type):
        yield value.__bases__
        yield {name: member for name, member in vars(value).items() if name not in _CLASS_BOOKKEEPING}
    else:
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None))
        yield [value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__]
        yield from (cell.cell_contents for cell in value.__closure__ or ())


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _array_parts(value: Any) -> Iterator[Any]:
    library = type(value).__module__.partition(".")[0]
    if library == "datasets":
        yield from (len(value), value.with_format(None)[_sample(len(value))])
    elif library == "pyarrow":
        yield from (len(value), value.take(list(_sample(len(value)))).to_pylist())
    elif library == "torch" and hasattr(value, "tensors"):
        yield value.tensors
    elif library in ("numpy", "pandas", "torch"):
        import numpy as np

        array = np.asarray(value) if hasattr(value, "shape") else np.zeros(0)
        yield from (
            array.shape,
            array.ravel().tolist() if array.dtype == object else xxhash.xxh3_64_digest(array.tobytes()),
        )


def _module_file(name: str) -> str | None:
    return getattr(sys.modules.get(name), "__file__", None)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_library(module: str) -> bool:
    if module == "__main__":
        return False
    file = _module_file(module)
    return file is None or is_library_file(file)


def is_library_file(path: str) -> bool:
    return path.startswith(_library_folders()) or "site-packages" in path or "dist-packages" in path


def _project_source(module: str) -> bytes:
    file = _module_file(module)
    return _Source(Path(file).read_bytes()) if file and not _is_library(module) else b""
