"""The score to expect without a test split, from the stored evaluations to each place that shows it."""

import random
from pathlib import Path

import numpy as np
import pytest

import hptune
from hptune.core.events import Evaluated, Evaluation
from hptune.core.outcomes import Outcomes
from hptune.search.records import State
from hptune.storage import tables
from hptune.storage.trial_writer import TrialWriter
from hptune.tracking.observer import Tracker
from hptune.worker import scoring
from tests import tiny
from tests.curves import NoFiles
from tests.reporting.test_verdict import Models

HITS = np.arange(100) < 55
CORRECTED = pytest.approx(0.51, abs=0.005)
"""Against a rival that is right on the other rows, the normal approximation gives 0.5 + 0.05 * (0.683 - 0.484)."""


@pytest.fixture
def search(join):
    def search(*trials, budget=None, **keys):
        """Each trial is its end and, for each evaluation, the rows that it gets right."""
        params = {"epochs": 3, "warmup_ratio": {"low": 0, "high": 1}}
        values = tiny.study("some/model", params=params, search={"trials": budget or 9, "pruner": "none", **keys})
        del values["data"]["test"]
        claims = join(values)
        for state, *evaluations in trials:
            writer = TrialWriter(claims, claims.claim(), NoFiles())
            for step, hits in enumerate(evaluations, 1):
                metrics = {"spearman": hits.mean(), "latency": 1 if hits[0] else 9}
                evaluation = Evaluation(step, step, metrics, is_best=step == 1, outcomes=Outcomes.mean(hits))
                writer.record(Evaluated(evaluation, None, None))
            writer.finish(state)
        return claims

    return search


def expected(claims):
    assert scoring.Scorer(claims, Models(0.1), Tracker()).after_trials(claims.record.store())
    return hptune.load("study").verdict.expected


@pytest.mark.parametrize(
    ("trials", "keys", "is_rival"),
    [
        ([(State.COMPLETE, HITS, ~HITS)], {}, True),
        ([(State.COMPLETE, HITS), (State.PRUNED, ~HITS)], {}, True),
        ([(State.COMPLETE, HITS), (State.FAILED, ~HITS)], {}, False),
        (
            [(State.COMPLETE, HITS), (State.COMPLETE, ~HITS)],
            {"constraints": {"latency": {"max": 5}}},
            False,
        ),
        ([(State.COMPLETE, HITS), (State.PRUNED, HITS | True)], {}, False),
    ],
    ids=["another epoch", "pruned", "failed", "outside the constraints", "ahead but unfinished"],
)
def test_the_winners_rivals_are_the_evaluations_that_could_have_won(search, trials, keys, is_rival):
    value = expected(search(*trials, **keys)).value
    assert value == (CORRECTED if is_rival else pytest.approx(0.55))


def test_it_is_estimated_once_and_again_when_the_rivals_change(search, monkeypatch):
    claims = search((State.COMPLETE, HITS))
    assert hptune.load("study").verdict.expected is None
    alone = expected(claims)
    with monkeypatch.context() as patch:
        patch.delattr(scoring, "expected_score")
        assert expected(claims) == alone
    claims = search((State.COMPLETE, ~HITS))
    assert expected(claims).value == CORRECTED
    outdate = tables.trials.update().filter_by(number=1).values(outdated=True)
    claims.database.write(lambda tx: tx.execute(outdate))
    assert expected(claims) == alone


def test_a_study_with_trials_from_before_outcomes_were_kept_has_no_estimate(search):
    claims = search((State.PRUNED, ~HITS))
    claims.database.write(lambda tx: tx.execute(tables.evaluations.update().values(block_scores=None)))
    assert expected(search((State.COMPLETE, HITS))) is None
    assert not any("expect" in sentence for sentence in hptune.load("study").verdict.summary)


@pytest.mark.slow
def test_on_labels_that_are_noise_a_real_search_expects_chance(tiny_model, warm_child):
    params = {"epochs": 8, "lr": {"low": 0.002, "high": 0.02}}
    search = {"trials": 6, "pruner": "none", "sampler": "random"}
    values = tiny.study(str(tiny_model), "classes", params, task="classification", metric="accuracy", search=search)
    del values["data"]["test"]
    for seed, (split, count) in enumerate({"train": 48, "validation": 60}.items()):
        labels = random.Random(seed).sample(["heads", "tails"] * (count // 2), count)
        rows = tiny.rows("texts", count, seed)
        tiny.write_csv(f"{split}.csv", [row | {"label": label} for row, label in zip(rows, labels, strict=True)])
    tiny.save(values)
    printed = tiny.invoke("run", "study.yaml").stdout
    result = hptune.load("study.yaml")
    estimate = result.verdict.expected
    assert printed.count("no better than always predicting the majority class") == 1
    assert result.best.value >= 0.58
    assert estimate.value == pytest.approx(0.5, abs=0.04)
    assert estimate.low < 0.5 < estimate.high

    tiny.invoke("report", "study.yaml", "--to", "report.html", "--no-rows")
    tiny.invoke("export", "study.yaml", "--to", "model")
    for text in (printed, result._repr_html_(), Path("report.html").read_text(), Path("model/README.md").read_text()):
        assert f"expect {estimate.value:.4f} on new rows" in " ".join(text.split())


@pytest.mark.slow
def test_a_search_that_prunes_between_folds_has_an_estimate(tiny_model, child_in_a_thread):
    params, search = {"epochs": 4, "lr": {"low": 0.002, "high": 0.02}}, {"trials": 5, "folds": 3}
    values = tiny.study(str(tiny_model), "classes", params, task="classification", metric="accuracy", search=search)
    results = []
    # One draw of 90 labels has a standard error of 0.05, which no correction can take out.
    for seed in range(4):
        labels = random.Random(seed).sample(["heads", "tails"] * 45, 90)
        rows = [row | {"label": label} for row, label in zip(tiny.rows("texts", 90), labels, strict=True)]
        data = {"train": tiny.write_csv(f"train-{seed}.csv", rows)}
        results.append(hptune.run(values | {"name": f"noise-{seed}", "data": data}, progress=False))
    assert any(result.counts.pruned for result in results)
    estimates = [result.verdict.expected for result in results]
    assert all(estimate.low < 0.5 < estimate.high for estimate in estimates)
    mean = sum(estimate.value for estimate in estimates) / 4
    assert mean < sum(result.best.value for result in results) / 4
    assert mean == pytest.approx(0.5, abs=0.05)
