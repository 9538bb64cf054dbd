"""Workers placed by Ray. Ray only starts and restarts them: they find their trials in the database, like any other."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

from hptune.config.document import VARIABLE
from hptune.core.caller import for_caller
from hptune.core.errors import HptuneError, InputError, missing_extra, one_line
from hptune.search.decisions import NoTrial
from hptune.storage import urls
from hptune.study.open import open_bundle
from hptune.worker.job import Job
from hptune.worker.local import first_ending
from hptune.worker.signals import Interrupted, Shutdown

_STOP_SECONDS = 20.0
_ACTOR_OPTIONS = {"scheduling_strategy": "SPREAD", "max_concurrency": 2, "max_restarts": -1, "max_task_retries": -1}


class _Worker:
    def __init__(self) -> None:
        self._shutdown = Shutdown()

    def work(self, job: Job, variables: dict[str, str]) -> NoTrial | HptuneError | None:
        os.environ.update(variables)
        try:
            with tempfile.TemporaryDirectory(prefix="hptune-") as folder:
                passwords = urls.passwords(urls.parse_url(job.storage))
                study, data = open_bundle(job.record, job.store, Path(folder), passwords)
                return job.work(study, data, self._shutdown)
        except HptuneError as error:
            return error
        except Interrupted:
            return None

    def stop(self) -> None:
        self._shutdown.request()


class Cluster:
    def __init__(self, address: str, storage: str) -> None:
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
        try:
            import ray
        except ImportError:
            raise missing_extra(for_caller("--ray"), "ray") from None
        self._ray: Any = ray
        self._address, self._storage = address, storage
        self._started_ray = not ray.is_initialized()

    def __enter__(self) -> "Cluster":
        try:
            if self._started_ray:
                self._ray.init(address=self._address, logging_level="error")
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = f"no cluster answers ({one_line(error)})."
            raise InputError(cause, "Check `ray status`.", place=f"--ray {self._address}") from None
        self._nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        if len(self._nodes) > 1 and self._storage.startswith("sqlite"):
            self.__exit__()
            cause = f"The Ray cluster has {len(self._nodes)} nodes, and SQLite's locks do not hold across hosts."
            raise InputError(cause, "Use `--storage postgresql://...`.")
        return self

    def __exit__(self, *_: object) -> None:
        if self._started_ray:
            self._ray.shutdown()

    @property
    def gpus(self) -> list[float]:
        """Of each node."""
        return [node.get("GPU", 0) for node in self._nodes]

    def run_workers(self, job: Job, count: int, device: str, shutdown: Shutdown) -> NoTrial:
        ray = self._ray
        assert job.record.bundle
        names = [name for name, _ in VARIABLE.findall(str(job.record.bundle["values"]))]
        variables = {name: os.environ[name] for name in names if name in os.environ}
        gpus = job.gpus_per_worker or (min(1, resource_per_worker(self.gpus, count)) if device != "cpu" else 0)
        cpus = resource_per_worker([node.get("CPU", 0) for node in self._nodes if node.get("GPU", 0) >= gpus], count)
        actor_class = ray.remote(_Worker).options(num_cpus=cpus, num_gpus=gpus, **_ACTOR_OPTIONS)
        actors = [actor_class.remote() for _ in range(count)]
        running = {actor.work.remote(job, variables): actor for actor in actors}
        outcomes: list[NoTrial | HptuneError] = []
        try:
            # When one worker returns, the study has ended.
            while running and not outcomes and not shutdown.number:
                for call in ray.wait(list(running), timeout=0.2)[0]:
                    del running[call]
                    try:
                        outcomes.extend(filter(None, [ray.get(call)]))
                    except ray.exceptions.RayError as error:
                        cause = f"A Ray worker failed. Is the same hptune installed on every node?\n{error}"
                        outcomes.append(HptuneError(cause))
            # A worker that is still waiting for a node does not answer, and has nothing to save.
            stops = {actor.stop.remote(): call for call, actor in running.items()}
            answered = ray.wait(list(stops), num_returns=len(stops), timeout=2)[0] if stops else []
            if placed := [stops[stop] for stop in answered]:
                ray.wait(placed, num_returns=len(placed), timeout=_STOP_SECONDS)
        finally:
            for actor in actors:
                ray.kill(actor)
        shutdown.check()
        return first_ending(outcomes)


def resource_per_worker(nodes: list[float], count: int) -> float:
    """The most of a resource that each of `count` workers can have, given that none can span two nodes."""
    if not (total := sum(nodes)):
        return 0
    for whole in range(int(max(nodes)), 0, -1):
        if sum(node // whole for node in nodes) >= count:
            return whole
    # Ray counts in ten-thousandths.
    return math.floor(10_000 / math.ceil(count / total)) / 10_000
