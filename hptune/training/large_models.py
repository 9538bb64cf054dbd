"""Holds a large model's frozen weights in bf16, in one copy that all of a worker's trials share.

Training multiplies in bf16 anyway. Outside autocast a layer computes in fp32 on a brief copy of its own weights, so a
score is still that of the export.
"""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hptune.training.anatomy import is_linear
from hptune.training.fastpath.patching import patch_attribute

LARGE_MODEL_WEIGHTS = 400_000_000
"""Anything larger than BERT-large."""


class _Fp32Forward:
    """The forward pass of a layer with bf16 weights. It is no closure, so that a copy of the layer gets its own."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.layer
        with ExitStack() as patches:
            if not torch.is_autocast_enabled(next(layer.parameters()).device.type):
                for linear in filter(is_linear, layer.modules()):
                    patches.enter_context(patch_attribute(linear, "weight", linear.weight.float()))
            outputs = type(layer).forward(layer, *args, **kwargs)
        return outputs.float() if isinstance(layer, nn.Embedding) else outputs


class SharedModel:
    """A model that was loaded in bf16, and hands out copies that share its large matrices."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._shared = {layer.weight for layer in _large_layers(model)}
        for layer in model.modules():
            # T5's feed-forward block casts its activations to the dtype of its layer `wo`.
            if any(getattr(part, "weight", None) in self._shared for part in (layer, getattr(layer, "wo", None))):
                layer.forward = _Fp32Forward(layer)
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and tensor not in self._shared:
                tensor.data = tensor.data.float()

    def copy(self) -> Any:
        views = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in self._shared}
        return copy.deepcopy(self._model, views)


def _large_layers(module: nn.Module) -> Iterable[Any]:
    """The transformers' linear layers and embedding tables, without the heads, which each trial initializes."""
    for model in module.modules():
        if hasattr(model, "base_model_prefix"):
            transformer: Any = model
            layers = [layer for name, layer in transformer.base_model.named_modules() if "pooler" not in name]
            for layer in (*layers, transformer.get_output_embeddings()):
                if is_linear(layer) or isinstance(layer, nn.Embedding):
                    yield layer


def holds_bf16(module: nn.Module) -> bool:
    return any(isinstance(vars(layer).get("forward"), _Fp32Forward) for layer in module.modules())


def unshare(weights: Iterable[nn.Parameter]) -> None:
    """Gives each weight that will train its own fp32 copy."""
    for weight in weights:
        weight.data = weight.data.float()
