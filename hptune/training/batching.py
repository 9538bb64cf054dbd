"""Which rows go into which batch. Each function plans one epoch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

_MOST_OPEN = 256


def _cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


def shuffled(rows: int, size: int, generator: np.random.Generator) -> list[np.ndarray]:
    return _cut(generator.permutation(rows), size)


def by_class(labels: np.ndarray, size: int, generator: np.random.Generator) -> list[np.ndarray]:
    """Rows travel in twos of one class, so that each has a positive in its batch however many classes there are."""
    order = generator.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    members = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    twos = generator.permutation(np.concatenate([own[: len(own) // 2 * 2] for own in members]).reshape(-1, 2))
    odd = np.array([own[-1] for own in members if len(own) % 2], dtype=order.dtype)
    rows = twos.ravel()
    # A class's odd row joins at an even place, where it only adds a negative.
    return _cut(np.insert(rows, 2 * generator.integers(len(twos) + 1, size=len(odd)), odd), size)


@dataclass
class _Batch:
    rows: list[int] = field(default_factory=list)
    texts: set[int] = field(default_factory=set)
    anchors: list[int] = field(default_factory=list)
    """Those that have positives outside their own row."""


class _Relevance:
    """The pairs of the anchors that are in more than one. Any other anchor's positive is in its own row."""

    def __init__(self, anchors: np.ndarray, positives: np.ndarray, texts: int) -> None:
        self._texts, self.shared = texts, np.bincount(anchors, minlength=texts) > 1
        self._pairs = np.unique((anchors.astype(np.int64) * texts + positives)[self.shared[anchors]])

    def joins(self, anchors: list[int], texts: Collection[int]) -> bool:
        if not anchors:
            return False
        asked = np.add.outer(np.array(anchors) * self._texts, np.fromiter(texts, np.int64))
        return bool((self._pairs.take(self._pairs.searchsorted(asked), mode="clip") == asked).any())


def distinct(
    texts: Sequence[np.ndarray], size: int, generator: np.random.Generator, also_relevant: Sequence[np.ndarray] = ()
) -> list[np.ndarray]:
    """Batches in which no row repeats another's text, or holds a positive of another row's anchor.

    `texts` numbers the texts of the anchor, the positive and any further column. Each row is placed once, in
    the first unfinished batch that can take it, so planning always ends; conflicts only make batches smaller.
    `also_relevant` numbers further anchors and their positives, which are no rows.
    """
    pairs = [np.concatenate([column, *also_relevant[at : at + 1]]) for at, column in enumerate(texts[:2])]
    relevance = _Relevance(pairs[0], pairs[1], 1 + max(int(column.max()) for column in (*texts, *pairs)))

    def fits(batch: _Batch, own: list[int], anchor: list[int]) -> bool:
        return batch.texts.isdisjoint(own) and not (
            relevance.joins(anchor, batch.texts) or relevance.joins(batch.anchors, own)
        )

    table = np.stack(texts, axis=1)
    done: list[np.ndarray] = []
    unfinished: list[_Batch] = []
    for row in map(int, generator.permutation(len(table))):
        own = table[row].tolist()
        anchor = own[:1] if relevance.shared[own[0]] else []
        at = next((at for at, batch in enumerate(unfinished) if fits(batch, own, anchor)), len(unfinished))
        if at == len(unfinished):
            unfinished.append(_Batch())
        batch = unfinished[at]
        batch.rows.append(row)
        batch.texts.update(own)
        batch.anchors += anchor
        if len(batch.rows) == size:
            done.append(np.array(unfinished.pop(at).rows))
        elif len(unfinished) > _MOST_OPEN:
            done.append(np.array(unfinished.pop(0).rows))
    done += [np.array(batch.rows) for batch in unfinished]
    # The small batches are made last; shuffling keeps them from ending every epoch.
    return [done[index] for index in generator.permutation(len(done))]
