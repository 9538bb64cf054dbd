"""Finds the calls in a script that was written for Optuna, without running it."""

import ast
from collections.abc import Sequence

from hptune.core.source_text import is_main_guard


def is_optimized(name: str, nodes: Sequence[ast.AST]) -> bool:
    """Whether the script has a main guard, and passes a variable of this name to `optimize`."""
    given = (value for call in calls("optimize", nodes) for value in (*call.args, *(k.value for k in call.keywords)))
    return any(map(is_main_guard, nodes)) and name in (getattr(value, "id", None) for value in given)


def calls(name: str, nodes: Sequence[ast.AST]) -> list[ast.Call]:
    found = (node for node in nodes if isinstance(node, ast.Call))
    return [call for call in found if ast.unparse(call.func).rpartition(".")[2] == name]
