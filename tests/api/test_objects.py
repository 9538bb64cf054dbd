"""Studies that are given tables, functions and classes in place of files."""

import functools
import pickle
import threading
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import hptune
from hptune.api.submit import submit
from hptune.study.open import Target
from tests import tiny

ROWS = tiny.rows("classes")
UNIT = {"low": 0.0, "high": 1.0}


def classification(train, **keys):
    return {"task": "classification", "data": {"train": train}, **keys}


def function_study(objective, trials=2, **keys):
    values = {"task": "function", "objective": objective, "direction": "maximize", "params": {"x": UNIT}}
    return {**values, "search": {"trials": trials}, **keys}


def as_dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def transformed_dataset(rows):
    upper = [{**row, "text": row["text"].upper()} for row in rows]
    return as_dataset(upper).with_transform(lambda batch: {**batch, "text": [text.lower() for text in batch["text"]]})


KINDS = {
    "list": list,
    "columns": as_columns,
    "frame": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "arrow": pa.Table.from_pylist,
    "dataset": as_dataset,
    "reordered dataset": lambda rows: as_dataset(rows[::-1]).select(range(len(rows) - 1, -1, -1)),
    "class labels": lambda rows: as_dataset(rows).class_encode_column("label"),
    "transformed dataset": transformed_dataset,
    "loader": lambda rows: lambda: rows,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_in_memory_gives_the_splits_of_the_same_file(kind):
    _, from_file = tiny.prepare(classification(tiny.write_csv("train.csv", ROWS)))
    _, from_memory = tiny.prepare(classification(KINDS[kind](ROWS)))
    assert from_memory.splits == from_file.splits


def test_data_may_be_one_table_a_dataset_dict_or_set_on_a_file():
    import datasets

    test = tiny.rows("classes", 12, seed=1)
    files = {"train": tiny.write_csv("train.csv", ROWS), "test": tiny.write_csv("test.csv", test)}
    expected = tiny.prepare({"task": "classification", "data": files})[1].splits
    both = datasets.DatasetDict(train=as_dataset(ROWS), test=as_dataset(test))
    assert tiny.prepare({"task": "classification", "data": both})[1].splits == expected
    assert tiny.prepare({"task": "classification", "data": pd.DataFrame(ROWS)})[1].splits["train"] == expected["train"]
    file = tiny.save(classification("train.csv"))
    assert Target.of(file, overrides={"data.test": test}).open()[1].splits == expected
    with pytest.raises(hptune.InputError, match=r"data.train: it holds the splits train, test"):
        tiny.prepare(classification(both))


def test_cells_are_not_taken_for_paths_code_or_variables():
    texts = ["train.py:objective", "${NOT_SET}", "~/notes"]
    rows = [*ROWS, *({"text": text, "label": "topic 0"} for text in texts)]
    _, data = tiny.prepare({"task": "classification", "data": {"train": rows, "validation": ROWS[:6]}})
    assert data.splits["train"]["text"].to_pylist()[-3:] == texts


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (iter(ROWS), "data.train: an iterator can be read only once"),
        (object(), "data.train: it gives object, and no rows"),
        ([], "data.train: there are no rows"),
        (["a.csv", "b.csv"], "data.train should be a valid string"),
        ({"path": "train.csv"}, "data.train: a dict must hold a list of values for each column"),
        (pd.DataFrame([["a", "b", "c"]], columns=["text", "text", "label"]), "two columns have the same name"),
        (pd.DataFrame([*ROWS, {"text": "a0", "label": None}]), "data.train: row 49"),
    ],
)
def test_an_unusable_table_is_refused_with_its_key(train, message):
    with pytest.raises(hptune.InputError, match=message):
        tiny.prepare(classification(train))


def test_rows_written_into_a_study_file_are_still_refused():
    with pytest.raises(hptune.InputError, match=r"data.train should be a valid string"):
        tiny.prepare(tiny.save(classification(ROWS)))


def test_a_built_model_is_refused_because_trials_would_share_it():
    class Net:
        def __call__(self, inputs): ...

    with pytest.raises(hptune.InputError, match=r"params.model: this Net is already built"):
        Target.of({"task": "torch", "data": list, "params": {"model": Net()}})


def test_objects_of_one_name_stay_apart_and_conditions_find_them():
    first, second = (lambda outputs, targets: 1), (lambda outputs, targets: 2)
    params = {"loss": {"choices": [first, second]}, "lr": {"value": 0.1, "when": {"loss": second}}}
    target = Target.of(classification(ROWS, params=params, search={"try_first": {"loss": second}}))
    values, objects = target.document.values, target.document.objects
    assert list(map(objects.get, values["params"]["loss"]["choices"])) == [first, second]
    assert objects.get(values["params"]["lr"]["when"]["loss"]) is second
    assert objects.get(values["search"]["try_first"][0]["loss"]) is second


