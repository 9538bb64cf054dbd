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
_END_OF_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\w.]++|[\]})])(\s++(?=['"\[{(]|-?[\w.]))?""")
"""With the spaces after it, if another item follows without a comma."""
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
    for parse in (json.loads, _python_literal):
        with warnings.catch_warnings(action="ignore"), suppress(*_NOT_A_LITERAL):
            parsed = parse(cell)
            return parsed if isinstance(parsed, list | dict | tuple | set) and not is_too_deep(parsed) else None
    return None


def _python_literal(cell: str) -> Any:
    # numpy prints an array without commas, and Python would join its neighbouring strings into one.
    tree = ast.parse(_END_OF_ITEM.sub(lambda match: f"{match[1]}," if match[2] else match[1], cell), mode="eval")
    return ast.literal_eval(_WithoutNumpy().visit(tree) if re.search(r"array\(|np\.", cell) else tree)


class _WithoutNumpy(ast.NodeTransformer):
    """Inside a list, numpy writes `array([1, 2], dtype=int32)` and `np.str_('a')`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return (
            self.visit(node.args[0]) if node.args and re.fullmatch(r"array|np\.\w+", ast.unparse(node.func)) else node
        )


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
