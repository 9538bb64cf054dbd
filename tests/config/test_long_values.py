from pathlib import Path

import pytest

from hptune import InputError
from tests import tiny

ROWS = [{"text": f"the review number {number}", "label": number % 2} for number in range(20_000)]
LONG = "x" * 200_000


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"data": {"train": "d.csv", "template": ROWS}}, "data.template should be a valid string, not [{"),
        ({"params": {"lr": LONG}}, "params.lr should be a number"),
        ({"params": {"lr": list(range(20_000))}}, "params.lr should be one value"),
        ({"params": {"freeze": {"value": ROWS}}}, "params.freeze should be"),
        ({"params": {"scheduler": LONG}}, "Use one of: constant"),
        ({"extra_metrics": [[number] for number in range(500)]}, "more."),
        ({LONG: 1}, "is not a key of a study file"),
        ({"data": {"train": "d.csv", "columns": {"text": LONG}}}, "Use one of: text, label."),
        ({"data": "wide.csv"}, "The roles that go together"),
    ],
)
def test_an_error_about_a_long_value_is_short_and_keeps_its_advice(keys, expected):
    Path("d.csv").write_text("text,label\n" + "a,x\nb,y\n" * 5)
    Path("wide.csv").write_text(",".join(f"c{at}" for at in range(5000)) + "\n" + ",".join(["1"] * 5000))
    with pytest.raises(InputError) as caught:
        tiny.prepare({"task": "classification", "data": "d.csv", **keys})
    assert expected in str(caught.value)
    assert len(str(caught.value)) < 5000


def test_a_notice_about_a_long_label_is_short():
    Path("d.csv").write_text(
        "text,label\n" + "".join(f"a{at},{LONG}\nb{at},{LONG.upper()}\nc{at},y\n" for at in range(3))
    )
    notices = tiny.prepare({"task": "classification", "data": "d.csv"})[1].notices
    assert "are merged" in notices[0]
    assert len(notices[0]) < 500
