"""Turns cells into the texts, scores and labels that their roles call for."""

import math
import re
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.config.errors import InputError, refuse
from hptune.config.task import Shape
from hptune.data.labels import label_sets
from hptune.data.table import Table

_SHOWN = 5
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TRUTH = {"true": 1, "yes": 1, "false": 0, "no": 0}


def blank(column: pa.Array) -> np.ndarray:
    return pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)


def parse_rows(
    table: Table,
    shape: Shape,
    positions: Mapping[str, int],
    score_range: tuple[float, float] | None,
    separator: str | None,
) -> pa.Table:
    columns = {
        role: label_sets(table, position, separator)
        if role == "label" and shape.labels == "set"
        else table.text(position)
        for role, position in positions.items()
    }
    refuse(
        (
            f"{table.place(row)}: the {role} (column {table.name(positions[role])}) is blank. "
            "Fill it in, or remove the row."
            for role, column in columns.items()
            for row in np.flatnonzero(blank(column))
        ),
        most=_SHOWN,
    )
    if "score" in columns:
        columns["score"] = pa.array(parse_scores(table, columns["score"], score_range))
    elif shape.labels == "binary":
        fix = f"Use 0 or 1. If these are scores, say so: `columns: {{score: {table.name(positions['label'])}}}`."
        labels = _converted(table, columns["label"], _binary, f"is not a label for a pair. {fix}")
        columns["label"] = pa.array(labels.astype(np.int64))
    return pa.table(columns)


def parse_scores(table: Table, column: pa.Array, bounds: tuple[float, float] | None = None) -> np.ndarray:
    spellings = [text.strip() for text in pc.unique(column).to_pylist()]
    commas = [text for text in spellings if "," in text]
    if commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) for text in commas):
        row = pc.index(pc.utf8_trim_whitespace(column), commas[0]).as_py()
        raise InputError(f"{table.place(row)}: the comma in {commas[0]} may mark decimals or thousands. Use a point.")
    decimal = "," if commas and not any("." in text for text in spellings) else "."
    scores = _converted(table, column, lambda text: _number(text.replace(decimal, ".")), "is not a number. Mend it.")
    if bounds:
        refuse(
            (
                f"{table.place(row)}: the score {scores[row]:g} is outside score_range [{bounds[0]:g}, {bounds[1]:g}]. "
                "Mend it, or widen the range."
                for row in np.flatnonzero((scores < bounds[0]) | (scores > bounds[1]))
            ),
            most=_SHOWN,
        )
    return scores


def _number(text: str) -> float:
    return float(text) + 0.0 if _NUMBER.fullmatch(text) else math.nan


def _binary(text: str) -> float:
    value = _TRUTH.get(text.lower(), _number(text.replace(",", ".")))
    return value if value in (0, 1) else math.nan


def _converted(table: Table, column: pa.Array, convert: Callable[[str], float], complaint: str) -> np.ndarray:
    encoded = column.dictionary_encode()
    distinct = np.array([convert(text.strip()) for text in encoded.dictionary.to_pylist()], dtype=float)
    values = distinct[encoded.indices.to_numpy()]
    bad = np.flatnonzero(~np.isfinite(values))
    refuse((f"{table.place(row)}: {column[row].as_py()[:60]!r} {complaint}" for row in bad), most=_SHOWN)
    return values
