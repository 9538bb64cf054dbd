"""Seeded splits and samples.

They order rows by a hash, not by a random generator: a stored study is tied to the rows chosen, and
numpy does not promise the same draws across versions.
"""

import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import xxhash

from hptune.config.task import Shape
from hptune.data.labels import class_counts

_HELD_OUT = 0.1
_ENOUGH = 20


def _hashes(keys: Iterable[str], seed: int) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(key.encode(), seed) for key in keys), np.uint64)


def _groups(rows: pa.Table, roles: Iterable[str], seed: int) -> np.ndarray:
    keys = (
        "\0".join(sorted(texts))
        for batch in rows.select(list(roles)).to_batches(50_000)
        for texts in zip(*batch.to_pydict().values(), strict=True)
    )
    return _hashes(keys, seed)


def _first(groups: np.ndarray, rows: int) -> np.ndarray:
    """The lowest groups that together hold at least this many rows."""
    return np.unique(np.sort(groups)[:rows])


def _strata(rows: pa.Table, shape: Shape) -> list[np.ndarray]:
    """The rows of each label. A row with several labels goes by its rarest."""
    encoded = rows["label"].combine_chunks().dictionary_encode()
    labels = encoded.indices.to_numpy()
    if shape.labels == "set":
        counts = class_counts(rows, shape)
        rarest = [min(json.loads(cell), key=counts.__getitem__, default="") for cell in encoded.dictionary.to_pylist()]
        labels = np.unique(rarest, return_inverse=True)[1][labels]
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def hold_out(rows: pa.Table, shape: Shape, seed: int) -> tuple[pa.Table, pa.Table]:
    """Training and validation rows. Copies of a row, and all rows of one anchor or source, stay on one side."""
    groups = _groups(rows, [role for role in ("anchor", "source") if role in shape.texts] or shape.texts, seed)
    if shape.target == "label":
        # Where rows are compared, two of a class are the fewest that serve, on either side.
        least = 1 + shape.compared
        chosen = [
            _first(groups[own], max(least, round(len(own) * _HELD_OUT)) if len(own) >= 2 * least else 0)
            for own in _strata(rows, shape)
        ]
    else:
        chosen = [_first(groups, max(round(len(groups) * _HELD_OUT), min(len(groups) // 3, _ENOUGH)))]
    held = np.isin(groups, np.concatenate(chosen))
    return rows.filter(~held), rows.filter(held)


def sample(rows: pa.Table, shape: Shape, most: int | None, seed: int, whole_anchors: bool = False) -> pa.Table:
    """At most this many rows, in their order. With `whole_anchors`, the last anchor chosen keeps all its rows."""
    if most is None or most >= len(rows):
        return rows
    groups = _groups(rows, ["anchor"], seed) if whole_anchors else _hashes(map(str, range(len(rows))), seed)
    if shape.classed and not shape.compared:
        # Each class gives its first row before any gives a second, and then its share.
        depth = np.zeros(len(rows))
        for own in _strata(rows, shape):
            depth[own[np.argsort(groups[own])]] = np.arange(len(own)) / len(own)
        return rows.take(np.sort(np.lexsort((groups, depth))[:most]))
    return rows.filter(np.isin(groups, _first(groups, most)))
