"""The base classes of the predictors, which run a saved model on new texts. They need no study."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa
import torch
import transformers
from torch import nn

from hptune.core.errors import BadParameter, HptuneError, InputError
from hptune.data.model_inputs import SavedModel
from hptune.models import onnx_export
from hptune.models.lora_adapter import plain_model
from hptune.models.task_model import NotFinite, TaskModel
from hptune.training.fastpath.check import probe_problem
from hptune.training.hardware import Hardware, reuse_freed_memory
from hptune.training.learner import Probe

Texts = Mapping[str, list[str]]
"""A list for each role."""

Model = TypeVar("Model", bound=TaskModel)

SAMPLE_TEXTS = ["a short text", "a text that is a little longer than the other one", "a"]
"""For checking the fast path."""


class Predictor:
    batch_rows = 1024

    def __init__(self, saved: SavedModel) -> None:
        self.inputs, self.hardware = saved.inputs, Hardware.resolve("auto", "fp32", fast_path=saved.fast_path)
        self.device = self.hardware.device
        transformers.logging.disable_progress_bar()
        try:
            with plain_model(saved.folder, saved.base_folder) as folder:
                if not self._load_and_check(folder, saved.trust_remote_code):
                    self.hardware = replace(self.hardware, fast_path=False, onednn=False)
                    self._load_and_check(folder, saved.trust_remote_code)
        except BadParameter as problem:
            fix = problem.fix.replace("`trust_remote_code: true`", "--trust-remote-code")
            raise InputError(f"the model {problem.cause}", fix) from None

    def _load_and_check(self, folder: Path, trust_remote_code: bool) -> bool:
        """Returns False if the fast path gives this model other outputs than its library does."""
        module = self.load(folder, trust_remote_code).to(self.device).eval().requires_grad_(False)
        reuse_freed_memory()
        with torch.no_grad():
            return not (self.hardware.fast_path and probe_problem(module, self.fast_path_probe()))

    def load(self, folder: Path, trust_remote_code: bool) -> nn.Module:
        raise NotImplementedError

    def fast_path_probe(self) -> Probe | None:
        return None

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        """The columns that `compute` gives for these texts. The first is `prediction`."""
        raise NotImplementedError

    def compute(self, texts: Texts) -> list[Any]:
        raise NotImplementedError

    def has_prompt_for(self, role: str) -> bool:
        """Whether the same text would get another prediction in another role."""
        return False

    def predict(self, texts: Texts) -> pa.Table:
        schema = self.schema(list(texts))
        if not any(texts.values()):
            return schema.empty_table()
        try:
            with torch.no_grad():
                return pa.table(self.compute(texts), schema=schema)
        except NotFinite:
            raise HptuneError("The model's outputs are NaN or infinite.", "Use another model.") from None


class ModelPredictor(Predictor, Generic[Model]):
    """Runs the model class that its task trains, and lays out the results as columns."""

    model_class: type[Model]

    @classmethod
    def to_onnx(cls, folder: Path, trust_remote_code: bool = False) -> float:
        """Replaces the weights in an export by an ONNX graph. Returns its largest difference from torch."""
        cpu = Hardware.resolve("cpu", "fp32", fast_path=False)
        return onnx_export.convert(folder, lambda: cls.model_class.load(folder, cpu, trust_remote_code).onnx_graph())

    def load(self, folder: Path, trust_remote_code: bool) -> nn.Module:
        self.task_model = self.model_class.load(folder, self.hardware, trust_remote_code)
        return self.task_model.model

    def fast_path_probe(self) -> Probe | None:
        return self.task_model.fast_path_probe(self.task_model.tokenize(pa.table({"text": SAMPLE_TEXTS})))
