"""Saves a training run's whole state, and restores it into a run that was built from the same seed."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from hptune.core.errors import Damaged
from hptune.core.user_code import is_reference
from hptune.training.model_state import ModelState
from hptune.training.optimizers import load_optimizer_state
from hptune.training.randomness import random_state, set_random_state
from hptune.training.schedules import Plateau

if TYPE_CHECKING:
    from hptune.training.loop import Training

_STATE_FILE = "training.pt"
_PROBE_STEPS = 32
"""How many steps a model is watched for state that a release-1 checkpoint lacks."""


@dataclass
class Progress:
    steps: int = 0
    evaluations: int = 0
    best: float | None = None
    stale: int = 0
    """Evaluations since the main metric last improved."""
    recent: list[tuple[int, float, float, float, dict[str, float]]] = field(default_factory=list)
    """The fields of each `Step` since the last evaluation."""
    metrics: dict[str, float] = field(default_factory=dict)


def _weight_counts(optimizer_state: Mapping[str, Any]) -> list[int]:
    return [len(group["params"]) for group in optimizer_state["param_groups"]]


class Checkpointer:
    """Made before the first step. It keeps no reference to the run, since a cycle would delay freeing the model."""

    def __init__(self, run: "Training", regularizer: object) -> None:
        learner = run.learner
        stateful = {**learner.stateful, "regularizer": regularizer}
        self._model = ModelState(learner.module, stateful, run.adaptation.trained, run.hardware.device)
        has_user_loss = regularizer is not None or is_reference(run.settings.get("loss"))
        self._has_user_code = has_user_loss or not learner.known_code
        self._unverified: dict[str, Any] | None = None
        self.notices: list[str] = []

    def save(self, run: "Training", folder: Path) -> None:
        state = {
            **self._model.save(),
            "epoch_steps": run.plan.epoch_steps,
            "optimizer": run.optimizer.state_dict(),
            "scaler": run.scaler.state_dict(),
            "plateau": asdict(run.schedule.plateau),
            "progress": asdict(run.progress),
            "most_rows": run.accumulator.max_rows,
            "random": random_state(run.hardware.device),
        }
        # Through a Python file, a full disk is an OSError that says so.
        with (folder / _STATE_FILE).open("wb") as file:
            torch.save(state, file)

    def restore(self, run: "Training", folder: Path) -> None:
        state = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
        if self._has_user_code and (different := self._model.built_differently(state)):
            cause = f"the frozen weight {different[0]} is not what it was before the checkpoint;"
            raise Damaged(cause, "build it from torch's global random generator or from a file that does not change")
        if _weight_counts(state["optimizer"]) != _weight_counts(run.optimizer.state_dict()):
            raise Damaged("the checkpoint trained other weights than this version of hptune does")
        run.set_epoch_steps(state.get("epoch_steps") or run.plan.sampled_epoch_steps)
        if self._has_user_code:
            self._rebuild_missing_state(run, state)
        self._model.load(state)
        load_optimizer_state(run.optimizer, state["optimizer"])
        # It is empty unless the checkpoint was made in fp16.
        if state["scaler"]:
            run.scaler.load_state_dict(state["scaler"])
        run.schedule.plateau = Plateau(**state["plateau"])
        run.progress = Progress(**state["progress"])
        run.accumulator.max_rows = state["most_rows"]
        set_random_state(state["random"], run.hardware.device)

    def _rebuild_missing_state(self, run: "Training", state: Mapping[str, Any]) -> None:
        """A run follows from its seed, so repeating its steps rebuilds what a checkpoint cannot restore."""
        saved, is_release_1 = Progress(**state["progress"]), "changes" not in state
        if not is_release_1 and not self._model.unrestorable(state):
            return
        # What a model creates lazily, it usually creates in its first step.
        run.replay(min(saved.steps, _PROBE_STEPS if is_release_1 else 1), saved.evaluations)
        if missing := self._model.unrestorable(state):
            run.replay(saved.steps, saved.evaluations)
            notice = f"The checkpoint could not restore {missing[0]}, so the trial's earlier steps were repeated."
            self.notices.append(notice)
        elif is_release_1 and saved.steps > _PROBE_STEPS:
            self._unverified = {"weights": dict.fromkeys(state["weights"])}

    def warn_of_lost_state(self) -> None:
        if self._unverified and (missing := self._model.unrestorable(self._unverified)):
            self._unverified = None
            warnings.warn(
                f"{missing[0]} changes in training, but the release-1 checkpoint that this trial resumed from did not "
                "hold it. The scores may differ from an unbroken run's: check them with `hptune train --trial`.",
                stacklevel=1,
            )
