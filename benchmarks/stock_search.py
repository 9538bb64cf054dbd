"""The stock route that speed.py times: Optuna around SentenceTransformerTrainer, with a checkpoint each epoch."""

import csv
import json
import sys
import time
from pathlib import Path

import optuna
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss


def columns(path: str) -> dict[str, list]:
    with Path(path).open(encoding="utf-8", newline="") as file:
        first, second, score = zip(*csv.reader(file), strict=True)
    return {"sentence1": list(first), "sentence2": list(second), "score": [float(value) / 5 for value in score]}


def main() -> None:
    study = json.loads(Path(sys.argv[1]).read_text())
    params = study["params"]
    train = Dataset.from_dict(columns(study["data"]["train"]))
    evaluator = EmbeddingSimilarityEvaluator(*columns(study["data"]["validation"]).values(), write_csv=False)
    seconds = []

    def objective(trial: optuna.Trial) -> float:
        start = time.perf_counter()
        model = SentenceTransformer(params["model"], device="cpu")
        arguments = SentenceTransformerTrainingArguments(
            output_dir=f"trial-{trial.number}",
            num_train_epochs=params["epochs"],
            per_device_train_batch_size=params["batch_size"],
            learning_rate=params["lr"],
            warmup_steps=params["warmup_ratio"],
            bf16=study["precision"] == "bf16",
            use_cpu=True,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = SentenceTransformerTrainer(
            model=model, args=arguments, train_dataset=train, loss=CosineSimilarityLoss(model), evaluator=evaluator
        )
        trainer.train()
        seconds.append(time.perf_counter() - start)
        return max(entry.get("eval_spearman_cosine", -1) for entry in trainer.state.log_history)

    search = optuna.create_study(storage="sqlite:///stock.db", direction="maximize")
    search.optimize(objective, n_trials=1)
    Path("result.json").write_text(json.dumps({"value": search.best_value, "seconds": seconds[0]}))


if __name__ == "__main__":
    main()
