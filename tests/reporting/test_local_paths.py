import json
import shlex
import sys
from pathlib import Path

import hptune
from hptune.reporting.local_paths import PortablePaths, last_names, with_paths_rewritten
from tests import tiny
from tests.exports import assert_fit_to_share

SCRIPT = """
import json, os, sys
with open(os.open(os.environ["HPTUNE_TRIAL_DIRECTORY"] + "/weights", os.O_CREAT | os.O_WRONLY, 0o600), "w") as file:
    file.write("1 2 3")
print("hptune: loss=" + open(sys.argv[1]).read())
"""


def test_an_export_outside_its_project_trains_again_once_its_variables_are_set(monkeypatch):
    root = Path.cwd()
    (project := root / "client/my project").mkdir(parents=True)
    (root / "shelf").mkdir()
    (root / "shelf/score").write_text("0.25")
    (project / "train.py").write_text(SCRIPT)
    command = shlex.join([sys.executable, str(project / "train.py"), str(root / "shelf/score")])
    values = {"task": "command", "command": command, "metric": "loss", "direction": "minimize", "search": {"trials": 1}}
    hptune.run(tiny.save({**values, "params": {"x": 1}}, project / "study.yaml"), progress=False)
    printed = tiny.invoke("export", project / "study.yaml", "--to", "best").stdout
    assert_fit_to_share("best")
    assert "my project" not in Path("best/study.yaml").read_text()
    assert "PROJECT_FOLDER" in tiny.invoke("train", "best/study.yaml", status=2).stderr
    for assignment in shlex.split(printed.rpartition(", set ")[2]):
        monkeypatch.setenv(*assignment.split("="))
    assert tiny.cli_json("train", "best/study.yaml")["value"] == 0.25


def test_paths_name_nothing_outside_the_project_and_other_texts_stay():
    paths = PortablePaths(project := Path.cwd() / "client/project", project / "out/best")
    texts = {
        "separator": "/",
        "route": "/v1/chat",
        "query_prompt": "/tmp/a/b",
        "url": "https://host/tmp/a",
        "log": "/dev/null",
    }
    values = {
        "train": f"{project}/a b.csv",
        "test": "/gone/x/t.csv",
        "validation": "/gone/y/v.csv",
        "model": f"{project.parent}/base",
    }
    assert with_paths_rewritten(values | texts, "", paths) == texts | {
        "train": "./a b.csv",
        "test": "${TEST_FOLDER}/t.csv",
        "validation": "${VALIDATION_FOLDER}/v.csv",
        "model": "../base",
    }
    assert paths.project_folder() == "../.."
    assert PortablePaths(project, project.parent / "best").project_folder() == "../project"
    assert (
        last_names(f"Trial 2 beat untuned:{project}/base on 1/2 of the rows.")
        == "Trial 2 beat untuned:base on 1/2 of the rows."
    )


def test_a_models_files_lose_their_paths_and_keep_their_labels():
    labels = {"id2label": {"0": f"{Path.cwd()}/label"}}
    Path("config.json").write_text(json.dumps({"text_config": {"_name_or_path": f"{Path.cwd()}/base"}, **labels}))
    Path("README.md").write_text(f"base_model: {Path.cwd()}/base\n")
    PortablePaths(Path.cwd(), Path.cwd()).rewrite_model_files(Path.cwd())
    assert json.loads(Path("config.json").read_text()) == {"text_config": {"_name_or_path": "./base"}, **labels}
    assert Path("README.md").read_text() == "base_model: base\n"
