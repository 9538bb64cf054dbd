"""The NVIDIA GPUs of this machine, found without torch."""

import os
import subprocess


def visible_gpus() -> list[str]:
    """Their ids, as `CUDA_VISIBLE_DEVICES` takes them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name.strip() not in ("", "-1")]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
