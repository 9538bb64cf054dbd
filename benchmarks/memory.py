"""Peak memory of a LoRA trial on a large model, against peft with the stock Trainer. Each runs as a whole process.

    python -m benchmarks.memory [MODEL ...]

The models are real architectures with random weights, stored in bf16 as published ones are, and both sides train in
bf16 on the CPU. The 7b model needs 14 GB of disk and 19 GB of memory. On a CPU without bf16 instructions, both sides
compute their matrix products as `widened_products/sitecustomize.py` describes.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import random_models
from benchmarks.processes import ENVIRONMENT, measure
from hptune.training.devices import fastest_precision

MODELS = {
    "0.5b": {"hidden_size": 1280, "intermediate_size": 3456, "num_hidden_layers": 22, "num_attention_heads": 20},
    "1.3b": {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 24, "num_attention_heads": 16},
    "7b": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32},
}
WORDS = {"source": 20, "target": 30}
ROWS = {"train": 8, "validation": 4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    transformers.logging.disable_progress_bar()
    if fastest_precision(torch.device("cpu")) != "bf16":
        ENVIRONMENT["PYTHONPATH"] += os.pathsep + str(Path(__file__).absolute().with_name("widened_products"))
    for name in parser.parse_args().models or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder, generator = Path(scratch), np.random.default_rng(0)
            config = {"model_type": "llama", **MODELS[name]}
            # A process of its own gives the model's memory back before the sides need it.
            with ProcessPoolExecutor(1) as writer:
                model = writer.submit(random_models.write_model, folder / "model", config, "bfloat16").result()
            study = {
                "task": "causal_lm",
                "data": {
                    split: random_models.write_rows(folder / f"{split}.jsonl", WORDS, count, generator)
                    for split, count in ROWS.items()
                },
                "params": {"model": model, "adaptation": "lora", "lora.r": 8, "epochs": 1, "batch_size": 4},
                "metric": "loss",
                "search": {"trials": 1, "pruner": "none", "seed": 0},
                "precision": "bf16",
                "device": "cpu",
            }
            study["params"] |= {"lr": 2e-4, "warmup_ratio": 0}
            stock, ours = (measure(side, study, tempfile.mkdtemp(dir=folder)) for side in ("stock", "hptune"))
        for side, run in (("stock", stock), ("hptune", ours)):
            ratio = run["memory"] / stock["memory"]
            print(f"{name:5} {side:7}{run['memory']:7,.0f} MiB  {ratio:.2f}x {run['seconds']:5.0f} s", flush=True)


if __name__ == "__main__":
    main()
