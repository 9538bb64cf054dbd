"""Finds tasks by what they train on, so that `init` knows a new task from its shapes alone."""

from collections.abc import Callable

from hptune.data.shapes import Shape
from hptune.tasks.registry import INIT_TASKS, TASKS

RERANKER = "reranker"
"""What `init --task` calls a classifier of queries and answers."""
COMMAND_TASK = next(name for name in INIT_TASKS if TASKS[name].input == "command")


def tasks_with(condition: Callable[[Shape], bool]) -> list[str]:
    """The tasks that have such a shape, in order of preference."""
    return [name for name in INIT_TASKS if any(map(condition, TASKS[name].shapes))]


def has_role(task: str | None, role: str) -> bool:
    """Whether this task has the role, or any task if none is named."""
    tasks = tasks_with(lambda shape: role in shape.roles)
    return task in tasks if task else bool(tasks)


TABLE_TASKS = tasks_with(lambda shape: shape.matched_by_columns)
RETRIEVERS = tasks_with(lambda shape: shape.compared and "positive" in shape.roles)
CLASSIFIERS = tasks_with(lambda shape: shape.classed and not shape.compared)
GENERATORS = tasks_with(lambda shape: shape.roles == ("source", "target"))
TAGGERS = tasks_with(lambda shape: shape.target == "tags")
LANGUAGE_MODELS = tasks_with(lambda shape: shape.source == "text")
