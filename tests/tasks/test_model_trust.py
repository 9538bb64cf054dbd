"""A model's folder runs nothing and fetches nothing, until the user trusts it."""

import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants as hub_settings
from safetensors.torch import load_file

from hptune.data.model_inputs import FILE
from hptune.models.model_trust import why_untrusted
from tests import tiny
from tests.data.test_layouts import jsonl, text_file
from tests.tasks.test_predict import TEXTS, classifier, export, predicted, refusal

MARKING = "open('marker', 'w').close()\n"


class Marking:
    def __reduce__(self):
        return open, ("marker", "w")


@pytest.fixture(autouse=True)
def connections(monkeypatch):
    tried = []

    def refuse(_, address):
        tried.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not tried


@pytest.fixture(scope="module")
def exports(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    classifier(tiny_model, tiny.rows("classes"), folder=folder / "classifier")
    export(tiny.study(tiny_model, "scored", {"epochs": 1}, folder=folder), folder / "encoder")
    return folder


def copy(exports, kind):
    return shutil.copytree(exports / kind, Path("model"))


def edit(file, **values):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))


def with_pickled_weights(model):
    torch.save({**load_file(model / "model.safetensors"), "extra": Marking()}, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    return model


def as_release_1(model, data, task="classification"):
    Path(model, FILE).unlink()
    Path(model, "study.yaml").write_text(json.dumps({"task": task, "data": data}))


def texts():
    return jsonl({"text": text} for text in TEXTS)


@pytest.mark.parametrize("train", ["rows.py:rows", "http://127.0.0.1:9/train.csv", "gone.csv", "${UNSET}/train.csv"])
def test_an_export_of_release_1_predicts_without_opening_its_data(exports, train):
    expected = predicted(model := copy(exports, "classifier"), texts())
    (model / "rows.py").write_text(MARKING)
    as_release_1(model, {"train": train})
    assert predicted(model, texts()) == expected
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("row", "params", "data"),
    [
        (lambda n, t: {"text": t, "label": ("No", "Yes")[n % 2]}, {"loss": "BCEWithLogitsLoss"}, {}),
        (lambda n, t: {"text": t, "score": 10 + n % 3}, {}, {"score_range": [10, 12]}),
        (lambda n, t: {"text": t, "label": ("a", "a|b", "c")[n % 3]}, {}, {"label_separator": "|"}),
        (lambda n, t: {"sentence1": t, "sentence2": t[::-1], "label": n % 3}, {}, {}),
        (lambda n, t: {"x": t[:2], "y": t, "label": n % 3}, {}, {"template": "{x} : {y}"}),
        (lambda n, t: {"text": "a1", "body": t, "label": n % 3}, {}, {"columns": {"text": "body"}}),
    ],
)
def test_an_export_of_release_1_reads_and_predicts_as_its_study_did(tiny_model, row, params, data):
    rows = [row(n, each["text"]) for n, each in enumerate(tiny.rows("texts", 30))]
    expected = predicted(model := classifier(tiny_model, rows, params, **data), rows, *flags(rows))
    as_release_1(model, {"train": "gone.csv", **data})
    assert predicted(model, rows, *flags(rows)) == expected


def flags(rows):
    return [] if "score" in rows[0] else ["--probabilities"]


def test_an_encoder_of_release_1_scores_pairs_and_embeds_texts(exports):
    model, pairs = copy(exports, "encoder"), tiny.rows("scored", 4)
    expected = predicted(model, pairs), predicted(model, texts())
    as_release_1(model, "gone.csv", "embedding")
    assert (predicted(model, pairs), predicted(model, texts())) == expected


def test_a_task_class_is_not_imported(exports):
    as_release_1(model := copy(exports, "classifier"), "gone.csv", "task.py:Task")
    (model / "task.py").write_text(MARKING)
    assert "only your own code" in refusal(model, texts())
    assert not Path("marker").exists()


@pytest.mark.parametrize("kind", ["classifier", "encoder"])
def test_pickled_weights_run_nothing(exports, kind):
    assert "does not load" in refusal(with_pickled_weights(copy(exports, kind)), texts())
    assert not Path("marker").exists()


