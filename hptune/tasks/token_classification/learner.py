"""One trial's tagger. Every token is trained, and a word's tag is the one predicted for its first token."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from hptune.auto.shortlist import PROBE_ROWS
from hptune.config.space import Settings, arguments
from hptune.core.errors import TrialFailed
from hptune.core.outcomes import Outcomes, values
from hptune.core.predictions import Tagged
from hptune.models.criterion import Criterion, with_derived
from hptune.runners.loop.transformer_task import TransformerLearner
from hptune.runners.loop.user_metrics import with_user_metrics
from hptune.tasks.classification import head_order, probe
from hptune.tasks.classification.heads import Head, last_linear
from hptune.tasks.classification.spec import CLASS_LOSS
from hptune.tasks.token_classification import metrics, text
from hptune.tasks.token_classification.sampling import sample_by_tag
from hptune.tasks.token_classification.tags import TagSet, fill_gaps
from hptune.tasks.token_classification.windows import NO_WORD, Windows
from hptune.training.evaluation_batches import by_length, in_row_order, within_memory
from hptune.training.fastpath.packing import can_pack
from hptune.training.hardware import Hardware, on_device
from hptune.training.learner import Batch, Probe
from hptune.training.sequences import TokenBatch

_NO_OUTPUT = -1
"""The id of a tag that the model cannot predict, and of a token that has no target."""
_PROBE_TOKENS, _SCREENING_WORDS = 16_384, 1024


class TokenClassificationLearner(TransformerLearner):
    def __init__(
        self, task: Any, settings: Settings, hardware: Hardware, tokenizer: Any, model: Any, head: Head
    ) -> None:
        self.head, self.classes, self.shape = head, head.classes, task.data.shapes["train"]
        self._tag_set: TagSet = task.tag_set
        self._true_tags = task.true_tags
        self.criterion = self._build_criterion(task, settings)
        super().__init__(task, settings, hardware, tokenizer, model=model, loss=self.criterion)
        self._output_layer, self.divisible = last_linear(model)[1], self.criterion.is_rowwise
        self.facts |= {"loss": self.criterion.name, "outputs": len(self.classes)}
        self.facts["head"] = "pretrained" if head.is_pretrained else "random"
        if settings.get("head") == "probe":
            self.facts["head"] = "probe"
        self.facts["pipeline"] = self._pipeline_arguments()

    def _pipeline_arguments(self) -> dict[str, Any]:
        """What transformers' pipeline needs to find the entities in a text of any length."""
        options: dict[str, Any] = {}
        if self._tag_set.marks_entities:
            # `first` knows only WordPiece's words. With another tokenizer, it takes `Paris,` for one word.
            options["aggregation_strategy"] = "first" if text.is_wordpiece(self.tokenizer) else "simple"
        if self.tokenizer.is_fast:
            options["stride"] = self.tokenizer.model_max_length // 4
        return options

    def _build_criterion(self, task: Any, settings: Settings) -> Criterion:
        options, derived = arguments(settings, "loss"), dict[str, Any]()
        if smoothing := settings.get("label_smoothing"):
            derived["label_smoothing"] = smoothing
        if (class_weights := settings.get("class_weights")) == "balanced":
            counts = Counter(self._true_tags("train"))
            # An `I-` tag that no word has is still trained on the later tokens of its `B-` words.
            sizes = [counts[tag] or counts[f"B-{tag[2:]}"] or 1 for tag in self.classes]
            derived["weight"] = [counts.total() / len(sizes) / size for size in sizes]
        elif class_weights:
            derived["weight"] = [class_weights.get(tag, 1.0) for tag in self.classes]
        return Criterion(settings.get("loss") or CLASS_LOSS, with_derived(options, derived), task.study.folder)

    def _sentences(self, split: str) -> list[list[str]]:
        return self.data.splits[split]["tokens"].to_pylist()

    def _windows(self, split: str, *spacings: Callable[[list[str]], list[str]]) -> Windows:
        """The sentences take turns at the ways of spacing their words."""

        def encode() -> Windows:
            pairs = zip(itertools.cycle(spacings), self._sentences(split))
            return Windows(self.tokenizer, [spacing(words) for spacing, words in pairs])

        return cast(Windows, self.cached_tokens(encode, split, spacings))

    def inputs(self, split: str) -> Windows:
        # To most tokenizers, `Paris ,` and `Paris,` differ. A model that has seen only the first takes the comma of
        # the second for a piece of the name, so every other training sentence is spaced as people write.
        return self._windows(split, text.spaced, text.as_written) if split == "train" else self._scored(split)

    def _scored(self, split: str) -> Windows:
        """With a space between any two words, so that no token covers two of them."""
        return self._windows(split, text.spaced)

    def _ids(self, tags: list[str]) -> np.ndarray:
        ids = {tag: index for index, tag in enumerate(self.classes)}
        return np.array([ids.get(tag, _NO_OUTPUT) for tag in tags])

    @cached_property
    def _token_targets(self) -> np.ndarray:
        """For each token of the training windows."""
        windows = self.inputs("train")
        first = self._ids(self._true_tags("train"))[windows.words]
        later = self._ids([self._tag_set.continuation(tag) for tag in self.classes])[first]
        return np.where(windows.words == NO_WORD, _NO_OUTPUT, np.where(windows.is_first, first, later))

    def add_data_notices(self) -> None:
        for split in self.data.splits:
            windows, limit = self.inputs(split), self.tokenizer.model_max_length
            if long := int((np.bincount(windows.sentences) > 1).sum()):
                count = f"{long:,} of {len(windows.word_counts):,} sentences of the {split} split"
                self.notices.append(f"{count} exceed the max_length of {limit} tokens, and are read in windows.")
            if split != "train" and len(dropped := np.flatnonzero(~windows.has_tokens)):
                example = [word for words in self._sentences(split) for word in words][dropped[0]]
                count = f"The tokenizer drops {len(dropped):,} of the {split} split's words, such as {example[:20]!a}"
                self.notices.append(f"{count}. They are scored as O, unless they are inside a predicted entity.")

    def logits(self, tokens: TokenBatch, read: np.ndarray) -> Tensor:
        """At the tokens that `read` marks. It has one value for each real token of the batch."""
        with self.computing(), self.packed(self.model.base_model, tokens):
            logits = self.model(**tokens.tensors(self.device)).logits
        return self._select(logits, tokens, read).float()

    def _select(self, padded: Tensor, tokens: TokenBatch, read: np.ndarray) -> Tensor:
        return padded.flatten(0, 1).index_select(0, on_device(np.flatnonzero(tokens.real)[read], self.device))

    def _features_and_logits(self, tokens: TokenBatch, read: np.ndarray) -> list[Tensor]:
        """What the head reads and what it gives."""
        features: list[Tensor] = []
        with self._output_layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            logits = self.logits(tokens, read)
        return [self._select(features[0], tokens, read).float(), logits]

    def load(self, rows: np.ndarray, split: str = "train") -> Batch:
        windows = self.inputs("train")
        tokens, ids = windows.batch(rows), self._token_targets[windows.tokens(rows)]
        targets = torch.from_numpy(ids[ids != _NO_OUTPUT])
        weight = self.criterion.weight(targets, len(targets))
        return Batch((tokens, ids != _NO_OUTPUT, on_device(targets, self.device)), weight, len(ids))

    def loss(self, batch: Batch) -> Tensor:
        tokens, read, targets = batch.inputs
        return self.criterion(self.logits(tokens, read), targets)

    def word_logits(self, windows: Windows) -> Tensor:
        """A row for each word. It is zero for a word that has no token."""
        logits = torch.zeros(len(windows.has_tokens), len(self.classes))
        for rows in by_length(windows.lengths, self.device, len(self.classes)):
            indices = windows.tokens(rows)
            is_first = windows.is_first[indices]
            logits[windows.words[indices[is_first]]] = self.logits(windows.batch(rows), is_first).cpu()
        if not logits.isfinite().all():
            raise TrialFailed("the model's outputs became NaN or infinite")
        return logits

    def predicted_tags(self, logits: np.ndarray, windows: Windows) -> list[list[str]]:
        """Each sentence's tags, from `word_logits`."""
        tags = np.array(self.classes, dtype=object)[logits.argmax(1)]
        tags[~windows.has_tokens] = None
        return [fill_gaps(sentence) for sentence in windows.by_sentence(tags.tolist())]

    def evaluate(self, split: str) -> dict[str, float]:
        return self._score_logits(self.word_logits(self._scored(split)), split)

    def evaluate_majority(self, split: str) -> dict[str, float]:
        """The metrics of giving every word the frequencies of the tags in the training split."""
        counts = np.bincount(self._ids(self._true_tags("train")), minlength=len(self.classes))
        logits = torch.from_numpy(counts).clamp(min=0.5).log()
        return self._score_logits(logits.expand(len(self._true_tags(split)), -1), split)

    def _score_logits(self, logits: Tensor, split: str) -> dict[str, float]:
        """The loss is a mean over words, and not over tokens, so that models with different tokenizers compare."""
        result = self.compute_metrics(logits.double().numpy(), split)
        windows, ids = self._scored(split), self._ids(self._true_tags(split))
        has_loss = windows.has_tokens & (ids != _NO_OUTPUT)
        logits, targets = logits[has_loss].to(self.device), on_device(ids[has_loss], self.device)
        if self.thorough and (word_losses := self.criterion.by_row(logits, targets)) is not None:
            table = np.zeros((len(ids), 2))
            table[has_loss] = word_losses
            self.outcomes["loss"] = Outcomes("ratio", np.array([part.sum(0) for part in windows.by_sentence(table)]))
        return {"loss": self.criterion(logits, targets).item(), **result}

    def compute_metrics(self, logits: np.ndarray, split: str) -> dict[str, float]:
        windows = self._scored(split)
        predictions, targets = self.predicted_tags(logits, windows), windows.by_sentence(self._true_tags(split))
        self._last_tags = predictions, targets
        self.outcomes = metrics.entity_metrics(predictions, targets) if self._tag_set.marks_entities else {}
        self.outcomes["token_accuracy"] = metrics.token_accuracy(predictions, targets)
        if not self.study.user_metrics:
            return values(self.outcomes)
        probabilities, ids = special.softmax(logits, 1), self._ids(self._true_tags(split))
        known = windows.has_tokens & (ids != _NO_OUTPUT)
        update = [torch.from_numpy(probabilities[known]), torch.from_numpy(ids[known])]
        available = {"predictions": predictions, "targets": targets}
        available |= {"probabilities": windows.by_sentence(probabilities), "tokens": self._sentences(split)}
        return with_user_metrics(
            self.study, values(self.outcomes), {**available, "classes": list(self.classes)}, lambda _: [update]
        )

    def predictions(self, split: str) -> Tagged:
        predicted, true = ([self._tag_set.spans(tags) for tags in sentences] for sentences in self._last_tags)
        return Tagged(predicted, true)

    def _probe_data(self, rows: np.ndarray, chosen: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """The features, the logits and the one-hot targets of the `chosen` tokens of these training windows."""
        windows = self.inputs("train")
        is_chosen = np.zeros(len(windows.words), bool)
        is_chosen[chosen] = True
        features, logits, order = [], [], []
        for batch in by_length(windows.lengths[rows], self.device):
            indices = windows.tokens(rows[batch])
            batch_features, batch_logits = self._features_and_logits(windows.batch(rows[batch]), is_chosen[indices])
            features.append(batch_features.float().cpu())
            logits.append(batch_logits.cpu())
            order.append(indices[is_chosen[indices]])
        targets = nn.functional.one_hot(torch.from_numpy(self._token_targets[is_chosen]), len(self.classes))
        return in_row_order(features, order), in_row_order(logits, order), targets.float()

    def fit_probe(self) -> dict[str, Tensor]:
        """The head's weights, fitted to the frozen features. A pretrained head is corrected, and not replaced."""
        windows, layer, kept = self.inputs("train"), self._output_layer, float(self.head.is_pretrained)
        rows = np.sort(np.random.default_rng(0).permutation(len(windows))[:PROBE_ROWS])
        tokens = windows.tokens(rows)
        tokens = tokens[self._token_targets[tokens] != _NO_OUTPUT]
        sample, weights = sample_by_tag(self._token_targets[tokens], _PROBE_TOKENS)
        with self.evaluating(), self.hardware.approximating():
            features, logits, targets = within_memory(lambda: self._probe_data(rows, tokens[sample]))
        row_weights, has_bias = torch.from_numpy(weights).float(), layer.bias is not None
        weight, bias = probe.fit_probe(features, kept * logits, targets, row_weights, probe.cross_entropy, has_bias)
        fitted = {"weight": weight, "bias": bias}
        return {name: fitted[name] + kept * old.cpu() for name, old in layer.state_dict().items()}

    def match_head(self) -> list[int]:
        """The output of the pretrained head that predicts each tag."""
        windows = self.inputs("train")
        first = np.flatnonzero(windows.is_first)
        chosen = first[head_order.sample(self._token_targets[first])]
        rows = np.unique(windows.lengths.cumsum().searchsorted(chosen, "right"))
        with self.evaluating():
            _, logits, targets = within_memory(lambda: self._probe_data(rows, chosen))
        return head_order.best_order(logits.softmax(1), targets)

    def screening_score(self) -> float:
        """The share of the tags' variance that a ridge regression on the frozen features predicts.

        It reads the first tokens of the same words, whatever the tokenizer.
        """
        windows = self.inputs("train")
        words, _ = sample_by_tag(self._ids(self._true_tags("train")), _SCREENING_WORDS)
        is_chosen = windows.is_first & np.isin(windows.words, words)
        features, _, targets = self._probe_data(np.arange(len(windows)), np.flatnonzero(is_chosen))
        return probe.explained_variance(features, targets.double())

    def fast_path_probe(self) -> Probe | None:
        if not can_pack(self.model.base_model):
            return None
        tokens = self.inputs("validation").sample()
        return self.probe_of(lambda: self._features_and_logits(tokens, np.ones(tokens.lengths.sum(), bool)))

    def projection_labels(self, count: int) -> dict[str, list[Any]]:
        return self.data.written("validation", self.inputs("validation").sentences[:count]).to_pydict()
