import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from hptune.core.bootstrap import compare
from hptune.core.metrics import Metric
from hptune.core.outcomes import Outcomes
from hptune.reporting.seeds import compare_over_seeds
from tests import tiny

UP, DOWN = Metric("score", "maximize"), Metric("score", "minimize")


def confirmations(gap, finalists=3, seeds=5, shared=0.0, spreads=1.0):
    """The results of 1,000 studies, in each of which the first finalist is truly ahead by `gap` standard deviations."""
    generator = np.random.default_rng(0)
    for _ in range(1000):
        scores = spreads * generator.normal(size=(finalists + 1, seeds)) + shared * generator.normal(size=seeds)
        scores[1] += gap
        yield compare_over_seeds(dict(enumerate(scores.tolist())), range(1, finalists + 1), 0, UP)


@pytest.mark.parametrize(
    "options", [{}, {"finalists": 8, "seeds": 3}, {"shared": 3, "spreads": np.array([[1], [5], [1], [0.2]])}]
)
@pytest.mark.slow
def test_equal_settings_are_called_better_in_at_most_7_percent_of_studies(options):
    assert 10 <= sum(entry["against_defaults"] == "better" for entry in confirmations(0, **options)) <= 70


@pytest.mark.slow
def test_a_gap_of_three_standard_deviations_is_found_in_80_percent_with_5_seeds():
    assert sum((entry["against_defaults"], entry["winner"]) == ("better", 1) for entry in confirmations(3)) >= 800


def test_ties_failures_and_the_direction():
    runs = {0: [5.0, 6.0, 7.0], 1: [1.0, 2.1, 3.0], 2: [2.0, 1.0, 3.5], 3: [0.0, None, 0.0]}
    result = compare_over_seeds(runs, [3, 2, 1], 0, DOWN)
    assert (result["winner"], result["against_defaults"]) == (1, "better")
    assert [entry["tied"] for entry in (*result["finalists"], result["defaults"])] == [False, True, False, False]
    assert (result["defaults"]["mean"], result["defaults"]["std"]) == (6, 1)
    result = compare_over_seeds({0: runs[0], 1: runs[1]}, [1], 0, UP)
    assert (result["winner"], result["against_defaults"]) == (0, "worse")
    assert compare_over_seeds({1: runs[1]}, [1], None, UP)["against_defaults"] is None


def test_the_interval_is_scipys_paired_bootstrap():
    generator = np.random.default_rng(1)
    hard = generator.normal(size=300)
    ours, theirs = hard + 0.05 + 0.2 * generator.normal(size=300), hard
    others = {"other": Outcomes.mean(theirs), "same": Outcomes.mean(ours), "none": None}
    result = compare(Outcomes.mean(ours), others, UP)
    wanted = stats.bootstrap((ours, theirs), lambda a, b: a.mean() - b.mean(), paired=True, method="percentile", rng=0)
    assert (result["other"]["low"], result["other"]["high"]) == pytest.approx(wanted.confidence_interval, abs=0.003)
    assert {name: interval["word"] for name, interval in result.items()} == {"other": "better", "same": "tie"}
    assert compare(Outcomes.mean(ours), others, DOWN)["other"]["word"] == "worse"
    assert not compare(Outcomes.mean(ours[:9]), {"other": Outcomes.mean(theirs[:9])}, UP)


@pytest.mark.parametrize(
    ("kind", "theirs"),
    [
        ("macro_f1", lambda a, b: metrics.f1_score(b, a, average="macro")),
        ("matthews", lambda a, b: metrics.matthews_corrcoef(b, a)),
        ("average_precision", lambda a, b: metrics.average_precision_score(b, a)),
        ("spearman", lambda a, b: stats.spearmanr(a, b).statistic),
        ("pearson", lambda a, b: stats.pearsonr(a, b).statistic),
    ],
)
def test_a_metric_of_a_resample_equals_the_librarys(kind, theirs):
    generator = np.random.default_rng(0)
    predicted, true, rows = generator.integers([[7], [2 if "prec" in kind else 5], [40]], size=(3, 40))
    assert Outcomes.of(kind, predicted, true).value(rows) == pytest.approx(theirs(predicted[rows], true[rows]))


