"""Pause and promote, priors, first tries and several goals, on a real database with made-up curves."""

import collections
import statistics
from pathlib import Path

import pytest
from sentence_transformers import SentenceTransformer

import hptune
from benchmarks.simulation import run_in_process
from hptune.api.delete import delete
from hptune.search.decisions import NoTrial
from hptune.search.records import State
from hptune.storage import presence
from hptune.storage.artifacts import TrialArtifacts
from hptune.study.open import Target
from tests import processes, tiny
from tests.curves import UNIT, spend, stored, stretch, study, trial_rows


def best_of(trials):
    return max(trials, key=lambda trial: trial["params"]["x"])


def test_most_trials_stop_at_a_rung_and_the_winner_is_finished(join):
    removed = []
    trials = spend(join(study(trials=20, sampler="random", keep_models=1)), removed=removed)
    lengths = collections.Counter(trial["epochs"] for trial in trials)
    assert set(lengths) <= {1, 2, 4, 8}
    assert lengths[1] >= 10
    assert sum(trial["epochs"] for trial in trials) < 20 * 8 / 3
    assert [trial["state"] for trial in trials] == ["complete" if t["epochs"] == 8 else "pruned" for t in trials]
    result = hptune.load("study")
    assert result.best.number == best_of(trials)["number"] == result.study.best_trial.number
    assert [trial.state.name.lower() for trial in result.study.trials] == [trial["state"] for trial in trials]
    steps = [(trial["number"], evaluation["step"]) for trial in trials for evaluation in trial["evaluations"]]
    written = {f"model-{number}-{step}" for number, step in steps}
    written |= {f"checkpoint-{number}-{step}" for number, step in steps if step < 8}
    assert written - set(removed) == {Path(result.best.model).name}


@pytest.mark.parametrize("budget", [8, 9, 17, 40])
def test_a_budget_of_epochs_keeps_enough_to_finish_the_leader(join, budget):
    trials = spend(join(study(total_epochs=budget, sampler="random")))
    assert budget - 8 < sum(trial["epochs"] for trial in trials) <= budget
    assert best_of(trials)["state"] == "complete"
    assert {trial["state"] for trial in trials} <= {"complete", "pruned"}


def test_a_new_trial_with_a_warm_up_does_not_spend_what_the_leader_is_owed(join):
    tries = [{"x": x, "warmup_ratio": ratio} for x, ratio in ((0.1, 0.0), (0.9, 0.0), (0.2, 0.6), (0.3, 0.6))]
    params = {"x": UNIT | {"default": 0.15}, "warmup_ratio": {"choices": [0.0, 0.6]}}
    for budget in range(17, 22):
        trials = spend(join(study(params, total_epochs=budget, try_first=tries), fresh=True))
        assert best_of(trials)["state"] == "complete"


def test_another_leader_is_finished_when_the_first_fails_late(join):
    def diverging(settings, epoch):
        return {"score": settings["x"]} if settings["x"] < 0.9 or epoch < 6 else None

    spend(join(study(total_epochs=24, sampler="random")), diverging)
    result = hptune.load("study")
    assert (result.counts.failed, result.counts.paused) == (1, 0)
    assert result.best.params["x"] > 0.5


def test_own_code_of_undeclared_and_varying_length_is_searched():
    code = (
        "def objective(params, trial):\n    for epoch in range(trial.epoch, 4 + 12 * (params['x'] > 0.7)):\n"
        "        trial.state['epoch'] = epoch\n        yield params['x'] + epoch / 100"
    )
    Path("train.py").write_text(code)
    values = study(trials=10, try_first=[{"x": 0.5}]) | {"objective": "train.py:objective", "params": {"x": UNIT}}
    result = hptune.run(values, progress=False)
    assert result.counts.pruned + result.counts.complete == 10
    assert result.best.value == pytest.approx(max(trial.params["x"] for trial in result.study.trials) + 0.15)


