import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hptune.core.errors import HptuneError
from hptune.core.user_code import load_object
from hptune.models.onnx_export import Graph, export_onnx
from hptune.tasks.registry import TASKS
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("task", "shape"), [("embedding", "scored"), ("classification", "classes")])
def test_onnxruntime_and_the_tokenizer_beside_the_graph_give_torchs_outputs(tiny_model, task, shape):
    values = tiny.study(tiny_model, shape, {"adaptation": "lora"}, task=task)
    tiny.trained(values)
    assert load_object(TASKS[task].predictor, None).to_onnx(Path(shutil.copytree("model", "onnx"))) < 1e-4
    texts = ["a1", "b1 b2 " * 15, "c0 c1 c2"]
    inputs = AutoTokenizer.from_pretrained("onnx")(texts, padding=True, return_tensors="pt")
    session = onnxruntime.InferenceSession("onnx/model.onnx")
    (outputs,) = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    if task == "embedding":
        wanted = SentenceTransformer("model").encode(texts)
    else:
        wanted = AutoModelForSequenceClassification.from_pretrained("model")(**inputs).logits.detach().numpy()
    np.testing.assert_allclose(outputs, wanted, atol=1e-4)
    assert not list(Path("onnx").glob("*.safetensors"))


def test_a_graph_that_differs_from_torch_is_refused():
    Path("model").mkdir()
    calls = []

    def drifting(inputs):
        calls.append(None)
        return inputs["input_ids"].float().sum(1) + len(calls)

    graph = Graph(torch.nn.Identity(), "sum", drifting, [{"input_ids": torch.ones(4, 3).long()}] * 2)
    with pytest.raises(HptuneError, match="differs from torch"):
        export_onnx(graph, Path("model"))
