"""Seeded splits and samples.

They order rows by a hash, not by a random generator: a stored study is tied to the rows chosen, and
numpy does not promise the same draws across versions.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import xxhash

from hptune.config.task import Shape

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


def hold_out(rows: pa.Table, shape: Shape, seed: int) -> tuple[pa.Table, pa.Table]:
    """Training and validation rows. Copies of a row, and all rows of one anchor, stay on one side."""
    groups = _groups(rows, ["anchor"] if "anchor" in shape.texts else shape.texts, seed)
    if shape.target == "label":
        labels = rows["label"].combine_chunks().dictionary_encode().indices.to_numpy()
        strata = np.split(groups[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels))[:-1])
        # Two rows of a class are the fewest that can be compared, on either side.
        chosen = [_first(own, max(2, round(len(own) * _HELD_OUT)) if len(own) >= 4 else 0) for own in strata]
    else:
        chosen = [_first(groups, max(round(len(groups) * _HELD_OUT), min(len(groups) // 3, _ENOUGH)))]
    held = np.isin(groups, np.concatenate(chosen))
    return rows.filter(~held), rows.filter(held)


def sample(rows: pa.Table, most: int | None, seed: int, whole_anchors: bool = False) -> pa.Table:
    """At most this many rows, in their order. With `whole_anchors`, the last anchor chosen keeps all its rows."""
    if most is None or most >= len(rows):
        return rows
    groups = _groups(rows, ["anchor"], seed) if whole_anchors else _hashes(map(str, range(len(rows))), seed)
    return rows.filter(np.isin(groups, _first(groups, most)))
