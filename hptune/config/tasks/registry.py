"""The built-in tasks, by name."""

from hptune.config.tasks.classification import CLASSIFICATION, MULTITASK
from hptune.config.tasks.description import TaskDescription
from hptune.config.tasks.embedding import EMBEDDING
from hptune.config.tasks.generation import CAUSAL_LM, SEQ2SEQ
from hptune.config.tasks.own_code import COMMAND, FUNCTION
from hptune.config.tasks.own_model import TORCH

TASKS: dict[str, TaskDescription] = {
    task.name: task for task in (EMBEDDING, CLASSIFICATION, SEQ2SEQ, CAUSAL_LM, MULTITASK, TORCH, FUNCTION, COMMAND)
}
