"""The example in each model card runs, and gives what `predict` gives. Each export is also fit to share."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch

from hptune.data.model_inputs import ModelInputs
from hptune.reporting.usage import Example
from tests import tagged, tiny, tiny_chat
from tests.exports import assert_fit_to_share, example, run_example, searched, torch_in_process  # noqa: F401
from tests.tasks.test_predict import export as trained_export

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch_in_process")]

TEXTS = [row["text"] for row in tiny.rows("texts", 4, seed=7)]
PAIRS = [(TEXTS[0], TEXTS[0]), *itertools.pairwise(TEXTS)]
LORA = {"adaptation": "lora", "epochs": 1, "lr": 0.05}
HOSTILE = "query : ```\n'\"\\ {{x}} <b> {the `text`.0} "


def predicted(model, rows, *flags):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("out.jsonl").unlink(missing_ok=True)
    tiny.invoke("predict", model, "in.jsonl", "--to", "out.jsonl", *flags)
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def assert_like_predict(folders, model, rows, *flags):
    wanted = [row["prediction"] for row in predicted(model, rows, *flags)]
    for folder in folders:
        found = [run_example(folder, *row.values())["prediction"] for row in rows]
        assert found == (pytest.approx(wanted, abs=1e-4) if isinstance(wanted[0], float) else wanted), folder
    return wanted


def exported(result, *formats):
    for format in formats:
        assert_fit_to_share(result.export(format, format=format))
    return formats


def with_card(values):
    """An export that saves the cost of a search."""
    folder = Path(trained_export(values))
    (folder / "README.md").write_text(Example(folder, folder.name, ModelInputs.read(folder), {}).markdown())
    return folder


def test_a_classifier_in_every_format_with_a_template_that_stays_text(tiny_model):
    rows = [{"the `text`.0": row["text"], "label": row["label"]} for row in tiny.rows("classes")]
    values = tiny.study(tiny_model, "classes", {**LORA, "epochs": 6, "lr": 0.02}, task="classification")
    result = searched({**values, "data": {"train": tiny.write_csv("rows.csv", rows), "template": HOSTILE}})
    new = [{"the `text`.0": row["the `text`.0"]} for row in rows[:3]]
    Path("rows.csv").unlink()
    assert len(set(assert_like_predict(exported(result, "hf", "adapter", "onnx"), "study.yaml", new))) > 1
    assert run_example("hf", "a1")["text"] == "query : ```\n'\"\\ {x} <b> a1 "


def test_an_embedding_model_in_every_format_with_its_prompts(tiny_model):
    prompts = {"query_prompt": "query : ", "document_prompt": "passage : "}
    result = searched(tiny.study(tiny_model, "pairs", {**LORA, **prompts, "max_length": 12}, count=16))
    rows = [{"anchor": first, "positive": second} for first, second in PAIRS[:2]]
    assert_like_predict(exported(result, "hf", "adapter", "onnx"), "study.yaml", rows)
    assert "'query : '" in example("hf") and "'passage : '" in example("hf")
    assert_fit_to_share(result.export("untuned", weights="pretrained"))
    assert_like_predict(["untuned"], "untuned", rows)


def test_a_chat_model_whole_and_as_an_adapter_on_a_local_base(monkeypatch):
    tiny_chat.model("base", "chatml")
    params = {**LORA, "generation.max_new_tokens": 6}
    result = searched(tiny_chat.study(str(Path("base").absolute()), tiny_chat.conversations(16), params=params))
    rows = [{"source": text} for text in TEXTS[:2]]
    wanted = assert_like_predict(exported(result, "hf", "adapter"), "study.yaml", rows)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert [row["prediction"] for row in predicted("../adapter", rows)] == wanted
    Path("../base").rename("moved")
    assert "--set params.model=FOLDER" in tiny.invoke("predict", "../adapter", "in.jsonl", status=1).stderr
    assert [row["prediction"] for row in predicted("../adapter", rows, "--set", "params.model=moved")] == wanted


@pytest.mark.parametrize("style", ["qwen-3", "deepseek-r1"])
def test_a_chat_model_with_a_reasoning_template(style):
    tiny_chat.model("base", style)
    params = {"epochs": 1, "generation.max_new_tokens": 6}
    result = searched(tiny_chat.study(str(Path("base").absolute()), tiny_chat.conversations(16), params=params))
    assert_like_predict(exported(result, "hf"), "study.yaml", [{"source": text} for text in TEXTS[:2]])


@pytest.mark.parametrize(("task", "kind"), [("classification", "classes"), ("embedding", "pairs")])
def test_no_variables_value_is_on_the_card(tiny_model, monkeypatch, task, kind):
    shutil.copytree(tiny_model, "private-base")
    monkeypatch.setenv("BASE", str(Path("private-base").absolute()))
    monkeypatch.setenv("PREFIX", "private words : ")
    prompt = {"query_prompt": "${PREFIX}"} if task == "embedding" else {}
    values = tiny.study("${BASE}", kind, {**LORA, **prompt}, count=16, task=task)
    if not prompt:
        values["data"]["template"] = "${PREFIX}{text}"
    (folder,) = exported(searched(values), "adapter")
    assert "private" not in Path(folder, "README.md").read_text()
    row = {"anchor": TEXTS[0], "positive": TEXTS[1]} if prompt else {"text": TEXTS[0]}
    texts = row.values() if prompt else [f"private words : {TEXTS[0]}"]
    wanted = predicted("study.yaml", [row])[0]["prediction"]
    assert run_example(folder, *texts)["prediction"] == (pytest.approx(wanted, abs=1e-4) if prompt else wanted)


def test_a_tagger_on_a_text_and_as_onnx_on_words():
    result = searched(tagged.study(tagged.model("base"), {"epochs": 2}))
    exported(result, "hf", "onnx")
    words = tagged.sentences(1, seed=5)[0]["tokens"]
    (row,) = predicted("hf", [{"text": (text := " ".join(words))}])
    found = [(each["entity_group"], each["start"], each["end"]) for each in run_example("hf", text)["prediction"]]
    assert found and found == [(each["type"], each["start"], each["end"]) for each in row["prediction"]]
    row, _ = predicted("hf", [{"tokens": words}] * 2)
    exec(example("onnx").replace("['Your', 'text', 'goes', 'here', '.']", repr(words)), variables := {})
    assert variables["prediction"] == list(zip(words, row["predicted_tags"], strict=True))


def scaled(rows):
    return [{**row, "score": 1 + 4 * row["score"]} for row in rows]


def label_sets(rows):
    return [{**row, "label": f"{row['label']}|{'long' if len(row['text']) > 25 else 'short'}"} for row in rows]


@pytest.mark.parametrize(
    ("task", "rows", "params", "data"),
    [
        ("classification", scaled(tiny.rows("scored")), {}, {"score_range": [1, 5]}),
        ("classification", scaled(tiny.rows("scored")), {"loss": "BCEWithLogitsLoss"}, {"score_range": [1, 5]}),
        ("classification", tiny.rows("labelled"), {"loss": "BCEWithLogitsLoss"}, {}),
        ("classification", label_sets(tiny.rows("classes")), {"head": "probe"}, {"label_separator": "|"}),
        ("multitask", tiny.rows("classes"), {}, {}),
        ("embedding", tiny.rows("scored"), {"query_prompt": "query : "}, {}),
    ],
    ids=["regression", "sigmoid regression", "reranker", "multi-label", "multitask", "similarity"],
)
def test_the_other_heads(tiny_model, task, rows, params, data):
    values = tiny.study(tiny_model, "classes", {"epochs": 1, **params}, task=task)
    folder = with_card({**values, "data": {"train": tiny.write_csv("rows.csv", rows), **data}})
    roles = [role for role in ("text", "text_pair") if role in rows[0]]
    assert_like_predict([folder], folder, [dict(zip(roles, pair, strict=False)) for pair in PAIRS])


@pytest.mark.parametrize(("kind", "task"), [("t5", "seq2seq"), ("gpt2", "causal_lm")])
def test_a_generator_gets_its_prefix(models, kind, task):
    values = tiny.study(models(kind), "generated", {"epochs": 1, "generation.max_new_tokens": 5}, count=16, task=task)
    rows = [{"asked": row["source"], "target": row["target"]} for row in tiny.rows("generated")]
    folder = with_card({**values, "data": {"train": tiny.write_csv("rows.csv", rows), "template": "query : {asked}"}})
    assert_like_predict([folder], folder, [{"asked": text} for text in TEXTS])
    assert "'query : '" in example(folder)


NET = """
import torch

