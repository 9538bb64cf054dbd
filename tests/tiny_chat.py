"""Tiny chat models, whose templates are written after those of published ones, and conversations for them."""

import importlib.util
import json
import re
from pathlib import Path

from tests import tiny

# The generation marks are for transformers' own mask, which the tests compare with. hptune does not read them.
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
        "{{ '<|im_start|>system\nbe kind<|im_end|>\n' }}{% endif %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
        "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "llama-3": (
        "{{ bos_token }}{% for m in messages %}{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim + '<|eot_id|>' }}{% endgeneration %}"
        "{% else %}{{ m.content | trim + '<|eot_id|>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
    ),
    "llama-2": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' }}"
        "{% if loop.first and system %}{{ '<<SYS>>\n' + system + '\n<</SYS>>\n\n' }}{% endif %}"
        "{{ m.content + ' [/INST]' }}{% else %}"
        "{% generation %}{{ ' ' + m.content + ' ' + eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    ),
    "gemma": (
        "{{ bos_token }}{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}"
        "{% endif %}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Conversation roles must alternate') }}{% endif %}{% if m.role == 'assistant' %}"
        "{{ '<start_of_turn>model\n' }}{% generation %}{{ m.content | trim + '<end_of_turn>' }}{% endgeneration %}"
        "{% else %}{{ '<start_of_turn>user\n' + m.content | trim + '<end_of_turn>' }}{% endif %}{{ '\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
    ),
    # Only the last turn keeps its reasoning, and gets an empty one if it has none.
    "qwen-3": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role != 'assistant' %}{{ m.content }}"
        "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}{% elif '</think>' in m.content %}"
        "{{ m.content }}{% else %}{{ '<think></think>' + m.content }}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    # No turn keeps its reasoning, and the prompt opens it.
    "deepseek-r1": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ 'Assistant:' + m.content.split('</think>')[-1] + eos_token }}{% else %}{{ m.role + ':' + m.content }}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:<think>' }}{% endif %}"
    ),
    # The system turn goes into the last message, and only if that is the user's.
    "mistral": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}{{ bos_token }}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}{{ '[INST] ' }}"
        "{% if loop.last and system %}{{ system + '\n\n' }}{% endif %}{{ m.content + '[/INST]' }}"
        "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    # No token ends a turn.
    "plain": (
        "{% for m in messages %}{{ '### ' + m.role + ':\n' + m.content + '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### assistant:\n' }}{% endif %}"
    ),
}
_SENTENCEPIECE = ("llama-2", "gemma", "mistral", "sentencepiece")
_SPECIAL = [
    *("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<mask>"),
]

PUBLISHED = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
"""trl's wheel holds the templates of published models."""


def tokenizer(style):
    """A style is in TEMPLATES or in PUBLISHED. Any other has no template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    template, markers = TEMPLATES.get(style), []
    if not template and (file := PUBLISHED / f"{style}.jinja").exists():
        template = file.read_text("utf-8")
        markers = sorted(set(re.findall(r"<[|\uff5c][\w\u2581|\uff5c]+>|<\w+\|>|<\w+_of_\w+>", template)))
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if style in _SENTENCEPIECE:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), ["\n", *map(chr, range(33, 127))]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    words = " ".join([*tiny.WORDS[4:], "user assistant system model be kind yes yes Answer:yes"])
    trainer = trainers.BpeTrainer(special_tokens=_SPECIAL + markers, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([words], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    if markers and "think>" in template:
        backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def model(folder, style, architecture="llama"):
    """The model's own files stop it only at `</s>`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    (words := tokenizer(style)).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
    tokens = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, initializer_range=0.1, **sizes, **tokens)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(Path(folder).absolute())


def conversation(*contents, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def conversations(count, seed=0, system=None):
    """With one or two exchanges."""
    rows = [list(row.values()) for row in tiny.rows("generated", count + 1, seed)]
    return [conversation(*rows[at], *rows[at + 1][: at % 2 * 2], system=system) for at in range(count)]


def study(model, train, validation=None, params=None, **keys):
    data = {"train": "train.jsonl", "validation": "validation.jsonl"}
    for file, rows in zip(data.values(), (train, validation or conversations(6, seed=1)), strict=True):
        Path(file).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in rows))
    return tiny.study(model, "generated", params, task="causal_lm", **keys) | {"data": data}
