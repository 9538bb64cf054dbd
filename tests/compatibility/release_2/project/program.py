import json
import os
import sys
from pathlib import Path

from objectives import train_epoch

params = json.loads(os.environ["HPTUNE_PARAMS"])
assert sys.argv[2] == "--token=" + os.environ["SERVICE_TOKEN"]
params["x"] *= float(sys.argv[1])
file = Path(os.environ["HPTUNE_TRIAL_DIRECTORY"], "weight.txt")
for epoch in range(int(os.environ["HPTUNE_TRIAL_EPOCH"]), params["epochs"]):
    weight = float(file.read_text()) if epoch else 0.0
    weight = train_epoch(weight, params["x"], os.environ["HPTUNE_TRIAL_NUMBER"], epoch)
    file.write_text(str(weight))
    print("hptune saved:", weight, flush=True)
    sys.stdin.readline()
