"""Claims, the samplers and the pruners on a real database, with made-up curves in place of training."""

import math
from pathlib import Path

import optuna
import pytest

import hptune
from benchmarks.simulation import NoFiles
from hptune.core.events import Evaluated, Evaluation
from hptune.search.decisions import NoTrial
from hptune.search.methods import PRUNERS, SAMPLERS
from hptune.search.records import State
from hptune.storage import catalog, tables
from hptune.storage.claims import StudyGone
from hptune.storage.trial_writer import LeaseLost, TrialWriter
from hptune.tracking.observer import Tracker
from tests import tiny
from tests.curves import stretch

SPACE = {
    "epochs": 4,
    "optimizer": {"choices": ["AdamW", "SGD"]},
    "lr": [
        {"low": 1e-6, "high": 1e-2, "log": True, "when": {"optimizer": "AdamW"}},
        {"low": 0.001, "high": 0.1, "when": {"optimizer": "SGD"}},
    ],
    "optimizer.betas": {"choices": [[0.9, 0.99], [0.8, 0.9]], "when": {"optimizer": "AdamW"}},
    "warmup_ratio": {"low": 0, "high": 1},
    "weight_decay": {"low": 0, "high": 1},
}


class Notices(Tracker, list):
    notice = list.append


def study(params=SPACE, **search):
    return tiny.study("some/model", params=params, search={"pruner": "median", **search})


def bowl(settings):
    return -abs(settings["warmup_ratio"] - 0.7) - abs(settings["weight_decay"] - 0.2)


def spend(claims, score=bowl, removed=None):
    def curve(settings, epoch):
        return None if (value := score(settings)) is None else {"spearman": value + epoch / 100}

    while not isinstance(trial := claims.claim(), NoTrial):
        stretch(claims, trial, curve, removed=removed)
    return trial, list(claims.history.trials.values())


@pytest.mark.parametrize("sampler", [name for name in SAMPLERS if name != "grid"])
@pytest.mark.slow
def test_a_resumed_study_equals_an_unbroken_one_and_repeats_nothing(join, sampler):
    quick_start = {"nsga2": {"population_size": 3}, "gp": {"n_startup_trials": 6}, "tpe": {"n_startup_trials": 6}}
    method = {"name": sampler, **quick_start.get(sampler, {})}
    _, unbroken = spend(join({**study(trials=9, sampler=method), "name": "unbroken"}))
    for budget in (3, 7, 7, 9):
        ending, resumed = spend(join(study(trials=budget, sampler=method)))
        assert (ending, len(resumed)) == (NoTrial.TRIALS, budget)
    assert [trial.params for trial in resumed] == [trial.params for trial in unbroken]
    assert len({str(trial.params) for trial in resumed}) == 9
    for trial in resumed:
        assert ("optimizer.betas" in trial.params) == (trial.params["optimizer"] == "AdamW")
        assert trial.params["optimizer"] == "AdamW" or 0.001 <= trial.params["lr"] <= 0.1


@pytest.mark.parametrize("sampler", ["tpe", "cmaes"])
@pytest.mark.slow
def test_a_sampler_learns_where_the_good_settings_are(join, sampler):
    params = {"epochs": 1, "warmup_ratio": SPACE["warmup_ratio"], "weight_decay": SPACE["weight_decay"]}
    _, trials = spend(join(study(params, trials=60, sampler=sampler)))
    # Random settings average -0.63.
    assert sum(bowl(trial.settings) for trial in trials[-15:]) / 15 > -0.3


@pytest.mark.slow
def test_the_sampler_learns_to_avoid_settings_that_fail(join):
    claims = join(study({"epochs": 1, "warmup_ratio": {"low": 0, "high": 1}}, trials=60))
    _, trials = spend(claims, lambda settings: None if settings["warmup_ratio"] > 0.4 else 0.5)
    assert sum(trial.state == State.FAILED for trial in trials[20:]) <= 8


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.slow
def test_a_finite_space_ends_when_it_is_used_up(join, sampler):
    params = {"epochs": 1, "optimizer": SPACE["optimizer"], "optimizer.betas": SPACE["optimizer.betas"]}
    params["weight_decay"] = {"low": 0, "high": 0.2, "step": 0.1}
    ending, trials = spend(join(study(params, sampler=sampler)))
    assert ending is NoTrial.SPACE
    assert len(trials) == len({str(trial.params) for trial in trials}) == 9


@pytest.mark.parametrize("pruner", PRUNERS)
@pytest.mark.slow
def test_pruners_stop_weak_trials_but_never_the_defaults(join, pruner):
    values = study(trials=16, sampler="random", pruner=pruner)
    _, trials = spend(join(values))
    pruned = [trial for trial in trials if trial.state == State.PRUNED]
    assert bool(pruned) == (pruner != "none")
    assert all(trial.epochs < 4 for trial in pruned)
    assert (trials[0].defaults, trials[0].state, trials[0].params["lr"]) == (True, State.COMPLETE, 2e-5)
    for ours, theirs in zip(trials, hptune.load(values).study.trials, strict=True):
        assert (theirs.state.name.lower(), theirs.value) == (ours.state, ours.value)
        assert list(theirs.intermediate_values) == list(range(1, int(ours.epochs) + 1))


def test_the_defaults_survive_a_pruner_that_would_stop_them(join, monkeypatch):
    monkeypatch.setattr(optuna.pruners.MedianPruner, "prune", lambda *_: True)
    assert [trial.state for trial in spend(join(study(trials=2)))[1]] == [State.COMPLETE, State.PRUNED]


