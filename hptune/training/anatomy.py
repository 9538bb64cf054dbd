"""Finds the transformers in a model, and the layer that each of their weights belongs to."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

EMBEDDINGS = 0
_OTHER_MODALITY = re.compile("vision|visual|image|video|audio|speech|acoustic|codec|perceiver|qformer|projector|vq_")
"""In the keys under which a multimodal config holds those of its parts."""


@dataclass
class Anatomy:
    """One transformer. The layers of an encoder and its decoder count as one stack, the encoder's first."""

    backbone: nn.Module
    models: list[Any]
    """The transformers models built around the backbone."""
    layers: list[nn.Module]
    towers: list[nn.Module]
    """A multimodal model's parts for images or sound. No text passes through them, so their layers are not counted."""

    @property
    def head(self) -> int:
        return len(self.layers) + 1

    def levels(self) -> Iterator[tuple[str, nn.Parameter, int]]:
        """Each weight of the backbone with its level: EMBEDDINGS, a layer counted from 1, or `head`.

        An output layer that is tied to the embeddings counts as embeddings.
        """
        layer_of = {weight: level for level, layer in enumerate(self.layers, 1) for weight in layer.parameters()}
        tables = _outermost(self.backbone, lambda module: isinstance(module, nn.Embedding))
        in_tables = {weight for table in tables for weight in table.parameters(recurse=False)}
        in_towers = {weight for tower in self.towers for weight in tower.parameters()}
        last_layer = EMBEDDINGS
        for name, weight in self.backbone.named_parameters():
            if weight in in_towers:
                continue
            if weight in layer_of:
                level = last_layer = layer_of[weight]
            elif weight in in_tables or "emb" in name:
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
            towers = _towers(backbone)
            in_towers = {part for tower in towers for part in tower.modules()}
            layers = [layer for layer in all_layers(backbone) if layer not in in_towers]
            found.setdefault(id(backbone), Anatomy(backbone, [], layers, towers)).models.append(model)
    return [anatomy for anatomy in found.values() if anatomy.layers]


def all_layers(backbone: nn.Module) -> list[nn.Module]:
    return [layer for stack in _outermost(backbone, _is_stack) for layer in stack]


def _towers(backbone: nn.Module) -> list[nn.Module]:
    """The modules that are built from the config of another modality."""
    configs: list[Any] = [module.config for module in backbone.modules() if hasattr(module, "base_model_prefix")]
    parts = [(key, getattr(config, key, None)) for config in configs for key in config.sub_configs]
    others = tuple({type(part) for key, part in parts if part is not None and _OTHER_MODALITY.search(key)})
    return list(_outermost(backbone, lambda module: type(getattr(module, "config", None)) in others))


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
