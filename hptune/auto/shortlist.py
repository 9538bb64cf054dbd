"""What screening finds out about the base models, and the search space that it leads to."""

from dataclasses import dataclass, field
from typing import Any

from hptune.config.space import Settings
from hptune.tasks.base import Recommendation


@dataclass(frozen=True)
class Shortlist:
    """It is stored with the study as JSON, so that every worker and every resume searches the same space."""

    score_name: str
    sample_rows: int
    seconds: float
    """How long screening took, without downloads."""
    scores: dict[str, float]
    """Of every model that was screened, best first."""
    fixed: dict[str, Any]
    """As `params` would say it. It holds the choices of `model`, and each model's values."""
    searched: dict[str, Any]
    first_tries: dict[str, Settings]
    """The shortlisted models in the order in which they are first trained, each with its recommended values."""
    run_seconds: dict[str, float]
    """The estimated time of one training run."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of the other candidates was not screened."""

    @property
    def recommendation(self) -> Recommendation:
        return Recommendation(next(iter(self.first_tries.values())), self.searched, self.fixed)

    def skipped_sentences(self) -> list[str]:
        return [f"{model} was not screened: {reason}" for model, reason in self.skipped.items()]

    def summary(self) -> dict[str, Any]:
        """As `status --json` gives it."""
        models = [{"model": m, "score": s, "shortlisted": m in self.first_tries} for m, s in self.scores.items()]
        return {"score": self.score_name, "rows": self.sample_rows, "models": models}
