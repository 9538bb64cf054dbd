"""The templates of published models: reasoning, the markers before an answer, and long conversations."""

import functools
import json
from pathlib import Path

import pytest
from transformers import GenerationConfig, pipeline

from hptune.tasks.causal_lm.chat import ChatTemplate
from hptune.tasks.causal_lm.prompts import Limit
from tests import tiny, tiny_chat
from tests.tiny_chat import conversation, conversations

NO_LIMIT = Limit(10**6, None)
# These read only content that is a list of parts.
FOR_IMAGES = ("idefics2", "idefics3", "llava_next", "smolvlm")
NAMES = [file.stem for file in sorted(tiny_chat.PUBLISHED.glob("*.jinja"))]
FAMILIES = [name for name in NAMES if name not in FOR_IMAGES and "_training" not in name and "_v" not in name]


@functools.cache
def template(style):
    return ChatTemplate(tokenizer := tiny_chat.tokenizer(style), style), tokenizer


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return functools.cache(lambda style: tiny_chat.model(tmp_path_factory.mktemp(style), style))


def reasoned(question, reasoning, answer, key="reasoning_content"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, key: reasoning}]


@pytest.mark.parametrize("style", FAMILIES)
def test_a_perfect_model_gives_the_answer_alone_and_closes_its_reasoning_once(style):
    chat, tokenizer = template(style)
    rows = [conversation("a1", "b1 b2"), reasoned("a1", "c1", "b1 b2")]
    for messages in rows + ([conversation("a1", "<think>\nc1\n</think>\n\nb1 b2")] if chat.reasoning else []):
        (turn,) = chat.turns(messages, NO_LIMIT)
        assert turn.prompt == tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
        assert turn.answer.index(chat.end_token) == len(turn.answer) - 1
        assert chat.answer(turn.answer[:-1]).strip() == "b1 b2"
        text = tokenizer.decode(turn.prompt + turn.answer).rpartition("a1")[2]
        assert text.count("<think>") <= text.count("</think>") <= 1
        assert ("c1" in text) == (bool(chat.reasoning) and messages is not rows[0])
        if schema := chat.response_template([chat.end_token]):
            assert tokenizer.parse_response(turn.answer, schema, prefix=turn.prompt)["content"] == "b1 b2"


GPT_OSS = "<|channel|>final<|message|>b1<|return|>"


@pytest.mark.parametrize(
    ("style", "plain", "with_reasoning"),
    [
        ("qwen3", "<think>\n\n</think>\n\nb1<|im_end|>", "<think>\nc1\n</think>\n\nb1<|im_end|>"),
        ("qwen3_5_think", "\n</think>\n\nb1<|im_end|>", "c1\n</think>\n\nb1<|im_end|>"),
        ("qwen3_5_nothink", "b1<|im_end|>", "b1<|im_end|>"),
        ("glm4moe", "\n<think></think>\nb1</s>", "\n<think>c1</think>\nb1</s>"),
        ("glm4_7", "</think>b1</s>", "c1</think>b1</s>"),
        ("gptoss", GPT_OSS, f"<|channel|>analysis<|message|>c1<|end|><|start|>assistant{GPT_OSS}"),
        ("deepseek_r1_distill", "\n</think>\n\nb1END", "c1\n</think>\n\nb1END"),
        ("deepseek_r1_distill_v2", "b1END", "<think>\nc1\n</think>\n\nb1END"),
    ],
)
def test_reasoning_is_trained_alike_however_the_data_writes_it(style, plain, with_reasoning):
    chat, tokenizer = template(style)
    inline = ["<think>\nc1\n</think>\n\nb1", "<think>c1</think>b1", "c1\n</think>\nb1"]
    rows = [conversation("a1", "b1"), reasoned("a1", "c1", "b1"), *(conversation("a1", text) for text in inline)]
    trained = [tokenizer.decode(chat.turns(messages, NO_LIMIT)[0].answer) for messages in rows]
    end = tokenizer.decode([chat.end_token])
    assert trained == [text.replace("END", end) for text in (plain, *[with_reasoning] * 4)]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_a_files_reasoning_is_trained_on_or_noticed(chat_model, key):
    rows = [reasoned("a1", "c1 c2", "b1", key), conversation("a2", "b2")]
    for style, has_room in (("qwen3", True), ("qwen2_5", False)):
        run = tiny.training(tiny_chat.study(chat_model(style), rows))
        assert ("c1 c2" in run.learner.tokenizer.decode(run.learner.inputs("train").flat["input_ids"])) == has_room
        assert ("the reasoning of 1 assistant turns is left out" in " ".join(run.notices)) != has_room