def test_a_trial_keeps_its_best_evaluation_and_only_complete_trials_win(join):
    values = study(trials=2)
    claims, removed = join(values), []
    metrics = [{"spearman": score, "other": math.nan} for score in (0.2, 0.6, 0.4, 0.6)]
    stretch(claims, claims.claim(), lambda _, epoch: metrics[epoch - 1], removed=removed)
    other = TrialWriter(claims, claims.claim(), NoFiles(removed=removed))
    other.record(Evaluated(Evaluation(1, 1, {"spearman": 0.9}, is_best=True), None, "model-1-1"))
    other.finish(State.PRUNED)
    best = hptune.load(values).best
    assert (best.number, best.value, Path(best.model).name) == (0, 0.6, "model-0-2")
    assert [key for key in removed if key.startswith("model")] == ["model-0-1", "model-1-1"]


def test_only_the_best_few_models_and_the_defaults_are_kept(join):
    removed = []
    _, trials = spend(join(study(trials=10, pruner="none", keep_models=2)), removed=removed)
    written = {f"model-{number}-{epoch}" for number in range(10) for epoch in (1, 2, 3, 4)}
    written |= {f"checkpoint-{number}-{epoch}" for number in range(10) for epoch in (1, 2, 3)}
    winners = sorted(trials, key=lambda trial: -trial.value)[:2]
    assert written - set(removed) == {f"model-{trial.number}-4" for trial in (trials[0], *winners)}


def test_a_budget_of_epochs_is_never_overdrawn(join):
    ending, trials = spend(join(study(total_epochs=30, pruner={"name": "median", "n_startup_trials": 1})))
    assert ending is NoTrial.EPOCHS
    assert 26 < sum(trial.epochs for trial in trials) <= 30


def test_bounds_budget_tracking_and_locations_may_change(join):
    values = study(trials=12)
    spend(join(values))
    values["data"]["train"] = str(Path("train.csv").rename("moved.csv"))
    values["params"] = {**values["params"], "warmup_ratio": {"low": 0.5, "high": 0.6}}
    values |= {"search": {"trials": 20, "pruner": "median"}, "tracking": {"wandb": True}, "output": "elsewhere"}
    _, trials = spend(join(values))
    assert len(trials) == 20
    assert all(0.5 <= trial.params["warmup_ratio"] <= 0.6 for trial in trials[12:])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"params.epochs": 5}, "params.epochs was 4 and is now 5"),
        ({"params.batch_size": {"choices": [8, 16]}}, "params.batch_size was 8"),
        ({"params.weight_decay.default": 0.5}, "params.weight_decay default was 0.0 and is now 0.5"),
        ({"metric": "pearson"}, "metric was spearman and is now pearson"),
        ({"search.seed": 1}, "search.seed was 0"),
        ({"data.max_rows": {"train": 40}}, "data.train was 48 rows"),
    ],
)
@pytest.mark.slow
def test_any_other_edit_is_refused_with_the_difference(join, change, expected):
    spend(join(study(trials=1)))
    with pytest.raises(hptune.InputError, match="fresh=True") as caught:
        hptune.run(study(trials=2), set=change)
    assert expected in str(caught.value)


def test_a_model_folder_may_move_but_not_change(join):
    Path("model").mkdir()
    Path("model/model.safetensors").write_text("weights")
    join(tiny.study("model"))
    Path("model").rename("moved")
    join(tiny.study("moved"))
    Path("moved/model.safetensors").write_text("others")
    with pytest.raises(hptune.InputError, match=r"params\.model was the model folder"):
        join(tiny.study("moved"))


def test_changed_code_gets_a_notice(join):
    notices = Notices()
    for code in ("a = 1", "a = 1", "a = 2"):
        assert not notices
        Path("mine.py").write_text(code)
        join(study({"loss": "mine.py:Loss"}), False, notices)
    assert "mine.py changed" in notices[0]


def test_fresh_sets_the_old_study_aside(join):
    spend(join(study(trials=3)))
    spend(join(study({**SPACE, "epochs": 1}, trials=2), fresh=True))
    assert [hptune.load(name).counts.complete for name in ("study-old-1", "study")] == [3, 2]


def test_a_study_that_hptune_did_not_create_is_left_alone(join):
    foreign = optuna.create_study(study_name="study", storage="sqlite:///theirs.db")
    foreign.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
    for fresh in (False, True):
        with pytest.raises(hptune.InputError, match="did not create"):
            join({**study(), "storage": "sqlite:///theirs.db"}, fresh)
    assert len(optuna.load_study(study_name="study", storage="sqlite:///theirs.db").trials) == 2


def test_a_newer_format_is_refused(join):
    join(study()).database.write(lambda tx: tx.execute(tables.formats.update().values(version=tables.FORMAT + 1)))
    with pytest.raises(hptune.InputError, match="Upgrade hptune"):
        hptune.load(study())


def test_optunas_writes_roll_back_with_ours(join):
    claims = join(study())

    def half_done(tx):
        tx.optuna.create_new_trial(claims.record.optuna_id)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        claims.database.write(half_done)
    assert hptune.load(study()).study.trials == []


def test_a_trial_finished_in_the_dashboard_does_not_win(join):
    claims = join(study())
    trial = claims.claim()
    hptune.load(study()).study.tell(0, 0.99)
    with pytest.raises(LeaseLost, match="outside hptune"):
        stretch(claims, trial, lambda *_: {"spearman": 0.1})
    assert hptune.load(study()).best is None
    assert claims.claim().number == 1


def test_a_worker_writes_nothing_to_a_study_that_took_a_deleted_ones_id(join):
    claims = join(study())
    trial = claims.claim()
    optuna.delete_study(study_name="study", storage=str(claims.database))
    assert catalog.find(claims.database, "study") is None
    join(study()).claim()
    with pytest.raises(StudyGone):
        stretch(claims, trial, lambda *_: {"spearman": 0.1})
