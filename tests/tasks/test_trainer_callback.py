"""`hptune.TrainerCallback` in the real trainers. Each result is compared with the same script outside hptune."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import hptune
from hptune.core.errors import TrialFailed
from hptune.runners.hf_trainer.link import Link, TrainerFolder, listening
from hptune.runners.hf_trainer.scores import study_metrics
from tests import tiny
from tests.tasks import trainer_script

pytestmark = pytest.mark.usefixtures("warm_child")

MODEL_FILES = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
WORSENING = {"shift": 1, "save_strategy": "epoch", "load_best_model_at_end": True}


@pytest.fixture
def run(tiny_model):
    shutil.copy(trainer_script.__file__, "train.py")

    def run(params, **keys):
        values = {"task": "function", "objective": "train.py:objective", "metric": "loss", "direction": "minimize"}
        values |= {"params": {"model": tiny_model, **params}, "search": {"trials": 1}, **keys}
        return hptune.run({key: value for key, value in values.items() if value})

    return run


@pytest.fixture
def outside(tiny_model):
    def outside(params):
        trainer = trainer_script.train({"model": tiny_model, **params, "crash_at": None})
        Path("begun").unlink()
        return trainer

    return outside


def logged(trainer, name="eval_loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def reported(trial, name="loss"):
    return [evaluation.metrics[name] for evaluation in trial.evaluations]


def loss_of(folder, shift=0):
    return trainer_script.classifier(str(folder), shift)[0].evaluate()["eval_loss"]


def test_importing_hptune_imports_no_library():
    code = "import sys, hptune; hptune.InputError; print({'torch', 'transformers', 'optuna'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_outside_hptune_it_changes_nothing(tiny_model):
    def train(*callbacks):
        trainer, _ = trainer_script.classifier(tiny_model, callbacks=callbacks, save_strategy="no", learning_rate=0.02)
        trainer.train()
        return logged(trainer), trainer.args.to_dict()

    callback = hptune.TrainerCallback()
    assert callback.checkpoint is None
    assert train(callback) == train()
    assert [path.name for path in Path().rglob("*")] == ["output"]


@pytest.mark.parametrize(
    "params",
    [
        {"shift": 1, "shows_tokenizer": False, "eval_on_start": True},
        {
            "shift": 1,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_strategy": "best",
            "metric_for_best_model": "loss",
        },
    ],
)
def test_each_evaluation_is_reported_and_the_best_model_is_exported(params, run, outside):
    result, losses = run(params), logged(outside(params))
    losses = losses[1:] if "eval_on_start" in params else losses
    assert reported(result.trials[0]) == losses
    assert losses[-1] > min(losses)
    assert set(result.trials[0].evaluations[0].metrics) == {"loss", "accuracy"}
    exported = result.export("best-model")
    assert {path.name for path in exported.iterdir()} == MODEL_FILES | {"README.md", "study.yaml"}
    assert loss_of(exported, shift=1) == result.best.value == min(losses)
    assert Path("output/model.safetensors").is_file()


@pytest.mark.parametrize(
    ("params", "begun"),
    [
        ({"resume": "passed", "build": "encoder"}, "1233"),
        ({"resume": "passed", "epochs": 6, "patience": 2, **WORSENING}, "1233"),
        ({"resume": "dropped"}, "123" + "1" + "123"),
        ({"resume": "passed", "save_only_model": True}, "123" + "123"),
        ({}, "123" + "123"),
    ],
)
def test_a_trial_that_crashed_equals_the_unbroken_run(params, begun, run, outside):
    unbroken = outside(params)
    result = run({**params, "crash_at": 3})
    assert reported(result.trials[0]) == logged(unbroken)
    assert Path("begun").read_text() == begun
    assert json.loads(Path("final").read_text())["eval_loss"] == unbroken.evaluate()["eval_loss"]
    assert Path(result.best.model, "modules.json").exists() == ("build" in params)


@pytest.mark.parametrize("habit", ["eval_on_start", "adds_later"])
def test_a_resumed_trial_stops_early_where_the_unbroken_run_does(habit, run, outside):
    params = {"resume": "passed", "epochs": 8, "patience": 3, habit: True, **WORSENING}
    losses = logged(outside(params))[habit == "eval_on_start" :]
    assert 3 < len(losses) < 8
    assert reported(run({**params, "crash_at": 3}).trials[0]) == losses
    assert Path("begun").read_text().startswith("1233")


def test_a_peft_model_is_kept_with_its_tokenizer(run):
    kept = Path(run({"lora": True, "shows_tokenizer": False, "epochs": 1}).best.model)
    assert {"adapter_model.safetensors", "tokenizer.json"} <= {path.name for path in kept.iterdir()}


def test_push_to_hub_uploads_only_what_the_script_saves_for_itself(tiny_model):
    with (
        mock.patch("transformers.trainer.hf_api") as hub,
        mock.patch("transformers.Trainer.create_model_card"),
        listening(Link(TrainerFolder(Path("trial").absolute()), lambda report: None)),
    ):
        trainer = trainer_script.train({"model": tiny_model, "push_to_hub": True, "hub_strategy": "all_checkpoints"})
        assert hub().upload_folder.call_args_list == []
        trainer.save_model()
    assert [call.kwargs["folder_path"] for call in hub().upload_folder.call_args_list] == ["output"]


def test_a_command_is_resumed_whatever_becomes_of_its_input_and_output(run, outside):
    losses = logged(outside({}))
    command = ["sh", "-c", f'exec {sys.executable} train.py "$HPTUNE_PARAMS" </dev/null >log']
    result = run(
        {"resume": "passed", "crash_at": 3}, task="command", objective=None, command=command, metric="eval_loss"
    )
    assert reported(result.trials[0], "eval_loss") == losses
    assert Path("begun").read_text() == "1233"
    assert loss_of(result.export("best-model")) == min(losses)


def test_trials_are_paused_and_only_strong_ones_are_promoted(run, outside, capsys):
    rates = [0.005, 1e-5, 2e-5, 0.02, 1e-6]
    search = {"trials": len(rates), "try_first": [{"lr": rate} for rate in rates]}
    result = run({"resume": "passed", "epochs": 4, "lr": {"choices": rates}}, search=search)
    assert "continues after epoch" in capsys.readouterr().err
    assert "pruned" in [trial.state for trial in result.trials]
    assert len(Path("begun").read_text()) == sum(trial.epochs for trial in result.trials) < 4 * len(rates)
    for trial in result.trials:
        if trial.state == "complete":
            assert reported(trial) == logged(outside({"epochs": 4, "lr": trial.params.lr}))


def test_an_optuna_objective_is_pruned_and_keeps_the_model_that_has_its_score(run, outside, tiny_model):
    def objective(trial):
        returns = trial.suggest_categorical("returns", ["best", "last", "loaded best", "nothing"])
        params = {"best": {"shift": 1}, "last": {"shift": 1}, "loaded best": WORSENING}.get(returns, {"lr": 5})
        try:
            trainer = trainer_script.train({"model": tiny_model, **params})
        except Exception:
            return 0
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        return min(losses) if returns == "best" else trainer.evaluate()["eval_loss"]

    losses = logged(outside({"shift": 1}))
    first = [{"returns": returns} for returns in ("best", "last", "loaded best", "nothing")]
    search = {"trials": 4, "try_first": first, "pruner": {"name": "median", "n_startup_trials": 3}}
    values = {"task": "optuna", "objective": objective, "direction": "minimize", "search": search}
    *complete, pruned = hptune.run(values, progress=False).trials
    assert [trial.value for trial in complete] == [min(losses), losses[-1], min(losses)]
    assert [loss_of(trial.model, shift=1) for trial in complete] == [trial.value for trial in complete]
    assert list(hptune.load(values).study.trials[0].intermediate_values.values()) == losses
    assert pruned.state == "pruned"
    assert Path("begun").read_text() == "123" * 3 + "1"


def test_an_objective_that_reports_and_stops_for_itself_keeps_its_curve_and_its_last_model(tiny_model):
    def objective(trial):
        class ReportAndStop(trainer_script.transformers.TrainerCallback):
            def on_evaluate(self, args, state, control, metrics, **_):
                trial.report(metrics["eval_loss"], state.global_step)

            def on_step_end(self, args, state, control, **_):
                control.should_training_stop |= state.global_step == 5

        callbacks = [hptune.TrainerCallback(), ReportAndStop()]
        arguments = {"eval_strategy": "steps", "eval_steps": 2, "learning_rate": 0.02}
        trainer, _ = trainer_script.classifier(tiny_model, callbacks=callbacks, **arguments)
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    values = {"task": "optuna", "objective": objective, "direction": "minimize", "search": {"trials": 1}}
    result = hptune.run(values, progress=False)
    assert loss_of(result.trials[0].model) == result.best.value
    assert list(result.study.trials[0].intermediate_values) == [2, 4, 5]


def test_a_training_without_evaluations_is_scored_by_the_one_after_it(run):
    def objective(params):
        trainer = trainer_script.train(params)
        trainer.evaluate(trainer.train_dataset, metric_key_prefix="train")
        trainer.evaluate()
        trainer.evaluate(trainer.train_dataset)

    result = run({"eval_strategy": "no", "save_strategy": "no"}, objective=objective)
    assert reported(result.trials[0]) == [loss_of(result.export("best-model"))]


def test_several_evaluation_sets_make_one_report(run):
    result = run({"eval_sets": ["a", "b"]}, metric="b_loss")
    assert reported(result.trials[0], "a_loss") == reported(result.trials[0], "b_loss")
    assert len(result.trials[0].evaluations) == 3


@pytest.mark.parametrize(
    ("names", "direction", "tracked", "expected"),
    [
        (["loss", "accuracy", "runtime"], "maximize", (None, None), "accuracy"),
        (["loss", "accuracy"], "minimize", (None, None), "loss"),
        (["loss", "accuracy"], "maximize", ("loss", False), "accuracy"),
        (["loss", "wer"], "minimize", ("wer", False), "wer"),
        (["loss", "accuracy", "f1"], "maximize", ("eval_f1", True), "f1"),
        (["loss", "accuracy", "f1"], "maximize", (None, None), None),
        (["loss"], "maximize", (None, None), None),
    ],
)
def test_a_study_that_names_no_metric_takes_the_one_that_suits_its_direction(names, direction, tracked, expected):
    study, _ = tiny.prepare({"task": "command", "command": ["train"], "direction": direction})
    metrics = {f"eval_{name}": float(index) for index, name in enumerate(names)}
    report = SimpleNamespace(metrics=metrics, metric_for_best_model=tracked[0], greater_is_better=tracked[1])
    if expected:
        assert study_metrics(report, study, may_infer=True)["score"] == metrics[f"eval_{expected}"]
    else:
        with pytest.raises(TrialFailed, match="name one of them as `metric`"):
            study_metrics(report, study, may_infer=True)


@pytest.mark.parametrize(
    ("params", "keys", "reason"),
    [
        ({}, {"metric": "f1"}, "has loss, accuracy, but not the study's metric, f1"),
        ({"resume": "output/checkpoint-3"}, {}, "resumed at step 3 from a checkpoint of another run"),
        ({}, {"objective": "train.py:twice"}, "follows one training in each trial"),
        ({}, {"objective": "train.py:error_rate", "metric": None}, "not among the scores that the Trainer reported"),
    ],
)
def test_a_trial_fails_rather_than_record_the_wrong_score(params, keys, reason, run, outside):
    if "resume" in params:
        outside({"epochs": 1})
    with pytest.raises(hptune.HptuneError):
        run(params, **keys)
    assert reason in hptune.load("study").trials[0].reason
