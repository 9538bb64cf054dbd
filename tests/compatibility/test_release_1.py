"""Studies that release 1 stored open, resume, export and report, after their project has moved."""

import csv
import itertools
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import hptune
from tests.compatibility import recorded
from tests.compatibility.recorded import ACROSS_CPUS, curve, differences
from tests.processes import until
from tests.tiny import cli_json, invoke

ORIGINAL = recorded.load(1, "outputs")


def assert_training_matches_unbroken(name, outputs):
    (trial,), unbroken = cli_json("trials", f"{name}.yaml"), outputs["unbroken"][name]
    assert trial["state"] == "complete"
    assert [step["epoch"] for step in trial["evaluations"]] == [step["epoch"] for step in unbroken["evaluations"]]
    # Losses are compared because they are smooth: rounding can flip a rank or a predicted class.
    for metric in ("loss", "train_loss"):
        assert curve(trial, metric) == pytest.approx(curve(unbroken, metric), rel=ACROSS_CPUS)
    assert trial["evaluations"][-1]["metrics"].keys() >= unbroken["evaluations"][-1]["metrics"].keys()
    assert trial["run"].keys() >= unbroken["run"].keys()


def assert_own_code_matches_unbroken(name, outputs):
    """Each trial has the curve that its code gives in one go, and no stored epoch was trained again."""
    trials = cli_json("trials", f"{name}.yaml")
    stored = {trial["number"]: len(trial["evaluations"]) for trial in outputs["trials"][name]}
    assert len(trials) == outputs["status"][name]["budget"]["trials"]
    expected_epochs = []
    for trial in trials:
        assert trial["state"] in ("complete", "pruned")
        epochs = 4 if trial["state"] == "complete" else len(trial["evaluations"])
        unbroken = itertools.accumulate(trial["params"]["x"] / epoch for epoch in range(1, epochs + 1))
        assert curve(trial, "score") == pytest.approx(list(unbroken))
        expected_epochs += [f"{trial['number']} {epoch}" for epoch in range(stored.get(trial["number"], 0), epochs)]
    assert sorted(Path("epochs.log").read_text().splitlines()) == expected_epochs
    return trials


def serve_queue(only):
    """A worker finds a bundle by the output's absolute path, so the copy's path is put in place of the original's."""
    with closing(sqlite3.connect("runs/studies.db")) as database, database:
        database.execute(
            "UPDATE hptune_studies SET outputs = replace(outputs, ?, ?)", (ORIGINAL["folder"], str(Path.cwd()))
        )
    for name in {"queued-function", "queued-lora"} - {only}:
        invoke("stop", f"{name}.yaml")
    # The worker must take the code, the data and the model from the bundle.
    originals = [Path("objectives.py"), Path("model"), *Path().glob("*.csv")]
    for path in originals:
        path.rename(f"{path}.away")
    done = invoke("worker", "--until-idle")
    for path in originals:
        Path(f"{path}.away").rename(path)
    assert cli_json("status", f"{only}.yaml")["queued"] is False
    return done


@pytest.mark.parametrize("command", ["status", "trials"])
@pytest.mark.parametrize("name", ORIGINAL["status"])
def test_a_stored_study_shows_what_release_1_showed(release_1, name, command):
    for study in (f"{name}.yaml", name):
        assert list(differences(release_1[command][name], cli_json(command, study))) == []


def test_list_shows_every_study(release_1):
    statuses = [release_1["status"][name] for name in release_1["list"]]
    assert list(differences(statuses, cli_json("list"), varying={"model"})) == []


def test_check_and_the_csv_of_trials_keep_their_fields(release_1):
    checked = cli_json("check", "finished.yaml")
    names = [parameter["name"] for parameter in release_1["check"]["space"]]
    checked["space"] = [parameter for parameter in checked["space"] if parameter["name"] in names]
    assert list(differences(release_1["check"], checked)) == []
    tables = [release_1["csv"], invoke("trials", "finished.yaml", "--csv").stdout]
    assert list(differences(*(list(csv.DictReader(table.splitlines())) for table in tables))) == []


