"""Tools, calls, system prompts, and prompts and completions that are lists of turns."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from hptune.config import yaml_text
from hptune.data.loaders import read_in_memory
from hptune.data.model_inputs import ModelInputs
from hptune.data.new_rows import new_rows
from hptune.data.stored_rows import StoredRows
from hptune.tasks.registry import TASKS
from tests import tiny
from tests.data.test_layouts import jsonl, load, notices, parquet, refusal, rows, turns

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}, "limit": {"type": "integer", "minimum": 1}}}
STOCK = {"name": "stock", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": STOCK}]
ARGUMENTS = {"item": "7", "limit": 2, "share": 0.5, "new": True}
ASKED, ANSWERED, SYSTEM = turns(("user", "Any?"), ("assistant", "Three."), ("system", "Be brief."))
FUNCTION = {"name": "stock", "arguments": ARGUMENTS}
AS_TEXT = {"name": "stock", "arguments": json.dumps(ARGUMENTS)}


def openai(function=FUNCTION, tools=TOOLS):
    call = {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]}
    return {"messages": [ASKED, call, {"role": "tool", "tool_call_id": "c1", "content": "3"}, ANSWERED], "tools": tools}


def first(file, stored=None, **keys):
    return rows(load("causal_lm", file, stored, **keys))[0][0]


OTHER_TOOL = openai({"name": "time", "arguments": {"zone": "UTC"}}, [{"function": {"name": "time", "strict": True}}])
LEGACY = [ASKED, {"role": "assistant", "content": None, "function_call": AS_TEXT}, {"role": "function", "content": 3}]
SHAREGPT = [("human", "Any?"), ("function_call", json.dumps(FUNCTION)), ("observation", "3"), ("gpt", "Three.")]


@pytest.mark.parametrize(
    "write",
    [
        lambda: jsonl([openai()]),
        lambda: jsonl([openai(AS_TEXT, json.dumps(TOOLS))]),
        lambda: parquet([openai(), OTHER_TOOL]),
        lambda: tiny.write_csv("data.csv", [{key: repr(value) for key, value in openai().items()}]),
        lambda: jsonl([{"messages": [*LEGACY, ANSWERED], "functions": [STOCK]}]),
        lambda: jsonl(
            [{"conversations": [{"from": a, "value": b} for a, b in SHAREGPT], "tools": json.dumps([STOCK])}]
        ),
    ],
)
def test_tools_and_calls_read_alike_in_every_spelling(write):
    tools, *messages = first(write())
    assert (tools["role"], json.loads(tools["content"])) == ("tools", TOOLS)
    call = {"id": "call00001", "type": "function", "function": FUNCTION}
    result = {"role": "tool", "content": "3", "tool_call_id": "call00001", "name": "stock"}
    assert messages == [ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, result, ANSWERED]


def test_a_result_is_linked_to_its_own_call():
    calls = {"role": "assistant", "tool_calls": [{"id": name, "function": {"name": name}} for name in "ab"]}
    results = [{"role": "tool", "tool_call_id": name, "content": {"n": 1}} for name in "ba"]
    linked = first(jsonl([{"messages": [ASKED, calls, *results, ANSWERED]}]))[2:4]
    assert [(turn["name"], turn["tool_call_id"]) for turn in linked] == [("b", "call00002"), ("a", "call00001")]
    assert linked[0]["content"] == '{"n": 1}'


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (openai({"name": "stock", "arguments": '{"item": '}), "the arguments in turn 2 are not a JSON object"),
        (openai(tools=[{"type": "function"}]), "the tools are not a list of functions"),
    ],
)
def test_a_bad_call_is_named_by_its_line(row, cause):
    assert f"data.jsonl:3: {cause}" in refusal("causal_lm", jsonl([openai(), openai(), row]))


EARLIER = turns(("user", "Hi"), ("assistant", "Hello"))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": [SYSTEM, ASKED], "completion": [ANSWERED]}, [SYSTEM, ASKED, ANSWERED]),
        (
            {"prompt": [*EARLIER, ASKED], "completion": "Three."},
            [EARLIER[0], EARLIER[1] | {"weight": 0}, ASKED, ANSWERED],
        ),
        ({"prompt": "Any?", "completion": [ASKED, ANSWERED]}, [ASKED, ANSWERED]),
        ({"prompt": json.dumps([ASKED]), "completion": json.dumps(ANSWERED)}, [ASKED, ANSWERED]),
        ({"system": "Be brief.", "prompt": "Any?", "completion": "Three."}, [SYSTEM, ASKED, ANSWERED]),
        (
            {"system_prompt": "Be brief.", "instruction": "Any?", "input": "", "output": "Three."},
            [SYSTEM, ASKED, ANSWERED],
        ),
        ({"system": "Be brief.", "messages": [ASKED, ANSWERED]}, [SYSTEM, ASKED, ANSWERED]),
        ({"system": "Be brief.", "messages": [SYSTEM, ASKED, ANSWERED]}, [SYSTEM, ASKED, ANSWERED]),
    ],
)
def test_several_columns_make_one_conversation_in_a_study_and_in_init(row, expected):
    data = load("causal_lm", jsonl([row]))
    assert (rows(data), "not used" in notices(data)) == ([(expected,)], False)
    tiny.invoke("init", jsonl([row], "train.jsonl"), "--validation", "data.jsonl", "--model", "gpt-nano")
    study, _ = yaml_text.parse(Path("study.yaml").read_text(), "study.yaml")
    assert (study["task"], study["params"]["chat_template"]) == ("causal_lm", True)
    assert first("train.jsonl", columns=study["data"]["columns"]) == expected


def test_a_system_column_can_be_named_or_left_out():
    file = jsonl([{"system": "x y", "persona": "Be brief.", "messages": [ASKED, ANSWERED]}])
    assert first(file, columns={"system": "persona"}) == [SYSTEM, ASKED, ANSWERED]
    assert first(file, columns={"system": None}) == [ASKED, ANSWERED]


def test_json_completions_and_lists_of_tool_names_are_no_chat():
    row = {"prompt": "Who?", "completion": '[{"role": "CEO", "value": "Ann"}]', "tools": ["hammer"]}
    assert rows(load("causal_lm", jsonl([row]))) == [(row["prompt"], row["completion"])]


@pytest.mark.parametrize(
    ("system", "targets", "task"), [("deepl", "Es ist {}.", "seq2seq"), ("Point of sale", "spam", "classification")]
)
def test_init_does_not_take_every_system_column_for_prompts(system, targets, task):
    rows = [{"system": system, "question": f"It is {n} now.", "target": targets.format(n)} for n in range(30)]
    rows += [row | {"question": f"Or {n} then.", "target": f"Not {rows[n]['target']}"} for n, row in enumerate(rows)]
    file = jsonl(
        {"source" if task == "seq2seq" and key == "question" else key: row[key] for key in row} for row in rows
    )
    assert f"Task:    {task}," in tiny.invoke("init", file).stdout


def test_a_blank_system_column_keeps_the_digest():
    talk = {"messages": [ASKED, ANSWERED]}
    plain = load("causal_lm", jsonl([talk]), StoredRows({}, plain_chats=True)).summary
    assert plain == load("causal_lm", jsonl([talk])).summary
    assert plain == load("causal_lm", jsonl([talk | {"system": "", "tools": []}])).summary


def test_a_stored_study_of_plain_chats_keeps_its_rows():
    talk = {"system": "Be brief.", "messages": [ASKED, ANSWERED]}
    data = load(
        "causal_lm", file := jsonl([talk, talk, openai()]), StoredRows({}, plain_chats=True), skip_bad_rows=True
    )
    assert rows(data) == [([ASKED, ANSWERED],)] * 2
    assert rows(load("causal_lm", file, data.stored_rows, skip_bad_rows=True)) == rows(data)
    assert first(file, load("causal_lm", file).stored_rows) == [SYSTEM, ASKED, ANSWERED]
    pair = {"system": "Be brief.", "prompt": "Any?", "completion": "Three."}
    assert rows(load("causal_lm", jsonl([pair]), StoredRows({}, plain_chats=True))) == [("Any?", "Three.")]


def test_predict_reads_the_columns_that_training_read():
    columns = {"source": "ask", "target": "reply", "system": "persona"}
    inputs = ModelInputs("causal_lm", "conversations", ["source", "target"], columns=columns, chat_template=True)

    def read(row, inputs=inputs, **given):
        table = read_in_memory([row], "the rows", keeps_originals=True)
        return new_rows(table, inputs, TASKS["causal_lm"].prediction_roles(inputs), given)

    row = {"persona": "Be brief.", "ask": [ASKED], "reply": [ANSWERED]}
    assert read(row).texts.to_pylist() == [{"messages": [SYSTEM, ASKED]}]
    assert read(row, system=None).texts.to_pylist() == [{"messages": [ASKED]}]
    assert read(row | {"ask": ""}).blank.tolist() == [True]
    assert "it has no system column" in read({"ask": "Any?"}).notices[0]
    without = replace(inputs, columns=columns | {"system": None})
    assert read({"system": "x", "ask": "Any?"}, without).texts.to_pylist() == [{"source": "Any?"}]
    assert [turn["role"] for turn in read(openai()).texts["messages"][0].as_py()] == [
        "tools",
        "user",
        "assistant",
        "tool",
    ]
