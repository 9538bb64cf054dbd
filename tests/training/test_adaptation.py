"""Which weights really change, and at what rate. Layers are told apart here by their names alone."""

import re
from pathlib import Path

import pytest
import torch

from hptune.core.events import Evaluation, Step
from tests import tiny

TASKS = {"gpt2": ("causal_lm", "generated"), "t5": ("seq2seq", "generated")}
SETUPS = [
    *((kind, *TASKS.get(kind, ("classification", "classes"))) for kind in tiny.ARCHITECTURES),
    ("mpnet", "embedding", "scored"),
    ("gpt2", "multitask", "classes"),
]
BERT, GPT = SETUPS[0], SETUPS[4]
every_setup = pytest.mark.parametrize(
    "setup",
    [BERT, *(pytest.param(setup, marks=pytest.mark.slow) for setup in SETUPS[1:])],
    ids=lambda setup: "-".join(setup[:2]),
)


def study(models, setup, **params):
    kind, task, shape = setup
    return tiny.study(models(kind), shape, {"epochs": 1, **params}, count=16, task=task)


def layers(setup):
    return list(range(6 if setup[0] == "t5" else 3))


def part(name):
    if match := re.search(r"\.(?:layer|h|block)\.(\d+)\.", name):
        return int(match[1]) + 3 * (".decoder.block" in name)
    if "encoder.final_layer_norm" in name:
        return 2
    return "embeddings" if re.search("embeddings|wte|wpe|shared|relative_attention_bias", name) else "head"


def snapshot(training):
    return {name: weight.detach().clone() for name, weight in training.learner.module.named_parameters()}


def changed(training, before):
    return {name for name, weight in snapshot(training).items() if not torch.equal(weight, before[name])}


def changed_by_a_run(values):
    training = tiny.training(values)
    before = snapshot(training)
    next(training.events()), next(training.events())
    return changed(training, before), training


@every_setup
@pytest.mark.parametrize(
    ("params", "trained"),
    [
        ({}, lambda all: {"embeddings", *all}),
        ({"freeze_embeddings": True}, set),
        ({"freeze": 2}, lambda all: set(all[2:])),
        ({"freeze": 1, "freeze_embeddings": False}, lambda all: {"embeddings", *all[1:]}),
        ({"freeze": [1, -1]}, lambda all: {"embeddings", *all} - {1, all[-1]}),
        ({"freeze": "all_but_last"}, lambda all: {all[-1]}),
    ],
)
def test_exactly_the_unfrozen_parts_change(models, setup, params, trained):
    names, training = changed_by_a_run(study(models, setup, **params))
    assert set(map(part, names)) == trained(layers(setup)) | ({"head"} if setup[1] != "embedding" else set())
    weights = snapshot(training)
    live = [name for name in weights if part(name) in set(map(part, names))]
    assert training.facts["trainable_parameters"] == sum(weights[name].numel() for name in live)
    assert training.facts["total_parameters"] == sum(weight.numel() for weight in weights.values())


@every_setup
def test_freeze_all_trains_the_head_alone(models, setup):
    values = study(models, setup, freeze="all")
    if setup[1] == "embedding":
        assert "freeze leaves no weight" in tiny.problems(values)
    else:
        assert set(map(part, changed_by_a_run(values)[0])) == {"head"}


@every_setup
def test_each_layer_moves_at_the_rate_of_the_one_above_times_the_decay(models, setup):
    params = {"optimizer": "SGD", "lr": 0.5, "scheduler": "constant", "warmup_ratio": 0, "lr_layer_decay": 0.6}
    training = tiny.training(study(models, setup, **params))
    top = layers(setup)[-1]
    for _ in range(2):
        before, rates = snapshot(training), {}
        next(training.events())
        for name, weight in training.learner.module.named_parameters():
            if weight.grad is not None and weight.grad.norm() > 1e-3:
                rates.setdefault(part(name), []).append(((before[name] - weight).norm() / weight.grad.norm()).item())
        assert {"embeddings", *layers(setup)} <= rates.keys()
        for where, measured in rates.items():
            depth = {"head": 0, "embeddings": top + 1}.get(where) if isinstance(where, str) else top - where
            assert measured == pytest.approx([0.5 * 0.6**depth] * len(measured), rel=0.02)


@every_setup
def test_gradual_unfreezes_from_the_top(models, setup):
    training = tiny.training(study(models, setup, adaptation="gradual", batch_size=2, **{"gradual.share": 0.75}))
    before, joined = snapshot(training), {}
    for step in (event for event in training.events() if isinstance(event, Step)):
        joined = dict.fromkeys(map(part, changed(training, before)), step.number) | joined
    assert joined.pop("head", 1) == 1
    order = [*reversed(layers(setup)), "embeddings"]
    assert [joined[where] for where in order] == ([1, 2, 3, 4, 5, 6, 7] if setup[0] == "t5" else [1, 3, 5, 7])


def test_gradual_reaches_every_layer_in_a_run_of_one_step(models):
    names, _ = changed_by_a_run(study(models, BERT, adaptation="gradual", batch_size=64))
    assert set(map(part, names)) == {"embeddings", 0, 1, 2, "head"}


