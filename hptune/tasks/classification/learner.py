"""One trial's classifier: a class, several labels or a number for a text or a pair."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from hptune.auto.shortlist import PROBE_ROWS
from hptune.config.space import Settings, arguments
from hptune.core.errors import TrialFailed
from hptune.core.outcomes import Outcomes, values
from hptune.core.predictions import Classified, Numbers, Predictions
from hptune.core.user_code import is_reference
from hptune.data.labels import class_counts, distinct_cells
from hptune.models import mean_pooling
from hptune.models.criterion import Criterion, with_derived
from hptune.runners.loop.transformer_task import TransformerLearner, TransformerTask
from hptune.runners.loop.user_metrics import with_user_metrics
from hptune.tasks.classification import head_order, metrics, probe, score_scale
from hptune.tasks.classification.heads import LINEAR, SIGMOID, SOFTMAX, Head, head_tokens, last_linear, last_tokens
from hptune.tasks.classification.saving import as_saved
from hptune.tasks.classification.spec import BINARY_LOSS, losses_for, yes_or_no
from hptune.training.evaluation_batches import by_length, in_row_order, within_memory
from hptune.training.fastpath.packing import can_pack
from hptune.training.hardware import Hardware, on_device
from hptune.training.learner import Batch, Probe
from hptune.training.sequences import Sequences, TokenBatch

_METRICS_THAT_BALANCE_CLASSES = ("macro_f1", "matthews")
_PROBE_LOSSES = {SOFTMAX: probe.cross_entropy, SIGMOID: probe.binary_cross_entropy, LINEAR: probe.squared_error}


class ClassificationLearner(TransformerLearner):
    def __init__(
        self, task: Any, settings: Settings, hardware: Hardware, tokenizer: Any, model: Any, head: Head, **heads: Any
    ) -> None:
        self.head, self.classes = head, head.classes
        self.shape, self._activation = task.data.shapes["train"], model.config.problem_type
        self.criterion = self._build_criterion(task, settings)
        super().__init__(task, settings, hardware, tokenizer, model=model, loss=self.criterion, **heads)
        self._output_layer = last_linear(model)[1]
        self._factor, self._shift = 1.0, 0.0
        """From a regression's outputs to the scale of its loss."""
        if self._activation == LINEAR:
            outputs = score_scale.output_range(model.config)
            self._factor, self._shift = score_scale.conversion(outputs, self.data.score_range)
        self.divisible = self.criterion.is_rowwise
        self._targets = {split: self._encode_targets(split) for split in self.data.splits}
        self.facts |= {"loss": self.criterion.name, "outputs": model.config.num_labels}
        self.facts["head"] = "pretrained" if head.is_pretrained else "random"
        if settings.get("head") == "probe":
            self.facts |= {"head": "probe", "mean_pooling": head.reads_mean}

    def _build_criterion(self, task: TransformerTask, settings: Settings) -> Criterion:
        name, options = settings.get("loss"), arguments(settings, "loss")
        sigmoid, multilabel = self._activation == SIGMOID, self.shape.labels == "set"
        # Saved weights may have another kind of head than these settings would give.
        if not name or not (is_reference(name) or multilabel or (name == BINARY_LOSS) == sigmoid):
            name, options = BINARY_LOSS if sigmoid else losses_for(self.shape, self.classes)[0], {}
        derived: dict[str, Any] = {}
        if self._activation == SOFTMAX and settings.get("label_smoothing"):
            derived["label_smoothing"] = settings["label_smoothing"]
        if class_weights := settings.get("class_weights"):
            if class_weights == "balanced":
                rows = task.data.splits["train"]
                count_of = class_counts(rows, self.shape)
                counts = np.array([max(1, count_of[label]) for label in self.classes])
                weights = (len(rows) - counts).clip(1) / counts if multilabel else len(rows) / len(counts) / counts
            else:
                weights = np.array([class_weights.get(label, 1.0) for label in self.classes])
            if sigmoid and not multilabel:
                weights = weights[1:] / weights[0]
            derived["pos_weight" if sigmoid else "weight"] = weights.tolist()
        return Criterion(name, with_derived(options, derived), task.study.folder)

    def _encode_targets(self, split: str) -> np.ndarray:
        """Scores, class ids, or a multi-hot row for each text. Classes that the model lacks get the highest ids."""
        if self.shape.target == "score":
            return self.data.scores(split)
        rows = self.data.splits[split]
        labels = dict.fromkeys([*self.classes, *class_counts(rows, self.shape)])
        ids = {label: index for index, label in enumerate(labels)}
        cells, indices = distinct_cells(rows["label"].to_pylist())
        if self.shape.labels == "class":
            return np.array([ids[cell] for cell in cells])[indices]
        multi_hot = np.zeros((len(cells), len(ids)), dtype=np.int8)
        for index, cell in enumerate(cells):
            multi_hot[index, [ids[label] for label in cell]] = 1
        return multi_hot[indices]

    def encode(self, split: str) -> Sequences:
        return self.tokenize(split, self.shape.texts, partial(self.tokenizer, truncation=True))

    def add_data_notices(self) -> None:
        super().add_data_notices()
        if self.data.score_range and self.study.revision == 1:
            self.notices.append("This study began before version 0.3.0, so its mse and mae stay on a scale of 0 to 1.")

    def _hard_targets(self, targets: np.ndarray) -> Tensor:
        if self._activation == SOFTMAX:
            return torch.tensor(targets, dtype=torch.long)
        tensor = torch.tensor(targets, dtype=torch.float32)
        return tensor[:, : len(self.classes)] if tensor.ndim == 2 else tensor[:, None]

    def _loss_targets(self, targets: np.ndarray) -> Tensor:
        """The cross-entropy loss smooths its targets itself."""
        tensor, smoothing = self._hard_targets(targets), self.settings.get("label_smoothing")
        return tensor * (1 - smoothing) + smoothing / 2 if smoothing and self._activation != SOFTMAX else tensor

    def load(self, rows: np.ndarray, split: str = "train") -> Batch:
        tokens, targets = self.inputs(split).batch(rows), self._loss_targets(self._targets[split][rows])
        weight = self.criterion.weight(targets, len(rows))
        return Batch((tokens, on_device(targets, self.device)), weight, int(tokens.lengths.sum()))

    def pooled_tokens(self, tokens: TokenBatch) -> np.ndarray | None:
        return tokens.real if self.head.reads_mean else head_tokens(self.model.config, tokens)

    def _model_inputs(self, tokens: TokenBatch) -> dict[str, Tensor]:
        return (tokens.left_padded() if self.tokenizer.padding_side == "left" else tokens).tensors(self.device)

    def logits(self, tokens: TokenBatch) -> Tensor:
        outputs = self._outputs(tokens)
        return outputs * self._factor + self._shift if self._activation == LINEAR else outputs

    def _outputs(self, tokens: TokenBatch) -> Tensor:
        backbone, inputs = self.model.base_model, self._model_inputs(tokens)
        if not self.head.reads_mean:
            with self.computing(), self.packed(backbone, tokens, self.pooled_tokens(tokens)):
                return self.model(**inputs).logits.float()
        with self.computing(), self.packed(backbone, tokens):
            hidden = backbone(**inputs).last_hidden_state
        return self._output_layer(mean_pooling.pool(hidden.float(), inputs["attention_mask"]))

    def _features_and_logits(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """What the head reads and gives for these training rows. A new head counts as giving zeros."""
        sequences, features, logits = self.inputs("train"), list[Tensor](), []
        batches = list(by_length(sequences.lengths[rows], self.device))
        with self._output_layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            for batch in batches:
                logits.append(self.logits(tokens := sequences.batch(rows[batch])))
                if features[-1].ndim == 3:
                    features[-1] = features[-1][on_device(last_tokens(self.model.config, tokens), self.device)]
        offsets = in_row_order(logits, batches).cpu()
        if not self.head.is_pretrained:
            offsets = torch.full_like(offsets, self._shift)
        return in_row_order(features, batches).float().cpu(), offsets

    def _probe_targets(self, rows: np.ndarray) -> Tensor:
        targets = self._hard_targets(self._targets["train"][rows])
        return nn.functional.one_hot(targets, len(self.classes)).float() if self._activation == SOFTMAX else targets

    def fit_probe(self) -> dict[str, Tensor]:
        """The head's weights, fitted to the frozen features. A pretrained head is corrected, and not replaced."""
        rows = np.sort(np.random.default_rng(0).permutation(len(self._targets["train"]))[:PROBE_ROWS])
        with self.evaluating(), self.hardware.approximating():
            features, offsets = within_memory(partial(self._features_and_logits, rows))
        targets, layer, row_weights = self._probe_targets(rows), self._output_layer, torch.ones(len(rows))
        if self._activation == SOFTMAX and self.study.metric.name in _METRICS_THAT_BALANCE_CLASSES:
            row_weights = 1 / (targets @ targets.sum(0))
            row_weights /= row_weights.mean()
        loss = _PROBE_LOSSES[self._activation]
        weight, bias = probe.fit_probe(features, offsets, targets, row_weights, loss, layer.bias is not None)
        fitted, kept = {"weight": weight, "bias": bias}, float(self.head.is_pretrained)
        return {name: fitted[name] + kept * old.cpu() for name, old in layer.state_dict().items()}

    def match_head(self) -> list[int]:
        """The output of the pretrained head that predicts each class."""
        rows = head_order.sample(self._targets["train"])
        with self.evaluating():
            _, logits = within_memory(partial(self._features_and_logits, rows))
        targets = self._probe_targets(rows)
        if logits.shape[1] < len(self.classes):
            return head_order.best_order(torch.hstack([-logits, logits]), torch.hstack([1 - targets, targets]))
        return head_order.best_order(logits.softmax(1) if self._activation == SOFTMAX else logits.sigmoid(), targets)

    def screening_score(self) -> float:
        """The share of the targets' variance that a ridge regression on the frozen features predicts."""
        rows = np.arange(len(self._targets["train"]))
        return probe.explained_variance(self._features_and_logits(rows)[0], self._probe_targets(rows).double())

    def logits_and_backbone_output(self, tokens: TokenBatch) -> tuple[Tensor, Any]:
        outputs: list[Any] = []
        with self.model.base_model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            return self.logits(tokens), outputs[0]

    def fast_path_probe(self) -> Probe | None:
        if not can_pack(self.model.base_model):
            return None
        tokens = self.inputs("validation").sample()

        def outputs() -> list[Tensor]:
            logits, backbone_output = self.logits_and_backbone_output(tokens)
            # An untrained head may hide a difference in the hidden states.
            return [logits, backbone_output.last_hidden_state[self.pooled_tokens(tokens)]]

        return self.probe_of(outputs)

    def loss(self, batch: Batch) -> Tensor:
        tokens, targets = batch.inputs
        return self.criterion(self.logits(tokens), targets)

    def evaluate(self, split: str) -> dict[str, float]:
        tokens = self.inputs(split)
        batches = list(by_length(tokens.lengths, self.device))
        logits = in_row_order([self.logits(tokens.batch(rows)) for rows in batches], batches)
        if not logits.isfinite().all():
            raise TrialFailed("the model's outputs became NaN or infinite")
        return self._score_logits(logits, split)

    def _score_logits(self, logits: Tensor, split: str) -> dict[str, float]:
        result, targets = self.compute_metrics(logits.cpu().double().numpy(), split), self._targets[split]
        if self.classes and targets.ndim == 1:
            # A class that the model has no output for has no loss.
            has_output = targets < len(self.classes)
            logits, targets = logits[torch.from_numpy(has_output)], targets[has_output]
        loss_targets = self._loss_targets(targets).to(self.device)
        if self.thorough and (row_losses := self.criterion.by_row(logits, loss_targets)) is not None:
            self.outcomes[next(iter(self.terms), "loss")] = Outcomes("ratio", row_losses)
        return {"loss": self.criterion(logits, loss_targets).item(), **result}

    def evaluate_majority(self, split: str) -> dict[str, float]:
        """The metrics of giving every row the frequencies of the classes in the training split."""
        targets = self._hard_targets(self._targets["train"]).double()
        if self._activation == SOFTMAX:
            logits = targets.long().bincount(minlength=len(self.classes)).clamp(min=0.5).double().log()
        else:
            logits = targets.mean(0).logit(eps=1e-6)
        return self._score_logits(logits.float().expand(len(self._targets[split]), -1).to(self.device), split)

    def compute_metrics(self, logits: np.ndarray, split: str) -> dict[str, float]:
        rows, targets, names = self.data.splits[split], self._targets[split], np.array(self.classes, dtype=object)
        probabilities = special.softmax(logits, 1) if self._activation == SOFTMAX else special.expit(logits)
        positive = None  # For a yes-or-no label: the probability of yes, and whether yes is right.
        if not self.classes:
            probabilities = (probabilities if self._activation == SIGMOID else logits)[:, 0]
            self._predicted: Predictions = Numbers(probabilities)
            if self.study.revision > 1:
                factor, shift = score_scale.conversion(self.data.score_range, None)
                probabilities, targets = probabilities * factor + shift, rows["score"].to_numpy()
            self.outcomes = metrics.regression_metrics(probabilities, targets)
            predictions, labels = probabilities.tolist(), targets.tolist()
        elif self.shape.labels == "set":
            self.outcomes = metrics.multilabel_metrics(logits > 0, targets)
            predictions = [names[mask].tolist() for mask in logits > 0]
            labels = rows["label"].to_pylist()
        else:
            if self._activation == SIGMOID:
                logits = np.hstack([np.zeros_like(logits), logits])
                probabilities = np.hstack([1 - probabilities, probabilities])
            self.outcomes = metrics.class_metrics(logits.argmax(1), targets)
            predictions, labels = names[logits.argmax(1)].tolist(), rows["label"].to_pylist()
            if self.study.user_metrics and all(map(str.isdecimal, {*self.classes, *labels})):
                predictions, labels = list(map(int, predictions)), list(map(int, labels))
            if yes_or_no(self.data.classes):
                no, yes = map(self.classes.index, self.data.classes)
                positive = probabilities[:, yes], (targets == yes).astype(np.int64)
                queries = rows[self.shape.texts[0]] if len(self.shape.texts) == 2 else None
                self.outcomes |= metrics.ranking_metrics(logits[:, yes] - logits[:, no], targets == yes, queries)
        if self.classes:
            self._predicted = Classified(self.classes, probabilities)
        if not self.study.user_metrics:
            return values(self.outcomes)

        def updates(metric: Any) -> list[list[Tensor]]:
            arrays = positive if positive and "Multiclass" not in repr(metric) else (probabilities, targets)
            return [[torch.tensor(array) for array in arrays]]

        available = {"predictions": predictions, "targets": labels}
        available["probabilities"] = positive[0] if positive else probabilities
        available |= {"classes": list(self.classes), "rows": rows.to_pydict()}
        return with_user_metrics(self.study, values(self.outcomes), available, updates)

    def predictions(self, split: str) -> Predictions:
        return self._predicted

    def as_exported(self) -> AbstractContextManager[None]:
        return mean_pooling.folded(self.model) if self.head.reads_mean else nullcontext()

    def save(self, folder: Path) -> None:
        with as_saved(self.model, self.head.reads_mean):
            super().save(folder)
