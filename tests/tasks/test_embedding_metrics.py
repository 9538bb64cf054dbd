import itertools
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses

from hptune import InputError
from hptune.core.errors import TrialFailed
from hptune.tasks.embedding import metrics
from tests import tiny


@pytest.fixture(scope="module", params=["cosine", pytest.param("dot", marks=pytest.mark.slow)])
def prompted(request, tiny_model, tmp_path_factory):
    """A model whose scores are wrong unless its prompts, its pooling and its similarity are all respected."""
    prompts = {"query": "query : ", "document": "passage : ", "other": ": "}
    model = SentenceTransformer(
        tiny_model, prompts=prompts, default_prompt_name="other", similarity_fn_name=request.param
    )
    model.set_pooling_include_prompt(request.param == "dot")
    folder = str(tmp_path_factory.mktemp("prompted"))
    model.save(folder, create_model_card=False)
    return folder


def trained(values):
    """The last metrics of a run, and its saved model as plain sentence-transformers loads it."""
    training = tiny.training(values)
    ours = list(training.events())[-1].metrics
    training.learner.save(Path("saved"))
    model = SentenceTransformer("saved", device="cpu")
    return ours, model, model.similarity_fn_name, tiny.prepare(values)[1].splits["validation"].to_pydict()


def test_correlations_equal_the_librarys_evaluator(prompted):
    ours, model, kind, rows = trained(tiny.study(prompted, "scored"))
    theirs = evaluation.EmbeddingSimilarityEvaluator(*rows.values())(model)
    assert [ours["spearman"], ours["pearson"]] == pytest.approx(
        [theirs[f"spearman_{kind}"], theirs[f"pearson_{kind}"]], abs=1e-5
    )


def test_average_precision_equals_the_librarys_evaluator(prompted):
    ours, model, kind, rows = trained(tiny.study(prompted, "labelled", {"lr": 1e-4}))
    assert ours["average_precision"] == pytest.approx(
        evaluation.BinaryClassificationEvaluator(*rows.values())(model)[f"{kind}_ap"]
    )


def test_triplet_accuracy_equals_the_librarys_evaluator(prompted):
    ours, model, kind, rows = trained(tiny.study(prompted, "triplets", {"lr": 1e-4}))
    assert ours["triplet_accuracy"] == pytest.approx(
        evaluation.TripletEvaluator(*rows.values())(model)[f"{kind}_accuracy"]
    )


def test_accuracy_on_classes_equals_the_librarys_evaluator_on_all_triplets(tiny_model):
    ours, model, _, rows = trained(
        tiny.study(
            tiny_model, "classes", {"lr": 1e-4}, data={"train": tiny.write_csv("c.csv", tiny.rows("classes", 100))}
        )
    )
    texts = list(zip(*rows.values(), strict=True))
    triplets = [(a[0], p[0], n[0]) for a, p, n in itertools.permutations(texts, 3) if a[1] == p[1] != n[1]]
    theirs = evaluation.TripletEvaluator(*map(list, zip(*triplets, strict=True)))(model)
    assert ours["triplet_accuracy"] == pytest.approx(theirs["cosine_accuracy"])


def retrieval_metrics(model, queries, documents, relevant):
    found = evaluation.InformationRetrievalEvaluator(queries, documents, relevant, ndcg_at_k=[3, 10])(model)
    return {
        name: found[f"{model.similarity_fn_name}_{name}"]
        for name in ("ndcg@3", "ndcg@10", "mrr@10", "recall@1", "recall@10")
    }


def test_retrieval_on_pairs_equals_the_librarys_evaluator(prompted):
    ours, model, _, rows = trained(tiny.study(prompted, "pairs", metric="nDCG@3"))
    queries, documents = ({str(at): text for at, text in enumerate(column)} for column in rows.values())
    theirs = retrieval_metrics(model, queries, documents, {key: {key} for key in queries})
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs)


def test_retrieval_on_a_beir_folder_equals_the_librarys_evaluator(prompted):
    rows = tiny.rows("pairs", 80)
    documents = {f"d{n}": row["positive"] for n, row in enumerate(rows)}
    queries = {f"q{n}": row["anchor"] for n, row in enumerate(rows[:12])}
    relevant = {f"q{q}": {f"d{d}" for d in range(q % 6, 8 + 6 * q, 6)} for q in range(12)}
    judged = [(query, document, int(document in own)) for query, own in relevant.items() for document in documents]
    folder = tiny.write_beir("set", documents, queries, {"train": judged, "dev": judged})
    ours, model, _, _ = trained(tiny.study(prompted, params={"epochs": 1}, data={"beir": folder}, metric="ndcg@3"))
    theirs = retrieval_metrics(model, queries, documents, relevant)
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs)


