import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hptune import InputError
from hptune.data.delimited import read_delimited
from hptune.data.readers import read_table
from hptune.data.table import ReadOptions
from tests import tiny

ROWS = [
    {"text": "a café, open late", "text_pair": 'she said "yes"', "score": 4.5},
    {"text": "007", "text_pair": "NA", "score": 0.25},
    {"text": "two\nlines; one cell", "text_pair": "1e5", "score": 3.0},
]


def table(rows=ROWS, order=("text", "text_pair", "score"), header=None, **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **options}).writerows(
        [header or order, *([row[name] for name in order] for row in rows)]
    )
    return out.getvalue()


def read(content, name="data.csv", **keys):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tiny.prepare({"task": "embedding", "data": {"train": name, "validation": name, **keys}})[1]


def parquet():
    out = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), out)
    return out.getvalue()


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


CELLS_OF_ROWS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
FORMS = {
    "clean.csv": table(),
    "reordered.csv": table(order=("score", "text_pair", "text")),
    "usual-names.csv": table(header=("Sentence 1", "sentence_2", " Score")),
    "bom-crlf.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.csv": table().encode("utf-16"),
    "windows.csv": table().encode("cp1252"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table([{**row, "score": str(row["score"]).replace(".", ",")} for row in ROWS], delimiter=";"),
    "declared.csv": "sep=|\n" + table(delimiter="|"),
    "titled.csv": "My pairs,,\n\n" + table() + ",,\n",
    "trailing.csv": table(lineterminator=",\n"),
    "indexed.csv": table([{**row, "": at} for at, row in enumerate(ROWS)], order=("", "text", "text_pair", "score")),
    "tabs.tsv": table(delimiter="\t"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "packed.csv.bz2": bz2.compress(table().encode()),
    "packed.jsonl.xz": lzma.compress("\n".join(map(json.dumps, ROWS)).encode()),
    "unpacked.csv.gz": table(),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS, indent=1),
    "columns.parquet": parquet(),
    "pretty.jsonl": "\r\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "by-column.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "split.json": json.dumps({"columns": CELLS_OF_ROWS[0], "index": [0, 1, 2], "data": CELLS_OF_ROWS[1:]}),
    "book.xlsx": workbook(pairs=CELLS_OF_ROWS),
    "titled.xlsx": workbook(pairs=[["My pairs"], [], *([None, *row] for row in CELLS_OF_ROWS), [], [None, " "]]),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_data_saved_another_way_gives_the_same_rows_and_digest(name):
    data = read(FORMS[name], name)
    assert data.splits["train"].to_pylist() == ROWS
    assert data.summary == read(table()).summary


def test_the_digest_sees_where_one_cell_ends():
    first = read("anchor,positive\nab,c\nd,e").summary["train"]["digest"]
    assert first != read("anchor,positive\na,c\nbd,e").summary["train"]["digest"]


@pytest.mark.parametrize(
    "body",
    [
        "return ROWS",
        "yield from ROWS",
        "return {name: [row[name] for row in ROWS] for name in ROWS[0]}",
        "import pandas; return pandas.DataFrame(ROWS)",
        "import datasets; return datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0])",
    ],
)
def test_a_loader_function_gives_the_rows(body):
    Path("mine.py").write_text(f"ROWS = {ROWS!r}\ndef load():\n    {body}\n", encoding="utf-8")
    assert read(None, "mine.py:load").splits["train"].to_pylist() == ROWS


def test_a_hub_data_set_is_read_through_datasets(monkeypatch):
    import datasets

    # `datasets` takes a local folder of this name for the Hub's, and reads it by the same code.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    Path("owner/pairs").mkdir(parents=True)
    Path("owner/pairs/test.parquet").write_bytes(parquet())
    assert read(None, "hf:owner/pairs/default:test").splits["train"].to_pylist() == ROWS


def test_a_url_is_read():
    Path("far.csv").write_text(table(), encoding="utf-8")
    assert read(None, Path("far.csv").absolute().as_uri()).splits["train"].to_pylist() == ROWS


def test_a_bare_quote_in_a_tsv_cell_swallows_nothing():
    data = read('anchor\tpositive\n"open\ta\nb\tc\nshut"\td\n', "data.tsv")
    assert data.splits["train"]["anchor"].to_pylist() == ['"open', "b", 'shut"']


def test_a_file_without_a_header_keeps_its_first_row():
    data = read(table().partition("\n")[2], columns={"score": 2, "text_pair": 1, "text": 0})
    assert data.splits["train"].to_pylist() == ROWS


def test_a_class_named_like_a_column_does_not_make_a_header():
    data = read("why so,question\nit is,answer\nhow so,question\n", columns={"text": 0, "label": 1})
    assert len(data.splits["train"]) == 3


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        (table() + "a,,1\n", {}, "data.csv:6: the text_pair (column text_pair) is blank"),
        (table() + "a,b\n", {}, "data.csv:6: the row has 2 cells, not 3"),
        (table() + "a,b,high\n", {}, "data.csv:6: 'high' is not a number"),
        (table() + "a,b,nan\n", {}, "data.csv:6: 'nan' is not a number"),
        (table() + '"a,b,1\nc,d,2\n', {}, "data.csv:6: a cell opens with a double quote"),
        (table(), {"score_range": [0, 1]}, "data.csv:2: the score 4.5 is outside score_range"),
        (table(), {"columns": {"score": "scor"}}, "Did you mean score?"),
        (table(), {"columns": {"txt": 0}}, "Did you mean text?"),
        (table(header=("a", "b", "c")), {}, "cannot tell the columns' roles"),
        (table().partition("\n")[2], {}, "there is no header"),
        (table(header=("text", "text_pair", "label")), {}, "If these are scores"),
        ("text,text_pair,score,label\na,b,1,1\nc,d,0,0", {}, "can be read in several ways"),
        ('text,text_pair,score\na,b,"1,250"\nc,d,2', {}, "decimals or thousands"),
        ("text,text_pair,label\na,b,1\nc,d,1", {}, "every row's label is 1"),
        ("anchor,positive\na,b\na,c", {}, "none can serve as a negative"),
        (
            "left,right\nthis is a long text,so is this one here\n",
            {"columns": {"anchor": 0, "positive": 1}},
            "cannot tell whether",
        ),
        ("query,passage,relevant\na,b,1\nc,d,0", {}, "looks like a 0/1 label"),
        ("a,b,label\nc,d,1\ne,f,0", {"columns": {"anchor": "a", "positive": "b"}}, "looks like a 0/1 label"),
        ("query,product,label\na,red shoes,1\nb,a hat,0", {}, "text_pair: product"),
        ("", {}, "the file is empty"),
        ("text,text_pair,score\n", {}, "has no rows"),
        (b"PK\x03\x04\0\0", {}, "not an xlsx workbook"),
        (b"\xd0\xcf\x11\xe0\0", {}, "UTF-8 CSV, JSON Lines or xlsx"),
        pytest.param(workbook(a=CELLS_OF_ROWS, b=[["x"]]), {}, "several sheets hold rows: a, b", id="sheets"),
        pytest.param(workbook(a=[*CELLS_OF_ROWS, [], ["#N/A", "b", 1]]), {}, "data.csv:6: the text (col", id="N/A"),
        (table(lineterminator=",\n") + "a,b,1,2,\n", {}, "data.csv:6: the row has 4 cells, not 3"),
        pytest.param(table() + "a," + "b" * 10_000_001 + ",1", {}, "has over 10,000,000 characters", id="long"),
        (gzip.compress(table().encode(), mtime=0)[:-9], {}, "the gzip file is cut short"),
        (None, {}, "no such file"),
    ],
)
def test_doubtful_data_is_refused_with_its_line(content, keys, expected):
    with pytest.raises(InputError) as caught:
        read(content, **keys)
    assert expected in str(caught.value)


