"""The classification task: builds a learner for each trial, and fits its probe."""

from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification

from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.core.errors import InputError, TrialFailed, one_line
from hptune.core.protocols import RunConfig
from hptune.data.dataset import Dataset
from hptune.models.pretrained import set_padding_side
from hptune.runners.loop.loop_task import Check
from hptune.runners.loop.transformer_task import TransformerTask
from hptune.tasks.classification import head_order, score_scale
from hptune.tasks.classification.heads import LINEAR, Head, attach_head, last_linear
from hptune.tasks.classification.learner import ClassificationLearner
from hptune.tasks.classification.spec import RANKING_METRICS
from hptune.training.fastpath import frozen
from hptune.training.hardware import Hardware

_PROBE_SCALE = 0.3
"""A probe is so sure of its training rows that the layers below would get little gradient, so it is scaled down."""


def _separate_pairs(tokenizer: Any) -> None:
    """GPT-2's tokenizer runs the two texts of a pair together. This puts its end token between them."""
    if not tokenizer.num_special_tokens_to_add(pair=True) and (end := tokenizer.eos_token):
        template = TemplateProcessing("$A", ["$A", end, "$B"], [(end, tokenizer.eos_token_id)])
        tokenizer.backend_tokenizer.post_processor = template


class ClassificationTask(TransformerTask):
    def __init__(self, study: Study, data: Dataset) -> None:
        super().__init__(study, data)
        self._probes: dict[Hashable, dict[Hashable, dict[str, torch.Tensor]]] = {}
        """The fitted heads: by what they are fitted to, and then by what changes only their last digits."""
        self._head_orders: dict[Hashable, list[int]] = {}

    def checks(self) -> Iterator[Check]:
        yield from super().checks()
        yield self.build_for_check, (case for case in self.study.space.cases("loss") if "loss" in case)
        yield self.build_for_check, (case for case in self.study.space.cases("pooling", "model") if "pooling" in case)
        if self.study.user_metrics or self.study.compares_by(*RANKING_METRICS):
            yield self._check_metrics, [self.study.space.defaults()]

    def prediction_count(self, split: str) -> int:
        """How many rows of logits the metrics of this split are computed from."""
        return len(self.data.splits[split])

    def _check_metrics(self, settings: Settings) -> None:
        learner = self.build_for_check(settings)
        place, metric = self.study.document.place("metric"), self.study.compares_by(*RANKING_METRICS)
        for split in list(self.data.splits)[1:]:
            logits = np.random.default_rng(0).normal(size=(self.prediction_count(split), learner.facts["outputs"]))
            try:
                result = learner.compute_metrics(logits, split)
            except InputError:
                raise
            except TrialFailed as error:
                raise InputError(str(error)) from None
            except Exception as error:
                names = " or ".join(self.study.user_metrics.values())
                raise InputError(f"{names} raised {one_line(error)} on this data.", "Fix that.", place=place) from error
            if metric and metric not in result:
                cause = f"no first text of the {split} split has both a relevant and an irrelevant row"
                raise InputError(f"{cause}, so {metric} has nothing to rank.", "Use average_precision.", place=place)

    def build(self, config: RunConfig, hardware: Hardware, weights: Path | None = None) -> ClassificationLearner:
        return ClassificationLearner(self, config.settings, hardware, *self.load_classifier(config, weights))

    def load_classifier(self, config: RunConfig, weights: Path | None) -> tuple[Any, Any, Head]:
        """The tokenizer, and the model with a head for this data."""
        model, tokenizer, missing = self.load_pretrained(AutoModelForSequenceClassification, config, weights)
        # A model that also reads images looks for it in the config of its text part.
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        # XLNet's head reads the last position whatever the mask says, so that must never be padding.
        if getattr(getattr(model, "sequence_summary", None), "summary_type", None) == "last":
            set_padding_side(tokenizer, "left")
        if len(self.data.shapes["train"].texts) == 2 and not weights:
            _separate_pairs(tokenizer)
        scores = score_scale.scores_of_head(model.config)
        head = attach_head(model, missing, self.data, config.settings, weights.name if weights else None)
        if not weights or model.config.problem_type != LINEAR:
            score_scale.set_output_range(model.config, self.data.score_range)
        if not weights:
            score_scale.describe_targets(model.config, self.data)
        if not weights and self.study.revision > 1:
            score_scale.fit_head_to_scale(model, scores if head.is_pretrained else None)
        return tokenizer, model, head

    def initialize(self, learner: Any, config: RunConfig) -> None:
        model, head = learner.model, last_linear(learner.model)[1]
        inputs = (*map(config.settings.get, ("model", "max_length", "pooling")), model.config.problem_type)
        if (names := learner.head.unmatched) and self.study.revision > 1:
            order = self._head_orders[inputs] = self._head_orders.get(inputs) or learner.match_head()
            head_order.reorder(head, order)
            learner.notices.append(head_order.notice(config.settings["model"], learner.classes, names, order))
        if config.settings.get("head") != "probe":
            return
        # Without mean pooling, the features may pass through a layer that the seed initializes.
        fitted = self._probes.setdefault((*inputs, None if learner.head.reads_mean else config.seed), {})
        rounding: Hashable = learner.hardware, frozen.cache_of(model.base_model), torch.get_num_threads()
        if fitted and not config.trains:
            rounding = next(iter(fitted))
        if rounding not in fitted:
            fitted[rounding] = learner.fit_probe()
        fine_tunes = config.trains and config.settings["epochs"] > 0
        scale = _PROBE_SCALE if fine_tunes and learner.shape.labels == "class" and learner.classes else 1.0
        head.load_state_dict({name: scale * weights for name, weights in fitted[rounding].items()})
