"""Takes from a script what it gives to its own Optuna search: the objective, and the sampler's `constraints_func`."""

import ast
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hptune.config.sources import python_nodes
from hptune.core.errors import InputError, one_line
from hptune.core.objects import is_in_memory
from hptune.core.source_text import is_main_guard
from hptune.core.user_code import load_module, load_object
from hptune.runners.objective.script import calls, is_optimized
from hptune.runners.objective.storage import Storage, unsupported
from hptune.tasks.optuna.importing import patched, refusing_searches


class OwnSearch(NamedTuple):
    objective: Any
    constraints_func: Callable[[Any], Sequence[float]] | None = None


class _Reached(BaseException):
    """No `except Exception` in the user's script catches it."""


def own_search(reference: str, folder: Path) -> OwnSearch:
    """Runs the main guard, up to its `optimize` call, only for what importing the script does not give."""
    with refusing_searches():
        if is_in_memory(reference):
            return OwnSearch(load_object(reference, folder))
        module, name = load_module(reference, folder), reference.rpartition(":")[2]
    nodes = _nodes(module)
    if not hasattr(module, name) and is_optimized(name, nodes):
        return _from_main_guard(module, nodes, reference)
    objective = load_object(reference, folder)
    given = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "constraints_func"]
    match given:
        case [] | [ast.Constant(None)]:
            return OwnSearch(objective)
        case [ast.Name(function)] if callable(vars(module).get(function)) and len(calls("create_study", nodes)) < 2:
            return OwnSearch(objective, vars(module)[function])
    return OwnSearch(objective, _from_main_guard(module, nodes, reference).constraints_func)


def refuse_storage_calls(reference: str, folder: Path) -> None:
    """Every trial that reaches one of these would fail."""
    module = None if is_in_memory(reference) else load_module(reference, folder)
    for node in _nodes(module):
        match node:
            case ast.Attribute(ast.Attribute(ast.Name("trial"), "storage"), name) if not hasattr(Storage, name):
                raise InputError(*unsupported(name), place=f"{reference.rpartition(':')[0]}:{node.lineno}")


def _nodes(module: ModuleType | None) -> list[ast.AST]:
    return list(python_nodes(Path(file))) if (file := getattr(module, "__file__", None)) else []


def _from_main_guard(module: ModuleType, nodes: Sequence[ast.AST], reference: str) -> OwnSearch:
    name = reference.rpartition(":")[2]
    imported, is_only_search = vars(module).get(name), len(calls("optimize", nodes)) == 1

    def optimize(study: Any, func: Any, *_: object, **__: object) -> None:
        caller = sys._getframe(1)
        if func is {**caller.f_globals, **caller.f_locals}.get(name) or (imported and is_only_search):
            raise _Reached(OwnSearch(func, getattr(study.sampler, "_constraints_func", None)))

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError("the script asks for trials by itself")

    def replacements(optuna: ModuleType) -> list[tuple[object, str, object]]:
        # The script's own database is left alone.
        storage = optuna.storages.InMemoryStorage()
        in_memory = optuna.storages, "get_storage", lambda _: storage
        return [(optuna.Study, "optimize", optimize), (optuna.Study, "ask", refuse), in_memory]

    guarded = [line for guard in nodes if isinstance(guard, ast.If) and is_main_guard(guard) for line in guard.body]
    try:
        with patched(replacements):
            exec(compile(ast.Module(guarded, []), str(module.__file__), "exec"), vars(module))
        outcome = f"did not pass {name} to `optimize`"
    except _Reached as reached:
        return reached.args[0]
    except (Exception, SystemExit) as error:
        outcome = f"raised {one_line(error)}"
    wanted = "constraints_func" if imported else name
    cause = f"hptune ran the script's main guard, without arguments, to get its {wanted}"
    fix = "Call trial.set_constraint in the objective instead." if imported else "Define it at the top level."
    raise InputError(f"{cause}, and that {outcome}.", fix, place=reference)
