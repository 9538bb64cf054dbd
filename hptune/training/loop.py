"""The training loop of every task."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hptune.config.task import Metric
from hptune.training.events import Evaluation, Step, TrialFailed
from hptune.training.hardware import Hardware
from hptune.training.optimizers import build_optimizer
from hptune.training.randomness import isolated, random_state, set_random_state
from hptune.training.schedules import Plateau, Schedule

_STATE_FILE = "training.pt"


class Learner(Protocol):
    """A task's model and loss, built for one trial."""

    module: nn.Module
    """Holds every weight, the loss's own included."""
    facts: dict[str, Any]
    notices: list[str]

    def batches(self, generator: np.random.Generator) -> Sequence[Any]:
        """One epoch's batches, in order."""

    def weight(self, batch: Any) -> float:
        """How much the batch counts among those accumulated with it."""

    def loss(self, batch: Any) -> Tensor: ...

    def evaluate(self, split: str) -> dict[str, float]: ...

    def save(self, folder: Path) -> None: ...


@dataclass
class Progress:
    steps: int = 0
    evaluations: int = 0
    best: float | None = None
    stale: int = 0
    recent: list[tuple[int, float, float, float]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)


class Training:
    """A run that can be checkpointed after any event and rebuilt from there."""

    abandonable = False

    def __init__(
        self,
        learner: Learner,
        settings: Mapping[str, Any],
        metric: Metric,
        seed: int,
        hardware: Hardware,
        watch: bool = False,
    ) -> None:
        self.learner, self.settings, self.metric, self.hardware, self.watch = learner, settings, metric, hardware, watch
        self.plan: list[tuple[float, Sequence[Any]]] = []
        self.evaluate_after: list[int] = []
        for epoch in range(settings["epochs"]):
            self._plan_epoch(epoch, learner.batches(np.random.default_rng([seed, epoch])))
        self.optimizer = build_optimizer(learner.module, settings)
        self.schedule = Schedule(settings, len(self.plan))
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.progress = Progress()
        self.facts = {
            **learner.facts,
            "optimizer": f"{type(self.optimizer).__module__}.{type(self.optimizer).__name__}",
            "total_steps": len(self.plan),
            "warmup_steps": self.schedule.warmup_steps,
        }

    @property
    def notices(self) -> list[str]:
        """Settings that this run is too short to act on, and whatever the learner has to say."""
        evaluations, schedule = len(self.evaluate_after), self.schedule
        idle = {
            "The warm-up is longer than the run, so the learning rate never reaches lr.": schedule.warmup_steps
            > len(self.plan),
            "The run has too few evaluations for the plateau scheduler to act. Raise evals_per_epoch.": (
                schedule.name == "plateau" and evaluations < schedule.arguments["patience"] + 3
            ),
            "The run has too few evaluations for patience to end it early. Raise evals_per_epoch.": (
                evaluations < (self.settings.get("patience") or -1) + 2
            ),
        }
        return [*self.learner.notices, *(text for text, applies in idle.items() if applies)]

    def _plan_epoch(self, epoch: int, batches: Sequence[Any]) -> None:
        size, evaluations = self.settings["accumulation_steps"], self.settings["evals_per_epoch"]
        groups = [batches[start : start + size] for start in range(0, len(batches), size)]
        self.evaluate_after += [
            len(self.plan) + math.ceil(len(groups) * k / evaluations) for k in range(1, evaluations + 1)
        ]
        self.plan += [(epoch + done / len(groups), group) for done, group in enumerate(groups, 1)]

    @property
    def finished(self) -> bool:
        out_of_patience = self.progress.stale >= (self.settings.get("patience") or math.inf)
        return out_of_patience or self.progress.evaluations == len(self.evaluate_after)

    def events(self) -> Generator[Step | Evaluation, None, None]:
        while not self.finished:
            due = self.progress.steps >= self.evaluate_after[self.progress.evaluations]
            yield self._evaluate() if due else self._step()

    def _step(self) -> Step:
        epoch, batches = self.plan[self.progress.steps]
        lr = self.settings["lr"] * self.schedule.factor(self.progress.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = lr

        self.learner.module.zero_grad()
        weights = [self.learner.weight(batch) for batch in batches]
        total = 0.0
        for batch, weight in zip(batches, weights, strict=True):
            loss = self.learner.loss(batch) * (weight / sum(weights))
            self.scaler.scale(loss).backward()
            total += loss.item()
        if not math.isfinite(total):
            raise TrialFailed(f"the training loss became NaN or infinite at step {self.progress.steps + 1}")
        if limit := self.settings["max_grad_norm"]:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(
                self.learner.module.parameters(), limit, foreach=self.hardware.device.type != "mps"
            )
        self.scaler.step(self.optimizer)
        self.scaler.update()

        self.progress.steps += 1
        self.progress.recent.append((self.progress.steps, epoch, total, lr))
        return Step(*self.progress.recent[-1])

    def _evaluate(self) -> Evaluation:
        progress = self.progress
        steps = [Step(*step) for step in progress.recent]
        # With fewer steps than evaluations in an epoch, some evaluations find the weights unchanged.
        if steps:
            train_loss = sum(step.loss for step in steps) / len(steps)
            progress.metrics = {**self._validate(), "train_loss": train_loss}
            progress.recent = []
            value = progress.metrics[self.metric.name]
            if progress.best is None or self.metric.better(value, progress.best, self.settings.get("tolerance", 0.0)):
                progress.best, progress.stale = value, 0
            else:
                progress.stale += 1
            self.schedule.observe(value, self.metric, progress.steps)
        progress.evaluations += 1
        epoch = progress.evaluations / self.settings["evals_per_epoch"]
        histograms = _histograms(self.learner.module) if self.watch else {}
        return Evaluation(progress.evaluations, epoch, dict(progress.metrics), self.finished, steps, histograms)

    def _validate(self) -> dict[str, float]:
        with isolated(self.hardware.device):
            self.abandonable = True
            try:
                return self.learner.evaluate("validation")
            finally:
                self.abandonable = False

    def save_checkpoint(self, folder: Path) -> None:
        state = {
            "weights": {name: tensor.detach() for name, tensor in _changing(self.learner.module).items()},
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "plateau": asdict(self.schedule.plateau),
            "progress": asdict(self.progress),
            "random": random_state(self.hardware.device),
        }
        # Through a Python file, a full disk is an OSError that says so.
        with (folder / _STATE_FILE).open("wb") as file:
            torch.save(state, file)

    def restore(self, folder: Path) -> None:
        state = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
        with torch.no_grad():
            for name, tensor in _changing(self.learner.module).items():
                tensor.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        self.schedule.plateau = Plateau(**state["plateau"])
        self.progress = Progress(**state["progress"])
        set_random_state(state["random"], self.hardware.device)


def _changing(module: nn.Module) -> dict[str, Tensor]:
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    kept = module.state_dict().keys()
    return {**trained, **{name: buffer for name, buffer in module.named_buffers() if name in kept}}


def _histograms(module: nn.Module) -> dict[str, tuple[list[int], list[float]]]:
    result = {}
    for name, parameter in module.named_parameters():
        for kind, tensor in (("parameters", parameter), ("gradients", parameter.grad)):
            if parameter.requires_grad and tensor is not None:
                values = tensor.detach().cpu().double()
                counts, edges = torch.histogram(values[values.isfinite()], bins=32)
                result[f"{kind}/{name}"] = (counts.long().tolist(), edges.tolist())
    return result
