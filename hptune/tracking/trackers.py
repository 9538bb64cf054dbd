"""The trackers that a study asks for."""

from collections.abc import Iterator
from pathlib import Path

from hptune.artifacts.store import ArtifactStore
from hptune.config.study import Study
from hptune.tracking.observer import Observer
from hptune.tracking.tensorboard_logs import TensorBoardLogs
from hptune.tracking.wandb_runs import WandbRuns


def trackers(
    study: Study, study_id: str, store: ArtifactStore, display: Observer, single: str = ""
) -> Iterator[Observer]:
    root = store.roots[0]
    folder = Path.cwd() / "runs" / study.spec.name if "://" in root else Path(root)
    if study.spec.tracking.wandb:
        yield WandbRuns(study, study_id, folder, display.notice)
    if study.spec.tracking.tensorboard:
        yield TensorBoardLogs(study, folder, display.notice, single)
