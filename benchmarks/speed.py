"""One STS-B trial through `hptune run` and through the stock trainer, in turns, each as a whole process.

    HPTUNE_DATA=/path/to/data python benchmarks/speed.py [--precision fp32 bf16] [--rounds 3] [--rows 5749]

Both sides get the same rows, settings, threads and evaluations. Run it on an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARAMS = {
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "loss": "CosineSimilarityLoss",
    "epochs": 1,
    "batch_size": 32,
    "lr": 2e-5,
    "warmup_ratio": 0.1,
}


def timed(command: list[str], folder: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def measure(side: str, data: Path, rows: int, precision: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        lines = (data / "train.csv").read_text(encoding="utf-8").splitlines(keepends=True)
        # Evenly spaced, because the file is ordered by genre and the genres differ in length.
        chosen = [lines[index * len(lines) // rows] for index in range(min(rows, len(lines)))]
        Path(folder, "train.csv").write_text("".join(chosen), encoding="utf-8")
        splits = {"train": "train.csv", "validation": str(data / "dev.csv")}
        roles = {"columns": {"text": 0, "text_pair": 1, "score": 2}, "score_range": [0, 5]}
        study = {"task": "embedding", "data": splits | roles, "params": PARAMS, "precision": precision, "device": "cpu"}
        Path(folder, "study.json").write_text(json.dumps(study))
        if side == "stock":
            process, _ = timed([str(Path(__file__).with_name("stock_search.py").absolute()), "study.json"], folder)
            result = json.loads(Path(folder, "result.json").read_text())
        else:
            process, _ = timed(["-m", "hptune", "run", "study.json"], folder)
            (result,) = json.loads(timed(["-m", "hptune", "trials", "study.json", "--json"], folder)[1])
    return {"trial": result["seconds"], "process": process, "spearman": result["value"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", nargs="+", default=["bf16", "fp32"], choices=["bf16", "fp32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=5749)
    options = parser.parse_args()
    if "HPTUNE_DATA" not in os.environ:
        sys.exit("Set HPTUNE_DATA to the folder that holds stsb/.")
    data = Path(os.environ["HPTUNE_DATA"], "stsb").absolute()
    for precision in options.precision:
        results: dict[str, list[dict[str, float]]] = {"stock": [], "hptune": []}
        for _ in range(options.rounds):
            for side, own in results.items():
                own.append(measure(side, data, options.rows, precision))
                print(precision, side, {key: round(value, 4) for key, value in own[-1].items()}, file=sys.stderr)
        stock, ours = ({key: statistics.median(run[key] for run in own) for key in own[0]} for own in results.values())
        for key in ("trial", "process"):
            print(
                f"{precision} {key}: stock {stock[key]:.1f} s, hptune {ours[key]:.1f} s, {stock[key] / ours[key]:.2f}x"
            )
        print(f"{precision} spearman: stock {stock['spearman']:.4f}, hptune {ours['spearman']:.4f}")


if __name__ == "__main__":
    main()
