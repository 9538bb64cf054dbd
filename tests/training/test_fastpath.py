import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import modeling_flash_attention_utils

from hptune.core.protocols import RunConfig
from hptune.training.fastpath import attention, frozen, kernels, layout, packing
from hptune.training.fastpath.layout import Layout
from hptune.training.hardware import Hardware
from hptune.training.learner import Learner
from tests import tiny

ENCODERS, DECODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert"), ("gpt2", "llama")
CASES = [
    *((kind, "classification", "labelled") for kind in (*ENCODERS, *DECODERS)),
    *((kind, "causal_lm", "generated") for kind in DECODERS),
    ("t5", "seq2seq", "generated"),
    ("bert", "multitask", "classes"),
    ("gpt2", "multitask", "classes"),
]
ONE_OF_EACH = [("bert", "embedding", "scored"), ("distilbert", "classification", "classes"), *CASES[-4:]]


def study(models, kind, task, shape, **params):
    params = {"batch_size": 48, "max_grad_norm": 0, **params}
    return tiny.study(
        models(kind), shape, params | ({"loss": "CosineSimilarityLoss"} if task == "embedding" else {}), task=task
    )


def first_step(training):
    loss = next(training.events()).loss
    return loss, {name: w.grad for name, w in training.learner.module.named_parameters() if w.grad is not None}


def plain(values):
    """A run that pads its batches and leaves every gradient to torch."""
    return tiny.training(values | {"fast_path": False})


def fast(values):
    training = tiny.training(values)
    assert training.facts["fast_path"], training.notices
    return training


def test_every_packable_architecture_is_tested():
    assert {kind for kind, _, _ in CASES} == set(packing.PACKABLE)


