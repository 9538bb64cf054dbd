"""The trackers that a study asks for."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from hptune.config.study import Study
from hptune.tracking.observer import Tracker
from hptune.tracking.tensorboard_logs import TensorBoardLogs
from hptune.tracking.wandb_runs import WandbRuns


class Trackers(Tracker):
    """Forwards every call to the display and to the study's trackers. `root` is where the study's files go."""

    def __init__(self, study: Study, study_id: str, root: str, display: Tracker, train_name: str = "") -> None:
        folder = Path.cwd() / "runs" / study.spec.name if "://" in root else Path(root)
        trackers, self.notice_once = [display], cache(display.notice)
        if study.spec.tracking.wandb:
            trackers.append(WandbRuns(study, study_id, folder, display.notice))
        if study.spec.tracking.tensorboard:
            trackers.append(TensorBoardLogs(study, folder, display.notice, train_name))
        for name in vars(Tracker):
            if not name.startswith("_"):
                setattr(self, name, partial(_call_all, [getattr(tracker, name) for tracker in trackers]))


def _call_all(methods: Sequence[Callable[..., None]], *arguments: object) -> None:
    for method in methods:
        method(*arguments)
