"""The base class of the predictors, which run a saved model on new texts. They need no study."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa
import torch
import transformers

from hptune.core.errors import BadParameter, HptuneError, InputError
from hptune.data.model_inputs import SavedModel
from hptune.models.lora_adapter import plain_model
from hptune.models.onnx_export import export_onnx
from hptune.models.task_model import NotFinite, TaskModel
from hptune.training.fastpath.check import probe_problem
from hptune.training.hardware import Hardware, reuse_freed_memory
from hptune.training.learner import Probe

Texts = Mapping[str, list[str]]
"""A list for each role."""

Model = TypeVar("Model", bound=TaskModel)

_SAMPLE_TEXTS = ["a short text", "a text that is a little longer than the other one", "a"]
"""For checking the fast path."""


class Predictor(Generic[Model]):
    """Runs the model class that its task trains, and lays out the results as columns."""

    model_class: type[Model]
    batch_rows = 1024

    def __init__(self, saved: SavedModel) -> None:
        self.inputs, self.hardware = saved.inputs, Hardware.resolve("auto", "fp32", fast_path=saved.fast_path)
        transformers.logging.disable_progress_bar()
        with blaming_the_model(), plain_model(saved.folder, saved.base_folder) as folder:
            if not self._load_and_check(folder, saved.trust_remote_code):
                self.hardware = replace(self.hardware, fast_path=False, onednn=False)
                self._load_and_check(folder, saved.trust_remote_code)

    @classmethod
    def to_onnx(cls, folder: Path, trust_remote_code: bool = False) -> float:
        """Replaces the weights in an export by an ONNX graph. Returns its largest difference from torch."""
        cpu = Hardware.resolve("cpu", "fp32", fast_path=False)
        # No variable keeps the model: on NFS, deleting a file that is still mapped would leave a hidden copy behind.
        difference = export_onnx(cls.model_class.load(folder, cpu, trust_remote_code).onnx_graph(), folder)
        shutil.rmtree(folder / "language_model", ignore_errors=True)
        for file in [*folder.rglob("*.safetensors*"), *folder.rglob("*.pt")]:
            file.unlink()
        return difference

    def _load_and_check(self, folder: Path, trust_remote_code: bool) -> bool:
        """Returns False if the fast path gives this model other outputs than its library does."""
        self.task_model = self.load(folder, trust_remote_code)
        module = self.task_model.model.to(self.hardware.device).eval().requires_grad_(False)
        reuse_freed_memory()
        with torch.no_grad():
            return not (self.hardware.fast_path and probe_problem(module, self.fast_path_probe()))

    def load(self, folder: Path, trust_remote_code: bool) -> Model:
        return self.model_class.load(folder, self.hardware, trust_remote_code)

    def fast_path_probe(self) -> Probe | None:
        return self.task_model.fast_path_probe(self.task_model.tokenize(pa.table({"text": _SAMPLE_TEXTS})))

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


@contextmanager
def blaming_the_model() -> Iterator[None]:
    """`predict` has no study file, whose parameter an error could name."""
    try:
        yield
    except BadParameter as problem:
        fix = problem.fix.replace("`trust_remote_code: true`", "--trust-remote-code")
        raise InputError(f"the model {problem.cause}", fix) from None
