"""Chooses among the screened models, and sizes each one's training to the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hptune.auto.shortlist import Shortlist
from hptune.config.space import Settings, by_model
from hptune.core.events import Measurement
from hptune.models.probe_rows import PROBE_ROWS
from hptune.tasks.base import Recipe

NOMINAL_SECONDS = 1800.0
"""The time that a study without `search.timeout` is planned for. It is not enforced."""
_START_SHARE, _RUN_SHARE, _LONGEST_RUN_SHARE, _AMPLE_SHARE = 0.35, 0.3, 0.5, 0.125
"""Shares of the budget: for a model's starting point, a run, the only affordable run, and a large model's run."""
_FASTER, _TIMING_NOISE = 2.5, 1.3
_STEP_COST = 3.3
"""A training step, in forward passes."""
_FP32_COST = 1.8
"""A forward pass in fp32, in forward passes in bf16."""
_SAVE_SECONDS = 0.5
_WANTED_STEPS, _MAX_EPOCHS = 120, 10
_REFERENCE_WIDTH = 384


@dataclass(frozen=True)
class Workload:
    train_rows: int
    evaluation_rows: int
    seconds: float
    has_timeout: bool
    max_epochs: float
    given: Settings
    """The default values of the parameters that the study file writes."""
    runs_per_trial: int = 1
    """The number of folds. The rows and the epochs above are then those of one fold."""


class _Run(NamedTuple):
    epochs: int
    frozen_layers: int = 0
    max_steps: int | None = None


class Planner:
    def __init__(self, recipe: Recipe, workload: Workload) -> None:
        self._recipe, self._workload = recipe, workload
        self._batch_size = workload.given.get("batch_size", 32 if workload.train_rows >= 512 else 16)
        self._epoch_steps = math.ceil(workload.train_rows / self._batch_size)

    def _evaluation_passes(self, model: Measurement) -> float:
        return self._workload.evaluation_rows * (_FP32_COST if model.in_bf16 else 1)

    def start_seconds(self, model: Measurement) -> float:
        """The time to fit the probe, if there is one, and to score it."""
        fitted_rows = min(self._workload.train_rows, PROBE_ROWS) if self._recipe.fixed.get("head") == "probe" else 0
        return model.row_seconds * (fitted_rows + self._evaluation_passes(model))

    def can_start(self, model: Measurement) -> bool:
        return not self._workload.has_timeout or self.start_seconds(model) <= self._share(_START_SHARE)

    def _share(self, share: float) -> float:
        return share * self._workload.seconds / self._workload.runs_per_trial

    def _seconds(self, model: Measurement, run: _Run) -> float:
        workload, trained = self._workload, 1 - run.frozen_layers / model.layers
        rows = run.max_steps * self._batch_size if run.max_steps else workload.train_rows
        is_cached = max(workload.train_rows, workload.evaluation_rows) <= model.cached_rows
        frozen_passes = 0 if is_cached else (1 - trained) * (rows + self._evaluation_passes(model))
        passes = trained * (_STEP_COST * rows + self._evaluation_passes(model)) + frozen_passes
        return run.epochs * (passes * model.row_seconds + _SAVE_SECONDS)

    def _runs(self, model: Measurement) -> tuple[list[_Run], list[_Run]]:
        """The runs with enough steps, and the shortened ones, each from the most thorough to the cheapest.

        Too few steps hurt more than frozen layers do.
        """
        given = self._workload.given
        needed = min(math.ceil(_WANTED_STEPS / self._epoch_steps), _MAX_EPOCHS)
        counts = [max(needed, self._recipe.min_epochs), needed, math.ceil(needed * 0.7), math.ceil(needed / 2)]
        ample, enough, *fewer = (given.get("epochs", int(min(count, self._workload.max_epochs))) for count in counts)
        depths = [0, model.layers // 3, model.layers // 2, model.layers * 2 // 3]
        if given.keys() & {"freeze", "freeze_embeddings", "adaptation"}:
            depths = [0]
        return [_Run(ample), *(_Run(enough, depth) for depth in depths)], [_Run(count, depths[-1]) for count in fewer]

    def _plan(self, model: Measurement) -> _Run:
        whole, shortened = self._runs(model)
        runs = whole + shortened if self._workload.has_timeout else whole
        for share in (_RUN_SHARE, _LONGEST_RUN_SHARE):
            if run := next((run for run in runs if self._seconds(model, run) <= self._share(share)), None):
                return run
        if not self._workload.has_timeout:
            return whole[0] if self._epoch_steps >= _WANTED_STEPS else whole[-1]
        # Where even one pass over the data is too much, an epoch is a fresh sample of it.
        epochs = self._workload.given.get("epochs", 1)
        spare = self._share(_LONGEST_RUN_SHARE) / epochs / model.row_seconds - self._evaluation_passes(model)
        steps = int(spare / _STEP_COST / self._batch_size)
        return _Run(epochs, max_steps=steps) if _WANTED_STEPS / 4 <= steps < self._epoch_steps else shortened[-1]

    def _choose(self, ranked: Sequence[Measurement]) -> list[Measurement]:
        """The best, the best of those that are much faster, and the largest if there is ample time for it."""
        fastest = min(ranked, key=lambda model: model.row_seconds)
        affordable = [model for model in ranked if self.can_start(model)] or [fastest]
        best = affordable[0]
        fast_seconds = max(best.row_seconds / _FASTER, fastest.row_seconds * _TIMING_NOISE)
        fast = next(model for model in affordable if model.row_seconds <= fast_seconds)
        # A frozen model's score understates what a large one learns in fine-tuning.
        thorough_seconds = {model: self._seconds(model, self._runs(model)[0][0]) for model in affordable}
        ample = [model for model in affordable if thorough_seconds[model] <= self._share(_AMPLE_SHARE)]
        larger = [model for model in ample if model.layers * model.width**2 >= best.layers * best.width**2]
        largest = sorted((model for model in larger if model != best), key=lambda m: -m.layers * m.width**2)
        chosen = list(dict.fromkeys([best, fast, *largest[:1]]))
        return sorted(chosen if len(chosen) > 1 else affordable[:2], key=lambda model: model.row_seconds)

    def _rate(self, model: Measurement, run: _Run) -> float:
        """Wider models need lower rates, and a model that is mostly frozen takes a higher one."""
        rate = self._recipe.lr * min(1, _REFERENCE_WIDTH / model.width) * (1 + 2 * run.frozen_layers / model.layers)
        return float(f"{rate:.1g}")

    def shortlist(self, measured: Sequence[Measurement], sample_rows: int, seconds: float, sets_lr: bool) -> Shortlist:
        """`sets_lr` is False where the study file's optimizer or adaptation needs other rates than AdamW's."""
        recipe = self._recipe
        ranked = sorted(measured, key=lambda model: -model.score)
        runs = {model: self._plan(model) for model in self._choose(ranked)}
        values: dict[str, Settings] = {}
        rates = {model.model: {"lr": self._rate(model, run)} if sets_lr else {} for model, run in runs.items()}
        for model, run in runs.items():
            planned = {"epochs": run.epochs, "freeze": run.frozen_layers, "max_steps_per_epoch": run.max_steps}
            values[model.model] = {name: value for name, value in planned.items() if value} | rates[model.model]
        fixed, size = {"model": {"choices": list(values)}, **recipe.fixed}, self._batch_size
        searched = dict(recipe.searched)
        if recipe.searches_batch_size:
            searched["batch_size"] = {"choices": sorted({max(2, size // 2), size})}
        if sets_lr:
            low, high = (end(rate["lr"] for rate in rates.values()) for end in (min, max))
            searched["lr"] = {"low": low / 4, "high": high * 4, "log": True}
        return Shortlist(
            score_name=recipe.score_name,
            sample_rows=sample_rows,
            seconds=seconds,
            scores={model.model: model.score for model in ranked},
            fixed=fixed | by_model(values),
            searched=searched,
            first_tries={name: {"model": name, **first, "batch_size": size} for name, first in rates.items()},
            run_seconds={m.model: self._workload.runs_per_trial * self._seconds(m, run) for m, run in runs.items()},
        )
