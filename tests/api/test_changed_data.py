"""No command takes other rows for a study's own."""

import json
from pathlib import Path

import pytest

import hptune
from tests import tiny

pytestmark = pytest.mark.usefixtures("warm_child")


def test_a_study_is_scored_on_its_own_rows_or_on_rows_that_the_user_names(tiny_model):
    rows, test = tiny.rows("classes", 60), tiny.rows("classes", 20, seed=1)
    values = tiny.study(tiny_model, "classes", {"head": "probe", "epochs": 0}, task="classification")
    data = {"train": tiny.write_csv("rows.csv", rows), "test": tiny.write_csv("test.csv", test)}
    result = hptune.run(file := tiny.save({**values, "data": data, "search": {"trials": 1}}), progress=False)
    before = {split: tiny.cli_json("evaluate", file, "--split", split) for split in ("validation", "test")}
    untuned = result.predict(["a1 b2", "c3"], weights="pretrained")

    more = [*tiny.rows("classes", 60, seed=2), *({"text": f"f{n} f1", "label": "new"} for n in range(8))]
    tiny.write_csv("rows.csv", rows + more)
    tiny.write_csv("test.csv", test + more[:10])
    for split, scored in before.items():
        done = tiny.invoke("evaluate", file, "--split", split, "--json")
        assert json.loads(done.stdout) == scored and "The data has changed" in done.stderr
    assert hptune.load(file).predict(["a1 b2", "c3"], weights="pretrained") == untuned
    assert "There is no error analysis" not in tiny.invoke("report", file).stderr

    named = tiny.cli_json("evaluate", file, "--split", "test", "--set", "data.test=test.csv")
    assert Path(named["other_rows"]).name == "test.csv" and named["analysis"]["examples"] == 30
    assert before["test"]["other_rows"] is None

    tiny.write_csv("rows.csv", more + rows)
    tiny.write_csv("test.csv", test[1:])
    for flags in ([], ["--split", "test"], ["--weights", "pretrained"], ["--weights", result.best.model]):
        assert "the data has changed" in tiny.invoke("evaluate", file, *flags, status=2).stderr
    with pytest.raises(hptune.InputError, match="the data has changed"):
        result.evaluate()
    for command in (
        ["train", file, "--trial", 0],
        ["confirm", file],
        ["predict", file, "test.csv", "--weights", "pretrained"],
    ):
        assert "data.train was" in tiny.invoke(*command, status=2).stderr
    assert "There is no error analysis" in tiny.invoke("report", file).stderr
    assert "not comparable" in tiny.invoke("train", file).stderr
