"""`hptune init train.py:objective`."""

from pathlib import Path

import pytest

from hptune.config.yaml_text import parse
from tests import tiny
from tests.objectives import run

OBJECTIVE = """\
import optuna
open("imported", "w").close()
def objective(trial):
    return trial.suggest_float("x", 0, 1)
"""
TPE = {"name": "tpe", "n_startup_trials": 10}


def init(search="", *flags, objective=OBJECTIVE, file="study.yaml"):
    main = "".join(f"    {line}\n" for line in search.splitlines())
    Path("train.py").write_text(objective + (main and f'if __name__ == "__main__":\n{main}'))
    said = tiny.invoke("init", "train.py:objective", "--to", file, *flags).stdout
    assert not Path("imported").exists()
    return parse(Path(file).read_text(), file)[0], said


@pytest.mark.usefixtures("child_in_a_thread")
def test_a_scripts_own_search_is_carried_over_and_runs_from_another_folder():
    search = """\
TRIALS = 2 * 2
pruner = optuna.pruners.MedianPruner(2, n_warmup_steps=30)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=7), pruner=pruner)
study.enqueue_trial({"x": 1e-05})
study.set_metric_names(["accuracy"])
study.optimize(objective, TRIALS, timeout=600)"""
    values, said = init(search, file="studies/s.yaml")
    assert (values["direction"], values["metric"]) == ("maximize", ["accuracy"])
    assert values["search"] == {
        "trials": 4,
        "timeout": 600,
        "sampler": {**TPE, "seed": 7},
        "pruner": {"name": "median", "n_startup_trials": 2, "n_warmup_steps": 30},
        "try_first": [{"x": 1e-5}],
    }
    assert "Not carried" not in said and "To do" not in said
    done = run("studies/s.yaml")
    assert (len(done), done[0]["metrics"]) == (4, {"accuracy": 1e-5})


@pytest.mark.parametrize(
    ("search", "direction"),
    [
        ("optuna.create_study().optimize(objective)", "minimize"),
        ("s = optuna.create_study(direction=optuna.study.StudyDirection.MAXIMIZE)", "maximize"),
        ("s = optuna.create_study(directions=['maximize'] * 2); s.optimize(objective)", ["maximize", "maximize"]),
        ("s = optuna.create_study(direction='maximize'); s.optimize(lambda t: objective(t))", "maximize"),
        ("a = optuna.create_study(); b = optuna.create_study(direction='maximize'); b.optimize(objective)", "maximize"),
        ("", None),
        ("optuna.create_study(direction=args.direction).optimize(objective)", None),
        ("optuna.create_study(**options).optimize(objective)", None),
        ("d = 'minimize'; d = 'maximize'; optuna.create_study(direction=d).optimize(objective)", None),
        ("d = ['minimize']; d.append('maximize'); optuna.create_study(directions=d).optimize(objective)", None),
        ("optuna.create_study().optimize(lambda t: -objective(t))", None),
        ("s = optuna.create_study(); s = optuna.create_study(direction='maximize'); s.optimize(objective)", None),
    ],
)
def test_the_direction_is_read_or_left_to_the_user_and_never_guessed(search, direction):
    values, said = init(search)
    assert values["direction"] == direction
    assert ("Set `direction` in study.yaml" in said) == (direction is None)
    if direction is None:
        assert "better, or less?" in tiny.invoke("run", "study.yaml", status=2).stderr


def test_optunas_defaults_are_written_out():
    values, _ = init("optuna.create_study().optimize(objective, n_trials=5)")
    assert values["search"] == {"trials": 5, "sampler": TPE, "pruner": "median"}


def test_what_cannot_be_carried_over_is_named():
    search = """\
sampler = optuna.samplers.NSGAIISampler(population_size=8, crossover=Blend(), constraints_func=limits)
study = optuna.create_study(storage="sqlite:///old.db", sampler=sampler, pruner=optuna.pruners.WilcoxonPruner())
study.enqueue_trial(best)
study.optimize(objective, n_trials=args.trials, n_jobs=4, callbacks=[log])"""
    values, said = init(search)
    assert values["search"] == {"trials": 20, "sampler": {"name": "nsga2", "population_size": 8}, "pruner": "none"}
    for lost in ("`args.trials` at train.py:9", "Blend()", "Wilcoxon", "storage", "`best`"):
        assert lost in said and lost in Path("study.yaml").read_text()
    assert "constraints_func" not in said
    assert "--workers" in said and "callbacks" in said


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("study = optuna.create_study()\nstudy.optimize(objective)\n", "train.py:6 starts the script's own search"),
        ("def main():\n    optuna.create_study().optimize(objective)\nmain()\n", "train.py:7 starts"),
        ("def objective(trial): return f()\ndef f(): return rows\nif __name__ == '__main__': rows = 1\n", "uses rows"),
    ],
)
def test_what_an_import_would_do_wrong_is_named(more, message):
    assert message in init(objective=OBJECTIVE + more)[1]


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        ("def objective(trial, rows): pass", (), "also needs rows"),
        ("def main():\n    def objective(trial): pass", (), "Move it to the top level"),
        ("class objective: pass", ("--task", "optuna"), "is a class"),
        ("def objectiv(trial): pass", ("--task", "optuna"), "Did you mean objectiv?"),
        ("def objective(trial): pass", ("--model", "bert"), "Give only --to"),
        ("def objective(trial:", (), "train.py:1: this is not valid Python"),
    ],
)
def test_an_objective_that_cannot_be_called_is_refused(code, flags, message):
    Path("train.py").write_text(code)
    assert message in tiny.invoke("init", "train.py:objective", *flags, status=2).stderr
    assert not Path("study.yaml").exists()


@pytest.mark.usefixtures("child_in_process")
def test_a_function_that_loads_rows_is_still_data_beside_an_objective():
    Path("train.py").write_text(f"{OBJECTIVE}def rows(split): return {tiny.rows('classes')}")
    tiny.invoke("init", "train.py:rows")
    assert "task: classification" in Path("study.yaml").read_text()


@pytest.mark.parametrize(("search", "is_named"), [("EPOCHS = 20", True), ("main()", True), ("x = 1", False)])
def test_a_global_that_the_main_guard_changes_is_named(search, is_named):
    objective = """\
EPOCHS = x = 1
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    return x * EPOCHS
def main():
    global EPOCHS
    EPOCHS = 20
"""
    _, said = init(search, objective=objective)
    assert ("which the script changes" in " ".join(said.split())) == is_named
    assert ("objective uses EPOCHS" in said) == is_named
