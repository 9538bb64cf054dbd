"""What can be known of a task without importing torch."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hptune.config.code import is_reference
from hptune.config.errors import suggestion
from hptune.config.parameters import Parameter, loop_problems
from hptune.config.schema import Direction
from hptune.config.space import Branch, Choices, Space
from hptune.config.tasks.adaptation import ADAPTATION_PARAMETERS, adaptation_problems

Problems = Iterator[tuple[str, str]]
"""Parameters that cannot work, each with the reason and the fix."""

LOOP_COMPONENTS = ("optimizer", "scheduler", "regularizer")
COSTS: dict[str, Direction] = dict.fromkeys(
    ("latency", "parameters", "trainable_parameters", "peak_memory", "step_time"), "minimize"
)
"""What any task on the shared loop records as a metric when a study names it."""
_OTHER_METRIC_NAMES = {
    **dict.fromkeys(("total_parameters", "parameter_count"), "parameters"),
    **dict.fromkeys(("validation_loss", "val_loss", "eval_loss"), "loss"),
    **dict.fromkeys(("f1", "f1_macro"), "macro_f1"),
    **dict.fromkeys(("mcc", "matthews_correlation"), "matthews"),
}


@dataclass(frozen=True)
class Shape:
    """One set of column roles that a task can train on."""

    name: str
    texts: tuple[str, ...]
    target: str | None = None
    """`score` or `label`."""
    labels: Literal["class", "binary", "set"] = "class"
    """What a label is: one class, 0 or 1, or any number of classes."""
    compared: bool = False
    """Whether the task learns by comparing rows with each other, and not from each row by itself."""
    source: Literal["table", "text", "code"] = "table"
    """What the rows come from: a table's rows, the passages of a text file, or the examples of a user's data set."""

    @property
    def roles(self) -> tuple[str, ...]:
        return (*self.texts, self.target) if self.target else self.texts

    @property
    def classed(self) -> bool:
        return self.target == "label" and self.labels != "binary"


@dataclass(frozen=True)
class DataFacts:
    """What a task needs to know of the data to judge a study."""

    shape: Shape
    held_out: Shape
    """The shape of the validation and test splits, which decides the metrics."""
    origin: str
    scores: tuple[float, float] | None = None
    """The lowest and the highest training score, after `score_range`."""
    classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Metric:
    name: str
    direction: Direction
    function: str | None = None
    """A user's `file.py:name`, if the task does not compute this metric itself."""

    def better(self, value: float, than: float, by: float = 0.0) -> bool:
        return value > than + by if self.direction == "maximize" else value < than - by

    def rank(self, value: float) -> float:
        """A sort key that puts the best value first."""
        return -value if self.direction == "maximize" else value


@dataclass(frozen=True)
class TaskDescription:
    name: str
    implementation: str
    """The `module:Class` that the training child imports."""
    input: str = "data"
    """The study-file key that the task needs."""
    shapes: tuple[Shape, ...] = ()
    """Empty for a task that runs the user's own code, which takes any parameter and reads its own data."""
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    components: tuple[str, ...] = ()
    """Parameters whose dotted arguments are checked against the library, in the training child."""
    formats: tuple[str, ...] = ("hf",)
    """What `export --format` may be."""

    def recommended(self, data: DataFacts) -> dict[str, Any]:
        """The value of each parameter that the study file leaves out."""
        return {name: parameter.default for name, parameter in self.parameters.items() if parameter.default is not None}

    def recommended_space(self, metrics: Collection[str]) -> dict[str, Any]:
        """What to search beside `lr`, as `params` would say it, when the study file searches nothing."""
        size = self.parameters["batch_size"].default
        return {
            "warmup_ratio": {"low": 0, "high": 0.3},
            "batch_size": {"choices": sorted({max(1, size // 2), size, size * 2})},
        }

    def metrics(self, data: DataFacts) -> Mapping[str, Direction]:
        """What an evaluation records on this data. The main metric comes first."""
        raise NotImplementedError

    def metric(self, name: str | None, data: DataFacts) -> Metric:
        """The named metric or the main one. Raises ValueError for one that this data does not give."""
        known = {**self.metrics(data), **{cost: way for cost, way in COSTS.items() if cost not in self.metrics(data)}}
        name = name or next(iter(known))
        spellings = (name.lower().replace("-", "_"), _OTHER_METRIC_NAMES.get(name.lower()))
        if found := next((own for own in known if own.lower() in spellings), None):
            return Metric(found, known[found])
        raise ValueError(f"{name} is not a metric for {data.held_out.name}. {suggestion(name, known)}")

    def needs_libraries(self, branch: Branch) -> bool:
        """Whether only torch or the model can judge this parameter's values."""
        component = branch.name.partition(".")[0]
        if component in ("optimizer", "adaptation", "loss") and component == branch.name:
            return branch.domain not in (Choices(("AdamW",)), Choices(("full",))) and bool(branch.key)
        return (
            (isinstance(branch.domain, Choices) and any(map(is_reference, branch.domain)))
            or branch.name in ("max_length", *ADAPTATION_PARAMETERS)
            or (component != branch.name and component in self.components and component != "scheduler")
        )

    def problems(self, space: Space, data: DataFacts, metric: Metric) -> Problems:
        yield from loop_problems(space)
        yield from adaptation_problems(space)


def scale_problems(space: Space, names: Iterable[str], metric: str, instead: str | None) -> Problems:
    """Refuses to search any of these parameters, or their dotted arguments, since they change the metric's scale."""
    what = "validation loss" if metric == "loss" else metric
    varied = {branch.name for branch in space.branches if branch.name.partition(".")[0] in names}
    for name in filter(space.varies, sorted(varied)):
        other = f"use `metric: {instead}`" if instead else "use a metric of your own"
        yield name, f"changes the scale of the {what}, so trials could not be compared. Give it one value, or {other}."
