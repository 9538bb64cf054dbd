"""Runs texts of similar length together, each chunk padded only to its longest. This suits any architecture."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from hptune.training.hardware import on_device
from hptune.training.sequences import TokenBatch

_MAX_CPU_PADDING, _MAX_GPU_PADDING = 96, 8192
"""Padding that costs about as much as one more pass through the layers. A GPU spends a small pass on its launches."""


def group_by_length(lengths: np.ndarray, max_padding: float) -> Iterator[np.ndarray]:
    """The texts' indices, longest first, in chunks that need at most `max_padding` tokens of padding."""
    order = np.argsort(-lengths, kind="stable")
    start = padding = 0
    for end, text in enumerate(order):
        padding += lengths[order[start]] - lengths[text]
        if padding > max_padding:
            yield order[start:end]
            start, padding = end, 0
    yield order[start:]


def chunked(encode: Callable[[dict[str, Tensor]], Tensor], batch: TokenBatch, device: torch.device) -> Tensor:
    """What `encode` would give for the padded batch: a vector for each token."""
    chunks = list(group_by_length(batch.lengths, _MAX_CPU_PADDING if device.type == "cpu" else _MAX_GPU_PADDING))
    parts = [encode(batch.select(chunk).tensors(device)) for chunk in chunks]
    padded = [torch.nn.functional.pad(part, (0, 0, 0, batch.real.shape[1] - part.shape[1])) for part in parts]
    return torch.cat(padded).index_select(0, on_device(np.argsort(np.concatenate(chunks)), device))
