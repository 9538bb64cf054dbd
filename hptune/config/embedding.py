"""The embedding task's columns, parameters and metrics."""

import re
from collections.abc import Iterator
from typing import Any

from hptune.config import embedding_losses as losses
from hptune.config.embedding_losses import CLASSES, LABELLED, PAIRS, SCORED, TRIPLETS
from hptune.config.errors import suggestion
from hptune.config.parameters import LOOP_PARAMETERS, Parameter, loop_problems, only_when
from hptune.config.space import Branch, Settings, Space
from hptune.config.task import DataFacts, Metric, Shape, TaskDescription

RETRIEVAL_METRIC = re.compile(r"(ndcg|mrr|recall)@([1-9]\d*)")
_RETRIEVAL = ("ndcg@10", "mrr@10", "recall@1", "recall@10")
METRICS = {
    SCORED: ("spearman", "pearson"),
    LABELLED: ("average_precision",),
    PAIRS: _RETRIEVAL,
    TRIPLETS: ("triplet_accuracy", *_RETRIEVAL),
    CLASSES: ("triplet_accuracy",),
}
"""What every evaluation records for each shape of data; the main metric comes first."""


class Embedding(TaskDescription):
    def recommended(self, data: DataFacts) -> dict[str, Any]:
        return {**super().recommended(data), "loss": losses.RECOMMENDED[data.shape.name]}

    def recommended_space(self, data: DataFacts, metric: Metric) -> dict[str, Any]:
        space: dict[str, Any] = {
            "lr": {"low": 5e-6, "high": 3e-4, "log": True},
            "warmup_ratio": {"low": 0, "high": 0.3},
        }
        # The batch size would change the scale of a validation loss.
        return space if metric.name == "loss" else {**space, "batch_size": {"choices": [16, 32, 64]}}

    def metric(self, name: str | None, data: DataFacts) -> Metric:
        known = METRICS[data.held_out.name]
        name = (name or known[0]).lower()
        if name in ("loss", "validation_loss", "val_loss", "eval_loss"):
            if data.held_out.name != data.shape.name:
                raise ValueError(
                    f"{name} needs validation data of the same shape as the training data. Use {known[0]}."
                )
            return Metric("loss", "minimize")
        if name in known or (_RETRIEVAL[0] in known and RETRIEVAL_METRIC.fullmatch(name)):
            return Metric(name, "maximize")
        raise ValueError(f"{name} is not a metric for {data.held_out.name}. {suggestion(name, [*known, 'loss'])}")

    def needs_libraries(self, branch: Branch) -> bool:
        takes_arguments = branch.name == "loss" and re.search("Matryoshka|GIST", str(branch.domain))
        return bool(takes_arguments) or super().needs_libraries(branch)

    def problems(self, space: Space, data: DataFacts, metric: Metric) -> Iterator[tuple[str, str]]:
        yield from loop_problems(space)
        for settings in space.cases("loss", "batch_size", ends=True):
            yield from _loss_problems(settings, data)
            if metric.name == "loss" and not metric.function:
                yield from _scale_problems(space, settings, data)


def _loss_problems(settings: Settings, data: DataFacts) -> Iterator[tuple[str, str]]:
    shape = data.shape.name
    chain = losses.chain(settings, shape)
    key, name = list(chain.items())[-1]
    facts = losses.facts(name, shape)
    suitable = [
        other for other, known in losses.LOSSES.items() if shape in known.shapes and not (known.wraps or known.refusal)
    ]
    instead = f"For {shape}, use one of: {', '.join(suitable)}."
    if f"{key}.loss" in settings:
        yield f"{key}.loss", f"has no effect on {name}. {only_when(f'{key}.loss', key, 'MatryoshkaLoss')}"
    if facts.refusal:
        yield key, f"cannot be {name}, which {facts.refusal}. {instead}"
    elif shape not in facts.shapes and facts.batches == "distinct" and data.shape.target and shape != CLASSES:
        wrong = "labelled 0" if shape == LABELLED else "with a low score"
        yield key, f"cannot be {name}: it would take the pairs {wrong} in {data.origin} for positives. {instead}"
    elif shape not in facts.shapes:
        yield key, f"cannot be {name}: it needs {' or '.join(facts.shapes)}, and {data.origin} holds {shape}. {instead}"
    elif name == "CosineSimilarityLoss" and data.scores and not -1 <= data.scores[0] <= data.scores[1] <= 1:
        low, high = data.scores
        yield (
            key,
            f"is {name}, which needs scores from 0 to 1, but those in {data.origin} run from {low:g} to {high:g}. "
            f"Add `score_range: [{low:g}, {high:g}]` under `data`.",
        )
    if facts.cached and {"AdaptiveLayerLoss", "Matryoshka2dLoss"} & set(chain.values()):
        yield key, f"cannot be {name} inside {chain['loss']}, which needs every layer's output. Use an uncached loss."
    own_negative = shape == TRIPLETS and name != "GlobalOrthogonalRegularizationLoss"
    idle_alone = name in losses.LOSSES and facts.compares_rows and not own_negative and name != "ContrastiveTensionLoss"
    least = 4 if facts.batches == "by_class" else 2 if idle_alone else 1
    if settings["batch_size"] < least:
        yield "batch_size", f"must be at least {least} for {name}, which compares the rows of a batch. Raise it."


def _scale_problems(space: Space, settings: Settings, data: DataFacts) -> Iterator[tuple[str, str]]:
    names = [name for name in settings if name.partition(".")[0] == "loss"]
    if any(
        losses.facts(loss, data.shape.name).compares_rows for loss in losses.chain(settings, data.shape.name).values()
    ):
        names.append("batch_size")
    for name in filter(space.varies, names):
        yield (
            name,
            "changes the scale of the validation loss, so trials could not be compared. "
            f"Give it one value, or use `metric: {METRICS[data.shape.name][0]}`.",
        )


_LOSS = Parameter(str, spell=losses.spell)

EMBEDDING = Embedding(
    name="embedding",
    implementation="hptune.tasks.embedding.task:EmbeddingTask",
    shapes=(
        Shape(SCORED, ("text", "text_pair"), "score"),
        Shape(SCORED, ("anchor", "positive"), "score"),
        Shape(LABELLED, ("text", "text_pair"), "label", binary=True),
        Shape(LABELLED, ("anchor", "positive"), "label", binary=True),
        Shape(TRIPLETS, ("anchor", "positive", "negative")),
        Shape(PAIRS, ("anchor", "positive")),
        Shape(CLASSES, ("text",), "label"),
    ),
    parameters={
        "model": Parameter(str, "sentence-transformers/all-MiniLM-L6-v2"),
        **LOOP_PARAMETERS,
        "loss": _LOSS,
        "loss.loss": _LOSS,
        "loss.loss.loss": _LOSS,
        "max_length": Parameter(int, low=3, optional=True),
        "dropout": Parameter(float, low=0, high=0.99, optional=True),
    },
    components=("optimizer", "loss"),
    untuned_by=("model", "max_length"),
)
