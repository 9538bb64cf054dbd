"""Turns a head's logits into classes, label sets or numbers, for evaluation and `predict` alike. It needs no torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

SOFTMAX, SIGMOID, LINEAR = "single_label_classification", "multi_label_classification", "regression"
"""The values of transformers' `problem_type`, which decides how a pipeline activates the logits."""


@dataclass(frozen=True)
class ClassDecoder:
    classes: tuple[str, ...]
    """In the order of the probabilities."""
    multilabel: bool = False

    def class_logits(self, logits: np.ndarray) -> np.ndarray:
        """A column for each class. A yes-or-no head may have one output, which is for the yes."""
        return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] < len(self.classes) else logits

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(logits) if self.multilabel else special.softmax(self.class_logits(logits), 1)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """The index of each row's class, or a mask of its labels."""
        return probabilities > 0.5 if self.multilabel else probabilities.argmax(1)

    def names(self, decisions: np.ndarray) -> list[Any]:
        classes = np.array(self.classes, dtype=object)
        return [classes[mask].tolist() for mask in decisions] if self.multilabel else classes[decisions].tolist()

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """A set of labels is only as sure as its least sure label."""
        return np.maximum(probabilities, 1 - probabilities).min(1) if self.multilabel else probabilities.max(1)


@dataclass(frozen=True)
class NumberDecoder:
    activation: str
    score_range: tuple[float, float] | None
    """The scores that the outputs 0 and 1 stand for."""

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(logits[:, 0]) if self.activation == SIGMOID else logits[:, 0]

    def scores(self, logits: np.ndarray) -> np.ndarray:
        low, high = self.score_range or (0, 1)
        return low + self.outputs(logits) * (high - low)
