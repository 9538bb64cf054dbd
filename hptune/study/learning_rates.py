"""The recommended learning rate, which follows the optimizer and what is trained."""

from collections.abc import Mapping
from typing import Any

from hptune.config.space import Settings, Space
from hptune.config.space_parser import in_branch_order
from hptune.config.study import Study
from hptune.tasks.base import TaskSpec

_DEPENDS_ON = ("optimizer", "adaptation", "model", "pretrained", "freeze")
_FEW_WEIGHTS_FACTOR, _HIGHEST_FOR_ADAM, _FROM_SCRATCH = 10, 1e-3, 5e-4
_MINIMUM_RATES = {
    **dict.fromkeys(("sgd", "asgd", "accsgd", "sgdp", "sgdw", "qhm", "pid", "aggmo"), 1e-2),
    **dict.fromkeys(("lamb", "adafactor", "novograd", "adagrad"), 5e-4),
    **dict.fromkeys(("adadelta", "lars"), 0.1),
}
"""For the optimizers whose steps are scaled differently from Adam's."""


def recommended_rate(task: TaskSpec, settings: Settings) -> float:
    """The task's default rate is for AdamW on all the weights of a pretrained model. This adjusts it."""
    rate = task.parameters["lr"].default
    if task.trains_from_scratch(settings):
        rate = _FROM_SCRATCH
    elif settings.get("adaptation") in ("lora", "adapters") or settings.get("freeze") == "all":
        rate = min(rate * _FEW_WEIGHTS_FACTOR, _HIGHEST_FOR_ADAM)
    return float(f"{max(rate, _MINIMUM_RATES.get(settings['optimizer'].rpartition('.')[2].lower(), 0)):.2g}")


def uses_default_rate(study: Study) -> bool:
    """Whether no setting of the study calls for another rate than the task's default."""
    usual = study.task.parameters["lr"].default
    return all(recommended_rate(study.task, case) == usual for case in study.space.cases(*_DEPENDS_ON))


def rate_range(rate: float) -> dict[str, Any]:
    return {"low": float(f"{rate / 4:.2g}"), "high": float(f"{rate * 15:.2g}"), "log": True}


def with_rates(task: TaskSpec, params: Mapping[str, Any], space: Space) -> Any:
    """The `lr` of a study file, with the recommended rate as the default of its ranges and the value elsewhere."""
    cases = [space.defaults(), *space.cases("lr", *_DEPENDS_ON)]
    usual_rate = recommended_rate(task, cases[0])
    written = in_branch_order(params["lr"]) if "lr" in params else []
    branches = [branch for branch in space.branches if branch.name == "lr" and branch.key]
    entries = []
    for entry, branch in zip(written, branches, strict=True):
        rate = next((recommended_rate(task, case) for case in cases if branch in space.active(case)), None)
        entries.append({"default": rate} | entry if branch.searched and rate in branch.domain else entry)
    varied = [name for name in _DEPENDS_ON if space.varies(name) and space.listed(name)]
    parents = [name for name in varied if _matters(task, name, cases)]
    parents += [name for branch in branches for name in branch.when]
    for case in cases:
        when = {name: [case[name]] for name in parents if name in case}
        entry = {"value": recommended_rate(task, case), "when": when}
        covered = entry in entries or any(branch.applies(case) for branch in branches)
        if when and entry["value"] != usual_rate and not covered:
            entries.append(entry)
    return entries or usual_rate


def _matters(task: TaskSpec, name: str, cases: list[Settings]) -> bool:
    values = [case[name] for case in cases if name in case]
    return any(len({recommended_rate(task, {**case, name: value}) for value in values}) > 1 for case in cases)
