"""A study's variables work, and their values are neither stored nor shared."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import hptune
from hptune.storage import catalog
from hptune.study.open import Target
from tests import tiny, wandb_files
from tests.tiny import invoke

PROGRAM = """
import os, sys
print(sys.argv, dict(os.environ))
open(os.environ["HPTUNE_TRIAL_DIRECTORY"] + "/weights", "w").close()
if os.environ["HPTUNE_TRIAL_NUMBER"] == "1":
    sys.exit(f"cannot use {sys.argv[1:]}")
print("hptune saved:", sum("HUS" in word or "=9081" in word for word in sys.argv), flush=True)
input()
"""
VARIABLES = {"WHO": "HUSH-who", "TAG": "HUSH-tag", "GITHUB_PAT": "HUSH-pat", "NUMBER": "90817263", "EPOCHS": "1"}
ARGUMENTS_WITH_VALUES = 6


@pytest.fixture
def file(monkeypatch):
    for name, value in {**VARIABLES, "HF_TOKEN": "HUSH-unnamed"}.items():
        monkeypatch.setenv(name, value)
    Path("train.py").write_text(PROGRAM)
    command = [
        sys.executable,
        "train.py",
        "--who=${WHO}",
        "${GITHUB_PAT}",
        "--api-key",
        "TYPED-HUSH",
        "x://u:TYPED-HUSH2@h",
    ]
    params = {"x": {"low": 0.0, "high": 1.0}, "tag": "${TAG:-none}", "pin": "${NUMBER}", "epochs": "${EPOCHS}"}
    values = {"task": "command", "command": command, "direction": "maximize", "params": params}
    return tiny.save({**values, "search": {"trials": 2}})


def leaks(*places, pattern=rb"HUSH|90817263"):
    files = [file for place in map(Path, places) for file in (place, *place.rglob("*")) if file.is_file()]
    assert files
    return [str(file) for file in files if re.search(pattern, file.read_bytes())]


def share(monkeypatch, file):
    for name in VARIABLES:
        monkeypatch.delenv(name)
    invoke("export", file, "--to", "out")
    invoke("report", file)
    assert "cannot use" in Path("study-report.html").read_text()
    assert leaks("out", "study-report.html") == []


def test_no_value_is_stored_logged_or_shared_and_the_export_trains_again(file, monkeypatch):
    printed = invoke("run", file, "--set", "tracking={tensorboard: true, wandb: true}")
    assert "HUSH" not in printed.stdout + printed.stderr
    assert hptune.load(file).best.value == ARGUMENTS_WITH_VALUES
    assert leaks("runs", pattern=rb"(?<!TYPED-)HUSH|90817263") == []
    assert leaks("runs/study") == []
    assert len(wandb_files.runs("runs")) == 2
    share(monkeypatch, file)
    assert "epochs: ${EPOCHS}" in Path("out/study.yaml").read_text()
    for name, value in {**VARIABLES, "API_KEY": "HUSH-key", "PASSWORD": "HUSH-password"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("COMMAND_FOLDER", str(Path(sys.executable).parent))
    assert tiny.cli_json("train", "out/study.yaml")["value"] == ARGUMENTS_WITH_VALUES


@pytest.mark.parametrize(("name", "value"), [("WHO", "HUSH-2"), ("TAG", "a"), ("EPOCHS", "2")])
def test_a_changed_variable_is_refused_without_showing_it(file, monkeypatch, name, value):
    invoke("submit", file)
    monkeypatch.setenv("GITHUB_PAT", "HUSH-renewed")
    invoke("submit", file)
    monkeypatch.setenv(name, value)
    refusal = invoke("submit", file, status=2).stderr
    assert len(re.findall(r"\n  \S+ was ", refusal)) == 1
    assert "HUSH" not in refusal


def test_a_url_may_get_a_new_password_but_not_a_new_host(file, monkeypatch):
    for url, status in {"x://u:first@a/b": 0, "x://u:second@a/b": 0, "x://u:second@other/b": 2}.items():
        monkeypatch.setenv("TAG", url)
        invoke("submit", file, status=status)


def test_a_queue_worker_reads_the_variables_but_for_plain_numbers(file, monkeypatch):
    invoke("submit", file, "--set", "search.trials=1")
    assert leaks("runs", pattern=rb"(?<!TYPED-)HUSH|90817263") == []
    monkeypatch.delenv("EPOCHS")
    monkeypatch.setenv("TAG", "another")
    assert "params.tag was different" in invoke("worker", "--until-idle", status=1).stderr
    monkeypatch.setenv("TAG", VARIABLES["TAG"])
    invoke("worker", "--until-idle")
    assert hptune.load(file).best.value == ARGUMENTS_WITH_VALUES


def test_a_study_that_an_earlier_version_stored_with_its_values_resumes_and_shares_none(file, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("hptune.study.register.as_run", lambda study: study.document.expanded())
        earlier.setattr("hptune.study.register.with_digests", lambda study, identity: identity)
        earlier.setattr("hptune.config.secrets.Secrets.scrub", lambda self, value: value)
        earlier.setattr("hptune.config.secrets.Secrets.hide", lambda self, value: value)
        earlier.setattr("hptune.config.secrets.Secrets.settings", lambda self, settings: settings)
        invoke("run", file)
    with Target.of(file).database() as database:
        assert "HUSH-pat" in catalog.get(database, "study").identity["command"]
    with monkeypatch.context() as unset:
        share(unset, file)
    invoke("run", file, "--set", "search.trials=3")
    assert hptune.load(file).counts.complete == 2
    shutil.rmtree("out")
    monkeypatch.setenv("WHO", "HUSH-else")
    assert "HUSH" not in invoke("run", file, status=2).stderr
    share(monkeypatch, file)


@pytest.mark.usefixtures("warm_child")
def test_a_built_in_task_shares_its_model_and_data_as_variables(tiny_model, monkeypatch):
    values = tiny.study(shutil.copytree(tiny_model, Path("HUSH-model").absolute()), task="classification")
    Path("HUSH-data").mkdir()
    values["data"] = {
        **values["data"],
        "train": "${DATA_DIR}/" + Path(shutil.copy(values["data"]["train"], "HUSH-data")).name,
    }
    values["params"] = {"model": "${MODEL}", "epochs": "${EPOCHS}"}
    values |= {"trust_remote_code": "${TRUST}", "search": {"trials": 1}}
    for name, value in {"MODEL": "./HUSH-model", "DATA_DIR": "HUSH-data", "EPOCHS": "1", "TRUST": "no"}.items():
        monkeypatch.setenv(name, value)
    invoke("run", file := tiny.save(values))
    invoke("export", file, "--to", "out")
    invoke("report", file)
    assert leaks("out", "study-report.html") == []
    assert "model: ${MODEL}" in Path("out/study.yaml").read_text()
    with Target.of(file).database() as database:
        assert catalog.get(database, "study").definition.as_run["trust_remote_code"] is False
