"""The part of a task that is the same for everything on the shared loop."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from hptune.artifacts.store import CannotWrite
from hptune.config.study import Study
from hptune.tasks.protocol import Checkpoint, Recipe, Shelf
from hptune.training.hardware import Hardware, reuse_freed_memory
from hptune.training.loop import Learner, Training
from hptune.training.optimizer_check import optimizer_problems
from hptune.training.randomness import isolated, seed_all


class TorchRun(Training):
    suspendable = True

    def keep(self, shelf: Shelf, model: bool, checkpoint: bool) -> tuple[str | None, Checkpoint | None]:
        weights = shelf.put("model", self.learner.save) if model else None
        try:
            return weights, shelf.put("checkpoint", self.save_checkpoint) if checkpoint else None
        except CannotWrite:
            if weights:
                shelf.store.remove(weights)
            raise

    def resume(self, shelf: Shelf, checkpoint: Checkpoint) -> None:
        with shelf.store.reading(str(checkpoint)) as folder:
            self.restore(folder)


class TorchTask:
    def __init__(self, study: Study) -> None:
        self.study = study
        self._threads = torch.get_num_threads()

    def build(self, recipe: Recipe, hardware: Hardware, weights: Path | None = None) -> Learner:
        raise NotImplementedError

    def problems(self) -> Iterator[tuple[str, str]]:
        Hardware.resolve(self.study.spec.device, self.study.spec.precision)
        return optimizer_problems(self.study.space)

    def start(self, recipe: Recipe) -> TorchRun:
        spec = self.study.spec
        hardware = Hardware.resolve(spec.device, recipe.resolved.get("precision", spec.precision))
        # The number of threads changes the order of sums, and so the last digits.
        threads = min(recipe.resolved.get("threads", self._threads), max(os.cpu_count() or 1, self._threads))
        torch.set_num_threads(threads)
        reuse_freed_memory()
        learner = self.build(recipe, hardware)
        seed_all(recipe.seed)
        watch = bool(spec.tracking.wandb and spec.tracking.wandb.watch)
        training = TorchRun(learner, recipe.settings, self.study.metric, recipe.seed, hardware, watch)
        training.facts |= {"device": str(hardware.device), "precision": hardware.precision, "threads": threads}
        return training

    def score(self, recipe: Recipe, weights: Path | None, split: str) -> dict[str, float]:
        torch.set_num_threads(self._threads)
        hardware = Hardware.resolve(self.study.spec.device, "fp32")
        learner = self.build(recipe, hardware, weights)
        with isolated(hardware.device):
            return learner.evaluate(split)
