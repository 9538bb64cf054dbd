"""The same studies through `hptune run` and through the stock trainers, in turns, each as a whole process.

    HPTUNE_DATA=/path/to/data python -m benchmarks.speed [WORKLOAD ...] [--rounds 3] [--record FILE]

Both sides get the same rows, settings, threads and evaluations, and each round has its own seed. After a classifier's
trials, hptune also fits a linear probe as a baseline, and that time counts. Run it on an idle machine. With --record,
finished runs are saved in that file and are not made again, so use one file for one version of the code.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import workloads
from benchmarks.processes import measure
from hptune.core.protocols import RunConfig
from hptune.core.user_code import load_object
from hptune.study.open import Target
from hptune.training.hardware import Hardware

SIDES = ("stock", "hptune", "grouped")


def peak_rate(precision):
    """The best FLOP/s of a large product, by the quicker library."""
    matrix, times = torch.randn(2048, 2048).to(torch.bfloat16 if precision == "bf16" else torch.float32), []
    for onednn in (False, True) * 6:
        with Hardware.resolve("cpu", "fp32", onednn).computing(training=False):
            start = time.perf_counter()
            torch.nn.functional.linear(matrix, matrix, None)
            times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def flops_per_token(study):
    """Counted over a few steps, after the first has filled any cache."""
    prepared, data = Target.of(study).open()
    task = load_object(prepared.task.implementation, None)(prepared, data)
    run = task.start(RunConfig(prepared.space.defaults(), 0, {"onednn": False}))
    next(events := run.events())
    with FlopCounterMode(display=False) as counter:
        steps = list(itertools.islice(events, 3))
    batches = [rows for step in steps for rows in run.plan.batches(step.number - 1)]
    return counter.get_total_flops() / sum(run.learner.load(rows).tokens for rows in batches)


def one_run(workload, precision, seed, side):
    with tempfile.TemporaryDirectory() as folder:
        study = workloads.study(workload, folder, precision, seed)
        result = measure(side, study, folder)
        trials = result.pop("trials")
        result["score"] = (min if study["metric"] == "loss" else max)(trial["value"] for trial in trials)
        if side == "hptune":
            rate = median(trial["usage"]["tokens_per_second"] for trial in trials) * flops_per_token(study)
            result |= {"gflops": rate / 1e9, "peak_gflops": peak_rate(precision) / 1e9}
            result["after_trials"] = result["seconds"] - max(trial["ended"] for trial in trials)
    return result


def report(runs, workload, precisions):
    def measured(side, key, precision):
        wanted = (workload, precision, side)
        return [run[key] for (name, dtype, _, trainer), run in runs.items() if (name, dtype, trainer) == wanted]

    def ratio(side, theirs, ours):
        return median(
            a / b for a, b in zip(measured(side, "seconds", theirs), measured("hptune", "seconds", ours), strict=False)
        )

    print(f"\n{workload}")
    for precision in precisions:
        for side in SIDES:
            seconds, memory = (median(measured(side, key, precision)) for key in ("seconds", "memory"))
            scores = " ".join(f"{score:.4f}" for score in measured(side, "score", precision))
            if side == "hptune":
                rate, peak = (median(measured(side, key, precision)) for key in ("gflops", "peak_gflops"))
                verdict = f"steps run at {rate:.0f} of {peak:.0f} GFLOP/s ({rate / peak:.0%})"
                verdict += f", and it ends {median(measured(side, 'after_trials', precision)):.0f} s after its trials"
            else:
                verdict = f"hptune is {ratio(side, precision, precision):.2f}x as fast"
            print(f"  {precision} {side:8}{seconds:6.0f} s {memory:6.0f} MiB  score {scores}  {verdict}")
    if {"fp32", auto := Hardware.resolve("cpu", "auto").precision} <= set(precisions):
        print(f"  defaults (stock fp32, hptune {auto}): {ratio('stock', 'fp32', auto):.2f}x")


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    supported = sorted({"fp32", Hardware.resolve("cpu", "auto").precision})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(workloads.WORKLOADS))
    parser.add_argument("--precision", nargs="+", default=supported, choices=["bf16", "fp32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--record", type=Path)
    options = parser.parse_args()
    if "bf16" not in supported:
        print("This CPU has no bf16 instructions, so bf16 is measured only if asked for.")
    lines = options.record.read_text().splitlines() if options.record and options.record.exists() else []
    runs = {tuple(key): run for key, run in map(json.loads, lines)}
    for workload in options.workloads or workloads.WORKLOADS:
        for key in itertools.product([workload], options.precision, range(options.rounds), SIDES):
            if key not in runs:
                runs[key] = one_run(*key)
                if options.record:
                    with options.record.open("a") as file:
                        print(json.dumps([key, runs[key]]), file=file)
        report(runs, workload, options.precision)


if __name__ == "__main__":
    main()