def test_the_leader_is_finished_before_the_time_is_up(join):
    claims = join(study(timeout=3000, sampler="random", seed=1))
    trials = spend(claims, seconds=100)
    assert 2200 <= hptune.load("study").spent.seconds <= 3000
    assert best_of(trials)["state"] == "complete"
    assert len(trials) > 4


def test_no_worker_waits_and_any_continues_a_paused_trial(join):
    first, second = (join(study(trials=9, try_first=[{"x": x} for x in (0.9, 0.2, 0.1)])) for _ in range(2))
    assert [stretch(first, first.claim()).state for _ in range(3)] == [State.PAUSED] * 3
    promoted = second.claim()
    assert (promoted.number, promoted.checkpoint, promoted.epochs) == (0, "checkpoint-0-1", 1)
    second.database.write(lambda tx: presence.renew(tx, second.worker, second.record.id, 60, None))
    assert first.claim().number == 3


def test_a_trial_that_overtakes_after_the_first_rung_wins(join):
    def overtaking(settings, epoch):
        return {"score": settings["x"] + (0.3 * (epoch - 1) if settings["x"] == 0.8 else 0)}

    spend(join(study(trials=6, try_first=[{"x": x} for x in (0.1, 0.8, 0.2, 0.9, 0.3, 0.4)])), overtaking)
    assert hptune.load("study").best.params["x"] == 0.8


def test_a_trial_that_no_gain_seen_so_far_would_bring_ahead_is_not_promoted(join):
    shares = (0.99, 0.98, *(n / 50 for n in range(1, 26)))
    values = study(trials=2, try_first=[{"x": x} for x in shares])

    def flat(settings, epoch):
        return {"score": settings["x"] + epoch / 100}

    spend(join(values), flat)
    trials = spend(join(values | {"search": values["search"] | {"trials": len(shares)}}), flat)
    assert [trial["epochs"] for trial in trials] == [8, 8] + [1] * 25


def test_paused_checkpoints_keep_under_the_disk_cap(join):
    claims, paused = join(study(trials=12, sampler="random", pruner={"name": "promote", "disk": "3GB"})), []
    trials = spend(
        claims, size=1e9, watch=lambda: paused.append(sum(trial.state == State.PAUSED for trial in trial_rows(claims)))
    )
    # The trial that has just paused is the one over.
    assert max(paused) == 4
    assert best_of(trials)["state"] == "complete"
    assert any("made room" in (trial["reason"] or "") for trial in trials)


def test_a_long_warm_up_is_judged_later_in_real_training(join, tiny_model):
    """The same rate with a long warm-up is behind after one epoch and ends ahead of the rate that leads then."""
    params = {"epochs": 8, "lr": {"choices": [0.002, 0.01]}, "warmup_ratio": {"choices": [0, 0.9]}}
    tries = [{"lr": 0.002, "warmup_ratio": 0}, {"lr": 0.01, "warmup_ratio": 0.9}]
    values = tiny.study(tiny_model, "classes", params, task="classification", metric="loss")
    values["search"] = {"trials": 2, "try_first": tries, "pruner": {"name": "promote", "leaders": 1}}
    claims, task = join(values), tiny.task(values)
    while not isinstance(trial := claims.claim(), NoTrial):
        run_in_process(claims, trial, task, TrialArtifacts(claims.record.store(), trial.home))
    quick, slow = ([evaluation["metrics"]["loss"] for evaluation in trial["evaluations"]] for trial in stored(claims))
    assert slow[0] > quick[0]
    assert min(slow) < min(quick)
    assert hptune.load(values).best.number == 1


def test_a_short_run_with_an_ordinary_warm_up_still_pauses_after_its_first_epoch(join):
    claims = join(study({"epochs": 2, "warmup_ratio": 0.3}))
    assert stretch(claims, claims.claim()).epochs == 1