def test_a_label_beside_anchor_and_positive_is_not_ignored():
    assert read("anchor,positive,label\na,b,1\nc,d,false").splits["train"]["label"].to_pylist() == [1, 0]


def test_classes_that_differ_in_case_are_merged_with_a_notice():
    data = read("text,label\na,Spam\nb,spam \nc,Spam\nd,ham")
    assert data.splits["train"]["label"].to_pylist() == ["Spam", "Spam", "Spam", "ham"]
    assert "'spam ' as 'Spam'" in data.notices[0]


CELLS = st.text('ab ,;"\n|é', min_size=1, max_size=8).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(pairs, separator):
    text = table([dict(zip("xy", pair, strict=True)) for pair in pairs], "xy", delimiter=separator)
    found = read_delimited(text, "file", ReadOptions(lambda cell: cell in ("x", "y")))
    assert list(zip(found.text(0).to_pylist(), found.text(1).to_pylist(), strict=True)) == pairs


@pytest.mark.parametrize(
    ("name", "columns", "count"),
    [
        ("stsb/train.csv", {"text": 0, "text_pair": 1, "score": 2}, 5749),
        ("stsb/dev.csv", {"text": 0, "text_pair": 1, "score": 2}, 1500),
        ("stsb/test.csv", {"text": 0, "text_pair": 1, "score": 2}, 1379),
        ("banking77/train.csv", {}, 10_003),
        ("banking77/test.csv", {}, 3080),
        ("sick/SICK_trial.txt", {}, 500),
        ("sick/SICK_train.txt", {}, 4500),
        ("sick/SICK_test_annotated.txt", {}, 4927),
    ],
)
def test_public_data_reads_as_published(real_data, name, columns, count):
    assert len(read(None, str(real_data / name), columns=columns).splits["train"]) == count


