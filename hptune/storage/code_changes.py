"""Sets aside what a study recorded with other code, and brings it back if that code returns."""

from collections.abc import Sequence

import sqlalchemy as sql

from hptune.search.code_versions import CodeVersion, comparable
from hptune.storage import optuna_compat, tables
from hptune.storage.database import Transaction

_studies, _trials, _scores = tables.studies, tables.trials, tables.scores


def mark_outdated(
    tx: Transaction, study_id: str, optuna_id: int, before: Sequence[CodeVersion], after: Sequence[CodeVersion]
) -> None:
    """Call in the transaction that stores the versions `after`."""
    current = comparable(after)
    if current == comparable(before):
        return
    with_reruns = sql.select(_studies.c.id).where(tables.with_reruns(study_id))
    tx.execute(_trials.update().where(_trials.c.study.in_(with_reruns)).values(outdated=_trials.c.code.not_in(current)))
    outdated = sql.select(_trials.c.number).where(_trials.c.study == study_id, _trials.c.outdated)
    optuna_compat.set_outdated(tx.connection, optuna_id, set(tx.execute(outdated).scalars()))
    if len(before) - 1 not in current:
        _rename_baselines(tx, study_id, "", f"@{len(before) - 1}")
    for index in reversed(current):
        _rename_baselines(tx, study_id, f"@{index}", "")


def _rename_baselines(tx: Transaction, study_id: str, old_suffix: str, new_suffix: str) -> None:
    """The baselines' scores of a version that is not current carry its index. A score that exists is not replaced."""
    of_study = _scores.c.study == study_id
    stored = set(map(tuple, tx.execute(sql.select(_scores.c.subject, _scores.c.split).where(of_study))))
    for subject, split in stored:
        name = subject.partition("@")[0]
        is_baseline = name.startswith(("untuned:", "majority"))
        if is_baseline and subject == name + old_suffix and (name + new_suffix, split) not in stored:
            row = _scores.update().where(of_study, _scores.c.subject == subject, _scores.c.split == split)
            tx.execute(row.values(subject=name + new_suffix))
