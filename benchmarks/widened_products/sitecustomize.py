"""Computes bf16 matrix products in fp32, a block at a time, in a Python that has this folder on its PYTHONPATH.

Without bf16 instructions, torch's products in a backward pass run at under 1 GFLOP/s, so one step of a large model
takes hours. This lets the memory benchmark run on such a CPU. Every tensor keeps its type, and a block is a few MiB.
"""

import sys

TRAINING_MODULES = ("benchmarks.stock", "hptune.worker.child")
BLOCK_COLUMNS = 256

# The other processes do not import torch, and doing so here would add to their memory.
if any(module in argument for module in TRAINING_MODULES for argument in sys.orig_argv):
    import warnings

    import torch

    def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """`out=` selects another operator, so this does not call itself."""
        result = left.new_empty(len(left), right.shape[1])
        if left.dtype != torch.bfloat16:
            return torch.mm(left, right, out=result)
        rows = left.float()
        for columns, block in zip(right.split(BLOCK_COLUMNS, 1), result.split(BLOCK_COLUMNS, 1), strict=True):
            block.copy_(torch.mm(rows, columns.float(), out=rows.new_empty(block.shape)))
        return result

    with warnings.catch_warnings(action="ignore"):
        operators = torch.library.Library("aten", "IMPL")
        operators.impl("mm", product, "CPU")
