"""The scale of a regression's output: 0 to 1 in training, and the data's own in a saved model.

A model's config says which. With `score_range`, the outputs 0 and 1 stand for its two ends. Without it, an output is
a score. `target_range` only records the scores that the model was trained on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hptune.data.dataset import Dataset
from hptune.models.decoding import LINEAR
from hptune.models.heads import last_linear
from hptune.models.model_files import RAW_OUTPUTS

Range = tuple[float, float]

_UNSCALED = (0.0, 1.0)
_OTHER_UNIT = 4
"""Scores whose ranges differ by more than this factor are taken to be in different units."""


def conversion(source: Range | None, target: Range | None) -> tuple[float, float]:
    """The factor and the shift from outputs whose 0 and 1 stand for `source`, to those where they mean `target`."""
    (low, high), (new_low, new_high) = source or _UNSCALED, target or _UNSCALED
    return (high - low) / (new_high - new_low), (low - new_low) / (new_high - new_low)


def output_range(config: Any) -> Range | None:
    return getattr(config, "score_range", None)


def set_output_range(config: Any, scale: Range | None) -> None:
    vars(config).pop("score_range", None)
    if scale:
        config.score_range = list(scale)


def _rescale(layer: nn.Linear, factor: float, shift: float) -> None:
    layer.weight.data = layer.weight.data * factor
    if layer.bias is not None:
        layer.bias.data = layer.bias.data * factor + shift


def scores_of_head(config: Any) -> tuple[Range | None, Range | None] | None:
    """For a regression that hptune saved: what its outputs stand for, and the scores that it was trained on."""
    if config.problem_type != LINEAR or config.id2label != {0: "score"}:
        return None
    return output_range(config), getattr(config, "target_range", output_range(config))


def describe_targets(config: Any, data: Dataset) -> None:
    if vars(config).pop("target_range", None):
        vars(config).pop("sentence_transformers", None)
    if config.problem_type == LINEAR:
        scores = data.balance("train")["scores"]
        config.target_range = data.score_range or (scores["min"], scores["max"])
        config.sentence_transformers = RAW_OUTPUTS


def fit_head_to_scale(model: Any, kept: tuple[Range | None, Range | None] | None) -> None:
    """Before training. A kept head, whose `scores_of_head` are given, goes on predicting the scores that it did."""
    config, layer = model.config, last_linear(model)[1]
    scale = output_range(config) if config.problem_type == LINEAR else None
    if scale and layer.bias is None and abs(scale[0]) <= scale[1] - scale[0]:
        # The export could not add the lowest score, so the model learns it. A larger one would drown the differences.
        config.score_range = scale = (0.0, scale[1] - scale[0])
    if not kept:
        return
    (outputs, old), new = kept, getattr(config, "target_range", _UNSCALED)
    if old and old[1] > old[0] and not 1 / _OTHER_UNIT <= (new[1] - new[0]) / (old[1] - old[0]) <= _OTHER_UNIT:
        # The old scores are stretched over the new ones.
        _rescale(layer, *conversion(outputs, old))
        outputs = new if new[1] > new[0] else None
    _rescale(layer, *conversion(outputs, scale))


@contextmanager
def on_data_scale(model: Any) -> Iterator[None]:
    """Inside, a regression's output is a score. It stays as it is behind a sigmoid, or if a shift would need a bias."""
    config, layer = model.config, last_linear(model)[1]
    if not (scale := output_range(config)) or config.problem_type != LINEAR or (scale[0] and layer.bias is None):
        yield
        return
    trained = [(weight, weight.data) for weight in layer.parameters()]
    _rescale(layer, *conversion(scale, None))
    del config.score_range
    try:
        yield
    finally:
        config.score_range = scale
        for weight, values in trained:
            weight.data = values
