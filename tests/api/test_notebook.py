"""hptune in a real Jupyter kernel."""

import os
import re
import time
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel

import hptune
from tests import tiny

pytestmark = pytest.mark.slow

DEFINITIONS = """
import os, pickle, time, hptune

SIGNS = {"plus", "minus", "none"}

class Line:
    def __init__(self, slope):
        self.slope = slope

def objective(params, trial):
    line = pickle.loads(pickle.dumps(Line(params["slope"] * len(SIGNS))))
    for epoch in range(trial.epoch + 1, 4):
        with open("begun", "a") as file:
            file.write(f"{trial.number}.{epoch} ")
        while (trial.number, epoch) == (1, 2) and not os.path.exists("go"):
            time.sleep(0.05)
        trial.state["epoch"] = epoch
        yield line.slope * epoch

study = {
    "task": "function",
    "objective": objective,
    "direction": "maximize",
    "params": {"epochs": 3, "slope": {"low": 0.0, "high": 1.0}},
    "search": {"trials": 2, "pruner": "none"},
}
"""


class Kernel:
    def __init__(self):
        # Under pytest, ipykernel would not show what other processes print.
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self.manager, self.client = start_new_kernel(env={**environment, "IPYTHONDIR": str(Path("ipython").absolute())})

    def outputs(self, request):
        """The contents of a cell's messages, by their type."""
        outputs = {}
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            if message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    return outputs
                outputs.setdefault(message["msg_type"], []).append(message["content"])

    def run(self, code):
        return self.outputs(self.client.execute(code, stop_on_error=False))

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture
def new_kernel(request):
    def start():
        kernel = Kernel()
        request.addfinalizer(kernel.close)
        return kernel

    return start


def printed(outputs):
    return "".join(stream["text"] for stream in outputs.get("stream", []))


def test_an_interrupted_cell_releases_its_trial_and_a_new_kernel_resumes_it(new_kernel):
    kernel = new_kernel()
    kernel.run(DEFINITIONS)
    request = kernel.client.execute("hptune.run(study)", stop_on_error=False)
    while not (Path("begun").exists() and "1.2" in Path("begun").read_text()):
        time.sleep(0.05)
    kernel.manager.interrupt_kernel()
    outputs = kernel.outputs(request)
    assert outputs["error"][0]["traceback"] == ["The study was interrupted. Run it again to continue."]
    assert [trial.state for trial in hptune.load("study").trials] == ["complete", "paused"]
    assert hptune.load("study").workers == []

    assert "trial 0  complete" in printed(outputs)
    assert [stream["text"] for stream in outputs["stream"] if stream["name"] == "stderr"] == []
    assert len(outputs["display_data"]) == 1
    live_lines = [update["data"]["text/plain"] for update in outputs["update_display_data"]]
    assert any(line.startswith("trial 0  epoch 2/3") for line in live_lines)
    assert live_lines[-1] == ""

    (error,) = kernel.run("hptune.run(study, set={'search.trails': 3})")["error"]
    assert error["traceback"] == [f"InputError: {error['evalue']}"]

    Path("go").touch()
    kernel = new_kernel()
    kernel.run("# Edited.\n" + DEFINITIONS)
    outputs = kernel.run("hptune.run(study, workers=2)")
    assert "changed" not in printed(outputs)
    assert "trial 1 continues after epoch 1" in printed(outputs)
    assert Path("begun").read_text().split() == ["0.1", "0.2", "0.3", "1.1", "1.2", "1.2", "1.3"]
    shown = outputs["execute_result"][0]["data"]
    assert all("2 complete" in shown[kind] for kind in ("text/html", "text/plain"))


def test_a_second_interrupt_spares_the_kernel(new_kernel):
    cell = """
import signal
from hptune.worker.signals import Shutdown

with Shutdown():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)
"""
    assert new_kernel().run(cell)["error"][0]["ename"] == "Interrupted"


@pytest.mark.usefixtures("warm_child")
def test_the_example_notebook_runs(tiny_model):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/notebook.ipynb", as_version=4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    code = re.sub(r'"trials": \d+', '"trials": 1', code.replace("sentence-transformers/all-MiniLM-L6-v2", tiny_model))
    exec(code, {"__name__": "__main__"})
    assert {study["name"] for study in tiny.cli_json("list") if study["best"]} == {"digits", "docstrings"}
    assert Path("best-model/model.safetensors").is_file()