def test_a_column_can_be_declared_no_label():
    assert read("query,passage,label\na,b,1\nc,d,0", columns={"label": None}).shapes["train"].roles == (
        "anchor",
        "positive",
    )


def test_half_a_character_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"data\.jsonl:2: the text holds half of a character"):
        read('{"anchor": "a", "positive": "b"}\n{"anchor": "cut \\ud83d", "positive": "c"}', "data.jsonl")


def test_splits_that_are_the_same_get_a_notice():
    assert read(table()).notices == [
        "The validation split holds the same rows as the train split, so its scores are optimistic."
    ]


def test_each_split_may_have_its_own_sheet():
    data = read(workbook(a=CELLS_OF_ROWS[:3], b=CELLS_OF_ROWS), "b.xlsx", sheet={"train": "a", "validation": "b"})
    assert [split.to_pylist() for split in data.splits.values()] == [ROWS[:2], ROWS]


def test_a_folder_saved_by_datasets_gives_its_splits_and_the_names_of_its_classes():
    import datasets

    rows = tiny.rows("classes")
    whole = datasets.Dataset.from_list(rows).class_encode_column("label")
    datasets.DatasetDict(train=whole, dev=whole.select(range(9, 0, -1))).save_to_disk("both", num_shards={"train": 3})
    assert [split.to_pylist() for split in read(None, "both").splits.values()] == [[rows[0], *rows[10:]], rows[9:0:-1]]
    whole.map(lambda row, at: {"label": -1 if at == 4 else row["label"]}, with_indices=True).save_to_disk("one")
    with pytest.raises(InputError, match=r"one: row 5: the label \(column label\) is blank"):
        read(None, "one")


GOOD = [json.dumps(row) for row in ROWS * 2]
FAULTY = {
    "d.csv": (table(ROWS * 2) + "a,,1\nshort\na,b,many\n", [10, 11, 12]),
    "d.tsv": (table(ROWS[:2] * 3, delimiter="\t") + "a\t \t1\nshort\na\tb\tmany\n", [8, 9, 10]),
    "d.jsonl": ("\n".join([*GOOD, '{"text": "a"}', "{cut", GOOD[0][:-1] + ', "text": "b"}']), [7, 8, 9]),
    "d.json": ("[\n" + ",\n".join([*GOOD, '{"text": "a"}', "7", "[]"]) + "\n]", [" row 7", " row 8", " row 9"]),
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[\n{"text": "a"}\n{"text": "b"}\n]', "d.json:3: not valid JSON: Expecting ','"),
        ('[\n{"text": "a"},\n{"text": "b', "d.json:3: not valid JSON: Unterminated string"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "d.json:2: more follows the array"),
        ('[\n{"text": "a", "text": "b"}]', "the key text twice, the second time with 'b'"),
    ],
)
def test_a_broken_json_array_is_refused_with_its_place(text, expected):
    with pytest.raises(InputError, match=expected):
        read(text, "d.json")


@pytest.mark.parametrize("name", FAULTY)
def test_faulty_rows_are_reported_together_or_skipped_and_counted(name):
    content, lines = FAULTY[name]
    with pytest.raises(InputError, match="skip_bad_rows") as caught:
        read(content, name)
    assert [problem.place for problem in caught.value.problems[:3]] == [f"{name}:{n}" for n in lines]
    data = read(content, name, skip_bad_rows=True)
    assert data.splits["train"].to_pylist() == (ROWS[:2] * 3 if name == "d.tsv" else ROWS * 2)
    assert data.skipped == {"train": 3, "validation": 3}
    assert "Skipped 3 of 9 rows" in str(data.notices[0])


