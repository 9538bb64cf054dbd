"""The benchmarks take too long to run here, but each must at least start."""

import runpy
import sys

import pytest

BENCHMARKS = (
    "chaos",
    "cost",
    "gpu",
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
