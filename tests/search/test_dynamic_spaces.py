"""Sampling and pruning for objectives that suggest their own parameters."""

import statistics
import textwrap

import optuna
import pytest

import hptune
from tests import tiny
from tests.objectives import run, study_file, trials

pytestmark = pytest.mark.usefixtures("child_in_a_thread")

BRANCHING = """
    import optuna
    def objective(trial):
        x = trial.suggest_float("x", -10, 10)
        if trial.number == 1:
            raise optuna.TrialPruned
        y = trial.suggest_float("y", 1e-3, 1e3, log=True)
        if trial.number == 2:
            return float("nan")
        kind = trial.suggest_categorical("kind", ["plain", [1, 2]])
        extra = trial.suggest_int("depth", 0, 2) if kind == "plain" else trial.suggest_float("c", 0, 1, step=0.1)
        trial.set_constraint("positive", -x - 9)
        return (x - 3) ** 2 + extra / 10
"""


@pytest.mark.parametrize(
    ("sampler", "count"),
    [
        ("tpe", 28),
        ({"name": "cmaes", "popsize": 4}, 60),
        ({"name": "nsga2", "population_size": 5, "mutation_prob": 0.1}, 24),
        pytest.param({"name": "gp", "n_startup_trials": 6}, 13, marks=pytest.mark.slow),
    ],
    ids=["tpe", "cmaes", "nsga2", "gp"],
)
def test_a_sampler_learns_in_a_branching_space_where_trials_end_halfway(sampler, count):
    done = run(study_file(BRANCHING, trials=count, sampler=sampler))
    complete = [trial["params"] for trial in done if trial["state"] == "complete"]
    assert len(complete) == count - 2
    assert all(("depth" in params) != ("c" in params) == (params["kind"] != "plain") for params in complete)
    # Random draws have a median distance of 5.
    assert statistics.median(abs(params["x"] - 3) for params in complete[-count // 4 :]) < 2


def test_qmc_continues_its_sequence_in_a_second_run():
    file = study_file("def objective(trial): return trial.suggest_float('x', 0, 1)", trials=4, sampler="qmc")
    run(file)
    values = [trial["value"] for trial in run(file, set={"search.trials": 9})]
    assert sorted(values[1:]) == [eighths / 8 for eighths in range(8)]


def test_random_draws_differ_between_parameters_and_between_runs():
    code = "def objective(trial): return trial.suggest_float('x', 0, 1) + trial.suggest_float('y', 0, 1)"
    file = study_file(code, trials=3, sampler="random")
    run(file)
    done = run(file, set={"search.trials": 6})
    assert len({value for trial in done for value in trial["params"].values()}) == 12


CURVES = """
    import optuna
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.suggest_int("epochs", 2, 2)
        for step in range(0, 160, 10):
            trial.report(x + (1 + x * 7 % 1) / (2 + step / 10), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x - 1
"""
XS = [0.5, 0.9, 0.3, 0.52, 0.7, 0.28, 0.1, 0.43, 0.95, 0.05, 0.33, 0.15]


@pytest.mark.parametrize(
    ("name", "kind", "arguments"),
    [
        ("median", "MedianPruner", {"n_startup_trials": 2, "n_warmup_steps": 25, "interval_steps": 20}),
        ("halving", "SuccessiveHalvingPruner", {"min_resource": 10, "reduction_factor": 2}),
        ("hyperband", "HyperbandPruner", {"min_resource": 10}),
    ],
)
def test_a_pruner_stops_the_same_trials_at_the_same_steps_as_under_optuna(name, kind, arguments):
    given = [{"x": x} for x in XS]
    file = study_file(CURVES, trials=len(XS), try_first=given, pruner={"name": name, **arguments})
    ours = hptune.run(file, progress=False).study.trials
    namespace, study = {}, optuna.create_study(study_name="study", pruner=getattr(optuna.pruners, kind)(**arguments))
    exec(textwrap.dedent(CURVES), namespace)
    for params in given:
        study.enqueue_trial(params)
    study.optimize(namespace["objective"], len(XS))
    assert {trial.state.name for trial in ours} == {"COMPLETE", "PRUNED"}
    for mine, theirs in zip(ours, study.trials, strict=True):
        assert (mine.state, mine.value, mine.last_step) == (theirs.state, theirs.value, theirs.last_step)


def test_promote_stops_weak_trials_at_a_rung_counted_in_reports_and_pauses_none():
    done = run(study_file(CURVES, trials=len(XS), try_first=[{"x": x} for x in XS]))
    assert {(trial["state"], trial["epochs"]) for trial in done} <= {
        ("complete", 16),
        *(("pruned", n) for n in (2, 4, 8)),
    }
    assert [done[number]["state"] for number in (0, 1, 8, 9)] == ["complete", "pruned", "pruned", "complete"]
    assert hptune.load("study.yaml").best.value == 0.05 - 1


def test_promote_still_answers_an_objective_that_asks_between_rungs():
    code = CURVES.replace("if trial.should_prune():", "if step % 50 == 40 and trial.should_prune():")
    done = run(study_file(code, trials=2, try_first=[{"x": 0.1}, {"x": 0.9}]))
    assert [(trial["state"], trial["epochs"]) for trial in done] == [("complete", 16), ("pruned", 5)]


def test_promote_does_not_prune_for_the_sake_of_trials_that_break_their_constraints():
    code = CURVES.replace("return x - 1", "trial.set_constraint('too good', 0.4 - x); return x")
    done = run(study_file(code, trials=3, try_first=[{"x": x} for x in (0.01, 0.02, 0.9)]))
    assert (done[0]["feasible"], done[2]["state"]) == (False, "complete")


def test_given_values_are_used_and_those_that_do_not_fit_are_named():
    code = """
        def objective(trial):
            trial.suggest_categorical("kind", ["a", "b"])
            return trial.suggest_float("x", 0, 1) + trial.suggest_int("n", 1, 1000)
    """
    given = [{"x": 5, "typo": 1}, {"kind": "c"}]
    file = study_file(code, keys={"params": {"n": 10, "unused": 1}}, trials=3, try_first=given)
    said = tiny.invoke("run", file).stderr
    first, second, third = trials(file)
    assert (first["value"], first["origin"], third["params"]["n"], third["origin"]) == (15, "try_first", 10, None)
    assert second["reason"] == 'it is given kind="c", but the objective suggests from a, b'
    for notice in ("x=5 is used as given", "search.try_first has typo", "params has unused"):
        assert said.count(notice) == 1


def test_a_warm_start_takes_the_values_that_are_within_the_new_ranges():
    code = "def objective(trial): return trial.suggest_float('x', 0, 1) + trial.suggest_float('y', 0, 1)"
    best = min(run(study_file(code, trials=3)), key=lambda trial: trial["value"])["params"]
    file = study_file(code.replace("'y', 0, 1", "'y', 2, 3"), keys={"name": "next"}, trials=1, warm_start="study")
    (trial,) = run(file)
    assert trial["params"]["x"] == best["x"]
    assert 2 <= trial["params"]["y"] <= 3
