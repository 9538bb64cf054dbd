"""A GPT-style model: how rows become its prompts and its training tokens, and how it answers."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np
from torch import Tensor
from transformers import AutoModelForCausalLM

from hptune.core.metrics import as_list
from hptune.models.pretrained import max_positions
from hptune.models.text_generation.generator import TextGenerator
from hptune.tasks.causal_lm.chat import ChatTemplate, Conversation, answered_conversations
from hptune.tasks.causal_lm.prompts import Encoder, Ids, Limit, Turn, start_tokens
from hptune.training.fastpath.vocabulary import logits_at
from hptune.training.sequences import Sequences, TokenBatch

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


class CausalLMModel(TextGenerator):
    """Without a chat template, a conversation is a prompt and its completion, or the prompt alone."""

    auto_class = AutoModelForCausalLM
    chat: ChatTemplate | None = None

    def use_template(self, model_name: str) -> None:
        self.chat = ChatTemplate(self.tokenizer, model_name)

    @cached_property
    def start_tokens(self) -> Ids:
        return start_tokens(self.tokenizer)

    @property
    def limit(self) -> Limit:
        return Limit(self.tokenizer.model_max_length, None if self.chat else len(self.start_tokens))

    def logits(self, tokens: TokenBatch, is_target: np.ndarray) -> Tensor:
        """A row for each target, from the token before it."""
        read = np.roll(is_target, -1, 1)
        with self.computing(), self.packed(self.model.base_model, tokens, read):
            return logits_at(self.model, tokens.tensors(self.device), read, self.fast_path)

    @property
    def stop_tokens(self) -> Ids:
        tokens = self.model.generation_config.eos_token_id
        return [] if tokens is None else as_list(tokens)

    def stop_after_answer(self) -> None:
        for end_token in reversed(self.chat.end_tokens if self.chat else [self.tokenizer.eos_token_id]):
            if end_token not in (known := self.stop_tokens):
                self.model.generation_config.eos_token_id = [end_token, *known] if known else end_token

    def turn_off_sampling(self) -> None:
        """An instruct model's files often ask for sampling, and transformers' pipeline samples unless forbidden."""
        self.model.generation_config.do_sample = False
        for name in SAMPLING_OPTIONS:
            setattr(self.model.generation_config, name, None)

    def default_to_new_tokens(self, count: int) -> None:
        config = self.model.generation_config
        config.max_new_tokens, config.max_length = config.max_new_tokens or count, None

    def turns(self, columns: Mapping[str, list[str]]) -> Iterator[list[Turn]]:
        """The answers in each row, with their prompts."""
        if self.chat:
            yield from (self.chat.turns(messages, self.limit) for messages in answered_conversations(columns))
        elif prompts := columns["source"]:
            answers = Encoder.of(self.tokenizer).continuations(prompts, columns["target"])
            for prompt, answer in zip(self._plain_prompts(prompts), answers, strict=True):
                yield [Turn(prompt, [*answer, self.tokenizer.eos_token_id])]

    def _plain_prompts(self, texts: list[str]) -> list[Ids]:
        return self.tokenizer(texts, verbose=False)["input_ids"]

    @property
    def prompt_limit(self) -> int:
        """The most tokens of a prompt that leave the model positions for an answer."""
        if not (positions := max_positions(self.model.base_model)):
            return self.limit.tokens
        return min(self.limit.tokens, max(positions - self.model.generation_config.max_new_tokens, positions // 2))

    def prompts(self, asked: Iterable[Conversation]) -> Sequences:
        """What the model reads to write each conversation's next turn."""
        ids = map(self.chat.prompt, asked) if self.chat else self._plain_prompts([row[0]["content"] for row in asked])
        length = self.prompt_limit
        shortened = [self.limit.shortened(prompt, length) for prompt in ids]
        return Sequences.of([{"input_ids": shortened}], self.tokenizer.pad_token_id)

    def new_token_limits(self, prompts: Sequences) -> np.ndarray:
        limits = np.full(len(prompts), self.model.generation_config.max_new_tokens)
        positions = max_positions(self.model.base_model)
        return np.minimum(limits, positions - prompts.lengths) if positions else limits

    def write(self, prompts: TokenBatch, new_tokens: int) -> list[str]:
        # A repetition penalty counts the padding too, so each row is padded with a token that it holds anyway.
        ids = prompts.arrays["input_ids"]
        padded = TokenBatch({"input_ids": np.where(prompts.real, ids, ids[:, :1])}, prompts.real).left_padded()
        options = {"pad_token_id": self.tokenizer.pad_token_id, "tokenizer": self.tokenizer}
        generated = self.model.generate(**padded.tensors(self.device), max_new_tokens=new_tokens, **options)
        return list(map(self._decode, generated[:, ids.shape[1] :].tolist()))

    def _decode(self, ids: Ids) -> str:
        stops = self.stop_tokens
        ids = ids[: next((index for index, token in enumerate(ids) if token in stops), len(ids))]
        return self.chat.answer(ids) if self.chat else self.tokenizer.decode(ids, skip_special_tokens=True)
