"""Which rows of a source each split holds: those of a stored study, or else those that the rules choose."""

import base64
import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.config.schema import DataSpec, Split
from hptune.data.column_types import written
from hptune.data.shapes import Shape
from hptune.data.splits import hold_out, sample
from hptune.data.stored_rows import StoredRows, StoredSplit
from hptune.data.table import LINE

ALSO_RELEVANT = "also_relevant"
_POSITION = "(position)"
_PAIR = ["anchor", "positive"]

Selection = tuple[dict[str, pa.Table], dict[str, StoredSplit]]
"""Each split's rows, and its record."""


def select(
    rows: pa.Table, names: Sequence[Split], shape: Shape, spec: DataSpec, stored: StoredRows | None
) -> Selection:
    """`names` are the splits that share the source: one, or train and validation."""
    if stored and all(_is_chosen_alike(name, spec, stored) for name in names):
        for splits, records in _candidates(rows, names, shape, spec, stored.splits):
            if all(records[name].digest == stored.splits[name].digest for name in names):
                return splits, records
    return _selection(rows, shape, _by_rule(rows, names, shape, spec))


def _is_chosen_alike(name: Split, spec: DataSpec, stored: StoredRows) -> bool:
    return name in stored.splits and (stored.seed, stored.max_rows.get(name)) == (spec.seed, spec.max_rows.get(name))


def _candidates(
    rows: pa.Table, names: Sequence[Split], shape: Shape, spec: DataSpec, stored: Mapping[str, StoredSplit]
) -> Iterator[Selection]:
    """What the stored splits may be, if rows have at most been appended to their source."""
    count = stored[names[0]].source_rows
    if count is None:
        # The record does not say which rows they are, so the hash rule has to find them again.
        for first_rows in (rows, rows.slice(0, sum(stored[name].rows for name in names))):
            yield _selection(first_rows, shape, _by_rule(first_rows, names, shape, spec))
    elif count <= len(rows) and all(stored[name].source_rows == count for name in names):
        wanted = [*names, ALSO_RELEVANT] if "train" in names and ALSO_RELEVANT in stored else names
        masks = {name: _unpacked(mask, count) for name in wanted if (mask := stored[name].mask)}
        rest = ~np.any([np.zeros(count, bool), *masks.values()], axis=0)
        yield _selection(rows.slice(0, count), shape, {name: masks.get(name, rest) for name in wanted})


def _by_rule(rows: pa.Table, names: Sequence[Split], shape: Shape, spec: DataSpec) -> dict[str, np.ndarray]:
    rows, chosen = rows.append_column(_POSITION, pa.array(np.arange(len(rows)))), {}
    for name, part in zip(names, hold_out(rows, shape, spec.seed) if len(names) > 1 else [rows], strict=True):
        by_query = "query_id" in part.column_names and name != "train"
        chosen[str(name)] = sampled = sample(part, shape, spec.max_rows.get(name), spec.seed, by_query)
        loses_pairs = name == "train" and len(sampled) < len(part) and shape.compared and not shape.target
        if loses_pairs and len(left_out := _left_out_pairs(part, sampled, shape)):
            chosen[ALSO_RELEVANT] = left_out
    return {name: np.isin(np.arange(len(rows)), part[_POSITION].to_numpy()) for name, part in chosen.items()}


def _left_out_pairs(full: pa.Table, sampled: pa.Table, shape: Shape) -> pa.Table:
    texts = pa.concat_arrays([sampled[role].combine_chunks() for role in shape.texts])
    pairs = full.filter(pc.and_(pc.is_in(full["anchor"], texts), pc.is_in(full["positive"], texts)))
    return pairs.select([*_PAIR, _POSITION]).join(sampled.select(_PAIR), _PAIR, join_type="left anti")


def _selection(rows: pa.Table, shape: Shape, masks: Mapping[str, np.ndarray]) -> Selection:
    splits = {name: rows if mask.all() else rows.filter(mask) for name, mask in masks.items()}
    if ALSO_RELEVANT in splits:
        splits[ALSO_RELEVANT] = splits[ALSO_RELEVANT].select(_PAIR).sort_by([(role, "ascending") for role in _PAIR])
    packed: dict[str, str | None] = {name: _packed(mask) for name, mask in masks.items()}
    if np.any(list(masks.values()), axis=0).all():
        packed[next(iter(masks))] = None
    digests = {name: digest(written(part, shape)) for name, part in splits.items()}
    return splits, {name: StoredSplit(len(splits[name]), digests[name], len(rows), packed[name]) for name in splits}


def _packed(mask: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()


def _unpacked(mask: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(mask)), np.uint8), count=count).astype(bool)


def digest(rows: pa.Table) -> str:
    """Covers the parsed values and their roles, so that the same data saved in two ways gives the same digest."""
    total = hashlib.sha256()
    for name in (name for name in rows.column_names if name != LINE):
        column = rows[name].combine_chunks()
        total.update(name.encode())
        if pa.types.is_large_string(column.type):
            offsets = np.frombuffer(column.buffers()[1], np.int64)[column.offset : column.offset + len(column) + 1]
            total.update(np.diff(offsets).astype("<i8").tobytes())
            total.update(memoryview(column.buffers()[2])[offsets[0] : offsets[-1]])
        else:
            total.update(column.to_numpy().astype("<f8").tobytes())
    return total.hexdigest()[:32]
