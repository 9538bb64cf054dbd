import pytest

from hptune import InputError
from tests import tiny


def splits(records, **keys):
    data = tiny.prepare({"task": "embedding", "data": {"train": tiny.write_csv("t.csv", records), **keys}})[1]
    return {name: rows.to_pylist() for name, rows in data.splits.items()}


def beir(folder, **keys):
    return tiny.prepare({"task": "embedding", "data": {"beir": folder, **keys}})[1]


def test_validation_is_a_seeded_share_of_train():
    records = tiny.rows("scored", 400)
    made = splits(records)
    assert (len(made["train"]), len(made["validation"])) == (267, 133)
    assert sorted(map(str, made["train"] + made["validation"])) == sorted(map(str, records))
    assert splits(records) == made != splits(records, seed=1)


def test_all_rows_of_an_anchor_stay_on_one_side():
    made = splits([{"anchor": f"q{n % 40}", "positive": f"d{n}"} for n in range(200)])
    assert {row["anchor"] for row in made["train"]}.isdisjoint(row["anchor"] for row in made["validation"])


def test_every_class_is_on_both_sides():
    made = splits([{"text": f"t{n}", "label": f"c{n // 10}"} for n in range(200)])
    assert len({row["label"] for row in made["validation"]}) == len({row["label"] for row in made["train"]}) == 20


def test_max_rows_samples_the_whole_file_and_leaves_validation_alone():
    records = [{"text": f"t{n}", "label": f"c{n // 100}"} for n in range(400)]
    made = splits(records, max_rows={"train": 50})
    assert len(made["train"]) == 50
    assert len({row["label"] for row in made["train"]}) == 4
    assert made["validation"] == splits(records)["validation"]


DOCUMENTS = {"d1": "one", "d2": "two", "d3": " ", "d4": "four"}
QUERIES = {"q1": "first", "q2": "second", "q3": "third"}


def test_a_judgement_of_zero_and_an_empty_document_give_no_positive():
    train = [("q1", "d1", 2), ("q1", "d2", 0), ("q1", "d3", 1), ("q2", "d2", 1), ("q2", "d2", 1)]
    data = beir(tiny.write_beir("set", DOCUMENTS, QUERIES, {"train": train, "dev": [("q3", "d4", 1)]}))
    assert data.splits["train"].select(["anchor", "positive"]).to_pydict() == {
        "anchor": ["first", "second"],
        "positive": ["one", "two"],
    }
    assert data.corpus["id"].to_pylist() == ["d1", "d2", "d4"]
    assert "skipped 1 empty documents, and 1 relevant judgements" in data.notices[0]


def test_a_judgement_of_an_unknown_document_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"train.tsv:3: no _id in corpus.jsonl is d9"):
        beir(tiny.write_beir("set", DOCUMENTS, QUERIES, {"train": [("q1", "d1", 1), ("q2", "d9", 1)]}))


def test_cranfield_reads_as_published(real_data):
    data = beir(str(real_data / "cranfield"))
    assert len(data.corpus) == 1398
    assert sum(len(set(rows["query_id"].to_pylist())) for rows in data.splits.values()) == 225
