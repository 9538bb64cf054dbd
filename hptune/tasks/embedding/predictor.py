"""Embeds texts, or scores pairs of them, with a saved sentence-transformers model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from hptune.models.predictor import Predictor, Texts
from hptune.tasks.embedding.model import Embedder
from hptune.tasks.embedding.tokens import prompt_name_of


class EmbeddingPredictor(Predictor[Embedder]):
    model_class = Embedder

    def has_prompt_for(self, role: str) -> bool:
        prompts = self.task_model.model.prompts
        return bool(prompt_name_of(role)) and (prompts.get("query") or "") != (prompts.get("document") or "")

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        if len(roles) == 2:
            return pa.schema({"prediction": pa.float64()})
        width = str(self.task_model.model.get_embedding_dimension())
        return pa.schema([pa.field("prediction", pa.list_(pa.float32()), metadata={"width": width})])

    def compute(self, texts: Texts) -> list[Any]:
        columns = [self.task_model.tokenize(pa.table({role: cells})) for role, cells in texts.items()]
        embeddings = [self.task_model.embed(tokens)[torch.tensor(ids)] for tokens, ids in columns]
        if len(embeddings) == 2:
            return [self.task_model.model.similarity_pairwise(*embeddings).cpu().double().numpy().round(6)]
        vectors = embeddings[0].cpu().numpy()
        offsets = np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32)
        return [pa.ListArray.from_arrays(offsets, vectors.ravel())]
