"""Attention over texts that are packed end to end in one row. It is the only part of a layer that pads them."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.flash_attention import flash_attention_forward

from hptune.training.fastpath import kernels
from hptune.training.fastpath.chunks import group_by_length
from hptune.training.hardware import on_device

_MAX_PADDING = 80
"""Padding that costs a CPU about as much as attending to one more group of texts."""
_SHORT_TEXT = 64
"""Up to this length, plain fp32 products beat a CPU's fused kernel, and bf16 ones that it compiles for each shape."""


class _Gather(torch.autograd.Function):
    """Moves rows between two layouts. The gradient moves back the same way, which is quicker than adding it up."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, forward_index: Tensor, backward_index: Tensor, padding: Tensor | None
    ) -> Tensor:
        ctx.backward_index, ctx.padding = backward_index, padding
        return rows.index_select(0, forward_index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        moved = gradient.index_select(0, ctx.backward_index)
        return moved if ctx.padding is None else moved.index_fill_(0, ctx.padding, 0), None, None, None


class _PaddedGroups:
    """Where a row's vectors go when each group of texts is padded to its longest."""

    def __init__(self, lengths: np.ndarray, groups: list[np.ndarray], heads: int, device: torch.device) -> None:
        starts, self._heads = np.cumsum(lengths) - lengths, heads
        # A CPU multiplies contiguous matrices fastest. A GPU takes any strides, so there a token's heads move together.
        self._splits = heads if device.type == "cpu" else 1
        self.real, sources, is_real = [], [], []
        for group in groups:
            positions = np.arange(max(1, lengths[group].max()))
            self.real.append(real := positions < lengths[group, None])
            tokens = starts[group, None, None] + positions
            sources.append(tokens * self._splits + np.arange(self._splits)[:, None])
            is_real.append(np.broadcast_to(real[:, None], sources[-1].shape))
        source, real = np.concatenate(sources, axis=None), np.concatenate(is_real, axis=None)
        slots = np.empty(real.sum(), np.int64)
        slots[source[real]] = np.flatnonzero(real)
        self._sources, self._slots = on_device(source * real, device), on_device(slots, device)
        self._padding = on_device(np.flatnonzero(~real), device)

    def padded(self, states: Tensor) -> list[Tensor]:
        """From (token, head, width) to (text, head, position, width) for each group."""
        rows = _Gather.apply(states.reshape(len(self._slots), -1), self._sources, self._slots, None)
        parts = zip(rows.split([real.size * self._splits for real in self.real]), self.real, strict=True)
        if self._splits == 1:
            return [part.view(*real.shape, self._heads, -1).transpose(1, 2) for part, real in parts]
        return [part.view(len(real), self._heads, real.shape[1], -1) for part, real in parts]

    def packed(self, parts: list[Tensor]) -> Tensor:
        width = parts[0].shape[-1]
        if self._splits == 1:
            parts = [part.transpose(1, 2).flatten(2) for part in parts]
        rows = torch.cat([part.flatten(0, -2) for part in parts])
        return _Gather.apply(rows, self._slots, self._sources, self._padding).view(-1, self._heads, width)


class Layout:
    """Which tokens attend to which: text i of `queries` to text i of `keys`. Both hold the texts' lengths."""

    def __init__(
        self, queries: np.ndarray, keys: np.ndarray, causal: bool, device: torch.device, window: int | None = None
    ) -> None:
        self._lengths, self.causal, self._device = (queries, keys), causal, device
        self.window = window
        """How far apart two tokens can be and still see each other."""
        self.window_hides_tokens = window is not None and window < keys.max() - 1
        self._groups: dict[int, tuple[_PaddedGroups, _PaddedGroups, list[Tensor]]] = {}

    def _grouped(self, heads: int) -> tuple[_PaddedGroups, _PaddedGroups, list[Tensor]]:
        """The queries' groups, the keys' groups, and each group's mask of the padding among its keys."""
        if heads not in self._groups:
            (queries, keys), device = self._lengths, self._device
            groups = list(group_by_length(keys, _MAX_PADDING if device.type == "cpu" else math.inf))
            query_groups = _PaddedGroups(queries, groups, heads, device)
            key_groups = query_groups if keys is queries else _PaddedGroups(keys, groups, heads, device)
            masks = (np.where(real[:, None, None, :], 0, -np.inf).astype(np.float32) for real in key_groups.real)
            self._groups[heads] = query_groups, key_groups, [on_device(mask, device) for mask in masks]
        return self._groups[heads]

    def _mask(self, padding: Tensor) -> Tensor:
        length = padding.shape[-1]
        if self.causal:
            # Padding comes after a text, so this hides it too.
            return padding.new_full((length, length), -math.inf).triu(1)
        if self.window is None or not self.window_hides_tokens:
            return padding
        # It is finite, because a padding token's window may hold nothing but padding.
        far = padding.new_full((length, length), torch.finfo(torch.float16).min).triu(self.window + 1)
        return padding + far + far.T

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None, bias: Tensor | None
    ) -> Tensor:
        """Takes and gives (token, head, width). `bias` is by head and by the two positions within a text."""
        if (heads_per_key := query.shape[1] // key.shape[1]) > 1:
            key, value = (states.repeat_interleave(heads_per_key, 1) for states in (key, value))
        query_groups, key_groups, paddings = self._grouped(query.shape[1])
        parts, attention = [], nn.functional.scaled_dot_product_attention
        queries, keys, values = query_groups.padded(query), key_groups.padded(key), key_groups.padded(value)
        for q, k, v, padding in zip(queries, keys, values, paddings, strict=True):
            is_short = k.shape[2] <= _SHORT_TEXT
            # With dropout, torch has no fused kernel for a CPU.
            is_fused = not (q.is_cpu and (dropout or is_short))
            if is_fused and self.causal and bias is None:
                parts.append(attention(q, k, v, None, dropout, True, scale=scale))
                continue
            mask = self._mask(padding)
            if bias is not None:
                mask = mask + bias[..., : q.shape[2], : k.shape[2]]
            if is_fused:
                parts.append(attention(q, k, v, mask, dropout, scale=scale))
            elif is_short:
                with torch.autocast("cpu", enabled=False):
                    parts.append(_unfused(q.float(), k.float(), v.float(), mask, dropout, scale).to(v.dtype))
            else:
                parts.append(_unfused(q, k, v, mask, dropout, scale))
        return query_groups.packed(parts)

    @functools.cached_property
    def _boundaries(self) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for side, lengths in zip("qk", self._lengths, strict=True):
            result[f"cu_seq_lens_{side}"] = on_device(np.cumsum([0, *lengths], dtype=np.int32), self._device)
            result[f"max_length_{side}"] = int(lengths.max())
        return result

    def flash(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None) -> Tensor:
        """The same as `attend`, through transformers' unpadded flash attention."""
        layer = SimpleNamespace(config=SimpleNamespace(_attn_implementation="flash_attention_2"))
        states = (part.to(value.dtype)[None].transpose(1, 2) for part in (query, key, value))
        options = {"dropout": dropout, "scaling": scale, "is_causal": self.causal, **self._boundaries}
        return flash_attention_forward(layer, *states, None, **options)[0][0]


LayoutOf = Callable[[nn.Module], Layout]
"""Gives the layout for an attention module."""


def _unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scale: float | None) -> Tensor:
    scores = torch.add(mask, query @ key.mT, alpha=scale or query.shape[-1] ** -0.5)
    weights = scores.softmax(-1)
    return (kernels.dropout(weights, dropout) if dropout else weights) @ value
