"""Batch samplers. Each returns the row numbers of one epoch's batches."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

_MAX_UNFINISHED = 256


def split_rows(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


def shuffled(rows: int, size: int, generator: np.random.Generator) -> list[np.ndarray]:
    return split_rows(generator.permutation(rows), size)


def by_class(labels: np.ndarray, size: int, generator: np.random.Generator) -> list[np.ndarray]:
    """Shuffles pairs of rows of one class, so that a row has a positive in its batch even with many classes."""
    order = generator.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    classes = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    pairs = generator.permutation(np.concatenate([rows[: len(rows) // 2 * 2] for rows in classes]).reshape(-1, 2))
    unpaired = np.array([rows[-1] for rows in classes if len(rows) % 2], dtype=order.dtype)
    # An unpaired row goes between two pairs, where it only adds a negative.
    positions = 2 * generator.integers(len(pairs) + 1, size=len(unpaired))
    return split_rows(np.insert(pairs.ravel(), positions, unpaired), size)


@dataclass
class _Batch:
    rows: list[int] = field(default_factory=list)
    texts: set[int] = field(default_factory=set)
    anchors: list[int] = field(default_factory=list)
    """Only the anchors that also have positives in other rows."""


class _Relevance:
    """The positives of the anchors that occur in several pairs. Any other anchor's positive is in its row."""

    def __init__(self, anchors: np.ndarray, positives: np.ndarray, text_count: int) -> None:
        self._text_count, self.repeated = text_count, np.bincount(anchors, minlength=text_count) > 1
        self._pairs = np.unique((anchors.astype(np.int64) * text_count + positives)[self.repeated[anchors]])

    def any_positive(self, anchors: list[int], texts: Collection[int]) -> bool:
        if not anchors:
            return False
        candidates = np.add.outer(np.array(anchors) * self._text_count, np.fromiter(texts, np.int64))
        return bool((self._pairs.take(self._pairs.searchsorted(candidates), mode="clip") == candidates).any())


def distinct(
    texts: Sequence[np.ndarray], size: int, generator: np.random.Generator, also_relevant: Sequence[np.ndarray] = ()
) -> list[np.ndarray]:
    """Batches in which no row repeats another's text, or holds a positive of another row's anchor.

    `texts` holds the text ids of the anchor, the positive and any further column. Each row is placed once, in
    the first unfinished batch that can take it, so planning always ends; conflicts only make batches smaller.
    `also_relevant` holds the ids of more anchors and of their positives, which are not trained on.
    """
    anchors = np.concatenate([texts[0], *also_relevant[:1]])
    positives = np.concatenate([texts[1], *also_relevant[1:2]])
    relevance = _Relevance(anchors, positives, 1 + max(int(ids.max()) for ids in (*texts, anchors, positives)))

    def fits(batch: _Batch, row_texts: list[int], anchor: list[int]) -> bool:
        return batch.texts.isdisjoint(row_texts) and not (
            relevance.any_positive(anchor, batch.texts) or relevance.any_positive(batch.anchors, row_texts)
        )

    table = np.stack(texts, axis=1)
    done: list[np.ndarray] = []
    unfinished: list[_Batch] = []
    for row in map(int, generator.permutation(len(table))):
        row_texts = table[row].tolist()
        anchor = row_texts[:1] if relevance.repeated[row_texts[0]] else []
        index = next((i for i, batch in enumerate(unfinished) if fits(batch, row_texts, anchor)), len(unfinished))
        if index == len(unfinished):
            unfinished.append(_Batch())
        batch = unfinished[index]
        batch.rows.append(row)
        batch.texts.update(row_texts)
        batch.anchors += anchor
        if len(batch.rows) == size:
            done.append(np.array(unfinished.pop(index).rows))
        elif len(unfinished) > _MAX_UNFINISHED:
            done.append(np.array(unfinished.pop(0).rows))
    done += [np.array(batch.rows) for batch in unfinished]
    # The small batches are made last; shuffling keeps them from ending every epoch.
    return [done[index] for index in generator.permutation(len(done))]
