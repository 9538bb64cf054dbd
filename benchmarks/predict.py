"""How fast is `predict`, beside transformers' pipeline and sentence-transformers' `encode` at their best batch size?

    HPTUNE_DATA=/path/to/data python -m benchmarks.predict [--rows N]

Each side starts with its model loaded and a list of texts, and ends with the results in memory.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from benchmarks.workloads import MINILM, read_public
from hptune.api.predict import Request, load_predictor, predict_in_memory
from hptune.data.model_inputs import ModelInputs, SavedModel

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH_SIZES, ROUNDS = (8, 16, 32, 64, 128), 3


def seconds(work: Callable[[], object], rounds: int = ROUNDS) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def at_best_batch_size(work: Callable[..., object]) -> tuple[float, int]:
    size = min(BATCH_SIZES, key=lambda size: seconds(partial(work, batch_size=size), rounds=1))
    return seconds(partial(work, batch_size=size)), size


def by_hptune(model: str, inputs: ModelInputs, texts: list[str]) -> float:
    saved = SavedModel(Path(hf_hub_download(model, "config.json")).parent, inputs)
    return seconds(partial(predict_in_memory, saved, load_predictor(saved), texts, Request(progress=False)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=128)
    count = parser.parse_args().rows
    texts = random.Random(0).sample([row["text"] for row in read_public("banking77/test.csv")], count)
    classify, encoder = transformers.pipeline("text-classification", CLASSIFIER), SentenceTransformer(MINILM)
    # The stock side runs first, because hptune changes how the process allocates memory.
    stock = {
        "pipeline": at_best_batch_size(partial(classify, texts)),
        "pipeline, texts sorted by length": at_best_batch_size(partial(classify, sorted(texts, key=len))),
        "encode": at_best_batch_size(partial(encoder.encode, texts)),
    }
    classes = by_hptune(CLASSIFIER, ModelInputs("classification", "", ["text"], "label"), texts)
    vectors = by_hptune(MINILM, ModelInputs("embedding", "", ["text"]), texts)
    print("| Stock | Batch size | Stock, rows/s | hptune, rows/s | Speed-up |\n|---|---|---|---|---|")
    for name, (stock_seconds, size) in stock.items():
        ours = vectors if name == "encode" else classes
        print(f"| {name} | {size} | {count / stock_seconds:,.0f} | {count / ours:,.0f} | {stock_seconds / ours:.1f}x |")


if __name__ == "__main__":
    main()