@pytest.mark.parametrize(("kind", "task", "shape"), CASES)
def test_a_step_gives_the_loss_and_the_gradients_of_the_padded_batch(models, kind, task, shape):
    # A rate too small to drop anything deterministic takes the path that dropout takes.
    values = study(models, kind, task, shape, dropout=1e-9)
    training, rows = tiny.training(values), set()
    first = next(layer for layer in training.learner.model.modules() if "Attention" in type(layer).__name__)
    first.register_forward_hook(lambda _, __, output: rows.add(len(output[0])))
    ours = first_step(training)
    assert rows == {1}
    torch.testing.assert_close(ours, first_step(plain(values)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("llama", {"is_causal": False}),
        ("bert", {"chunk_size_feed_forward": 1}),
        ("bert", {"gradient_checkpointing": True}),
    ],
)
def test_an_unusual_config_gives_the_plain_step(models, kind, setting):
    file = Path(shutil.copytree(models(kind), "odd"), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    values = study(lambda _: "./odd", kind, "classification", "classes", dropout=0)
    torch.testing.assert_close(first_step(fast(values)), first_step(plain(values)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modernbert_is_packed_with_either_pooling(models, pooling):
    values = study(models, "modernbert", "classification", "classes", dropout=0, pooling=pooling)
    torch.testing.assert_close(first_step(fast(values)), first_step(plain(values)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (False, 5)])
def test_packed_attention_equals_attention_to_each_text_alone(monkeypatch, device_type, causal, window):
    # The lengths lie on both sides of the one from which a CPU uses the fused kernel.
    lengths, generator = np.array([70, 3, 66, 1, 20, 21]), torch.Generator().manual_seed(0)
    states = [torch.randn(lengths.sum(), heads, 8, generator=generator, requires_grad=True) for heads in (4, 2, 2)]
    monkeypatch.setattr(layout, "on_device", lambda values, _: torch.from_numpy(values))
    ours = Layout(lengths, lengths, causal, torch.device(device_type), window).attend(*states, 0.0, None, None)
    alone = []
    for text in zip(*(part.split(lengths.tolist()) for part in states), strict=True):
        distance = torch.arange(len(text[0]))[:, None] - torch.arange(len(text[0]))
        mask = distance >= 0 if causal else distance.abs() <= (window or 99)
        by_head = (part.transpose(0, 1) for part in text)
        alone.append(functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1))
    results = [(output, torch.autograd.grad(output.sin().sum(), states)) for output in (ours, torch.cat(alone))]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_a_users_code_gets_torchs_own_dropout_which_a_recomputation_repeats():
    learner, weights = Learner(torch.nn.Dropout(), Hardware.resolve("cpu", "fp32")), torch.ones(999, requires_grad=True)
    with learner.computing():
        outputs = checkpoint(learner.module, weights, use_reentrant=True)
    outputs.sum().backward()
    assert torch.equal(weights.grad, outputs)


def test_dropout_keeps_its_rate_and_the_mean_and_follows_torchs_seed():
    torch.manual_seed(0)
    first, second = (kernels.dropout(torch.ones(999, 1001), 0.1) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.001)
    assert first.mean() == pytest.approx(1, abs=0.001)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert torch.equal(first, kernels.dropout(torch.ones(999, 1001), 0.1))


def test_attention_drops_weights_in_training():
    lengths, ones = np.full(500, 1), torch.ones(500, 2, 4)
    layout = Layout(lengths, lengths, False, torch.device("cpu"))
    assert (layout.attend(ones, ones, ones, 0.3, None, None) == 0).float().mean() == pytest.approx(0.3, abs=0.05)


@pytest.mark.skipif(not kernels.has_onednn(), reason="this CPU has no oneDNN")
@pytest.mark.parametrize("product", [functional.linear, lambda x, w, b: torch.addmm(b, x[0], w.T)])
def test_onednn_gives_torchs_products_and_gradients(product):
    given = [torch.randn(shape, requires_grad=True) for shape in ((2, 9, 256), (300, 256), (300,))]
    results = []
    for onednn in (True, False):
        with Hardware.resolve("cpu", "fp32", onednn).computing(training=True):
            outputs = product(*given)
        assert ("OneDnn" in outputs.grad_fn.name()) == onednn
        results.append((outputs, torch.autograd.grad(outputs.sin().sum(), given)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("chosen", [True, False])
def test_a_trial_keeps_the_library_that_it_first_ran_with(tiny_model, chosen):
    task = tiny.task(tiny.study(tiny_model))
    run = task.start(RunConfig(task.study.space.defaults(), 0, {"onednn": chosen}))
    assert run.facts["onednn"] == run.hardware.onednn == (chosen and kernels.has_onednn())


@pytest.mark.parametrize("correct", [True, False])
def test_flash_attention_is_used_only_where_it_agrees(models, monkeypatch, request, correct):
    calls = []

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0, softmax_scale=None, causal=False
    ):
        calls.append(max_seqlen_q)
        texts = zip(
            *(x.split(ends.diff().tolist()) for x, ends in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))),
            strict=True,
        )
        options = {"is_causal": causal and correct, "scale": softmax_scale}
        parts = [functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in qkv), **options) for qkv in texts]
        return torch.cat(parts, 1).transpose(0, 1)

    values = study(models, "gpt2", "causal_lm", "generated", dropout=0) | {"precision": "bf16"}
    wanted = first_step(fast(values))
    monkeypatch.setattr(attention, "is_flash_attn_2_available", lambda: True)
    monkeypatch.setattr(modeling_flash_attention_utils, "_lazy_imports", lambda *_, **__: (None, varlen, *[None] * 3))
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    attention.flash_works.cache_clear()
    request.addfinalizer(attention.flash_works.cache_clear)
    torch.testing.assert_close(first_step(fast(values)), wanted, atol=0.02, rtol=0.02)
    assert len(calls) == 1 + 3 * correct


FROZEN = [
    ("bert", "embedding", "scored", 2),
    ("distilbert", "classification", "classes", 3),
    ("gpt2", "causal_lm", "generated", 1),
    ("mpnet", "embedding", "scored", 2),
    ("modernbert", "classification", "classes", 1),
]


