"""Turns cells into the texts, scores and labels that their roles call for."""

import math
import re
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.config.schema import DataSpec
from hptune.core.errors import InputError, Problem, raise_problems
from hptune.data.conversations import conversations
from hptune.data.labels import label_sets
from hptune.data.roles import columns_flag, columns_key
from hptune.data.shapes import Shape
from hptune.data.table import CHUNK, LINE, MAX_SHOWN, TEXT, TEXT_LISTS, Table
from hptune.data.tags import tagged_sentences
from hptune.data.triplets import one_row_for_each, texts_in

_MAX_CELL_LENGTH = 10_000_000
_NUMBER = re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)([eE][-+]?\d++)?")
_BOOLEANS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def is_blank(column: pa.Array) -> np.ndarray:
    return pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)


def parse_rows(table: Table, shape: Shape, positions: Mapping[str, int], spec: DataSpec) -> pa.Table:
    """The valid rows, with their lines. A bad row raises, unless the study file says to skip it."""
    columns = _read_columns(table, shape, positions, spec.label_separator)
    for role, column in columns.items():
        what = f"the {role} (column {table.name(positions[role])})"
        if column.type == TEXT_LISTS:
            column = pc.binary_join(column, pa.scalar("", TEXT))
        table.reject(is_blank(column), f"{what} is blank.", "Fill it in.")
        reject_long(table, column, what)
    if "score" in columns:
        columns["score"] = pa.array(parse_scores(table, columns["score"]))
    elif shape.labels == "binary":
        fix, as_score = "Use 0 or 1. If these are scores, say so:", {"score": positions["label"]}
        fixes = f"{fix} {columns_key(table, as_score)}.", f"{fix} {columns_flag(table, as_score)}."
        labels = _to_numbers(table, columns["label"], as_binary, "a label for a pair", *fixes)
        columns["label"] = pa.array(np.nan_to_num(labels).astype(np.int64))
    valid = np.ones(len(table.lines), bool)
    valid[list(table.rejected)] = False
    problems = _bad_row_problems(table, spec.skip_bad_rows)
    if spec.score_range and "score" in columns:
        scores, (low, high) = columns["score"].to_numpy(), spec.score_range
        for row in np.flatnonzero(valid & ((scores < low) | (scores > high)))[:MAX_SHOWN]:
            cause = f"the score {scores[row]:g} is outside score_range [{low:g}, {high:g}]."
            problems.append(Problem(table.place(row), cause, "Fix it, or widen the range."))
    raise_problems(problems)
    columns[LINE] = pa.array(table.lines, pa.int64())
    return one_row_for_each(table, pa.table(columns).filter(valid) if table.rejected else pa.table(columns))


def _read_columns(
    table: Table, shape: Shape, positions: Mapping[str, int], label_separator: str | None
) -> dict[str, pa.Array]:
    if shape.target == "tags":
        return tagged_sentences(table, positions["tokens"], positions["tags"])
    columns = {}
    for role, position in positions.items():
        is_nested = table.holds_lists(position) or table.holds_objects(position)
        if role == "label" and shape.labels == "set":
            columns[role] = label_sets(table, position, label_separator)
        elif role == "messages":
            columns[role] = conversations(table, position)
        elif role in ("positive", "negative") and is_nested and not shape.target:
            columns[role] = table.map_rows(texts_in, position, into=TEXT_LISTS)
        else:
            columns[role] = table.text(position, class_numbers=role == shape.target and not shape.classed)
    return columns


def reject_long(table: Table, column: pa.Array, what: str) -> None:
    too_long = pc.utf8_length(column).to_numpy() > _MAX_CELL_LENGTH
    table.reject(too_long, f"{what} has over {_MAX_CELL_LENGTH:,} characters.", "Shorten it.")


def _bad_row_problems(table: Table, skip: bool) -> list[Problem]:
    problems, mostly_bad = table.problems(), table.bad_rows > len(table.lines) - len(table.rejected)
    if mostly_bad and skip:
        problems.append(Problem(table.origin, "most rows have errors, so none is skipped."))
    elif skip:
        return []
    elif problems and not mostly_bad:
        fixes = "To leave them out, add `skip_bad_rows: true` under `data`.", "To leave them out, add --skip-bad-rows."
        problems.append(Problem("", "Bad rows are not skipped by default.", *fixes))
    return problems


def parse_scores(table: Table, column: pa.Array) -> np.ndarray:
    """NaN where a cell is not a number. Such a row is rejected."""
    text = pc.utf8_trim_whitespace(column)
    numbers = text.filter(pc.match_substring_regex(text, r"^[-+]?[\d.,]+([eE][-+]?\d+)?$"))
    commas = numbers.filter(pc.match_substring(numbers, ","))
    if len(commas) and pc.all(pc.match_substring_regex(commas, r"^-?[1-9]\d{0,2},\d{3}$")).as_py():
        place = table.place(pc.index(text, commas[0]).as_py())
        raise InputError(f"the comma in {commas[0]} may mark decimals or thousands.", "Use a point.", place=place)
    decimal = "," if len(commas) and not pc.any(pc.match_substring(numbers, ".")).as_py() else "."
    return _to_numbers(table, column, lambda cell: as_number(cell.replace(decimal, ".")), "a number", "Fix it.")


def as_number(text: str) -> float:
    # Adding 0.0 turns -0.0 into 0.0, so that both have one digest.
    return float(text) + 0.0 if _NUMBER.fullmatch(text) else math.nan


def as_binary(text: str) -> float:
    value = _BOOLEANS.get(text.lower(), as_number(text.replace(",", ".")))
    return value if value in (0, 1) else math.nan


def _to_numbers(table: Table, column: pa.Array, parse: Callable[[str], float], what: str, *fixes: str) -> np.ndarray:
    """Parses each distinct cell once, and rejects the rows that give NaN or infinity."""
    encoded = column.dictionary_encode()
    chunks = (encoded.dictionary[start : start + CHUNK] for start in range(0, len(encoded.dictionary), CHUNK))
    distinct = np.fromiter((parse(cell.strip()) for chunk in chunks for cell in chunk.to_pylist()), float)
    values = distinct[encoded.indices.to_numpy()]
    for row in np.flatnonzero(~np.isfinite(values)).tolist():
        table.rejected.setdefault(row, Problem("", f"{column[row].as_py()[:60]!r} is not {what}.", *fixes))
    return values
