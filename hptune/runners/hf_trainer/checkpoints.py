"""Tells the model in a Trainer's checkpoint from the state that only resuming needs."""

import json
import os
import shutil
from fnmatch import fnmatch
from pathlib import Path

_TRAINER_STATE = "trainer_state.json"
_STATE_PATTERNS = (
    *(_TRAINER_STATE, "training_args.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    *("optimizer.pt*", "optimizer.bin", "optimizer_[0-9]*"),
    # DeepSpeed's.
    *("global_step*", "latest", "zero_to_fp32.py"),
)


def model_files(checkpoint: Path) -> list[Path]:
    """Its files and folders that make the model, with the tokenizer."""
    return [path for path in checkpoint.iterdir() if not any(fnmatch(path.name, state) for state in _STATE_PATTERNS)]


def link_model(checkpoint: Path, folder: Path) -> list[str]:
    """Puts the model in the folder without copying it, in the place of any earlier one. Returns its names."""
    folder.mkdir(exist_ok=True)
    paths = model_files(checkpoint)
    for path in paths:
        target = folder / path.name
        if path.is_dir():
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(path, target, copy_function=os.link)
        else:
            target.unlink(missing_ok=True)
            target.hardlink_to(path)
    return [path.name for path in paths]


def relocate(checkpoint: Path) -> None:
    """A checkpoint names the best one by its absolute path, which was another in the trial's earlier run."""
    state = json.loads((checkpoint / _TRAINER_STATE).read_text())
    if best := state.get("best_model_checkpoint"):
        moved = checkpoint.with_name(Path(best).name)
        state["best_model_checkpoint"] = str(moved) if moved.is_dir() else None
    (checkpoint / _TRAINER_STATE).write_text(json.dumps(state))