@pytest.mark.parametrize("table_bytes", [frozen.TABLE_BYTES, 12_000, 0])
@pytest.mark.parametrize(("kind", "task", "shape", "depth"), FROZEN)
def test_cached_frozen_layers_give_the_step_of_the_plain_model(
    models, monkeypatch, kind, task, shape, depth, table_bytes
):
    monkeypatch.setattr(frozen, "TABLE_BYTES", table_bytes)
    values = study(models, kind, task, shape, dropout=0, freeze=depth)
    torch.testing.assert_close(first_step(fast(values)), first_step(plain(values)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("kind", "task", "shape", "depth"), FROZEN)
def test_a_later_trial_runs_no_frozen_layer_and_gives_a_new_workers_numbers(models, kind, task, shape, depth):
    values = study(models, kind, task, shape, batch_size=8, freeze=depth)
    warm, calls = tiny.task(values), []
    settings = warm.study.space.defaults()
    for other in ({"lr": 0.1, "dropout": 0.3, "batch_size": 5}, {"freeze": depth % 2 + 1 if depth < 3 else 2}):
        list(warm.start(RunConfig(settings | other, 7)).events())
    again = warm.start(RunConfig(settings, 0))
    first = next(layer for layer in again.learner.model.modules() if "Attention" in type(layer).__name__)
    first.register_forward_hook(lambda *_: calls.append(1))
    assert list(again.events()) == list(tiny.training(values).events())
    assert not calls


def test_tables_of_other_frozen_weights_are_evicted(tiny_model, monkeypatch):
    monkeypatch.setattr(frozen, "TOTAL_BYTES", 1)
    task = tiny.task(tiny.study(tiny_model, "classes", task="classification"))
    sizes = []
    for depth in (1, 2):
        list(task.start(RunConfig(task.study.space.defaults() | {"freeze": depth}, 0)).events())
        sizes.append(frozen.cached_bytes())
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("kind", ["bert", "mpnet", "gpt2"])
@pytest.mark.parametrize(
    ("params", "deterministic"), [({}, True), ({"freeze_embeddings": False}, False), ({"freeze": [1]}, False)]
)
def test_only_frozen_bottom_layers_run_without_dropout(models, kind, params, deterministic):
    learner = tiny.training(study(models, kind, "classification", "classes", **{"freeze": 2, **params})).learner
    inputs = learner.inputs("train").padded(np.arange(8), learner.device)
    first, second = (learner.model(**inputs, output_hidden_states=True).hidden_states for _ in range(2))
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [
        deterministic,
        deterministic,
        deterministic,
        False,
    ]


HOST_READS = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__contains__")


class Waits(TorchFunctionMode):
    """Notes the calls that would make the host wait for a GPU, on tensors that derive from the weights."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and getattr(args[1], "dtype", None) is torch.bool
        if (masked or name in HOST_READS) and (args[0].is_floating_point() or name == "__contains__"):
            self.calls.append(name)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("kind", "task", "shape"), ONE_OF_EACH)
def test_on_a_gpus_timing_an_epoch_reads_its_losses_once_and_reports_the_same(models, monkeypatch, kind, task, shape):
    values = study(models, kind, task, shape, batch_size=8, max_grad_norm=1, l2=0.01)
    wanted = list(itertools.islice(tiny.training(values).events(), 6))
    monkeypatch.setattr(Hardware, "read_interval", 600.0)
    events = tiny.training(values).events()
    with Waits() as waits:
        assert list(itertools.islice(events, 6)) == wanted
    assert waits.calls == ["tolist"]


def short_of_memory(training, max_rows):
    load, loss = training.learner.load, training.learner.loss
    sizes = {}

    def noted(rows, split="train"):
        sizes[id(batch := load(rows, split))] = len(rows)
        return batch

    def limited(batch):
        value = loss(batch)
        if sizes[id(batch)] > max_rows:
            value.sum().backward()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return value

    training.learner.load, training.learner.loss = noted, limited
    return training


@pytest.mark.parametrize(("kind", "task", "shape"), [case for case in ONE_OF_EACH if case[:2] != ("bert", "multitask")])
def test_a_batch_that_does_not_fit_is_split_for_the_same_gradient(models, tmp_path, kind, task, shape):
    values = study(models, kind, task, shape, dropout=0, batch_size=45)
    wanted, split = first_step(fast(values)), short_of_memory(tiny.training(values), 13)
    torch.testing.assert_close(first_step(split), wanted, atol=2e-5, rtol=1e-4)
    split.save_checkpoint(tmp_path)
    (resumed := tiny.training(values)).restore(tmp_path)
    assert resumed.accumulator.max_rows == 12


@pytest.mark.parametrize(("loss", "max_rows"), [("CoSENTLoss", 7), ("CosineSimilarityLoss", 0)])
def test_a_batch_that_cannot_be_split_fails_the_run(tiny_model, loss, max_rows):
    with pytest.raises(torch.OutOfMemoryError):
        first_step(short_of_memory(tiny.training(tiny.study(tiny_model, params={"loss": loss})), max_rows))
