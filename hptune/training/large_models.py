"""Holds a large model's frozen weights in bf16, in one copy that all of a worker's trials share.

Training multiplies in bf16 anyway. Outside autocast a layer computes in fp32 on a brief copy of its own weights, so a
score is still that of the export.
"""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hptune.training.anatomy import is_linear
from hptune.training.fastpath.patching import patch_attribute

LARGE_MODEL_WEIGHTS = 400_000_000
"""Anything larger than BERT-large."""


class _ReadAsFp32(dict[str, Any]):
    """A layer's parameters. Outside autocast, `layer.weight` is an fp32 copy, whichever code reads it.

    Mamba multiplies by one layer's weight outside that layer, and T5 casts its activations to another's dtype.
    `parameters()` and `state_dict()` go through the items, and so give the weight itself.
    """

    def __getitem__(self, name: str) -> Any:
        weight = super().__getitem__(name)
        return weight if weight is None or torch.is_autocast_enabled(weight.device.type) else weight.float()


def _fp32_lookup(table: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Converts only the rows that are looked up."""
    with patch_attribute(table, "weight", table._parameters.get("weight")):
        return type(table).forward(table, *args, **kwargs).float()


class SharedModel:
    """A model that was loaded in bf16, and hands out copies that share its large matrices."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._shared = {layer.weight for layer in _large_layers(model)}
        for layer in model.modules():
            if layer._parameters.get("weight") in self._shared:
                layer._parameters = _ReadAsFp32(layer._parameters)
                if isinstance(layer, nn.Embedding):
                    # Unlike a closure, a partial is copied with the table, and then refers to the copy.
                    vars(layer)["forward"] = partial(_fp32_lookup, layer)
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
    return any(isinstance(layer._parameters, _ReadAsFp32) for layer in module.modules())
