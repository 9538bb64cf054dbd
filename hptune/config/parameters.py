"""What the parameters of the shared training loop may be."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hptune.config.errors import suggestion
from hptune.config.space import Space, arguments


@dataclass(frozen=True)
class Parameter:
    kind: type
    default: Any = None
    """Used when the study file is silent. None leaves the parameter out."""
    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    """Whether `low` itself is excluded."""
    optional: bool = False
    spell: Callable[[str], str] = str
    """Gives a name its one stored spelling, or raises ValueError."""
    searchable: bool = True

    def without_default(self) -> "Parameter":
        return replace(self, default=None)

    def convert(self, value: Any) -> Any:
        """The value in this parameter's own type, or ValueError."""
        if value is None and self.optional:
            return None
        if self.kind is str:
            if not isinstance(value, str) or not value:
                raise ValueError(f"should be a name, not {value!r}.")
            return self.spell(value)
        number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
        if not number or (self.kind is int and value != int(value)):
            raise ValueError(f"should be {'a whole' if self.kind is int else 'a'} number, not {value!r}.")
        if value < self.low or value > self.high or (self.above and value == self.low):
            upper = f" and at most {self.high:g}" if self.high < math.inf else ""
            raise ValueError(f"should be {'above' if self.above else 'at least'} {self.low:g}{upper}, not {value!r}.")
        return self.kind(value)


SCHEDULERS: dict[str, dict[str, Any]] = {
    "constant": {},
    "linear": {},
    "cosine": {},
    "cosine_with_restarts": {"cycles": 2},
    "plateau": {"factor": 0.5, "patience": 0, "threshold": 0.0},
}
_SCHEDULER_SPELLINGS = {
    **{name.replace("_", ""): name for name in SCHEDULERS},
    "constantwithwarmup": "constant",
    "cosinerestarts": "cosine_with_restarts",
    "reducelronplateau": "plateau",
}


def _scheduler(name: str) -> str:
    if spelled := _SCHEDULER_SPELLINGS.get(re.sub(r"[\W_]", "", name.lower())):
        return spelled
    raise ValueError(f"has no scheduler named {name}. {suggestion(name, SCHEDULERS)}")


LOOP_PARAMETERS = {
    "epochs": Parameter(int, 3, low=1),
    "lr": Parameter(float, 2e-5, low=0, above=True),
    "batch_size": Parameter(int, 32, low=1),
    "optimizer": Parameter(str, "AdamW"),
    "weight_decay": Parameter(float, 0.0, low=0),
    "scheduler": Parameter(str, "linear", spell=_scheduler),
    "scheduler.cycles": Parameter(int, low=1),
    "scheduler.factor": Parameter(float, low=0, high=1, above=True),
    "scheduler.patience": Parameter(int, low=0),
    "scheduler.threshold": Parameter(float, low=0),
    "warmup_ratio": Parameter(float, 0.1, low=0, high=1),
    "warmup_steps": Parameter(int, low=0),
    "accumulation_steps": Parameter(int, 1, low=1),
    "max_grad_norm": Parameter(float, 1.0, low=0, optional=True),
    "patience": Parameter(int, low=1, optional=True),
    "tolerance": Parameter(float, low=0),
    "evals_per_epoch": Parameter(int, 1, low=1, searchable=False),
}

COUNTING_ARGUMENTS = (
    *("k", "n_sma_threshhold", "warmup"),
    *("mini_batch_size", "mini_batch_num_tokens", "n_dims_per_step", "n_layers_per_step"),
)
"""The arguments of the libraries' optimizers and losses that are whole numbers."""

OTHER_NAMES = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulation_steps",
    "lr_scheduler_type": "scheduler",
    "max_seq_length": "max_length",
    "model_name": "model",
    "momentum": "optimizer.momentum",
    "betas": "optimizer.betas",
}
"""What other tools call a parameter, for suggestions."""


def only_when(key: str, component: str, value: object) -> str:
    return f"Remove it, or limit it to the choices it suits: `{key}: {{..., when: {{{component}: {value}}}}}`."


def loop_problems(space: Space) -> Iterator[tuple[str, str]]:
    """Parameters that some trial would record without using them, each with the reason."""
    if space.varies("evals_per_epoch"):
        yield "evals_per_epoch", "must be the same for all trials, which are compared step by step. Give one value."
    for branch in space.branches:
        names = [str(name).lower() for name in branch.domain] if branch.name == "optimizer" else []
        if len(set(names)) < len(names):
            yield "optimizer", "lists a choice twice, since names ignore case. Remove the repeat."
    for settings in space.cases("scheduler"):
        for name in arguments(settings, "scheduler").keys() - SCHEDULERS[settings["scheduler"]].keys():
            owner = next(scheduler for scheduler, names in SCHEDULERS.items() if name in names)
            key = f"scheduler.{name}"
            yield key, f"has no effect on the {settings['scheduler']} scheduler. {only_when(key, 'scheduler', owner)}"
    for settings in space.cases("warmup_ratio", "warmup_steps"):
        if "warmup_ratio" in settings and "warmup_steps" in settings:
            yield "warmup_steps", "and warmup_ratio both set the warm-up. Keep one."
    for settings in space.cases("patience", "tolerance"):
        if "tolerance" in settings and settings.get("patience") is None:
            yield "tolerance", "has no effect without patience. Add `patience`, or remove it."


def without_clashes(defaults: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults, less the warm-up ratio when the study file counts its warm-up in steps."""
    return {name: value for name, value in defaults.items() if name != "warmup_ratio" or "warmup_steps" not in written}
