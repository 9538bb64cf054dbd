"""Deals a study's train and validation rows into the folds of `search.folds`."""

import base64
import warnings
import zlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hptune.core.protocols import DataView
from hptune.data.labels import distinct_cells
from hptune.data.table import python_cells

_MAX_STRATIFIED_GROUPS = 20_000
"""Stratifying is slow, and with more groups than this, chance balances the classes."""


@dataclass(frozen=True, eq=False)
class Folds:
    of_rows: np.ndarray
    """The fold that scores each pooled row."""
    copy_keys: np.ndarray | None = None
    """Equal for copies. With `group_by`, a text that many groups share may be in several folds."""

    def __len__(self) -> int:
        return int(self.of_rows.max()) + 1

    def rows(self, fold: int) -> np.ndarray:
        return np.flatnonzero(self.of_rows == fold)

    def view(self, fold: int) -> DataView:
        """As with the hold-out, the copies of the scored rows leave training, unless no row would be left."""
        scored = self.of_rows == fold
        if self.copy_keys is None or (copied := np.isin(self.copy_keys, self.copy_keys[scored])).all():
            return DataView.of(~scored, scored)
        return DataView.of(~copied, scored)

    @property
    def text(self) -> str:
        """What a study stores, because another version of scikit-learn may deal differently."""
        return base64.b64encode(zlib.compress(self.of_rows.astype("<u4").tobytes())).decode()

    @classmethod
    def from_text(cls, text: str) -> "Folds":
        return cls(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<u4"))

    @classmethod
    def deal(cls, groups: np.ndarray, labels: pa.ChunkedArray | None, count: int, seed: int) -> "Folds":
        """Each group goes whole into one fold. With `labels`, the folds get like shares of each class."""
        from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

        distinct, groups = np.unique(groups, return_inverse=True)
        groups = np.random.default_rng(seed).permutation(len(distinct))[groups]

        def dealt(splitter: type, classes: np.ndarray | None) -> "Folds":
            of_rows = np.zeros(len(groups), int)
            # It warns of a class that has fewer rows than there are folds.
            with warnings.catch_warnings(action="ignore"):
                for fold, (_, rows) in enumerate(splitter(count).split(groups, classes, groups)):
                    of_rows[rows] = fold
            return cls(of_rows)

        if labels is not None and len(distinct) <= _MAX_STRATIFIED_GROUPS:
            classes = distinct_cells(python_cells(labels))[1]
            if np.bincount(classes).max() >= count:
                folds = dealt(StratifiedGroupKFold, classes)
                # With few groups, stratifying can leave a fold empty.
                if len(np.unique(folds.of_rows)) == count:
                    return folds
        return dealt(GroupKFold, None)