def test_python_loads_a_finished_study_and_running_it_adds_nothing(release_1):
    status = release_1["status"]["pareto"]
    for result in (hptune.load("pareto", "sqlite:///runs/studies.db"), hptune.run("pareto.yaml", progress=False)):
        assert isinstance(result, hptune.Result)
        assert list(differences(status, json.loads(json.dumps(result)), varying={"seconds"})) == []
        assert result.best.params.x == result["best"]["params"]["x"] == 0.7
        assert [trial.params for trial in result.study.trials] == [
            trial["params"] for trial in release_1["trials"]["pareto"]
        ]


def test_confirm_and_train_keep_their_json(release_1):
    confirmed = cli_json("confirm", "pareto.yaml", "--finalists", 2, "--seeds", 2)
    assert list(differences(release_1["confirm"], confirmed, varying={"seconds"})) == []
    trained = cli_json("train", "pareto.yaml", "--trial", 1)
    assert list(differences(release_1["train"], trained, varying={"usage"})) == []


def test_status_lists_workers_as_release_1_did(release_1, start):
    worker = start("run", "command.yaml", env={"HOLD_AT": "1 2"})
    until(Path("epochs.log").exists)
    workers = cli_json("status", "command.yaml")["workers"]
    assert list(differences(release_1["workers"], workers, varying={"host", "pid"})) == []
    assert workers[0]["pid"] == worker.pid


@pytest.mark.parametrize("name", ["function-state", "function-files", "command", "promoted"])
@pytest.mark.slow
def test_paused_own_code_resumes_to_the_unbroken_curve(release_1, name):
    assert any(trial["state"] == "paused" and trial["epochs"] for trial in release_1["trials"][name])
    result = hptune.run(f"{name}.yaml", progress=False)
    assert_own_code_matches_unbroken(name, release_1)
    if name != "function-state":
        invoke("export", f"{name}.yaml", "--to", "best")
        assert float(Path("best/weight.txt").read_text()) == result.best.value


@pytest.mark.slow
def test_a_worker_serves_a_submitted_function(release_1):
    serve_queue(only="queued-function")
    assert_own_code_matches_unbroken("queued-function", release_1)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_child")
def test_a_paused_training_resumes_to_the_unbroken_curve(release_1):
    progress = invoke("run", "paused.yaml").stderr
    assert "trial 0 continues" in progress
    assert_training_matches_unbroken("paused", release_1)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_child")
def test_a_worker_resumes_a_submitted_lora_training_to_the_unbroken_curve(release_1):
    assert "trial 0 continues" in serve_queue(only="queued-lora").stderr
    assert_training_matches_unbroken("queued-lora", release_1)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_child")
def test_evaluate_gives_the_scores_of_release_1(release_1):
    evaluated = cli_json("evaluate", "finished.yaml", "--split", "test")
    assert list(differences(release_1["evaluate"], evaluated, tolerance=ACROSS_CPUS)) == []


def test_the_export_of_a_finished_study_gives_the_recorded_loss(release_1):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    invoke("export", "finished.yaml", "--to", "best")
    rows = list(csv.DictReader(Path("classes-test.csv").read_text().splitlines()))
    model = AutoModelForSequenceClassification.from_pretrained("best")
    inputs = AutoTokenizer.from_pretrained("best")([row["text"] for row in rows], padding=True, return_tensors="pt")
    loss = model(**inputs, labels=torch.tensor([model.config.label2id[row["label"]] for row in rows])).loss
    assert loss.item() == pytest.approx(release_1["evaluate"]["metrics"]["loss"], rel=ACROSS_CPUS)
    assert f"{release_1['status']['finished']['verdict']['best']['test']:.4f}" in Path("best/README.md").read_text()
    exported = {parameter["name"]: parameter for parameter in cli_json("check", "best/study.yaml")["space"]}
    assert float(exported["lr"]["values"]) == pytest.approx(
        release_1["status"]["finished"]["best"]["params"]["lr"], rel=1e-3
    )


@pytest.mark.parametrize("name", ["finished", "promoted"])
def test_the_report_shows_every_stored_trial(release_1, name):
    assert invoke("report", f"{name}.yaml").stdout.strip() == f"{name}-report.html"
    page = Path(f"{name}-report.html").read_text()
    values = [trial["value"] for trial in release_1["trials"][name] if trial["value"] is not None]
    assert len(values) >= 4
    assert [value for value in values if f">{value:.4f}<" not in page] == []
