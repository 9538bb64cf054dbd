"""One trial's embedding model and loss, as the training loop sees them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.evaluation import BaseEvaluator
from sentence_transformers.base.losses import column_merging_disabled
from torch import Tensor, nn

from hptune.config import embedding_losses
from hptune.config.code import load_object
from hptune.config.errors import InputError
from hptune.config.study import Study
from hptune.data.dataset import Dataset
from hptune.tasks.embedding.evaluation import split_metrics
from hptune.tasks.embedding.forward import FastForward
from hptune.tasks.embedding.texts import Texts, targets
from hptune.tasks.embedding.tokens import numbered
from hptune.tasks.results import as_metrics
from hptune.training import batching
from hptune.training.events import TrialFailed
from hptune.training.hardware import FastInference

_LOSS_FILE = "loss_weights.pt"


class EmbeddingLearner:
    def __init__(
        self,
        study: Study,
        data: Dataset,
        texts: Texts,
        settings: Mapping[str, Any],
        model: SentenceTransformer,
        criterion: nn.Module,
        forward: FastForward,
    ) -> None:
        self._study, self._data, self._texts, self._forward = study, data, texts, forward
        self._batch_size: int = settings["batch_size"]
        self._device = forward.hardware.device
        self._targets = {split: targets(data, split) for split in data.splits}
        self.model, self.criterion = model, criterion
        self.module: nn.Module = nn.ModuleDict({"model": model, "loss": criterion}).to(self._device)
        shape = data.shapes["train"].name
        names = list(embedding_losses.chain(settings, shape).values())
        self._losses = [embedding_losses.facts(name, shape) for name in names]
        self.facts: dict[str, Any] = {"loss": names, "forward": forward.path, "max_length": model.max_seq_length}
        self.notices: list[str] = []
        self._set_training(True)

    def _set_training(self, training: bool) -> None:
        self.module.train(training)
        for module in self.criterion.modules():
            if isinstance(guide := getattr(module, "guide", None), nn.Module):
                guide.eval()

    def batches(self, generator: np.random.Generator, split: str = "train") -> list[np.ndarray]:
        rows, roles, target = self._data.splits[split], self._data.shapes[split].texts, self._targets[split]
        style = self._losses[-1].batches
        if style == "shuffled":
            return batching.shuffled(len(rows), self._batch_size, generator)
        if style == "by_class":
            assert target is not None
            planned = batching.by_class(target, self._batch_size, generator)
            # Without a positive and a negative for some text, a batch holds no triplet.
            usable = [batch for batch in planned if 1 < len(np.unique(target[batch])) < len(batch)]
        else:
            more = self._data.also_relevant.columns if self._data.also_relevant else []
            _, numbers = numbered([*(rows[role] for role in roles), *more])
            planned = batching.distinct(numbers[: len(roles)], self._batch_size, generator, numbers[len(roles) :])
            usable = [batch for batch in planned if len(batch) > 1 or "negative" in roles]
        if not usable:
            raise TrialFailed(f"no batch of the {split} split gives any row a negative; add rows with other texts")
        if split == "train":
            self._note_batches(usable, len(rows))
        return usable

    def _note_batches(self, batches: list[np.ndarray], rows: int) -> None:
        used, largest = sum(map(len, batches)), max(map(len, batches))
        if "largest_batch" in self.facts:
            return
        self.facts |= {"rows_in_first_epoch": used, "largest_batch": largest}
        if used < 0.95 * rows:
            self.notices.append(
                f"{rows - used} of {rows} training rows sit an epoch out: no batch has a negative for them."
            )
        if largest < min(self._batch_size, rows):
            self.notices.append(
                f"So many texts repeat that no batch holds over {largest} rows, whatever the batch_size."
            )

    def weight(self, batch: np.ndarray) -> float:
        return len(batch)

    def loss(self, batch: np.ndarray, split: str = "train") -> Tensor:
        columns = [self._texts.column(self.model, split, role) for role in self._data.shapes[split].texts]
        features = [column.tokens.features(self.model, column.ids[batch], self._device) for column in columns]
        labels = None
        if (target := self._targets[split]) is not None:
            labels = torch.tensor(target[batch], dtype=torch.float32 if target.dtype.kind == "f" else torch.long)
            labels = labels.to(self._device)
        if all(loss.one_pass for loss in self._losses):
            self._forward.prefetch(features)
            with column_merging_disabled():
                loss = self.criterion(features, labels)
        else:
            loss = self.criterion(features, labels)
        # A loss may name its terms, which the stock trainer adds up too.
        return torch.stack(list(loss.values())).sum() if isinstance(loss, dict) else loss

    def evaluate(self, split: str) -> dict[str, float]:
        metric = self._study.metric
        self._set_training(False)
        with torch.no_grad():
            with FastInference():
                result = split_metrics(self.model, self._data, self._texts, split, metric.name)
            if metric.function:
                result |= as_metrics(self._own_metric(metric.function, split), metric.name, metric.function)
            elif metric.name == "loss":
                batches = self.batches(np.random.default_rng(0), split)
                losses = [self.loss(batch, split).item() for batch in batches]
                result["loss"] = float(np.average(losses, weights=list(map(len, batches))))
        self._set_training(True)
        return result

    def _own_metric(self, reference: str, split: str) -> Any:
        own = load_object(reference, self._study.folder)
        if not isinstance(own, BaseEvaluator):
            own = own(self.model, self._data.splits[split].to_pydict())
        elif split != "validation":
            raise InputError(f"{reference} brings its own data, so it cannot score the {split} split. Use validation.")
        if not isinstance(own, BaseEvaluator):
            return own
        scores = own(self.model)
        return {**scores, self._study.metric.name: scores[own.primary_metric]} if isinstance(scores, dict) else scores

    def _loss_weights(self) -> dict[str, Tensor]:
        named = self.module.named_parameters()
        return {name: weight for name, weight in named if name.startswith("loss.") and weight.requires_grad}

    def save(self, folder: Path) -> None:
        self.model.save(str(folder), create_model_card=False)
        # The model does not need them, but the validation loss of these weights does.
        if self._study.metric.name == "loss" and (weights := self._loss_weights()):
            torch.save({name: weight.detach() for name, weight in weights.items()}, folder / _LOSS_FILE)

    def load_loss_weights(self, folder: Path) -> None:
        if (folder / _LOSS_FILE).exists():
            self.module.load_state_dict(torch.load(folder / _LOSS_FILE, weights_only=True), strict=False)
