"""After an edit to the user's code, only the trials of the current code can win."""

import sys
from pathlib import Path

import pytest

import hptune
from hptune.core.source_text import without_layout
from tests import objectives, tiny

pytestmark = pytest.mark.usefixtures("child_in_a_thread")

BUGGY = "def objective(params):\n    return 0.99 - params['x'] / 100\n"
MENDED = "def objective(params):\n    return 0.5 * params['x']\n"
STUDY = {"task": "function", "objective": "train.py:objective", "direction": "maximize"}
UNIT = {"x": {"low": 0.0, "high": 1.0}}


def run(code, trials, params=UNIT, keys=None, **options):
    Path("train.py").write_text(code)
    file = tiny.save({**STUDY, "params": params, "search": {"trials": trials}, **(keys or {})})
    return hptune.run(file, progress=False, **options)


def test_a_trial_of_the_buggy_code_cannot_win_and_its_leader_is_run_first(storage):
    leader = run(BUGGY, 3, storage=storage).best
    result = run(MENDED, 6, storage=storage)
    assert [(trial.code, trial.outdated) for trial in result.trials] == [(0, True)] * 3 + [(1, False)] * 3
    assert (result.trials[3].params, result.trials[3].retry_of) == (leader.params, leader.number)
    assert result.best.value == max(0.5 * trial.params.x for trial in result.trials[3:])
    assert result.study.best_trial.number == result.best.number
    assert "3 trials ran other code" in tiny.invoke("status", "study.yaml", "--storage", storage).stdout


def test_a_spent_budget_still_gives_a_winner_of_the_current_code():
    leader = run(BUGGY, 3).best
    assert run(MENDED, 3).best.value == 0.5 * leader.params.x
    assert len(run(MENDED, 3).trials) == 4


def test_a_finite_space_and_the_defaults_are_tried_again():
    params = {"x": {"choices": [0.1, 0.5, 0.9], "default": 0.5}}
    run(BUGGY, 10, params)
    result = run(MENDED, 10, params)
    assert [trial.params.x for trial in result.trials[3:]] == [0.1, 0.5, 0.9]
    assert (result.best.value, result.verdict.defaults.validation) == (0.45, 0.25)


def test_the_scores_of_the_buggy_code_prune_nothing():
    code = "def objective(params):\n    for epoch in range(4):\n        yield {} + params['x'] / 100\n"
    keys = {"search": {"trials": 6, "pruner": "median"}}
    run(code.format(0.9), 6, keys=keys)
    result = run(code.format(0.1), 10, keys=keys, set={"search.trials": 10})
    assert [trial.state for trial in result.trials[6:]] == ["complete"] * 4


@pytest.mark.parametrize("at_once", [True, False])
def test_keep_scores_covers_only_the_latest_edit(at_once):
    run(BUGGY, 2)
    best = run(MENDED, 5).best
    logged = "import logging\n" + MENDED
    if not at_once:
        assert run(logged, 5).code.outdated_trials == 5
    for _ in range(2):
        result = run(logged, 5, keep_scores=True)
        assert (result.best.number, result.code.outdated_trials) == (best.number, 2)


def test_undoing_an_edit_brings_the_trials_back():
    first = run(BUGGY, 3).best
    run(MENDED, 4)
    result = run(BUGGY, 4)
    assert (result.best.number, len(result.trials)) == (first.number, 4)
    assert result.study.best_trial.number == first.number


def test_comments_and_layout_are_no_edit():
    run(MENDED, 2)
    tidied = '"""Docs."""\n\n\ndef objective(params):  # why\n\treturn (0.5 * params["x"])\n'
    result = run(tidied, 2)
    assert (result.code.outdated_trials, len(result.trials)) == (0, 2)


