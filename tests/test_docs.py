import re
import sys
from pathlib import Path

import pytest

import hptune
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

pytestmark = pytest.mark.usefixtures("examples_listed_here")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("text", [pytest.param(text, id=page.stem) for page in PAGES for text in blocks(page, "yaml")])
def test_a_study_file_in_the_docs_is_valid(text):
    for name, shape in (("pairs", "pairs"), ("labelled", "classes"), ("examples", "generated")):
        tiny.write_csv(f"{name}.csv", tiny.rows(shape))
    for name in ("train", "dev", "test"):
        Path(f"{name}.csv").write_text("a,b,1\nc,d,5\n")
    Path("book.txt").write_text("Once upon a time.\n" * 99)
    for name, code in zip(("net.py", "bag.py"), blocks(ROOT / "docs/own-model.md", "python"), strict=True):
        Path(name).write_text(code)
    Path("study.yaml").write_text(text.replace("[python,", f"[{sys.executable},"))
    assert tiny.prepare("study.yaml")[0].space.searched
    if "net.py" in text or "bag.py" in text:
        assert tiny.trained("study.yaml")[1]["accuracy"] > 0.5


@pytest.mark.parametrize("file", sorted(ROOT.glob("studies/*.yaml")), ids=lambda file: file.stem)
@pytest.mark.usefixtures("real_data")
def test_a_shipped_study_is_valid(file):
    assert set(tiny.prepare(file)[1].splits) >= {"train", "validation"}


def test_the_function_in_the_docs_finds_its_minimum():
    page = ROOT / "docs/own-code.md"
    Path("study.yaml").write_text(blocks(page, "yaml")[0])
    Path("train.py").write_text(blocks(page, "python")[0])
    assert hptune.run("study.yaml", progress=False).best.value < 0.01
