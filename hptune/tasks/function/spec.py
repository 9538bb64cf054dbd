"""The function task, which calls the user's Python function for each trial."""

from hptune.tasks.base import TaskSpec
from hptune.tasks.command.spec import COMMAND

FUNCTION = TaskSpec(
    name="function",
    implementation="hptune.tasks.function.runner:FunctionTask",
    input="objective",
    parameters=COMMAND.parameters,
)
