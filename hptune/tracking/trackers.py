"""The trackers that a study asks for."""

from collections.abc import Iterator
from pathlib import Path

from hptune.config.study import Study
from hptune.tracking.observer import Tracker
from hptune.tracking.tensorboard_logs import TensorBoardLogs
from hptune.tracking.wandb_runs import WandbRuns


def trackers(study: Study, study_id: str, root: str, display: Tracker, train_name: str = "") -> Iterator[Tracker]:
    """`root` is where the study's files go."""
    folder = Path.cwd() / "runs" / study.spec.name if "://" in root else Path(root)
    if study.spec.tracking.wandb:
        yield WandbRuns(study, study_id, folder, display.notice)
    if study.spec.tracking.tensorboard:
        yield TensorBoardLogs(study, folder, display.notice, train_name)
