"""A study's data as one model sees it: numbered texts and their tokens, kept between trials."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from sentence_transformers import SentenceTransformer

from hptune.data.dataset import Dataset
from hptune.tasks.embedding.tokens import KINDS, Tokens, is_plain, numbered


@dataclass(frozen=True)
class Column:
    tokens: Tokens
    """The distinct texts of this column, and of the others that take the same prompt."""
    ids: np.ndarray
    """Each row's text among them."""


class Texts:
    def __init__(self, data: Dataset, model: SentenceTransformer) -> None:
        self._data = data
        self.plain = is_plain(model)
        self._columns: dict[tuple[str, str], Column] = {}

    def column(self, model: SentenceTransformer, split: str, role: str) -> Column:
        """A role's column in a split. The corpus is the split `corpus`, with the role `positive`."""
        if (split, role) not in self._columns:
            kind = KINDS.get(role)
            if split == "corpus":
                assert self._data.corpus is not None
                cells = {role: self._data.corpus["text"]}
            else:
                roles = [other for other in self._data.shapes[split].texts if KINDS.get(other) == kind]
                cells = {other: self._data.splits[split][other] for other in roles}
            texts, numbers = numbered(list(cells.values()))
            tokens = Tokens(model, texts, kind, self.plain)
            self._columns |= {(split, other): Column(tokens, ids) for other, ids in zip(cells, numbers, strict=True)}
        return self._columns[split, role]


def targets(data: Dataset, split: str) -> np.ndarray | None:
    """Each row's score, 0/1 label or class number."""
    shape, rows = data.shapes[split], data.splits[split]
    if shape.target == "score":
        return data.scores(split)
    if shape.target is None:
        return None
    if shape.labels == "binary":
        return rows["label"].to_numpy()
    # Classes are numbered as in the training split, which is what a loss's own weights know.
    known = data.splits["train"]["label"].chunks if data.shapes["train"] == shape else []
    numbers = pa.concat_arrays([*known, *rows["label"].chunks]).dictionary_encode().indices
    return numbers.to_numpy()[-len(rows) :].astype(np.int64)
