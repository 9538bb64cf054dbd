"""The demos' text: the standard library's functions, each with the first sentence of its docstring."""

import ast
import functools
import re
import sys
import sysconfig
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

_LEFT_OUT = {"test", "tests", "idlelib", "lib2to3", "turtledemo", "distutils", "encodings", "pydoc_data"}


@functools.cache
def docstring_pairs() -> list[tuple[str, str]]:
    """Each sentence and each function stands once, so every query has one right answer."""
    root = Path(sysconfig.get_path("stdlib"))
    pairs: list[tuple[str, str]] = []
    for name in sorted(sys.stdlib_module_names - _LEFT_OUT):
        for path in [root / f"{name}.py", *sorted((root / name).rglob("*.py"))]:
            parts = [part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"]
            if path.is_file() and not _LEFT_OUT.intersection(parts):
                try:
                    with warnings.catch_warnings(action="ignore"):
                        pairs += _documented(ast.parse(path.read_bytes()), ".".join(parts))
                except (SyntaxError, ValueError):
                    continue
    counts = Counter(text for pair in pairs for text in pair)
    return [pair for pair in pairs if counts[pair[0]] == counts[pair[1]] == 1]


def _documented(scope: ast.Module | ast.ClassDef, prefix: str) -> Iterator[tuple[str, str]]:
    for node in scope.body:
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) or node.name.startswith("_"):
            continue
        if isinstance(node, ast.ClassDef):
            yield from _documented(node, f"{prefix}.{node.name}")
            continue
        paragraph = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
        sentence = re.split(r"(?<=[.!?]) ", paragraph)[0]
        # A docstring that opens with the signature would give the answer away.
        if 4 <= len(sentence.split()) <= 30 and f"{node.name}(" not in sentence:
            arguments = [
                each.arg for each in (*node.args.posonlyargs, *node.args.args) if each.arg not in ("self", "cls")
            ]
            yield sentence, f"{prefix}.{node.name}({', '.join(arguments)})"
