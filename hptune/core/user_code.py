"""A user's own code, named as `file.py:name` or `module:name`, or given as an object."""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import xxhash

from hptune.core.errors import BadParameter, InputError, one_line, suggestion
from hptune.core.isolation import call_in_new_process
from hptune.core.objects import active_objects, is_in_memory

T = TypeVar("T")

_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_]\w*)")


def is_reference(text: object) -> bool:
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


def source_file(text: object, folder: Path) -> Path | None:
    """The file behind a `file.py:name` reference."""
    module = str(text).rpartition(":")[0]
    return folder / Path(module).expanduser() if is_reference(text) and module.endswith(".py") else None


def load_object(reference: str, folder: Path | None) -> Any:
    if is_in_memory(reference):
        return active_objects().get(reference)
    module, name = load_module(reference, folder), reference.rpartition(":")[2]
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"it defines no {name}.", suggestion(name, defined), place=reference)
    return getattr(module, name)


def load_module(reference: str, folder: Path | None) -> ModuleType:
    path = source_file(reference, folder) if folder else None
    if path and not path.is_file():
        cause = f"there is no file {path}."
        raise InputError(cause, "Paths in a study file start from that file's folder.", place=reference)
    try:
        if path:
            module = _run_file(path.resolve(), xxhash.xxh3_64_hexdigest(path.read_bytes()))
        else:
            if folder and not _imported_by_caller(reference, folder):
                _make_importable(folder)
            module = importlib.import_module(reference.rpartition(":")[0])
    except Exception as error:
        cause = f"importing it raised {one_line(error)}."
        raise InputError(cause, "Fix that and run again.", place=reference) from error
    return module


def call_isolated(references: Sequence[str], folder: Path, function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that imports these references, without leaving their modules in this process.

    A second study with a `utils.py` of its own would otherwise get the first one's.
    """
    if all(is_in_memory(reference) or _imported_by_caller(reference, folder) for reference in references):
        return function(*arguments)
    return call_in_new_process(references[0], function, *arguments)


def _imported_by_caller(reference: str, folder: Path) -> bool:
    """Whether the script that calls hptune has imported this module already, and may have set values in it."""
    name = reference.rpartition(":")[0]
    if source_file(reference, folder) or name not in sys.modules:
        return False
    package = name.partition(".")[0]
    local = importlib.machinery.PathFinder.find_spec(package, [str(folder)])
    return name == "__main__" or local is None or local.origin == getattr(sys.modules[package], "__file__", None)


def bind_arguments(
    function: Callable[..., Any], key: str, name: str, given: Mapping[str, Any], leading: Sequence[str] = ()
) -> Callable[..., Any]:
    """Fills in a component's dotted arguments. The caller passes the `leading` ones later."""
    if not callable(function):
        raise BadParameter(key, f"is {name}, which cannot be called.", "Name a function or a class.")
    signature = inspect.signature(function)
    rest = list(signature.parameters.values())[len(leading) :]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = {parameter.name: parameter for parameter in rest if parameter.kind not in variadic}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for argument in given.keys() - named.keys():
            raise BadParameter(f"{key}.{argument}", f"is not an argument of {name}.", suggestion(argument, named))
    for argument, parameter in named.items():
        if parameter.default is parameter.empty and argument not in given:
            raise BadParameter(key, f"is {name}, which needs an argument.", f"Add `{key}.{argument}` under `params`.")
    try:
        signature.bind(*leading, **given)
    except TypeError:
        raise BadParameter(key, f"is {name}, which must take {' and '.join(leading)} first.", "Add that.") from None
    objects = {argument: load_object(value, None) for argument, value in given.items() if is_in_memory(value)}
    return functools.partial(function, **{**given, **objects})


def _make_importable(folder: Path) -> None:
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))


@functools.cache
def _run_file(path: Path, digest: str) -> ModuleType:
    _make_importable(path.parent)
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{digest}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compiled from the source: Python's bytecode cache misses an edit of the same size within one second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