@pytest.mark.parametrize(
    ("preamble", "before", "after"),
    [
        ("import os, sys\nsys.path.append(os.path.join(os.path.dirname(__file__), 'a', 'b'))", "a/b/k.py", "a/b/k.py"),
        ("", "src/k.py", "src/k.py"),
        ("", "k.py", "k/__init__.py"),
    ],
)
def test_an_imported_module_is_followed_wherever_it_lies(join, preamble, before, after):
    Path("train.py").write_text(f"{preamble}\nimport k\n")
    for path, factor in ((Path(before), 100), (Path(after), 1)):
        Path(before).unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"FACTOR = {factor}")
        versions = join(tiny.save({**STUDY, "params": UNIT})).record.code
    assert [version["group"] for version in versions] == [0, 1]


def test_status_and_confirm_notice_an_edit_that_has_not_run():
    run(BUGGY, 2)
    Path("train.py").write_text(MENDED)
    assert "train.py changed since" in tiny.invoke("status", "study.yaml").stdout
    assert "Run the study first" in tiny.invoke("confirm", "study.yaml", status=2).stderr


def test_a_confirmation_of_the_buggy_code_is_not_shown():
    run(BUGGY, 2)
    tiny.invoke("confirm", "study.yaml", "--seeds", 2)
    assert run(MENDED, 3).confirmation is None


def test_an_unfinished_trial_is_not_continued_with_other_code():
    code = "def objective(params, trial):\n    for epoch in range(8):\n        yield {}\n"
    Path("train.py").write_text(code.format(0.9))
    file = tiny.save({**STUDY, "params": UNIT, "search": {"trials": 1}})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hptune.tracking.progress.Progress.evaluation", lambda *_: exec("raise KeyboardInterrupt"))
        hptune.run(file, progress=False)
    old, new = run(code.format(0.2), 1).trials
    assert (old.state, old.epochs, new.state, new.value) == ("pruned", 1, "complete", 0.2)


def test_an_optuna_objective_is_rerun_within_its_new_ranges():
    code = "def objective(trial):\n    return trial.suggest_float('x', {}, {})\n"
    objectives.run(objectives.study_file(code.format(0, 1), trials=3))
    trials = objectives.run(objectives.study_file(code.format(5, 6), trials=4))
    assert hptune.load("study.yaml").best.number == 3
    assert 5 <= trials[3]["value"] <= 6


def test_a_command_that_is_edited_while_the_study_runs():
    Path("score.py").write_text(
        "import pathlib\n"
        "print('hptune: 0.9')\n"
        "if pathlib.Path('ran').exists():\n"
        "    pathlib.Path(__file__).write_text('print(\\'hptune: 0.1\\')')\n"
        "pathlib.Path('ran').touch()\n"
    )
    Path("run.sh").write_text(f"{sys.executable} score.py\n")
    values = {"task": "command", "command": "sh run.sh", "direction": "maximize", "params": UNIT}
    result = hptune.run(tiny.save({**values, "search": {"trials": 4}}), progress=False)
    assert [(trial.value, trial.outdated) for trial in result.trials] == [(0.9, True)] * 2 + [(0.1, False)] * 2
    assert result.best.value == 0.1


@pytest.mark.parametrize(
    ("name", "before", "after", "same"),
    [
        ("a.py", "if a:\n    b()\nc()", "if a:\n    b()\n    c()", False),
        ("a.py", "x = 1", "x = 1.0", False),
        ("a.py", "x = 'a b'", "x = 'a  b'", False),
        ("a.py", "f(a)\nif __name__ == '__main__':\n    run(3)", "f(a)\nif __name__ == '__main__':\n    run(6)", True),
        ("a.py", "'lr=1'\nparse(__doc__)", "'lr=2'\nparse(__doc__)", False),
        ("a.sh", "train --lr 1\n", "# Trains.\n\n  train   --lr 1  # slowly\n", True),
        ("a.sh", "train 'a b'\n", "train 'a  b'\n", False),
        ("a.sh", "a\nb\n", "a b\n", False),
        ("a.R", "x <- 1\n", "x   <- 1 # one\n", True),
        ("a.js", "f(1);\n", "/* one */ f(1); // call\n", True),
    ],
)
def test_what_counts_as_layout(name, before, after, same):
    assert (without_layout(before.encode(), name) == without_layout(after.encode(), name)) is same
