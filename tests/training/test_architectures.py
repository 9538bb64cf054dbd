"""Models that are more than one stack of attention layers: multimodal ones, and state-space ones."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hptune.core.errors import Damaged
from hptune.models.lora_adapter import merge
from hptune.training import anatomy, large_models
from tests import tiny, tiny_chat

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def study(kind, params, sizes, **keys):
    (tokenizer := tiny_chat.tokenizer("bytes")).save_pretrained("base")
    sizes = sizes | {"vocab_size": len(tokenizer)}
    if kind == "gemma3":
        sizes = {"text_config": sizes | {"head_dim": 8, "num_key_value_heads": 1}, "mm_tokens_per_image": 4}
        sizes["vision_config"] = SIZES | {"num_hidden_layers": 3, "image_size": 8, "patch_size": 4}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).save_pretrained("base")
    params = {"epochs": 1, "max_length": 32, **params}
    values = tiny.study(str(Path("base").absolute()), "generated", params, count=8, task="causal_lm", **keys)
    values["data"]["max_rows"] = {"validation": 6}
    return values


@pytest.mark.parametrize("adaptation", ["full", "lora", "adapters"])
def test_freeze_and_adapters_go_by_the_text_models_layers(adaptation):
    values = study("gemma3", {"freeze": 1, "adaptation": adaptation}, SIZES)
    run, metrics = tiny.trained(values)
    in_layers = [name for name in run.adaptation.trained if ".layers." in name or "vision" in name]
    assert in_layers and all("language_model.layers.1." in name for name in in_layers)
    assert tiny.scores(values, "model")["loss"] == pytest.approx(metrics["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "kind", ["llava", "qwen2_5_vl", "gemma4", "phi4_multimodal", "qwen2_audio", "idefics2", "siglip"]
)
def test_no_other_modalitys_layers_are_counted(kind):
    config = AutoConfig.for_model(kind)
    with torch.device("meta"):
        (found,) = anatomy.transformers_in(AutoModel.from_config(config))
    assert len(found.layers) == config.get_text_config().num_hidden_layers


def test_a_trial_that_adapted_the_vision_tower_still_merges_but_starts_over(monkeypatch, tmp_path):
    values = study("gemma3", {"adaptation": "lora"}, SIZES)

    def with_tower_layers(module):
        found = anatomy.transformers_in(module)
        return [replace(each, layers=anatomy.all_layers(each.backbone), towers=[]) for each in found]

    with monkeypatch.context() as patches:
        patches.setattr("hptune.training.adaptation.transformers_in", with_tower_layers)
        run, metrics = tiny.trained(values)
        run.save_checkpoint(tmp_path)
        run.save_kept_model(tmp_path / "kept")
    merge(tmp_path / "kept", Path("merged"))
    assert tiny.scores(values, "merged")["loss"] == pytest.approx(metrics["loss"], rel=1e-5)
    with pytest.raises(Damaged, match="trained other weights"):
        tiny.training(values).restore(tmp_path)


MAMBA = {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
MAMBA_2 = MAMBA | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 8}
JAMBA = SIZES | {"num_key_value_heads": 1, "num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1}


@pytest.mark.parametrize("params", [{"adaptation": "lora"}, {"freeze": 1}], ids=str)
@pytest.mark.parametrize(
    ("kind", "sizes"), [("mamba", MAMBA), ("mamba2", MAMBA_2), ("falcon_mamba", MAMBA), ("jamba", JAMBA)]
)
def test_a_large_model_may_read_a_frozen_weight_outside_its_layer(monkeypatch, kind, sizes, params):
    monkeypatch.setattr(large_models, "LARGE_MODEL_WEIGHTS", 1000)
    values = study(kind, params, sizes, precision="bf16")
    run = tiny.training(values)
    loss = list(run.events())[-1].metrics["loss"]
    assert run.facts["frozen_precision"] == "bf16"
    run.save_kept_model(Path("kept"))
    assert tiny.scores(values, "kept")["loss"] == pytest.approx(loss, rel=1e-5)
