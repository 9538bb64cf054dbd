"""Tag schemes, tables with a word in each row, and spans of characters."""

import csv
import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import scheme as seqeval

from hptune.data.words import split_words
from tests import tagged, tiny
from tests.data.test_layouts import jsonl, load, notices, refusal, rows, text_file
from tests.scaffold.test_init import init, read

TASK = "token_classification"
SENTENCES = tagged.sentences(40)
WANTED = [(row["tokens"], row["tags"]) for row in SENTENCES]
TEXT, SPANS = "Anna Berg flew to\nSan Remo, twice. ", [(0, 9, "PER"), (18, 26, "LOC")]


@pytest.mark.parametrize(
    ("scheme", "tags"),
    [
        (seqeval.IOB1, "I-A I-A I-A B-A I-B O I-A I-A"),
        (seqeval.IOB2, "B-A I-A I-A B-A B-B O B-A I-A"),
        (seqeval.IOE1, "I-A I-A E-A I-A I-B O I-A I-A"),
        (seqeval.IOE2, "I-A I-A E-A E-A E-B O I-A E-A"),
        (seqeval.IOBES, "B-A I-A E-A S-A S-B O B-A E-A"),
        (seqeval.BILOU, "B-A I-A L-A U-A U-B O B-A L-A"),
        (None, "B-A M-A E-A S-A S-B O B-A E-A"),
        (None, "B_A M_A E_A W_A W_B O B_A E_A"),
        (None, "A-B A-M A-E A-S B-B O A-B A-E"),
        (None, "b-A i-A i-A b-A b-B O b-A i-A"),
    ],
)
@pytest.mark.parametrize("outside", ["O", "-", "_", "o", "0"])
def test_every_scheme_marks_the_same_entities(scheme, tags, outside):
    wanted = [("A", 0, 3), ("A", 3, 4), ("B", 4, 5), ("A", 6, 8)]

    def found(tags, scheme):
        return [(entity.tag, entity.start, entity.end) for entity in seqeval.Tokens(tags, scheme).entities]

    lines = "".join(f"w{n} {tag}\n" for n, tag in enumerate(tags.replace("O", outside).split()))
    assert found(rows(load(TASK, text_file(f"{lines}\n{lines}")))[0][1], seqeval.IOB2) == wanted
    assert scheme is None or found(tags.split(), scheme) == wanted


def test_a_dash_is_outside_beside_bare_types_but_stays_a_class_in_a_study_that_stored_it_so():
    file = jsonl([{"tokens": list("abcde"), "tags": ["-", "city", "city", "-", "-"]}] * 2)
    data = load(TASK, file)
    assert rows(data)[0][1] == ["O", "B-city", "I-city", "O", "O"]
    resumed = load(TASK, file, replace(data.stored_rows, plain_tags=True))
    assert (resumed.classes, resumed.stored_rows.plain_tags) == (("-", "city"), True)


@pytest.mark.parametrize(("separator", "quote"), [("\t", '""'), (" ", '\\"')])
def test_conll_cells_may_all_be_quoted(separator, quote):
    wanted = [([*words, '"', "\\"], [*tags, "O", "O"]) for words, tags in WANTED]
    cells = [zip((word.replace('"', quote) for word in words), tags, strict=True) for words, tags in wanted]
    init(file := text_file("\n".join("".join(f'"{w}"{separator}"{t}"\n' for w, t in lines) for lines in cells)))
    assert (read()[0], rows(load(TASK, file))) == (TASK, wanted)
    assert '"O"' in load(TASK, file, verbatim=True).classes


def word_rows(row):
    return [row(n, k, *pair) for n, sentence in enumerate(WANTED) for k, pair in enumerate(zip(*sentence, strict=True))]


def word_csv(row):
    return tiny.write_csv("data.csv", word_rows(row))


def with_blank_lines():
    lines = word_rows(lambda n, k, word, tag: ("" if k or not n else "\n") + f'"{word}",{tag}\n')
    return text_file("word,tag\n" + "".join(lines), "data.csv")


