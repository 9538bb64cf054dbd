"""One real study on a tiny model, run and looked at through the command line."""

import csv
import io
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import hptune
from tests import tiny
from tests.processes import PATIENCE, until
from tests.tiny import cli, cli_json, invoke

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("commands"), pytest.mark.usefixtures("warm_child")]

PARAMS = {
    "epochs": 3,
    "lr": {"low": 1e-5, "high": 3e-2, "log": True, "default": 1e-3},
    "loss": {"choices": ["CoSENTLoss", "CosineSimilarityLoss"]},
    "optimizer.betas": {"choices": [[0.9, 0.999], [0.8, 0.9]]},
}
SEARCH = {"trials": 10, "keep_models": 2, "pruner": {"name": "median", "n_startup_trials": 2}}


@pytest.fixture(scope="module")
def ran(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    values = tiny.study(tiny_model, params=PARAMS, folder=folder, search=SEARCH, precision="bf16")
    values["data"] = {split: Path(path).name for split, path in values["data"].items()}
    file = tiny.save(values, folder / "tiny.yaml")
    return file, cli("run", file)


@pytest.fixture
def file(ran):
    return ran[0]


@pytest.fixture
def copied(file):
    shutil.copytree(Path(file).parent, "copy")
    return "copy/tiny.yaml"


def test_run_prints_plain_progress_and_a_summary(ran):
    file, done = ran
    status = cli_json("status", file)
    for scores in (status["verdict"][name] for name in ("untuned", "defaults", "best")):
        assert re.search(rf"{scores['validation']:.4f} +{scores['test']:.4f}", done.stdout)
    assert status["best"]["model"] in done.stdout
    assert f"hptune export {file}" in done.stdout
    assert re.search(r"trial 3  epoch 1/3  spearman \S+  best \S+ \(trial \d\)", done.stderr)
    progress = r"trial \d|Checking|Training on the CPU with \d+ threads?, in bf16|Scoring|The study has ended"
    assert [line for line in done.stderr.splitlines() if not re.match(progress, line)] == []


def test_status_and_trials_agree_with_optuna(file):
    status, trials, study = cli_json("status", file), cli_json("trials", file), hptune.load(file).study
    assert status["budget"] == {"trials": 10, "total_epochs": None, "timeout": None}
    assert status["counts"]["pruned"] > 0
    assert status["counts"]["pruned"] + status["counts"]["complete"] == 10
    assert (status["best"]["number"], status["best"]["value"]) == (study.best_trial.number, study.best_value)
    assert status["best"]["value"] > status["verdict"]["untuned"]["validation"]
    assert study.metric_names == ["spearman"]
    for ours, theirs in zip(trials, study.trials, strict=True):
        curve = {row["step"]: row["metrics"]["spearman"] for row in ours["evaluations"]}
        assert curve == theirs.intermediate_values
        assert ours["value"] == theirs.value == max(curve.values())
        assert ours["run"]["loss"] == [theirs.params["loss"]]
    assert [row["state"] for row in csv.DictReader(io.StringIO(invoke("trials", file, "--csv").stdout))] == [
        t["state"] for t in trials
    ]
    assert len(invoke("trials", file).stdout.splitlines()) == 11


def test_a_study_is_found_by_name_and_storage(file):
    storage = f"sqlite:///{Path(file).parent}/runs/studies.db"
    assert cli_json("status", "tiny", "--storage", storage) == cli_json("status", file)
    assert re.search(r"tiny +spearman", cli("list", env={**os.environ, "HPTUNE_STORAGE": storage}).stdout)
    assert "Did you mean tiny?" in invoke("status", "tny", "--storage", storage, status=2).stderr
    assert "holds no study" in invoke("status", "tiny", status=2).stderr
    assert not Path("runs").exists()


def test_only_the_kept_models_are_on_disk(file):
    kept = {trial["model"] for trial in cli_json("trials", file)} - {None}
    assert 2 <= len(kept) <= 3
    assert {str(path) for path in Path(file).parent.glob("runs/tiny/*/trial-*/*")} == kept


def test_the_export_loads_without_hptune_and_gives_the_recorded_scores(file):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    invoke("export", file, "--to", "best")
    assert not any("hptune" in path.read_text() for path in Path("best").rglob("*.json"))
    model, recorded = SentenceTransformer("best"), hptune.load(file).verdict.best
    for seed, split in enumerate(("validation", "test"), 1):
        columns = zip(*(row.values() for row in tiny.rows("scored", 30, seed)), strict=True)
        assert EmbeddingSimilarityEvaluator(*map(list, columns))(model)["spearman_cosine"] == pytest.approx(
            recorded[split], abs=0.001
        )
    assert cli_json("evaluate", file, "--weights", "best/", "--split", "test")["value"] == pytest.approx(recorded.test)
    card, best = Path("best/README.md").read_text(), hptune.load(file).best
    digest = tiny.prepare(file)[1].summary["train"]["digest"]
    for fact in (
        f"| train | 48 | {digest} |",
        f"| lr | {best.params['lr']} | yes |",
        f"{recorded.test:.4f}",
        "torch 2.",
    ):
        assert fact in card
    assert best.settings["model"] not in card
    assert (
        max(e.metrics["spearman"] for e in tiny.training("best/study.yaml").events() if hasattr(e, "metrics"))
        == best.value
    )
    assert "overwrites nothing" in invoke("export", file, "--to", "best", status=2).stderr


def test_weights_that_were_not_kept_are_refused_with_the_way_to_make_them(file):
    gone = next(trial["number"] for trial in cli_json("trials", file) if trial["model"] is None)
    assert f"--trial {gone}` makes them" in invoke("export", file, "--to", "x", "--trial", gone, status=2).stderr
    assert "has no trial 99" in invoke("evaluate", file, "--weights", "trial:99", status=2).stderr


def test_train_reproduces_a_trial(copied):
    trial = [trial for trial in cli_json("trials", copied) if trial["state"] == "complete"][-1]
    again = cli_json("train", copied, "--trial", trial["number"])
    assert (again["value"], again["evaluations"]) == (trial["value"], trial["evaluations"])
    assert Path(again["model"], "model.safetensors").exists()


def test_running_again_adds_nothing_and_a_larger_budget_extends(copied):
    before = cli_json("trials", copied)
    invoke("run", copied)
    assert cli_json("trials", copied) == before
    result = hptune.run(copied, set={"search.trials": 12}, progress=False)
    assert len({str(trial.params) for trial in result.study.trials}) == 12
    assert result.best.value == result["best"]["value"] == result.study.best_value


def test_delete_asks_and_removes_only_its_own_files(copied, file):
    Path("copy/runs/tiny/notes.txt").write_text("mine")
    invoke("delete", copied, status=2, input="n\n")
    invoke("delete", copied, input="y\n")
    assert [path.name for path in Path("copy/runs/tiny").iterdir()] == ["notes.txt"]
    invoke("status", copied, status=2)
    assert Path(cli_json("status", file)["best"]["model"]).is_dir()


@pytest.mark.parametrize("command", ["--help", "status", "check"])
def test_looking_never_imports_torch(file, tiny_model, command):
    arguments = {"status": [file], "check": [tiny.save(tiny.study(tiny_model))]}.get(command, [])
    imports = cli(command, *arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert re.search(r"\| +typer$", imports, re.MULTILINE)
    assert not re.search(r"\| +torch$", imports, re.MULTILINE)
    if command == "--help":
        assert not re.search(r"\| +optuna$", imports, re.MULTILINE)


def test_the_dashboard_shows_the_curves_the_parameters_and_the_metric(file, start):
    browser_path = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    server = start("dashboard", file, "--port", "0")
    link, address = until(lambda: re.search(r"((http://127\.0\.0\.1:\d+)\S*) ", server.output)).groups()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.route("**", lambda route: route.continue_() if route.request.url.startswith(address) else route.abort())
        page.goto(link)
        page.wait_for_selector("#graph-intermediate-values .scatterlayer .trace")
        assert page.locator("#graph-intermediate-values .scatterlayer .trace").count() == 10
        assert "spearman" in page.text_content("#plot-history")
        assert "optimizer.betas" in page.text_content("body")
        assert "On this test set the best model" in page.text_content("body")
        page.goto(f"{link}/trials")
        page.wait_for_selector("text=trainable_parameters")
        right_edges = "[...document.querySelectorAll('main *')].map((e) => e.getBoundingClientRect().right)"
        assert max(page.evaluate(right_edges)) <= page.viewport_size["width"] + 1
    server.send_signal(signal.SIGINT)
    assert server.wait(PATIENCE) == 130


def test_the_verdict_compares_the_models_on_the_test_split(ran):
    verdict = hptune.load(ran[0]).verdict
    for baseline in ("untuned", "defaults"):
        interval = verdict.intervals[baseline]
        assert interval.difference == pytest.approx(verdict.best.test - verdict[baseline].test)
        assert interval.low < interval.difference < interval.high
        assert verdict[f"against_{baseline}"] == ("better" if interval.low > 0 else "tie")
        assert f"{interval.low:+.4f} to {interval.high:+.4f}" in ran[1].stdout
    assert verdict.against_untuned == "better"
