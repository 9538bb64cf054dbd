"""Has release 1 write the folder release_1/: a project with stored studies, and what release 1 said about them.

    git worktree add ../release-1 5b9b238
    PYTHONPATH=../release-1 python tests/compatibility/record_release_1.py

Run it only to add a case. A test that fails on the recorded files has found a break.
"""

import gzip
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
from recording import OBJECTIVES, PROGRAM, cli_json, interrupt_own_code, own_code_study, record, training_study

from tests import tiny


def write_studies():
    tiny.encoder(Path("model"))
    Path("objectives.py").write_text(OBJECTIVES)
    Path("program.py").write_text(PROGRAM)
    searched = {"lr": {"low": 1e-4, "high": 3e-2, "log": True, "default": 1e-3}}
    lora = {"epochs": 4, "adaptation": "lora", "loss": "MultipleNegativesRankingLoss"}
    studies = {
        "finished": training_study("classification", "classes", searched, trials=4, keep_models=1),
        "paused": training_study("classification", "labelled", {"epochs": 4, "lr": 0.003}, trials=1),
        "queued-lora": training_study("embedding", "pairs", lora, trials=1),
        "function-state": own_code_study("objectives.py:with_state"),
        "function-files": own_code_study("objectives.py:with_files"),
        "command": own_code_study(["python", "program.py"]),
        "promoted": own_code_study("objectives.py:with_files", trials=8, pruner="promote"),
        "queued-function": own_code_study("objectives.py:with_state"),
        "pareto": {
            "task": "function",
            "objective": "objectives.py:with_two_metrics",
            "metric": ["score", "cost"],
            "direction": ["maximize", "minimize"],
            "params": {"x": {"choices": [0.1, 0.4, 0.7, 1.0], "default": 0.1}},
            "search": {"constraints": {"cost": {"max": 0.9}}},
        },
    }
    for name, values in studies.items():
        tiny.save(values, f"{name}.yaml")
    return list(studies)


def interrupt_training(name):
    """Leaves trial 0 paused inside its second epoch, and returns the output of the same training run unbroken."""
    unbroken = cli_json("train", f"{name}.yaml", "--set", "output=scratch")
    with subprocess.Popen([*tiny.HPTUNE, "run", f"{name}.yaml"], stderr=subprocess.PIPE, text=True) as worker:
        next(line for line in worker.stderr if "epoch 1/4" in line)
        time.sleep(0.03)
        worker.terminate()
        worker.communicate()
    (trial,) = cli_json("trials", f"{name}.yaml")
    assert trial["state"] == "paused" and len(trial["evaluations"]) < 3, trial
    return unbroken


def record_studies():
    names, outputs = write_studies(), {}
    with ThreadPoolExecutor(2) as pool:
        unbroken = {name: pool.submit(interrupt_training, name) for name in ("paused", "queued-lora")}
        tiny.cli("run", "finished.yaml")
        outputs["evaluate"] = cli_json("evaluate", "finished.yaml", "--split", "test")
        outputs["unbroken"] = {name: future.result() for name, future in unbroken.items()}
    for name in ("function-state", "function-files", "command"):
        running = interrupt_own_code(name, hold_at="1 2")
    outputs["workers"] = [{**worker, "host": "HOST"} for worker in running["workers"]]
    interrupt_own_code("promoted", hold_at="6 0")
    tiny.cli("run", "pareto.yaml")
    outputs["confirm"] = cli_json("confirm", "pareto.yaml", "--finalists", 2, "--seeds", 2)
    outputs["train"] = cli_json("train", "pareto.yaml", "--trial", 1)
    for name in ("queued-lora", "queued-function"):
        tiny.cli("submit", f"{name}.yaml")
    for command in ("status", "trials"):
        outputs[command] = {name: tiny.cli_json(command, f"{name}.yaml") for name in names}
    outputs["list"] = [status["name"] for status in tiny.cli_json("list")]
    outputs["check"] = tiny.cli_json("check", "finished.yaml")
    outputs["csv"] = tiny.cli("trials", "finished.yaml", "--csv").stdout
    return outputs


