import json
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from hptune.api.check import check
from hptune.study.open import Target
from tests import tiny, tiny_chat


def test_multitask_predicts_the_next_token_with_a_decoder_that_has_a_mask_token():
    values = tiny.study(tiny_chat.model("gemma", "gemma", "gemma3_text"), "classes", count=8, task="multitask")
    run, metrics = tiny.trained(values)
    assert run.facts["language_model"] == "causal"
    assert metrics["lm_loss"] < tiny.scores(values)["lm_loss"]


@pytest.mark.parametrize(("task", "shape"), [("multitask", "classes"), ("causal_lm", "texts")])
def test_a_decoder_that_attends_both_ways_is_refused(task, shape):
    config = Path(model := tiny_chat.model("gemma", "gemma", "gemma3_text"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_bidirectional_attention": True}))
    assert "sees the next token" in tiny.problems(tiny.study(model, shape, task=task))


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [(GatedRepoError, "ask for access at https://huggingface.co/some/model"), (RepositoryNotFoundError, "is private")],
)
def test_a_withheld_model_comes_with_advice_on_access_and_tokens(monkeypatch, refusal, advice):
    error = refusal("401 Client Error.\n\nCannot access it.", response=mock.Mock(headers={}))
    for module in ("transformers.utils.hub", "hptune.models.truncation"):
        monkeypatch.setattr(f"{module}.hf_hub_download", mock.Mock(side_effect=error))
    values = tiny.study("some/model", "generated", task="causal_lm")
    for message in (tiny.problems(values), check(Target.of(values))["notices"][-1]):
        assert advice in message and "HF_TOKEN" in message
