import csv
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hptune import InputError
from hptune.cli.main import app
from tests import tiny


def init(*arguments):
    return CliRunner().invoke(app, ["init", *map(str, arguments)], catch_exceptions=False).stdout


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        init(*arguments)
    assert not Path("study.yaml").exists()
    return str(caught.value)


def table(shape, names=None, file="data.csv", edit=lambda at, cells: cells):
    rows = tiny.rows(shape)
    header = list(rows[0]) if names is None else names.split()
    with Path(file).open("w", newline="") as out:
        csv.writer(out).writerows(
            [*[header] * bool(header), *(edit(at, [*row.values()]) for at, row in enumerate(rows))]
        )
    return file


def read(file="study.yaml"):
    study, data = tiny.prepare(file)
    return study.task.name, data.columns


@pytest.mark.parametrize(
    ("shape", "names", "task", "columns"),
    [
        ("scored", "sentence1 sentence2 score", "embedding", "text text_pair score"),
        ("scored", "sentence1 sentence2 label", "embedding", "text text_pair score"),
        ("scored", "left right gold", "embedding", "text text_pair score"),
        ("scored", "", "embedding", "text text_pair score"),
        ("labelled", "question1 question2 is_duplicate", "embedding", "text text_pair label"),
        ("pairs", "query passage", "embedding", "anchor positive"),
        ("triplets", None, "embedding", "anchor positive negative"),
        ("classes", None, "classification", "text label"),
        ("classes", "text target", "classification", "text label"),
        ("classes", "text emotion", "classification", "text label"),
        ("classes", "review mood", "classification", "text label"),
        ("classes", "", "classification", "text label"),
        ("pairs", "article summary", "seq2seq", "source target"),
        ("generated", "prompt completion", "causal_lm", "source target"),
        ("classes", "input output", "classification", "text label"),
        ("texts", None, "causal_lm", "text"),
    ],
)
def test_the_task_and_the_roles_are_inferred_and_said(shape, names, task, columns):
    said = init(table(shape, names))
    header = list(tiny.rows(shape)[0]) if names is None else names.split() or range(3)
    assert read() == (task, dict(zip(columns.split(), header, strict=False)))
    assert f"Task:    {task}" in said
    assert sum(map(len, tiny.prepare("study.yaml")[1].splits.values())) == 48


def test_ids_and_dates_take_no_role():
    init(table("classes", "id day body kind", edit=lambda at, cells: [at, f"2020-01-{at:02}", *cells]))
    assert read() == ("classification", {"text": "body", "label": "kind"})


@pytest.mark.parametrize(
    ("make", "named", "flags", "task"),
    [
        (lambda: table("pairs", "question answer"), "--task seq2seq", ["--task", "seq2seq"], "seq2seq"),
        (lambda: table("pairs", "en de"), "--header", ["--header", "--task", "seq2seq"], "seq2seq"),
        (lambda: table("pairs", ""), "--task embedding", ["--task", "embedding"], "embedding"),
        (
            lambda: table("pairs", "", edit=lambda at, cells: [*cells, at % 4]),
            "--columns score=2 or --columns label=2",
            ["--columns", "label=2"],
            "classification",
        ),
        (
            lambda: table("classes", "text a b", edit=lambda at, cells: [*cells, "xy"[at % 2]]),
            "--columns",
            ["--columns", "text=text,label=b"],
            "classification",
        ),
        (
            lambda: table("classes", edit=lambda at, cells: [cells[0] * (at != 7), cells[1]]),
            "data.csv:9: the text (column text) is blank. Fill it in.\n"
            "Bad rows are not skipped by default. To leave them out, add --skip-bad-rows.",
            ["--skip-bad-rows"],
            "classification",
        ),
        (
            lambda: table("pairs", "query passage relevant", edit=lambda at, cells: [*cells, at % 2]),
            "--columns label=relevant",
            ["--columns", "label=relevant"],
            "embedding",
        ),
    ],
)
def test_where_it_cannot_tell_it_names_a_flag_that_settles_it(make, named, flags, task):
    assert named in refusal(make()).replace("'", "")
    init("data.csv", *flags)
    assert read()[0] == task


