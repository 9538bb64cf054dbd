"""Training speed on a GPU against the stock trainers, each as a whole process. It needs no network and no data.

    python -m benchmarks.gpu [WORKLOAD ...] [--rounds 1]

The models are real architectures with random weights, and the texts are random words with lengths like real ones. Both
sides use the device's fastest precision. Without a GPU it runs on the CPU, on far fewer rows.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import transformers

from benchmarks.processes import measure
from benchmarks.random_models import write_model, write_rows
from hptune.training.devices import device_name
from hptune.training.hardware import Hardware

CPU_SHARE = 1 / 800


class Workload(NamedTuple):
    task: str
    metric: str
    config: dict[str, Any]
    words: dict[str, int]
    """The median length of each text."""
    rows: int
    params: dict[str, Any]


MINILM = {"model_type": "bert", "hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
WORKLOADS = {
    "pairs": Workload(
        "embedding",
        "ndcg@10",
        MINILM,
        {"anchor": 12, "positive": 60},
        80_000,
        {"batch_size": 64, "loss": "MultipleNegativesRankingLoss"},
    ),
    "classes": Workload(
        "classification", "accuracy", {"model_type": "bert"}, {"text": 50}, 80_000, {"batch_size": 64, "head": "random"}
    ),
    "completions": Workload(
        "causal_lm", "loss", {"model_type": "gpt2"}, {"source": 40, "target": 60}, 20_000, {"batch_size": 16}
    ),
}


def write_study(folder: Path, workload: Workload, hardware: Hardware) -> dict[str, Any]:
    rows = int(workload.rows * (CPU_SHARE if hardware.device.type == "cpu" else 1))
    sizes, generator = {"train": rows, "validation": max(20, rows // 40)}, np.random.default_rng(0)
    model = write_model(folder / "model", workload.config)
    classes = 10 if workload.task == "classification" else 0
    return {
        "task": workload.task,
        "data": {
            split: write_rows(folder / f"{split}.jsonl", workload.words, size, generator, classes)
            for split, size in sizes.items()
        },
        "params": {"model": model, "epochs": 1, "lr": 2e-5, "warmup_ratio": 0.1, **workload.params},
        "metric": workload.metric,
        "search": {"trials": 1, "pruner": "none", "seed": 0},
        "precision": hardware.precision,
        "device": hardware.device.type,
    }


def seconds(side: str, study: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return measure(side, study, folder)["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=1)
    options, hardware = parser.parse_args(), Hardware.resolve("auto", "auto")
    transformers.logging.disable_progress_bar()
    print(f"On {device_name(hardware.device)}, in {hardware.precision}.")
    for name in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            study = write_study(Path(folder), WORKLOADS[name], hardware)
            rounds = [(seconds("stock", study), seconds("hptune", study)) for _ in range(options.rounds)]
        stock, ours = map(median, zip(*rounds, strict=True))
        print(f"{name:12} stock {stock:4.0f} s  hptune {ours:4.0f} s  {stock / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
