"""The attention function that transformers calls on a packed row. It refuses the options that it does not implement."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function
from transformers.utils import is_flash_attn_2_available

from hptune.core.errors import HptuneError
from hptune.training.fastpath.layout import Layout, LayoutOf

IMPLEMENTATION = "hptune_packed"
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
    layout_of: LayoutOf,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    layout = layout_of(module)
    if options.get("is_causal") == layout.causal:
        del options["is_causal"]
    # This option counts the token itself.
    if layout.window is not None and options.get("sliding_window") == layout.window + 1:
        del options["sliding_window"]
    if not options.get("deterministic"):
        options.pop("deterministic", None)
    refuse_unknown_options({**options, "attention_mask": attention_mask})
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    is_plain = position_bias is None and not layout.window_hides_tokens
    if is_plain and query.shape[-1] <= 128 and flash_works(value.device, value.dtype):
        return layout.flash(query, key, value, dropout, scaling)[None], None
    return layout.attend(query, key, value, dropout, scaling, position_bias)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
AttentionMaskInterface.register(IMPLEMENTATION, _packed_mask)
