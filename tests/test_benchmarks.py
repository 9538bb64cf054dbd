"""The benchmarks take too long to run here, but each must at least start."""

import runpy
import sys

import pytest

from benchmarks.quality.peers import longest_leaders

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
