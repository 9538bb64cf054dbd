"""What can be said of an optimizer's name without torch."""

_TRAINER_NAMES = dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf"), "AdamW")
UNSUITED = {
    "LBFGS": "needs the same loss several times a step, which dropout and changing batches do not give",
    "Adahessian": "needs second derivatives, which the attention kernels do not have",
    "Lookahead": "only wraps another optimizer (Ranger is Lookahead around RAdam)",
    "Muon": "updates only 2-D weights, and would leave biases and norms without an optimizer",
    "SparseAdam": "needs sparse gradients, and these models' are dense",
    "Shampoo": "inverts a vocabulary-by-vocabulary matrix at every step",
}


def spell_optimizer(name: str) -> str:
    for unsuited, reason in UNSUITED.items():
        if name.lower().rpartition(".")[2] == unsuited.lower():
            raise ValueError(f"cannot be {name}: it {reason}. Choose another, such as AdamW.")
    return _TRAINER_NAMES.get(name.lower(), name)
