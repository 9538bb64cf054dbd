"""What a model costs to use. These are measured only for a study that names them."""

import statistics
import time
from collections.abc import Collection

import torch

from hptune.training.learner import Learner

_WARM_UP_CALLS, _CALLS = 3, 24


def costs(learner: Learner, names: Collection[str], rows: int) -> dict[str, float]:
    """Called inside `evaluating`, with adapters merged. `rows` is the size of the validation split."""
    if "parameters" not in names and "latency" not in names:
        return {}
    with learner.as_exported():
        weights = learner.module.get_submodule("model").parameters()
        result = {"parameters": float(sum(weight.numel() for weight in weights))} if "parameters" in names else {}
        if "latency" in names:
            times = []
            for call in range(_CALLS):
                predict = learner.predictor(call * rows // _CALLS)
                start = time.perf_counter()
                predict()
                if learner.hardware.device.type != "cpu":
                    torch.accelerator.synchronize(learner.hardware.device)
                times.append(time.perf_counter() - start)
            result["latency"] = 1000 * statistics.median(times[_WARM_UP_CALLS:])
    return result
