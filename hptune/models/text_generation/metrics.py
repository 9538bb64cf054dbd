"""Scores generated texts against their targets."""

import re
from pathlib import Path

import numpy as np
from rouge_score.rouge_scorer import RougeScorer

from hptune.config.space import Settings
from hptune.core.errors import TrialFailed
from hptune.core.outcomes import Outcomes, corpus_metric
from hptune.core.user_code import bind_arguments, load_object

_ROUGE = ("rouge1", "rouge2", "rougeL")


class Postprocess:
    """Strips each text, and then applies the study's `postprocess` function if it has one."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._reference, self._function = settings.get("postprocess"), None
        if self._reference:
            function = load_object(self._reference, folder)
            self._function = bind_arguments(function, "postprocess", self._reference, {}, ["text"])

    def __call__(self, texts: list[str]) -> list[str]:
        cleaned = [self._function(text.strip()) if self._function else text.strip() for text in texts]
        if not all(isinstance(text, str) for text in cleaned):
            raise TrialFailed(f"{self._reference} must return text")
        return cleaned


class _UnicodeTokenizer:
    """Like rouge_score's tokenizer, but it keeps the letters outside ASCII."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.lower())


def text_metrics(predictions: list[str], references: list[str]) -> dict[str, Outcomes]:
    pairs = list(zip(references, predictions, strict=True))
    outcomes = {"exact_match": Outcomes.mean([reference == prediction for reference, prediction in pairs])}
    for name in ("chrf", "bleu"):
        statistics = corpus_metric(name)._extract_corpus_statistics(predictions, [references])
        outcomes[name] = Outcomes(name, np.array(statistics))
    scorer = RougeScorer(_ROUGE, tokenizer=_UnicodeTokenizer())
    scores = [scorer.score(*pair) for pair in pairs]
    return outcomes | {name: Outcomes.mean([score[name].fmeasure for score in scores]) for name in _ROUGE}
