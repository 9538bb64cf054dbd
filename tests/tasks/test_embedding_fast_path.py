import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

from hptune.training.fastpath.packing import PACKABLE
from tests import tiny


def compare_with_padded(values, model):
    learner = tiny.training(values).learner
    computed = []
    learner.model[0].model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: computed.append(ids[0].numel())
    )
    ours = learner.loss(learner.load(np.arange(48)))
    ours.backward()

    rows = tiny.prepare(values)[1].splits["train"]
    stock = SentenceTransformer(model, device="cpu").eval()
    stock.tokenizer.pad_token = stock.tokenizer.pad_token or stock.tokenizer.eos_token
    features = [stock.preprocess(rows[role].to_pylist()[:48]) for role in ("text", "text_pair")]
    theirs = losses.CosineSimilarityLoss(stock)(features, torch.tensor(tiny.prepare(values)[1].scores("train")[:48]))
    theirs.backward()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    gradients = [
        {name: w.grad for name, w in each.named_parameters() if w.grad is not None} for each in (learner.model, stock)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-6)
    return learner.facts["forward"], sum(computed) / sum(int(column["attention_mask"].sum()) for column in features)


EXACT = {"loss": "CosineSimilarityLoss", "dropout": 0}


@pytest.mark.parametrize("architecture", [*PACKABLE, "electra"])
def test_unpadded_and_padded_losses_and_gradients_are_equal(tmp_path, architecture):
    model = str(tiny.encoder(tmp_path / "model", architecture))
    path, tokens_per_real_token = compare_with_padded(tiny.study(model, params=EXACT), model)
    assert path == ("chunked" if architecture in ("electra", "t5") else "packed")
    assert tokens_per_real_token < (1.02 if path == "packed" else 1.3)


def test_packing_changes_nothing_for_a_pretrained_model_on_real_data(real_data):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    data = {"train": str(real_data / "stsb/train.csv"), "columns": {"text": 0, "text_pair": 1, "score": 2}}
    data |= {"score_range": [0, 5], "max_rows": {"train": 48}}
    path, tokens_per_real_token = compare_with_padded(tiny.study(model, params=EXACT, data=data), model)
    assert path == "packed"
    assert tokens_per_real_token < 1.02


def test_texts_are_tokenized_once_across_trials(tiny_model, monkeypatch):
    from hptune.core.protocols import RunConfig

    task = tiny.task(tiny.study(tiny_model))
    recipe = RunConfig(task.study.space.defaults(), 0)
    first = list(task.start(recipe).events())
    monkeypatch.setattr(SentenceTransformer, "preprocess", None)
    assert list(task.start(recipe).events()) == first


def test_a_model_without_a_transformer_takes_the_stock_path(tiny_model, tmp_path):
    from tokenizers import Tokenizer

    torch.manual_seed(0)
    static = modules.StaticEmbedding(Tokenizer.from_file(f"{tiny_model}/tokenizer.json"), embedding_dim=8)
    SentenceTransformer(modules=[static], device="cpu").save(str(tmp_path / "static"), create_model_card=False)
    training = tiny.training(tiny.study(str(tmp_path / "static"), params={"lr": 0.3}))
    first, second = (event.metrics["train_loss"] for event in training.events() if hasattr(event, "metrics"))
    assert second < first
    assert training.facts["forward"] == "padded"


def test_a_model_that_pools_its_first_token_runs_the_last_layer_only_there(tiny_model, tmp_path):
    parts = [modules.Transformer(tiny_model), modules.Pooling(16, "cls")]
    SentenceTransformer(modules=parts, device="cpu").save(model := str(tmp_path / "cls"), create_model_card=False)
    compare_with_padded(values := tiny.study(model, params=EXACT), model)
    learner, seen = tiny.training(values).learner, []
    last = learner.model[0].model.encoder.layer[-1].intermediate.dense
    last.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    learner.loss(learner.load(np.arange(8)))
    assert seen == [16]
