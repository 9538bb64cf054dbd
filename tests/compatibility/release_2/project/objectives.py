import os
import time


def train_epoch(weight, x, number, epoch):
    with open(os.environ["EPOCH_LOG"], "a") as log:  # noqa: PTH123
        print(number, epoch, file=log)
    while os.environ.get("HOLD_AT") == f"{number} {epoch}":
        time.sleep(0.02)
    return weight + x / (epoch + 1)


def with_state(params, trial):
    for epoch in range(trial.epoch, params["epochs"]):
        trial.state["weight"] = train_epoch(trial.state.get("weight", 0.0), params["x"], trial.number, epoch)
        yield trial.state["weight"]


def with_files(params, trial):
    file = trial.directory / "weight.txt"
    for epoch in range(trial.epoch, params["epochs"]):
        weight = train_epoch(float(file.read_text()) if epoch else 0.0, params["x"], trial.number, epoch)
        file.write_text(str(weight))
        yield weight


def with_two_metrics(params, trial):
    return {"score": params["x"] + trial.seed * params["x"] ** 2 / 100, "cost": params["x"] ** 2}
