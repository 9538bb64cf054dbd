"""Finds a device that works, and says why a GPU that is present does not."""

import functools
import warnings

import torch

from hptune.core.errors import one_line
from hptune.core.gpus import visible_gpus


@functools.cache
def device_problem(device: str) -> str | None:
    """Runs a real operation, because torch calls a GPU available even if it has no kernels for it."""
    try:
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return one_line(error)
    return None


def best_device() -> str:
    # torch warns of an old driver as it looks for a GPU, which `unused_gpu_warning` reports.
    with warnings.catch_warnings(action="ignore"):
        gpus = [name for name in ("cuda", "mps") if torch.get_device_module(name).is_available()]
    return next((name for name in gpus if not device_problem(name)), "cpu")


@functools.cache
def unused_gpu_warning() -> str | None:
    """For a run that `device: auto` has put on the CPU."""
    if torch.backends.mps.is_available():
        why, fix = device_problem("mps"), "Upgrade macOS or torch."
    elif not visible_gpus():
        return None
    elif not torch.backends.cuda.is_built():
        why, fix = f"torch {torch.__version__} was built without CUDA", "Install a CUDA build of torch."
    else:
        why, fix = device_problem("cuda"), "Upgrade the driver, or install a build of torch that suits it."
    return f"Warning: this machine has a GPU that torch cannot use ({why}), so it trains on the CPU. {fix}"


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return {"cpu": "the CPU", "mps": "the Apple GPU"}.get(device.type, str(device))


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions a CPU emulates bf16, several times slower than fp32.
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return "bf16" if device.type == "cpu" and native else "fp32"