def test_an_encoders_files_cannot_turn_unpickling_on(exports):
    model = with_pickled_weights(copy(exports, "encoder"))
    edit(model / "sentence_bert_config.json", model_args={"weights_only": False})
    assert "sets weights_only to False" in refusal(model, texts())
    assert not Path("marker").exists()


def test_the_flag_lets_a_folder_load(exports):
    expected = predicted(model := copy(exports, "encoder"), texts())
    edit(model / "sentence_bert_config.json", model_args={"weights_only": False})
    assert predicted(model, texts(), "--trust-remote-code") == expected


@pytest.mark.parametrize("kind", ["classifier", "encoder"])
def test_an_auto_map_does_not_run(exports, kind):
    expected = predicted(model := copy(exports, kind), texts())
    (model / "own.py").write_text(MARKING)
    classes = ("AutoConfig", "AutoModel", "AutoModelForSequenceClassification")
    edit(model / "config.json", auto_map=dict.fromkeys(classes, "own.Own"))
    edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    assert predicted(model, texts()) == expected
    edit(model / "config.json", model_type="own")
    assert "--trust-remote-code" in refusal(model, texts())
    assert not Path("marker").exists()


def test_a_foreign_module_does_not_run(exports):
    model = copy(exports, "encoder")
    (model / "own.py").write_text(MARKING)
    (model / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]))
    assert "--trust-remote-code" in refusal(model, texts())
    assert not Path("marker").exists()


def test_custom_generation_does_not_run(models):
    params = {"epochs": 1, "generation.max_new_tokens": 2}
    model = export(tiny.study(models("gpt2"), "generated", params, task="causal_lm"))
    Path(model, "custom_generate").mkdir()
    Path(model, "custom_generate", "generate.py").write_text(MARKING)
    predicted(model, text_file("a1 a2\nb1 b2"))
    assert not Path("marker").exists()


def test_a_template_reads_only_columns(exports):
    edit((model := copy(exports, "classifier")) / FILE, template="{text.__class__}")
    assert predicted(model, texts()) == predicted(exports / "classifier", texts())


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("config.json", {"attn_implementation": "someone/kernel"}),
        ("config.json", {"text_config": {"_attn_implementation": "flash_attention_2"}}),
        ("config.5.0.0.json", {"experts_implementation": "someone/kernel"}),
        ("sentence_bert_config.json", {"model_kwargs": {"use_kernels": True}}),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "someone/tokenizer"}),
        ("1_Pooling/config.json", {"activation_function": "own.Activation"}),
        ("adapter_config.json", {"base_model_name_or_path": "someone/base"}),
        ("adapter_config.json", {"base_model_name_or_path": "http://127.0.0.1:9/base"}),
    ],
)
def test_a_setting_that_runs_or_fetches_something_is_refused_by_every_command(exports, tiny_model, file, values):
    edit((model := copy(exports, "encoder")) / file, **values)
    assert f"{file} sets" in refusal(model, texts())
    study = tiny.save(tiny.study(tiny_model))
    assert f"{file} sets" in tiny.invoke("evaluate", study, "--weights", model, status=2).stderr
    for changes in ({"params": {"model": "./model"}}, {"params": {"model": "auto"}, "search": {"models": ["./model"]}}):
        study = tiny.study(tiny_model) | changes
        assert f"{file} sets" in tiny.problems(study)
        tiny.prepare(study | {"trust_remote_code": True})


def test_an_adapters_base_on_this_machine_is_checked_in_turn(exports, monkeypatch):
    monkeypatch.setattr(hub_settings, "HF_HUB_CACHE", "cache")
    cached = shutil.copytree(exports / "classifier", Path("cache/models--someone--base/snapshots/abc"))
    for name, base in (("someone/base", cached), ("model", copy(exports, "classifier"))):
        edit(Path("adapter/adapter_config.json"), base_model_name_or_path=name, revision="abc")
        assert why_untrusted(Path("adapter")) is None
        edit(base / "config.json", attn_implementation="someone/kernel")
        assert "runs a kernel" in why_untrusted(Path("adapter"))
