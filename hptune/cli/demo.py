"""The demo's data: find a standard-library function from the first sentence of its docstring."""

import ast
import csv
import random
import re
import sys
import sysconfig
import warnings
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from hptune.config.errors import InputError

_LEFT_OUT = {"test", "tests", "idlelib", "lib2to3", "turtledemo", "distutils", "encodings", "pydoc_data"}
_HELD_OUT = 500


def write_demo(folder: Path) -> Path:
    """Writes the files, unless an earlier demo has, and returns the study file."""
    study = folder / "demo.yaml"
    files = {name: folder / f"{name}.csv" for name in ("validation", "test", "train")}
    if study.exists():
        return study
    if taken := [path for path in files.values() if path.exists()]:
        raise InputError(f"{taken[0]} exists, and the demo overwrites nothing. Give it a folder of its own.")
    pairs = docstring_pairs()
    if len(pairs) < 3 * _HELD_OUT:
        raise InputError("This Python's standard library comes without its source, which the demo's data is made from.")
    random.Random(0).shuffle(pairs)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, rows in zip(
            files.values(), (pairs[:_HELD_OUT], pairs[_HELD_OUT : 2 * _HELD_OUT], pairs[2 * _HELD_OUT :]), strict=True
        ):
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([("anchor", "positive"), *rows])
        study.write_text(resources.files("hptune.cli").joinpath("demo.yaml").read_text())
    except OSError as error:
        raise InputError(f"{folder}: cannot write the demo there: {error.strerror}. Give another folder.") from None
    print(f"Wrote {len(pairs):,} pairs and the study file {study}", file=sys.stderr)
    return study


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
