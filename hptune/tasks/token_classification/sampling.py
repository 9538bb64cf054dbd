"""Samples the tokens that a probe is fitted to."""

import numpy as np


def sample_by_tag(tags: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `size` indices in ascending order, and weights that restore the tags' frequencies. Their mean is 1.

    Most words are no entity, so a plain sample would hold few that are. This one thins out only the most common tags.
    """
    order = np.random.default_rng(0).permutation(len(tags))
    order = order[np.argsort(tags[order], kind="stable")]
    rank_within_tag = np.arange(len(tags)) - tags[order].searchsorted(tags[order])
    chosen = np.sort(order[np.argsort(rank_within_tag, kind="stable")[:size]])
    weights = np.bincount(tags)[tags[chosen]] / np.bincount(tags[chosen])[tags[chosen]]
    return chosen, weights / weights.mean()
