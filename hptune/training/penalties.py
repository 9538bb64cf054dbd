"""L1, L2 and the user's regularizer, which are added to the loss once for each optimizer step."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hptune.config.space import arguments
from hptune.core.errors import TrialFailed
from hptune.core.user_code import bind_arguments, load_object
from hptune.training.optimizers import biases_and_norms
from hptune.training.parameters import setting


class Penalty:
    def __init__(self, module: nn.Module, settings: Mapping[str, Any], folder: Path) -> None:
        self._module, self._l1, self._l2 = module, setting(settings, "l1"), setting(settings, "l2")
        self.regularizer: Any = None
        if reference := settings.get("regularizer"):
            code, options = load_object(reference, folder), arguments(settings, "regularizer")
            if inspect.isclass(code):
                self.regularizer = bind_arguments(code, "regularizer", reference, options)()
            else:
                self.regularizer = bind_arguments(code, "regularizer", reference, options, ["model"])
        self.active = bool(self._l1 or self._l2 or self.regularizer)
        exempt = biases_and_norms(module)
        self._weights = [weight for weight in module.parameters() if id(weight) not in exempt]

    def __call__(self) -> Tensor:
        weights, terms = [weight for weight in self._weights if weight.requires_grad], []
        if self._l1:
            terms += [self._l1 * weight.abs().sum() for weight in weights]
        if self._l2:
            terms += [self._l2 * weight.square().sum() for weight in weights]
        if self.regularizer:
            terms.append(term := self.regularizer(self._module.get_submodule("model")))
            if not getattr(term, "requires_grad", False) and term != 0:
                fix = "compute it from the weights, without .data or .item()"
                raise TrialFailed(f"the regularizer has no gradient; {fix}")
        return sum(terms, torch.zeros(()))
