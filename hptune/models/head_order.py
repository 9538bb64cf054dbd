"""Matches a trained head's outputs to classes that have no names in common with them, by what it predicts."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from hptune.models.decoding import SOFTMAX
from hptune.models.heads import Head
from hptune.models.probe import Examples

_ROWS, _ROWS_PER_CLASS, _SHOWN = 256, 4, 6
_STANDARD_ERRORS = 2


def sample(targets: np.ndarray) -> np.ndarray:
    """The indices of a few hundred targets, with as many of each class as of any other, where there are enough."""
    shuffled = np.random.default_rng(0).permutation(len(targets))
    if targets.ndim == 2:
        return np.sort(shuffled[: max(_ROWS, _ROWS_PER_CLASS * targets.shape[1])])
    classes = np.unique(targets)
    count = max(_ROWS_PER_CLASS, _ROWS // len(classes))
    return np.sort(np.concatenate([shuffled[targets[shuffled] == label][:count] for label in classes]))


def match(head: Head, examples: Examples) -> list[int]:
    """The output of the pretrained head that predicts each class."""
    _, logits, targets = examples
    if logits.shape[1] < len(head.classes):
        return best_order(torch.hstack([-logits, logits]), torch.hstack([1 - targets, targets]))
    return best_order(logits.softmax(1) if head.activation == SOFTMAX else logits.sigmoid(), targets)


def best_order(probabilities: Tensor, targets: Tensor) -> list[int]:
    """The output for each class. Both arguments have a column for each. The order changes only on clear evidence."""
    predicted, true = ((values - values.mean(0)).double().numpy() for values in (probabilities, targets))
    order = linear_sum_assignment(true.T @ predicted, maximize=True)[1]
    gains = (true * (predicted[:, order] - predicted)).sum(1)
    is_better = gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
    return (order if is_better else np.arange(len(order))).tolist()


def reorder(layer: nn.Linear, order: list[int]) -> None:
    """A head with one output stands for two classes, which change places when it changes sign."""
    for weight in layer.parameters():
        weight.data = weight.data[order] if layer.out_features > 1 else weight.data * (order[1] - order[0])


def notice(model: str, head: Head, order: list[int]) -> str:
    pairs = [f"{label} = {head.unmatched[index]}" for label, index in zip(head.classes, order, strict=True)]
    shown = ", ".join(pairs if len(pairs) <= _SHOWN else [*pairs[:_SHOWN], "..."])
    if order == sorted(order):
        return f"The head of {model} keeps its order, since no other fits the training rows clearly better: {shown}."
    return f"The head of {model} is reordered to fit the training rows: {shown}."
