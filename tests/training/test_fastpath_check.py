"""The check of the fast path and its off switch. The tests change what transformers does, as a new version might."""

import functools

import numpy as np
import pytest
import torch
from transformers import masking_utils
from transformers.models.bert import modeling_bert
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.llama import modeling_llama
from transformers.models.t5 import modeling_t5

from hptune.core.errors import HptuneError
from hptune.core.protocols import RunConfig
from hptune.runners.loop import loop_task
from hptune.training.fastpath import frozen
from tests import tiny

SHAPES = {
    "embedding": "scored",
    "classification": "classes",
    "multitask": "classes",
    "causal_lm": "generated",
    "seq2seq": "generated",
}
TASKS = [
    ("bert", "embedding"),
    ("bert", "classification"),
    ("gpt2", "multitask"),
    ("llama", "causal_lm"),
    ("t5", "seq2seq"),
]


def study(models, kind, task, **params):
    return tiny.study(models(kind), SHAPES[task], {"epochs": 1, **params}, count=16, task=task)


def start(task, **resolved):
    return task.start(RunConfig(task.study.space.defaults(), 0, resolved))


def wrap(monkeypatch, owner, name, wrapper):
    """Replace a function with `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def positions_count_from_one(monkeypatch):
    def forward(original, self, *args, position_ids=None, **kwargs):
        return original(
            self, *args, position_ids=None if position_ids is None else (position_ids - 1).clamp(min=0), **kwargs
        )

    wrap(monkeypatch, modeling_bert.BertEmbeddings, "forward", forward)


def head_reads_the_second_token(monkeypatch):
    def forward(original, self, states):
        return original(self, states[:, 1:])

    wrap(monkeypatch, modeling_bert.BertPooler, "forward", forward)


def residual_moves_out_of_the_layer(monkeypatch):
    def forward(_, self, states, attention_mask=None, **kwargs):
        for layer in self.layer:
            states = states + layer(states, attention_mask, **kwargs)
        return modeling_bert.BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=states)

    wrap(monkeypatch, modeling_bert.BertEncoder, "forward", forward)


def logits_depend_on_their_position(monkeypatch):
    def forward(original, *args, **kwargs):
        output = original(*args, **kwargs)
        output.logits = output.logits * (1 + torch.arange(output.logits.shape[1]) / 8)[:, None]
        return output

    wrap(monkeypatch, modeling_gpt2.GPT2LMHeadModel, "forward", forward)


def bias_is_computed_elsewhere(monkeypatch):
    compute_bias = modeling_t5.T5Attention.compute_bias

    def forward(original, self, *args, **kwargs):
        with monkeypatch.context() as inner:
            inner.setitem(vars(self), "compute_bias", functools.partial(compute_bias, self))
            return original(self, *args, **kwargs)

    wrap(monkeypatch, modeling_t5.T5Attention, "forward", forward)
    monkeypatch.delattr(modeling_t5.T5Attention, "compute_bias")


def attention_registry_is_ignored(monkeypatch):
    registry = modeling_bert.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setattr(registry, "get_interface", lambda *_: registry["sdpa"])


def mask_has_a_long_window(monkeypatch):
    def mask(config, **kwargs):
        config.sliding_window = 40
        return masking_utils.create_sliding_window_causal_mask(config, **kwargs)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", mask)


def attention_is_given(owner=modeling_llama.LlamaAttention, when=lambda _: True, **options):
    def change(monkeypatch):
        def forward(original, self, *args, **kwargs):
            return original(self, *args, **kwargs, **(options if when(self) else {}))

        wrap(monkeypatch, owner, "forward", forward)

    return change


@pytest.mark.parametrize(
    ("kind", "task", "change", "reason"),
    [
        ("bert", "embedding", positions_count_from_one, "its output differs"),
        ("bert", "classification", positions_count_from_one, "its output differs"),
        ("bert", "classification", head_reads_the_second_token, "its output differs"),
        ("bert", "classification", residual_moves_out_of_the_layer, "cached frozen layers"),
        ("gpt2", "causal_lm", logits_depend_on_their_position, "its output differs"),
        ("gpt2", "multitask", logits_depend_on_their_position, "its output differs"),
        ("t5", "seq2seq", bias_is_computed_elsewhere, "raised AttributeError"),
        ("bert", "embedding", attention_registry_is_ignored, "would see each other"),
        ("llama", "causal_lm", mask_has_a_long_window, "sliding window"),
        ("llama", "causal_lm", attention_is_given(sliding_window=4096), "sliding_window"),
        ("llama", "causal_lm", attention_is_given(a_new_option=0), "a_new_option"),
        ("llama", "causal_lm", attention_is_given(modeling_llama.LlamaForCausalLM, window=4096), "window"),
    ],
)
def test_a_changed_internal_falls_back_to_the_librarys_forward_pass(models, monkeypatch, kind, task, change, reason):
    change(monkeypatch)
    values = study(models, kind, task)
    checked, plain = tiny.training(values), tiny.training(values | {"fast_path": False})
    assert checked.facts["fast_path"] is False
    assert "The fast path is off" in checked.notices[0]
    assert reason in checked.notices[0]
    torch.manual_seed(0)
    first_step = next(checked.events())
    torch.manual_seed(0)
    assert first_step == next(plain.events())


@pytest.mark.parametrize("options", [{"softcap": 30.0}, {"s_aux": torch.zeros(2)}, {"is_causal": False}])
def test_an_option_that_appears_only_in_training_stops_the_trial(models, monkeypatch, options):
    attention_is_given(when=lambda module: module.training, **options)(monkeypatch)
    with pytest.raises(HptuneError, match=f"does not implement {next(iter(options))}.*fast_path: false") as raised:
        next(tiny.training(study(models, "llama", "causal_lm")).events())
    assert "fast_path: false" in raised.value.edited(str).fix


def test_scoring_falls_back_too(models, monkeypatch, capsys):
    positions_count_from_one(monkeypatch)
    values = study(models, "bert", "embedding")
    assert tiny.scores(values) == tiny.scores(values | {"fast_path": False})
    assert capsys.readouterr().err.count("The fast path is off") == 1


@pytest.mark.parametrize(("kind", "task"), TASKS)
def test_the_check_runs_once_for_a_model_and_changes_no_number(models, monkeypatch, kind, task):
    results = []
    wrap(monkeypatch, loop_task, "fast_path_problem", lambda check, learner: results.append(check(learner)))
    warm = tiny.task(study(models, kind, task, freeze=1))
    checked = list(start(warm).events())
    assert checked == list(start(warm).events())
    assert results == [None]


@pytest.mark.parametrize(("kind", "task"), TASKS)
def test_with_the_fast_path_off_nothing_is_patched(models, kind, task):
    training = tiny.training(study(models, kind, task, freeze=1) | {"fast_path": False})
    learner, batch_sizes = training.learner, []
    modules = list(learner.module.modules())

    def inspect(_, __, output):
        batch_sizes.append(len(output[0]))
        assert not torch.overrides._get_current_function_mode_stack()
        for module in modules:
            assert "forward" not in vars(module)
            assert not module._forward_pre_hooks
            assert not (isinstance(module, torch.nn.Embedding) and module._forward_hooks)
            assert frozen.cache_of(module) is None

    next(module for module in modules if "Attention" in type(module).__name__).register_forward_hook(inspect)
    list(training.events())
    assert min(batch_sizes) > 1
    assert training.facts["fast_path"] is training.facts["onednn"] is False
    assert not [notice for notice in training.notices if "fast path" in notice]


def test_with_the_fast_path_off_an_embedding_model_still_trains_at_reduced_precision(models):
    learner = tiny.training(study(models, "bert", "embedding") | {"fast_path": False, "precision": "bf16"}).learner
    dtypes = set()
    dense = learner.model[0].model.encoder.layer[0].intermediate.dense
    dense.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    assert learner.loss(learner.load(np.arange(4))).dtype == torch.float32
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize(
    ("asked", "facts", "used"),
    [
        (True, {"device": "cpu", "fast_path": False}, False),
        (False, {"device": "cpu", "fast_path": True}, True),
        (False, {"device": "cpu"}, True),
        (False, {"precision": "fp32"}, False),
    ],
    ids=["began off", "began on", "began before the key existed", "a confirmation, which is new"],
)
def test_a_resumed_trial_keeps_the_path_that_it_began_with(models, asked, facts, used):
    training = start(tiny.task(study(models, "bert", "embedding") | {"fast_path": asked}), **facts)
    assert training.facts["fast_path"] is used
    assert training.facts["forward"] == ("packed" if used else "padded")
    assert any("stays on it" in notice for notice in training.notices) == used
