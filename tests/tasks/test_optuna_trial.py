"""The trial that an Optuna objective is given, and what becomes of its result."""

import inspect
from pathlib import Path

import optuna
import pytest

import hptune
from hptune.runners.objective.trial import ObjectiveTrial
from tests import tiny
from tests.objectives import run, study_file, trials
from tests.processes import quick_study

pytestmark = pytest.mark.usefixtures("child_in_a_thread")


def one_trial(body, **options):
    file = study_file(f"import math, optuna, numpy as np\ndef objective(trial):\n    {body}", trials=1, **options)
    try:
        return run(file)[0]
    except hptune.HptuneError:
        return trials(file)[0]


def test_the_signatures_are_those_of_optunas_trial():
    def signature(method):
        return [(each.name, each.kind, each.default) for each in inspect.signature(method).parameters.values()]

    # Samplers use `relative_params`, and objectives do not.
    public = {name for name in dir(optuna.Trial) if not name.startswith("_")} - {"relative_params"}
    assert {name for name in dir(ObjectiveTrial) if not name.startswith("_")} == public
    for name in public:
        theirs, ours = getattr(optuna.Trial, name), getattr(ObjectiveTrial, name)
        assert isinstance(ours, property) if isinstance(theirs, property) else signature(ours) == signature(theirs)


HABITS = """
import copy, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import optuna

def attempt(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return [repr(call(*arguments, **options)), len(caught)]
        except Exception as error:
            return type(error).__name__

def objective(trial):
    seen = [isinstance(trial, optuna.Trial), isinstance(trial, optuna.trial.BaseTrial), trial.number]
    seen += [attempt(trial.suggest_float, "x", 0, 1), attempt(trial.suggest_float, "x", 0, 1)]
    seen += [attempt(trial.suggest_float, "x", 5, 6), attempt(trial.suggest_int, "x", 0, 1)]
    seen += [attempt(trial.suggest_float, "x", 0.1, 1, log=True), attempt(trial.suggest_float, "bad", 2, 1)]
    seen += [attempt(trial.suggest_float, "bad", 0, 1, log=True), attempt(trial.suggest_categorical, "bad", [])]
    seen += [attempt(trial.suggest_int, "bad", 1, 9, step=0), attempt(trial.suggest_int, "one", 3, 3)]
    seen += [attempt(trial.suggest_categorical, "c", ["a", None]), attempt(trial.suggest_categorical, "c", ["a"])]
    with ThreadPoolExecutor(4) as pool:
        seen += pool.map(lambda _: trial.suggest_int("n", 0, 10**6), range(8))
    seen += [attempt(trial.should_prune), attempt(trial.report, np.float32(2), 0), attempt(trial.report, 3, 0)]
    seen += [attempt(trial.report, "high", 1), attempt(trial.report, 1, -1), attempt(trial.report, 1, None)]
    seen += [attempt(trial.report, float("nan"), 7.0), attempt(trial.report, float("inf"), 900)]
    seen += [attempt(trial.set_constraint, "size", -1), attempt(trial.set_constraint, "size", 1)]
    seen += [attempt(trial.set_constraint, "other", float("nan")), trial.constraints]
    trial.set_user_attr("reason", [1])
    trial.user_attrs["reason"].append(2)
    trial.study.set_user_attr("owner", "me")
    study = trial.study
    seen += [trial.user_attrs, trial.params, repr(trial.distributions), study.user_attrs, study.study_name]
    seen += [study.direction.name, study._is_multi_objective(), attempt(lambda: study.best_value)]
    seen += [[(each.state.name, each.params) for each in study.get_trials(False, [optuna.trial.TrialState.RUNNING])]]
    trial.set_user_attr("seen", repr(seen))
    return np.float32(0.5)
"""


