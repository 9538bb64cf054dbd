"""What Hugging Face's trainers call the parameters. A study is stored and shown under hptune's own names."""

from collections.abc import Mapping
from typing import Any

ALIASES = {
    "learning_rate": "lr",
    **dict.fromkeys(("num_train_epochs", "num_epochs"), "epochs"),
    **dict.fromkeys(("per_device_train_batch_size", "train_batch_size"), "batch_size"),
    "gradient_accumulation_steps": "accumulation_steps",
    "lr_scheduler_type": "scheduler",
    "optim": "optimizer",
    "adam_epsilon": "optimizer.eps",
    **dict.fromkeys(("model_name_or_path", "model_name"), "model"),
    **dict.fromkeys(("max_seq_length", "max_source_length"), "max_length"),
    "label_smoothing_factor": "label_smoothing",
    "generation_num_beams": "generation.num_beams",
    "generation_max_length": "generation.max_length",
    "early_stopping_patience": "patience",
    "early_stopping_threshold": "tolerance",
    **{f"lora_{name}": f"lora.{name}" for name in ("r", "alpha", "dropout")},
}
NEAR_NAMES = {
    "momentum": "optimizer.momentum",
    **dict.fromkeys(("betas", "adam_beta1", "adam_beta2"), "optimizer.betas"),
}
"""Names that are only suggested, because their values are written in another way or their meaning is less certain."""
ELSEWHERE = {
    **dict.fromkeys(("fp16", "bf16"), "`precision`, at the top of the file"),
    **dict.fromkeys(("seed", "n_trials", "trials"), "a key under `search`: `seed` or `trials`"),
    "output_dir": "`output`, at the top of the file",
    "metric_for_best_model": "`metric`, at the top of the file",
}
"""A trainer's arguments that are no parameters here."""
ALIASED_TASKS = ("embedding", "classification", "multitask", "seq2seq", "causal_lm", "torch")
"""Any other task's parameters are the user's own, under the user's names."""


def own_names(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """An alias stays if its parameter is there under another name too, so that the clash can be reported."""
    result: dict[Any, Any] = {}
    for name, value in values.items():
        own = ALIASES.get(name, name)
        result[name if own in values or own in result else own] = value
    return result


def with_own_conditions(written: Any) -> Any:
    if isinstance(written, list):
        return list(map(with_own_conditions, written))
    if isinstance(written, dict) and isinstance(written.get("when"), dict):
        return {**written, "when": own_names(written["when"])}
    return written
