"""Class labels. The labels of a multi-label row are kept as a sorted JSON list."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.core.errors import InputError, brief
from hptune.data.shapes import Shape
from hptune.data.table import CHUNK, MAX_SHOWN, TEXT, Table
from hptune.data.tags import tag_counts

_MAX_LIST_LENGTH = 100_000
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def _parse_list(cell: str) -> list[str] | None:
    """The items of a list that a program wrote into one cell, in JSON or Python syntax."""
    cell = cell.strip()
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return None
    # numpy prints an array without commas, and Python would join its neighbouring strings into one.
    spaced = re.sub(r"""(?<=['"\d.])\s+(?=['"\d])""", ", ", cell) if "," not in cell else cell
    # Python's parser takes far too much memory for a long text. Thousands of label columns make long JSON lists.
    for parse, text in ((json.loads, cell), (ast.literal_eval, spaced if len(cell) <= _MAX_LIST_LENGTH else "")):
        try:
            items = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list | tuple | set) and all(isinstance(item, str | int | float) for item in items):
            return list(map(str, items))
    return None


def holds_sets(table: Table, position: int) -> bool:
    if table.holds_lists(position):
        return True
    cells = pc.unique(table.text(position)).to_pylist()
    return any(_parse_list(cell) is not None for cell in cells) or _all_bracketed(cells)


def _all_bracketed(cells: list[str]) -> bool:
    """Lists without quotes, as in [a, b]."""
    return all(re.fullmatch(r"\s*\[.*\]\s*", cell) for cell in cells) and any("," in cell for cell in cells)


def label_sets(table: Table, position: int, separator: str | None) -> pa.Array:
    """A column of lists, of lists written out, or of labels between separators."""
    cells = _label_cells(table, position).dictionary_encode()
    distinct = cells.dictionary.to_pylist()
    separated = separator and not table.holds_lists(position)
    lists = [cell.split(separator) if separated else _parse_list(cell) for cell in distinct]
    if None in lists and _all_bracketed(distinct):
        lists = [cell.strip()[1:-1].split(",") for cell in distinct]
    not_list = np.array([items is None for items in lists], bool)[cells.indices.to_numpy()]
    fix = 'Write it as ["a", "b"], or as [] for none.'
    table.reject(not_list, "the label is not a list, as those of other rows are.", fix)
    sets = [[item.strip() for item in items or () if item.strip()] for items in lists]
    sizes = {len(items) for items, parsed in zip(sets, lists, strict=True) if parsed is not None}
    are_vectors = len(sizes) == 1 and min(sizes) > 1
    if are_vectors and all(item.lower() in _FLAGS for items in sets for item in items):
        sets = [[str(index) for index, item in enumerate(items) if _FLAGS[item.lower()]] for items in sets]
    elif are_vectors and all(re.fullmatch(r"[01](\.\d*)?([eE]-\d+)?", item) for items in sets for item in items):
        fix = "Give each row its classes, or 0/1 flags."
        raise InputError("the labels are probabilities.", fix, place=table.place(0))
    return pa.array(map(_as_json, sets), TEXT).take(cells.indices)


def _label_cells(table: Table, position: int) -> pa.Array:
    """A column as text, with real lists written out."""
    column, names = table.columns[position], table.class_names.get(position)
    if not table.holds_lists(position):
        return table.text(position)
    rows = (items for start in range(0, len(column), CHUNK) for items in column[start : start + CHUNK].to_pylist())
    written = (
        "" if items is None or None in items else json.dumps([names[item] if names else str(item) for item in items])
        for items in rows
    )
    return pa.array(written, TEXT, size=len(column))


def _as_json(labels: Iterable[str]) -> str:
    return json.dumps(sorted(set(labels)), ensure_ascii=False)


def class_counts(rows: pa.Table, shape: Shape) -> Counter[str]:
    if shape.target == "tags":
        return tag_counts(rows)
    counts: Counter[str] = Counter()
    for entry in pc.value_counts(rows["label"]).to_pylist():
        labels = json.loads(entry["values"]) if shape.labels == "set" else [entry["values"]]
        counts.update(dict.fromkeys(labels, entry["counts"]))
    return counts


def sort_classes(classes: Iterable[str]) -> tuple[str, ...]:
    """Whole numbers are sorted by value, so that class 10 is output 10."""
    return tuple(sorted(classes, key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name.lower())))


def _normalize(label: str) -> str:
    return re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", label.strip().casefold()))


def merge_classes(splits: dict[str, pa.Table], shapes: Mapping[str, Shape]) -> list[str]:
    """Gives classes that differ only in case, spaces, Unicode form or a `.0` their most common spelling."""
    with_classes = {name: rows for name, rows in splits.items() if shapes[name].classed}
    counts: Counter[str] = sum((class_counts(rows, shapes[name]) for name, rows in with_classes.items()), Counter())
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(_normalize(label), label.strip())
    merged = {label: spellings[_normalize(label)] for label in counts}
    for name, rows in with_classes.items():
        cells = rows["label"].combine_chunks().dictionary_encode()
        spelled = [
            _as_json(map(merged.__getitem__, json.loads(cell))) if shapes[name].labels == "set" else merged[cell]
            for cell in cells.dictionary.to_pylist()
        ]
        labels = pa.array(spelled, TEXT).take(cells.indices)
        splits[name] = rows.set_column(rows.column_names.index("label"), "label", labels)
    changed = [f"{brief(label)} as {brief(to)}" for label, to in merged.items() if label != to]
    return [f"Labels that differ only in spelling are merged: {', '.join(changed[:MAX_SHOWN])}."] if changed else []


def unseen_classes(rows: pa.Table, shape: Shape, trained: Iterable[str], origin: str) -> list[str]:
    """A notice of the classes that no training row has. If no class is known, it raises."""
    counts = class_counts(rows, shape)
    unseen = sort_classes(counts.keys() - set(trained))
    shown, unit = unseen[:MAX_SHOWN], "token" if shape.target == "tags" else "row"
    named = ", ".join(f"{brief(name)} ({counts[name]} {unit}{'' if counts[name] == 1 else 's'})" for name in shown)
    if len(unseen) > MAX_SHOWN:
        named += f" and {len(unseen) - MAX_SHOWN} more"
    if unseen and len(unseen) == len(counts):
        cause = f"no training row has any of its classes: {named}."
        raise InputError(cause, "Spell the labels alike in both.", place=origin)
    return [f"{origin}: no training row has the class {named}. No model can get those {unit}s right."] if unseen else []