def test_training_uses_the_stored_prompts(prompted):
    learner = tiny.training(tiny.study(prompted, "triplets", {"dropout": 0})).learner
    stock, rows = SentenceTransformer(prompted).eval(), tiny.rows("triplets")[:8]
    prompts = {"anchor": "query : ", "positive": "passage : ", "negative": "passage : "}
    features = [stock.preprocess([row[role] for row in rows], prompt=prompt) for role, prompt in prompts.items()]
    torch.testing.assert_close(
        learner.loss(learner.load(np.arange(8))), losses.MultipleNegativesRankingLoss(stock)(features, None)
    )


def test_validation_loss_is_the_mean_over_rows(tiny_model):
    ours, model, _, rows = trained(tiny.study(tiny_model, params={"loss": "CosineSimilarityLoss"}, metric="loss"))
    cosines = torch.cosine_similarity(
        *(model.encode(rows[role], convert_to_tensor=True) for role in ("text", "text_pair"))
    )
    assert ours["loss"] == pytest.approx(((cosines - torch.tensor(rows["score"])) ** 2).mean().item(), rel=1e-4)


def test_saved_weights_give_the_recorded_loss_when_the_loss_has_weights(tiny_model):
    from hptune.core.protocols import RunConfig

    values = tiny.study(tiny_model, "labelled", {"loss": "SoftmaxLoss"}, metric="loss")
    ours, task = trained(values)[0], tiny.task(values)
    assert task.score(RunConfig(task.study.space.defaults(), 0), Path("saved"), "validation")["loss"] == pytest.approx(
        ours["loss"]
    )


def test_a_users_evaluator_gets_the_model_and_the_rows(tiny_model):
    Path("mine.py").write_text(
        "def spread(model, rows):\n    return {'spread': model.encode(rows['text']).std(), 'rows': len(rows['text'])}"
    )
    ours, model, _, rows = trained(tiny.study(tiny_model, metric="mine.py:spread", direction="minimize"))
    assert (ours["spread"], ours["rows"]) == (pytest.approx(model.encode(rows["text"]).std(), rel=1e-4), 30)


def test_embeddings_that_are_nan_do_not_rank_first(tiny_model):
    learner = tiny.training(tiny.study(tiny_model, "pairs")).learner
    next(learner.model.parameters()).data.fill_(float("nan"))
    with pytest.raises(TrialFailed, match="NaN"):
        learner.evaluate("validation")


@pytest.mark.parametrize("name", ["made", "ready"])
@pytest.mark.slow
def test_a_sentence_transformers_evaluator_serves_as_the_metric(tiny_model, name):
    Path("mine.py").write_text(
        "from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator as Evaluator\n"
        "from tests.tiny import rows\n"
        "made = lambda model, rows: Evaluator(*rows.values())\n"
        "ready = Evaluator(*zip(*(row.values() for row in rows('scored', 30, 1))))"
    )
    values = tiny.study(tiny_model, metric=f"mine.py:{name}", direction="maximize")
    ours = trained(values)[0]
    assert ours[name] == pytest.approx(ours["spearman"])
    with pytest.raises(InputError, match="cannot score the test split") if name == "ready" else nullcontext():
        list(tiny.task(values).problems())


def test_a_passage_prompt_is_the_document_prompt_in_the_export_too(tiny_model):
    SentenceTransformer(tiny_model, prompts={"passage": "passage : "}).save("model", create_model_card=False)
    _, model, _, _ = trained(tiny.study("./model", "pairs"))
    assert np.array_equal(model.encode_document("a1 a2"), model.encode("passage : a1 a2"))


def test_a_corpus_that_is_ranked_in_several_blocks_gives_every_query_its_own_rank():
    positions = torch.arange(4500.0)[:, None]
    # Every third query wants the document that comes second: it is a little nearer than its other neighbour.
    wanted = np.arange(4400) + (np.arange(4400) % 3 == 0)
    relevant = np.column_stack([np.arange(4400), wanted])
    blocks = []

    def similarity(queries, documents):
        blocks.append(len(queries))
        return -(queries - documents.T).abs()

    ranked = metrics.retrieval(positions[:4400] + 0.25, positions, relevant, similarity, ["mrr@10"])
    assert len(blocks) > 1
    assert ranked["mrr@10"].table[:, 0].tolist() == [0.5 if query % 3 == 0 else 1 for query in range(4400)]