def test_most_of_a_file_is_never_skipped():
    with pytest.raises(InputError, match="most rows have errors"):
        read(table() + "a,,1\n" * 4, skip_bad_rows=True)


def test_a_title_above_a_header_of_unknown_names_is_not_a_row():
    content = "Survey 2020\n\nleft,right,gold\n" + table().partition("\n")[2]
    assert read(content, columns={"text": 0, "text_pair": 1, "score": 2}).splits["train"].to_pylist() == ROWS


def test_rows_are_gathered_across_chunks(monkeypatch):
    monkeypatch.setattr("hptune.data.table.CHUNK", 2)
    monkeypatch.setattr("hptune.data.grid.CHUNK", 2)
    late = "\n".join(json.dumps({**row, **({"note": ["x"]} if at > 3 else {})}) for at, row in enumerate(ROWS * 2))
    assert read(late, "d.jsonl").splits["train"].to_pylist() == read(table(ROWS * 2)).splits["train"].to_pylist()


TEXTS = st.text('ab ,;"\n|é0.\t', min_size=1, max_size=8).filter(str.strip) | st.sampled_from(
    ["007", "NA", "1e5", "null"]
)


@given(
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=6),
    st.sampled_from([",", ";", "\t", "jsonl", "json", "xlsx"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.booleans(),
)
def test_any_rows_come_back_from_any_way_of_saving_them(
    tmp_path_factory, pairs, form, encoding, ending, titled, packed
):
    # Such a cell cannot be told from two rows with bare quotes.
    assume(form != "\t" or not any({"\t", "\n"} <= set(cell) for pair in pairs for cell in pair))
    records = [dict(zip("xy", pair, strict=True)) for pair in pairs]
    if form == "xlsx":
        content = workbook(a=[*[["A title"], []] * titled, ["x", "y"], *pairs])
    elif "json" in form:
        text = json.dumps(records, indent=1) if form == "json" else "\n".join(map(json.dumps, records))
        content = text.replace("\n", ending).encode(encoding)
    else:
        text = "A title\n\n" * titled + table(records, "xy", delimiter=form)
        content = text.replace("\n", ending).encode(encoding)
    (file := tmp_path_factory.getbasetemp() / "saved").write_bytes(gzip.compress(content) if packed else content)
    # A few random letters are no language that a code page could be told by.
    code_page = encoding if encoding == "cp1252" else None
    found = read_table(str(file), Path(), ReadOptions(lambda cell: cell in ("x", "y"), encoding=code_page))
    assert (list(zip(found.text(0).to_pylist(), found.text(1).to_pylist(), strict=True)), found.unread) == (pairs, [])


SURVEY = "".join(f"an answer of quite a few words {n},{n % 2}\n" for n in range(30))


def test_a_long_header_is_no_row():
    columns = {"text": 0, "label": 1}
    assert len(read(f"Your comment (in your split words),label\n{SURVEY}", columns=columns).splits["train"]) == 30
    with pytest.raises(InputError, match="cannot tell whether this row"):
        read(f"What did you think of it?,Rating\n{SURVEY}", columns=columns)


def test_a_comma_in_a_cell_does_not_hide_in_a_spare_column():
    with pytest.raises(InputError, match=r"data\.csv:4: the row has 3 cells, not 2"):
        read("label,text,,\na,fine,,\nb,good,,\nb,well, it was awful,\n")


def test_a_sheet_may_start_anywhere():
    rows = [[], [None, "My title"], [], [None, "left", "right", "gold"], *([None, *row] for row in CELLS_OF_ROWS[1:])]
    assert read(workbook(a=rows), columns={"text": 0, "text_pair": 1, "score": 2}).splits["train"].to_pylist() == ROWS


def test_a_class_of_one_row_among_full_ones_gets_a_notice():
    Path("d.csv").write_text(f"text,label\nthe comment,its rating\n{SURVEY}")
    notices = tiny.prepare({"task": "classification", "data": "d.csv"})[1].notices
    assert notices == ["d.csv:2: no other row has the class 'its rating'. Check the row."]
