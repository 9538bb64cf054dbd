"""Measures a run's speed and memory from one evaluation to the next."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


class Meter:
    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, psutil.Process()
        self._reset()

    def _reset(self) -> None:
        self._seconds: dict[str, float] = dict.fromkeys(("step", "data", "evaluation"), 0.0)
        self._counts: Counter[str] = Counter()
        self._memory = 0
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[what] += time.perf_counter() - start

    def count(self, rows: int, tokens: int) -> None:
        """Once for each optimizer step. Freed blocks stay with the process, so its size then shows the step's peak."""
        self._counts.update(steps=1, rows=rows, tokens=tokens)
        self._memory = max(self._memory, self._process.memory_info().rss)

    def read(self) -> dict[str, float]:
        seconds, counts = self._seconds, self._counts
        memory = max(self._memory, self._process.memory_info().rss)
        usage = {
            "evaluation_time": seconds["evaluation"],
            "peak_memory": torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else memory,
        }
        if counts["steps"]:
            usage |= {f"{what}_time": seconds[what] / counts["steps"] for what in ("step", "data")}
            usage |= {
                f"{unit}_per_second": counts[unit] / seconds["step"] for unit in ("rows", "tokens") if counts[unit]
            }
        self._reset()
        return usage
