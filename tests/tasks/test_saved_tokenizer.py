"""A saved tokenizer pads nothing by itself and truncates at the study's limit, whatever its base model's file says."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from hptune.core.protocols import RunConfig
from hptune.models.model_files import for_export
from tests import tiny


def with_fixed_padding(source):
    folder = Path(shutil.copytree(source, "padded"))
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_padding(length=20, pad_id=1, pad_token="[PAD]")
    backend.enable_truncation(20)
    backend.save(str(folder / "tokenizer.json"))
    return "./padded"


def assert_limited_to(limit, folder):
    files = list(Path(folder).rglob("tokenizer.json"))
    assert files
    for file in files:
        backend = Tokenizer.from_file(str(file))
        assert backend.padding is None
        assert len(backend.encode("a1 " * 100)) == limit
        assert "max_length" not in json.loads(file.with_name("tokenizer_config.json").read_text())


@pytest.mark.parametrize(
    ("task", "kind", "shape"),
    [
        ("classification", "bert", "classes"),
        ("multitask", "bert", "classes"),
        ("embedding", "bert", "scored"),
        ("seq2seq", "t5", "generated"),
        ("causal_lm", "gpt2", "texts"),
    ],
)
def test_a_trial_that_reuses_cached_tokens(models, task, kind, shape):
    own = tiny.task(tiny.study(with_fixed_padding(models(kind)), shape, {"max_length": 30}, task=task))
    for _ in range(2):
        run = own.start(RunConfig(own.study.space.defaults(), 0))
    run.save_model(Path("model"))
    assert_limited_to(30, "model")


def test_a_model_that_was_stored_with_fixed_padding(tiny_model):
    stored = Path(with_fixed_padding(tiny_model))
    with for_export(stored, trust_remote_code=False) as folder:
        assert_limited_to(48, folder)
    assert Tokenizer.from_file(str(stored / "tokenizer.json")).padding["length"] == 20
