from pathlib import Path

import pytest

from hptune import InputError
from hptune.study.open import Target
from tests import tiny


def written(text, overrides=None, shape="scored", storage=None):
    Path("project").mkdir(exist_ok=True)
    tiny.write_csv("project/train.csv", tiny.rows(shape))
    Path("project/s.yaml").write_text("task: embedding\ndata: {train: train.csv}\n" + text)
    return Target.of("project/s.yaml", storage, overrides)


def refusal(text, **options):
    with pytest.raises(InputError) as caught:
        written(text, **options).open()
    return str(caught.value)


def test_only_task_and_data_are_required():
    target = written("")
    study, _ = target.open()
    assert (target.name, study.metric.name, study.spec.search.trials) == ("s", "spearman", 20)
    assert {branch.name for branch in study.space.searched} == {"lr", "batch_size", "warmup_ratio"}
    assert target.storage == f"sqlite:///{Path('project/runs/studies.db').absolute()}"
    assert target.output() == str(Path("project/runs/s").absolute())


def test_fixed_values_leave_the_rest_of_the_recommended_space():
    study, _ = written("params: {lr: 1e-4, warmup_steps: 3}").open()
    assert [branch.name for branch in study.space.searched] == ["batch_size"]
    assert study.space.defaults()["lr"] == 1e-4
    assert "warmup_ratio" not in study.space.defaults()


def test_any_range_turns_the_recommended_space_off():
    study, _ = written("params: {weight_decay: {low: 0, high: 0.1}}").open()
    assert [branch.name for branch in study.space.searched] == ["weight_decay"]


def test_another_limit_lifts_the_cap_on_trials():
    search = written("search: {timeout: 1h30m}").open()[0].spec.search
    assert (search.trials, search.timeout) == (None, 5400)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "params:\n  learning_rat: 1e-5",
            "s.yaml:4: params.learning_rat is not a parameter of the embedding task. Did you mean lr?",
        ),
        ("search:\n  trails: 3", "s.yaml:4: search.trails is not a key of a study file. Did you mean trials?"),
        ("tracking: {wandb: {projct: a}}", "Did you mean project?"),
        ("search: {trials: 0}", "search.trials should be greater than or equal to 1"),
        ("search: {timeout: soon}", "should be a duration"),
        ("search: {sampler: tep}", "Did you mean tpe?"),
        ("search: {pruner: {name: median, n_startup: 1}}", "Did you mean n_startup_trials?"),
        ("search: {sampler: grid}", "params.lr is continuous"),
        ("search: {total_epochs: 2}", "more than search.total_epochs (2)"),
        ("metric: ndcg@10", "not a metric for scored pairs"),
        ("metric: mine.py:score", "Add `direction: maximize`"),
        ("metric: a\nmetric: b", 's.yaml:4: found duplicate key "metric"'),
        ("params:\n\tlr: 1", "s.yaml:4: not valid YAML"),
        ("output: ${NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE, which is not set"),
        ("name: a/b", "cannot be blank or hold a slash"),
        ("params: {model: ./nowhere}", "does not exist"),
        ("params: {dropout: {low: 0, high: 0.1, step: 0.2}}", "has the step 0.2, which does not fit"),
        ("params: {batch_size: [16, 32]}", "write `{choices: [16, 32]}`"),
        ("params: {lr: {low:1e-5, high: 1}}", "Put a space after the colon"),
        ("params: {fp16: true}", "Here it is `precision`"),
        ("trials: 3", "Indent it under `search:`"),
        ("params: {epochs: 1.5}", "should be a whole number"),
        ("params: {lr: {low: 1e-3, high: 1e-5}}", "Swap them"),
        ("params: {weight_decay: {low: 0, high: 1, log: true}}", "cannot reach 0"),
        ("params: {lr: {low: 1e-5, high: 1e-3, default: 1}}", "outside its values"),
        ("params: {lr: {low: 1e-5, hihg: 1e-3}}", "Did you mean high?"),
        ("params: {evals_per_epoch: {choices: [1, 2]}}", "cannot be searched"),
        ("params: {evals_per_epoch: {value: 4, when: {batch_size: 16}}}", "must be the same for all trials"),
        ("params: {optimizer: {choices: [AdamW, adamw]}}", "lists a choice twice"),
        ("params: {warmup_ratio: 0.1, warmup_steps: 5}", "Keep one"),
        ("params: {tolerance: 0.1}", "no effect without patience"),
        ("params: {scheduler.cycles: 3}", "no effect on the linear scheduler"),
        ("params: {scheduler: cosin}", "Did you mean cosine?"),
        ("params: {loss: CoSentLos}", "Did you mean CoSENTLoss?"),
        ("params: {loss: MSELoss}", "needs a teacher"),
        ("params: {loss.loss: CoSENTLoss}", "has no effect on CoSENTLoss"),
        ("params: {loss: TripletLoss}", "it needs triplets"),
        ("params: {batch_size: 1}", "must be at least 2 for CoSENTLoss"),
        ("params: {optimizer.momentum: {value: 0.9, when: {optimizer: SGD}}}", "which never happens"),
        ("params: {lr: {value: 1, when: {epochs: 1}}, epochs: {value: 1, when: {lr: 1}}}", "form a cycle"),
        ("metric: loss\nparams: {loss: {choices: [CoSENTLoss, CosineSimilarityLoss]}}", "changes the scale"),
        ("metric: loss\nparams: {loss.scale: {low: 1, high: 30}}", "changes the scale"),
        ("metric: loss\nparams: {batch_size: {choices: [8, 16]}}", "changes the scale"),
    ],
)
def test_a_wrong_study_file_is_refused_with_the_place_and_the_fix(text, expected):
    assert expected in refusal(text)


