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

from hptune.config.errors import one_line
from hptune.config.study import Study
from hptune.tracking import words
from hptune.tracking.observer import Tracker, TrialEnd, TrialStart, never_fails
from hptune.training.events import Evaluation, Step

_PATIENCE = 20.0


class WandbRuns(Tracker):
    name = "W&B"

    def __init__(self, study: Study, study_id: str, folder: Path, notice: Callable[[str], None]) -> None:
        assert study.spec.tracking.wandb
        self._study, self._id, self._folder = study, study_id, folder
        self._spec = study.spec.tracking.wandb
        self.say_once = functools.cache(notice)
        self._shared = "wandb" in sys.modules
        self._online: bool | None = None
        self._run: Any = None
        self._steps: list[Step] = []

    @functools.cached_property
    def _wandb(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        logging.getLogger("wandb").propagate = False
        return wandb

    def _is_online(self) -> bool:
        if self._online is None:
            self._online = False
            mode = self._spec.mode or os.environ.get("WANDB_MODE", "online")
            if mode == "online" and self._has_key():
                self._online = True
            else:
                self._say_offline("W&B has no API key (`wandb login` stores one), so it" if mode == "online" else "W&B")
        return self._online

    def _has_key(self) -> bool:
        if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
            return True
        host = self._wandb.setup(self._wandb.Settings(silent=True)).settings.base_url
        from wandb.sdk.lib import wbauth

        return wbauth.read_netrc_auth(host=host) is not None

    def _say_offline(self, who: str) -> None:
        folder = shlex.quote(os.path.relpath(self._folder / "wandb"))
        self.say_once(f"{who} logs offline. To upload the runs: wandb sync {folder}/offline-run-*")

    def _open(self, start: TrialStart, online: bool) -> Any:
        self._folder.mkdir(parents=True, exist_ok=True)
        name, which = self._study.spec.name, "train" if start.number is None else start.number
        run = self._wandb.init(
            project=self._spec.project,
            entity=self._spec.entity,
            group=name,
            name=f"{name}-{which}",
            # The client holds on to the id of a run that failed to open online.
            id=f"{self._id}-{which}" + "-offline" * (not online),
            job_type="train" if start.number is None else "trial",
            tags=self._spec.tags,
            config={
                **start.settings,
                "trial": start.number,
                "seed": self._study.spec.search.seed,
                "run": dict(start.facts),
            },
            dir=self._folder,
            mode="online" if online else "offline",
            resume="allow" if online else None,
            reinit="create_new",
            # The metadata would hold the command line, and with it any password in --storage. The system metrics
            # would be the supervisor's, and offline of another moment than the training's.
            settings=self._wandb.Settings(
                silent=True,
                console="off",
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
                disable_git=True,
                save_code=False,
                init_timeout=_PATIENCE,
                finish_timeout=_PATIENCE * 15 if self._spec.log_model else _PATIENCE,
            ),
        )
        run.define_metric("*", step_metric="epoch")
        return run

    @never_fails
    def trial_started(self, start: TrialStart) -> None:
        self._steps = []
        if self._is_online():
            try:
                self._run = self._open(start, online=True)
            except Exception as error:
                self._online = False
                self._say_offline(f"W&B cannot be reached ({one_line(error)}), so it")

    @never_fails
    def step(self, step: Step) -> None:
        if self._run:
            self._run.log(_step_row(step))
        else:
            self._steps.append(step)

    @never_fails
    def evaluation(self, evaluation: Evaluation) -> None:
        self._steps = []
        if self._run:
            self._run.log(self._evaluation_row(evaluation))

    def _evaluation_row(self, evaluation: Evaluation) -> dict[str, Any]:
        watched = evaluation.histograms if self._spec.watch else {}
        histograms = {name: self._wandb.Histogram(np_histogram=tuple(bins)) for name, bins in watched.items()}
        return {
            "epoch": evaluation.epoch,
            "evaluation": evaluation.number,
            **words.evaluation_tags(evaluation),
            **histograms,
        }

    @never_fails
    def trial_ended(self, end: TrialEnd) -> None:
        run, self._run = self._run, None
        steps, self._steps = self._steps, []
        live = run is not None
        if not live and end.state == "paused":
            return
        run = run or self._open(end.start, online=self._is_online())
        try:
            # An online run has logged its history already, even if the trial ends without running again.
            if not live and not (self._online and end.start.resumed):
                for evaluation in end.history():
                    for row in (*map(_step_row, evaluation.steps), self._evaluation_row(evaluation)):
                        run.log(row)
                for step in steps:
                    run.log(_step_row(step))
            run.summary.update({"state": end.state, "value": end.value, "reason": end.reason, "seconds": end.seconds})
            run.tags = (*self._spec.tags, end.state)
            if self._spec.log_model and end.winning_model:
                self._log_model(run, end)
        finally:
            run.finish(exit_code=int(end.state == "failed"))

    def _log_model(self, run: Any, end: TrialEnd) -> None:
        assert end.winning_model
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", self._study.spec.name)[:100]
        facts = {"trial": end.start.number, self._study.metric.name: end.value}
        artifact = self._wandb.Artifact(f"{name}-model", type="model", metadata=facts)
        with end.winning_model() as folder:
            artifact.add_dir(str(folder))
            run.log_artifact(artifact, aliases=["train" if end.start.number is None else "best"])

    @never_fails
    def trial_dropped(self) -> None:
        run, self._run = self._run, None
        if run:
            run.finish()

    @never_fails
    def close(self) -> None:
        self.trial_dropped()
        # A program that uses W&B itself keeps its session.
        if "_wandb" in vars(self) and not self._shared:
            self._wandb.teardown()


def _step_row(step: Step) -> dict[str, float]:
    return {"epoch": step.epoch, "train/step": step.number, **words.step_tags(step)}
