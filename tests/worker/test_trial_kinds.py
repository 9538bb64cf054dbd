"""What each trial is for, and that a single run leaves the study's database alone."""

from pathlib import Path

import pytest

import hptune
from hptune.search.decisions import NoTrial
from hptune.search.records import TrialKind
from hptune.storage import confirmations
from hptune.storage.claims import Claims
from tests import objectives, tiny
from tests.curves import spend, stretch, study, trial_rows


def test_a_confirmation_has_its_own_kind_and_is_never_pruned(join):
    search = join(study(trials=6, sampler="random"))
    spend(search)
    record = confirmations.request(search.database, search.record, 3, [1, 2], search.outputs)
    reruns = Claims(search.database, record, search.study, type(search.policy))
    while not isinstance(trial := reruns.claim(), NoTrial):
        stretch(reruns, trial)
    assert {row.kind for row in trial_rows(search)} == {TrialKind.SEARCH}
    assert [(row.kind, row.state, row.epochs) for row in trial_rows(reruns)] == [("confirmation", "complete", 8)] * 6


def test_a_study_of_no_epochs_has_a_starting_point(join):
    claims = join(tiny.study("some/model", params={"epochs": 0}))
    assert claims.claim().kind is TrialKind.STARTING_POINT


@pytest.mark.usefixtures("child_in_a_thread")
def test_an_objective_that_suggests_no_epochs_is_still_searching():
    file = objectives.study_file("def objective(trial):\n    return trial.suggest_int('epochs', 0, 0)", trials=1)
    assert [trial["kind"] for trial in objectives.run(file)] == ["search"]


@pytest.mark.usefixtures("child_in_a_thread")
def test_a_single_run_is_outside_the_budget_and_leaves_no_database():
    Path("code_.py").write_text("def objective(params, trial):\n    yield from (1, 2, 3)")
    values = study({"epochs": 1}, {"objective": "code_.py:objective"}, total_epochs=1, warm_start="elsewhere")
    assert tiny.cli_json("train", tiny.save(values))["value"] == 3
    assert not list(Path().rglob("*.db"))
    with pytest.raises(hptune.InputError):
        hptune.load("study")
