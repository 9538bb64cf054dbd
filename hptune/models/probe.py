"""Linear probes: a head that is fitted to the features of a frozen model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hptune.models.decoding import LINEAR, SIGMOID, SOFTMAX
from hptune.models.heads import Head
from hptune.models.probe_rows import PROBE_ROWS

Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From outputs and targets, with one value for each output: each row's loss, and its gradient."""

_PENALTIES = [10 ** (power / 2) for power in range(2, -7, -1)]
"""L2 strengths, for features with a mean squared length of 1 and a summed loss. The strongest comes first."""
_FOLDS, _HELD_OUT_ROWS, _ITERATIONS = 5, 600, 20
_TYPICAL_CURVATURE = 0.02


class Examples(NamedTuple):
    """Each has a row for each training example."""

    features: Tensor
    """What the head reads."""
    logits: Tensor
    targets: Tensor
    """With a column for each output, so a class is one-hot."""


@contextmanager
def recorded_features(layer: nn.Linear) -> Iterator[list[Tensor]]:
    """Inside, the layer's input in each forward pass is added to the list."""
    features: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        yield features


def sample_rows(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:PROBE_ROWS])


def sample_by_class(classes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `size` indices in ascending order, and weights that restore the classes' frequencies. Their mean is 1.

    Most words are no entity, so a plain sample would hold few that are. This thins out only the most common classes.
    """
    order = np.random.default_rng(0).permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    rank_within_class = np.arange(len(classes)) - classes[order].searchsorted(classes[order])
    chosen = np.sort(order[np.argsort(rank_within_class, kind="stable")[:size]])
    weights = np.bincount(classes)[classes[chosen]] / np.bincount(classes[chosen])[classes[chosen]]
    return chosen, weights / weights.mean()


def squared_error(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return (outputs - targets).square().sum(-1) / 2, outputs - targets


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return (functional.softplus(logits) - logits * targets).sum(-1), logits.sigmoid() - targets


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1)
    return -(log_probabilities * targets).sum(-1), log_probabilities.exp() - targets


def standardized(features: Tensor, centred: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """The features with a mean squared length of 1, what was subtracted, and what they were then divided by."""
    centre = features.mean(0) if centred else torch.zeros_like(features[0])
    scale = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    return (features - centre) / scale, centre, scale


def fit_head(head: Head, examples: Examples, weights: Tensor, shift: float) -> dict[str, Tensor]:
    """The head's fitted weights. A pretrained head is corrected, and not replaced. The model adds `shift` to it."""
    features, logits, targets = examples
    loss = {SOFTMAX: cross_entropy, SIGMOID: binary_cross_entropy, LINEAR: squared_error}[head.activation]
    offsets = logits if head.is_pretrained else torch.full_like(logits, shift)
    weight, bias = fit_probe(features, offsets, targets, weights, loss, head.layer.bias is not None)
    fitted, current = {"weight": weight, "bias": bias}, head.layer.state_dict()
    return {name: fitted[name] + old.cpu() if head.is_pretrained else fitted[name] for name, old in current.items()}


def fit_probe(
    features: Tensor, offsets: Tensor, targets: Tensor, row_weights: Tensor, loss: Loss, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """The weight and the bias whose outputs, added to `offsets`, minimize the loss with an L2 penalty.

    Cross-validation on these rows picks the penalty, so the validation split stays unseen.
    """
    scaled, centre, scale = standardized(features, centred=has_bias)
    axes = torch.linalg.eigh(scaled.T @ scaled).eigenvectors
    inputs = functional.pad(scaled @ axes, (0, 1), value=float(has_bias))
    is_penalized = functional.pad(torch.ones(len(axes)), (0, 1))[:, None]

    def losses(weights: Tensor) -> tuple[Tensor, Tensor]:
        outputs = (inputs @ weights.flatten(1)).unflatten(1, weights.shape[1:])
        return loss(outputs + offsets[:, None], targets[:, None])

    def fit(start: Tensor, counts: Tensor, penalty: float) -> Tensor:
        """One model for each column of `counts`, which weighs the rows. `start` is inputs by models by outputs."""
        # On the principal axes, scaled by the curvature along each, L-BFGS needs few iterations.
        curvature = _TYPICAL_CURVATURE * inputs.square().sum(0)[:, None] + penalty
        units, penalties = curvature.rsqrt()[..., None], penalty * is_penalized[..., None]
        variables = (start / units).requires_grad_()
        optimizer = torch.optim.LBFGS([variables], max_iter=_ITERATIONS, history_size=5, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            weights = variables.detach() * units
            row_losses, gradients = losses(weights)
            gradient = (inputs.T @ (gradients * counts[..., None]).flatten(1)).view_as(weights)
            variables.grad = (gradient + penalties * weights) * units
            return (row_losses * counts).sum() + (penalties * weights.square()).sum() / 2

        optimizer.step(objective)
        return variables.detach() * units

    folds = torch.randperm(len(features), generator=torch.Generator().manual_seed(0)) % _FOLDS
    # A few hundred held-out rows are enough to pick a penalty.
    count = min(_FOLDS, math.ceil(_FOLDS * _HELD_OUT_ROWS / len(features)))
    held_out = (folds[:, None] == torch.arange(count)) * row_weights[:, None]
    weights = torch.zeros(inputs.shape[1], count, targets.shape[1])
    best = math.inf, _PENALTIES[0], weights
    for penalty in _PENALTIES:
        weights = fit(weights, row_weights[:, None] - held_out, penalty)
        if not (held_out_loss := (losses(weights)[0] * held_out).sum().item()) < best[0]:
            break
        best = held_out_loss, penalty, weights
    fitted = fit(best[2].mean(1, keepdim=True), row_weights[:, None], best[1])[:, 0]
    weight = (axes @ fitted[:-1]).T / scale
    return weight, fitted[-1] - weight @ centre


def leave_one_out(features: Tensor, targets: Tensor, penalties: Sequence[float] = _PENALTIES) -> Tensor:
    """Each row's prediction by a ridge regression on all the other rows. It takes one SVD, so it suits screening."""
    left, singular, _ = torch.linalg.svd(standardized(features.double())[0], full_matrices=False)
    centred, predictions = targets - targets.mean(0), []
    for penalty in penalties:
        kept = singular**2 / (singular**2 + penalty)
        leverage = left.square() @ kept + 1 / len(features)
        residuals = centred - left @ (kept[:, None] * (left.T @ centred))
        predictions.append(targets - residuals / (1 - leverage[:, None]).clamp(min=1e-9))
    return min(predictions, key=lambda predicted: (predicted - targets).square().sum().item())


def explained_variance(examples: Examples) -> float:
    """The share of the targets' variance that `leave_one_out` predicts from the features."""
    targets = examples.targets.double()
    errors = leave_one_out(examples.features, targets) - targets
    return 1 - (errors.square().sum() / (targets - targets.mean(0)).square().sum().clamp(min=1e-12)).item()
