"""Objectives in the styles of Optuna's tutorials, and one with Optuna's own pruning callback."""

import textwrap

import optuna
import pytest

import hptune
from tests.objectives import run, study_file

pytestmark = [pytest.mark.usefixtures("child_in_a_thread"), pytest.mark.slow]

SCIKIT_LEARN = """
    from sklearn import datasets, model_selection, svm, tree

    def objective(trial):
        x, y = datasets.load_iris(return_X_y=True)
        if trial.suggest_categorical("classifier", ["svc", "tree"]) == "svc":
            model = svm.SVC(C=trial.suggest_float("svc_c", 1e-4, 1e4, log=True))
        else:
            model = tree.DecisionTreeClassifier(max_depth=trial.suggest_int("depth", 1, 16, log=True), random_state=0)
        return model_selection.cross_val_score(model, x, y, cv=3).mean()
"""

TORCH = """
    import optuna, torch

    def build(trial):
        layers, width = [], 4
        for index in range(trial.suggest_int("layers", 1, 3)):
            units = trial.suggest_int(f"units_{index}", 4, 32, step=4)
            layers += [torch.nn.Linear(width, units), torch.nn.Tanh()]
            width = units
        return torch.nn.Sequential(*layers, torch.nn.Linear(width, 1))

    def objective(trial):
        torch.manual_seed(0)
        x, model = torch.randn(32, 4), build(trial)
        kind = getattr(torch.optim, trial.suggest_categorical("optimizer", ["Adam", "SGD"]))
        optimizer = kind(model.parameters(), lr=trial.suggest_float("lr", 1e-5, 1e-1, log=True))
        for epoch in range(8):
            optimizer.zero_grad()
            loss = (model(x) - x[:, :1]).square().mean()
            loss.backward()
            optimizer.step()
            trial.report(loss.detach(), epoch)
            if trial.should_prune():
                raise optuna.exceptions.TrialPruned()
        return loss.detach()
"""

LIGHTGBM = """
    import lightgbm
    from optuna_integration import LightGBMPruningCallback
    from sklearn.datasets import load_breast_cancer

    def objective(trial):
        x, y = load_breast_cancer(return_X_y=True)
        train, valid = lightgbm.Dataset(x[::2], y[::2]), lightgbm.Dataset(x[1::2], y[1::2])
        params = {"objective": "binary", "metric": "binary_logloss", "verbosity": -1, "num_threads": 1}
        params["learning_rate"] = trial.suggest_float("learning_rate", 1e-3, 0.5, log=True)
        callback = LightGBMPruningCallback(trial, "binary_logloss")
        model = lightgbm.train(params, train, 8, [valid], callbacks=[callback])
        return model.best_score["valid_0"]["binary_logloss"]
"""


@pytest.mark.parametrize(
    ("code", "direction", "states"),
    [
        (SCIKIT_LEARN, "maximize", {"complete"}),
        (TORCH, "minimize", {"complete", "pruned"}),
        (LIGHTGBM, "minimize", {"complete", "pruned"}),
    ],
    ids=["scikit-learn", "torch", "lightgbm"],
)
def test_the_best_value_is_what_optuna_gets_from_the_best_parameters(code, direction, states):
    done = run(study_file(code, direction, trials=8))
    assert {trial["state"] for trial in done} == states
    best, namespace, study = hptune.load("study.yaml").best, {}, optuna.create_study(direction=direction)
    exec(textwrap.dedent(code), namespace)
    study.enqueue_trial(best.params)
    study.optimize(namespace["objective"], 1)
    assert (study.best_value, study.best_params) == (best.value, best.params)


def test_several_objectives_with_a_constraint_give_optunas_pareto_front():
    code = """
        import pytest
        def objective(trial):
            x, y = trial.suggest_float("x", 0, 5), trial.suggest_float("y", 0, 3)
            trial.set_constraint("near", x - 3.5)
            with pytest.raises(NotImplementedError):
                trial.report(x, 0)
            return 4 * x**2 + 4 * y**2, -((x - 5) ** 2) - (y - 5) ** 2
    """
    result = hptune.run(study_file(code, ["minimize", "maximize"], trials=15), progress=False)
    assert (result.metric, result.counts.complete) == (["value_0", "value_1"], 15)
    assert any(trial.constraints["near"] > 0 for trial in result.study.trials)
    theirs = {trial.number: trial.values for trial in result.study.best_trials}
    assert {trial.number: trial["values"] for trial in result.pareto} == theirs
