"""Embeds texts, or scores pairs of them, with a saved sentence-transformers model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from hptune.core.errors import HptuneError
from hptune.data.table import TEXT
from hptune.models.predictor import SAMPLE_TEXTS, Predictor, Texts
from hptune.tasks.embedding.forward import FastForward
from hptune.tasks.embedding.models import ModelCache
from hptune.tasks.embedding.tokens import Tokens, is_plain, prompt_name_of
from hptune.training.learner import Probe


class EmbeddingPredictor(Predictor):
    def load(self, folder: Path, trust_remote_code: bool) -> nn.Module:
        self.model = ModelCache(folder, trust_remote_code).load(str(folder), str(folder))
        self._plain = is_plain(self.model)
        self._forward = FastForward(self.model, self.hardware, self._plain)
        self._forward.known_code = not trust_remote_code
        return self.model

    def fast_path_probe(self) -> Probe | None:
        return self._forward.probe(self.model, Tokens(self.model, pa.array(SAMPLE_TEXTS, TEXT), None, self._plain))

    def has_prompt_for(self, role: str) -> bool:
        prompts = self.model.prompts
        return bool(prompt_name_of(role)) and (prompts.get("query") or "") != (prompts.get("document") or "")

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        if len(roles) == 2:
            return pa.schema({"prediction": pa.float64()})
        width = str(self.model.get_embedding_dimension())
        return pa.schema([pa.field("prediction", pa.list_(pa.float32()), metadata={"width": width})])

    def _embed(self, role: str, texts: list[str]) -> Tensor:
        if not self.hardware.fast_path:
            self._forward.path, self._forward.hardware = "padded", self.hardware
        cells = pa.array(texts, TEXT).dictionary_encode()
        tokens = Tokens(self.model, cells.dictionary, prompt_name_of(role), self._plain)
        if not (embeddings := self._forward.embed(self.model, tokens)).isfinite().all():
            raise HptuneError("The model's embeddings are NaN or infinite.", "Use another model.")
        return embeddings[torch.tensor(cells.indices.to_numpy())]

    def compute(self, texts: Texts) -> list[Any]:
        embeddings = [self._embed(role, column) for role, column in texts.items()]
        if len(embeddings) == 2:
            return [self.model.similarity_pairwise(*embeddings).cpu().double().numpy().round(6)]
        vectors = embeddings[0].cpu().numpy()
        offsets = np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32)
        return [pa.ListArray.from_arrays(offsets, vectors.ravel())]
