"""Thousands of columns take linear work, and deep nesting is refused with its place."""

import sys
from pathlib import Path

import pytest

from hptune.config.yaml_text import LARGEST_FILE
from hptune.core.errors import InputError
from hptune.data.model_inputs import ModelInputs
from hptune.data.new_rows import new_rows, read_new_table, table_in_memory
from tests import tiny
from tests.data.test_layouts import text_file

INPUTS = ModelInputs("classification", "texts with a class", ["text"], "label")


def label_columns(count, name="f{}"):
    names = list(map(name.format, range(count)))
    rows = [row | {name: (n + k) % 2 for k, name in enumerate(names)} for n, row in enumerate(tiny.rows("texts", 12))]
    return tiny.write_csv(f"labels{count}.csv", rows), names


def lines_run(work):
    """How many lines of hptune's own code `work` runs, with each turn of a loop."""
    count = 0

    def trace(frame, *_):
        nonlocal count
        count += 1
        return trace if frame.f_globals.get("__name__", "").startswith("hptune.") else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("command", ["init", "predict"])
def test_work_is_linear_in_the_label_columns(tiny_model, command):
    """`init` also opens the study as `run` does."""

    def work(count):
        file, names = label_columns(count)
        if command == "init":
            return lines_run(lambda: tiny.invoke("init", file, "--model", tiny_model, "--to", f"{count}.yaml"))
        inputs = ModelInputs("classification", "texts", ["text"], "label", "set", names, {"label": names})
        return lines_run(lambda: new_rows(read_new_table(file, inputs, {}, {}), inputs, [("text",)], {}))

    work(4)
    small, middle, large = map(work, (50, 100, 150))
    assert large - middle < 1.02 * (middle - small)


def test_names_that_a_study_file_has_no_room_for_become_positions(tiny_model):
    file, names = label_columns(400, "{}" + "x" * (LARGEST_FILE // 400))
    tiny.invoke("init", file, "--model", tiny_model)
    assert set(tiny.prepare("study.yaml")[1].classes) == set(names)


@pytest.mark.parametrize("depth", [101, 600, 50_000])
@pytest.mark.parametrize("command", ["init", "predict"])
def test_a_deeply_nested_row_is_refused_with_its_line(command, depth):
    INPUTS.write(Path())
    rows = [f'{{"text": "a1 a{n}", "label": "{"ab"[n % 2]}"}}' for n in range(30)]
    rows[2] = '{"text": "a1 a2", "label": "a", "more": ' + "[" * depth + "]" * depth + "}"
    arguments = ["init"] if command == "init" else ["predict", "."]
    refusal = tiny.invoke(*arguments, text_file("\n".join(rows), "data.jsonl"), status=2).stderr
    assert "data.jsonl:3: the row is nested over 100 levels deep" in refusal


def test_a_row_that_holds_itself_is_refused():
    row = {"text": "a1"}
    row["first"] = row["second"] = row
    with pytest.raises(InputError, match="row 1: the row is nested"):
        new_rows(table_in_memory([row], INPUTS), INPUTS, [("text",)], {})


@pytest.mark.parametrize("cell", ["[" * 600 + "]" * 600, "[" + "-" * 50_000 + "1]"], ids=["lists", "signs"])
@pytest.mark.parametrize(("task", "role"), [("causal_lm", "messages"), ("token_classification", "tags")])
def test_a_deep_value_inside_a_cell_is_refused(tiny_model, task, role, cell):
    file = tiny.write_csv("data.csv", [{"tokens": '["a1", "a2"]', role: cell}] * 3)
    assert "data.csv:2:" in tiny.problems({"task": task, "data": file, "params": {"model": tiny_model}})


@pytest.mark.parametrize(("terms", "status"), [(1500, 0), (50_000, 2)])
def test_a_script_with_a_deep_expression_is_read_or_refused(terms, status):
    Path("train.py").write_text(
        f"import optuna\nX = {'+'.join('1' * terms)}\n"
        "def objective(trial):\n    return trial.suggest_float('x', 0, 1)\n"
        "if __name__ == '__main__':\n    optuna.create_study(sampler=X).optimize(objective, n_trials=X)\n"
    )
    assert ("nested too deeply" in tiny.invoke("init", "train.py:objective", status=status).stderr) == bool(status)


def test_a_deep_key_is_refused():
    study = tiny.save({"task": "command", "command": "echo", "direction": "minimize"})
    assert "over 20 dots" in tiny.invoke("check", study, "--set", f"tracking{'.a' * 900}=1", status=2).stderr
