"""A loss of outputs and targets: one of torch.nn's by name, or the user's own."""

import copy
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hptune.config import space
from hptune.core.errors import BadParameter, TrialFailed, one_line, suggestion
from hptune.core.metric_arguments import takes_targets_first
from hptune.core.user_code import bind_arguments, is_reference, load_object
from hptune.models.decoding import SIGMOID, SOFTMAX
from hptune.models.heads import DEFAULT_LOSSES, Head

_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_ELEMENTWISE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


class Criterion(nn.Module):
    def __init__(self, name: str, arguments: Mapping[str, Any], folder: Path) -> None:
        super().__init__()
        self.name = name
        self.function = _build_loss(name, arguments, folder)
        self._targets_first = takes_targets_first(getattr(self.function, "forward", self.function))
        self.is_class_loss = isinstance(self.function, _CLASS_LOSSES)
        self.is_rowwise = self.is_class_loss or isinstance(self.function, _ELEMENTWISE_LOSSES)
        """Whether the loss is known to look at one row at a time."""
        weights = self.function.weight if self.is_class_loss else None
        self._class_weights = None if weights is None else weights.detach().cpu()

    def cast_targets(self, targets: Any) -> Any:
        """Turns class numbers that were read as floats into integers."""
        is_class_vector = self.is_class_loss and torch.is_tensor(targets) and targets.ndim == 1
        return targets.long() if is_class_vector and (targets == targets.long()).all() else targets

    def weight(self, targets: Any, rows: int) -> float:
        """What the loss of a batch is a mean over. A user's loss is assumed to be a mean over rows."""
        if self.is_class_loss and not targets.is_floating_point():
            counted = targets[targets != self.function.ignore_index].cpu()
            return float(len(counted) if self._class_weights is None else self._class_weights[counted].sum())
        return targets.numel() if isinstance(self.function, _ELEMENTWISE_LOSSES) else rows

    def by_row(self, outputs: Any, targets: Any) -> np.ndarray | None:
        """Each row's summed loss and its weight, if the loss looks at one row at a time."""
        # A subclass with its own `forward` may do anything with its rows.
        has_torch_forward = self.is_rowwise and self.function.forward.__module__.startswith("torch.")
        if not has_torch_forward or len(outputs) != len(targets):
            return None
        unreduced = copy.copy(self.function)
        unreduced.reduction = "none"
        losses = unreduced(outputs, self._shaped(targets, outputs)).detach().cpu().double()
        weights = torch.ones_like(losses)
        if self.is_class_loss and not targets.is_floating_point():
            weights = (counted := targets.cpu() != self.function.ignore_index).double()
            if self._class_weights is not None:
                weights *= self._class_weights[targets.cpu() * counted]
        return torch.stack([losses, weights], -1).unsqueeze(1).flatten(1, -2).sum(1).numpy()

    def _shaped(self, targets: Any, outputs: Any) -> Any:
        if not isinstance(self.function, _ELEMENTWISE_LOSSES):
            return targets
        # torch would broadcast a column against a row, and learn their mean.
        if outputs.squeeze().shape != targets.squeeze().shape:
            shapes = f"{tuple(outputs.shape)} and {tuple(targets.shape)}"
            raise TrialFailed(f"{self.name} needs outputs and targets of one shape, not {shapes}")
        return targets.reshape(outputs.shape).to(outputs.dtype)

    def forward(self, outputs: Any, targets: Any) -> Tensor:
        targets = self._shaped(targets, outputs)
        loss = self.function(targets, outputs) if self._targets_first else self.function(outputs, targets)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            raise TrialFailed(f"{self.name} must give a tensor with one number, the batch's mean loss")
        return loss.reshape(())


def head_criterion(
    head: Head, settings: space.Settings, class_sizes: Callable[[], tuple[list[int], int]], folder: Path
) -> Criterion:
    """The loss that `loss`, `label_smoothing` and `class_weights` describe.

    `class_sizes` gives how many training examples each class has, and how many there are in all.
    """
    name, arguments, sigmoid = settings.get("loss"), space.arguments(settings, "loss"), head.activation == SIGMOID
    # Saved weights may have another kind of head than these settings would give.
    if not name or not (is_reference(name) or head.multilabel or (name == DEFAULT_LOSSES[SIGMOID]) == sigmoid):
        name, arguments = DEFAULT_LOSSES[head.activation], {}
    derived: dict[str, Any] = {}
    if head.activation == SOFTMAX and settings.get("label_smoothing"):
        derived["label_smoothing"] = settings["label_smoothing"]
    if class_weights := settings.get("class_weights"):
        if class_weights == "balanced":
            sizes, total = class_sizes()
            counts = np.array(sizes).clip(1)
            weights = (total - counts).clip(1) / counts if head.multilabel else total / len(counts) / counts
        else:
            weights = np.array([class_weights.get(label, 1.0) for label in head.classes])
        if sigmoid and not head.multilabel:
            weights = weights[1:] / weights[0]
        derived["pos_weight" if sigmoid else "weight"] = weights.tolist()
    for key in derived.keys() & arguments.keys():
        raise BadParameter(f"loss.{key}", "is also set by label_smoothing or class_weights.", "Keep one.")
    return Criterion(name, {**arguments, **derived}, folder)


def _build_loss(name: str, arguments: Mapping[str, Any], folder: Path) -> Any:
    loss = load_object(name, folder) if is_reference(name) else _torch_loss(name)
    for key in arguments.keys() & {"reduce", "size_average", "reduction"}:
        if arguments[key] not in ("mean", "batchmean"):
            cause = "cannot be set: hptune accumulates and records mean losses."
            raise BadParameter(f"loss.{key}", cause, "Remove it.")
    if isinstance(loss, nn.Module):
        # The user's file is imported once, and its object would carry one trial's state into the next.
        loss = copy.deepcopy(loss)
        if not arguments:
            return loss
    if not inspect.isclass(loss):
        return bind_arguments(loss, "loss", name, arguments, ["outputs", "targets"])
    options = dict(arguments)
    for key in ("weight", "pos_weight"):
        if options.get(key):
            options[key] = torch.tensor(options[key], dtype=torch.float32)
    build = bind_arguments(loss, "loss", name, options)
    try:
        return build()
    except (TypeError, ValueError) as error:
        cause = f"is {name}, which refuses its arguments ({one_line(error)})."
        raise BadParameter("loss", cause, "Change them.") from error


def _torch_loss(name: str) -> type:
    losses = {key: loss for key, loss in vars(nn).items() if key.endswith("Loss") and inspect.isclass(loss)}
    wanted = name.lower().removeprefix("torch.").removeprefix("nn.")
    for key, loss in losses.items():
        if key.lower() in (wanted, f"{wanted}loss"):
            return loss
    raise BadParameter("loss", f"has no loss named {name} in torch.nn.", suggestion(name, losses))
