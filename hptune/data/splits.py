"""Seeded splits and samples.

They order rows by a hash, not by a random generator: numpy does not promise the same draws across versions.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hptune.data.column_types import written
from hptune.data.labels import class_counts, distinct_cells
from hptune.data.shapes import Shape
from hptune.data.table import python_cells

_VALIDATION_SHARE = 0.1
_MIN_VALIDATION_ROWS = 20
_MIN_QUERIES = 10


def _hashes(keys: Iterable[str], seed: int) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(key.encode(), seed) for key in keys), np.uint64)


def _text_hashes(rows: pa.Table, shape: Shape, roles: Iterable[str], seed: int) -> np.ndarray:
    row_texts = zip(*map(python_cells, written(rows.select(list(roles)), shape).columns), strict=True)
    return _hashes(("\0".join(sorted(texts)) for texts in row_texts), seed)


def _first_groups(groups: np.ndarray, rows: int) -> np.ndarray:
    """The groups with the lowest hashes that together hold at least this many rows."""
    return np.unique(np.sort(groups)[:rows])


def _strata(rows: pa.Table, shape: Shape) -> list[np.ndarray]:
    """The rows of each label. A row with several labels goes by its rarest."""
    distinct, labels = distinct_cells(python_cells(rows["label"]))
    if shape.labels == "set":
        counts = class_counts(rows, shape)
        rarest = [min(cell, key=counts.__getitem__, default="") for cell in distinct]
        labels = np.unique(rarest, return_inverse=True)[1][labels]
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def _has_queries(rows: pa.Table, shape: Shape) -> bool:
    """Whether labelled pairs are the candidates of repeated queries. Split up, they would be too easy to rank."""
    if shape.compared or not shape.target or len(shape.texts) != 2:
        return False
    return _MIN_QUERIES <= len(pc.unique(rows[shape.texts[0]])) <= len(rows) / 2


def group_keys(rows: pa.Table, shape: Shape, seed: int) -> np.ndarray:
    """A hash for each row, equal for the rows that must stay in one split."""
    by_first_text = shape.texts[0] in ("anchor", "source") or _has_queries(rows, shape)
    return _text_hashes(rows, shape, shape.texts[:1] if by_first_text else shape.texts, seed)


def shared_rows(first: pa.Table, second: pa.Table, shape: Shape) -> int:
    """How many rows of the second split have the texts of a row of the first."""
    roles = ("source",) if "source" in shape.texts else shape.texts
    return int(np.isin(_text_hashes(second, shape, roles, 0), _text_hashes(first, shape, roles, 0)).sum())


def hold_out(rows: pa.Table, shape: Shape, seed: int) -> tuple[pa.Table, pa.Table]:
    """Training and validation rows. Copies of a row, and all rows of one query, stay on one side."""
    groups = group_keys(rows, shape, seed)
    if shape.target == "label" and not _has_queries(rows, shape):
        # Where rows are compared, each side needs at least two of a class.
        minimum = 2 if shape.compared else 1
        chosen = []
        for stratum in _strata(rows, shape):
            count = max(minimum, round(len(stratum) * _VALIDATION_SHARE)) if len(stratum) >= 2 * minimum else 0
            chosen.append(_first_groups(groups[stratum], count))
    else:
        count = max(round(len(groups) * _VALIDATION_SHARE), min(len(groups) // 3, _MIN_VALIDATION_ROWS))
        chosen = [_first_groups(groups, count)]
    held = np.isin(groups, np.concatenate(chosen))
    return rows.filter(~held), rows.filter(held)


def sample(rows: pa.Table, shape: Shape, limit: int | None, seed: int, by_query: bool) -> pa.Table:
    """At most this many rows, in their order. Where queries stay whole, the last one chosen may add a few."""
    if limit is None or limit >= len(rows):
        return rows
    by_query = by_query or _has_queries(rows, shape)
    groups = group_keys(rows, shape, seed) if by_query else _hashes(map(str, range(len(rows))), seed)
    if shape.classed and not shape.compared and not by_query:
        # Each class gives its first row before any gives a second, and then its share.
        quantile = np.zeros(len(rows))
        for stratum in _strata(rows, shape):
            quantile[stratum[np.argsort(groups[stratum])]] = np.arange(len(stratum)) / len(stratum)
        return rows.take(np.sort(np.lexsort((groups, quantile))[:limit]))
    return rows.filter(np.isin(groups, _first_groups(groups, limit)))
