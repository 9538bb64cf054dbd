from pathlib import Path

from markdown_it import MarkdownIt

import hptune
from hptune.api.export import export
from hptune.api.report import report
from hptune.study.open import Target
from tests import processes, tiny


def test_the_export_describes_the_study_as_it_ran_and_holds_no_secret(monkeypatch):
    params = {"epochs": 1, "size": "small", "scale": "${SCALE:-1}", "prompt": "/no_think yes/no"}
    file = processes.quick_study(None, params | {"x": {"choices": [0.9991, 0.9995]}})
    monkeypatch.setenv("SCALE", "3")
    best = hptune.run(file, set={"params.size": "large", "params.hf_token": "hf_LITERAL123"}, progress=False).best
    monkeypatch.delenv("SCALE")
    export(Target.of(file), Path("best"))
    page = report(Target.of(file), None, file).file.read_text()
    card, study = (Path("best", name).read_text() for name in ("README.md", "study.yaml"))
    assert "hf_LITERAL123" not in card + study + page
    assert "| prompt | /no_think yes/no |" in card
    assert "x=0.9995" in page
    assert "hptune train study --storage sqlite:" in page
    assert "scale: ${SCALE}\n" in study
    monkeypatch.setenv("HF_TOKEN", "hf_LITERAL123")
    monkeypatch.setenv("SCALE", "3")
    assert tiny.prepare("best/study.yaml")[0].space.defaults() == best.settings | {"home": "."}


def test_users_text_renders_as_text_in_the_model_card():
    texts = ["<img src=x onerror=alert(1)>", "[a](http://b) ![c](d)", "*a* __b__ `c` ~~d~~ &amp;", "a\\|b | c\\", "a_b"]
    name, metric = "<b>bold **study** #", "<i>_score_"
    params = {"epochs": 1, "<u>name": 1, **{f"p{index}": text for index, text in enumerate(texts)}}
    file = processes.quick_study(None, params, keys={"name": name, "metric": metric}, trials=1)
    hptune.run(file, progress=False)
    export(Target.of(file), Path("best"))
    body = Path("best/README.md").read_text().split("---\n", 2)[2]
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(body)
    pieces = [piece for token in tokens for piece in token.children or ()]
    assert {piece.type for piece in pieces} == {"text", "code_inline"}
    assert all(piece.content.startswith("hptune ") for piece in pieces if piece.type == "code_inline")
    assert {name, f"{metric} (maximize)", "<u>name", *texts} <= {piece.content for piece in pieces}
