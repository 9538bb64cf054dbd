"""Makes a GPT-style model stop at its end token, and generates its answers to prompts."""

from typing import Any

import numpy as np
import torch

from hptune.config.space import Settings
from hptune.core.metrics import as_list
from hptune.models.pretrained import max_positions
from hptune.models.text_generation.settings import generation_batches
from hptune.tasks.causal_lm.chat import ChatTemplate
from hptune.training.sequences import Sequences, TokenBatch

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


def stop_tokens(config: Any) -> list[int]:
    return [] if config.eos_token_id is None else as_list(config.eos_token_id)


def stop_at(config: Any, end_token: int) -> None:
    if end_token not in (known := stop_tokens(config)):
        config.eos_token_id = [end_token, *known] if known else end_token


def turn_off_sampling(config: Any) -> None:
    """An instruct model's files often ask for sampling, and transformers' pipeline samples unless they forbid it."""
    config.do_sample = False
    for name in SAMPLING_OPTIONS:
        setattr(config, name, None)


def prompt_limit(model: Any, max_length: int) -> int:
    """The most tokens of a prompt that leave the model positions for an answer."""
    if not (positions := max_positions(model.base_model)):
        return max_length
    return min(max_length, max(positions - model.generation_config.max_new_tokens, positions // 2))


def generate_answers(
    model: Any, tokenizer: Any, prompts: Sequences, settings: Settings, chat: ChatTemplate | None
) -> list[str]:
    config, answers = model.generation_config, [""] * len(prompts)
    room = np.full(len(prompts), config.max_new_tokens)
    if positions := max_positions(model.base_model):
        room = np.minimum(room, positions - prompts.lengths)
    order = np.argsort(-prompts.lengths, kind="stable")
    # Only rows with the same room share a batch, so that no answer depends on the others.
    for tokens in np.unique(room).tolist():
        for rows in generation_batches(order[room[order] == tokens], settings):
            inputs = _left_padded(prompts.batch(rows), model.device)
            options = {"max_new_tokens": tokens, "pad_token_id": tokenizer.pad_token_id, "tokenizer": tokenizer}
            generated = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
            for row, ids in zip(rows, generated.tolist(), strict=True):
                end = next((index for index, token in enumerate(ids) if token in stop_tokens(config)), len(ids))
                answers[row] = chat.answer(ids[:end]) if chat else tokenizer.decode(ids[:end], skip_special_tokens=True)
    return answers


def _left_padded(batch: TokenBatch, device: torch.device) -> dict[str, torch.Tensor]:
    """A repetition penalty counts the padding too, so each row is padded with a token that it holds anyway."""
    ids = batch.arrays["input_ids"]
    return TokenBatch({"input_ids": np.where(batch.real, ids, ids[:, :1])}, batch.real).left_padded().tensors(device)
