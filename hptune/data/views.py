"""Makes a view of a study's rows, and gives the splits that a run with that view has."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from hptune.core.errors import InputError
from hptune.core.protocols import DataView
from hptune.data.dataset import Dataset

POOLED_SPLITS = ("train", "validation")
"""A view numbers the rows of these splits through, in this order. The test split is never part of one."""


def pooled_rows(view: DataView) -> dict[str, np.ndarray]:
    """The numbers of the pooled rows in each split that the view replaces.

    If it scores none, the study's validation split stays, for the checks that need a few texts.
    """
    masks = {"train": view.trained} | ({"validation": view.scored} if view.scores_rows else {})
    return {split: np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8))) for split, mask in masks.items()}


def viewed(data: Dataset, view: DataView) -> Dataset:
    """The rows keep their pooled order. They have no `lines`, because a split may now come from two files."""
    splits, shapes, boundary = dict(data.splits), dict(data.shapes), len(data.splits["train"])
    for split, rows in pooled_rows(view).items():
        chosen = {"train": rows[rows < boundary], "validation": rows[rows >= boundary] - boundary}
        parts = {source: data.splits[source].take(rows) for source, rows in chosen.items() if len(rows)}
        if len({(data.shapes[source], tuple(part.column_names)) for source, part in parts.items()}) > 1:
            cause = f"its rows are of another kind than those of {data.origins['train']}, so they cannot be mixed."
            raise InputError(cause, "Give both the same columns.", place=data.origins["validation"])
        splits[split], shapes[split] = pa.concat_tables(parts.values()), data.shapes[next(iter(parts))]
    return replace(data, splits=splits, shapes=shapes, lines={})