def test_real_workers_pause_and_continue_a_function_without_repeating_an_epoch():
    file = processes.quick_study(None, {"epochs": 4}, trials=8, pruner="promote")
    tiny.cli("run", file, "--workers", 2)
    trials, begun = processes.trials(file), [epoch[:2] for epoch in processes.epochs_begun()]
    assert len(begun) == len(set(begun)) == sum(trial["epochs"] for trial in trials) < 32
    for trial in trials:
        curve = [evaluation["metrics"]["score"] for evaluation in trial["evaluations"]]
        assert curve == processes.expected_curve(trial["params"]["x"], len(curve))
    assert best_of(trials)["state"] == "complete"
    assert not list(Path("runs").rglob("after-[123]"))


def test_a_function_that_cannot_continue_is_stopped_and_never_paused():
    code = (
        "def objective(params, trial):\n    for epoch in range(params['epochs']):\n"
        "        (trial.directory / 'model').write_text('weights')\n"
        "        trial.state['last'] = epoch\n        yield params['x'] * (epoch + 1)"
    )
    file = processes.quick_study(None, {"epochs": 4}, code, trials=8, pruner="promote")
    assert hptune.run(file, progress=False).counts.pruned > 0
    for trial in (trials := processes.trials(file)):
        curve = [evaluation["metrics"]["score"] for evaluation in trial["evaluations"]]
        assert curve == [trial["params"]["x"] * epoch for epoch in range(1, len(curve) + 1)]
    assert best_of(trials)["state"] == "complete"


def test_the_search_starts_near_the_default_and_leaves_a_bad_one(join):
    params = {"epochs": 1, "x": UNIT | {"default": 0.0}}

    def start(prior, seed):
        claims = join(study(params, trials=5, seed=seed, sampler={"name": "tpe", "prior": prior}), fresh=True)
        return [trial["params"]["x"] for trial in spend(claims)[1:]]

    none, usual, always = (statistics.mean(x for seed in range(5) for x in start(prior, seed)) for prior in (0, 1, 2))
    assert none > usual > always < 0.35
    trials = spend(join(study(params, trials=25), fresh=True))
    assert best_of(trials)["params"]["x"] > 0.95
    assert statistics.median(trial["params"]["x"] for trial in trials[-8:]) > 0.7


def test_listed_settings_and_then_earlier_studies_best_come_first(join):
    old = {"epochs": 1, "kind": {"choices": ["a", "b"]}, "gone": UNIT}
    earlier = sorted(spend(join(study(old, {"name": "old"}, trials=8))), key=lambda trial: -trial["value"])
    params = {"epochs": 1, "kind": {"choices": ["a", "b"], "default": "b"}, "new": UNIT}
    values = study(params, trials=4, warm_start="old", try_first=[{"x": 0.25}])
    spend(join(values))
    delete(Target.of("old"))
    trials = spend(join(values | {"search": values["search"] | {"trials": 8}}))
    assert [trial["origin"] for trial in trials] == [None, "try_first", *["from old"] * 5, None]
    assert (trials[1]["params"]["x"], trials[1]["params"]["kind"]) == (0.25, "b")
    for ours, theirs in zip(trials[2:7], earlier, strict=False):
        assert [ours["params"][name] for name in ("x", "kind")] == [theirs["params"][name] for name in ("x", "kind")]


def trade(settings, epoch):
    return {"score": settings["x"] * settings["y"] * (1 - 0.5**epoch), "cost": settings["x"]}


@pytest.mark.parametrize(("pruner", "sampler"), [("promote", "tpe"), ("median", "nsga2")])
def test_the_front_is_finished_and_kept_while_weak_trials_stop_early(join, pruner, sampler):
    keys = {"metric": ["score", "cost"], "direction": ["maximize", "minimize"]}
    values = study({"y": UNIT, "epochs": 4}, keys, trials=20, keep_models=1, pruner=pruner, sampler=sampler)
    trials = spend(join(values), trade)
    ends = {trial["number"]: tuple(trade(trial["params"], 4).values()) for trial in trials}
    front = {n for n, (score, cost) in ends.items() if not any(s > score and c < cost for s, c in ends.values())}
    result = hptune.load("study")
    assert (result.metric, result.direction) == (keys["metric"], keys["direction"])
    assert {trial.number for trial in result.pareto} == front == {trial.number for trial in result.study.best_trials}
    assert all(trial.model and tuple(trial["values"]) == ends[trial.number] for trial in result.pareto)
    assert result.best.number == max(ends, key=ends.get)
    assert result.counts.pruned >= 3 <= len(front)
    assert "Pareto front" in tiny.invoke("status", "study").stdout


