"""Has release 2 write the folder release_2/: stored studies and their exports, and what release 2 said about them.

    git worktree add ../release-2 b17b89a
    PYTHONPATH=../release-2 python tests/compatibility/record_release_2.py

Run it only to add a case. A test that fails on the recorded files has found a break.
"""

import json
import os
import shutil
import signal
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from recording import OBJECTIVES, PROGRAM, interrupt_own_code, own_code_study, record, training_study

from hptune.storage.trial_writer import TrialWriter
from tests import tiny, tiny_chat, warm_child

ENVIRONMENT = {"SCALE": "2.125", "SERVICE_TOKEN": "not-a-real-token"}
"""Release 2 hid the second variable in what it stored, and not the first."""

SCALED_PROGRAM = PROGRAM.replace(
    "file = Path(",
    'assert sys.argv[2] == "--token=" + os.environ["SERVICE_TOKEN"]\nparams["x"] *= float(sys.argv[1])\nfile = Path(',
)

OPTUNA_SCRIPT = """from objectives import train_epoch


def objective(trial):
    x = trial.suggest_float("x", 0.1, 1.0)
    if trial.suggest_categorical("kind", ["damped", "plain"]) == "damped":
        x /= trial.suggest_int("divisor", 2, 5)
    trial.set_user_attr("step", x)
    weight = 0.0
    for epoch in range(4):
        weight = train_epoch(weight, x, trial.number, epoch)
        trial.report(weight, epoch)
    (trial.directory / "weight.txt").write_text(str(weight))
    return weight
"""

EXPORTS = {
    "mean-pooled": ["mean-pooled.yaml"],
    "regression": ["regression.yaml"],
    "lora-merged": ["lora.yaml"],
    "lora-adapter": ["lora.yaml", "--format", "adapter"],
}


def write_studies():
    tiny.encoder(Path("model"))
    tiny.encoder(Path("other-model"), "distilbert", layers=1)
    tiny_chat.model(Path("chat-model"), "chatml")
    for name, code in {"objectives.py": OBJECTIVES, "program.py": SCALED_PROGRAM, "script.py": OPTUNA_SCRIPT}.items():
        Path(name).write_text(code)
    tiny.write_csv("new.csv", tiny.rows("texts", 4, seed=9))
    Path("new.jsonl").write_text("".join(json.dumps({"messages": m}) + "\n" for m in tiny_chat.conversations(2, 9)))
    for seed, split in enumerate(("train", "validation")):
        texts = tiny.rows("texts", 60, seed)
        prices = [{**row, "score": 1000 + 800 * (n % 6) + 7 * n} for n, row in enumerate(texts)]
        tiny.write_csv(f"prices-{split}.csv", prices)

    two_rates = {"epochs": 3, "lr": {"choices": [0.003, 0.01], "default": 0.003}}
    probe = {"head": "probe", "pooling": "mean"}
    classifier = training_study("classification", "classes", probe | {"lr": 0.003}, trials=1)
    plain = classifier | {"params": {"model": "./model", "batch_size": 8, **two_rates}, "search": {"pruner": "none"}}
    prices = {"train": "prices-train.csv", "validation": "prices-validation.csv", "score_range": [1000, 6000]}
    lora = {"adaptation": "lora", "lora.r": 2, "generation.max_new_tokens": 6, **two_rates}
    auto_search = {"models": ["./model", "./other-model"], "trials": 6, "keep_models": 1}
    studies = {
        "auto": classifier | {"params": {"model": "auto"}, "search": auto_search},
        "mean-pooled": classifier,
        "regression": plain | {"data": prices, "params": plain["params"] | probe, "metric": "mae"},
        "held-out": plain | {"data": {"train": "classes-train.csv"}},
        "lora": tiny_chat.study("./chat-model", tiny_chat.conversations(48), params=lora, search={"pruner": "none"}),
        "optuna": {
            "task": "optuna",
            "objective": "script.py:objective",
            "direction": "maximize",
            "search": {"trials": 6, "pruner": "none", "try_first": [{"kind": "damped"}, {"kind": "plain"}]},
        },
        "variables": own_code_study(["python", "program.py", "${SCALE}", "--token=${SERVICE_TOKEN}"]),
    }
    for name in ("train.csv", "validation.csv", "test.csv"):
        Path(name).unlink()
    for name, values in studies.items():
        tiny.save(values, f"{name}.yaml")
    return list(studies)


def interrupt_training(name, number):
    """Sends SIGTERM once that trial has stored its first evaluation."""
    store = TrialWriter.record

    def store_and_interrupt(trial, evaluated, decide):
        decision = store(trial, evaluated, decide)
        if trial.stored.number == number:
            signal.raise_signal(signal.SIGTERM)
        return decision

    with mock.patch.object(TrialWriter, "record", store_and_interrupt):
        tiny.invoke("run", f"{name}.yaml", status=128 + signal.SIGTERM)


def predictions(model):
    file = Path("scratch/predictions.jsonl")
    file.unlink(missing_ok=True)
    tiny.invoke("predict", model, "new.jsonl" if "lora" in model else "new.csv", "--to", file)
    return [json.loads(line) for line in file.read_text().splitlines()]


def record_studies():
    os.environ |= {**ENVIRONMENT, "EPOCH_LOG": str(Path("scratch/epochs.log").absolute())}
    warm_child.install(pytest.MonkeyPatch())
    names, outputs = write_studies(), {"environment": ENVIRONMENT}
    tiny.invoke("run", "mean-pooled.yaml")
    for name, number in {"auto": 3, "regression": 1, "held-out": 1, "lora": 1}.items():
        interrupt_training(name, number)
    interrupt_own_code("optuna", hold_at="3 2")
    interrupt_own_code("variables", hold_at="1 2")
    for folder, arguments in EXPORTS.items():
        tiny.invoke("export", *arguments, "--to", f"exports/{folder}")
    for command in ("status", "trials"):
        outputs[command] = {name: tiny.cli_json(command, f"{name}.yaml") for name in names}
    models = [f"{name}.yaml" for name in names if name not in ("optuna", "variables")]
    exports = [f"exports/{folder}" for folder in EXPORTS if folder != "lora-adapter"]
    outputs["predict"] = {model: predictions(model) for model in models + exports}

    # Release 2 finishes the studies itself, and the unfinished ones are then put back.
    shutil.copytree("runs", "scratch/unfinished")
    outputs["resumed"] = {}
    for name in names:
        if outputs["status"][name]["counts"]["paused"]:
            tiny.invoke("run", f"{name}.yaml")
            outputs["resumed"][name] = tiny.cli_json("trials", f"{name}.yaml")
    assert outputs["resumed"].keys() == set(names) - {"mean-pooled"}, list(outputs["resumed"])
    shutil.rmtree("runs")
    shutil.move("scratch/unfinished", "runs")
    return {"outputs": outputs}


if __name__ == "__main__":
    root = Path(tiny.__file__).parents[1]
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    assert version == "0.1.0" and (root / "hptune/tasks/optuna").is_dir(), "PYTHONPATH must name release 2"
    record(2, record_studies)
