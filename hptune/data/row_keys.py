"""The keys of `data` that go by a column without a role: `where`, `split_by`, `group_by` and `order_by`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hptune.config.schema import DataSpec
from hptune.core.errors import InputError, brief
from hptune.data.column_names import plain_name, position_of
from hptune.data.saved_datasets import SPLIT_NAMES
from hptune.data.table import LINE, MAX_SHOWN, Table
from hptune.data.times import parse_times

GROUP, TIME, SPLIT = "(group)", "(time)", "(split)"
"""Columns that follow each row until it has a split. GROUP is a hash, or 0 for a row that is in no group."""

_SPLITS = {name: split for split, names in SPLIT_NAMES.items() for name in names}
_SPLITS |= {"training": "train", "development": "validation", "testing": "test", "holdout": "test"}
_FLAGS = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}


def split_named(cell: str) -> str:
    """Which split a cell names, also as in `train_sft`, `test2` or `PublicTest`, or else ""."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", cell[:100])
    named = {_SPLITS[word.lower()] for word in words if word.lower() in _SPLITS}
    is_qualified = len(named) == 1 and len(words) <= 2 and not re.search(r"\s|^no[nt]?[\W_]", cell.strip(), re.I)
    return _SPLITS.get(plain_name(cell[:100])) or (named.pop() if is_qualified else "")


def _trimmed(cell: str) -> str:
    """pandas writes 7 as 7.0 in a column that has a blank."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", cell.strip())


def plain_value(value: object) -> str:
    """A cell or a value of `where`, as the two are compared."""
    text = _trimmed(str(value)).casefold()
    return _FLAGS.get(text, text)


def _mapped(table: Table, position: int, convert: Callable[[str], Any], kind: type) -> np.ndarray:
    column = table.text(position).dictionary_encode()
    return np.array(list(map(convert, column.dictionary.to_pylist())), kind)[column.indices.to_numpy()]


def _locate(table: Table, key: str, name: int | str) -> int:
    """A stored study is JSON, where a position that is a key of `where` has become text."""
    is_position = isinstance(name, str) and name.isdecimal() and name not in (table.names or ())
    return position_of(table, f"data.{key}", int(name) if is_position else name)


def key_positions(table: Table, spec: DataSpec) -> dict[tuple[str, int | str], int]:
    """The position of each of `spec.key_columns` that the table has. A test file need not have them all."""
    positions = {}
    for key, name in spec.key_columns:
        try:
            positions[key, name] = _locate(table, key, name)
        except InputError:
            continue
    return positions


def check_key_columns(tables: Sequence[Table], spec: DataSpec) -> None:
    """Raises for a column that the first table, the training one, lacks. One of `where` may be in any."""
    for key, name in spec.key_columns:
        if key != "where" or not any((key, name) in key_positions(table, spec) for table in tables):
            _locate(tables[0], key, name)


def rows_where(table: Table, spec: DataSpec) -> Table:
    """Without the rows that `where` leaves out, so that nothing in them is read or checked."""
    kept = np.ones(len(table.lines), bool)
    for (key, name), position in key_positions(table, spec).items():
        if key == "where" and len(kept):
            wanted = list(map(plain_value, spec.where[str(name)]))
            kept &= np.isin(_mapped(table, position, plain_value, object), wanted)
            if not kept.any():
                held = ", ".join(map(brief, pc.unique(table.text(position))[:MAX_SHOWN].to_pylist()))
                raise table.error(f"`where` leaves no row. Column {name} holds {held}.", "Name values that it holds.")
    if kept.all():
        return table
    notice = f"{table.origin}: `where` leaves out {(~kept).sum():,} of {len(kept):,} rows."
    indices = np.cumsum(kept) - 1
    return replace(
        table,
        columns=[column.filter(kept) for column in table.columns],
        originals=[column.filter(kept) for column in table.originals],
        lines=table.lines[kept],
        rejected={int(indices[row]): problem for row, problem in table.rejected.items() if kept[row]},
        notices=[*table.notices, notice],
    )


def read_marks(table: Table, spec: DataSpec, split: str) -> dict[str, np.ndarray]:
    """The columns GROUP, TIME and SPLIT, where the study has their keys. A row with an unusable cell is rejected."""
    marks = {}
    for (key, name), position in key_positions(table, spec).items():
        if key == "group_by":
            marks[GROUP] = _mapped(table, position, _group_hash, np.uint64)
        elif key == "order_by" and split != "test":
            marks[TIME] = parse_times(table, position)
            cause = f"column {name} (data.order_by) is blank, or not written like the other rows'."
            table.reject(~np.isfinite(marks[TIME]), cause, "Fix it.")
        elif key == "split_by" and split == "train":
            marks[SPLIT] = _mapped(table, position, split_named, object)
            cause = f"column {name} (data.split_by) does not say train, validation or test."
            table.reject(marks[SPLIT] == "", cause, "Fix it, or leave the row out with `where`.")
    if marks and not has_distinct_lines(table):
        raise table.error("several rows begin on one line.", "Begin each on a line of its own.")
    return marks


def _group_hash(cell: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode()) if (name := _trimmed(cell)) else 0


def with_marks(rows: pa.Table, table: Table, marks: dict[str, np.ndarray]) -> pa.Table:
    """`rows` were parsed from `table`, where one may have become several or none."""
    for name, values in marks.items():
        rows = rows.append_column(name, pa.array(values[np.searchsorted(table.lines, rows[LINE].to_numpy())]))
    return rows


def has_distinct_lines(table: Table) -> bool:
    """Whether a line is enough to find a row again."""
    return bool((np.diff(table.lines) > 0).all())
