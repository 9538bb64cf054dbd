"""Writes a model as an ONNX graph, and checks its outputs against torch's."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hptune.core.errors import HptuneError, missing_extra, one_line
from hptune.core.files import ADAPTER_FOLDER, MANIFEST

_TOLERANCE = 1e-3
_FILE = "model.onnx"
_FIX = "Use --format hf."
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Graph:
    """What to trace: `compute` gives the output with the name `output` from the model's inputs."""

    model: nn.Module
    output: str
    compute: Callable[[dict[str, Any]], Tensor]
    inputs: Callable[[np.ndarray], dict[str, Any]]
    """The model's inputs for some of the validation rows."""
    rows: int


class _Traced(nn.Module):
    def __init__(self, graph: Graph, names: list[str]) -> None:
        super().__init__()
        self.model, self._compute, self._names = graph.model, graph.compute, names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self._compute(dict(zip(self._names, tensors, strict=True)))


def export_onnx(graph: Graph, weights: Path, to: Path) -> float:
    """Writes the graph beside the model's tokenizer and configuration. Returns the largest difference from torch."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise missing_extra("--format onnx", "onnx") from None
    # Batches of other sizes and lengths than the traced one show that the graph has fixed neither.
    example, *batches = (graph.inputs(rows % graph.rows) for rows in np.split(np.arange(37), [4, 5]))
    names = [name for name in _INPUTS if name in example]
    left_out = shutil.ignore_patterns(MANIFEST, ADAPTER_FOLDER, "*.safetensors*", "*.pt", "language_model")
    shutil.copytree(weights, to, ignore=left_out)
    dynamic_axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    try:
        program = torch.onnx.export(
            _Traced(graph, names).eval(),
            tuple(example[name].clone() for name in names),
            input_names=names,
            output_names=[graph.output],
            dynamic_shapes=(tuple(dynamic_axes for _ in names),),
            verbose=False,
        )
        assert program
        program.save(to / _FILE)
        session = onnxruntime.InferenceSession(to / _FILE, providers=["CPUExecutionProvider"])
        used = [node.name for node in session.get_inputs()]
        onnx_outputs = [session.run(None, {name: batch[name].numpy() for name in used})[0] for batch in batches]
    except OSError:
        raise
    except Exception as error:
        raise HptuneError(f"This model cannot be written as ONNX ({one_line(error)}).", _FIX) from error
    torch_outputs = [graph.compute(dict(batch)).numpy() for batch in batches]
    difference = float(np.max([np.abs(a - b).max() for a, b in zip(torch_outputs, onnx_outputs, strict=True)]))
    if not difference <= _TOLERANCE * max(1.0, *(np.abs(output).max() for output in torch_outputs)):
        raise HptuneError(f"The ONNX graph differs from torch by {difference:.2g}, so it is not kept.", _FIX)
    return difference
