"""Recognizes a function that was written for Optuna, and so belongs under `task: optuna`."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any


def is_optuna_call(method: str | None) -> bool:
    return str(method).startswith("suggest_") or method in ("report", "should_prune", "set_user_attr", "set_constraint")


def always_suggests(function: Callable[..., Any]) -> bool:
    """Whether it is sure to call `suggest_*` on its first argument. Code that may test that argument first is not."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list or not definition.args.args:
        return False
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return False
    argument = definition.args.args[0].arg
    for statement in definition.body:
        nodes = list(ast.walk(statement))
        names = [node for node in nodes if isinstance(node, ast.Name) and node.id == argument]
        if names:
            callers = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr.startswith("suggest_")]
            is_plain = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr | ast.Return)
            return is_plain and all(name in callers for name in names)
    return False
