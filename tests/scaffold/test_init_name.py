import re
from pathlib import Path

import pytest

from hptune.scaffold.draft import Draft
from tests import tiny


def test_two_studies_of_one_file_have_names_of_their_own(tiny_model, monkeypatch):
    suffixes = iter(["1e10", "00ff"])
    monkeypatch.setattr("hptune.scaffold.draft.token_hex", lambda _: next(suffixes))
    file, names = tiny.write_csv("support tickets.csv", tiny.rows("classes", 60)), []
    for folder in ("ann", "bob"):
        tiny.invoke("init", file, "--to", Path(folder, "study.yaml"), "--model", tiny_model)
        names.append(tiny.prepare(f"{folder}/study.yaml")[0].spec.name)
    assert names == ["support-tickets-1e10", "support-tickets-00ff"]


@pytest.mark.parametrize(
    ("source", "start"), [("a/scifact/", "scifact"), ("b\\отзывы.csv.gz", "отзывы"), ("..", "study"), ("${X}.csv", "X")]
)
def test_a_name_suits_a_folder(source, start):
    (draft := Draft()).name_after(source)
    assert re.fullmatch(f"{start}-[0-9a-f]{{4}}", draft.values["name"])
