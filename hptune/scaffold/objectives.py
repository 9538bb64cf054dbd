"""Finds an Optuna objective in a script, and what would keep hptune from importing and calling it."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from hptune.config.document import Document
from hptune.config.sources import named_files
from hptune.core.errors import InputError, suggestion
from hptune.core.source_text import is_main_guard
from hptune.core.user_code import is_reference
from hptune.runners.objective.script import is_optimized
from hptune.scaffold.python_script import Script, bound_names, last_name
from hptune.tasks.registry import TASKS

OBJECTIVE_TASK = next(name for name, task in TASKS.items() if task.suggests_params)
_GUARD = '`if __name__ == "__main__":`'


def read_script(reference: str) -> Script | None:
    """The script that `file.py:name` or `module:name` is in, if there is one."""
    if not is_reference(reference):
        return None
    path = named_files(Document({"objective": reference}, Path.cwd())).get(reference)
    return Script(path, os.path.relpath(path)) if path else None


def is_objective(script: Script, name: str) -> bool:
    """Tells an objective from a function that loads rows, which is named in the same way."""
    if any(call.args and last_name(call.args[0]) == name for call in script.calls("optimize")):
        return True
    suggests = any(isinstance(node, ast.Attribute) and node.attr.startswith("suggest_") for node in script.nodes)
    definitions = [node for node in script.nodes if isinstance(node, ast.FunctionDef) and node.name == name]
    if not definitions:
        return suggests and "objective" in name.lower()
    first = next(iter(_required_arguments(definitions[0])), "split")
    return first == "trial" or (suggests and first != "split")


def _required_arguments(function: ast.FunctionDef) -> list[str]:
    positional = [*function.args.posonlyargs, *function.args.args]
    keywords = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    required = positional[: len(positional) - len(function.args.defaults)]
    return [argument.arg for argument in (*required, *(keyword for keyword, default in keywords if default is None))]


def require_callable(script: Script, name: str) -> None:
    place, definition = f"{script.shown_as}:{name}", script.definitions.get(name)
    if name not in set(bound_names(script.on_import)) and not is_optimized(name, script.nodes):
        if name in set(bound_names(script.nodes)):
            cause = f"{name} is defined inside a function or under the main guard, so hptune cannot import it."
            raise InputError(cause, "Move it to the top level of the file.", place=place)
        raise InputError(f"it defines no {name}.", suggestion(name, script.definitions), place=place)
    if isinstance(definition, ast.ClassDef):
        fix = f"Add `objective = {name}(...)` at the top level of the file, and name that."
        raise InputError(f"{name} is a class, and an objective is one of its instances.", fix, place=place)
    if definition and not definition.decorator_list and (others := _required_arguments(definition)[1:]):
        fix = f"Add `def wrapped(trial): return {name}(trial, ...)` at the top level of the file, and name that."
        raise InputError(f"{name} also needs {', '.join(others)}, but hptune passes only the trial.", fix, place=place)


def import_problems(script: Script, name: str) -> Iterator[str]:
    """What the user must change, since hptune imports the script and does not run it."""

    def called(node: ast.AST) -> str | None:
        return getattr(node.func, "id", None) if isinstance(node, ast.Call) else None

    searches = script.calls("optimize") + script.calls("ask") if script.calls("create_study") else []
    for statement in script.on_import:
        if isinstance(statement, ast.Call) and set(script.reached_from([statement], called)).intersection(searches):
            cause = f"{script.place(statement)} starts the script's own search whenever the file is imported."
            yield f"{cause} Move it, with the lines that create and use that study, under {_GUARD}."
            break
    if name not in set(bound_names(script.on_import)):
        # hptune runs the guard to get it.
        return
    guarded = {node for guard in script.tree.body if is_main_guard(guard) for node in ast.walk(guard)}
    only_guarded = set(bound_names(guarded)) - set(bound_names(node for node in script.nodes if node not in guarded))
    keywords = (node for node in script.nodes if isinstance(node, ast.keyword) and node.arg == "constraints_func")
    constraints = [keyword.value for keyword in keywords if last_name(keyword.value) in script.definitions]
    used = script.reached_from([ast.Name(name, ast.Load()), *constraints], lambda node: getattr(node, "id", None))
    if missing := sorted(only_guarded & {node.id for node in used if isinstance(node, ast.Name)}):
        cause = f"{name} uses {', '.join(missing)}, which the script sets only under {_GUARD}."
        yield f"{cause} hptune does not run that part, so move those lines above it."
    if changed := sorted(_globals_set_by(script, guarded, used) - only_guarded):
        cause = f"{name} uses {', '.join(changed)}, which the script changes under {_GUARD}."
        yield f"{cause} hptune does not run that part, so set the final values above it."


def _globals_set_by(script: Script, guarded: set[ast.AST], used: list[ast.AST]) -> set[str]:
    """The globals in `used` that the guard assigns, itself or in a function such as `main`."""
    assigned = set(bound_names(node for node in guarded if isinstance(node, ast.Name)))
    for node in set(script.reached_from(guarded, lambda node: getattr(node, "id", None))).difference(used):
        if isinstance(node, ast.Global):
            assigned.update(node.names)
    read = {node.id for node in used if isinstance(node, ast.Name)} - set(bound_names(used))
    return assigned & read
