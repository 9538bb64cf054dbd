"""The table and the plot of the recorded results."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from benchmarks.quality.peers import PEERS, applies
from benchmarks.quality.records import Record
from benchmarks.quality.sets import SETS

METHODS = ("hptune", *PEERS)
_TITLES = {
    "hptune": "hptune",
    "simple": "Untuned or probe",
    "grid": "Stock grid",
    "optuna": "Stock Optuna",
    "setfit": "SetFit",
}
_METRICS = {"accuracy": "accuracy", "spearman": "Spearman", "ndcg@10": "nDCG@10"}
Results = dict[str, dict[str, Record]]
"""The records by set, and then by method."""


def table(results: Results) -> str:
    header = ["Set", "Metric", *(_TITLES[method] for method in METHODS), "Speed-up"]
    rows = [header, ["---"] * len(header)]
    for name, records in results.items():
        _, text = _speed_up(records.get("hptune"), records.get("optuna"))
        cells = (_cell(method, records) if applies(method, SETS[name]) else "n/a" for method in METHODS)
        rows.append([name, _METRICS[SETS[name].metric], *cells, text if SETS[name].reliable else "not counted"])
    machines = sorted({record.machine for records in results.values() for record in records.values()})
    notes = (
        "Each cell is the test score times 100, and the wall time. The speed-up is the stock Optuna search's time,\n"
        "divided by the time from which hptune's best model by validation matched or beat that search's test score.\n"
        f"{summary(results)}\n"
        "hptune chooses its base model, and the peers do not. A set too small to be reliable is not counted.\n"
        f"Measured on: {'; '.join(machines) or 'nothing yet'}."
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n" + notes


def summary(results: Results) -> str:
    """The headline, which the README and the manual quote."""
    reliable = [records for name, records in results.items() if SETS[name].reliable]
    to_end, to_winner = [], []
    for records in reliable:
        ratio, _ = _speed_up(records.get("hptune"), stock := records.get("optuna"))
        if ratio and stock:
            to_end.append(ratio)
            to_winner.append(ratio * stock.curve[-1][0] / stock.seconds)
    if not to_end:
        return "No set has a speed-up."
    return (
        f"On {len(to_end)} of {len(reliable)} data sets, hptune reaches the stock search's test score "
        f"{min(to_end):.0f} to {max(to_end):.0f} times sooner than that search ends. "
        f"The geometric mean is {geometric_mean(to_end):.0f}, "
        f"or {geometric_mean(to_winner):.1f} if that search is timed only until it finds its winner."
    )


def _cell(method: str, records: dict[str, Record]) -> str:
    if not (record := records.get(method)):
        return "missing"
    score = f"{100 * record.score:.1f}"
    if record.score == max(other.score for other in records.values()):
        score = f"**{score}**"
    late = ", over the limit" if record.seconds > record.details.get("limit", record.seconds) else ""
    return f"{score} ({record.seconds:,.0f} s{late})"


def _speed_up(hptune: Record | None, stock: Record | None) -> tuple[float | None, str]:
    if not hptune or not stock:
        return None, "missing"
    reached = None
    for seconds, score in hptune.curve:
        reached = (reached or seconds) if score >= stock.score else None
    if reached is None:
        return None, "not reached"
    if hptune.machine != stock.machine:
        return None, "different machines"
    ratio = stock.seconds / reached
    return ratio, f"{ratio:.1f}x (at {reached:.0f} s)"


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(13, 6), layout="constrained")
    *panels, legend = figure.subplots(2, 4, sharex=True).flat
    lines = {}
    for axes, (name, records) in zip(panels, results.items(), strict=True):
        for method, record in records.items():
            times, scores = zip(*record.curve, (record.seconds, record.score), strict=True)
            style = {"color": f"C{METHODS.index(method)}", "linewidth": 2.5 if method == "hptune" else 1.3}
            (lines[_TITLES[method]],) = axes.step(
                times, [100 * score for score in scores], where="post", marker="o", markevery=[-1], **style
            )
        axes.set(title=name, xscale="log", xlabel="Wall time, s", ylabel=f"Test {_METRICS[SETS[name].metric]}")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.3)
        if finals := [100 * record.score for record in records.values()]:
            # The first epochs of a random head score so low that they would flatten everything else.
            axes.set_ylim(bottom=max(axes.get_ylim()[0], min(finals) - 10))
    legend.axis("off")
    legend.legend(lines.values(), lines.keys(), loc="center", frameon=False)
    # Without the date and the random ids, the same records give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "quality", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
