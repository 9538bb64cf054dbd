"""What can be known of a task without importing torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hptune.config.parameters import Parameter
from hptune.config.schema import Direction
from hptune.config.space import Branch, Choices, Space


@dataclass(frozen=True)
class Shape:
    """One set of column roles that a task can train on."""

    name: str
    texts: tuple[str, ...]
    target: str | None = None
    """`score` or `label`."""
    binary: bool = False
    """Whether the label is 0 or 1 rather than a class."""

    @property
    def roles(self) -> tuple[str, ...]:
        return (*self.texts, self.target) if self.target else self.texts


@dataclass(frozen=True)
class DataFacts:
    """What a task needs to know of the data to judge a study."""

    shape: Shape
    held_out: Shape
    """The shape of the validation and test splits, which decides the metrics."""
    origin: str
    scores: tuple[float, float] | None = None
    """The lowest and the highest training score, after `score_range`."""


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
    untuned_by: tuple[str, ...] = ()
    """The parameters that change the untuned model's score."""

    def recommended(self, data: DataFacts) -> dict[str, Any]:
        """The value of each parameter that the study file leaves out."""
        return {name: parameter.default for name, parameter in self.parameters.items() if parameter.default is not None}

    def recommended_space(self, data: DataFacts, metric: Metric) -> dict[str, Any]:
        """What to search, as `params` would say it, when the study file searches nothing."""
        return {}

    def metric(self, name: str | None, data: DataFacts) -> Metric:
        """The named metric or the main one. Raises ValueError for one that this data does not give."""
        raise NotImplementedError

    def needs_libraries(self, branch: Branch) -> bool:
        """Whether only torch or the model can judge this parameter's values."""
        if branch.name == "optimizer":
            return branch.domain != Choices(("AdamW",))
        return branch.name == "max_length" or ("." in branch.name and branch.name.partition(".")[0] in self.components)

    def problems(self, space: Space, data: DataFacts, metric: Metric) -> Iterator[tuple[str, str]]:
        """Parameters that cannot work in this study, each with the reason and the fix."""
        return iter(())
