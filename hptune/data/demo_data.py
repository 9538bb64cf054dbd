"""The demos' data, which needs no download: the standard library's functions and their docstrings."""

import ast
import csv
import functools
import io
import random
import re
import sys
import sysconfig
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from hptune.core.errors import InputError

_MIN_PAIRS = 1500
_LEFT_OUT = {"test", "tests", "idlelib", "lib2to3", "turtledemo", "distutils", "encodings", "pydoc_data"}


@functools.cache
def docstring_pairs() -> tuple[tuple[str, str], ...]:
    """The first sentence of each docstring with its function's signature, in a fixed random order."""
    root = Path(sysconfig.get_path("stdlib"))
    pairs: list[tuple[str, str]] = []
    for name in sorted(sys.stdlib_module_names - _LEFT_OUT):
        for path in [root / f"{name}.py", *sorted((root / name).rglob("*.py"))]:
            parts = [part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"]
            if path.is_file() and not _LEFT_OUT.intersection(parts):
                with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
                    pairs += _documented(ast.parse(path.read_bytes()), ".".join(parts))
    counts = Counter(text for pair in pairs for text in pair)
    # Without repeats, every query has one right answer.
    pairs = [pair for pair in pairs if counts[pair[0]] == counts[pair[1]] == 1]
    if len(pairs) < _MIN_PAIRS:
        raise InputError("This Python's standard library comes without its source, which the demo's data is made from.")
    random.Random(0).shuffle(pairs)
    return tuple(pairs)


def split_rows(rows: Sequence, held_out: int) -> dict[str, Sequence]:
    return {"train": rows[2 * held_out :], "validation": rows[:held_out], "test": rows[held_out : 2 * held_out]}


def csv_files(header: Sequence[str], rows: Sequence[Sequence[str]], held_out: int) -> dict[str, str]:
    """The text of each split's file, by file name."""
    files = {}
    for split, part in split_rows(rows, held_out).items():
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *part])
        files[f"{split}.csv"] = text.getvalue()
    return files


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
            arguments = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args) if arg.arg not in ("self", "cls")]
            yield sentence, f"{prefix}.{node.name}({', '.join(arguments)})"