def test_own_code_is_never_given_a_reference_in_place_of_its_parameter():
    with pytest.raises(hptune.InputError, match=r"params.model should be a finite number, text"):
        tiny.prepare(function_study(max, params={"model": {"choices": [dict, list]}}))


def test_a_stored_study_resumes_with_the_same_rows_and_refuses_others(join):
    first = join(classification(pd.DataFrame(ROWS)))
    assert join(classification(ROWS)).record.id == first.record.id
    with pytest.raises(hptune.InputError, match=r"data.\w+ was \d+ rows with digest"):
        join(classification([*ROWS[1:], {**ROWS[0], "text": "a0 a1"}]))


def test_another_folder_cannot_read_a_study_of_its_name_on_other_rows(join, monkeypatch):
    monkeypatch.setenv("HPTUNE_STORAGE", str(Path("shared.db").absolute()))
    join(classification(ROWS))
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert hptune.load(classification(ROWS)).name == "study"
    with pytest.raises(hptune.InputError, match="with other data"):
        hptune.load(classification(tiny.rows("classes", seed=1)))


def test_other_processes_get_the_parsed_rows_and_not_the_table():
    study, _ = tiny.prepare(classification([{**row, "note": "only in the table"} for row in ROWS]))
    assert b"only in the table" not in pickle.dumps(study)


def test_what_cannot_be_pickled_is_named_before_anything_is_stored():
    lock = threading.Lock()

    def objective(params):
        with lock:
            return 1

    with pytest.raises(hptune.InputError, match=r"objective: objective cannot be sent .*cannot pickle '_thread.lock'"):
        hptune.run(function_study(objective))
    assert not Path("runs").exists()


def test_submit_and_ray_refuse_objects():
    with pytest.raises(hptune.InputError, match=r"data.train: Python objects cannot be sent"):
        submit(Target.of(classification(ROWS)))
    with pytest.raises(hptune.InputError, match="objective: Python objects cannot be sent"):
        hptune.run(function_study(lambda params: 1), ray="local")
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_closure_runs_on_two_workers_and_the_command_line_reads_its_study(capsys):
    def objective(params, trial, factor):
        (trial.directory / "note").write_text(secret)
        return params["x"] * factor

    secret = "kept out of the database"
    result = hptune.run(function_study(functools.partial(objective, factor=3), trials=4), workers=2, progress=False)
    assert [trial.value for trial in result.trials] == [3 * trial.params.x for trial in result.trials]
    assert len(result.trials) == 4
    assert not any(secret.encode() in file.read_bytes() for file in Path("runs").glob("studies.db*"))

    assert tiny.cli_json("status", "study")["best"] == result.best
    assert tiny.cli_json("trials", "study") == result.trials
    tiny.invoke("export", "study", "--to", "model")
    assert Path("model/note").read_text() == secret
    for command in (["run", "study"], ["confirm", "study"], ["submit", "study"], ["train", "model/study.yaml"]):
        assert "objects that `hptune.run` was given for objective" in tiny.invoke(*command, status=2).stderr

    hptune.run(function_study(functools.partial(objective, factor=3), trials=4))
    assert "changed" not in capsys.readouterr().err
    hptune.run(function_study(functools.partial(objective, factor=4), trials=4))
    assert "objective changed since this study last ran" in capsys.readouterr().err


@pytest.mark.usefixtures("warm_child")
def test_objects_train_as_the_same_code_in_files_does(tiny_model):
    code = """
import torch

def smoothed(outputs, targets, amount):
    return torch.nn.functional.cross_entropy(outputs, targets, label_smoothing=amount)

class Slow(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr / 2)

def spread(probabilities, targets):
    return float(torch.as_tensor(probabilities).std())
"""
    Path("own.py").write_text(code)
    exec(code, own := {"__name__": "__main__"})

    def run(name, data, loss, optimizer, metric):
        params = {"model": tiny_model, "epochs": 1, "lr": 0.5, "loss": loss, "loss.amount": 0.3, "optimizer": optimizer}
        values = classification(data, name=name, params={**params, "weight_decay": 0}, search={"trials": 1})
        return hptune.run({**values, "metric": metric, "direction": "maximize"}, progress=False)

    files = run("files", tiny.write_csv("train.csv", ROWS), "own.py:smoothed", "own.py:Slow", "own.py:spread")
    objects = run("objects", pd.DataFrame(ROWS), own["smoothed"], own["Slow"], own["spread"])
    assert objects.best.metrics == files.best.metrics
    assert objects.metric == "spread"


@pytest.mark.usefixtures("warm_child", "child_in_process")
def test_the_torch_task_takes_arrays_and_a_class():
    import torch

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 2)

    inputs = torch.randn(80, 2, generator=torch.Generator().manual_seed(0))
    values = {"task": "torch", "data": {"train": (inputs, (inputs[:, 0] > 0).long())}, "metric": "accuracy"}
    result = hptune.run({**values, "params": {"model": Net, "lr": 0.3}, "search": {"trials": 1}}, progress=False)
    assert result.best.value > 0.8
