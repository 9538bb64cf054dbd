"""What more rows and more epochs cost before and in the first steps of training, in CPU time.

    HPTUNE_DATA=/path/to/data python -m benchmarks.scale [--rows 100000 1000000] [--epochs 3 25]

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
        for number in range(count):
            row = pairs[number // 5 % len(pairs)]
            writer.writerow([f"{row['text']} {number // 5}", f"{row['text_pair']} {number}"])


def measure(path, epochs):
    from hptune.core.protocols import RunConfig
    from hptune.study.open import Target
    from hptune.tasks.embedding.task import EmbeddingTask

    result, objects, start = {}, sys.getallocatedblocks(), time.process_time()

    def end_stage(stage):
        nonlocal start
        result[stage], start = f"{time.process_time() - start:.1f} s", time.process_time()

    study, data = Target.of(
        {"task": "embedding", "data": {"train": path}, "params": {"model": workloads.MINILM}}
    ).open()
    end_stage("reading and splitting")
    trial_start = time.process_time()
    run = EmbeddingTask(study, data).start(RunConfig({**study.space.defaults(), "epochs": epochs}, 0))
    end_stage("loading the model and planning")
    next(events := run.events())
    end_stage("tokenizing and one step")
    result["from the start of the trial to its first step"] = f"{time.process_time() - trial_start:.1f} s"
    list(itertools.islice(events, 5))
    end_stage("five more steps")
    result["peak memory"] = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB"
    return result | {"Python objects added": f"{sys.getallocatedblocks() - objects:,}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--epochs", type=int, nargs="+", default=[3, 25])
    parser.add_argument("--file", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.file:
        print(json.dumps(measure(options.file, options.epochs[0]), indent=1))
        return
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "pairs.csv"), count)
            for epochs in options.epochs:
                print(f"{count:,} rows, {path.stat().st_size >> 20} MiB, {epochs} epochs", flush=True)
                command = [sys.executable, "-m", "benchmarks.scale", "--file", path, "--epochs", str(epochs)]
                subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
