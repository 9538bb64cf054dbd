"""The tasks that put a user's own model on the shared loop: `torch`, and a task class of their own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from hptune.config.code import load_object
from hptune.config.errors import InputError
from hptune.config.parameters import LOOP_PARAMETERS, Parameter, code, plain
from hptune.config.schema import Direction
from hptune.config.space import Space
from hptune.config.tasks.adaptation import ADAPTATION_PARAMETERS
from hptune.config.tasks.description import (
    LOOP_COMPONENTS,
    DataFacts,
    Metric,
    Problems,
    Shape,
    TaskDescription,
    scale_problems,
)

EXAMPLES = Shape("your own examples", ("example",), source="code")
_PARAMETERS = {
    **LOOP_PARAMETERS,
    "lr": LOOP_PARAMETERS["lr"].with_default(1e-3),
    "epochs": LOOP_PARAMETERS["epochs"].with_default(10),
    "weights": Parameter(str, optional=True),
}


class Torch(TaskDescription):
    def metrics(self, data: DataFacts) -> Mapping[str, Direction]:
        return {"loss": "minimize", "accuracy": "maximize"}

    def problems(self, space: Space, data: DataFacts, metric: Metric) -> Problems:
        yield from super().problems(space, data, metric)
        if not all("model" in settings for settings in space.cases("model")):
            yield "model", "is missing. Name the class or function that makes your model: `model: net.py:Net`."
        if metric.name == "loss" and not metric.function:
            yield from scale_problems(space, ["loss", "output_transform"], "loss", "accuracy")


TORCH = Torch(
    name="torch",
    implementation="hptune.tasks.own_model.module:ModuleTask",
    shapes=(EXAMPLES,),
    parameters={
        "model": Parameter(str, read=code),
        **_PARAMETERS,
        "loss": Parameter(str, "CrossEntropyLoss"),
        "output_transform": Parameter(str, optional=True, read=code),
        "collate": Parameter(str, optional=True, read=code),
        "target": Parameter(str, searchable=False),
    },
    components=(*LOOP_COMPONENTS, "model", "loss"),
)


@dataclass(frozen=True)
class Plugin(TaskDescription):
    declared: Mapping[str, Direction] = field(default_factory=dict)

    def metrics(self, data: DataFacts) -> Mapping[str, Direction]:
        return self.declared

    def needs_libraries(self, branch: object) -> bool:
        return True


def describe_plugin(reference: str, folder: Path) -> Plugin:
    """Reads what a user's task class declares."""
    kind = load_object(reference, folder)
    columns, metrics, own = (getattr(kind, name, {}) for name in ("columns", "metrics", "parameters"))
    needs = {
        "`columns`, a list of the names of the columns that it reads": isinstance(columns, list | tuple)
        and columns
        and all(isinstance(role, str) for role in columns),
        "`metrics`, a dict from each metric's name to maximize or minimize": isinstance(metrics, dict)
        and metrics
        and all(direction in ("maximize", "minimize") for direction in metrics.values()),
        "`parameters` to be a dict from each name to its default": isinstance(own, dict),
        **{f"the method `{name}`": callable(getattr(kind, name, None)) for name in ("build", "loss", "evaluate")},
    }
    if missing := [text for text, met in needs.items() if not met]:
        raise InputError(f"{reference}: a task class needs {'; '.join(missing)}. Add that.")
    if taken := sorted(own.keys() & ADAPTATION_PARAMETERS.keys()):
        raise InputError(f"{reference}: {taken[0]} is a parameter of the transformer tasks. Give yours another name.")
    target = next((role for role in ("score", "label") if role in columns), None)
    parameters = dict(_PARAMETERS)
    for name, default in own.items():
        number = type(default) if type(default) in (int, float) else None
        known = parameters.get(name) or (Parameter(number) if number else Parameter(list, read=plain))
        try:
            parameters[name] = replace(known, default=known.convert(default))
        except ValueError as error:
            raise InputError(f"{reference}: the default of {name} {error}") from None
    return Plugin(
        name=reference,
        implementation="hptune.tasks.own_model.plugin:PluginTask",
        shapes=(Shape(f"rows of {', '.join(columns)}", tuple(role for role in columns if role != target), target),),
        parameters=parameters,
        components=LOOP_COMPONENTS,
        declared=dict(metrics),
    )
