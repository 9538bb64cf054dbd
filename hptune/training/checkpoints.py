"""Saves a training run's whole state, and restores it into a run that was built from the same seed."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import xxhash

from hptune.core.errors import Damaged
from hptune.core.user_code import is_reference
from hptune.training.model_state import ModelState
from hptune.training.optimizers import load_optimizer_state
from hptune.training.randomness import random_state, set_random_state
from hptune.training.schedules import Plateau

if TYPE_CHECKING:
    from hptune.training.loop import Training

_STATE_FILE = "training.pt"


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


def _epoch_steps(run: "Training") -> list[int]:
    return [run.plan.steps_per_epoch] * run.settings["epochs"]


def _view_digest(run: "Training") -> str | None:
    return xxhash.xxh3_64_hexdigest(view.trained + view.scored) if (view := run.config.view) else None


def _fits_plan(run: "Training", state: Mapping[str, Any]) -> bool:
    """A checkpoint that lacks its epochs' lengths is judged by its trial's total, and by where it was evaluated."""
    if "epoch_steps" in state:
        return state["epoch_steps"] == _epoch_steps(run)
    saved, total = Progress(**state["progress"]), run.config.saved_facts.get("total_steps", len(run.plan))
    last_evaluated = saved.steps - len(saved.recent)
    return total == len(run.plan) and [0, *run.plan.evaluate_after][saved.evaluations] == last_evaluated


class Checkpointer:
    """Made before the first step. It keeps no reference to the run, since a cycle would delay freeing the model."""

    def __init__(self, run: "Training", regularizer: object) -> None:
        learner = run.learner
        stateful = {**learner.stateful, "regularizer": regularizer}
        self._model = ModelState(learner.module, stateful, run.adaptation.trained, run.hardware.device)
        has_user_loss = regularizer is not None or is_reference(run.settings.get("loss"))
        self._has_user_code = has_user_loss or not learner.known_code
        self.notices: list[str] = []

    def save(self, run: "Training", folder: Path) -> None:
        state = {
            **self._model.save(),
            "epoch_steps": _epoch_steps(run),
            "view": _view_digest(run),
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
        if state.get("view") != _view_digest(run):
            raise Damaged("the checkpoint was made on other rows")
        if not _fits_plan(run, state):
            raise Damaged("its epochs have another number of steps now than they had before the checkpoint")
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
        saved, holds_only_weights = Progress(**state["progress"]), "changes" not in state
        if not (holds_only_weights or self._model.unrestorable(state)):
            return
        # What a model creates lazily, it usually creates in its first step.
        run.replay(saved.steps if holds_only_weights else min(saved.steps, 1), saved.evaluations)
        if missing := self._model.unrestorable(state):
            run.replay(saved.steps, saved.evaluations)
            notice = f"The checkpoint could not restore {missing[0]}, so the trial's earlier steps were repeated."
            self.notices.append(notice)
