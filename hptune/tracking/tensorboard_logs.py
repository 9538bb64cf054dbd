"""One TensorBoard run for each trial, written without torch."""

import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hptune.config.study import Study
from hptune.core.errors import missing_extra
from hptune.core.events import Evaluation, Projection, Step
from hptune.tracking import formatting
from hptune.tracking.integration import Integration, evaluation_scalars, never_fails, shared_settings, step_scalars
from hptune.tracking.observer import TrialEnd, TrialStart

_MAX_LABEL_LENGTH = 200
_PROJECTOR = 'embeddings {\n tensor_name: "validation"\n tensor_path: "vectors.tsv"\n metadata_path: "labels.tsv"\n}\n'


def check_tensorboard() -> None:
    try:
        import tensorboard  # noqa: F401
    except ImportError:
        raise missing_extra("tracking.tensorboard", "tensorboard") from None


class TensorBoardLogs(Integration):
    """The x axis counts optimizer steps, or evaluations for a user's own code, which reports no steps."""

    name = "TensorBoard"

    def __init__(self, study: Study, folder: Path, notice: Callable[[str], None], train_name: str) -> None:
        """`train_name` names the run of a training outside the search."""
        from tensorboard.compat.proto.event_pb2 import Event

        assert study.spec.tracking.tensorboard
        self.notice_once = functools.cache(notice)
        self._study, self._root, self._train_name = study, folder / "tensorboard", train_name
        self._histograms = study.spec.tracking.tensorboard.histograms
        self._counts_steps = study.task.uses_training_loop
        self._event_type = Event
        self._writer: Any = None

    @never_fails
    def trial_started(self, start: TrialStart) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.trial_dropped()
        self._folder = self._root / (self._train_name if start.number is None else f"trial-{start.number}")
        self._writer = EventFileWriter(str(self._folder))
        self._step, self._session_started = 0, False
        if start.has_all_settings:
            self._write_hparams(start)

    def _write_hparams(self, start: TrialStart) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        hparams = {
            name: value if isinstance(value, int | float) else formatting.value(value)
            for name, value in shared_settings(self._study, start).items()
        }
        self._write(summary=hparams_pb(hparams, trial_id=self._folder.name))

    def _write(self, **content: Any) -> None:
        self._writer.add_event(self._event_type(wall_time=time.time(), step=self._step, **content))

    def _scalars(self, values: Mapping[str, float]) -> None:
        self._write(summary={"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]})

    def _advance(self, step: int) -> None:
        self._step = step
        if not self._session_started:
            # TensorBoard then drops what an earlier worker logged from this step on.
            self._write(session_log={"status": "START"})
            self._session_started = True

    @never_fails
    def step(self, step: Step) -> None:
        if self._writer:
            self._advance(step.number)
            self._scalars(step_scalars(step))

    @never_fails
    def evaluation(self, evaluation: Evaluation) -> None:
        if not self._writer or (self._counts_steps and not evaluation.steps):
            return
        if self._counts_steps:
            self._step = evaluation.steps[-1].number
        else:
            self._advance(evaluation.number)
        self._scalars(evaluation_scalars(evaluation))
        if self._histograms:
            for tag, (counts, edges) in evaluation.histograms.items():
                bins = {"min": edges[0], "max": edges[-1], "num": sum(counts), "bucket_limit": edges[1:]}
                self._write(summary={"value": [{"tag": tag, "histo": {**bins, "bucket": counts}}]})
        if evaluation.is_best and evaluation.projection:
            self._write_projection(evaluation.projection)
        self._writer.flush()

    def _write_projection(self, projection: Projection) -> None:
        np.savetxt(self._folder / "vectors.tsv", projection.vectors, "%.6g", "\t")
        cells = zip(*projection.columns.values(), strict=True)
        rows = [[" ".join(str(cell).split())[:_MAX_LABEL_LENGTH] or "-" for cell in row] for row in cells]
        # The projector expects a header only when there are several columns.
        if len(projection.columns) > 1:
            rows.insert(0, list(projection.columns))
        (self._folder / "labels.tsv").write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
        (self._folder / "projector_config.pbtxt").write_text(_PROJECTOR)

    @never_fails
    def trial_ended(self, end: TrialEnd) -> None:
        if self._writer and not end.start.has_all_settings:
            self._write_hparams(end.start)
        if self._writer and end.value is not None and end.state != "paused":
            self._scalars({f"{end.state}/{self._study.metric.name}": end.value})
        self.trial_dropped()

    @never_fails
    def trial_dropped(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def close(self) -> None:
        self.trial_dropped()