@pytest.mark.parametrize(
    ("names", "edit", "flags", "expected"),
    [
        ("docId user tweet mood", lambda at, cells: [7 * at % 48, f"u{'x' * at}", *cells], [], "tweet mood"),
        ("review mood", lambda at, cells: cells, ["--columns", "text=review"], "review mood"),
        ("source article summary", lambda at, cells: [cells[1], cells[0], f"{cells[0]} too"], [], "article summary"),
        ("story genre", lambda at, cells: cells, ["--task", "causal_lm"], "story"),
        ("text label", lambda at, cells: cells, ["--columns", "label="], "text"),
    ],
)
def test_a_column_is_judged_by_its_cells_too(names, edit, flags, expected):
    init(table("classes", names, edit=edit), *flags)
    assert list(read()[1].values()) == expected.split()


@pytest.mark.parametrize(
    ("names", "edit", "named"),
    [
        ("title body label", lambda at, cells: [f"a {at}", cells[0], at % 2], "--columns text=body,label=label"),
        ("year text", lambda at, cells: [2000 + at % 3, cells[0]], "cannot tell the roles"),
        ("query passage grade", lambda at, cells: [cells[0], cells[0][::-1], at % 4], "--columns score=grade"),
        ("prompt article output", lambda at, cells: [cells[0]] * 3, "--template"),
    ],
)
def test_a_doubtful_reading_is_not_guessed(names, edit, named):
    assert named in refusal(table("classes", names, edit=edit))


def test_a_named_task_wins_over_the_one_that_the_column_names_suggest():
    init(table("generated", "prompt completion"), "--task", "seq2seq")
    assert read() == ("seq2seq", {"source": "prompt", "target": "completion"})


def test_advice_becomes_a_flag_and_quoted_cells_stay_as_they_are():
    label = "a|b under `data`"
    printed = init(table("classes", edit=lambda at, cells: [cells[0], label if at % 2 else "a"]))
    assert f"{label!r} is read as one class. If it is several labels, add --label-separator '|'." in printed


def test_nothing_is_overwritten():
    Path("study.yaml").write_text("mine")
    with pytest.raises(InputError, match="overwrites nothing"):
        init(table("classes"))
    assert Path("study.yaml").read_text() == "mine"


def test_paths_and_odd_names_survive_the_way_into_another_folder():
    Path("my data").mkdir()
    init(table("classes", "a:b#[c] 1.0e3", "my data/no, #1.csv"), "--header", "--to", "deep/er/s.yaml")
    assert read("deep/er/s.yaml")[1] == {"text": "a:b#[c]", "label": "1.0e3"}


def test_splits_beside_the_data_are_taken_unless_they_do_not_read():
    table("classes", file="x_train.csv"), table("classes", file="x_dev.csv"), table("texts", file="x_test.csv")
    assert "The test rows beside the data are not used. x_test.csv" in init("x_train.csv")
    assert tiny.prepare("study.yaml")[1].origins == {"train": "x_train.csv", "validation": "x_dev.csv"}


@pytest.mark.parametrize(
    ("name", "task", "rows"),
    [
        ("stsb/train.csv", "embedding", {"train": 5725, "validation": 1500, "test": 1379}),
        ("banking77", "classification", {"train": 8977, "validation": 997, "test": 3080}),
        ("sick/SICK_train.txt", "embedding", {"train": 4050, "validation": 450}),
        ("cranfield", "embedding", None),
        ("shakespeare/input.txt", "causal_lm", None),
    ],
)
def test_public_data_needs_no_flag(real_data, name, task, rows):
    init(real_data / name)
    study, data = tiny.prepare("study.yaml")
    assert study.task.name == task
    assert rows in (None, {split: len(split_rows) for split, split_rows in data.splits.items()})


