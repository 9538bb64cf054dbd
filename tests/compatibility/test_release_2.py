"""Studies and exports that release 2 stored open, predict, export and resume, after their project has moved."""

import json
from pathlib import Path

import pytest

from tests.compatibility import recorded
from tests.compatibility.recorded import ACROSS_CPUS, curve, differences
from tests.tiny import cli_json, invoke

ORIGINAL = recorded.load(2, "outputs")

needs_training_child = pytest.mark.usefixtures("warm_child")


def assert_predicts(model, expected):
    invoke("predict", model, "new.jsonl" if "messages" in expected[0] else "new.csv", "--to", "predicted.jsonl")
    predicted = [json.loads(line) for line in Path("predicted.jsonl").read_text().splitlines()]
    assert list(differences(expected, predicted, tolerance=ACROSS_CPUS)) == []


@pytest.mark.parametrize("command", ["status", "trials"])
@pytest.mark.parametrize("name", ORIGINAL["status"])
def test_a_stored_study_shows_what_release_2_showed(release_2, name, command):
    for study in (f"{name}.yaml", name):
        assert list(differences(release_2[command][name], cli_json(command, study))) == []


@needs_training_child
@pytest.mark.parametrize("name", ["auto", "regression", "lora", "optuna", "variables"])
def test_the_report_shows_every_stored_score(release_2, name):
    invoke("report", f"{name}.yaml", "--to", "report.html")
    page = Path("report.html").read_text()
    values = [trial["value"] for trial in release_2["trials"][name] if trial["value"] is not None]
    assert len(values) >= 2
    assert [value for value in values if f">{value:.4f}<" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("model", ORIGINAL["predict"])
def test_a_study_or_an_export_predicts_what_it_did(release_2, model):
    assert_predicts(model, release_2["predict"][model])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "mean-pooled", "regression", "held-out"])
def test_a_new_export_predicts_what_its_study_did(release_2, name):
    invoke("export", f"{name}.yaml", "--to", "best")
    assert_predicts("best", release_2["predict"][f"{name}.yaml"])


@pytest.mark.slow
def test_an_old_and_a_new_export_of_an_adapter_equal_the_merged_model(release_2):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    invoke("export", "lora.yaml", "--format", "adapter", "--to", "best")
    tokens = torch.arange(20, 30)[None]
    merged = AutoModelForCausalLM.from_pretrained("exports/lora-merged")(tokens).logits
    for adapter in ("exports/lora-adapter", "best"):
        base = AutoModelForCausalLM.from_pretrained("chat-model")
        assert not torch.allclose(base(tokens).logits, merged, atol=1e-2)
        torch.testing.assert_close(PeftModel.from_pretrained(base, adapter)(tokens).logits, merged, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["optuna", "variables"])
def test_the_export_of_own_code_holds_the_files_of_its_best_trial(release_2, name):
    invoke("export", f"{name}.yaml", "--to", "best")
    assert float(Path("best/weight.txt").read_text()) == release_2["status"][name]["best"]["value"]


@needs_training_child
@pytest.mark.parametrize("name", ["regression", "held-out", "lora"])
def test_evaluate_gives_the_stored_score(release_2, name):
    stored = release_2["status"][name]["best"]["value"]
    assert cli_json("evaluate", f"{name}.yaml")["value"] == pytest.approx(stored, rel=ACROSS_CPUS)


@needs_training_child
def test_evaluate_gives_an_old_export_the_score_of_its_trial(release_2):
    evaluated = cli_json("evaluate", "regression.yaml", "--weights", "exports/regression")
    assert evaluated["value"] == pytest.approx(release_2["status"]["regression"]["best"]["value"], rel=ACROSS_CPUS)


@needs_training_child
@pytest.mark.parametrize("name", ["auto", "regression", "held-out", "lora"])
def test_a_paused_training_resumes_to_the_curve_that_release_2_reached(release_2, name):
    (number,) = (trial["number"] for trial in release_2["trials"][name] if trial["state"] == "paused")
    assert f"trial {number} continues" in invoke("run", f"{name}.yaml").stderr
    trials, expected = cli_json("trials", f"{name}.yaml"), release_2["resumed"][name]
    assert len(trials) == len(expected)
    assert trials[number]["state"] == "complete"
    assert trials[number]["value"] == pytest.approx(expected[number]["value"], rel=ACROSS_CPUS)
    # Losses are compared because they are smooth: rounding can flip a rank or a predicted class.
    for metric in ("loss", "train_loss"):
        assert curve(trials[number], metric) == pytest.approx(curve(expected[number], metric), rel=ACROSS_CPUS)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "trained"), [("optuna", {3: 0, 4: 0, 5: 0}), ("variables", {1: 2})])
def test_paused_own_code_resumes_to_the_trials_that_release_2_reached(release_2, name, trained):
    """`trained` holds the first epoch that each unfinished trial has to train."""
    invoke("run", f"{name}.yaml")
    fields = ("state", "params", "value", "evaluations")
    expected = [{field: trial[field] for field in fields} for trial in release_2["resumed"][name]]
    assert list(differences(expected, cli_json("trials", f"{name}.yaml"))) == []
    epochs = [f"{number} {epoch}" for number, first in trained.items() for epoch in range(first, 4)]
    assert Path("epochs.log").read_text().splitlines() == epochs
