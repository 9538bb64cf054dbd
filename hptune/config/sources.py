"""The user's source files that a study runs. They are parsed, and never imported."""

import ast
import itertools
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hptune.config.document import Document, texts
from hptune.core.errors import InputError
from hptune.core.fingerprint import is_library_file
from hptune.core.user_code import is_reference, source_file

_SCRIPTS = (".py", ".sh", ".js", ".R", ".jl", ".rb", ".pl")
_KEYS_WITH_CODE = ("task", "objective", "metric", "extra_metrics", "data", "params")


def is_file(word: str, folder: Path) -> bool:
    return os.path.isfile(folder / word)  # noqa: PTH113 - pathlib raises for a word too long to be a path


def is_code(word: str, folder: Path) -> bool:
    """Whether a word of a command is a program or a script, which may move without changing the study."""
    return is_file(word, folder) and (word.endswith(_SCRIPTS) or os.access(folder / word, os.X_OK))


def named_files(document: Document, skipped_keys: Collection[str] = ()) -> dict[str, Path]:
    """The source files that the study file names, by the text that names them."""
    folder, files = document.folder, {}
    for _, text in texts([_expanded(document, key) for key in _KEYS_WITH_CODE if key not in skipped_keys]):
        if is_reference(text):
            path = source_file(text, folder) or _module_file(text.partition(":")[0], folder)
            if path and is_file(str(path), folder):
                files[text] = path
    command = _expanded(document, "command")
    with suppress(ValueError):
        words = shlex.split(command) if isinstance(command, str) else [word for _, word in texts(command)]
        for before, word in itertools.pairwise(["", *words]):
            if word.endswith(_SCRIPTS) and is_file(word, folder):
                files[word] = folder / word
            elif before == "-m" and (path := _module_file(f"{word}.__main__", folder) or _module_file(word, folder)):
                files[word] = path
    return files


def source_files(document: Document, skipped_keys: Collection[str] = ()) -> dict[str, Path]:
    """The named files and the local code that they run, by names that stay the same if the project moves."""
    files: dict[str, Path] = {}
    unread: list[tuple[Path, Path]] = []
    roots = _import_path(document.folder)

    def add(name: str, path: Path, script_folder: Path) -> None:
        if (path := Path(os.path.normpath(path))) not in files.values():
            files[f"{path.parent.name}/{name}" if name in files else name] = path
            unread.append((path, script_folder))

    for path in [*named_files(document, skipped_keys).values(), *_run_by_command(document)]:
        add(path.name, path, path.parent)
    while unread:
        path, script_folder = unread.pop()
        if path.suffix != ".py":
            for script in _mentioned_scripts(path.read_text(errors="replace"), path.parent, document.folder):
                add(script.name, script, script.parent)
        else:
            roots += [root for root in _folders_added_to_path(path, document.folder) if root not in roots]
        for module, package in _imports(path):
            if module.partition(".")[0] == "hptune":
                continue
            nearby = [package] if package else [script_folder, document.folder]
            for root in nearby if package else [*nearby, *roots]:
                # Importing `a.b` runs `a/__init__.py` too.
                for name in itertools.accumulate(module.split("."), "{}.{}".format):
                    if found := _module_file(name, root):
                        start = script_folder if root in nearby else root
                        add(os.path.relpath(found, start), found, start)
    return files


def _import_path(folder: Path) -> list[Path]:
    """Where else the user's own modules may be, as in a `src` layout or an editable install."""
    entries = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    return [folder / "src", *(Path(entry) for entry in dict.fromkeys(entries) if entry and not is_library_file(entry))]


def _folders_added_to_path(path: Path, folder: Path) -> Iterator[Path]:
    """The folders that a file names in its calls of `sys.path.insert` or `append`."""
    for node in python_nodes(path):
        match node:
            case ast.Call(ast.Attribute(ast.Attribute(ast.Name("sys"), "path"))):
                words = [
                    part for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)
                ]
                named = Path(
                    *(str(word.value) for word in sorted(words, key=lambda word: (word.lineno, word.col_offset)))
                )
                for start in (path.parent, path.parent.parent, folder):
                    yield from (start / named, start / str(named).lstrip("/"))


def _run_by_command(document: Document) -> Iterator[Path]:
    """The command's program if it is one of the project's, and the scripts in a line that it gives to a shell."""
    line, folder = " ".join(word for _, word in texts(_expanded(document, "command"))), document.folder
    program = line.partition(" ")[0]
    is_local = is_code(program, folder) and (folder / program).resolve().is_relative_to(folder.resolve())
    if is_local and not (folder / program).parent.with_name("pyvenv.cfg").exists():
        yield folder / program
    yield from _mentioned_scripts(line, folder)


def _mentioned_scripts(text: str, *folders: Path) -> Iterator[Path]:
    names = dict.fromkeys(word.lstrip("/") for word in re.findall(r"[\w./-]+", text) if word.endswith(_SCRIPTS))
    return (folder / name for name in names for folder in folders if is_file(name, folder))


def python_nodes(path: Path) -> Iterator[ast.AST]:
    """Yields nothing for a file that does not parse, since that error is reported when it runs."""
    with suppress(SyntaxError, ValueError, OSError, RecursionError, MemoryError):
        yield from ast.walk(ast.parse(path.read_bytes()))


def _imports(path: Path) -> Iterator[tuple[str, Path | None]]:
    """Each module that a file may import, with the package's folder for a relative import."""
    for node in python_nodes(path) if path.suffix == ".py" else ():
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.parents):
            package = path.parents[node.level - 1] if node.level else None
            module = node.module or ""
            yield module, package
            yield from ((f"{module}.{alias.name}", package) for alias in node.names)


def _module_file(module: str, root: Path) -> Path | None:
    path = root.joinpath(*module.split("."))
    return next((file for file in (path / "__init__.py", Path(f"{path}.py")) if is_file(str(file), root)), None)


def _expanded(document: Document, key: str) -> Any:
    """Looking at a study must work where its environment variables are not set."""
    try:
        return document.expanded(key).get(key)
    except InputError:
        return document.values[key]
