import ast
from dataclasses import replace
from pathlib import Path

import pytest

import hptune
from hptune.config.parameters import Parameter
from hptune.study.json_schema import study_schema
from hptune.tasks.registry import TASKS
from tests import parameters_page, tiny

ROOT = Path(__file__).parents[2]
# These are also a key of the study file, a key of a tool call and two libraries.
DISTINCT_NAMES = TASKS.keys() - {"command", "function", "optuna", "torch"}


def test_nothing_outside_the_tasks_folder_names_a_task():
    folders = tuple(f"hptune.tasks.{name}" for name in TASKS)
    files = [file for file in ROOT.glob("hptune/**/*.py") if not file.is_relative_to(ROOT / "hptune/tasks")]
    # It reads what earlier releases stored for particular tasks, which no new task has.
    files.remove(ROOT / "hptune/storage/migrations.py")
    assert len(files) > 100
    found = []
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Constant) and node.value in DISTINCT_NAMES:
                found.append((file.name, node.value))
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith(folders):
                found.append((file.name, node.module))
    assert not found


def test_a_task_needs_only_its_entry_in_the_registry(tiny_model, monkeypatch):
    sharpness = Parameter(float, 2.0, low=1, aliases=("beta",), help="An example.")
    original = TASKS["classification"]
    added = replace(original, name="sorting", parameters={**original.parameters, "sharpness": sharpness})
    monkeypatch.setitem(TASKS, "sorting", added)

    values = tiny.study(tiny_model, "classes", {"beta": 3}, task="sorting")
    assert tiny.training(values).settings["sharpness"] == 3.0
    assert "params.sharpness should be at least 1" in tiny.problems({**values, "params": {"beta": 0}})
    assert study_schema()["allOf"][-1]["then"]["properties"]["params"]["properties"].keys() > {"sharpness", "beta"}
    with pytest.raises(hptune.InputError, match="not a parameter of the classification task"):
        tiny.prepare({**values, "task": "classification"})


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_every_parameter_has_help_and_a_valid_default(task):
    for name, parameter in task.parameters.items():
        assert parameter.help.endswith("."), name
        for default in {parameter.default, parameter.implied} - {None}:
            assert parameter.convert(default) == default, name


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_task_that_predicts_has_an_example_for_its_card(task):
    assert bool(task.card_example) == bool(task.predictor)


def test_the_manual_lists_the_declared_parameters():
    page = (ROOT / "docs/reference/parameters.md").read_text()
    assert page == parameters_page.page(), "see Generated files in contributing.md"