def test_an_objective_sees_and_stores_what_it_does_under_optuna(storage):
    given = {"x": 0.25, "c": None, "n": 7}
    file = study_file(HABITS, keys={"storage": storage}, trials=1, try_first=given)
    (ours,) = hptune.run(file, progress=False).study.trials
    namespace, study = {}, optuna.create_study(study_name="study")
    exec(HABITS, namespace)
    study.enqueue_trial(given)
    study.optimize(namespace["objective"], 1)
    (theirs,) = study.trials
    for field in ("user_attrs", "params", "distributions", "constraints", "value", "state"):
        assert getattr(ours, field) == getattr(theirs, field), field
    assert repr(ours.intermediate_values) == repr(theirs.intermediate_values) == "{0: 2.0, 7: nan, 900: inf}"


@pytest.mark.parametrize(
    ("body", "state", "value", "reason"),
    [
        ("trial.report(1, 0); trial.report(2, 1); return 3", "complete", 3, None),
        ("return [np.float32(2)]", "complete", 2, None),
        ("trial.report(1, 0); trial.report(2, 5); raise optuna.TrialPruned('slow')", "pruned", 2, "slow"),
        ("trial.report(1, 0); trial.report(math.nan, 5); raise optuna.TrialPruned", "pruned", None, None),
        ("raise optuna.TrialPruned", "pruned", None, None),
        ("trial.report(1, 0); return math.inf", "pruned", None, "it returned inf"),
        ("return -math.inf", "failed", None, "score came out as infinite"),
        ("trial.report(1, 0); return math.nan", "failed", None, "score came out as NaN"),
        ("trial.report(1, 0)", "failed", None, "train.py:objective returned None, not a score"),
        ("return 1, 2", "failed", None, "train.py:objective returned 2 values, but `direction` lists 1"),
        ("return '1'", "failed", None, "train.py:objective gave str for score, not a number"),
        ("trial.set_constraint('size', 2); return 1", "complete", 1, "outside its constraints: size is 2"),
    ],
)
def test_a_trial_ends_as_its_objective_does(body, state, value, reason):
    trial = one_trial(body)
    assert (trial["state"], trial["value"], trial["reason"]) == (state, value, reason)
    assert hptune.load("study.yaml").study.trials[0].value == value


def test_choices_and_user_attributes_may_be_any_object():
    code = """
        import math, numpy as np
        class Model: pass
        CHOICES = [(1, 2), Model, Model(), Model(), lambda: 1, lambda: 2, np.int64(4), math.inf, True, 1, {"a": len}]
        def objective(trial):
            choice = trial.suggest_categorical("choice", CHOICES)
            trial.set_user_attr("model", CHOICES[2])
            trial.set_user_attr("scores", np.array([0.5, 1]))
            assert isinstance(trial.user_attrs["model"], Model)
            return next(index for index, each in enumerate(CHOICES) if each is choice)
    """
    stored = [[1, 2], "Model", "Model object #2", "Model object #3", "<lambda> #4", "<lambda> #5", 4, "inf", True, 1]
    stored.append({"a": "len"})
    done = run(study_file(code, trials=16, try_first=[{"choice": choice} for choice in stored]))
    assert [trial["value"] for trial in done[:11]] == list(range(11))
    assert all(repr(trial["params"]["choice"]) == repr(stored[int(trial["value"])]) for trial in done)
    assert done[0]["user_attrs"] == {"model": "Model object", "scores": [0.5, 1]}


def test_a_copy_of_the_trial_reports_and_a_pickled_or_finished_one_says_why_it_cannot():
    code = """
        import copy, pickle, pytest
        earlier = []
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            copy.deepcopy(trial).report(x, 3)
            pickled = pickle.loads(pickle.dumps(trial))
            assert (pickled.params, pickled.suggest_float("x", 0, 1)) == ({"x": x}, x)
            for other in (pickled, *earlier):
                with pytest.raises(RuntimeError, match="has ended, or is a copy"):
                    other.report(0, 4)
            earlier.append(trial)
            return x
    """
    done = run(study_file(code, trials=2))
    assert [(trial["state"], [each["step"] for each in trial["evaluations"]]) for trial in done] == [
        ("complete", [3])
    ] * 2