def Net(width, vocabulary):
    assert open(vocabulary).read() == "words"
    return torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(width, 2))

def rows():
    return [(torch.tensor([n / 10, 1.0]), n % 2) for n in range(12)]
"""


@pytest.mark.usefixtures("child_in_process")
@pytest.mark.parametrize("width", [3, "${WIDTH}"])
def test_a_module_of_the_users_own(monkeypatch, width):
    monkeypatch.setenv("WIDTH", "317")
    (net := Path("net.py").absolute()).write_text(NET)
    (words := Path("words.txt").absolute()).write_text("words")
    monkeypatch.setenv("CODE", str(net.parent))
    model = f"{net}:Net" if width == 3 else "${CODE}/net.py:Net"
    params = {"model": model, "model.width": width, "model.vocabulary": str(words), "epochs": 1}
    result = searched(
        {"task": "torch", "data": dict.fromkeys(("train", "validation"), f"{net}:rows"), "params": params}
    )
    model = run_example(*exported(result, "hf"))["model"]
    assert "317" not in example("hf")
    inputs, targets = torch.tensor([[n / 10, 1.0] for n in range(12)]), torch.arange(12) % 2
    assert torch.nn.functional.cross_entropy(model(inputs), targets).item() == pytest.approx(
        result.best.value, abs=1e-5
    )


def test_a_transformers_model_that_own_code_saved(tiny_model):
    folder = Path(shutil.copytree(tiny_model, "saved"))
    (folder / "README.md").write_text(Example(folder, folder.name, None, {}).markdown())
    assert type(run_example(folder)["model"]).__name__ == "BertModel"
    (folder / "config.json").write_text('{"architectures": ["MyNet"]}')
    assert Example(folder, folder.name, None, {}).markdown() is None
