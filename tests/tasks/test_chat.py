"""Conversations, prompts and running text become the tokens that the model meets at inference."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline

import hptune
from hptune.api.check import check
from hptune.study.open import Target
from tests import tiny, tiny_chat
from tests.tiny_chat import conversation, conversations


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return functools.cache(lambda style: tiny_chat.model(tmp_path_factory.mktemp(style), style))


def sequences(learner):
    """The training tokens of each sequence, and which of them the loss covers."""
    tokens, is_target = learner.load(np.arange(len(learner.inputs("train")))).inputs
    rows = zip(tokens.arrays["input_ids"], is_target, tokens.lengths, strict=True)
    return [(ids[:length].tolist(), mask[:length].astype(int).tolist()) for ids, mask, length in rows]


def trained_on(values):
    training = tiny.training(values)
    return sequences(training.learner), training.learner.tokenizer, " ".join(training.notices)


def split(ids, mask):
    """The tokens before the first that the loss covers, and those that it covers."""
    return ids[: mask.index(1)], [token for token, covered in zip(ids, mask, strict=True) if covered]


def by_the_library(tokenizer, messages):
    encoded = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    return encoded["input_ids"], encoded["assistant_masks"]


def prompt_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def completions(model, pairs, **params):
    values = tiny.study(model, "generated", params, task="causal_lm")
    tiny.write_csv("train.csv", [{"source": source, "target": target} for source, target in pairs])
    return values


@pytest.mark.parametrize("style", ["chatml", "llama-3", "llama-2", "gemma"])
def test_tokens_and_mask_equal_apply_chat_template(chat_model, style):
    rows = conversations(6) + (conversations(4, seed=2, system="be brief") if style != "gemma" else [])
    # The answer repeats the question and the role's name, which a search for its text would find first.
    rows.append(conversation("assistant a1", "assistant a1", "a1", "a1", "b2", "user"))
    found, tokenizer, notices = trained_on(tiny_chat.study(chat_model(style), rows))
    assert found == [by_the_library(tokenizer, messages) for messages in rows]
    assert not notices


def test_sources_and_targets_become_turns(chat_model):
    values = tiny.study(chat_model("chatml"), "generated", {"chat_template": True}, task="causal_lm")
    found, tokenizer, _ = trained_on(values)
    assert found == [by_the_library(tokenizer, conversation(*row.values())) for row in tiny.rows("generated")]


def test_a_last_user_turn_is_left_out_and_a_greeting_is_only_context(chat_model):
    greeted = [{"role": "assistant", "content": "c1"}, *conversation("a1", "a2")]
    rows = [conversation("a1", "a2", "b1"), greeted]
    (asked, (ids, mask)), tokenizer, _ = trained_on(tiny_chat.study(chat_model("chatml"), rows))
    assert asked == by_the_library(tokenizer, rows[0][:2])
    assert (ids, tokenizer.decode(split(ids, mask)[1])) == (by_the_library(tokenizer, greeted)[0], "a2<|im_end|>")


def test_a_system_turn_that_the_template_rejects_goes_into_the_user_turn(chat_model):
    rows = [conversation("a1", "a2", "b1", "b2", system="be brief"), conversation("c1", "c2")]
    found, tokenizer, notices = trained_on(tiny_chat.study(chat_model("gemma"), rows))
    assert found[0] == by_the_library(tokenizer, conversation("be brief\n\na1", "a2", "b1", "b2"))
    assert "takes no system turn" in notices


@pytest.mark.parametrize(
    ("style", "first", "answers"),
    [
        ("qwen-3", "<think>c1</think>a2", ["<think>c1</think>a2<|im_end|>", "<think></think>b2<|im_end|>"]),
        ("deepseek-r1", "<think>c1</think>a2", ["c1</think>a2</s>", "</think>b2</s>"]),
        ("mistral", "a2", [" a2</s>", " b2</s>"]),
        ("plain", "a2", ["a2\n</s>", "b2\n</s>"]),
    ],
)
def test_where_earlier_turns_are_rewritten_each_answer_follows_its_prompt_at_inference(
    chat_model, style, first, answers
):
    messages = conversation("a1", first, "b1", "b2", system="be brief")
    found, tokenizer, _ = trained_on(tiny_chat.study(chat_model(style), [messages, conversation("c1", "c2")]))
    assert len(found) == 3
    for sequence, position, wanted in zip(found, (2, 4), answers, strict=False):
        prompt, answer = split(*sequence)
        assert prompt == prompt_of(tokenizer, messages[:position])
        assert tokenizer.decode(prompt + answer) == tokenizer.decode(prompt) + wanted


def test_the_loss_is_the_librarys_on_the_assistant_turns(chat_model):
    rows = conversations(7, seed=3)
    scores = tiny.scores(tiny_chat.study(model := chat_model("gemma"), conversations(4), rows))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    encoded = [torch.tensor(by_the_library(tokenizer, messages))[:, None] for messages in rows]
    losses = [model(ids, labels=ids.where(mask > 0, -100)).loss.item() for ids, mask in encoded]
    assert scores["loss"] == pytest.approx(np.average(losses, weights=[mask.sum() for _, mask in encoded]), abs=1e-4)
    assert scores.keys() == {"loss", "perplexity", "token_accuracy"}


def test_a_conversation_of_several_sequences_is_one_example_to_resample(chat_model):
    scores = tiny.scores(tiny_chat.study(chat_model("qwen-3"), conversations(4), conversations(6, seed=1)))
    assert len(scores.outcomes.table) == 6


@pytest.mark.usefixtures("child_in_process")
def test_a_long_conversation_keeps_every_answer_and_check_counts_it(chat_model):
    rows = [*conversations(12), conversation(*[text for topic in tiny.TOPICS for text in (topic[0], topic[1])])]
    values = tiny_chat.study(chat_model("chatml"), rows, params={"max_length": 56})
    found, tokenizer, notices = trained_on(values)
    whole = [by_the_library(tokenizer, messages) for messages in rows]
    assert max(len(ids) for ids, _ in found) == 56
    assert [token for row in found for token in split(*row)[1]] == [token for row in whole for token in split(*row)[1]]
    for prompt in (tokenizer.decode(split(*row)[0]) for row in found):
        assert prompt.startswith("<|im_start|>system\nbe kind") and prompt.endswith("<|im_start|>assistant\n")
    lengths = np.array([len(ids) for ids, _ in whole])
    cut = check(Target.of(values))["cuts"][0]
    assert (cut["split"], cut["cut"], cut["longest"]) == ("train", (lengths > 56).sum(), lengths.max())
    assert 1 < cut["cut"] < 13
    assert f"{cut['cut']} of 13 training rows are longer" in notices and "an answer is cut" not in notices


def test_a_long_answer_leaves_its_prompt_half_of_the_length(chat_model):
    short, long = "a1 a2 a3", " ".join(tiny.WORDS[7:37])
    pairs = [(short, f" {long}"), (long, f" {long}"), (long, f" {short}")]
    found, tokenizer, notices = trained_on(completions(chat_model("sentencepiece"), pairs, max_length=16))
    words = long.split()
    assert [[tokenizer.decode(part).split() for part in split(*row)] for row in found] == [
        [["<s>", *short.split()], words[:12]],
        [["<s>", *words[-7:]], words[:8]],
        [["<s>", *words[-11:]], ["a1", "a2", "a3</s>"]],
    ]
    assert "3 of 3 training rows are longer" in notices and "In 2 rows an answer is cut" in notices


@pytest.mark.parametrize("style", ["sentencepiece", "bytes"])
def test_a_completion_follows_its_prompts_own_tokens_with_nothing_between(chat_model, style):
    pairs = [("a1 Answer:\n", "yes"), ("a1 Answer:", "yes"), ("a1 ", "yes"), ("a1", " yes"), ("a1 y", "es\n\nb1")]
    values = completions(chat_model(style), pairs)
    found, tokenizer, _ = trained_on(values)
    for (source, target), (ids, mask) in zip(pairs, found, strict=True):
        assert split(ids, mask)[0] == tokenizer(source)["input_ids"]
        assert tokenizer.decode(ids).replace("<s> ", "<s>") == f"<s>{source}{target}</s>"
    assert check(Target.of(values))["cuts"][0]["longest"] == max(len(ids) for ids, _ in found)


@pytest.mark.parametrize("is_file", [True, False])
def test_each_block_and_row_of_running_text_has_the_start_token(chat_model, is_file):
    values = tiny.study(chat_model("sentencepiece"), "texts", {"max_length": 7}, task="causal_lm")
    if is_file:
        Path("book.txt").write_text(" ".join(tiny.WORDS[7:]))
        values["data"] = {"train": "book.txt", "validation": "book.txt"}
    found, tokenizer, _ = trained_on(values)
    texts = [
        tokenizer(text)["input_ids"][1:] + ([] if is_file else [2]) for text in tiny.column(values, "text", "train")
    ]
    assert [token for row in found for token in split(*row)[1]] == [token for ids in texts for token in ids]
    assert all(ids[0] == 1 != ids[1] and len(ids) <= 7 for ids, _ in found)
    assert all(ids[at + 1] == 1 for ids, _ in found for at in range(len(ids) - 1) if ids[at] == 2)


@pytest.mark.usefixtures("child_in_process")
@pytest.mark.parametrize(
    ("style", "rows", "params", "is_noticed"),
    [
        ("chatml", "texts", {}, True),
        ("chatml", "texts", {"chat_template": False}, False),
        ("chatml", "generated", {}, False),
        ("bytes", "texts", {}, False),
    ],
)
def test_an_unused_template_is_noticed(chat_model, style, rows, params, is_noticed):
    values = tiny.study(chat_model(style), rows, params, task="causal_lm")
    notices = check(Target.of(values))["notices"]
    assert ("running text is trained without it" in " ".join(notices)) == is_noticed


@pytest.mark.parametrize(
    ("style", "rows", "params", "expected"),
    [
        ("bytes", conversations(4), {}, "which has no chat template"),
        ("chatml", conversations(4), {"chat_template": False}, "must be true for conversations"),
        ("gemma", [*conversations(4), conversation("d4") + conversation("a1", "a2")], {}, "'d4': Conversation roles"),
        ("chatml", "texts", {"chat_template": True}, "no effect on running text"),
        ("chatml", "generated", {"chat_template": {"choices": [True, False]}}, "changes which tokens are predicted"),
        ("chatml", "generated", {"generation.num_beams": {"choices": [1, 2]}}, "changes no score"),
        ("chatml", "generated", {"generation.max_length": 9}, "Use generation.max_new_tokens"),
        ("chatml", "generated", {"generation.beams": 2}, "Did you mean num_beams?"),
    ],
)
def test_what_cannot_work_is_refused_before_training(chat_model, style, rows, params, expected):
    if isinstance(rows, str):
        values = tiny.study(chat_model(style), rows, params, task="causal_lm")
    else:
        values = tiny_chat.study(chat_model(style), rows, params=params)
    assert expected in tiny.problems(values)


@pytest.mark.slow
def test_the_stock_pipeline_stops_at_the_end_of_the_turn_and_gives_the_recorded_scores():
    model = tiny_chat.model("base", "gemma")
    GenerationConfig(do_sample=True, temperature=5.0, repetition_penalty=1.1, eos_token_id=2).save_pretrained(model)
    rows, params = conversations(18, seed=1), {"epochs": 14, "generation.batch_size": 5}
    _, recorded = tiny.trained(tiny_chat.study(model, conversations(48), rows, params, metric="chrf"))
    generate = pipeline("text-generation", "model")
    written = [generate(messages[:-1])[0]["generated_text"][-1]["content"].strip() for messages in rows]
    wanted = [messages[-1]["content"] for messages in rows]
    assert 0.3 < recorded["exact_match"] == np.mean([a == b for a, b in zip(written, wanted, strict=True)])
    assert recorded["chrf"] == pytest.approx(sacrebleu.corpus_chrf(written, [wanted]).score)


def test_a_default_studys_export_stops_at_the_end_of_the_turn_too(chat_model):
    tiny.trained(tiny_chat.study(chat_model("gemma"), conversations(4), params={"epochs": 1}))
    stops = json.loads(Path("model/generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained("model").convert_ids_to_tokens(stops) == ["<end_of_turn>", "</s>"]


def test_answers_stay_within_the_models_positions_and_do_not_depend_on_the_batch(models):
    Path("own.py").write_text("def words(predictions):\n    return sum(len(text.split()) for text in predictions)")
    scores = []
    for size in (1, 64):
        params = {
            "generation.max_new_tokens": 55,
            "generation.batch_size": size,
            "generation.suppress_tokens": [0, 1, 2, 3],
        }
        values = tiny.study(models("gpt2"), "generated", params, task="causal_lm", extra_metrics=["own.py:words"])
        values["data"]["max_rows"] = {"validation": 8}
        scores.append(dict(tiny.scores(values)))
    assert scores[0] == scores[1]
    assert scores[0]["words"] == sum(min(55, 64 - len(text.split())) for text in tiny.column(values, "source")) < 440


def test_a_metric_that_takes_the_model_does_not_make_the_study_generate(chat_model):
    Path("own.py").write_text("def size(net, references):\n    return len(references['messages'])")
    scores = tiny.scores(tiny_chat.study(chat_model("chatml"), conversations(4), extra_metrics=["own.py:size"]))
    assert scores["size"] == 6 and "chrf" not in scores


def test_a_stored_study_refuses_an_edited_template(join):
    join(values := tiny_chat.study(tiny_chat.model("base", "chatml"), conversations(4)))
    Path("base/chat_template.jinja").write_text(tiny_chat.TEMPLATES["gemma"])
    with pytest.raises(hptune.InputError, match="digest of the chat template"):
        join(values)


@pytest.mark.parametrize("style", ["chatml", "bytes", None])
def test_init_writes_lora_and_the_template_where_the_model_has_one(chat_model, style):
    rows = [{"instruction": row["anchor"], "input": "", "output": row["positive"]} for row in tiny.rows("pairs")]
    Path("alpaca.json").write_text(json.dumps(rows))
    tiny.invoke("init", "alpaca.json", *(["--model", chat_model(style)] if style else []))
    settings = tiny.prepare("study.yaml")[0].space.defaults()
    assert settings["model"].endswith(Path(chat_model(style)).name if style else "SmolLM2-135M-Instruct")
    assert (settings["adaptation"], settings["lr"]) == ("lora", 5e-4)
    assert settings.get("chat_template") == (None if style == "bytes" else True)
