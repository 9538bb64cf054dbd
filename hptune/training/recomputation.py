"""Activation checkpointing: each layer runs again in the backward pass, instead of keeping its activations."""

from contextlib import nullcontext

from torch import nn

from hptune.core.errors import BadParameter
from hptune.training.anatomy import transformers_in
from hptune.training.fastpath.patching import current_patches


def recompute_activations(module: nn.Module, model_name: str | None) -> None:
    models = [model for anatomy in transformers_in(module) for model in anatomy.models]
    if not (models and all(model.supports_gradient_checkpointing for model in models)):
        cause = f"is {model_name or 'your own'}, for which transformers has no activation checkpointing."
        raise BadParameter("model", cause, "Remove activation_checkpointing.")
    for model in models:
        # The backward pass comes after the fast path has removed its patches.
        options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), current_patches())}
        model.gradient_checkpointing_enable(options)
        # It would make the backward pass go on through the frozen layers.
        model.disable_input_require_grads()
