"""What the fork server of `transports.py` loads before it forks."""

import gc
import importlib

gc.disable()
for module in ("tests.transports", "sentence_transformers", "peft", "torch_optimizer", "torch._dynamo"):
    importlib.import_module(module)
gc.freeze()
