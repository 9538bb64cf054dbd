"""Compares the fast path with the library's own forward pass, on a few short texts."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from hptune.core.errors import is_out_of_memory, one_line
from hptune.training.anatomy import transformers_in
from hptune.training.fastpath import frozen
from hptune.training.fastpath.attention import Unsupported
from hptune.training.learner import Learner, Probe

_CPU_TOLERANCE = 1e-4
"""Relative to the norm of the output. Rounding in fp32 gives about 1e-6."""
_GPU_TOLERANCE = 5e-3
"""A GPU may be set to compute fp32 products in TF32."""


def fast_path_problem(learner: Learner) -> str | None:
    """Why the fast path cannot be trusted with this model, or None. No weight or random generator is changed."""
    with learner.evaluating():
        return probe_problem(learner.module, learner.fast_path_probe())


def probe_problem(module: nn.Module, probe: Probe | None) -> str | None:
    """For a module in evaluation mode, without gradients."""
    if probe is None:
        return None
    try:
        return _compare(module, probe)
    except Unsupported as error:
        return error.reason
    except Exception as error:
        # Running out of memory says nothing about the fast path.
        if is_out_of_memory(error):
            raise
        return f"checking it raised {one_line(error)}"


def _compare(module: nn.Module, probe: Probe) -> str | None:
    expected = probe(False)
    if not _all_close(probe(True), expected):
        return "its output differs from the library's"
    # The model is checked only once, and a later trial may freeze layers.
    with ExitStack() as caches:
        for anatomy in transformers_in(module):
            caches.enter_context(frozen.temporary_cache(anatomy.backbone, max(1, len(anatomy.layers) - 1)))
        if not _all_close(probe(True), expected):
            return "its output with cached frozen layers differs from the library's"
    return None


def _all_close(outputs: list[Tensor], expected_outputs: list[Tensor]) -> bool:
    for output, expected in zip(outputs, expected_outputs, strict=True):
        tolerance = _CPU_TOLERANCE if expected.is_cpu else _GPU_TOLERANCE
        if output.shape != expected.shape or not torch.dist(output, expected) <= tolerance * expected.norm():
            return False
    return True
