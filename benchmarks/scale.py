"""What ten times the rows cost: reading, tokenizing, planning three epochs, and the first steps of training.

    HPTUNE_DATA=/path/to/data python -m benchmarks.scale [--rows 100000 1000000]

The rows are STS-B pairs, made distinct by a number, with five positives for each anchor. Each size has its own process.
"""

import argparse
import csv
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import workloads


def write(path, count):
    pairs = workloads.scored(train=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["anchor", "positive"])
        for at in range(count):
            row = pairs[at // 5 % len(pairs)]
            writer.writerow([f"{row['text']} {at // 5}", f"{row['text_pair']} {at}"])


def measure(path):
    from hptune.api.target import Target
    from hptune.tasks.embedding.task import EmbeddingTask
    from hptune.tasks.protocol import Recipe

    result, objects, start = {}, sys.getallocatedblocks(), time.perf_counter()

    def note(stage):
        nonlocal start
        result[stage], start = f"{time.perf_counter() - start:.1f} s", time.perf_counter()

    study, data = Target.of({"task": "embedding", "data": {"train": path}}).prepare()
    note("reading and splitting")
    run = EmbeddingTask(study, data).start(Recipe(study.space.defaults(), 0))
    note("loading the model and planning")
    next(events := run.events())
    note("tokenizing and one step")
    list(itertools.islice(events, 5))
    note("five more steps")
    result["peak memory"] = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB"
    return result | {"Python objects added": f"{sys.getallocatedblocks() - objects:,}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--file", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.file:
        print(json.dumps(measure(options.file), indent=1))
        return
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "pairs.csv"), count)
            print(f"{count:,} rows, {path.stat().st_size >> 20} MiB", flush=True)
            subprocess.run([sys.executable, "-m", "benchmarks.scale", "--file", path], check=True)


if __name__ == "__main__":
    main()
