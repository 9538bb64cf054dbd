"""The multitask task: classification, with a language-model loss on the same backbone."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from hptune.core.errors import BadParameter
from hptune.core.protocols import RunConfig
from hptune.models.pretrained import fills_masks, sees_next_token
from hptune.tasks.classification.learner import ClassificationLearner
from hptune.tasks.classification.task import ClassificationTask
from hptune.training.evaluation_batches import by_length
from hptune.training.fastpath.patching import patch_forward
from hptune.training.fastpath.vocabulary import logits_at
from hptune.training.hardware import Hardware, on_device
from hptune.training.learner import Batch, Probe
from hptune.training.sequences import TokenBatch

_LM_FOLDER = "language_model"
_MASK_PROBABILITY = 0.15


class MultitaskTask(ClassificationTask):
    token_metrics = ("loss", "lm_loss")

    def build(self, config: RunConfig, hardware: Hardware, weights: Path | None = None) -> "MultitaskLearner":
        settings = config.settings
        classifier, head = self.load_classifier(config, hardware, weights)
        model, source = classifier.model, weights or settings["model"]
        if model.config.is_encoder_decoder:
            raise BadParameter("model", f"names {source}, which has a decoder.", "Choose an encoder or a GPT.")
        # An export keeps its language-model head in a folder of its own.
        if (head_folder := self.study.folder / Path(source).expanduser() / _LM_FOLDER).is_dir():
            source = head_folder if weights else str(head_folder)
        masked = fills_masks(model.config, classifier.tokenizer)
        if not masked and sees_next_token(model.config):
            cause = f"names {source}, which sees the next token and cannot fill in masked ones."
            raise BadParameter("model", cause, "Choose a masked language model or a GPT.")
        language = self.load_model(AutoModelForMaskedLM if masked else AutoModelForCausalLM, source, config)
        tied = language.get_output_embeddings().weight is language.get_input_embeddings().weight
        setattr(language, language.base_model_prefix, model.base_model)
        if tied:
            language.get_output_embeddings().weight = model.get_input_embeddings().weight
        if settings.get("adaptation") in ("lora", "adapters"):
            for weight in set(language.parameters()) - set(model.parameters()):
                weight.requires_grad_(False)
        return MultitaskLearner(self, settings, classifier, head, language=language)


class MultitaskLearner(ClassificationLearner):
    """A GPT-style model predicts each next token, in the classifier's forward pass. An encoder fills in masked ones."""

    def __init__(self, *classifier_arguments: Any, language: Any) -> None:
        super().__init__(*classifier_arguments)
        self.module.add_module("language_model", language.to(self.device).train())
        self.language, self._masked = language, fills_masks(self.model.config, self.tokenizer)
        self.task_model.reads_all_tokens, settings = not self._masked, self.settings
        self.terms = {"classification_loss": settings["classification_weight"], "lm_loss": settings["lm_weight"]}
        self.facts["language_model"] = "masked" if self._masked else "causal"

    def predicted_tokens(self) -> np.ndarray:
        return np.append(self.inputs("validation").flat["input_ids"], self._masked)

    def _target_mask(self, tokens: TokenBatch) -> np.ndarray:
        """Which tokens the language model is to predict."""
        if not self._masked:
            return tokens.real & (np.arange(tokens.real.shape[1]) > 0)
        maskable = tokens.real & ~np.isin(tokens.arrays["input_ids"], self.tokenizer.all_special_ids)
        # One draw for each real token, so that a row's mask does not depend on how rows are batched.
        draws = np.ones(maskable.shape)
        draws[maskable] = np.random.random(maskable.sum())
        return maskable & ((draws < _MASK_PROBABILITY) | (draws == draws.min(1, keepdims=True)))

    def load(self, rows: np.ndarray, split: str = "train") -> Batch:
        batch = super().load(rows, split)
        is_target = self._target_mask(batch.inputs[0])
        return Batch((*batch.inputs, is_target), (float(np.sum(batch.weight)), int(is_target.sum())), batch.tokens)

    def _language_logits(self, tokens: TokenBatch, is_target: np.ndarray, backbone_output: Any = None) -> Tensor:
        """The logits for the target tokens. The fast path reuses the backbone's output for them, if it is given."""
        ids, backbone = tokens.arrays["input_ids"], self.model.base_model
        read = is_target if self._masked else np.roll(is_target, -1, 1)
        if self._masked:
            masked_ids = np.where(is_target, self.tokenizer.mask_token_id, ids)
            tokens = TokenBatch({**tokens.arrays, "input_ids": masked_ids}, tokens.real)
        if self.task_model.fast_path and backbone_output is not None and not self._masked:
            patch = patch_forward(backbone, lambda *_, **__: backbone_output)
        else:
            patch = self.task_model.packed(backbone, tokens, read)
        with self.task_model.computing(), patch:
            return logits_at(self.language, tokens.tensors(self.device), read, self.task_model.fast_path)

    def _language_loss(self, tokens: TokenBatch, is_target: np.ndarray, backbone_output: Any = None) -> Tensor:
        """The sum over the target tokens."""
        targets = on_device(tokens.arrays["input_ids"][is_target], self.device).long()
        return cross_entropy(self._language_logits(tokens, is_target, backbone_output), targets, reduction="sum")

    def fast_path_probe(self) -> Probe:
        tokens = self.inputs("validation").sample()
        is_target = tokens.real & (np.arange(tokens.real.shape[1]) % 2 == 1)

        def outputs() -> list[Tensor]:
            logits, backbone_output = self.task_model.logits_and_backbone_output(tokens)
            return [logits, self._language_logits(tokens, is_target, backbone_output)]

        return self.task_model.probe_of(outputs)

    def loss(self, batch: Batch) -> Tensor:
        tokens, targets, is_target = batch.inputs
        logits, backbone_output = self.task_model.logits_and_backbone_output(tokens)
        classification = self.criterion(logits, targets)
        language = self._language_loss(tokens, is_target, backbone_output) / max(1, int(is_target.sum()))
        return torch.stack([classification, language])

    def evaluate(self, split: str) -> dict[str, float]:
        sequences, total, count = self.inputs(split), 0.0, 0
        for rows in by_length(sequences.lengths, self.device, len(self.tokenizer)):
            is_target = self._target_mask(tokens := sequences.batch(rows))
            total += self._language_loss(tokens, is_target).item()
            count += int(is_target.sum())
        result = super().evaluate(split)
        result |= {"classification_loss": result["loss"], "lm_loss": total / max(1, count)}
        return result | {"loss": sum(factor * result[name] for name, factor in self.terms.items())}

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.language.save_pretrained(folder / _LM_FOLDER)
        self.tokenizer.save_pretrained(folder / _LM_FOLDER)
