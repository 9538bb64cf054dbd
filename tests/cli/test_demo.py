import csv
from pathlib import Path

from tests.tiny import cli, cli_json


def test_the_demo_improves_the_real_model():
    cli(
        "demo",
        "here",
        "--set",
        "search.trials=1",
        "--set",
        "params.epochs=1",
        "--set",
        "data.max_rows={train: 192, validation: 300, test: 20}",
    )
    verdict = cli_json("status", "here/demo.yaml")["verdict"]
    assert verdict["best"]["validation"] > verdict["untuned"]["validation"] > 0.6
    assert len(list(Path("here/runs/demo").glob("*/wandb/offline-run-*"))) == 1

    rows = [row for path in Path("here").glob("*.csv") for row in csv.DictReader(path.read_text("utf-8").splitlines())]
    assert len({row["anchor"] for row in rows}) == len(rows) > 2500
    assert "os.makedirs(name, mode, exist_ok)" not in {row["positive"] for row in rows}, "its docstring gives its name"
    assert "Return a shell-escaped version of the string *s*." in {
        r["anchor"] for r in rows if r["positive"] == "shlex.quote(s)"
    }
