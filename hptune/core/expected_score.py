"""The score to expect on new rows, corrected for the choice of the winner (Tsamardinos et al. 2018).

The choice is made again on each resample of the validation rows, and scored on the rows that the resample left out.
An evaluation keeps only how each of a few blocks of rows moves its metric, found by a jackknife. That has one size for
any metric and split, and spares metrics such as macro F1 the bias that they have on a third of the rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hptune.core.bootstrap import FEWEST_EXAMPLES, RESAMPLES
from hptune.core.metrics import Metric
from hptune.core.outcomes import Outcomes

_BLOCKS = 100
_SAMPLED_ROWS = 10_000


class BlockScores(NamedTuple):
    """One evaluation's metric by block. Evaluations on the same rows have the same blocks."""

    bounds: np.ndarray
    """The lowest and the highest value that the metric can have."""
    shares: np.ndarray
    """Each block's share of the examples."""
    deviations: np.ndarray
    """How far each block's score is above the whole split's. For a mean, that is the block's own mean."""

    @classmethod
    def unpacked(cls, packed: bytes) -> "BlockScores":
        numbers = np.frombuffer(packed, "<f4")
        return cls(numbers[:2], *np.split(numbers[2:], 2))


def packed_block_scores(outcomes: Outcomes | None) -> bytes | None:
    """What an evaluation keeps, in under a kilobyte. None if there are too few groups to resample."""
    if outcomes is None:
        return None
    groups = _shuffled(outcomes.groups if len(outcomes.groups) else np.arange(len(outcomes.table)))
    if (count := min(_BLOCKS, len(np.unique(groups)))) < FEWEST_EXAMPLES:
        return None
    kept = np.ones(len(groups), bool)
    if not outcomes.is_summed:
        # A sample of whole groups is enough to tell how the score varies, which shrinks with the root of the size.
        kept = groups < max(_BLOCKS, np.bincount(groups).cumsum().searchsorted(_SAMPLED_ROWS, "right"))
    blocks = groups[kept] % count
    shares = np.bincount(blocks) / len(blocks)
    if outcomes.is_summed:
        table = np.column_stack([np.bincount(blocks, column) for column in outcomes.table.T])
        blocks = np.arange(count)
    else:
        table = outcomes.table[kept]
    sample = Outcomes(outcomes.kind, table)
    changes = sample.value() - np.array([sample.value(blocks != block) for block in range(count)])
    # A correlation has no value once the only block whose rows differ is left out.
    deviations = np.nan_to_num(changes) * (1 - shares) / shares * np.sqrt(kept.mean())
    return np.concatenate([outcomes.bounds, shares, deviations - shares @ deviations]).astype("<f4").tobytes()


def _shuffled(groups: np.ndarray) -> np.ndarray:
    """Numbers the groups from 0 at random, in a way that depends only on which rows belong together."""
    _, first_rows, numbers = np.unique(groups, return_index=True, return_inverse=True)
    # Unlike a Generator's, a RandomState's numbers stay the same in a study that outlives an upgrade of NumPy.
    return np.random.RandomState(0).permutation(len(first_rows))[first_rows.argsort().argsort()][numbers]


def expected_score(candidates: Sequence[tuple[float, BlockScores]], metric: Metric) -> dict[str, float] | None:
    """The estimate and its 95% interval. None unless the candidates were all scored on the same rows."""
    scores, blocks = np.array([score for score, _ in candidates]), [each for _, each in candidates]
    if len({each.shares.tobytes() for each in blocks}) != 1:
        return None
    shares, deviations = blocks[0].shares, np.array([each.deviations for each in blocks], float)
    draws = np.random.default_rng(0).multinomial(len(shares), np.full(len(shares), 1 / len(shares)), RESAMPLES)
    draws = draws[(draws == 0).any(1)]
    drawn, left_out = (weights / weights.sum(1, keepdims=True) for weights in (draws * shares, (draws == 0) * shares))
    choose = np.argmax if metric.direction == "maximize" else np.argmin
    # In parts, so that the memory stays small for any number of candidates.
    winners = np.concatenate([choose(scores + part @ deviations.T, axis=1) for part in np.array_split(drawn, 40)])
    # Centring leaves a candidate that always wins with exactly its own score.
    results = scores[winners] + ((left_out - left_out.mean(0)) * deviations[winners]).sum(1)
    # Choosing does no worse than picking blindly. Resamples can say so of rivals that differ only in the class they
    # favour, since they vary the shares of the classes, which a stratified split holds fixed.
    if metric.better(scores.mean(), results.mean()):
        results += scores.mean() - results.mean()
    lowest, highest = min(each.bounds[0] for each in blocks), max(each.bounds[1] for each in blocks)
    value, low, high = np.clip([results.mean(), *np.percentile(results, (2.5, 97.5))], lowest, highest).tolist()
    return {"value": value, "low": low, "high": high}