@pytest.mark.parametrize(
    "write",
    [
        lambda: word_csv(lambda n, k, w, t: {"sentence_id": n, "words": w, "labels": t}),
        lambda: word_csv(lambda n, k, w, t: {"Sentence #": "" if k else f"No. {n}", "Word": w, "POS": k, "Tag": t}),
        lambda: word_csv(lambda n, k, w, t: {"doc": n // 3 + n // 7, "sent": n % 3, "token": w, "ner": t}),
        lambda: word_csv(lambda n, k, w, t: {"doc_id": n, "sent_id": 0, "token": f"{w} ", "ner": t}),
        lambda: word_csv(lambda n, k, w, t: {"batch": n // 20, "id": n, "at": k, "text": w, "label": t}),
        lambda: jsonl(word_rows(lambda n, k, w, t: {"sentence_id": n, "word": w, "tag": t})),
        with_blank_lines,
    ],
)
def test_init_and_run_join_a_row_for_each_word_into_sentences(write):
    init(file := write())
    task, columns = read()[:2]
    data = load(TASK, file, columns=columns)
    assert (task, rows(data)) == (TASK, WANTED)
    assert "sent" not in notices(data).partition("not used")[2].partition("\n")[0].lower()


def test_classes_that_look_like_tags_do_not_make_rows_into_sentences():
    init(word_csv(lambda n, k, w, t: {"doc_id": n, "text": f"{w}{n}x{k}", "label": "SML"[k % 3]}))
    assert read()[0] == "classification"


def test_words_out_of_order_are_refused():
    words = word_rows(lambda n, k, w, t: {"sentence_id": n, "word": w, "tag": t})
    file = tiny.write_csv("data.csv", sorted(words, key=lambda row: row["tag"]))
    assert "other sentences lie between them" in refusal(TASK, file)


def test_a_bad_tag_among_the_words_is_named():
    file = word_csv(lambda n, k, w, t: {"sentence_id": n, "word": w, "tag": "not sure" if n == k == 0 else t})
    assert "data.csv:2: the tag 'not sure' is not like the others" in refusal(TASK, file)


def span_rows(span, key="spans"):
    marked = [{"text": f"{TEXT}{n}", key: list(itertools.starmap(span, SPANS))} for n in range(30)]
    return [*marked, {"text": "Nothing here", key: []}]


@pytest.mark.parametrize(
    "write",
    [
        lambda: jsonl(span_rows(lambda *span: span, "label")),
        lambda: jsonl(span_rows(lambda a, b, name: {"start_offset": a, "end_offset": b, "label": name}, "entities")),
        lambda: jsonl(span_rows(lambda a, b, name: {"start": a, "end": b + (a == 0), "labels": [name]}, "labels")),
        lambda: jsonl(
            {"tokens": [{"text": "Anna", "start": 0, "end": 4}], **{key: row[key] for key in row if row[key]}}
            for row in span_rows(lambda a, b, name: {"start": a, "end": b, "label": name, "text": TEXT[a:b]})
        ),
        lambda: jsonl({"text": row["text"], "gold": {"entities": row["spans"]}} for row in span_rows(lambda *s: s)),
        lambda: tiny.write_csv("data.csv", span_rows(lambda *span: span, "entities")),
        lambda: tiny.write_csv(
            "data.csv",
            [
                {"body": row["text"], "label": json.dumps(row["spans"]) if row["spans"] else ""}
                for row in span_rows(lambda a, b, name: {"start": a, "end": b, "labels": [name]})
            ],
        ),
    ],
)
def test_spans_become_tagged_words_in_every_form(write):
    init(file := write())
    task, columns = read()[:2]
    assert task == TASK
    for keys in ({"columns": columns}, {}):
        first, *_, last = load(TASK, file, **keys).splits["train"].to_pylist()
        assert first["tokens"] == ["Anna", " Berg", " flew", " to", "\nSan", " Remo", ",", " twice", ".", " 0"]
        assert first["tags"] == ["B-PER", "I-PER", "O", "O", "B-LOC", "I-LOC", *"OOOO"]
        assert last["tags"] == ["O", "O"]


def test_tags_for_each_word_are_preferred_to_spans():
    file = jsonl({"text": TEXT, "spans": SPANS, **row} for row in SENTENCES)
    assert rows(load(TASK, file)) == WANTED


def one_text(text, *spans):
    return jsonl([{"text": TEXT, "spans": SPANS}, {"text": text, "spans": spans}])


@pytest.mark.parametrize(
    ("text", "spans", "words", "tags"),
    [
        ("서울에서 왔다", [(0, 2, "L")], ["서울", "에서", " 왔다"], ["B-L", "O", "O"]),
        ("在北京上海", [(3, 5, "L"), (1, 3, "L"), (1, 3, "L")], list("在北京上海"), ["O", *["B-L", "I-L"] * 2]),
        ("😀 Riga !", [{"start": 3, "end": 7, "label": "L", "text": "Riga"}], ["😀", " Riga", " !"], ["O", "B-L", "O"]),
    ],
)
def test_a_span_is_kept_as_it_was_marked(text, spans, words, tags):
    data = load(TASK, one_text(text, *spans))
    assert (rows(data)[1][2:], "inside a word" in notices(data)) == ((words, tags), False)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 8, "ORG"), (4, 8, "LOC")], "the spans 'Air Riga' (ORG) and 'Riga' (LOC) overlap"),
        ([(4, 9, "LOC")], "the span from 4 to 9 is not within the text's 8 characters"),
        ([(3, 4, "LOC")], "the span from 3 to 4 covers no word"),
        ([(4, 8, ["A", "B"])], "the span from 4 to 8 has the label ['A', 'B']"),
        ([(0, 3, "A"), (4, 8)], "['4', '8'] is not a span"),
        ([{"start": 0, "end": 3, "label": "L", "text": "Riga"}], "the span from 0 to 3 covers 'Air', but its own"),
    ],
)
def test_a_bad_span_is_named_with_its_row(spans, message):
    assert f"data.jsonl:2: {message}" in refusal(TASK, one_text("Air Riga", *spans))


