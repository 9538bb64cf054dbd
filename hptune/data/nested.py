"""Lists and objects inside a cell: reading those that were written out as text, and writing them as JSON."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

MAX_DEPTH = 100
"""Far below Python's recursion limit, which whatever reads or writes a cell would otherwise reach."""
_MAX_WRITTEN_OUT_LENGTH = 1_000_000
_NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-\d.][-+\d.eE]*+""")
"""A quoted text or a number."""
_quoted = json.JSONEncoder(ensure_ascii=False).encode


class Number(str):
    """A number of a JSON file, as it was spelled there."""

    __slots__ = ()


def is_too_deep(value: Any, levels: int = MAX_DEPTH) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return levels == 0 or any(is_too_deep(item, levels - 1) for item in items if not isinstance(item, str))


def parse_written_out(cell: str) -> Any:
    """The list, dict, tuple or set that a program wrote into one cell, as JSON, Python or numpy does, or else None."""
    cell = cell.strip()
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()") or len(cell) > _MAX_WRITTEN_OUT_LENGTH:
        return None
    # numpy prints an array without commas, and Python would join its neighbouring strings into one.
    is_numpy = not _ITEM.sub("", cell[1:-1]).strip()
    python = f"{cell[0]}{','.join(_ITEM.findall(cell))}{cell[-1]}" if is_numpy else cell
    for parse, text in ((json.loads, cell), (ast.literal_eval, python)):
        with warnings.catch_warnings(action="ignore"), suppress(*_NOT_A_LITERAL):
            parsed = parse(text)
            return parsed if isinstance(parsed, list | dict | tuple | set) and not is_too_deep(parsed) else None
    return None


def to_json(value: Any, default: Callable[[Any], Any] = str) -> str:
    """A Number keeps its spelling, NaN becomes null, and a value that JSON has no form for becomes its `default`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{to_json(str(key))}: {to_json(item, default)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(to_json(item, default) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    text = _quoted(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=default)
    # Half of a character can only be written as an escape.
    return text.encode("utf-8", "backslashreplace").decode()
