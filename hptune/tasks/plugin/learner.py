"""Runs a user's task class on the shared training loop."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.core.errors import InputError, TrialFailed
from hptune.core.protocols import RunConfig
from hptune.core.user_code import load_object
from hptune.data.dataset import Dataset
from hptune.runners.loop.loop_task import Check, LoopTask
from hptune.runners.loop.user_metrics import check_user_metrics, with_user_metrics
from hptune.runners.user_calls import as_metrics, work_in
from hptune.tasks.torch.weights import load_weights, read_description, save_module
from hptune.training import batching
from hptune.training.hardware import Hardware
from hptune.training.learner import Batch, Learner
from hptune.training.randomness import seed_all


class PluginTask(LoopTask):
    def __init__(self, study: Study, data: Dataset) -> None:
        super().__init__(study, data)
        work_in(study.folder)
        self._task_class = load_object(study.spec.task, study.folder)

    def checks(self) -> Iterator[Check]:
        check_user_metrics(self.study, ("model", "rows"))
        return super().checks()

    def rows(self, split: str, indices: np.ndarray | None = None) -> dict[str, list[Any]]:
        rows = self.data.written(split, slice(None) if indices is None else indices).to_pydict()
        if "score" in rows and self.data.score_range:
            low, high = self.data.score_range
            rows["score"] = [(score - low) / (high - low) for score in rows["score"]]
        return rows

    def build(self, config: RunConfig, hardware: Hardware, weights: Path | None = None) -> "PluginLearner":
        settings = dict(config.settings)
        if weights:
            saved = read_description(weights).get("params", {})
            settings |= {name: value for name, value in saved.items() if self.study.space.varies(name)}
        seed_all(config.seed)
        plugin = self._task_class()
        if not isinstance(model := plugin.build(dict(settings), self.rows("train")), nn.Module):
            raise InputError(f"build gives {type(model).__name__}.", "Return an nn.Module.", place=self.study.spec.task)
        load_weights(model, weights, settings, self.study.folder)
        return PluginLearner(self, plugin, settings, hardware, model)


class PluginLearner(Learner):
    def __init__(self, task: PluginTask, plugin: Any, settings: Settings, hardware: Hardware, model: nn.Module):
        super().__init__(nn.ModuleDict({"model": model}), hardware)
        self._task, self._plugin, self._settings, self.model = task, plugin, settings, model
        self.stateful = {"task": plugin}

    def batches(self, generator: np.random.Generator) -> list[np.ndarray]:
        return batching.shuffled(len(self._task.data.splits["train"]), self._settings["batch_size"], generator)

    def load(self, rows: np.ndarray, split: str = "train") -> Batch:
        columns = self._task.rows(split, rows)
        return Batch(columns, float(self._plugin.weight(columns)) if hasattr(self._plugin, "weight") else len(rows))

    def loss(self, batch: Batch) -> Tensor:
        with self.computing():
            loss = self._plugin.loss(self.model, batch.inputs)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            raise TrialFailed(f"{self._task.study.spec.task} must give a tensor with one number as its loss")
        return loss.reshape(()).float()

    def evaluate(self, split: str) -> dict[str, float]:
        study, rows = self._task.study, self._task.rows(split)
        result, main = self._plugin.evaluate(self.model, rows), study.metric.name
        if study.metric.function or not isinstance(result, Mapping):
            main = next(iter(study.task.metrics(self._task.data.traits)))
        metrics = as_metrics(result, main, study.spec.task)
        metrics = with_user_metrics(study, metrics, {"model": self.model, "rows": rows})
        return as_metrics(metrics, study.metric.name, study.spec.task)

    def predictor(self, row: int) -> Callable[[], object]:
        batch = self.load(np.array([row]), "validation")
        return lambda: self.loss(batch)

    def save(self, folder: Path) -> None:
        save_module(self.model, folder, {"params": self._task.study.secrets.settings(self._settings)})
        if hasattr(self._plugin, "save"):
            self._plugin.save(self.model, folder)
