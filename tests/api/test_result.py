"""What a Result does beyond holding the status."""

from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest

import hptune
from tests import tiny

MARKUP = "<img src=x onerror=alert(1)>"


def read_html(html):
    """Its tags, and its texts."""
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = lambda text: texts.append(text.strip())
    parser.feed(html)
    return tags, texts


def counting_study(trials, **keys):
    def objective(params, trial):
        (trial.directory / "number").write_text(str(trial.number))
        return trial.number

    values = {"task": "function", "objective": objective, "direction": "maximize", "search": {"trials": trials}}
    return {**values, "params": {"x": {"low": 0.0, "high": 1.0}}, **keys}


@pytest.mark.usefixtures("warm_child")
def test_a_result_evaluates_and_exports_the_model_that_it_scored(tiny_model):
    from transformers import pipeline

    frame, test = pd.DataFrame(tiny.rows("classes")), tiny.rows("classes", 30, seed=1)
    values = {"task": "classification", "data": {"train": frame, "test": test}, "search": {"trials": 1}}
    result = hptune.run({**values, "params": {"model": tiny_model, "epochs": 2, "lr": 0.01}}, progress=False)

    predictions = pipeline("text-classification", str(result.export("best-model")))([row["text"] for row in test])
    correct = [prediction["label"] == row["label"] for prediction, row in zip(predictions, test, strict=True)]
    assert result.evaluate("test")["accuracy"] == pytest.approx(sum(correct) / len(test))
    assert "--set data.train=FILE" in tiny.invoke("evaluate", "study", status=2).stderr

    frame.drop(index=[0, 1], inplace=True)
    with pytest.raises(hptune.InputError, match=r"data.train was"):
        result.evaluate()


@pytest.mark.slow
def test_a_result_keeps_to_its_own_best_trial_and_its_own_study():
    early = hptune.run(counting_study(1), progress=False)
    late = hptune.run(counting_study(2), progress=False)
    exported = early.export("early"), late.export("late"), late.export("first", trial=0)
    assert [(folder / "number").read_text() for folder in exported] == ["0", "1", "0"]
    assert late.report() == Path("study-report.html").absolute()
    assert "2 complete" in late.report("page.html").read_text()
    with pytest.raises(hptune.InputError, match=r"format cannot be onx. Did you mean onnx"):
        late.export("other", format="onx")

    hptune.run(counting_study(1), fresh=True, progress=False)
    with pytest.raises(hptune.InputError, match="has since been replaced"):
        early.export("replaced")


@pytest.mark.slow
def test_a_notebook_shows_the_users_texts_as_text():
    def objective(params):
        if params[MARKUP] == 0:
            raise ValueError(MARKUP)
        return {MARKUP: 0.25, "cost": params[MARKUP]}

    goals = {"metric": [MARKUP, "cost"], "direction": ["maximize", "minimize"]}
    study = counting_study(2, name=MARKUP, objective=objective, params={MARKUP: {"choices": [1, 0]}}, **goals)
    result = hptune.run(study, set={"search.sampler": "grid"}, progress=False)

    tags, texts = read_html(result._repr_html_())
    assert "img" not in tags
    assert {MARKUP, "0.2500", "Pareto front", f"{MARKUP}=1"} <= set(texts)
    tags, texts = read_html(result.trials._repr_html_())
    assert "img" not in tags
    assert {MARKUP, "complete", "failed", f"ValueError: {MARKUP}"} <= set(texts)
