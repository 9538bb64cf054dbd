import pytest

from hptune.core.fingerprint import fingerprint

CELL = """
import functools
import numpy as np
import pandas as pd

SCALE, NAMES, UNUSED = 2, {"a", "b"}, "unused"
weights, frame = np.arange(3), pd.DataFrame({"text": ["one", "two"]})

class Net:
    def forward(self, inputs):
        return inputs + 10

def helper(x, offset=100):
    return helper(x - 1) if x else [SCALE * offset for _ in NAMES]

def objective(params, power):
    return Net().forward(helper(params)) ** power @ weights, frame

given = functools.partial(objective, power=5)
"""


def defined(cell, file="cell-1"):
    exec(compile(cell, file, "exec"), variables := {"__name__": "__main__"})
    return variables["given"]


def test_a_cell_that_runs_again_elsewhere_gives_the_same_fingerprint():
    moved = "# A comment.\n\n" + CELL.replace('"unused"', '"other"').replace('{"a", "b"}', '{"b", "a"}')
    assert fingerprint(defined(moved, "cell-2")) == fingerprint(defined(CELL))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 2,", "= 3,"),
        ('"b"}', '"c"}'),
        ("arange(3)", "arange(1, 4)"),
        ('"two"', '"three"'),
        ("+ 10", "- 10"),
        ("offset=100", "offset=101"),
        ("power=5", "power=6"),
    ],
)
def test_a_change_to_anything_that_the_function_uses_changes_its_fingerprint(old, new):
    assert fingerprint(defined(CELL.replace(old, new))) != fingerprint(defined(CELL))


def test_an_imported_function_counts_by_its_file(tmp_path, monkeypatch):
    (tmp_path / "fingerprinted.py").write_text("def objective(params): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    from fingerprinted import objective

    before = fingerprint(objective)
    (tmp_path / "fingerprinted.py").write_text("def objective(params): return 2")
    assert fingerprint(objective) != before
