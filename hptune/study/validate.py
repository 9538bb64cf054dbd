"""What can be checked of a study file before its data is read."""

from collections.abc import Iterator
from typing import Any

from hptune.config.document import Document
from hptune.config.schema import StudySpec, validated
from hptune.core.errors import Problem, ProblemList, nearest, suggestion
from hptune.core.user_code import is_reference
from hptune.tasks.base import TaskSpec
from hptune.tasks.registry import TASKS, find_task
from hptune.training.parameters import LOOP_PARAMETERS, TRANSFORMER_PARAMETERS

_INPUTS = {
    "data": "data: {train: FILE}",
    "objective": "objective: FILE.py:FUNCTION",
    "command": "command: [PROGRAM, ...]",
}
_TRAINER_ARGUMENTS = {
    **dict.fromkeys(("fp16", "bf16"), "`precision`, at the top of the file"),
    **dict.fromkeys(("seed", "n_trials", "trials"), "a key under `search`: `seed` or `trials`"),
    "output_dir": "`output`, at the top of the file",
    "metric_for_best_model": "`metric`, at the top of the file",
}
"""Arguments of Hugging Face's trainers that are not parameters here, with the key to use."""


def apply_changes(document: Document, changes: list[tuple[str, Any]]) -> None:
    """Applies `--set`, and replaces the aliases of parameters. A user's own task keeps its names as they are."""
    task = TASKS.get(str(dict(changes).get("task", document.values.get("task"))))
    document.change(changes, task.aliases if task else {})


def parse_valid_keys(document: Document, problems: ProblemList) -> tuple[StudySpec, TaskSpec, set[str]]:
    """Returns the study without its invalid keys, and their names, so that the other keys can be checked too."""
    values, invalid = dict[str, Any](), set[str]()
    for key in document.values:
        invalid.add(str(key))
        with problems.collecting():
            values |= {str(name): value for name, value in document.expanded(key).items()}
            invalid.remove(str(key))
    spec, by_key = validated(StudySpec, values, document, {"model", *LOOP_PARAMETERS, *TRANSFORMER_PARAMETERS})
    problems.add(problem for key in by_key if key not in invalid for problem in by_key[key])
    invalid |= by_key.keys()
    name, task = str(values.get("task")), None
    with problems.collecting():
        if not (task := find_task(name, document.folder)) and "task" not in invalid:
            problems.add([Problem(document.place("task"), f"there is no task named {name}.", suggestion(name, TASKS))])
    if not task:
        raise problems.error()
    spec = spec or StudySpec.model_validate({"name": "study", **{k: v for k, v in values.items() if k not in invalid}})
    problems.add(_input_problems(spec, task, document, invalid))
    if task.uses_training_loop and spec.params:
        problems.add(_unknown_parameter(key, task, document) for key in spec.params if not task.takes(key))
        spec.params = {key: written for key, written in spec.params.items() if task.takes(key)}
    return spec, task, invalid


def _unknown_parameter(key: str, task: TaskSpec, document: Document) -> Problem:
    place = document.place("params", key)
    if key in _TRAINER_ARGUMENTS:
        return Problem(place, f"params.{key} is not a parameter.", f"Here it is {_TRAINER_ARGUMENTS[key]}.")
    if key in task.aliases and task.name in TASKS:
        return Problem(place, f"params.{key} is another name for {task.aliases[key]}, which is set too.", "Keep one.")
    other_names = task.aliases
    for parameter in task.parameters.values():
        other_names |= parameter.near_names
    near = nearest(key, [*task.parameters, *other_names])
    fix = f"Did you mean {other_names[near]}?" if near in other_names else suggestion(key, task.parameters)
    return Problem(place, f"params.{key} is not a parameter of the {task.name} task.", fix)


def _input_problems(spec: StudySpec, task: TaskSpec, document: Document, invalid: set[str]) -> Iterator[Problem]:
    if getattr(spec, task.input) is None and task.input not in invalid:
        yield Problem(document.origin, f"the {task.name} task needs its {task.input}.", f"Add `{_INPUTS[task.input]}`.")
    unused = [key for key in _INPUTS if key != task.input]
    if not task.uses_training_loop:
        unused += ["precision", "device", "extra_metrics", "train_metrics", "fast_path", "activation_checkpointing"]
        if spec.tracking.histograms:
            fix = "Remove watch and histograms."
            yield Problem(document.place("tracking"), "hptune cannot watch your own code.", fix)
    for key in unused:
        if getattr(spec, key) != StudySpec.model_fields[key].default:
            yield Problem(document.place(key), f"{key} has no effect on the {task.name} task.", "Remove it.")
    if spec.tracking.embeddings and not (task.uses_training_loop and task.name in TASKS):
        place = document.place("tracking", "tensorboard")
        yield Problem(place, "hptune cannot embed with your own code.", "Remove embeddings.")
    for reference in spec.extra_metrics:
        if not is_reference(reference):
            fix = "Write it as file.py:name; the task's own metrics are all recorded anyway."
            yield Problem(document.place("extra_metrics"), f"{reference} names no function.", fix)
    if spec.objective and not is_reference(spec.objective):
        fix = f"Write `{_INPUTS['objective']}`."
        yield Problem(document.place("objective"), f"{spec.objective} names no function.", fix)
