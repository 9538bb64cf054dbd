"""Cuts running text and answered prompts into sequences of at most `max_length` tokens."""

from collections.abc import Iterable, Iterator

import numpy as np

from hptune.tasks.causal_lm.prompts import Ids, Limit, Turn
from hptune.training.sequences import Sequences


class Examples(Sequences):
    """Beside `input_ids`, a sequence has `is_target`: whether the model is to predict that token.

    Attributes:
        rows: The row that each sequence comes from. A block of running text counts as a row.
        too_long: How many rows lose tokens to the limit.
        unfinished: How many of these lose the end of an answer.
        longest_answer: In tokens, before any cut.
    """

    too_long = unfinished = longest_answer = 0

    def __init__(self, sequences: Iterable[tuple[int, np.ndarray, np.ndarray]], pad_token: int) -> None:
        rows, ids, is_target = zip(*sequences, strict=True)
        flat = {"input_ids": np.concatenate(ids), "is_target": np.concatenate(is_target)}
        super().__init__(flat, np.array(list(map(len, ids))), pad_token)
        self.rows = np.array(rows)


def blocks(stream: np.ndarray, is_target: np.ndarray, start: Ids, size: int, pad_token: int) -> Examples:
    """Each block has the start tokens and then the last token of the block before, so each target is predicted once."""
    found: list[tuple[int, np.ndarray, np.ndarray]] = []
    position = 0
    while position < len(stream):
        context = [stream[position - 1]] if position else []
        if context and is_target[position - 1]:
            context = [*start, *context][1 - size :]
        end = position + size - len(context)
        ids = np.concatenate([np.array(context, stream.dtype), stream[position:end]])
        targets = np.concatenate([np.zeros(len(context), bool), is_target[position:end]])
        targets[0] = False
        if targets.any():
            found.append((len(found), ids, targets))
        position = end
    return Examples(found, pad_token)


def answered_prompts(rows: Iterable[list[Turn]], limit: Limit, pad_token: int) -> Examples:
    found, too_long, unfinished, longest_answer = [], 0, 0, 0
    for row, turns in enumerate(rows):
        found += [(row, np.array(ids, np.int32), np.array(targets, bool)) for ids, targets in _joined(turns, limit)]
        too_long += any(len(turn) > limit.tokens for turn in turns)
        unfinished += any(len(limit.fitted(turn).answer) < len(turn.answer) for turn in turns)
        longest_answer = max(longest_answer, *(len(turn.answer) for turn in turns))
    examples = Examples(found, pad_token)
    examples.too_long, examples.unfinished, examples.longest_answer = too_long, unfinished, longest_answer
    return examples


def _joined(turns: list[Turn], limit: Limit) -> Iterator[tuple[Ids, list[bool]]]:
    """A turn extends the sequence before it if its prompt begins with that sequence, and if it fits.

    Otherwise it gets a sequence of its own, as under a template that rewrites earlier turns.
    """
    ids, targets, tail = Ids(), list[bool](), Ids()
    for turn in turns:
        if len(turn.prompt) + len(turn.answer) > limit.tokens:
            turn = limit.fitted(turn)
        if turn.prompt[: len(ids)] != ids:
            yield ids + tail, targets + [False] * len(tail)
            ids, targets = [], []
        targets = targets + [False] * (len(turn.prompt) - len(ids)) + [True] * len(turn.answer)
        ids = turn.prompt + turn.answer
        tail = turn.tail[: limit.tokens - len(ids)]
    yield ids + tail, targets + [False] * len(tail)
