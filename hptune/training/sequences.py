"""Token sequences of many lengths, stored without padding and served as padded batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

_TOKENS_ON_A_CPU, _TOKENS_ON_A_GPU = 2048, 16_384


class Sequences:
    def __init__(self, flat: Mapping[str, np.ndarray], lengths: np.ndarray, pad_token: int) -> None:
        """`flat` holds, for `input_ids` and whatever else there is for each token, all rows end to end."""
        self.flat, self.lengths, self._fill = flat, lengths, {"input_ids": pad_token}
        self._starts = np.cumsum(lengths) - lengths

    @classmethod
    def of(cls, chunks: Iterable[Mapping[str, Sequence[Sequence[int]]]], pad_token: int) -> "Sequences":
        pieces: dict[str, list[np.ndarray]] = {}
        lengths: list[int] = []
        for chunk in chunks:
            lengths += map(len, chunk["input_ids"])
            for name in chunk.keys() - {"attention_mask"}:
                pieces.setdefault(name, []).append(np.fromiter(itertools.chain(*chunk[name]), np.int32))
        return cls({name: np.concatenate(pieces[name]) for name in sorted(pieces)}, np.array(lengths), pad_token)

    def __len__(self) -> int:
        return len(self.lengths)

    def padded(self, rows: np.ndarray, device: torch.device) -> dict[str, Tensor]:
        columns = np.arange(max(1, self.lengths[rows].max()))
        real = columns < self.lengths[rows, None]
        at = (self._starts[rows, None] + columns) * real
        arrays = {name: np.where(real, flat[at], self._fill.get(name, 0)) for name, flat in self.flat.items()}
        return {
            name: torch.from_numpy(array).to(device, torch.long)
            for name, array in {**arrays, "attention_mask": real}.items()
        }


def by_length(lengths: np.ndarray, device: torch.device) -> Iterator[np.ndarray]:
    """All rows, longest first, in batches of a size that suits an evaluation."""
    order, start = np.argsort(-lengths, kind="stable"), 0
    budget = _TOKENS_ON_A_CPU if device.type == "cpu" else _TOKENS_ON_A_GPU
    while start < len(order):
        yield (rows := order[start : start + max(1, budget // max(1, lengths[order[start]]))])
        start += len(rows)


def in_row_order(parts: Sequence[Tensor], batches: Sequence[np.ndarray]) -> Tensor:
    return torch.cat(list(parts))[torch.from_numpy(np.argsort(np.concatenate(batches)))]
