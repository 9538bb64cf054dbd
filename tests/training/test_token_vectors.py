"""LoRA on a base model whose chat markers were never trained."""

from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hptune.core.protocols import RunConfig
from hptune.models.lora_adapter import merge
from hptune.training import large_models
from tests import tiny, tiny_chat
from tests.tiny_chat import conversation

ROWS = [conversation("a1", "b1"), conversation("a2", "b1")]
END, SPARE = 4, [3, 5, 6, 7]
"""The token that starts a turn is as untrained as the spare ones, but the model never writes it."""
IDS = torch.tensor([[5, 30, 4, 31, 3]])


def study(architecture="llama", untrained=True, repeats=4, params=None, **keys):
    """Gemma's tables are tied, and Llama's are not."""
    model = AutoModelForCausalLM.from_pretrained(folder := tiny_chat.model("base", "chatml", architecture))
    assert AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens([END, 3]) == ["<|im_end|>", "<|im_start|>"]
    for table in (model.get_input_embeddings(), model.get_output_embeddings()) if untrained else ():
        table.weight.data[[END, *SPARE]] = table.weight.data[3] + 1e-4 * torch.randn(5, 32)
    model.save_pretrained(folder)
    return tiny_chat.study(folder, ROWS * repeats, ROWS, {"adaptation": "lora", **(params or {})}, **keys)


def kept(run):
    (folder := Path("kept").absolute()).mkdir()
    run.save_kept_model(folder)
    return folder


@pytest.mark.parametrize("adaptation", ["lora", "adapters"])
def test_the_model_learns_to_stop(adaptation):
    params = {"adaptation": adaptation, "epochs": 1, "batch_size": 2, "lr": 0.03}
    run, metrics = tiny.trained(study(repeats=40, params=params, metric="exact_match"))
    assert run.adaptation.token_vectors.tokens == [END]
    ids = torch.from_numpy(run.learner.inputs("validation").flat["input_ids"]).long()
    logits = AutoModelForCausalLM.from_pretrained("model")(ids[None]).logits
    assert metrics["exact_match"] == 1
    # A fifth is the most that it could get while it shares its vector with four others.
    assert logits.softmax(-1)[..., END].max() > 0.5


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_the_adapter_merges_and_loads_as_the_trained_model(architecture):
    list((run := tiny.training(study(architecture))).events())
    trained, base = run.learner.model.eval()(IDS).logits, AutoModelForCausalLM.from_pretrained("base")
    merge(folder := kept(run) / "adapter", Path("merged"))
    models = [AutoModelForCausalLM.from_pretrained(path) for path in ("kept", "merged")]
    for model in (*models, peft.AutoPeftModelForCausalLM.from_pretrained(str(folder))):
        torch.testing.assert_close(model(IDS).logits, trained, atol=1e-4, rtol=1e-4)
    changed = (models[1].lm_head.weight != base.lm_head.weight).any(1)
    assert changed.nonzero().flatten().tolist() == [END]


def test_a_large_trial_resumes_and_is_scored_from_its_adapter(monkeypatch, tmp_path):
    monkeypatch.setattr(large_models, "LARGE_MODEL_WEIGHTS", 1000)
    values = study(precision="bf16")
    events = (run := tiny.training(values)).events()
    next(events)
    run.save_checkpoint(tmp_path)
    rest = list(events)
    (resumed := tiny.training(values)).restore(tmp_path)
    assert list(resumed.events()) == rest
    folder, recorded = kept(run), pytest.approx(rest[-1].metrics["loss"], rel=1e-4)
    assert tiny.scores(values, folder)["loss"] == recorded
    monkeypatch.setattr("hptune.runners.loop.loop_task.plain_model", None)
    assert tiny.task(values).score(RunConfig(run.settings, 0, run.facts), folder, "validation")["loss"] == recorded


@pytest.mark.parametrize("changes", [{"untrained": False}, {"params": {"freeze_embeddings": True}}], ids=str)
def test_other_runs_train_only_lora(changes):
    assert all(".lora_" in name for name in tiny.training(study(**changes)).adaptation.trained)
