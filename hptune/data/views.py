"""Makes a view of a study's rows, and gives the splits that a run with that view has."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pyarrow as pa

from hptune.core.errors import InputError
from hptune.core.protocols import DataView
from hptune.data.dataset import Dataset

POOLED_SPLITS = ("train", "validation")
"""A view numbers the rows of these splits through, in this order. The test split is never part of one."""


def all_rows(data: Dataset) -> DataView:
    every = np.ones(sum(len(data.splits[split]) for split in POOLED_SPLITS), bool)
    return DataView.of(every, ~every)


def pooled_rows(view: DataView) -> dict[str, np.ndarray]:
    """The numbers of the pooled rows in each split that the view replaces.

    If it scores none, the study's validation split stays, for the checks that need a few texts.
    """
    masks = {"train": view.trained} | ({"validation": view.scored} if view.scores_rows else {})
    return {split: np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8))) for split, mask in masks.items()}


@dataclass(kw_only=True)
class _Viewed(Dataset):
    """What must be the same in every fold, for their results to be pooled, is taken from the whole data."""

    whole: Dataset
    view: DataView

    def groups(self, split: str) -> np.ndarray:
        if (rows := pooled_rows(self.view).get(split)) is None:
            return self.whole.groups(split)
        return np.concatenate([self.whole.groups(name) for name in POOLED_SPLITS])[rows]

    @cached_property
    def classes(self) -> tuple[str, ...]:
        # A fold may hold all the rows of a class.
        is_fold = self.whole.folds and self.view.scores_rows
        return viewed(self.whole, all_rows(self.whole)).classes if is_fold else super().classes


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
    values = {field.name: getattr(data, field.name) for field in fields(Dataset)}
    values.update(splits=splits, shapes=shapes, lines={}, folds=None)
    return _Viewed(**values, whole=data, view=view)
