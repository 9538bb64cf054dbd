"""A whole default search on STS-B against the stock search: how soon does each finish a model with the same score?

    HPTUNE_DATA=/path/to/data python -m benchmarks.search [--rows 5749] [--validation 1500] [--seed 0]

hptune runs a study file with no `params` and no `search`. The stock side has the same space and the same first trial,
with Optuna's default sampler and pruner. Each has its default precision, which for the stock side is fp32.
The mark is the lower of the searches' best scores.
"""

import argparse
import tempfile

from benchmarks import workloads
from benchmarks.processes import measure
from hptune.study.open import Target

SIDES = {"hptune": ("hptune",), "hptune --workers 2": ("hptune", "--workers", "2"), "stock": ("stock",)}


def written_out(study):
    prepared, _ = Target.of(study).open()
    defaults = prepared.space.defaults()
    written = {branch.name: branch.as_written() for branch in prepared.space.branches}
    params = {n: own | {"default": defaults[n]} if isinstance(own, dict) else own for n, own in written.items()}
    search = {"trials": prepared.spec.search.trials, **study["search"]}
    return {**study, "params": params, "metric": prepared.metric.name, "search": search}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=5749)
    parser.add_argument("--validation", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    options, results = parser.parse_args(), {}
    for name, (side, *flags) in SIDES.items():
        with tempfile.TemporaryDirectory() as folder:
            data = workloads.write_rows(folder, workloads.scored, options.rows, options.validation)
            study = {
                "task": "embedding",
                "data": data,
                "params": {"model": workloads.MINILM},
                "search": {"seed": options.seed},
            }
            study = written_out(study) | {"precision": "fp32"} if side == "stock" else study
            results[name] = result = measure(side, study, folder, *flags)
        ends = ", ".join(f"{trial['value']:.4f} at {trial['ended']:.0f} s" for trial in result["trials"])
        print(f"{name}: {result['seconds']:.0f} s, {result['memory']:.0f} MiB; complete trials: {ends}", flush=True)
    best = {name: max(trial["value"] for trial in result["trials"]) for name, result in results.items()}
    for name in list(results)[:-1]:
        mark = min(best[name], best["stock"])
        ours, theirs = (
            min(t["ended"] for t in results[own]["trials"] if t["value"] >= mark) for own in (name, "stock")
        )
        print(f"{name}: {mark:.4f} after {ours:.0f} s, and the stock search after {theirs:.0f} s")


if __name__ == "__main__":
    main()
