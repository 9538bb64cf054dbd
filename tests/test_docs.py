import re
import sys
from pathlib import Path

import pytest

import hptune
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("text", [pytest.param(text, id=page.stem) for page in PAGES for text in blocks(page, "yaml")])
def test_a_study_file_in_the_docs_is_valid(text):
    tiny.write_csv("pairs.csv", tiny.rows("pairs"))
    for name in ("train", "dev", "test"):
        Path(f"{name}.csv").write_text("a,b,1\nc,d,5\n")
    Path("study.yaml").write_text(text.replace("[python,", f"[{sys.executable},"))
    assert tiny.prepare("study.yaml")[0].space.searched


@pytest.mark.parametrize("file", sorted(ROOT.glob("studies/*.yaml")), ids=lambda file: file.stem)
@pytest.mark.usefixtures("real_data")
def test_a_shipped_study_is_valid(file):
    assert set(tiny.prepare(file)[1].splits) == {"train", "validation", "test"}


def test_the_function_in_the_docs_finds_its_minimum():
    page = ROOT / "docs/own-code.md"
    Path("study.yaml").write_text(blocks(page, "yaml")[0])
    Path("train.py").write_text(blocks(page, "python")[0])
    assert hptune.run("study.yaml", progress=False).best.value < 0.01
