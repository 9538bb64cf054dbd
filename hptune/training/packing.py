"""Runs an encoder on a right-padded batch while computing almost none of the padding.

Batches are drawn first and packed afterwards, so in-batch negatives stay what the sampler chose.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Encode = Callable[[dict[str, Tensor]], Tensor]
"""Maps an encoder's inputs to one vector for each token."""

PACKABLE = ("bert", "distilbert", "roberta", "xlm-roberta", "gpt2")
"""The architectures for which a test shows packing to change nothing."""

_WIDTH_STEP = 16
_SPARE_TOKENS = 96
"""Padding that costs about as much as one more pass through the layers."""


def can_pack(config: Any) -> bool:
    return (
        config.model_type in PACKABLE
        and config._attn_implementation == "sdpa"
        and not getattr(config, "is_decoder", False)
    )


def packed(encode: Encode, inputs: Mapping[str, Tensor], config: Any) -> Tensor:
    """Several texts share a row. Each keeps its own positions, and a block-diagonal mask keeps them apart."""
    mask = inputs["attention_mask"].bool()
    count, width = mask.shape
    starts, rows, row_width = _layout(mask.sum(1).cpu().numpy(), width)
    columns = torch.arange(width, device=mask.device)
    slots = torch.from_numpy(starts).to(mask.device)[:, None] + columns
    taken = slots[mask]

    def pack(values: Tensor, fill: int = 0) -> Tensor:
        result = values.new_full((rows * row_width,), fill)
        result[taken] = values.expand(count, width)[mask]
        return result.view(rows, row_width)

    positions = columns
    if "roberta" in config.model_type:
        real = inputs["input_ids"] != config.pad_token_id
        positions = real.cumsum(1) * real + config.pad_token_id
    owner = pack(torch.arange(count, device=mask.device)[:, None], fill=-1)
    sees = owner[:, None, :, None] == owner[:, None, None, :]
    hidden = encode(
        {
            **{name: pack(values) for name, values in inputs.items() if name != "attention_mask"},
            "position_ids": pack(positions),
            "attention_mask": sees.tril() if config.model_type == "gpt2" else sees,
        }
    )
    # Padding points at slot 0. Whatever reads the result masks it, as it would the padded model's.
    return hidden.flatten(0, 1).index_select(0, (slots * mask).flatten()).view(count, width, -1)


def _layout(lengths: np.ndarray, longest: int) -> tuple[np.ndarray, int, int]:
    """Each text's start, and the number and the width of the rows.

    A round width is preferred where it wastes little: the CPU's kernels are compiled, and kept, for each shape.
    """
    round_width = -(-longest // _WIDTH_STEP) * _WIDTH_STEP
    exact, rounded = ((*_first_fit(lengths, width), width) for width in (longest, round_width))
    return rounded if rounded[1] * round_width <= 1.05 * exact[1] * longest else exact


def _first_fit(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Where each text starts in the flattened rows, longest first, and the number of rows."""
    used = np.zeros(len(lengths), dtype=np.int64)
    starts = np.zeros(len(lengths), dtype=np.int64)
    for text in np.argsort(-lengths, kind="stable"):
        row = np.argmax(used + lengths[text] <= width)
        starts[text] = row * width + used[row]
        used[row] += lengths[text]
    return starts, max(1, int(np.count_nonzero(used)))


def chunked(encode: Encode, inputs: Mapping[str, Tensor]) -> Tensor:
    """Texts of like length run together, each chunk cut to its longest. This suits any architecture."""
    mask = inputs["attention_mask"]
    lengths = mask.sum(1).cpu().numpy()
    order = np.argsort(-lengths, kind="stable")
    parts = []
    for chunk in _chunks(order, lengths):
        longest = max(1, int(lengths[chunk[0]]))
        hidden = encode({name: values[chunk, :longest] for name, values in inputs.items()})
        parts.append(torch.nn.functional.pad(hidden, (0, 0, 0, mask.shape[1] - longest)))
    return torch.cat(parts).index_select(0, torch.from_numpy(np.argsort(order)).to(mask.device))


def _chunks(order: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    start = padding = 0
    for end, text in enumerate(order):
        padding += lengths[order[start]] - lengths[text]
        if padding > _SPARE_TOKENS:
            yield order[start:end]
            start, padding = end, 0
    yield order[start:]
