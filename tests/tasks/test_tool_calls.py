"""Tools, calls and their results, through the templates of published models."""

import json
from pathlib import Path

import pytest

from hptune.core.errors import BadParameter
from hptune.tasks.causal_lm.prompts import Limit
from tests import tiny, tiny_chat
from tests.tasks.test_chat_templates import NO_LIMIT, counting_template, template

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "Which"}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts", "parameters": PARAMETERS}}]
OFFER = {"role": "tools", "content": json.dumps(TOOLS)}
CALLERS = ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "gemma4", "glm4_7", "mistral_nemo", "muse_glimmer"]


def said(role, content):
    return {"role": role, "content": content}


def calling(*items):
    functions = [{"name": "stock", "arguments": {"item": item}} for item in items]
    calls = [{"id": "call00001", "type": "function", "function": function} for function in functions]
    return said("assistant", "") | {"tool_calls": calls}


def exchange(steps):
    result = said("tool", "RESULT") | {"tool_call_id": "call00001", "name": "stock"}
    work = [turn for step in range(steps) for turn in (calling(f"b{step}"), result)]
    return [said("user", "a1"), *work, said("assistant", "c1")]


@pytest.mark.parametrize("style", CALLERS)
def test_calls_are_trained_after_the_templates_own_prompts_and_results_are_not(style):
    (chat, tokenizer), messages = template(style), [*exchange(4), *exchange(1)]
    positions = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    for at, turn in zip(positions, chat.turns([OFFER, *messages], NO_LIMIT), strict=True):
        assert (
            turn.prompt == tokenizer.apply_chat_template(messages[:at], TOOLS, add_generation_prompt=True)["input_ids"]
        )
        assert [token in chat.end_tokens for token in turn.answer].index(True) == len(turn.answer) - 1
        assert "RESULT" not in tokenizer.decode(turn.answer)
        written = chat.answer(turn.answer[:-1])
        assert written.strip() == chat.expected([OFFER, *messages[: at + 1]])
        for call in messages[at].get("tool_calls", ()):
            assert "stock" in written and call["function"]["arguments"]["item"] in written
            assert written in tokenizer.apply_chat_template(messages[: at + 1], TOOLS, tokenize=False)


@pytest.mark.parametrize(
    ("style", "trained", "answer"),
    [
        (
            "qwen3",
            "<think>\nc1\n</think>\n\nCALL<|im_end|>",
            '<tool_call>\n{"name": "stock", "arguments": ARGS}\n</tool_call>',
        ),
        (
            "glm4_7",
            "c1</think>CALL</s>",
            "<tool_call>stock<arg_key>item</arg_key><arg_value>b1</arg_value></tool_call>",
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>c1<|end|><|start|>assistant CALL<|call|>",
            "to=functions.stock<|channel|>commentary json<|message|>ARGS",
        ),
    ],
)
def test_a_calls_reasoning_is_trained_but_not_scored(style, trained, answer):
    (chat, tokenizer), answer = template(style), answer.replace("ARGS", '{"item": "b1"}')
    bare = said("tools", json.dumps([{"type": "function", "function": {"name": "stock"}}]))
    messages = [bare, said("user", "a1"), calling("b1") | {"reasoning_content": "c1"}]
    assert tokenizer.decode(chat.turns(messages, NO_LIMIT)[0].answer) == trained.replace("CALL", answer)
    assert chat.expected(messages) == answer


def test_a_template_that_takes_arguments_as_json_gets_them_so():
    assert '```json\n{"item": "b1"}\n```' in template("deepseekv3")[0].expected([said("user", "a1"), calling("b1")])


@pytest.mark.parametrize(
    ("style", "messages", "cause"),
    [
        ("smollm2", [OFFER, *exchange(0)], "leaves out tools"),
        ("gemma3", exchange(1), "leaves out tool calls"),
        ("smollm3", [OFFER, *exchange(1)], "leaves out tool calls"),
        ("gptoss", [said("user", "a1"), calling("b1", "b2")], "leaves out a second call in one turn"),
        ("llama3_1", [said("user", "a1"), calling("b1", "b2")], "only supports single tool-calls"),
        ("phi3", [*exchange(0), said("tool", "b1"), said("assistant", "c1")], "leaves out tools' results"),
    ],
)
def test_a_template_that_would_lose_part_of_a_row_is_refused(style, messages, cause):
    with pytest.raises(BadParameter, match=cause):
        template(style)[0].turns(messages, NO_LIMIT)


@pytest.mark.parametrize("style", ["qwen3", "gptoss", "mistral_nemo", "gemma4"])
def test_the_work_is_linear_in_the_calls_that_answer_one_question(style, monkeypatch):
    chat, work = counting_template(style, monkeypatch)
    for steps in (10, 40):
        work.append(0)
        assert len(chat.turns([OFFER, *exchange(steps), *exchange(1)], Limit(64, None))) == steps + 3
    assert work[1] < 4.5 * work[0]


def study_of(rows, style, **keys):
    values = tiny_chat.study(tiny_chat.model("base", style), [], **keys)
    for file, count in (("train.jsonl", 60), ("validation.jsonl", 1)):
        Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows * count))
    return values


@pytest.mark.parametrize("answers", [1, 4])
def test_only_the_completion_is_trained_on(answers):
    completion = tiny_chat.conversation("a2", *["b2", "c1"] * answers)[1:-1]
    row = {"system": "be brief", "prompt": tiny_chat.conversation("a1", "b1", "a2"), "completion": completion}
    learner = tiny.training(study_of([row], "chatml")).learner
    assert learner.tokenizer.decode(learner.predicted_tokens()) == "b2<|im_end|>" * answers
    assert learner.tokenizer.decode(learner.inputs("validation").flat["input_ids"]).count("system\nbe brief") == 1


def test_text_that_a_template_drops_beside_a_call_is_noticed():
    row = {"messages": [said("user", "a1"), calling("b1") | {"content": "c1"}]}
    assert "no text beside a tool call, so that of 60 " in " ".join(tiny.training(study_of([row], "llama3_1")).notices)


def test_the_default_model_for_tools_has_a_template_that_writes_them():
    values = study_of([{"messages": exchange(1)}], "chatml") | {"params": {}}
    assert tiny.prepare(values)[0].space.defaults()["model"] == "Qwen/Qwen2.5-0.5B-Instruct"


@pytest.mark.slow
def test_scores_and_predict_agree_on_an_answer_that_is_a_call(warm_child):
    rows = [{"messages": [said("user", "a1"), calling("b1")]}, {"messages": tiny_chat.conversation("a2", "b2")}]
    values = study_of(rows, "gemma4", params={"epochs": 2, "batch_size": 2}, metric="exact_match", search={"trials": 1})
    tiny.invoke("run", study := tiny.save(values))
    assert tiny.cli_json("evaluate", study, "--split", "validation")["value"] == 1
    tiny.invoke("predict", study, "validation.jsonl", "--to", "answers.jsonl")
    predicted = [json.loads(line)["prediction"] for line in Path("answers.jsonl").read_text().splitlines()]
    assert predicted == ['<|tool_call>call:stock{item:<|"|>b1<|"|>}<tool_call|>', "b2"]
