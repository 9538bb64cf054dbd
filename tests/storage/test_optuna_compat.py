"""Optuna's internals are used in one module, and are what that module takes them to be."""

import ast
import re
from pathlib import Path

import optuna

import hptune
from benchmarks.simulation import NoFiles
from hptune.core.events import Evaluated, Evaluation
from hptune.search.decisions import NoTrial
from hptune.storage.trial_writer import TrialWriter
from tests.curves import UNIT, spend, stretch, study, trial_rows

INTERNALS = re.compile(
    r"optuna[\w.]*\._|from optuna\S* import (.*, )?_"  # private modules and names
    r"|\._(storage|study_id|trial_id)\b(?<!self\._storage)(?<!self\._study_id)(?<!self\._trial_id)"
    r"|scoped_session|RDBStorage\(|sql\.(table|text)\(|study_system_attributes|trial_intermediate_values"
    r"|'(constraints:|tpe:|completed_rung|study:metric_names)"
)


def test_no_other_module_uses_optunas_internals():
    package = Path(hptune.__file__).parent
    users = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        # Unparsing drops the comments, and writes every string in single quotes.
        if "optuna" in (source := path.read_text()).lower() and INTERNALS.search(ast.unparse(ast.parse(source)))
    }
    # The stand-ins have private attributes of the same names, which integrations read. They cannot import Optuna.
    assert users == {"storage/optuna_compat.py", "runners/objective/storage.py", "runners/objective/trial.py"}


def test_optuna_reads_the_metric_names_and_constraints(join):
    claims = join(study({"epochs": 1}, trials=1, constraints={"cost": {"max": 2}}))
    spend(claims, lambda settings, epoch: {"score": 0.5, "cost": 3.0})
    stored = optuna.load_study(study_name="study", storage=str(claims.database))
    assert (stored.metric_names, stored.trials[0].constraints) == (["score"], {"cost": 0.5})


def test_tpes_draw_is_not_stored_twice(join):
    sampler = {"name": "tpe", "n_startup_trials": 1, "constant_liar": True, "multivariate": True}
    claims = join(study({"epochs": 1, "y": UNIT}, trials=3, sampler=sampler))
    spend(claims)
    assert [trial.memo for trial in claims.history.trials.values()] == [{}, {}, {}]


def test_a_trial_that_starts_over_loses_its_reports_and_rung_values(join):
    claims = join(study(pruner="halving"))
    trial = TrialWriter(claims, claims.claim(), NoFiles())
    trial.record(Evaluated(Evaluation(1, 1, {"score": 0.5}), None, None))
    stored = optuna.load_study(study_name="study", storage=str(claims.database))
    assert (list(trial.stored.memo.values()), stored.trials[0].intermediate_values) == ([0.5], {1: 0.5})
    trial.rewind(to_start=True)
    stored = optuna.load_study(study_name="study", storage=str(claims.database))
    assert (trial.stored.memo, stored.trials[0].intermediate_values) == ({}, {})


def test_a_trial_that_was_paused_lasts_in_optuna_as_long_as_it_trained(join, storage):
    claims = join(study(keys={"storage": storage}, trials=12))
    while not isinstance(trial := claims.claim(), NoTrial):
        stretch(claims, trial, seconds=10)
    resumed = [row for row in trial_rows(claims) if row.generation]
    assert {row.state for row in resumed} == {"complete", "pruned"}
    in_optuna = optuna.load_study(study_name=claims.record.name, storage=claims.database.storage()).trials
    assert [in_optuna[row.number].duration.total_seconds() for row in resumed] == [10 * row.epochs for row in resumed]
