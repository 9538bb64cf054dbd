"""Reads what a Python script says outright, without running it."""

import ast
import json
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from hptune.core.errors import InputError, shortened
from hptune.core.source_text import is_main_guard

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_MAX_REPEATS = 100

Definition = ast.FunctionDef | ast.ClassDef


class Unreadable(Exception):
    """A value is known only when the script runs."""


class Script:
    def __init__(self, path: Path, shown_as: str) -> None:
        self.shown_as = shown_as
        try:
            self.tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError) as error:
            place = f"{shown_as}:{getattr(error, 'lineno', None) or 1}"
            raise InputError(f"this is not valid Python: {error.args[0]}.", place=place) from None
        except (RecursionError, MemoryError):
            cause = "an expression in it is nested too deeply for Python to parse."
            raise InputError(cause, "Split it into several statements.", place=shown_as) from None
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}.", place=shown_as) from None
        self.nodes = list(ast.walk(self.tree))
        self._bindings = Counter(bound_names(self.nodes))
        self._assigned: dict[str, ast.expr] = {}
        for node in self.nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                self._assigned |= {target.id: node.value for target in targets if isinstance(target, ast.Name)}
        # `config["n"] = 5` and `names.append(...)` change a value without binding its name again.
        owners = [node.value for node in self.nodes if isinstance(node, ast.Subscript | ast.Attribute)]
        self._maybe_changed = {owner.id for owner in owners if isinstance(owner, ast.Name)}
        self.on_import = list(_run_on_import(self.tree.body))
        self.definitions = {node.name: node for node in self.on_import if isinstance(node, Definition)}

    def place(self, node: ast.expr | ast.stmt) -> str:
        return f"{self.shown_as}:{node.lineno}"

    def calls(self, name: str) -> list[ast.Call]:
        """The calls of a function or a method with this name, in the order of their lines."""
        calls = [node for node in self.nodes if isinstance(node, ast.Call) and last_name(node.func) == name]
        return sorted(calls, key=lambda call: call.lineno)

    def resolved(self, node: ast.expr) -> ast.expr:
        """What a variable holds, if the whole script assigns that name only once."""
        seen: set[str] = set()
        while isinstance(node, ast.Name) and self._bindings[node.id] == 1 and node.id in self._assigned.keys() - seen:
            seen.add(node.id)
            node = self._assigned[node.id]
        return node

    def value(self, written: ast.expr) -> Any:
        """A JSON value made of literals, constants and arithmetic. Raises Unreadable for anything else."""
        try:
            return json.loads(json.dumps(self._value(written), allow_nan=False))
        except (TypeError, ValueError, ArithmeticError, RecursionError):
            raise Unreadable from None

    def _value(self, written: ast.expr) -> Any:
        node = self.resolved(written)
        is_mutable = isinstance(node, ast.List | ast.Dict)
        if is_mutable and isinstance(written, ast.Name) and written.id in self._maybe_changed:
            raise Unreadable
        match node:
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item) for item in items]
            case ast.Dict(keys, values) if None not in keys:
                return {self._value(key): self._value(value) for key, value in zip(keys, values, strict=True) if key}
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                operands = self._value(left), self._value(right)
                numbers = [operand for operand in operands if isinstance(operand, int | float)]
                if len(numbers) == 1 and numbers[0] > _MAX_REPEATS:
                    raise Unreadable
                return _ARITHMETIC[type(sign)](*operands)
            case ast.Attribute(owner, member) if last_name(owner) == "StudyDirection":
                return member.lower()
        return ast.literal_eval(node)

    def reached_from(self, nodes: Iterable[ast.AST], follows: Callable[[ast.AST], str | None]) -> list[ast.AST]:
        """These nodes, and those of each definition that one of them leads to. `follows` gives that one's name."""
        reached, unread = list(nodes), dict(self.definitions)
        for node in reached:
            if definition := unread.pop(follows(node) or "", None):
                reached.extend(ast.walk(definition))
        return reached


def _run_on_import(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Leaves out what is under the main guard, or inside a definition."""
    # Without recursion, since a long sum or `elif` chain is a deep tree.
    stack = list(nodes)[::-1]
    while stack:
        yield (node := stack.pop())
        if is_main_guard(node):
            stack += node.orelse[::-1]  # type: ignore[attr-defined]
        elif not isinstance(node, Definition | ast.AsyncFunctionDef | ast.Lambda):
            stack += list(ast.iter_child_nodes(node))[::-1]


def bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, Definition):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]


def last_name(node: ast.AST) -> str | None:
    """`TPESampler` for `optuna.samplers.TPESampler`."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def source(node: ast.AST) -> str:
    try:
        return f"`{shortened(ast.unparse(node), 80)}`"
    except RecursionError:
        return "`...`"
