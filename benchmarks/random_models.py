"""Real architectures with random weights, and texts of random words, for benchmarks that need no network."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
VOCABULARY = 30_000


def write_model(folder: Path, config: dict[str, Any], dtype: str = "float32") -> str:
    words = [*SPECIAL_TOKENS, *(f"w{number}" for number in range(VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if config["model_type"] == "bert":
        backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 2), ("[SEP]", 3)])
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[SEP]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=512, **special).save_pretrained(
        folder
    )
    sizes = transformers.AutoConfig.for_model(**config, vocab_size=len(words), bos_token_id=2, eos_token_id=3)
    auto_class = transformers.AutoModel if config["model_type"] == "bert" else transformers.AutoModelForCausalLM
    auto_class.from_config(sizes, dtype=dtype).save_pretrained(folder, max_shard_size="2GB")
    return str(folder)


def write_rows(
    file: Path, lengths: dict[str, int], count: int, generator: np.random.Generator, classes: int = 0
) -> str:
    """`lengths` holds the median number of words for each column."""

    def text(words: int) -> str:
        length = int(np.clip(generator.lognormal(np.log(words), 0.6), 2, 240))
        return " ".join(f"w{number}" for number in generator.integers(VOCABULARY, size=length))

    with file.open("w") as lines:
        for index in range(count):
            row = {role: text(words) for role, words in lengths.items()}
            label = {"label": f"class {index % classes}"} if classes else {}
            print(json.dumps(row | label), file=lines)
    return str(file)
