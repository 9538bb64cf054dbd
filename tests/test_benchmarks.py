"""The benchmarks take too long to run here, but a rename in hptune must not leave one unable to start."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = ("chaos", "cost", "predict", "promotion", "quality", "replay", "scale", "search", "speed", "time_left")


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_starts(name):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--help"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "usage:" in result.stdout