def test_errors_are_reported_together():
    message = refusal("precision: fp8\nserch: {}\nparams: {epoch: 2}")
    assert [line.split(": ")[0] for line in message.splitlines()] == [f"project/s.yaml:{line}" for line in (3, 4, 5)]


def test_a_loss_that_is_independent_of_the_batch_can_be_compared_across_batch_sizes():
    study, _ = written("metric: loss\nparams: {loss: CosineSimilarityLoss, batch_size: {choices: [8, 16]}}").open()
    assert study.metric.direction == "minimize"


@pytest.mark.parametrize(
    "loss", ["MultipleNegativesRankingLoss", "MatryoshkaLoss, loss.loss: CachedMultipleNegativesRankingLoss"]
)
def test_pairs_labelled_zero_are_refused_for_a_ranking_loss(loss):
    assert "pairs labelled 0" in refusal(f"params: {{loss: {loss}}}", shape="labelled")


def test_scores_up_to_five_get_a_score_range_for_the_cosine_loss():
    records = [{**row, "score": 5 * (row["score"] > 0.5)} for row in tiny.rows("scored")]
    values = {"task": "embedding", "data": {"train": tiny.write_csv("t.csv", records)}}
    values["params"] = {"loss": {"choices": ["CoSENTLoss", "CosineSimilarityLoss"]}}
    assert set(tiny.prepare(values)[1].scores("train")) == {0, 1}
    values["data"]["score_range"] = [0, 10]
    assert set(tiny.prepare(values)[1].scores("train")) == {0, 0.5}


def test_set_takes_yaml_values_dotted_parameters_and_paths_from_the_current_folder():
    tiny.write_csv("other.csv", tiny.rows("scored", 70))
    changes = [
        "data.validation=other.csv",
        "params.optimizer.betas=[0.8, 0.9]",
        "params.lr.high=1e-2",
        "search.sampler.n_startup_trials=2",
    ]
    study, data = written("params: {lr: {low: 1e-5, high: 1e-4}}\nsearch: {sampler: tpe}", changes).open()
    assert len(data.splits["validation"]) == 70
    assert study.space.defaults()["optimizer.betas"] == [0.8, 0.9]
    assert study.space.searched[0].domain.high == 0.01
    assert study.spec.search.sampler.model_dump() == {"name": "tpe", "n_startup_trials": 2}


def test_storage_precedence(monkeypatch):
    monkeypatch.setenv("HPTUNE_STORAGE", "sqlite:////environment.db")
    in_file, by_set = "storage: sqlite:////file.db", ["storage=sqlite:////set.db"]
    assert written("").storage == "sqlite:////environment.db"
    assert written(in_file).storage == "sqlite:////file.db"
    assert written(in_file, by_set).storage == "sqlite:////set.db"
    assert written(in_file, by_set, storage="sqlite:////flag.db").storage == "sqlite:////flag.db"


def test_the_environment_fills_in_values(monkeypatch):
    monkeypatch.setenv("TRIALS", "7")
    study, _ = written("search:\n  trials: ${TRIALS}\n  seed: ${UNSET_SEED:-3}").open()
    assert (study.spec.search.trials, study.spec.search.seed) == (7, 3)


def test_a_librarys_argument_is_continuous_unless_it_counts():
    text = "params: {loss: CachedMultipleNegativesRankingLoss, loss.scale: {low: 1, high: 2}, "
    study, _ = written(text + "loss.mini_batch_size: {low: 4, high: 8}}", shape="pairs").open()
    assert [branch.domain.integer for branch in study.space.searched] == [False, True]


def test_a_batch_of_one_is_refused_where_it_would_train_nothing():
    assert "at least 2 for OnlineContrastiveLoss" in refusal("params: {batch_size: 1}", shape="labelled")


@pytest.mark.parametrize(("value", "used"), [("", True), ("true", True), ("false", False)])
def test_naming_wandb_turns_it_on(value, used):
    assert bool(written(f"tracking:\n  wandb: {value}").open()[0].spec.tracking.wandb) == used


def test_a_condition_may_name_a_model_folder():
    for name in ("one", "two"):
        Path(name).mkdir()
    values = tiny.study({"choices": ["./one", "./two"]}, params={"epochs": {"value": 9, "when": {"model": "./one"}}})
    assert [case["epochs"] for case in tiny.prepare(values)[0].space.cases("model")] == [9, 3]
