"""Finds the transformers in a model, and which of their weights lie how deep."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

EMBEDDINGS = 0


def is_linear(module: nn.Module) -> bool:
    # GPT-2's Conv1D is a linear layer that stores its weight transposed.
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


@dataclass
class Anatomy:
    """One transformer. The layers of an encoder and its decoder count as one stack, the encoder's first."""

    backbone: nn.Module
    owners: list[Any]
    """The transformers models built around the backbone."""
    layers: list[nn.Module]

    @property
    def head(self) -> int:
        return len(self.layers) + 1

    def levels(self) -> Iterator[tuple[str, nn.Parameter, int]]:
        """Each weight of the backbone with its level: EMBEDDINGS, a layer counted from 1, or `head`.

        An output layer that is tied to the embeddings counts as embeddings.
        """
        inside = {id(weight): level for level, layer in enumerate(self.layers, 1) for weight in layer.parameters()}
        tables = {id(module.weight) for module in self.backbone.modules() if isinstance(module, nn.Embedding)}
        below = EMBEDDINGS
        for name, weight in self.backbone.named_parameters():
            if id(weight) in inside:
                level = below = inside[id(weight)]
            elif id(weight) in tables or "emb" in name:
                level = EMBEDDINGS
            elif below == len(self.layers) or (below == EMBEDDINGS and "final" in name):
                level = self.head
            else:
                level = below
            yield name, weight, level


def transformers_in(module: nn.Module) -> list[Anatomy]:
    """The transformers that train. One that only guides a loss does not."""
    found: dict[int, Anatomy] = {}
    for model in _outermost(module, lambda each: hasattr(each, "base_model_prefix")):
        backbone = model.base_model
        if any(weight.requires_grad for weight in backbone.parameters()):
            stacks = _outermost(backbone, _is_stack)
            anatomy = found.setdefault(id(backbone), Anatomy(backbone, [], [layer for s in stacks for layer in s]))
            anatomy.owners.append(model)
    return [anatomy for anatomy in found.values() if anatomy.layers]


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and all(any(True for _ in layer.children()) for layer in module)


def _outermost(module: nn.Module, wanted: Any) -> Iterator[Any]:
    if wanted(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, wanted)
