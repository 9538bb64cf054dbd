from objectives import train_epoch


def objective(trial):
    x = trial.suggest_float("x", 0.1, 1.0)
    if trial.suggest_categorical("kind", ["damped", "plain"]) == "damped":
        x /= trial.suggest_int("divisor", 2, 5)
    trial.set_user_attr("step", x)
    weight = 0.0
    for epoch in range(4):
        weight = train_epoch(weight, x, trial.number, epoch)
        trial.report(weight, epoch)
    (trial.directory / "weight.txt").write_text(str(weight))
    return weight
