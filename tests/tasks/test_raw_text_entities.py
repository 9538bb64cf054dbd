"""Where a sentence's real spacing is known, its score is that of `predict` and the pipeline on the raw text."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModel, XLMRobertaTokenizer, pipeline

from hptune.api.predict import Request, load_predictor, predict_in_memory
from hptune.data.model_inputs import ModelInputs, SavedModel
from hptune.reporting.error_analysis import analyse
from hptune.tasks.token_classification import text
from tests import tagged, tiny

PROBE = {"epochs": 0, "head": "probe"}


def marked(count, seed, names, others):
    generator, rows = random.Random(seed), []
    for _ in range(count):
        raw, spans = "", []
        for label in generator.choices(list(names), k=2):
            raw += generator.choice(others)
            name = generator.choice(names[label])
            spans.append((len(raw), len(raw := raw + name), label))
        rows.append({"text": raw + generator.choice(others), "spans": spans})
    return rows


def f1(found, rows):
    true = [set(row["spans"]) for row in rows]
    return 2 * sum(len(a & b) for a, b in zip(found, true, strict=True)) / sum(map(len, [*found, *true]))


def predict(run, rows):
    study = run.learner.study
    saved = SavedModel(Path("model"), ModelInputs.of("token_classification", study.spec.data, run.learner.data))
    return predict_in_memory(saved, load_predictor(saved), rows, Request(progress=False))


def predicted_spans(run, rows):
    found = predict(run, [{"text": row["text"]} for row in rows])
    return [{(span["start"], span["end"], span["type"]) for span in row["prediction"]} for row in found]


@pytest.mark.parametrize(
    ("kind", "others", "strategy"),
    [
        ("bert", [" we met ", ", in (", ".\n"], "first"),
        ("bert", [" we met ", "in ", "to "], "simple"),
        ("roberta", [" we met ", ", in (", ".\n", "s  "], "simple"),
        ("xlm-roberta", [" we met ", ", in (", "na. "], "simple"),
    ],
)
def test_spans_are_scored_as_predict_and_the_pipeline_find_them(kind, others, strategy):
    train, rows = marked(40, 0, tagged.NAMES, others), marked(30, 1, {**tagged.NAMES, "LOC": ["Riga", "Gozo"]}, others)
    splits = {"train": train, "validation": rows, "test": rows[:5]}
    run, recorded = tiny.trained(tagged.study(tagged.model("base", kind), PROBE, splits))
    found = predicted_spans(run, rows)
    assert 0.2 < recorded["entity_f1"] == pytest.approx(f1(found, rows)) != 1
    assert run.facts["pipeline"]["aggregation_strategy"] == strategy
    tagger = pipeline("token-classification", "model", **run.facts["pipeline"])
    for row, spans in zip(rows, found, strict=True):
        names = (row["text"][entity["start"] : entity["end"]].lstrip() for entity in tagger(row["text"]))
        assert list(filter(None, names)) == [row["text"][start:end] for start, end, _ in sorted(spans)]
    with run.learner.evaluating():
        run.learner.evaluate("validation")
    errors = analyse(run.learner.data, "validation", run.learner.predictions("validation")).errors
    wrong = [row["text"] for row, spans in zip(rows, found, strict=True) if spans != set(row["spans"])]
    assert sorted(error["text"] for error in errors) == sorted(wrong)


def by_character(row):
    tags = ["O"] * len(row["text"])
    for start, end, label in row["spans"]:
        tags[start:end] = [f"B-{label}"] + [f"I-{label}"] * (end - start - 1)
    return {"tokens": list(row["text"]), "tags": tags}


def test_chinese_is_scored_as_it_is_written_unless_a_stored_study_spaced_it():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"▁北京上海王芳李明在和去了", "北京", "王芳", "在上"]
    XLMRobertaTokenizer([(piece, -1.0) for piece in pieces], model_max_length=64).save_pretrained("base")
    config = AutoConfig.from_pretrained(tagged.model("other", "xlm-roberta"))
    AutoModel.from_config(config).save_pretrained("base")
    names = {"LOC": ["北京", "上海"], "PER": ["王芳", "李明"]}
    train, rows = (marked(40, seed, names, ["在", "和", "去了"]) for seed in (0, 1))
    splits = {"train": list(map(by_character, train)), "validation": list(map(by_character, rows))}
    run, recorded = tiny.trained(tagged.study(str(Path("base").absolute()), PROBE, splits))
    assert 0.5 < recorded["entity_f1"] == pytest.approx(f1(predicted_spans(run, rows), rows)) != 1
    assert not any("drops" in notice for notice in run.notices)

    words = [{"sentence_id": n, "word": word} for n, sentence in enumerate(["去了北京和王芳"] * 2) for word in sentence]
    first, _ = predict(run, words)
    assert first["predicted_tags"] == ["O", "O", "B-LOC", "I-LOC", "O", "B-PER", "I-PER"]
    assert [span["text"] for span in first["prediction"]] == ["北京", "王芳"]

    study = run.learner.study
    task = type(tiny.task(tagged.study("./base")))
    stored = task(replace(study, defaults=replace(study.defaults, spaces_all_words=True)), run.learner.data)
    assert stored.real_spacing(["北", "京"]) is None


@pytest.mark.parametrize(
    ("words", "written"),
    [
        ("他|2|0|0|8|年|买|i|P|o|d|。", "他2008年买iPod。"),
        ("彼|は|New|York|に|行っ|た|.", "彼はNew Yorkに行った."),
        ("서|울|에| |왔|다", "서울에 왔다"),
        ("The|sign|京|means|capital", None),
        ("A|1", None),
    ],
)
def test_only_scripts_without_spaces_are_joined_without_them(words, written):
    assert ("".join(text.unspaced(words.split("|")) or []) or None) == written
