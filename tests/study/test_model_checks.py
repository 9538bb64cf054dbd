"""Texts that a tokenizer cannot read, and tokenizers that do not fit their model."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import tiny

UNKNOWN = "of the training text into unknown tokens"


def study(model, text):
    rows = [{**row, "text": text.format(row["text"])} for row in tiny.rows("classes")]
    values = {**tiny.study(model, "classes", {"epochs": 1}), "task": "classification", "search": {"trials": 1}}
    return tiny.save({**values, "data": {"train": tiny.write_csv("train.csv", rows)}}, "given.yaml")


def said(*arguments, status=0):
    done = tiny.invoke(*arguments, status=status)
    return " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(("text", "is_named"), [("อาหารดีร้านอาหารนี้แย่มาก {}", True), ("{} !", False)])
def test_init_and_check_name_texts_that_become_unknown_tokens(tiny_model, text, is_named):
    file = study(tiny_model, text)
    assert (UNKNOWN in said("check", file)) == is_named
    assert (UNKNOWN in said("init", "train.csv", "--model", tiny_model)) == is_named


def test_run_names_them_before_the_first_trial(tiny_model, warm_child):
    output = " ".join(tiny.invoke("run", study(tiny_model, "อาหารดีร้านอาหารนี้แย่มาก {}")).stderr.split())
    assert output.index(UNKNOWN) < output.lower().index("trial 0")


@pytest.fixture
def grown(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(tiny_model, "grown"))
    tokenizer.add_tokens(["zz"])
    tokenizer.save_pretrained("grown")
    return str(Path("grown").absolute())


@pytest.mark.parametrize("command", ["check", "run"])
def test_a_token_without_an_embedding_is_refused(grown, command):
    output = said(command, study(grown, "{} zz"), status=2)
    assert f"has {len(tiny.WORDS) + 1} tokens, but whose model has embeddings for {len(tiny.WORDS)}" in output
    assert "The data has the token 'zz'" in output


def test_a_larger_tokenizer_is_only_a_notice_while_no_text_needs_it(grown):
    assert "A text with one of the other tokens will fail" in said("check", study(grown, "{}"))