def test_with_a_model_the_file_searches_what_a_bare_study_would_and_trains(tiny_model):
    init(table("scored", edit=lambda at, cells: [*cells[:2], 5 * cells[2]]), "--model", tiny_model)
    bare, _ = tiny.prepare({"task": "embedding", "data": {"train": "data.csv"}, "params": {"model": tiny_model}})
    study, data = tiny.prepare("study.yaml")
    assert sorted(map(str, study.space.searched)) == sorted(map(str, bare.space.searched))
    assert (study.space.defaults(), data.score_range) == (bare.space.defaults(), (0, 5))
    assert tiny.trained("study.yaml")[1]["spearman"] != 0


def debeir(**config):
    Path("old.json").write_text(json.dumps(config, indent="\t"))
    said = init(table("labelled"), "--from", "old.json")
    return tiny.prepare("study.yaml")[0], said


def domains(study):
    return {branch.key or branch.name: str(branch.domain) for branch in study.space.branches}


def test_debeirs_types_and_names_are_carried_over():
    study, said = debeir(
        lr={"type": "loguniform", "low": 1e-6, "high": 1e-4},
        warmup_steps={"type": "int", "low": 0, "high": 500, "step": 100, "log": False},
        batch_size={"type": "int", "low": 8, "high": 64, "log": True},
        weight_decay={"type": "discrete_uniform", "low": 0, "high": 0.2, "q": 0.05},
        dropout={"type": "uniform", "low": 0, "high": 0.3},
        optimizer={"type": "categorical", "choices": ["AdamW", "Lamb"]},
        scheduler="WarmupCosineWithHardRestarts",
        model_name="intfloat/e5-small-v2",
        epochs=4,
        loss_fn="ContrastiveLoss",
        output_path="out",
    )
    assert {
        "lr": "1e-06 to 0.0001, log scale",
        "warmup_steps": "0 to 500, whole numbers, step 100",
        "batch_size": "8 to 64, whole numbers, log scale",
        "weight_decay": "0 to 0.2, step 0.05",
        "dropout": "0 to 0.3",
        "optimizer": "AdamW, Lamb",
        "scheduler": "cosine_with_restarts",
        "scheduler.cycles": "1",
        "model": "intfloat/e5-small-v2",
        "epochs": "4",
        "loss": "ContrastiveLoss",
    }.items() <= domains(study).items()
    assert (study.spec.output, "Not carried" in said) == ("out", False)


@pytest.mark.parametrize("warm_up", [{}, {"warmup_steps": 7}, {"warmup_steps": {"type": "int", "low": 5, "high": 9}}])
def test_constantlr_has_no_warm_up_and_the_others_keep_theirs(warm_up):
    study, _ = debeir(scheduler={"type": "categorical", "choices": ["constantlr", "warmuplinear"]}, **warm_up)
    cases = study.space.cases("scheduler")
    found = {case["scheduler"]: case.get("warmup_steps", case.get("warmup_ratio")) for case in cases}
    assert found == {"constant": 0, "linear": 7 if warm_up else 0.1}


def test_what_debeir_has_and_hptune_cannot_run_is_listed():
    study, said = debeir(
        optimizer={"type": "categorical", "choices": ["Adam", "Shampoo"], "name": "x"},
        loss_fn={"type": "categorical", "choices": ["TripletLoss", "ContrastiveLoss"]},
        lr={"type": "normal"},
        epochs={"type": "int", "low": 5, "high": 1},
        idx=3,
    )
    assert (domains(study)["optimizer"], domains(study)["loss"]) == ("Adam", "ContrastiveLoss")
    for lost in ("Shampoo is left out", "TripletLoss is left out", "takes no name", "lr: ", "epochs: ", "idx: "):
        assert lost in said.partition("Not carried")[2]
        assert lost in Path("study.yaml").read_text()


