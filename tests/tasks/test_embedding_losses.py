import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer import losses

from hptune.tasks.embedding import loss_table as known
from tests import tiny

SHAPES = dict(zip((known.SCORED, known.LABELLED, known.PAIRS, known.TRIPLETS, known.CLASSES), tiny.SHAPES, strict=True))
USABLE = [(name, SHAPES[shape]) for name, facts in known.LOSSES.items() if not facts.refusal for shape in facts.shapes]


def arguments(name, model):
    return {
        "loss": name,
        **({"loss.guide": model} if "GIST" in name else {"loss.matryoshka_dims": [16, 8]} if "Matry" in name else {}),
    }


def test_every_loss_of_the_library_is_described():
    modules = {
        name
        for name in losses.__all__
        if inspect.isclass(kind := getattr(losses, name)) and issubclass(kind, torch.nn.Module)
    }
    assert modules == set(known.LOSSES)


@pytest.mark.parametrize(("name", "shape"), USABLE)
@pytest.mark.slow
def test_a_loss_and_its_gradients_equal_the_librarys_on_padded_batches(tiny_model, name, shape):
    from sentence_transformers import SentenceTransformer

    from hptune.tasks.embedding.evaluation import targets
    from hptune.tasks.embedding.loading import ModelCache
    from hptune.tasks.embedding.losses import build_loss
    from hptune.training.randomness import seed_all

    values = tiny.study(tiny_model, shape, {**arguments(name, tiny_model), "dropout": 0, "batch_size": 16})
    task = tiny.task(values)
    assert not list(task.problems())
    learner = tiny.training(values).learner
    batch = learner.batches(np.random.default_rng(0))[0]
    seed_all(1)
    ours = learner.loss(learner.load(batch))
    ours.backward()

    study, data = tiny.prepare(values)
    stock = SentenceTransformer(tiny_model, device="cpu").eval()
    seed_all(0)
    criterion = build_loss(
        stock, study.space.defaults(), data.shapes["train"].name, 2, ModelCache(Path(), False), Path()
    )
    rows, target = data.splits["train"].take(batch), targets(data, "train")
    labels = None if target is None else torch.tensor(target[batch], dtype=torch.float32 if shape == "scored" else None)
    seed_all(1)
    theirs = criterion([stock.preprocess(rows[role].to_pylist()) for role in data.shapes["train"].texts], labels)
    theirs = sum(theirs.values()) if isinstance(theirs, dict) else theirs
    theirs.backward()

    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    gradients = [
        {name: w.grad for name, w in model.named_parameters() if w.grad is not None} for model in (learner.model, stock)
    ]
    assert any(gradient.any() for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("shape", tiny.SHAPES)
@pytest.mark.slow
def test_the_recommended_loss_improves_the_main_metric(tiny_model, shape):
    values = tiny.study(tiny_model, shape, {"epochs": 4, "dropout": 0}, count=96)
    training, metric = tiny.training(values), tiny.prepare(values)[0].metric.name
    with training.learner.evaluating():
        untuned = training.learner.evaluate("validation")[metric]
    assert list(training.events())[-1].metrics[metric] > untuned


@pytest.mark.slow
def test_matryoshka_wraps_a_cached_loss(tiny_model):
    shared = {**arguments("MatryoshkaLoss", tiny_model), "dropout": 0, "optimizer": "SGD"}
    cached = {"loss.loss": "CachedMultipleNegativesRankingLoss", "loss.loss.mini_batch_size": 3}
    curves = [
        list(tiny.training(tiny.study(tiny_model, "pairs", {**shared, **own})).events())[-1].steps
        for own in ({}, cached)
    ]
    assert [step.loss for step in curves[0]] == pytest.approx([step.loss for step in curves[1]], rel=1e-3)


OWN_LOSS = """
import torch

class Learned(torch.nn.Module):
    def __init__(self, model, start=1.0):
        super().__init__()
        self.model, self.scale = model, torch.nn.Parameter(torch.tensor(start))

    def forward(self, features, labels):
        first, second = (self.model(column)["sentence_embedding"] for column in features)
        return ((self.scale * torch.cosine_similarity(first, second) - labels) ** 2).mean()
"""


def test_a_users_loss_gets_its_arguments_and_its_weights_are_trained(tiny_model):
    Path("mine.py").write_text(OWN_LOSS)
    training = tiny.training(tiny.study(tiny_model, params={"loss": "mine.py:Learned", "loss.start": 3.0}))
    assert training.learner.criterion.scale.item() == 3
    list(training.events())
    assert training.learner.criterion.scale.item() < 2.99


def test_a_guide_is_neither_trained_nor_dropped_out(tiny_model):
    training = tiny.training(tiny.study(tiny_model, "pairs", arguments("GISTEmbedLoss", tiny_model)))
    guide = training.learner.criterion.guide
    before = torch.nn.utils.parameters_to_vector(guide.parameters())
    list(training.events())
    assert not guide.training
    assert torch.equal(before, torch.nn.utils.parameters_to_vector(guide.parameters()))


def test_functions_are_given_by_name(tiny_model):
    criterion = tiny.training(
        tiny.study(tiny_model, "triplets", {"loss": "TripletLoss", "loss.distance_metric": "cosine"})
    ).learner.criterion
    assert criterion.distance_metric is losses.TripletDistanceMetric.COSINE


def test_a_querys_other_positives_are_not_its_negatives(tiny_model):
    judged = [(f"q{query}", f"d{document}", 1) for query in range(12) for document in (query, query + 1, query + 2)]
    texts = [row["anchor"] for row in tiny.rows("pairs", 26)]
    documents, queries = {f"d{n}": texts[n] for n in range(14)}, {f"q{n}": texts[14 + n] for n in range(12)}
    values = tiny.study(
        tiny_model, data={"beir": tiny.write_beir("set", documents, queries, {"train": judged, "dev": judged})}
    )
    batches = tiny.training(values).learner.batches(np.random.default_rng(0))
    assert max(map(len, batches)) > 2
    for batch in batches:
        assert not any((judged[a][0], judged[b][1], 1) in judged for a in batch for b in batch if a != b)


def test_a_positive_that_the_sample_left_out_is_still_no_negative(tiny_model):
    texts = [row["anchor"] for row in tiny.rows("pairs", 60)]
    pairs = [(texts[query], texts[30 + (query + step) % 30]) for query in range(30) for step in range(4)]
    values = tiny.study(tiny_model, "pairs")
    tiny.write_csv("train.csv", [{"anchor": anchor, "positive": positive} for anchor, positive in pairs])
    values["data"]["max_rows"] = {"train": 50}
    rows = tiny.prepare(values)[1].splits["train"].to_pylist()
    for batch in tiny.training(values).learner.batches(np.random.default_rng(0)):
        assert not any((rows[a]["anchor"], rows[b]["positive"]) in pairs for a in batch for b in batch if a != b)


def test_rows_and_batch_sizes_that_the_data_cannot_use_are_recorded_and_told(tiny_model):
    values = tiny.study(tiny_model, "pairs")
    tiny.write_csv("train.csv", [{**row, "positive": f"a{min(n // 4, 2)}"} for n, row in enumerate(tiny.rows("pairs"))])
    training = tiny.training(values)
    assert (training.facts["largest_batch"], training.facts["rows_in_first_epoch"]) == (3, 12)
    assert training.notices[0].startswith("An epoch skips 36 of 48 training rows")
    assert "over 3 rows" in training.notices[1]
