"""Decides which of a model's weights train, from which step, and with what learning-rate multiplier."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from hptune.core.errors import BadParameter
from hptune.training import large_models
from hptune.training.adapters import Adapters
from hptune.training.anatomy import EMBEDDINGS, Anatomy, transformers_in
from hptune.training.parameters import setting
from hptune.training.token_vectors import TokenVectors, untrained_tokens


def adapting_parameters(settings: Mapping[str, Any]) -> list[str]:
    """The parameters that make this run differ from a full fine-tuning at one learning rate."""
    differs = {
        "adaptation": setting(settings, "adaptation") != "full",
        "freeze": bool(setting(settings, "freeze")),
        "freeze_embeddings": settings.get("freeze_embeddings") is not None,
        "lr_layer_decay": setting(settings, "lr_layer_decay") != 1,
    }
    return [name for name in differs if differs[name]]


def freezes_layers(settings: Mapping[str, Any]) -> bool:
    return setting(settings, "adaptation") in ("lora", "adapters") or bool(setting(settings, "freeze"))


class Adaptation:
    """Freezes weights and adds adapters, in place.

    Attributes:
        trained: Every weight that trains at some step, by name.
        lr_multipliers: By the weight's id. A weight that is not listed trains at the full rate.
        adapters: What was added to each transformer.
        token_vectors: Set if any of the `markers` is untrained, and the output layer is frozen.
        is_large: Whether a merged copy of the adapted layers would take too much memory to make for an evaluation.
        frozen_bottoms: Each backbone whose embeddings and first layers never train, with their depth and weights.
    """

    def __init__(self, module: nn.Module, settings: Mapping[str, Any], markers: Sequence[int] = ()) -> None:
        self._settings, self._method = settings, setting(settings, "adaptation")
        self.adapters: list[Adapters] = []
        self.token_vectors: TokenVectors | None = None
        self._gradual_weights: dict[int, list[nn.Parameter]] = defaultdict(list)
        self.lr_multipliers: dict[int, float] = {}
        self.frozen_bottoms: list[tuple[nn.Module, int, list[nn.Parameter]]] = []
        self.total_parameters = sum(weight.numel() for weight in module.parameters())
        if names := adapting_parameters(settings):
            if not (anatomies := transformers_in(module)):
                cause = f"has no effect on {settings['model']}, which has no layers."
                raise BadParameter(names[0], cause, "Remove it.")
            for anatomy in anatomies:
                self._adapt(anatomy)
                self._train_untrained(anatomy.models[0], markers)
                self._disable_frozen_dropout(anatomy)
        self.trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        if not self.trained:
            cause = f"leaves no weight of {settings.get('model', 'the model')} to train."
            raise BadParameter("freeze" if settings.get("freeze") else "model", cause, "Freeze less.")
        self.is_large = self.total_parameters >= large_models.LARGE_MODEL_WEIGHTS
        if large_models.holds_bf16(module):
            # Each weight that will train gets its own fp32 copy.
            for weight in self.trained.values():
                weight.data = weight.data.float()
        self.trainable_parameters = sum(weight.numel() for weight in self.trained.values())

    def _frozen_levels(self, anatomy: Anatomy) -> set[int]:
        freeze, count = setting(self._settings, "freeze") or 0, len(anatomy.layers)
        if isinstance(freeze, str):
            freeze = {"all": count, "all_but_last": count - 1}[freeze]
        layers = range(freeze) if isinstance(freeze, int) else freeze
        if any(not -count <= layer < count for layer in layers):
            cause = f"is {freeze}, but {self._settings['model']} has {count} layers, numbered from 0."
            raise BadParameter("freeze", cause, "Lower it.")
        levels = {layer % count + 1 for layer in layers}
        if len(levels) == count and self._method != "full":
            raise BadParameter("freeze", f"leaves `adaptation: {self._method}` no layer to work on.", "Freeze fewer.")
        return levels

    def _adapt(self, anatomy: Anatomy) -> None:
        frozen, adds_adapters = self._frozen_levels(anatomy), self._method in ("lora", "adapters")
        freeze_embeddings = self._settings.get("freeze_embeddings")
        if freeze_embeddings is None:
            freeze_embeddings = adds_adapters or 1 in frozen
        if freeze_embeddings:
            frozen.add(EMBEDDINGS)
        for tower in anatomy.towers:
            tower.requires_grad_(False)
        was_trainable = {id(weight): weight.requires_grad for weight in anatomy.backbone.parameters()}
        if adds_adapters:
            self._add_adapters(anatomy, [level for level in range(1, anatomy.head) if level not in frozen])
        for name, weight, level in anatomy.levels():
            is_pretrained = id(weight) in was_trainable and level != EMBEDDINGS and "pooler" not in name
            is_frozen = level in frozen or (adds_adapters and is_pretrained)
            weight.requires_grad_(was_trainable.get(id(weight), True) and not is_frozen)
            layers_above = max(0, len(anatomy.layers) - level)
            self.lr_multipliers[id(weight)] = setting(self._settings, "lr_layer_decay") ** layers_above
            if self._method == "gradual" and weight.requires_grad and level != anatomy.head:
                self._gradual_weights[layers_above].append(weight)

    def _train_untrained(self, model: Any, markers: Sequence[int]) -> None:
        if not markers or self._settings.get("freeze_embeddings") or model.get_output_embeddings() is None:
            return
        is_frozen = not any(weight.requires_grad for weight in model.get_output_embeddings().parameters())
        if is_frozen and (tokens := untrained_tokens(model, markers)):
            self.token_vectors = TokenVectors(model, tokens)

    def _disable_frozen_dropout(self, anatomy: Anatomy) -> None:
        """Frozen bottom layers run without dropout, so that their activations for a text can be cached."""
        levels = list(anatomy.levels())
        depth = min((level for _, weight, level in levels if weight.requires_grad), default=anatomy.head) - 1
        if depth > 0:
            below = itertools.takewhile(lambda module: module is not anatomy.layers[0], anatomy.backbone.modules())
            for module in [*anatomy.layers[:depth], *(module for module in below if isinstance(module, nn.Dropout))]:
                module.eval()
            frozen = [weight for _, weight, level in levels if level <= depth]
            self.frozen_bottoms.append((anatomy.backbone, depth, frozen))

    def _add_adapters(self, anatomy: Anatomy, levels: list[int]) -> None:
        self.adapters.append(adapters := Adapters(anatomy))
        if self._method == "lora":
            adapters.add_lora(levels, self._settings)
        else:
            adapters.add_bottlenecks(setting(self._settings, "adapters.size"))
        for model in anatomy.models:
            if (output_embeddings := model.get_output_embeddings()) is not None:
                output_embeddings.requires_grad_(False)

    def unfreeze(self, step: int, total_steps: int) -> None:
        """Gradual unfreezing: the head and the top layer train at once, and the lower layers join one by one.

        It follows from the step alone, so a resumed run needs no state. In a short run several join at one step.
        """
        last_step = min(total_steps - 1, int(setting(self._settings, "gradual.share") * total_steps))
        for turn, layers_above in enumerate(sorted(self._gradual_weights)):
            for weight in self._gradual_weights[layers_above]:
                weight.requires_grad_(step >= last_step * turn // max(1, len(self._gradual_weights) - 1))

    @contextmanager
    def merged(self, on_host: bool = False) -> Iterator[None]:
        """Inside, the adapters are merged into the model's weights, as they are in an export."""
        with ExitStack() as stack:
            for added in filter(None, (*self.adapters, self.token_vectors)):
                stack.enter_context(added.merged(on_host))
            yield
