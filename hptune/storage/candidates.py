"""The evaluations among which a study's winner was chosen."""

import sqlalchemy as sql

from hptune.core.expected_score import BlockScores
from hptune.search.records import State, TrialKind, TrialRecord
from hptune.storage import tables
from hptune.storage.catalog import StudyRecord
from hptune.storage.database import Transaction

_trials, _evaluations = tables.trials.c, tables.evaluations.c


def expected_subject(best: TrialRecord | None) -> str:
    """Names the score to expect of this winner, among the validation scores."""
    return f"expected:{best and best.number}"


def candidates(
    tx: Transaction, study: StudyRecord, best: TrialRecord, by_folds: bool
) -> list[tuple[float, BlockScores]]:
    """Each one's score and blocks. Empty if some were stored without blocks: leaving those out would flatter."""
    assert best.value is not None
    query = (
        sql.select(*_trials["state", "best_step"], *_evaluations["step", "value", "metrics", "block_scores"])
        .where(_trials.study == study.id, _evaluations.study == study.id, _evaluations.trial == _trials.number)
        .where(_trials.kind.in_([TrialKind.SEARCH, TrialKind.STARTING_POINT]), _trials.state != State.FAILED)
        .where(_trials.feasible, sql.not_(_trials.outdated))
        .order_by(_evaluations.trial, _evaluations.step)
    )
    found = []
    for row in tx.execute(query).all():
        if row.block_scores is None:
            # Other evaluations may lack them for good reason: the weights were unchanged, or folds were still to come.
            gave_score = row.state == State.COMPLETE and row.step == row.best_step
            if gave_score or (row.step == 1 and not by_folds):
                return []
        # One that is ahead of the winner lost for another reason than its score, so it was never on offer.
        elif not (study.goals.point(row.metrics).violation or study.metric.better(row.value, best.value)):
            found.append((row.value, BlockScores.unpacked(row.block_scores)))
    return found