@pytest.mark.slow
@pytest.mark.parametrize("style", ["qwen3", "deepseek_r1_distill"])
def test_scores_predict_and_the_pipeline_agree_on_a_thinking_models_answer(chat_model, warm_child, style):
    rows = [reasoned("a1", "c1", "b1"), conversation("a2", "b2")]
    params = {"epochs": 1, "batch_size": 2}
    values = tiny_chat.study(chat_model(style), rows * 70, rows, params, metric="exact_match", search={"trials": 1})
    tiny.invoke("run", study := tiny.save(values))
    assert tiny.cli_json("trials", study)[0]["value"] == 1
    tiny.invoke("export", study, "--to", "best")
    tiny.invoke("predict", "best", "validation.jsonl", "--to", "answers.jsonl")
    assert [json.loads(line)["prediction"] for line in Path("answers.jsonl").read_text().splitlines()] == ["b1", "b2"]
    chat = pipeline("text-generation", "best")
    first, second = (chat(messages[:1])[0]["generated_text"][-1] for messages in rows)
    assert (first["reasoning_content"], first["content"], second["content"]) == ("c1", "b1", "b2")


@pytest.mark.parametrize("own_files", [{}, {"do_sample": True, "temperature": 0.6}], ids=["silent", "sampling"])
def test_a_default_studys_export_is_greedy_in_the_pipeline(own_files):
    GenerationConfig(eos_token_id=2, **own_files).save_pretrained(model := tiny_chat.model("base", "chatml"))
    run, _ = tiny.trained(tiny_chat.study(model, conversations(4), params={"epochs": 1, "lr": 1e-6}))
    ids = run.learner.tokenizer("a1", return_tensors="pt")["input_ids"]
    greedy = run.learner.model.generate(ids, do_sample=False, max_new_tokens=12)[0].tolist()
    written = pipeline("text-generation", "model")("a1", max_new_tokens=12, return_tensors=True)
    assert written[0]["generated_token_ids"] == greedy


def long_chat(exchanges):
    texts = [f"{tiny.WORDS[7 + at % 40]} {at:04}" for at in range(2 * exchanges)]
    return conversation(*texts, system="be brief")


NUMBERED = "{% for m in messages %}{{ loop.index if m.role == 'user' }}{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize("style", ["qwen3", "gptoss", "gemma3", "deepseek_r1_distill", "mistral_nemo", "llama-2", None])
def test_each_prompt_of_a_long_conversation_is_the_templates_own(style):
    tokenizer, messages = tiny_chat.tokenizer(style), long_chat(6)
    tokenizer.chat_template = tokenizer.chat_template or NUMBERED
    chat, limit = ChatTemplate(tokenizer, "model"), Limit(150, None)
    for position, turn in zip(range(2, 13, 2), chat.turns(messages, limit), strict=True):
        prompt = tokenizer.apply_chat_template(messages[:position], add_generation_prompt=True)["input_ids"]
        assert turn.prompt == (prompt if len(prompt) <= 150 else prompt[:75] + prompt[-75:])
        assert len(turn) == len(prompt) + len(turn.answer) + len(turn.tail)
        assert chat.answer(turn.answer[:-1]).strip() == messages[position]["content"]


def counting_template(style, monkeypatch):
    """The template, and a list whose last item counts the messages that it renders."""
    (chat, tokenizer), work = template(style), []
    render = tokenizer.apply_chat_template

    def counted(messages, **options):
        work[-1] += len(messages)
        return render(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    return chat, work


@pytest.mark.parametrize("style", ["qwen3", "gptoss", "llama3_2", "deepseek_r1_distill", "mistral_nemo", "llama-2"])
def test_the_work_is_linear_in_a_conversations_turns(style, monkeypatch):
    chat, work = counting_template(style, monkeypatch)
    for exchanges in (12, 48):
        work.append(0)
        turns = chat.turns(long_chat(exchanges), Limit(64, None))
        assert len(turns) == exchanges and max(len(turn.prompt) for turn in turns) == 64
    assert work[1] < 4.5 * work[0]


def test_a_prompt_keeps_a_last_system_turn_that_the_template_takes_no_turn_for():
    chat = ChatTemplate(tiny_chat.tokenizer("gemma"), "gemma")
    asked = [{"role": "user", "content": "a1"}, {"role": "system", "content": "c1"}]
    (turn,) = chat.turns([*asked, {"role": "assistant", "content": "b1"}], NO_LIMIT)
    assert not chat.takes_system and chat.prompt(asked) == turn.prompt != chat.prompt(asked[:1])
