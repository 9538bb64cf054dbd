"""Studies of Optuna objectives: with a real training child, or with the objective called in the test's process."""

import textwrap
from pathlib import Path

import hptune
from hptune.api.trials import list_trials
from hptune.study.open import Target
from tests import tiny


def study_file(code, direction="minimize", keys=None, **search):
    Path("train.py").write_text(textwrap.dedent(code))
    values = {"task": "optuna", "objective": "train.py:objective", "direction": direction, **(keys or {})}
    return tiny.save({**values, "search": search})


def trials(file):
    return list_trials(Target.of(file))


def run(file, **options):
    hptune.run(file, progress=False, **options)
    return trials(file)
