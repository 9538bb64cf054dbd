"""The seq2seq task's columns, parameters and metrics."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from hptune.config.space import Space
from hptune.core.errors import BadParameter
from hptune.core.metrics import Direction, Metric
from hptune.data.shapes import DataTraits, Shape
from hptune.models.text_generation.parameters import GENERATION_PARAMETERS, TEXT_METRICS, postprocess_problems
from hptune.tasks.base import LOOP_COMPONENTS, TaskSpec, TokenLengths, TokenLimits
from hptune.tasks.seq2seq.card import card_example
from hptune.training.parameters import LOOP_PARAMETERS, MODEL, TRANSFORMER_PARAMETERS, Problems, token_limit

if TYPE_CHECKING:
    from hptune.models.truncation import TokenCounter

TARGET_LIMIT = 512


class Seq2Seq(TaskSpec):
    def metrics(self, data: DataTraits) -> Mapping[str, Direction]:
        return {**dict.fromkeys(TEXT_METRICS, "maximize"), "loss": "minimize"}

    def problems(self, space: Space, data: DataTraits, metric: Metric) -> Problems:
        yield from super().problems(space, data, metric)
        yield from postprocess_problems(space, metric)
        for settings in space.cases("generation"):
            if {"generation.max_length", "generation.max_new_tokens"} <= settings.keys():
                cause = "and generation.max_new_tokens both limit the text."
                yield BadParameter("generation.max_length", cause, "Keep one.")


class _SourceAndTargetLimits(TokenLimits):
    def lengths(self, counter: "TokenCounter", texts: Mapping[str, list[str]]) -> TokenLengths:
        return {"max_length": counter.lengths(texts["source"]), "max_target_length": counter.lengths(texts["target"])}


SEQ2SEQ = Seq2Seq(
    name="seq2seq",
    implementation="hptune.tasks.seq2seq.learner:Seq2SeqTask",
    predictor="hptune.tasks.seq2seq.predictor:Seq2SeqPredictor",
    card_example=card_example,
    shapes=(Shape("sources and targets", ("source", "target")),),
    parameters={
        "model": MODEL.with_default("google-t5/t5-small"),
        **LOOP_PARAMETERS,
        "lr": LOOP_PARAMETERS["lr"].with_default(1e-4),
        "batch_size": LOOP_PARAMETERS["batch_size"].with_default(16),
        "max_target_length": token_limit(
            implied=TARGET_LIMIT,
            low=2,
            help="Targets are truncated to this many tokens for the loss. The default is capped at the model's limit.",
        ),
        **GENERATION_PARAMETERS,
        "generation.max_new_tokens": replace(
            GENERATION_PARAMETERS["generation.max_new_tokens"],
            argument_aliases={"generation_max_length": "generation.max_length"},
        ),
        **TRANSFORMER_PARAMETERS,
    },
    token_limits=_SourceAndTargetLimits(),
    demo="hptune.tasks.seq2seq.demo",
    has_init=True,
    components=(*LOOP_COMPONENTS, "generation"),
)
