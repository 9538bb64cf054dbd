"""Gives a pretrained model a head for the data's classes, and chooses what the head reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from hptune.config.space import Settings
from hptune.core.errors import BadParameter
from hptune.data.dataset import Dataset
from hptune.models import mean_pooling
from hptune.models.pretrained import init_linear
from hptune.tasks.classification.spec import BINARY_LOSS, yes_or_no
from hptune.training.fastpath.packing import is_causal
from hptune.training.sequences import TokenBatch

# transformers' `problem_type` decides how a pipeline activates the logits.
SOFTMAX, SIGMOID, LINEAR = "single_label_classification", "multi_label_classification", "regression"


@dataclass(frozen=True)
class Head:
    classes: tuple[str, ...]
    """In the order of the outputs."""
    is_pretrained: bool
    reads_mean: bool
    """Whether it reads the mean of the tokens, which the model's own forward pass does not."""
    unmatched: tuple[str, ...] = ()
    """A kept head's own names for the classes, if nothing but their position says that they are the data's."""


def last_linear(model: Any) -> tuple[str, nn.Linear]:
    """The head's output layer. XLM-RoBERTa registers its head before its backbone."""
    linears = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    backbone = set(model.base_model.modules())
    return ([(name, layer) for name, layer in linears if layer not in backbone] or linears)[-1]


def head_tokens(config: Any, tokens: TokenBatch) -> np.ndarray:
    """A mask of the tokens that a packable model's own head reads: an encoder's first, or a decoder's last."""
    if getattr(config, "classifier_pooling", None) == "mean":
        return tokens.real
    if is_causal(config):
        return last_tokens(config, tokens)
    return tokens.real & (np.arange(tokens.real.shape[1]) == 0)


def last_tokens(config: Any, tokens: TokenBatch) -> np.ndarray:
    columns = np.arange(tokens.real.shape[1])
    not_padding = tokens.arrays["input_ids"] != config.pad_token_id
    return columns == (columns * not_padding).max(1, keepdims=True)


def attach_head(model: Any, missing: set[str], data: Dataset, settings: Settings, saved_as: str | None) -> Head:
    """A trained head is kept if its outputs are the data's classes, or may be. Another is replaced.

    `missing` names the weights that the model's files lack. `saved_as` is set for weights that are only scored.
    """
    config, shape, classes = model.config, data.shapes["train"], data.classes
    name, head = last_linear(model)
    stored = [] if f"{name}.weight" in missing else [config.id2label[index] for index in range(config.num_labels)]
    was_mean_pooled = not saved_as and mean_pooling.unfold(model)
    prefers_mean = was_mean_pooled or (settings.get("head") == "probe" and not stored)
    reads_mean = not saved_as and _set_pooling(model, settings, prefers_mean)
    stored = stored if reads_mean == was_mean_pooled else []
    loss = None if saved_as else settings.get("loss")
    binary = shape.labels == "class" and yes_or_no(classes)
    one_output = not classes or (binary and (loss == BINARY_LOSS or (len(stored) == 1 and loss is None)))
    spellings = {label.casefold(): label for label in classes}
    stored_keys = {label.casefold() for label in stored}
    if one_output:
        labels, fits = [classes[1] if classes else "score"], len(stored) == 1
    elif stored_keys == set(spellings) or (saved_as and stored_keys > set(spellings)):
        labels, fits = [spellings.get(label.casefold(), label) for label in stored], True
    else:
        unnamed = stored[:1] == ["LABEL_0"] or classes == tuple(map(str, range(len(classes))))
        labels, fits = list(classes), unnamed and len(stored) == len(classes)
    if not fits and saved_as:
        shown = ", ".join(stored if len(stored) <= 5 else [*stored[:5], "..."])
        reason = f"its outputs are {shown}" if stored else "it has no head"
        raise BadParameter("weights", f"in {saved_as} do not predict this data's {shape.target}s: {reason}.")
    if not fits:
        model.set_submodule(name, head := nn.Linear(head.in_features, len(labels), head.bias is not None))
        init_linear(head, config)
    config.id2label, config.label2id = dict(enumerate(labels)), {label: index for index, label in enumerate(labels)}
    model.num_labels = len(labels)
    if classes:
        config.problem_type = SIGMOID if one_output or shape.labels == "set" else SOFTMAX
    else:
        uses_sigmoid = config.problem_type == SIGMOID if saved_as else loss == BINARY_LOSS
        config.problem_type = SIGMOID if uses_sigmoid else LINEAR
    is_named = stored_keys == set(spellings) and not all(map(str.isdecimal, classes))
    unmatched = ("a low output", "a high output") if one_output else tuple(stored)
    is_unmatched = fits and classes and not (is_named or saved_as)
    return Head(classes if one_output else tuple(labels), fits, reads_mean, unmatched if is_unmatched else ())


def _set_pooling(model: Any, settings: Settings, prefers_mean: bool) -> bool:
    """Returns whether hptune has to compute the mean itself."""
    asked = settings.get("pooling")
    pooling = asked or ("mean" if prefers_mean else None)
    if pooling and hasattr(model.config, "classifier_pooling"):
        model.config.classifier_pooling = pooling
        return False
    if not mean_pooling.supports(model):
        if asked:
            fix = f"Remove it, or use a model of one of these types: {', '.join(mean_pooling.LAYOUTS)}, modernbert."
            raise BadParameter("pooling", f"cannot be set for {settings['model']}, whose export would ignore it.", fix)
        return False
    if pooling == "mean":
        mean_pooling.freeze_unused(model)
    return pooling == "mean"