def write_data_files():
    """Returns a study, without its model, for each way to give data."""
    Path("data").mkdir()
    texts = ["Le café est très bon", "Größe und Maße für Bäume", "It costs 5 € – “cheap”", "007", "NA", "a, b; c"]  # noqa: RUF001
    rows = [{"text": f"{texts[n % 6]} {n}" if n > 5 else texts[n], "label": f"class {n % 2}"} for n in range(24)]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    comma = Path(tiny.write_csv("data/comma.csv", rows)).read_text("utf-8")
    tabs = "text\tlabel\n" + "".join(f"{row['text']}\t{row['label']}\n" for row in rows)
    json_lines = "".join(json.dumps(row) + "\n" for row in rows)
    files = {
        "bom.csv": comma.encode("utf-8-sig"),
        "windows-1252.csv": comma.replace("\n", "\r\n").encode("cp1252"),
        "utf-16.tsv": tabs.encode("utf-16"),
        "bars.txt": tabs.replace("\t", "|").encode(),
        "messy.csv": f'Export of March\n\n{comma}\n"two\nlines", Class 1\n'.encode(),
        "gzip.csv.gz": gzip.compress(comma.encode(), mtime=0),
        "lines.jsonl": json_lines.encode(),
        "array.json": json.dumps({"data": rows}, ensure_ascii=False).encode(),
        "columns.json": json.dumps({name: dict(enumerate(cells)) for name, cells in columns.items()}).encode(),
    }
    for name, contents in files.items():
        Path("data", name).write_bytes(contents)
    pyarrow.parquet.write_table(pyarrow.table(columns), "data/table.parquet")
    workbook = openpyxl.Workbook()
    for cells in [("text", "label"), *zip(*columns.values(), strict=True), (12.5, "class 0")]:
        workbook.active.append(cells)
    workbook.save("data/workbook.xlsx")
    datasets.Dataset.from_dict(columns).class_encode_column("label").save_to_disk("data/saved-dataset")
    plain = [*files, "comma.csv", "table.parquet", "workbook.xlsx", "saved-dataset"]
    studies = {name: ("classification", {"train": f"data/{name}"}) for name in plain}

    Path("data/faulty.csv").write_text(f"{comma},class 0\ntoo,many,cells\n", "utf-8")
    Path("data/scores.csv").write_text("".join(f"a{n} b;c d{n};{n % 5},5\n" for n in range(24)))
    tiny.write_csv("data/tags.csv", [{"text": f"a{n}", "tags": ["x", "x|y", "z"][n % 3]} for n in range(24)])
    tiny.write_csv("data/generated.csv", tiny.rows("generated", 24))
    Path("data/book.txt").write_text("".join(f"{row['text']}\n\n" for row in tiny.rows("texts", 60)))
    judged = {"train": [(f"q{n}", f"d{n}", 1) for n in range(8)], "dev": [("q8", "d8", 2), ("q9", "d9", 1)]}
    tiny.write_beir("data/beir", {f"d{n}": f"a{n} b" for n in range(12)}, {f"q{n}": f"c{n}" for n in range(10)}, judged)
    scores = {"header": False, "columns": {"text": 0, "text_pair": 1, "score": 2}, "score_range": [0, 5]}
    studies |= {
        "skip_bad_rows": ("classification", {"train": "data/faulty.csv", "skip_bad_rows": True}),
        "max_rows": ("classification", {"train": "data/comma.csv", "max_rows": {"train": 8}, "seed": 3}),
        "label_separator": ("classification", {"train": "data/tags.csv", "label_separator": "|"}),
        "decimal-commas": ("embedding", {"train": "data/scores.csv", **scores}),
        "pairs": ("embedding", {"train": "pairs-train.csv"}),
        "beir": ("embedding", {"beir": "data/beir"}),
        "template": ("seq2seq", {"train": "data/generated.csv", "template": "Shorten: {source}"}),
        "running-text": ("causal_lm", {"train": "data/book.txt"}),
    }
    return {name: {"task": task, "data": data} for name, (task, data) in studies.items()}


def record_data():
    cases, spaces = {}, {}
    for name, study in write_data_files().items():
        study["params"] = {"model": "./model"}
        checked = tiny.cli_json("check", tiny.save({**study, "folder": ".."}, "scratch/study.yaml"))
        read = {key: checked[key] for key in ("shape", "metric", "columns", "splits", "classes", "corpus")}
        cases[name] = {"study": study, "check": read}
        spaces.setdefault(study["task"], {"case": name, "space": checked["space"]})
    return {"cases": cases, "default spaces": spaces}


if __name__ == "__main__":
    assert (Path(tiny.__file__).parents[1] / "hptune/training/shortcuts").is_dir(), "PYTHONPATH must name release 1"
    record(1, lambda: {"outputs": record_studies(), "data": record_data()})
