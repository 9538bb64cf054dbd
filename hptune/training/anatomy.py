"""Finds the transformers in a model, and the layer that each of their weights belongs to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

EMBEDDINGS = 0


@dataclass
class Anatomy:
    """One transformer. The layers of an encoder and its decoder count as one stack, the encoder's first."""

    backbone: nn.Module
    models: list[Any]
    """The transformers models built around the backbone."""
    layers: list[nn.Module]

    @property
    def head(self) -> int:
        return len(self.layers) + 1

    def levels(self) -> Iterator[tuple[str, nn.Parameter, int]]:
        """Each weight of the backbone with its level: EMBEDDINGS, a layer counted from 1, or `head`.

        An output layer that is tied to the embeddings counts as embeddings.
        """
        layer_of = {id(weight): level for level, layer in enumerate(self.layers, 1) for weight in layer.parameters()}
        tables = {id(module.weight) for module in self.backbone.modules() if isinstance(module, nn.Embedding)}
        last_layer = EMBEDDINGS
        for name, weight in self.backbone.named_parameters():
            if id(weight) in layer_of:
                level = last_layer = layer_of[id(weight)]
            elif id(weight) in tables or "emb" in name:
                level = EMBEDDINGS
            elif last_layer == len(self.layers) or (last_layer == EMBEDDINGS and "final" in name):
                level = self.head
            else:
                level = last_layer
            yield name, weight, level


def transformers_in(module: nn.Module) -> list[Anatomy]:
    """The transformers that train, which leaves out a frozen guide model inside a loss."""
    found: dict[int, Anatomy] = {}
    for model in _outermost(module, lambda child: hasattr(child, "base_model_prefix")):
        backbone = model.base_model
        if any(weight.requires_grad for weight in backbone.parameters()):
            layers = [layer for stack in _outermost(backbone, _is_stack) for layer in stack]
            found.setdefault(id(backbone), Anatomy(backbone, [], layers)).models.append(model)
    return [anatomy for anatomy in found.values() if anatomy.layers]


def is_linear(module: nn.Module) -> bool:
    # transformers' Conv1D is a linear layer that stores its weight transposed.
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and all(list(layer.children()) for layer in module)


def _outermost(module: nn.Module, matches: Callable[[nn.Module], bool]) -> Iterator[Any]:
    if matches(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, matches)
