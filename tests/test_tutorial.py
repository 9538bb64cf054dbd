import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import hptune
from hptune.cli.main import app

TUTORIAL = Path(__file__).parents[1] / "docs/start/tutorial.md"
LINE_BREAK = "<br>"


def run_commands(block):
    printed = ""
    for line in block.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "hptune"
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        printed += result.stdout
    return printed


def edit_study_file(diff):
    text = Path("study.yaml").read_text()
    changes = re.findall(r"^-(.*)\n\+(.*)", diff, re.MULTILINE)
    assert 2 * len(changes) == len(diff.splitlines())
    for old, new in changes:
        assert text.count(old) == 1
        text = text.replace(old, new.replace(LINE_BREAK, "\n"))
    Path("study.yaml").write_text(text)


@pytest.mark.slow
@pytest.mark.usefixtures("child_in_process", "warm_child")
def test_the_tutorial_runs_as_printed(tiny_model, capsys):
    page = TUTORIAL.read_text()
    # The one substitution: a tiny random model is the only candidate, and the budget does not depend on speed.
    assert page.count("+  timeout: 3m") == 1
    page = page.replace("+  timeout: 3m", f"+  trials: 3{LINE_BREAK}  models: [{tiny_model}]")

    printed, variables = "", {}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "sh":
            printed += run_commands(block)
        elif language == "diff":
            edit_study_file(block)
        elif language == "python":
            exec(block, variables)
        else:
            assert not language, "every block is either run or is output"

    result = hptune.load("study.yaml")
    assert result.spent.trials == 3
    assert f"Trial {result.best.number} (accuracy {result.best.value:.4f} on validation) is in best-model" in printed
    for label in ("Task:", "Labels:", "Base models to screen:", "probe", "defaults", "On this test set", "Best model:"):
        assert label in printed
        assert label in page

    predictions = re.findall(r"^(?:asyncio|email|logging|unittest) \(\d\.\d\d\): (.*)", capsys.readouterr().out, re.M)
    assert predictions == variables["texts"]
    test_rows = variables["rows"][:200]
    answers = variables["classifier"]([text for text, _ in test_rows], truncation=True)
    correct = sum(answer["label"] == label for answer, (_, label) in zip(answers, test_rows, strict=True))
    assert correct / len(test_rows) == pytest.approx(result.verdict.best.test)
