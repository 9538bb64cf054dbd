"""Where and at what precision a run computes."""

import ctypes
import platform
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hptune.config.errors import InputError, one_line

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def resolve(cls, device: str, precision: str) -> "Hardware":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        try:
            chosen = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"device: {device} cannot be used here ({one_line(error)}). Use `device: auto`.") from None
        if precision == "auto":
            precision = _fastest(chosen)
        if precision == "fp16" and chosen.type == "cpu":
            raise InputError("precision: fp16 needs a GPU. On a CPU use auto, bf16 or fp32.")
        return cls(chosen, precision)

    def autocast(self) -> torch.autocast:
        reduced = self.precision != "fp32"
        return torch.autocast(self.device.type, _DTYPES[self.precision] if reduced else None, enabled=reduced)


def _fastest(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions a CPU emulates bf16, several times slower than fp32.
    able = torch.cpu.get_capabilities()
    return "bf16" if device.type == "cpu" and (able.get("avx512_bf16") or able.get("amx_bf16")) else "fp32"


def reuse_freed_memory() -> None:
    """Has glibc keep large blocks for the next step, and hands back what earlier runs left.

    By default it maps each anew, and the page faults for one embedding table's gradient cost a sixth of a step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class FastInference(TorchFunctionMode):
    """Sends fp32 linear layers on an x86 CPU through oneDNN, which on AMD is twice as fast as the default."""

    usable = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.usable and len(args) == 3 and not kwargs and func in (torch.nn.functional.linear, torch.addmm):
            inputs, weight, bias = (args[1], args[2].T, args[0]) if func is torch.addmm else args
            plain = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and inputs.ndim > 1
            plain = plain and inputs.numel() and (bias is None or bias.shape == weight.shape[:1])
            if plain and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
                return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return func(*args, **(kwargs or {}))
