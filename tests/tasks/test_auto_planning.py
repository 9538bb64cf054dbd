import math
from dataclasses import asdict
from pathlib import Path

import pytest

from hptune.auto import base_models
from hptune.auto.planning import Planner, Workload
from hptune.auto.policy import AutoPolicy
from hptune.core.errors import InputError
from hptune.core.events import Measurement
from hptune.data.language import guess_language
from hptune.search.history import History
from hptune.search.records import State, TrialRecord
from hptune.study.build import with_defaults
from hptune.tasks.base import Recipe
from tests import tiny

RECIPE = Recipe("texts", "score", {"head": "probe"}, {}, lr=1e-4, min_epochs=3)


def measured(speed=1.0):
    return [
        Measurement("small", 0.5, 0.004 / speed, 6, 384, 20_000),
        Measurement("medium", 0.4, 0.008 / speed, 12, 384, 20_000),
        Measurement("large", 0.6, 0.03 / speed, 12, 768, 10_000),
        Measurement("plain", 0.1, 0.031 / speed, 12, 768, 10_000),
    ]


def shortlist(rows=1000, seconds=300, speed=1.0, has_timeout=True, given=None):
    workload = Workload(rows, min(rows // 2, 1000), seconds, has_timeout, math.inf, given or {})
    return Planner(RECIPE, workload).shortlist(measured(speed), 200, 10.0, sets_lr=True)


def rebuild(study, chosen):
    return with_defaults(study, chosen.recommendation, asdict(chosen))


def settings_of(chosen, model):
    study = rebuild(tiny.prepare(auto())[0], chosen)
    return study.space.completed(chosen.first_tries[model], lambda branch: branch.domain.fallback)


def auto(shape="classes", task="classification", **params):
    return tiny.study("", shape, task=task) | {"params": {"model": "auto", **params}}


def test_the_shortlist_follows_the_budget_and_the_device():
    assert list(shortlist().first_tries) == ["small", "large"]
    assert list(shortlist(seconds=60).first_tries) == ["small", "medium"]
    assert list(shortlist(speed=100).first_tries) == ["small", "large", "plain"]


def test_of_two_models_that_are_about_as_fast_the_better_is_shortlisted():
    scores_and_seconds = {"best": (0.9, 0.004), "better": (0.8, 0.0022), "worse": (0.7, 0.002)}
    models = [Measurement(name, *values, 6, 384, 10_000) for name, values in scores_and_seconds.items()]
    planner = Planner(RECIPE, Workload(1000, 500, 200, True, math.inf, {}))
    assert list(planner.shortlist(models, 200, 10.0, sets_lr=True).first_tries) == ["better", "best"]


@pytest.mark.parametrize("rows", [40, 1000, 10_000, 1_000_000])
@pytest.mark.parametrize("seconds", [120, 3600])
def test_the_first_run_fits_in_the_time_limit(rows, seconds):
    chosen = shortlist(rows, seconds)
    assert next(iter(chosen.run_seconds.values())) <= seconds * 0.51


def test_a_slow_model_trains_only_its_top_layers_and_a_small_set_gets_more_epochs():
    assert "freeze" not in settings_of(shortlist(), "small")
    assert settings_of(shortlist(), "large")["freeze"] >= 6
    assert "freeze" not in settings_of(shortlist(speed=100), "large")
    assert settings_of(shortlist(rows=100), "small")["epochs"] > settings_of(shortlist(rows=3000), "small")["epochs"]


def test_only_a_time_limit_cuts_an_epoch_short():
    assert "max_steps_per_epoch" in shortlist(rows=1_000_000).fixed
    assert "max_steps_per_epoch" not in shortlist(rows=1_000_000, has_timeout=False).fixed


def test_the_better_model_gets_most_of_the_time_and_one_that_cannot_finish_gets_none():
    study = rebuild(tiny.prepare(auto())[0], shortlist())
    history = History(study.goals)
    policy, seconds = AutoPolicy(study, history), {"small": 10, "large": 40}
    for number in range(30):
        settings = study.space.completed(policy.next_recommendation(math.inf), lambda branch: None)
        model, value = settings["model"], 0.9 if settings["model"] == "large" else 0.8
        trial = TrialRecord("", number, State.COMPLETE, {}, settings, value=value, ended=number, seconds=seconds[model])
        trial.epochs = settings["epochs"]
        history.update(trial, {1: {"accuracy": value}})
    spent = {model: sum(t.seconds for t in history.finished if t.settings["model"] == model) for model in seconds}
    assert spent["large"] / spent["small"] == pytest.approx(3, abs=0.4)
    assert policy.next_recommendation(20)["model"] == "small"
    assert not policy.next_recommendation(5)


@pytest.mark.parametrize(
    ("texts", "language"),
    [
        (["Where is my card?", "The top-up has not arrived", "I want to close it"], "english"),
        (["Wo ist meine Karte?", "Die Überweisung fehlt", "Konto schließen"], "other"),
        (["Где моя карта?", "我的卡在哪里"], "other"),
        (["Di mana kartu saya", "Waar blijft mijn kaart"], "unclear"),
        (["Waar is mijn kaart", "Is het vandaag of morgen klaar"], "unclear"),
    ],
)
def test_the_language_decides_which_models_are_screened(texts, language):
    assert guess_language(texts) == language
    for use in ("similarity", "retrieval", "texts", "pairs", "ranking", "tags"):
        first_two = [model.multilingual for model in base_models.candidates(use, language)[:2]]
        assert all(first_two) if language == "other" else not first_two[0]
        assert any(first_two) or language == "english"


def test_with_many_classes_the_screening_sample_has_several_rows_of_each():
    values = auto()
    tiny.write_csv(values["data"]["train"], [{"text": f"text {n}", "label": f"class {n % 300}"} for n in range(3000)])
    del values["data"]["validation"], values["data"]["test"]
    sample = tiny.prepare(values)[1].sampled(192)
    assert len(sample.splits["train"]) == 192
    assert min(sample.balance("train")["labels"].values()) == 4


def test_moving_one_end_of_the_learning_rate_keeps_each_models_own():
    study = rebuild(tiny.prepare(auto(lr={"high": 1e-2}))[0], chosen := shortlist())
    assert AutoPolicy(study, History(study.goals)).next_recommendation(math.inf) == chosen.first_tries["small"]


def test_a_study_that_compares_losses_gets_no_label_smoothing():
    assert tiny.prepare(auto())[0].space.defaults()["label_smoothing"] == 0.1
    assert "label_smoothing" not in tiny.prepare(auto() | {"metric": "loss"})[0].space.defaults()


def test_every_listed_model_is_openly_licensed():
    assert {model.licence for model in base_models.listed()} <= {"Apache-2.0", "MIT"}


def test_auto_is_refused_where_it_would_mean_nothing(tiny_model):
    with pytest.raises(InputError, match="cannot be auto for the seq2seq task"):
        tiny.prepare(auto("generated", "seq2seq"))
    with pytest.raises(InputError, match="which this study does not use"):
        tiny.prepare(tiny.study(tiny_model, search={"models": ["a", "b"]}))
    with pytest.raises(InputError, match="at least 1 where it is searched"):
        tiny.prepare(auto(epochs={"choices": [0, 2]}))
    Path("auto").mkdir()
    assert not tiny.prepare(tiny.save(auto()))[0].awaits_screening


def test_init_writes_auto_and_a_metric_that_suits_the_classes():
    def written(share, *flags):
        rows = enumerate(tiny.rows("classes", 100))
        tiny.write_csv("data.csv", [{"text": row["text"], "label": "ham" if n < share else "spam"} for n, row in rows])
        Path("study.yaml").unlink(missing_ok=True)
        tiny.invoke("init", "data.csv", *flags)
        study = tiny.prepare("study.yaml")[0]
        return study.spec.params, study.metric.name

    assert written(60) == ({"model": "auto"}, "accuracy")
    assert written(92) == ({"model": "auto", "class_weights": "balanced"}, "macro_f1")
    params, _ = written(60, "--model", "my/encoder")
    assert (params["model"], params["head"], params["lr"]["log"]) == ("my/encoder", "probe", True)