@pytest.mark.parametrize(
    ("kind", "task", "shape", "metric"),
    [
        ("bert", "embedding", "pairs", "ndcg@10"),
        ("bert", "embedding", "classes", "triplet_accuracy"),
        ("bert", "classification", "classes", "loss"),
        ("gpt2", "multitask", "classes", "classification_loss"),
        ("t5", "seq2seq", "generated", "chrf"),
        ("gpt2", "causal_lm", "generated", "perplexity"),
    ],
)
def test_a_tasks_outcomes_add_up_to_its_score(models, kind, task, shape, metric):
    scores = tiny.scores(tiny.study(models(kind), shape, task=task, metric=metric), split="test")
    assert len(scores.outcomes.table) == 30
    assert scores.outcomes.value() == pytest.approx(scores[metric], rel=1e-5)


def test_each_finalist_gets_its_own_outcome_and_one_that_failed_is_never_better():
    defaults = [0.80, 0.81, 0.79, 0.80, 0.82]
    result = compare_over_seeds(
        {0: defaults, 1: [0.95, 0.75, 0.93, 0.78, 0.9], 2: [0.851, 0.86, 0.842, 0.85, 0.869]}, [1, 2], 0, UP
    )
    assert [entry["against_defaults"] for entry in (result, *result["finalists"])] == ["tie", "tie", "better"]
    result = compare_over_seeds({0: defaults, 1: [None, 0.91, 0.89, 0.9, 0.93]}, [1], 0, UP)
    assert (result["winner"], result["against_defaults"]) == (0, "tie")


@pytest.mark.parametrize("own_code", [False, True])
@pytest.mark.parametrize("lucky", [[0.9] * 4, [0.9, 0.9 + 1e-8, 0.9 - 2e-8, 0.9], [0.9, None, 0.9, 0.9]])
def test_seeds_that_change_no_score_confirm_nothing(lucky, own_code):
    result = compare_over_seeds({0: [0.5] * 4, 1: lucky, 2: [0.7] * 4, 3: [0.1] * 4}, [1, 2, 3], 0, UP, own_code)
    assert (result["winner"], result["against_defaults"], result["distinct_seeds"]) == (None, None, 1)
    assert {(each["against_defaults"], each["tied"], each["untested"]) for each in result["finalists"]} == {
        (None, False, True)
    }


def test_a_constant_score_among_varying_ones_counts_only_where_hptune_did_the_seeding():
    runs = {0: [0.50, 0.52, 0.49], 1: [1.0] * 3, 2: [0.80, 0.81, 0.82]}
    for own_code, winner, outcomes in ((True, None, [None, "better"]), (False, 1, ["better", "better"])):
        result = compare_over_seeds(runs, [1, 2], 0, UP, own_code)
        assert (result["winner"], [entry["against_defaults"] for entry in result["finalists"]]) == (winner, outcomes)
    result = compare_over_seeds({0: [0.5] * 3, 2: runs[2]}, [2], 0, UP, own_code=True)
    assert (result["winner"], result["against_defaults"]) == (2, "better")


def test_seeds_that_repeat_each_other_count_once():
    runs = {0: [0.5, 0.6] * 4, 1: [0.7, 0.7 + 0.01] * 4}
    assert stats.ttest_rel(runs[1], runs[0], alternative="greater").pvalue < 0.001
    result = compare_over_seeds(runs, [1], 0, UP)
    assert (result["distinct_seeds"], result["against_defaults"]) == (2, "tie")


@pytest.mark.parametrize(("gain", "outcome"), [(0.01, "tie"), (0.3, "better")])
def test_an_equal_gain_on_every_seed_must_be_large_next_to_the_metrics_steps(gain, outcome):
    defaults = [0.60, 0.61, 0.63]
    result = compare_over_seeds({0: defaults, 1: [score + gain for score in defaults]}, [1], 0, UP)
    assert result["against_defaults"] == outcome
