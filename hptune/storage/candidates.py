"""The evaluations among which a study's winner was chosen."""

from collections import defaultdict

import sqlalchemy as sql

from hptune.core.expected_score import BlockScores, over_all_folds
from hptune.search.records import State, TrialKind, TrialRecord
from hptune.storage import tables
from hptune.storage.catalog import StudyRecord
from hptune.storage.database import Transaction

_trials, _evaluations = tables.trials.c, tables.evaluations.c


def expected_subject(best: TrialRecord | None) -> str:
    """Names the score to expect of this winner, among the validation scores."""
    return f"expected:{best and best.number}"


def candidates(tx: Transaction, study: StudyRecord, best: TrialRecord, by_folds: bool) -> list[BlockScores]:
    """Empty if some were stored without their blocks: leaving those out would flatter the winner."""
    assert best.value is not None
    query = (
        sql.select(_trials.best_step, *_evaluations["trial", "step", "value", "metrics", "block_scores"])
        .where(_trials.study == study.id, _evaluations.study == study.id, _evaluations.trial == _trials.number)
        .where(_trials.kind.in_([TrialKind.SEARCH, TrialKind.STARTING_POINT]), _trials.state != State.FAILED)
        .where(_trials.feasible, sql.not_(_trials.outdated))
        .order_by(_evaluations.trial, _evaluations.step)
    )
    rows = tx.execute(query).all()
    # A later evaluation that found the weights unchanged has none, and needs none.
    if any(row.block_scores is None and (by_folds or row.step in (1, row.best_step)) for row in rows):
        return []
    if by_folds:
        trials = defaultdict(list)
        for row in rows:
            trials[row.trial].append(BlockScores.unpacked(row.block_scores))
        return over_all_folds(list(trials.values()), study.metric)
    # One that is ahead of the winner lost for another reason than its score, so it was never on offer.
    behind = (row for row in rows if row.block_scores and not study.metric.better(row.value, best.value))
    return [BlockScores.unpacked(row.block_scores) for row in behind if not study.goals.point(row.metrics).violation]