def sweep(text):
    Path("sweep.yaml").write_text(text)
    said = init("--from", "sweep.yaml")
    return tiny.prepare("study.yaml")[0], said


@pytest.mark.parametrize(
    ("written", "expected", "listed"),
    [
        ("{min: 1, max: 5}", "1 to 5, whole numbers", False),
        ("{min: 0, max: 1.0}", "0 to 1", False),
        ("{distribution: uniform, min: 0, max: 1}", "0 to 1", False),
        ("{distribution: log_uniform, min: -9.210340371976182, max: 0}", "0.0001 to 1, log scale", False),
        ("{distribution: log_uniform_values, min: 1e-4, max: 1}", "0.0001 to 1, log scale", False),
        ("{distribution: inv_log_uniform, min: 0, max: 4.605170185988092}", "0.01 to 1, log scale", False),
        ("{distribution: inv_log_uniform_values, min: 2, max: 8}", "2 to 8, log scale", False),
        ("{distribution: q_uniform, min: 30, max: 70, q: 16}", "32 to 64, whole numbers, step 16", False),
        ("{distribution: q_uniform, min: 0, max: 0.3, q: 0.1}", "0 to 0.3, step 0.1", False),
        ("{distribution: q_log_uniform_values, min: 2, max: 64}", "2 to 64, whole numbers, log scale", False),
        ("{distribution: q_log_uniform_values, min: 32, max: 64, q: 8}", "32 to 64, whole numbers, step 8", True),
        ("{distribution: q_log_uniform_values, min: 1e-5, max: 1, q: 1e-5}", "1e-05 to 1, log scale", True),
        ("{distribution: log_uniform, min: 0.5, max: 1}", "1.64872 to 2.71828, log scale", True),
        ("{min: 0, max: 8, q: 2}", "0 to 8, whole numbers", True),
        ("{distribution: normal, mu: 1, sigma: 2}", "-5 to 7", True),
        ("{values: [adam, true, [1, 2]], probabilities: [0.8, 0.1, 0.1]}", "adam, True, [1, 2]", True),
        ("{distribution: constant, value: 3}", "3", False),
        ("{distribution: cauchy, min: 1, max: 2}", None, True),
        ("{distribution: log_uniform_values, min: 0, max: 1}", None, True),
        ("{min: 1}", None, True),
    ],
)
def test_a_sweeps_distribution_covers_the_same_values_or_is_listed(written, expected, listed):
    study, said = sweep(f"program: t.py\nmethod: random\nparameters: {{x: {written}, y: {{value: 1}}}}")
    assert (domains(study).get("x"), "x: " in said) == (expected, listed)


@pytest.mark.slow
def test_a_sweep_runs_its_program_with_the_arguments_that_wandb_would_give():
    Path("t.py").write_text(
        "import json, sys\nopen('seen', 'a').write(' '.join(sys.argv[1:]) + '\\n')\n"
        "print('hptune:', json.dumps({'val/loss': len(sys.argv[1])}))"
    )
    study, said = sweep(
        "program: t.py\nmethod: grid\nmetric: {name: val/loss, target: 1}\nproject: p\n"
        "command: ['${env}', '${interpreter}', '${program}', '${args_no_boolean_flags}', last]\n"
        "early_terminate: {type: hyperband, max_iter: 27, s: 2}\n"
        "parameters: {net: {parameters: {size: {values: [8, 16]}}}, quick: {value: true}, slow: {value: false}}"
    )
    assert study.spec.search.pruner.arguments == {"min_resource": 3, "max_resource": 27, "reduction_factor": 3}
    assert all(lost in said for lost in ("metric.target", "project: ", "wandb.log"))
    command = [tiny.HPTUNE[0], *study.spec.command[1:]]
    tiny.invoke("run", "study.yaml", "--set", f"command={json.dumps(command)}")
    assert sorted(Path("seen").read_text().splitlines()) == [f"--net.size={size} --quick last" for size in (16, 8)]