@every_setup
@pytest.mark.parametrize(("kind", "mark"), [("lora", "lora_"), ("adapters", ".adapter.")])
def test_only_the_additions_and_a_new_head_train_and_the_export_is_plain(models, setup, kind, mark):
    values = study(models, setup, adaptation=kind, freeze=1, lr=0.05)
    untouched = tiny.training(values)
    with untouched.learner.evaluating():
        assert untouched.learner.evaluate("validation")["loss"] == pytest.approx(tiny.scores(values)["loss"], abs=1e-5)
    training, metrics = tiny.trained(values)
    names = changed(training, snapshot(untouched))
    assert {part(name) for name in names if mark in name} == set(layers(setup)[1:])
    assert all(re.search("classifier|score|pooler", name) for name in names if mark not in name)

    with training.learner.evaluating():
        unmerged = training.learner.evaluate("validation")
    main = "spearman" if setup[1] == "embedding" else "loss"
    assert tiny.scores(values, "model")[main] == pytest.approx(unmerged[main], abs=1e-4)
    assert metrics[main] == pytest.approx(unmerged[main], abs=1e-4) != tiny.scores(values)[main]
    assert not list(Path("model").glob("adapter*"))
    training.save_checkpoint(Path())
    stored = torch.load("training.pt", weights_only=True)["changes"]
    tensors = [content for kind, content, *_ in stored.values() if kind == "tensor"]
    assert sum(map(torch.numel, tensors)) == training.facts["trainable_parameters"]


def test_the_arguments_of_lora_and_adapters_reach_the_model(models):
    given = {"lora.r": 3, "lora.alpha": 12, "lora.dropout": 0.25, "lora.target_modules": ["query", "value"]}
    model = tiny.training(study(models, BERT, adaptation="lora", **given)).learner.model
    adapted = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
    assert sorted(name.rpartition(".")[2] for name in adapted) == ["query"] * 3 + ["value"] * 3
    for module in adapted.values():
        assert (module.r["default"], module.scaling["default"], module.lora_dropout["default"].p) == (3, 4, 0.25)
    tiny.trained(study(models, BERT, adaptation="adapters", **{"adapters.size": 5}))
    assert '"intermediate_size": 37' in Path("model/config.json").read_text()


@pytest.mark.parametrize(
    ("setup", "kind"),
    [
        (BERT, "gradual"),
        (GPT, "lora"),
        pytest.param(SETUPS[5], "adapters", marks=pytest.mark.slow),
        pytest.param(("bert", "multitask", "classes"), "full", marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_matches_the_unbroken_one(models, setup, kind):
    values = study(models, setup, adaptation=kind, lr_layer_decay=0.8, batch_size=4, epochs=2, l2=0.01)
    unbroken, resumed = tiny.training(values), tiny.training(values)
    events = unbroken.events()
    next(events), next(events)
    unbroken.save_checkpoint(Path())
    rest = list(events)
    resumed.restore(Path())
    assert list(resumed.events()) == rest
    assert not changed(resumed, snapshot(unbroken))


@pytest.mark.parametrize(
    ("params", "gradient"),
    [
        ({"l1": 0.01}, lambda weight: 0.01 * weight.sign()),
        ({"l2": 0.01}, lambda weight: 0.02 * weight),
        ({"regularizer": "own.py:cubes", "regularizer.by": 0.1}, lambda weight: 0.3 * weight**2),
    ],
)
def test_a_penalty_adds_its_gradient_once_a_step_and_stays_out_of_the_losses(models, params, gradient):
    Path("own.py").write_text("def cubes(model, by):\n    return by * model.classifier.weight.pow(3).sum()")
    shared = {"max_grad_norm": 0, "accumulation_steps": 2, "lr": 1e-9}
    runs, evaluations = [], []
    for penalty in ({}, params):
        runs.append(tiny.training(study(models, BERT, **shared, **penalty)))
        evaluations += [event for event in runs[-1].events() if isinstance(event, Evaluation)]
    plain, penalized = (run.learner.model.classifier for run in runs)
    torch.testing.assert_close(penalized.weight.grad - plain.weight.grad, gradient(plain.weight), atol=1e-6, rtol=1e-3)
    torch.testing.assert_close(penalized.bias.grad, plain.bias.grad)
    assert evaluations[1].metrics.pop("train_penalty") != 0
    assert evaluations[1].metrics == pytest.approx(evaluations[0].metrics, abs=1e-5)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"freeze": {"low": 0, "high": 4}}, "has 3 layers"),
        ({"freeze": [3]}, "has 3 layers"),
        ({"freeze": "most"}, "all_but_last or all"),
        ({"freeze": 3, "adaptation": "lora"}, "no layer to work on"),
        ({"lr_layer_decay": 2.6}, "at most 1"),
        ({"lr_layer_decay": 0}, "above 0"),
        ({"lora.r": 4}, "has no effect while adaptation is full"),
        ({"adaptation": {"choices": ["lora", "full"]}, "lora.r": 4}, "when: {adaptation: lora}"),
        ({"adaptation": "lora", "lora.target_modules": "querry"}, "Did you mean query?"),
        ({"regularizer.by": 1}, "no effect without a regularizer"),
    ],
)
def test_what_cannot_work_is_refused_before_training(models, params, expected):
    assert expected in tiny.problems(study(models, BERT, **params))
