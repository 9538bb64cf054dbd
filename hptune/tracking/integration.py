"""What the W&B and TensorBoard trackers share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from hptune.config.sharing import Shared
from hptune.config.study import Study
from hptune.core.errors import one_line
from hptune.core.events import Evaluation, Step
from hptune.tracking.observer import Tracker, TrialStart


class Integration(Tracker):
    name: str
    notice_once: Callable[[str], None]


def never_fails(method: Callable[..., None]) -> Callable[..., None]:
    """Turns a tracker's failure into a notice."""

    @wraps(method)
    def guarded(self: Integration, *arguments: Any) -> None:
        try:
            method(self, *arguments)
        except Exception as error:
            self.notice_once(f"{self.name} failed, and the study goes on with a gap in its logs: {one_line(error)}")

    return guarded


def shared_settings(study: Study, start: TrialStart) -> dict[str, Any]:
    return Shared(study.document.values, study.document.expanded()).settings(start.settings, start.params)


def step_scalars(step: Step) -> dict[str, float]:
    values = {"loss": step.loss, "lr": step.lr, **step.terms}
    return {"epoch": step.epoch} | {f"train/{name}": value for name, value in values.items()}


def evaluation_scalars(evaluation: Evaluation) -> dict[str, float]:
    # The mean of a value that is logged at every step needs a tag of its own.
    per_step = {"loss", *(evaluation.steps[-1].terms if evaluation.steps else ())}
    scalars = {f"usage/{name}": value for name, value in evaluation.usage.items()}
    for metric, value in evaluation.metrics.items():
        if metric.startswith("train_"):
            name = metric.removeprefix("train_")
            scalars[f"train/mean_{name}" if name in per_step else f"train/{name}"] = value
        else:
            scalars[f"validation/{metric}"] = value
    return scalars
