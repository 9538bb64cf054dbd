"""Scripts that use Optuna's storage, or that make their objective or their constraints in their own search."""

import textwrap
from pathlib import Path

import optuna
import pytest
from optuna.artifacts import get_all_artifact_meta

import hptune
from tests import tiny
from tests.objectives import run, study_file

pytestmark = pytest.mark.usefixtures("child_in_a_thread")

WIDTH = """\
import optuna
def objective(trial):
    trial.set_user_attr("floor", 2)
    return trial.suggest_float("width", 0, 4)
def limits(trial):
    return [-1, trial.user_attrs["floor"] - trial.params["width"]]
"""


def script(top, guarded):
    return f'{top}if __name__ == "__main__":\n{textwrap.indent(textwrap.dedent(guarded), "    ")}\n'


def search(constraints):
    sampler = f"optuna.samplers.TPESampler(constraints_func={constraints})"
    return f"optuna.create_study(storage='sqlite:///own.db', sampler={sampler}).optimize(objective, n_trials=4)"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "guarded",
    [
        "raise SystemExit('an argument is missing')\n" + search("limits"),
        "floor = 2\n" + search("lambda trial: (floor - trial.params['width'],)"),
        "def main():\n    def inner(trial): return limits(trial)\n    " + search("inner") + "\nmain()",
    ],
)
def test_a_trial_that_breaks_the_samplers_constraints_cannot_win(guarded):
    widths = [{"width": width} for width in (3.0, 0.5, 2.5, 1.9)]
    file = study_file(script(WIDTH, guarded), trials=4, try_first=widths)
    assert [trial["feasible"] for trial in run(file)] == [True, False, True, False]
    assert hptune.load(file).best.params == {"width": 2.5}
    assert not Path("own.db").exists()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_constraints_of_another_objectives_study_are_not_applied():
    guarded = search("limits").replace("(objective", "(print") + "\noptuna.create_study().optimize(objective)"
    assert run(study_file(script(WIDTH, guarded), trials=1, try_first={"width": 1.0}))[0]["feasible"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (script(WIDTH, "raise SystemExit(2)\n" + search("lambda trial: [1]")), "Call trial.set_constraint"),
        (script("import optuna\n", "objective = 1 / 0\n" + search("None")), "raised ZeroDivisionError"),
        ("def objective(trial):\n    trial.storage.delete_study(0)", "train.py:2: trial.storage has no delete_study"),
    ],
)
def test_what_cannot_be_supported_is_refused_before_the_study_starts(code, message):
    assert message in tiny.invoke("run", study_file(code), status=2).stderr
    assert tiny.cli_json("list") == []


@pytest.mark.parametrize("in_function", [False, True])
def test_an_objective_that_the_main_guard_makes_runs_from_init(in_function):
    top = """\
import optuna
class Distance:
    def __init__(self, centre): self.centre = centre
    def __call__(self, trial): return abs(trial.suggest_float("width", 0, 4) - self.centre)
"""
    lines = "objective = Distance(1.5); optuna.create_study().optimize(objective, n_trials=2); open('after', 'w')"
    Path("train.py").write_text(script(f"{top}def main(): {lines}\n", "main()") if in_function else script(top, lines))
    assert "To do" not in tiny.invoke("init", "train.py:objective").stdout
    assert [trial["value"] - abs(trial["params"]["width"] - 1.5) for trial in run("study.yaml")] == [0, 0]
    assert not Path("after").exists()


STORING = """
import optuna
from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact
from optuna.terminator import report_cross_validation_scores

def objective(trial):
    report_cross_validation_scores(trial, [trial.number, 7.0])
    upload_artifact(artifact_store=FileSystemArtifactStore("."), file_path="train.py", study_or_trial=trial)
    storage = trial.study._storage
    seen = [storage.get_trial_system_attrs(each._trial_id)["terminator:cv_scores"] for each in trial.study.trials]
    storage.set_trial_user_attr(trial._trial_id, "seen", [seen, len(get_all_artifact_meta(trial))])
    storage.set_trial_system_attr(trial._trial_id, "constraints", [1 - trial.number])
    return trial.suggest_float("x", 0, 1)
"""


@pytest.mark.filterwarnings("ignore")
def test_the_terminator_and_artifacts_store_what_they_do_under_optuna():
    result = hptune.run(study_file(STORING, trials=2), progress=False)
    namespace, theirs = {}, optuna.create_study()
    exec(STORING, namespace)
    theirs.optimize(namespace["objective"], 2)
    for ours, expected in zip(result.study.trials, theirs.trials, strict=True):
        assert ours.user_attrs["seen"] == expected.user_attrs["seen"]
        assert ours.system_attrs["terminator:cv_scores"] == expected.system_attrs["terminator:cv_scores"]
        assert list(ours.constraints.values()) == list(expected.constraints.values())
        assert [meta.filename for meta in get_all_artifact_meta(ours, storage=result.study._storage)] == ["train.py"]
    assert result.best.number == 1


def test_any_other_attribute_fails_with_its_cause_and_a_fix():
    file = study_file("def objective(trial):\n    return trial.relative_params if trial.number else 0", trials=2)
    assert "no relative_params under hptune" in run(file)[1]["reason"]
