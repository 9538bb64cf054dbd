"""Attention over texts that are packed end to end in one row. It is the only part of a layer that pads them."""

import functools
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function
from transformers.utils import is_flash_attn_2_available

from hptune.core.errors import HptuneError
from hptune.training.fastpath import kernels
from hptune.training.fastpath.chunks import group_by_length
from hptune.training.hardware import on_device

IMPLEMENTATION = "hptune_packed"
_MAX_PADDING = 80
"""Padding that costs a CPU about as much as attending to one more group of texts."""
_HARMLESS_OPTIONS = frozenset(
    {"position_ids", "token_type_ids", "use_cache", "return_dict", "output_attentions", "output_hidden_states"}
)
"""transformers hands these down to every module, and they do not change what attention computes."""


class Unsupported(HptuneError):
    """The model asks for something that packing does not implement."""

    reason = ""

    @classmethod
    def because(cls, reason: str) -> "Unsupported":
        error = cls(f"The fast path cannot run this model: {reason}.", "Add `fast_path: false` to the study file.")
        error.reason = reason
        return error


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
    """Where a row's tokens go when each group of texts is padded to its longest."""

    def __init__(self, lengths: np.ndarray, groups: list[np.ndarray], device: torch.device) -> None:
        starts = np.cumsum(lengths) - lengths
        # Position before text: the texts' heads then form one strided batch, with no copy.
        self.real, group_tokens = [], []
        for group in groups:
            positions = np.arange(max(1, lengths[group].max()))[:, None]
            self.real.append(positions < lengths[group])
            group_tokens.append(starts[group] + positions)
        real, tokens = np.concatenate(self.real, axis=None), np.concatenate(group_tokens, axis=None)
        slots = np.flatnonzero(real)[np.argsort(tokens[real])]
        self._tokens, self._slots = on_device(tokens * real, device), on_device(slots, device)
        self._padding = on_device(np.flatnonzero(~real), device)

    def padded(self, states: Tensor) -> list[Tensor]:
        """From (token, head, width) to (text, head, position, width) for each group."""
        parts = _Gather.apply(states, self._tokens, self._slots, None).split([real.size for real in self.real])
        return [part.unflatten(0, real.shape).permute(1, 2, 0, 3) for part, real in zip(parts, self.real, strict=True)]

    def packed(self, parts: list[Tensor]) -> Tensor:
        states = torch.cat([part.permute(2, 0, 1, 3).flatten(0, 1) for part in parts])
        return _Gather.apply(states, self._slots, self._tokens, self._padding)


class Layout:
    """Which tokens attend to which: text i of `queries` to text i of `keys`. Both hold the texts' lengths."""

    def __init__(self, queries: np.ndarray, keys: np.ndarray, causal: bool, device: torch.device) -> None:
        self._lengths, self.causal, self._device = (queries, keys), causal, device

    @functools.cached_property
    def _groups(self) -> tuple[_PaddedGroups, _PaddedGroups]:
        (queries, keys), device = self._lengths, self._device
        groups = list(group_by_length(keys, _MAX_PADDING if device.type == "cpu" else math.inf))
        query_groups = _PaddedGroups(queries, groups, device)
        return query_groups, query_groups if keys is queries else _PaddedGroups(keys, groups, device)

    @functools.cached_property
    def _masks(self) -> list[Tensor]:
        """Padding comes after a text, so a causal mask hides it too, and one serves all of a group's texts."""
        key_groups, device = self._groups[1], self._device
        if self.causal:
            return [torch.full((len(real), len(real)), -math.inf, device=device).triu(1) for real in key_groups.real]
        masks = (np.where(real.T[:, None, None, :], 0, -np.inf).astype(np.float32) for real in key_groups.real)
        return [on_device(mask, device) for mask in masks]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None, bias: Tensor | None
    ) -> Tensor:
        """Takes and gives (token, head, width). `bias` is by head and by the two positions within a text."""
        if (heads_per_key := query.shape[1] // key.shape[1]) > 1:
            key, value = (states.repeat_interleave(heads_per_key, 1) for states in (key, value))
        query_groups, key_groups = self._groups
        parts = []
        queries, keys, values = query_groups.padded(query), key_groups.padded(key), key_groups.padded(value)
        for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
            # With dropout, torch has no fused kernel for a CPU.
            is_fused = not (dropout and q.is_cpu)
            if is_fused and self.causal and bias is None:
                parts.append(nn.functional.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale))
                continue
            mask = self._masks[index]
            if bias is not None:
                mask = mask + bias[..., : q.shape[2], : k.shape[2]]
            if not is_fused:
                scores = torch.add(mask, q @ k.mT, alpha=scale or q.shape[-1] ** -0.5)
                parts.append(kernels.dropout(scores.softmax(-1), dropout) @ v)
            else:
                parts.append(nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale))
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


@functools.cache
def flash_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash attention is installed, runs on this device, and agrees with the padded computation."""
    if dtype == torch.float32 or not is_flash_attn_2_available():
        return False
    layout = Layout(lengths := np.array([5, 2, 9]), lengths, True, device)
    query, key, value = torch.arange(3 * 16 * 64).sin().view(3, 16, 2, 32).to(device, dtype)
    try:
        result = layout.flash(query, key, value, 0.0, 0.2).float()
    except Exception:
        return False
    expected = layout.attend(query.float(), key.float(), value.float(), 0.0, 0.2, None)
    return torch.allclose(result, expected.float(), atol=0.05)


def refuse_unknown_options(options: Mapping[str, Any]) -> None:
    """An option that packing does not implement must not be dropped, even where the check cannot see its effect."""
    unknown = sorted(name for name, value in options.items() if value is not None and name not in _HARMLESS_OPTIONS)
    if unknown:
        raise Unsupported.because(f"packed attention does not implement {', '.join(unknown)}")


def _packed_mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> None:
    """The layout takes the place of a mask, so a model may ask only for a plain causal or bidirectional one."""
    if local_size is not None or mask_function not in (causal_mask_function, bidirectional_mask_function):
        raise Unsupported.because("packed attention does not implement a sliding window or another custom mask")


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout_of: Callable[[nn.Module], Layout],
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    layout = layout_of(module)
    if options.get("is_causal") == layout.causal:
        del options["is_causal"]
    refuse_unknown_options({**options, "attention_mask": attention_mask})
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if position_bias is None and query.shape[-1] <= 128 and flash_works(value.device, value.dtype):
        return layout.flash(query, key, value, dropout, scaling)[None], None
    return layout.attend(query, key, value, dropout, scaling, position_bias)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
AttentionMaskInterface.register(IMPLEMENTATION, _packed_mask)
