"""One Weights & Biases run for each trial.

Online, a run is logged live and resumed when its trial is. An offline run cannot be resumed, so it is written
from the stored history when its trial ends.
"""

import functools
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hptune.config.study import Study
from hptune.core.errors import one_line
from hptune.core.events import Evaluation, Step
from hptune.core.files import STATE_FILE
from hptune.tracking.integration import Integration, evaluation_scalars, never_fails, shared_settings, step_scalars
from hptune.tracking.observer import TrialEnd, TrialStart

_TIMEOUT_SECONDS = 20.0
_MAX_SKIPPED_TRIALS = 15


class WandbRuns(Integration):
    name = "W&B"

    def __init__(self, study: Study, study_id: str, folder: Path, notice: Callable[[str], None]) -> None:
        assert study.spec.tracking.wandb
        self._study, self._id, self._folder = study, study_id, folder
        self._spec = study.spec.tracking.wandb
        self.notice_once = functools.cache(notice)
        self._user_imported_wandb = "wandb" in sys.modules
        self._failed_trials: set[int | None] = set()
        self._failures_in_a_row = self._trials_to_skip = 0
        self._reset()

    def _reset(self) -> None:
        self._started = False
        self._run: Any = None
        self._live = False
        """Whether the open run has the trial's history so far, so that new rows can go straight to it."""
        self._unlogged_steps: list[Step] = []

    @functools.cached_property
    def _wandb(self) -> Any:
        import wandb

        logging.getLogger("wandb").propagate = False
        return wandb

    @functools.cached_property
    def _settings(self) -> Any:
        """W&B's settings, from its environment variables and the files that commands like `wandb offline` write."""
        return self._wandb.setup(None if self._user_imported_wandb else self._wandb.Settings(silent=True)).settings

    @functools.cached_property
    def _mode(self) -> str:
        mode = self._spec.mode or self._settings.mode
        if mode == "disabled":
            self.notice_once("W&B is disabled and logs nothing. To log, run `wandb enabled` or unset WANDB_MODE.")
            return "disabled"
        if mode in ("offline", "dryrun"):
            self._notice_offline("W&B logs offline")
            return "offline"
        from wandb.sdk.lib import wbauth

        settings = self._settings
        if not (settings.api_key or settings.identity_token_file or wbauth.read_netrc_auth(host=settings.base_url)):
            self._notice_offline("W&B has no API key (`wandb login` stores one), so it logs offline")
            return "offline"
        return "online"

    @functools.cached_property
    def _entity_and_project(self) -> tuple[str | None, str]:
        entity, project = self._spec.entity, self._spec.project
        if (path := re.fullmatch("([^/]+)/([^/]+)", project)) and entity in (None, path[1]):
            entity, project = path[1], path[2]
        allowed = re.sub(r"[/\\#?%:]", "-", project)[:128]
        if allowed != project:
            self.notice_once(f"W&B does not allow the name in tracking.wandb.project, so the project is {allowed}.")
        return entity, allowed

    def _notice_offline(self, situation: str) -> None:
        folder = shlex.quote(os.path.relpath(self._folder / "wandb"))
        self.notice_once(f"{situation}. To upload the runs: wandb sync {folder}/offline-run-*")

    def _open_online(self, start: TrialStart) -> Any:
        """The trial's run on the server, or None if it must be logged offline."""
        # The client holds on to the id of a run that failed to open, so that id cannot be tried again.
        if self._mode != "online" or start.number in self._failed_trials:
            return None
        if self._trials_to_skip:
            self._trials_to_skip -= 1
            return None
        try:
            run = self._open(start, online=True)
        except Exception as error:
            self._failed_trials.add(start.number)
            # Each failure may cost a whole timeout, so the attempts grow rarer while an outage lasts.
            self._trials_to_skip = min(2**self._failures_in_a_row - 1, _MAX_SKIPPED_TRIALS)
            self._failures_in_a_row += 1
            self._notice_offline(f"W&B cannot be reached ({one_line(error)}). Until it can, it logs offline")
            return None
        self._failures_in_a_row = 0
        return run

    def _open(self, start: TrialStart, online: bool) -> Any:
        self._folder.mkdir(parents=True, exist_ok=True)
        name, suffix = self._study.spec.name, "train" if start.number is None else start.number
        entity, project = self._entity_and_project
        identity = {"trial": start.number, "seed": self._study.spec.search.seed, "run": dict(start.facts)}
        run = self._wandb.init(
            project=project,
            entity=entity,
            group=name,
            name=f"{name}-{suffix}",
            id=f"{self._id}-{suffix}" if online else f"{self._id}-{suffix}-offline",
            job_type="train" if start.number is None else "trial",
            tags=self._spec.tags,
            config=shared_settings(self._study, start) | identity,
            dir=self._folder,
            mode="online" if online else "offline",
            resume="allow" if online else None,
            reinit="create_new",
            # The metadata would hold the command line, and with it any password in --storage. The system metrics
            # would be the supervisor's, and in an offline run they would be measured after the training.
            settings=self._wandb.Settings(
                silent=True,
                console="off",
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
                disable_git=True,
                save_code=False,
                init_timeout=_TIMEOUT_SECONDS,
                finish_timeout=_TIMEOUT_SECONDS * 15 if self._spec.log_model else _TIMEOUT_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        run.define_metric("*", step_metric="epoch")
        return run

    @never_fails
    def trial_started(self, start: TrialStart) -> None:
        self._unlogged_steps, self._started = [], True
        self._run = self._open_online(start)
        # The server does not know a trial that began during an outage. Its whole history is logged when it stops.
        self._live = self._run is not None and (self._run.resumed or not start.resumed)

    @never_fails
    def step(self, step: Step) -> None:
        if self._live:
            self._run.log(_step_row(step))
        else:
            self._unlogged_steps.append(step)

    @never_fails
    def evaluation(self, evaluation: Evaluation) -> None:
        self._unlogged_steps = []
        if self._live:
            self._run.log(self._evaluation_row(evaluation))

    def _evaluation_row(self, evaluation: Evaluation) -> dict[str, Any]:
        watched = evaluation.histograms if self._spec.watch else {}
        histograms = {name: self._wandb.Histogram(np_histogram=tuple(bins)) for name, bins in watched.items()}
        position = {"epoch": evaluation.epoch, "evaluation": evaluation.number}
        return position | evaluation_scalars(evaluation) | histograms

    @never_fails
    def trial_ended(self, end: TrialEnd) -> None:
        run, live, steps, started = self._run, self._live, self._unlogged_steps, self._started
        self._reset()
        # A paused trial can be pruned without running again.
        if not started and end.state != "paused":
            run = self._open_online(end.start)
            live = run is not None and run.resumed
        if run is None:
            if self._mode == "disabled" or end.state == "paused":
                return
            run = self._open(end.start, online=False)
        try:
            if not live:
                for evaluation in end.history():
                    for row in (*map(_step_row, evaluation.steps), self._evaluation_row(evaluation)):
                        run.log(row)
                for step in steps:
                    run.log(_step_row(step))
            run.summary.update({"state": end.state, "value": end.value, "reason": end.reason, "seconds": end.seconds})
            if not end.start.has_all_settings:
                # Neither was known when the run was opened, and no evaluation holds what the objective returned.
                run.config.update(shared_settings(self._study, end.start), allow_val_change=True)
                run.summary.update({f"result/{name}": value for name, value in end.metrics.items()})
            run.tags = (*self._spec.tags, end.state)
            if self._spec.log_model and end.winning_model:
                self._log_model(run, end)
        finally:
            self._finish(run, exit_code=int(end.state == "failed"))

    def _finish(self, run: Any, exit_code: int = 0) -> None:
        folder = shlex.quote(os.path.relpath(run.settings.sync_dir))
        try:
            run.finish(exit_code=exit_code)
        except TimeoutError:
            self.notice_once(f"W&B timed out while uploading a run. To upload the rest: wandb sync {folder}")

    def _log_model(self, run: Any, end: TrialEnd) -> None:
        assert end.winning_model
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", self._study.spec.name)[:100]
        metadata = {"trial": end.start.number, self._study.metric.name: end.value}
        artifact = self._wandb.Artifact(f"{name}-model", type="model", metadata=metadata)
        with end.winning_model() as folder:
            for path in sorted(folder.rglob("*")):
                if path.is_file() and path != folder / STATE_FILE:
                    artifact.add_file(str(path), path.relative_to(folder).as_posix())
            run.log_artifact(artifact, aliases=["train" if end.start.number is None else "best"])

    @never_fails
    def trial_dropped(self) -> None:
        run = self._run
        self._reset()
        if run:
            self._finish(run)

    @never_fails
    def close(self) -> None:
        self.trial_dropped()
        # A program that uses W&B itself keeps its session.
        if "_wandb" in vars(self) and not self._user_imported_wandb:
            self._wandb.teardown()


def _step_row(step: Step) -> dict[str, float]:
    return {"train/step": step.number, **step_scalars(step)}