def test_a_few_cut_words_get_a_notice_and_offsets_that_all_slipped_are_refused():
    found = notices(load(TASK, one_text("a Berliner", (2, 8, "LOC"))))
    assert "data.jsonl:2: 1 of 3 spans begin or end inside a word, such as 'Berlin'" in found
    assert "60 of 60 spans begin or end" in refusal(TASK, jsonl(span_rows(lambda a, b, name: (a, b - 1, name))))


def spans_csv(text, spans, row_end):
    with Path("data.csv").open("w", newline="", encoding="utf-8") as file:
        lines = [("text", "spans"), *((f"{text}{n}", json.dumps(spans)) for n in range(30))]
        csv.writer(file, lineterminator=row_end).writerows(lines)
    return "data.csv"


@pytest.mark.parametrize("row_end", ["\n", "\r\n"])
@pytest.mark.parametrize(("in_cell", "counted"), [("\n", "\n"), ("\r\n", "\r\n"), ("\r\n", "\n")])
def test_spans_mark_the_same_words_however_line_breaks_are_saved_and_counted(in_cell, counted, row_end):
    text = "Dear Anna,\n\nSan Remo is\nnear Nice today. "
    annotated = text.replace("\n", counted)
    spans = [(at := annotated.index(name), at + len(name), "X") for name in ("Anna", "San Remo", "Nice")]
    data = load(TASK, spans_csv(text.replace("\n", in_cell), spans, row_end))
    assert rows(data)[0][-1] == ["O", "B-X", "O", "B-X", "I-X", "O", "O", "B-X", "O", "O", "O"]


def test_spans_that_fit_either_count_of_a_line_break_are_refused():
    assert rows(load(TASK, spans_csv("好\n在北京住", [(3, 5, "L")], "\r\n")))[0][-1][2:4] == ["B-L", "I-L"]
    message = refusal(TASK, spans_csv("好\r\n在北京住", [(4, 6, "L")], "\r\n"))
    assert "data.csv:2: the spans may count each line break in the text as one character or as two" in message


@given(st.text("a北 \n.", max_size=8), st.lists(st.integers(0, 8), max_size=2))
def test_words_add_up_to_their_text(text, cuts):
    words = split_words(text, cuts)
    assert "".join(words) == text
    assert not text.strip() or all(map(str.strip, words))
