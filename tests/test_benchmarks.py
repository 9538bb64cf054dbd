"""The benchmarks take too long to run here, but each must at least start."""

import runpy
import sys
from pathlib import Path

import pytest

from benchmarks.quality import records, report
from benchmarks.quality.peers import longest_leaders
from benchmarks.quality.sets import SETS

BENCHMARKS = (
    "chaos",
    "cost",
    "gpu",
    "memory",
    "predict",
    "promotion",
    "quality",
    "replay",
    "scale",
    "search",
    "speed",
    "time_left",
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_starts(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    assert (ended.value.code, "usage:" in capsys.readouterr().out) == (0, True)


def test_a_peers_curve_keeps_its_result_and_the_models_that_led_longest():
    models = [(10, "a"), (50, "b"), (55, "c"), (200, "d"), (210, "e")]
    assert longest_leaders(models) == [(10, "a"), (55, "c"), (210, "e")]
    assert longest_leaders(models[:1]) == [(10, "a")]


@pytest.mark.parametrize("page", ["README.md", "docs/reference/performance.md"])
def test_the_headline_is_what_the_records_give_without_cranfield(page):
    results = {name: {method: records.load(name, method) for method in ("hptune", "optuna")} for name in SETS}
    headline = report.summary(results)
    assert headline in " ".join((Path(__file__).parents[1] / page).read_text().split())
    del results["cranfield"]
    assert report.summary(results) == headline
