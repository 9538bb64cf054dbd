"""The recommended learning rate, which follows the optimizer and what is trained."""

from collections.abc import Mapping
from typing import Any

from hptune.config.generation import from_scratch
from hptune.config.params import entries
from hptune.config.space import Settings, Space

_PARENTS = ("optimizer", "adaptation", "model", "pretrained", "freeze")
_FEW_WEIGHTS, _HIGHEST_FOR_ADAM = 10, 1e-3
_FROM_SCRATCH = 5e-4
_OWN_SCALES = {
    **dict.fromkeys(("sgd", "asgd", "accsgd", "sgdp", "sgdw", "qhm", "pid", "aggmo"), 1e-2),
    **dict.fromkeys(("lamb", "adafactor", "novograd", "adagrad"), 5e-4),
    "adadelta": 0.1,
    "lars": 0.1,
}
"""The least rate that suits an optimizer whose steps are not sized as Adam's are."""


def recommended_rate(base: float, settings: Settings) -> float:
    """`base` is the task's rate for AdamW on all the weights of a pretrained model."""
    if from_scratch(settings):
        base = _FROM_SCRATCH
    elif settings.get("adaptation") in ("lora", "adapters") or settings.get("freeze") == "all":
        base = min(base * _FEW_WEIGHTS, _HIGHEST_FOR_ADAM)
    return float(f"{max(base, _OWN_SCALES.get(settings['optimizer'].rpartition('.')[2].lower(), 0)):.2g}")


def rate_range(rate: float) -> dict[str, Any]:
    return {"low": float(f"{rate / 4:.2g}"), "high": float(f"{rate * 15:.2g}"), "log": True, "default": rate}


def with_rates(params: Mapping[str, Any], space: Space, base: float) -> Any:
    """The `lr` of a study file, with the recommended rate as its default or, where it is silent, as its value."""
    cases = [space.defaults(), *space.cases(*_PARENTS)]
    if "lr" not in params:
        usual = recommended_rate(base, cases[0])
        parents = [
            name for name in _PARENTS if space.varies(name) and space.listed(name) and _decides(name, cases, base)
        ]
        others = {
            str(when): {"value": rate, "when": when}
            for case in cases
            if (rate := recommended_rate(base, case)) != usual
            and (when := {name: [case[name]] for name in parents if name in case})
        }
        return [*others.values(), {"value": usual}] if others else usual
    branches = {str(dict(branch.when)): branch for branch in space.branches if branch.name == "lr" and branch.searched}
    written = entries(params["lr"])
    # Branches keep the order of their entries, but for the one without a condition, which goes last.
    searched = sorted((entry for entry in written if "value" not in entry), key=lambda entry: not entry.get("when"))
    defaults = {}
    for entry, branch in zip(searched, branches.values(), strict=True):
        rates = (recommended_rate(base, case) for case in cases if branch in space.active(case))
        if (first := next(rates, None)) in branch.domain:
            defaults[id(entry)] = {"default": first}
    return [defaults.get(id(entry), {}) | entry for entry in written] if defaults else params["lr"]


def _decides(name: str, cases: list[Settings], base: float) -> bool:
    values = [case[name] for case in cases if name in case]
    return any(len({recommended_rate(base, {**case, name: value}) for value in values}) > 1 for case in cases)
