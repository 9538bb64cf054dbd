"""How good a model does hptune find, and how soon? Compares it with four peers on seven public data sets.

    HPTUNE_DATA=/path/to/data python -m benchmarks.quality [--sets SET ...] [--methods METHOD ...]

A method is run on a set if it has no record there. hptune is also run whenever --methods names it, and --methods with
no names only prints the report. Use an idle machine that has already downloaded the models that hptune chooses from.
"""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import transformers
from sentence_transformers import SentenceTransformer

from benchmarks.processes import ROOT
from benchmarks.quality import hptune_run, peers, records, report
from benchmarks.quality.scoring import score_on_test
from benchmarks.quality.sets import SETS
from benchmarks.workloads import DISTILBERT, MINILM
from hptune.training.hardware import reuse_freed_memory

PLOT = ROOT / "docs" / "images" / "quality.svg"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="*", choices=report.METHODS)
    parser.add_argument("--again", action="store_true", help="also run the methods that have a record")
    parser.add_argument("--seconds", type=int, help="hptune's time limit, in place of 300 (900 for cranfield)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each run's data, study and models there")
    return parser.parse_args()


def pending(options: argparse.Namespace) -> list[tuple[str, str]]:
    methods = report.METHODS if options.methods is None else options.methods
    rerun = set(methods) if options.again else {"hptune"}.intersection(options.methods or ())
    return [
        (name, method)
        for name in options.sets
        for method in methods
        if peers.applies(method, SETS[name]) and (method in rerun or not records.load(name, method))
    ]


def measure(name: str, method: str, seconds: int | None, folder: Path) -> None:
    data_set = SETS[name]
    files = data_set.write(folder)
    if method == "hptune":
        run = hptune_run.run(files.given, seconds or data_set.seconds, folder)
    elif not (run := peers.run(method, data_set, files.given, folder)):
        return
    scores = [score_on_test(model, data_set.metric, files.held_out) for _, model in run.models]
    records.save(name, method, records.Record.of(run, scores))
    print(f"{name}, {method}: {scores[-1]:.4f} in {run.seconds:.0f} s", file=sys.stderr)


def main() -> None:
    options = parse_options()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # It speeds up scoring in this process, which is not timed.
    reuse_freed_memory()
    if runs := pending(options):
        # Downloads are not part of any method's time.
        for model in (MINILM, DISTILBERT):
            SentenceTransformer(model, device="cpu")
    for name, method in runs:
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            place = nullcontext(tempfile.mkdtemp(prefix=f"{name}.{method}.", dir=options.keep))
        else:
            place = tempfile.TemporaryDirectory()
        with place as folder:
            print(f"{name}, {method}: running in {folder}", file=sys.stderr)
            measure(name, method, options.seconds, Path(folder).absolute())

    results = {
        name: {method: record for method in report.METHODS if (record := records.load(name, method))} for name in SETS
    }
    print(report.table(results))
    if any(results.values()):
        report.plot(results, PLOT)


if __name__ == "__main__":
    main()