def test_a_name_may_have_other_bounds_in_another_branch_but_no_other_choices():
    code = """
        def objective(trial):
            wide = trial.suggest_categorical("wide", [False, True])
            size = trial.suggest_int("size", 100, 200, step=25) if wide else trial.suggest_int("size", 1, 4)
            trial.suggest_categorical("kind", ["a", "b"] if trial.number < 11 else ["a", "c"])
            return size
    """
    *done, last = run(study_file(code, trials=12))
    assert {trial["params"]["wide"] for trial in done} == {False, True}
    assert all(t["value"] in ((100, 125, 150, 175, 200) if t["params"]["wide"] else (1, 2, 3, 4)) for t in done)
    assert "cannot suggest kind from a, c: other trials suggest it from a, b" in last["reason"]


@pytest.mark.parametrize(
    ("code", "keys", "message"),
    [
        ("def objective(trial, data): pass", {}, "cannot be called with a trial alone"),
        ("def objective(trial): yield 1", {}, "use `task: function`"),
        ("class objective: pass", {}, "is a class"),
        ("", {"params": {"x": {"low": 0, "high": 1}}}, "params.x is searched"),
        ("", {"params": {"x": 1}, "search": {"try_first": {"x": 2}}}, "which `params` fixes"),
        ("", {"search": {"sampler": "grid"}}, "cannot be grid"),
        ("", {"search": {"sampler": {"name": "tpe", "prior": 2}}}, "prior has no effect"),
        ("", {"search": {"total_epochs": 5}}, "steps need not be epochs"),
        ("", {"search": {"constraints": {"size": {"max": 1}}}}, "trial.set_constraint('size', value)"),
    ],
)
def test_a_study_that_cannot_work_is_refused(code, keys, message):
    file = study_file(code)
    with pytest.raises(hptune.InputError) as error:
        hptune.run(file, set=keys, progress=False)
    assert message in str(error.value)


def test_a_function_study_in_optunas_style_is_told_to_change_its_task():
    code = "def objective(trial):\n    'Doc.'\n    scale = 2\n    return trial.suggest_float('x', 0, 1) * scale"
    with pytest.raises(hptune.InputError, match="Use `task: optuna`"):
        run(quick_study(code=code))
    assert not Path("runs/studies.db").exists()

    code = "def build(trial):\n    return trial.suggest_int('n', 0, 1)\ndef objective(trial):\n    return build(trial)"
    with pytest.raises(hptune.HptuneError, match=r"calls suggest_int, .* use `task: optuna`"):
        run(quick_study(code=code))


def test_a_function_that_serves_both_styles_still_runs_as_a_function():
    code = "def objective(t):\n    return t['x'] if isinstance(t, dict) else t.suggest_float('x', 0, 1)"
    (trial,) = run(quick_study(code=code, trials=1))
    assert trial["value"] == trial["params"]["x"]


def test_thousands_of_reports_are_all_stored_and_few_are_printed():
    code = """
        def objective(trial):
            for step in range(0, 6000, 3):
                trial.report(1 / (1 + step), step)
                assert step % 300 or not trial.should_prune()
            return 0
    """
    file = study_file(code, trials=1, pruner="median")
    assert tiny.invoke("run", file).stderr.count("\n") < 200
    expected = {step: 1 / (1 + step) for step in range(0, 6000, 3)}
    assert hptune.load(file).study.trials[0].intermediate_values == expected
    stored = [(each["step"], each["epoch"], each["metrics"]["score"]) for each in trials(file)[0]["evaluations"]]
    assert stored == [(step, count, value) for count, (step, value) in enumerate(expected.items(), 1)]
    assert trials(file)[0]["epochs"] == 2000
