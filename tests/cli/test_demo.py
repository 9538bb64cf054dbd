import csv
from pathlib import Path

import pytest

from hptune.api.demo import write_demo
from hptune.core.errors import InputError
from hptune.core.protocols import RunConfig
from hptune.core.user_code import load_object
from hptune.study.open import Target
from tests.tiny import cli_json, invoke

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The demos' data is read from the standard library once in each process.
pytestmark = pytest.mark.xdist_group("demo")


@pytest.mark.usefixtures("warm_child")
def test_the_demo_improves_the_real_model():
    invoke(
        "demo",
        "here",
        "--set",
        f"search={{trials: 2, models: [{MINILM}]}}",
        "--set",
        "params.epochs=1",
        "--set",
        "data.max_rows={train: 160, validation: 150, test: 10}",
    )
    verdict = cli_json("status", "here/demo.yaml")["verdict"]
    assert verdict["best"]["validation"] > verdict["untuned"]["validation"] > 0.6
    assert len(list(Path("here/runs/demo").glob("*/wandb/offline-run-*"))) == 2

    rows = [row for path in Path("here").glob("*.csv") for row in csv.DictReader(path.read_text("utf-8").splitlines())]
    assert len({row["anchor"] for row in rows}) == len(rows) > 2500
    assert "os.makedirs(name, mode, exist_ok)" not in {row["positive"] for row in rows}, "its docstring gives its name"
    assert "Return a shell-escaped version of the string *s*." in {
        r["anchor"] for r in rows if r["positive"] == "shlex.quote(s)"
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "rows", "batch_size", "watched"),
    [
        ("classification", 96, 16, "loss"),
        ("multitask", 16, 8, "lm_loss"),
        ("seq2seq", 16, 8, "loss"),
        ("causal_lm", 1, 8, "loss"),
    ],
)
def test_each_demo_trains_its_real_model_and_saves_what_it_scored(task, rows, batch_size, watched):
    sizes = {"train": rows, "validation": 2 if task == "causal_lm" else 12}
    changes = {"params.epochs": 1, "params.batch_size": batch_size, "params.lr": 1e-4, "data.max_rows": sizes}
    if task == "classification":
        changes |= {"params.model": MINILM, "params.head": "random"}
    study, data = Target.of(write_demo(None, task), overrides=changes).open()
    own, recipe = load_object(study.task.implementation, None)(study, data), RunConfig(study.space.defaults(), 0)
    untuned, training = own.score(recipe, None, "validation"), own.start(recipe)
    recorded = list(training.events())[-1].metrics
    assert recorded[watched] < untuned[watched]
    training.save_model(Path("model"))
    for name, value in own.score(recipe, Path("model").absolute(), "validation").items():
        assert value == pytest.approx(recorded[name], rel=1e-4)


def test_a_demo_does_not_run_another_tasks_folder():
    write_demo(Path("here"), "torch")
    with pytest.raises(InputError, match="is not the seq2seq demo"):
        write_demo(Path("here"), "seq2seq")
