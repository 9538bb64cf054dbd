"""Replacements for torch's kernels: faster dropout and fp32 matrix products on a CPU, and attention dropout on MPS."""

import functools
import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEVELS = 1 << 16
_SAME_SIZE_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIN_WEIGHT_SIZE = 1 << 16
_MIN_SPEEDUP = 1.05


def dropout(inputs: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout whose mask uses 16 random bits per element. It is seeded from torch's generator."""
    if not (training and inputs.is_cpu and 0 < (dropped := round(p * _LEVELS)) < _LEVELS) or inplace:
        return functional.dropout(inputs, p, training, inplace)
    count, seed = inputs.numel(), torch.randint(2**62, (1,)).numpy()
    draws = np.random.SFC64(seed).random_raw(math.ceil(count / 4)).view(np.uint16)[:count]
    # The mask is built from the bits of its one value, since numpy has no bf16 and multiplies integers fastest.
    integers = _SAME_SIZE_INTEGERS[inputs.element_size()]
    kept = torch.tensor(_LEVELS / (_LEVELS - dropped), dtype=inputs.dtype).view(integers).item()
    mask = torch.from_numpy(draws >= dropped).view(torch.uint8).to(integers).mul_(kept)
    return inputs * mask.view(inputs.dtype).view(inputs.shape)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, needed = gradient.flatten(0, -2), ctx.needs_input_grad
        of_inputs = _onednn_linear(gradient, weight.T) if needed[0] else None
        of_weight = _onednn_linear(rows.T, inputs.flatten(0, -2).T) if needed[1] else None
        return of_inputs, of_weight, rows.sum(0) if needed[2] else None


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


@functools.cache
def onednn_is_faster() -> bool:
    """Times a linear layer both ways. It uses one thread's CPU time, so a busy machine does not affect it."""
    inputs, weight = torch.ones(512, 384), torch.ones(512, 384)
    threads, times = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for linear in (functional.linear, _onednn_linear) * 8:
        start = time.thread_time()
        linear(inputs, weight)
        times.append(time.thread_time() - start)
    torch.set_num_threads(threads)
    return min(times[::2]) > _MIN_SPEEDUP * min(times[1::2])


class Kernels(TorchFunctionMode):
    """Inside, torch's dropout and linear layers use the replacements above."""

    def __init__(self, onednn: bool) -> None:
        super().__init__()
        self._onednn = onednn

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.dropout:
            return dropout(*args, **(kwargs or {}))
        if self._onednn and len(args) == 3 and not kwargs and func in (functional.linear, torch.addmm):
            inputs, weight, bias = (args[1], args[2].T, args[0]) if func is torch.addmm else args
            is_fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            shapes_fit = inputs.ndim > 1 and inputs.numel() and (bias is None or bias.shape == weight.shape[:1])
            if is_fp32 and shapes_fit and weight.numel() >= _MIN_WEIGHT_SIZE:
                return _OneDnnLinear.apply(inputs, weight, bias)
        return func(*args, **(kwargs or {}))


def _attention_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if not dropout_p:
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )[0]


class UnfusedAttentionDropout(TorchFunctionMode):
    """Inside, attention with dropout takes torch's plain implementation.

    On MPS, torch picks a kernel without dropout wherever no gradient is needed, as in a frozen layer, and then raises.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is functional.scaled_dot_product_attention
        return (_attention_with_dropout if is_attention else func)(*args, **(kwargs or {}))