def test_a_trial_that_breaks_a_constraint_never_wins_and_the_search_learns_the_limit(join):
    values = study({"y": 1, "epochs": 2, "x": UNIT | {"default": 1.0}}, trials=30, constraints={"cost": {"max": 0.4}})
    trials, result = spend(join(values), trade), hptune.load("study")
    assert (trials[0]["state"], trials[0]["reason"]) == ("complete", "outside search.constraints: cost is 1")
    assert 0.33 < result.best.params["x"] <= 0.4
    assert result.study.best_trial.number == result.best.number
    assert sum(trial["feasible"] for trial in trials[-15:]) > 7


def test_costs_of_a_real_model_are_recorded_when_named(tiny_model):
    values = tiny.study(
        tiny_model, params={"epochs": 1, "truncate_dim": 6, "adaptation": "lora"}, metric=["spearman", "embedding_size"]
    )
    values["search"] = {"constraints": {name: {"max": 1e12} for name in ("latency", "parameters", "peak_memory")}}
    run, recorded = tiny.trained(values)
    assert (recorded["embedding_size"], recorded["parameters"]) == (6, run.facts["total_parameters"])
    assert min(recorded["latency"], recorded["peak_memory"]) > 0
    assert SentenceTransformer("model").encode("a1").shape == (6,)


@pytest.mark.parametrize(
    ("params", "rates"),
    [
        ({"optimizer": "sgd"}, [(1e-2, "0.0025 to 0.15, log scale")]),
        (
            {
                "optimizer": {"choices": ["SGD", "AdamW", "Lamb"], "default": "SGD"},
                "lr": {"low": 1e-3, "high": 1, "when": {"optimizer": "SGD"}},
            },
            [(1e-2, "0.001 to 1"), (2e-5, "2e-05"), (5e-4, "0.0005"), (1e-2, "0.01")],
        ),
        ({"adaptation": "lora"}, [(2e-4, "5e-05 to 0.003, log scale")]),
        ({"optimizer": {"choices": ["AdamW", "Lamb"]}}, [(5e-4, "0.0005"), (2e-5, "2e-05")]),
        (
            {"optimizer": {"choices": ["SGD", "AdamW"], "default": "SGD"}, "lr": {"low": 1e-6, "high": 1}},
            [(1e-2, "1e-06 to 1")],
        ),
    ],
)
def test_the_recommended_rate_follows_the_optimizer_and_the_adaptation(params, rates):
    space = tiny.prepare(tiny.study("some/model") | {"params": params})[0].space
    found = [((*b.default, b.domain.fallback)[0], str(b.domain)) for b in space.branches if b.name == "lr"]
    assert found == rates


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (study(try_first=[{"x": 2}]), "try_first has x=2, which the search space does not hold there"),
        (study(try_first=[{"y": 2}]), "y is not searched"),
        (study(warm_start=["nowhere"]), "holds no study named nowhere"),
        (study(constraints={"cost": 3}), "constraints: {latency: {max: 20}"),
        (study(constraints={"cost": {"most": 3}}), "is not a key"),
        (study(pruner={"name": "promote", "disk": "lots"}), "such as 500MB"),
        (study(keys={"metric": ["a", "b"]}), "one direction for each metric"),
        (study(keys={"metric": ["a", "b"], "direction": ["minimize"] * 2}, sampler="cmaes"), "follows one metric"),
    ],
)
def test_what_cannot_work_is_refused(join, values, expected):
    with pytest.raises(hptune.InputError) as caught:
        join(values)
    assert expected in str(caught.value)
