"""Runs one function on each of some Ray Train workers, and again on new ones if a worker dies."""

import logging
import os
import pickle
import site
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from lit_llm import terminal
from lit_llm.compat.ray import worker_error
from lit_llm.errors import Interrupted, UserError, first_line, require
from lit_llm.extras import require_package


@dataclass(frozen=True)
class RayOptions:
    """Training on Ray Train's workers, with one device each, instead of in this process.

    Attributes:
        num_workers: How many. Ray is used only if this is set.
        cpus_per_worker: Cores for each. By default 1 on a cluster, and an equal share on a local Ray.
        use_gpu: Give each a GPU. By default, if the cluster has any and `trainer.accelerator` is not `cpu`.
        resources_per_worker: Any further resources of Ray's that each needs.
        address: A running cluster's, or `auto`. By default, a local Ray is started for the run.
        storage_path: A folder that all nodes share. A relative run folder is within it, and so are Ray's own files.
        max_restarts: How often to go on from the last checkpoint when a worker dies.
    """

    num_workers: int | None = None
    cpus_per_worker: float | None = None
    use_gpu: bool | None = None
    resources_per_worker: dict[str, float] | None = None
    address: str | None = None
    storage_path: str | None = None
    max_restarts: int = 3

    def __post_init__(self) -> None:
        if self.num_workers is None:
            changed = [name for name, value in vars(self).items() if value != getattr(RayOptions, name)]
            require(not changed, f"ray.{''.join(changed[:1])} needs ray.num_workers")
            return
        require(self.num_workers > 0, f"ray.num_workers must be at least 1, not {self.num_workers}")
        require(self.max_restarts >= 0, "ray.max_restarts cannot be negative")
        require("://" not in (self.storage_path or ""), "ray.storage_path must be a folder that every node has mounted")
        require_package("ray", "ray.num_workers")


@dataclass(frozen=True)
class WorkerJob:
    """One attempt's work.

    Attributes:
        pickled_call: The function that each worker calls with its Trainer's devices. Unpickling it imports libraries,
            so the worker first sets the `environment`.
    """

    pickled_call: bytes
    environment: dict[str, str]
    working_directory: Path
    timeout: timedelta
    ray_folder: Path


@contextmanager
def connected(options: RayOptions) -> Iterator[None]:
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
    # Ray's own watchers would warn every second that there is no dashboard, and of their own restarts.
    quiet |= {
        "RAY_LOGGER_LEVEL": os.environ.get("RAY_LOGGER_LEVEL", "error"),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    }
    with tempfile.TemporaryDirectory() as home:
        if options.address is None:
            # Without this file in its home, Ray asks the clouds' metadata addresses where it runs. Without the
            # second variable, it asks a public address to learn its own.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            quiet |= {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONUSERBASE": site.getuserbase()}
            quiet |= {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", _loopback())}
        with mock.patch.dict(os.environ, quiet):
            import ray

            # A local Ray counts a core for each worker, even if they must share them.
            cores = max(os.cpu_count() or 1, int((options.num_workers or 1) * (options.cpus_per_worker or 1)))
            local = {"address": "local", "include_dashboard": False, "num_cpus": cores, "object_store_memory": 10**8}
            try:
                ray.init(logging_level=logging.ERROR, **{"address": options.address} if options.address else local)
            except (ConnectionError, ValueError) as error:
                raise UserError(f"cannot reach Ray at {options.address or 'home'}: {first_line(error)}") from error
            try:
                yield
            finally:
                ray.shutdown()


def run_on_workers(options: RayOptions, wants_gpu: bool, next_job: Callable[[], WorkerJob]) -> None:
    """Have each worker do a job, which is made anew for each attempt. A user's error is not worth another one."""
    import ray.train
    from ray.train.torch import TorchConfig, TorchTrainer

    assert options.num_workers
    cluster = ray.cluster_resources()
    use_gpu = wants_gpu and "GPU" in cluster if options.use_gpu is None else options.use_gpu
    share = 1 if options.address else max(cluster["CPU"] // options.num_workers, 1)
    each = {"CPU": options.cpus_per_worker or share, **({"GPU": 1} if use_gpu else {})}
    each |= options.resources_per_worker or {}
    for resource, amount in each.items():
        needed = amount * options.num_workers
        present = cluster.get(resource, 0)
        problem = f"the workers need {needed:g} of {resource}, and Ray has {present:g}"
        require(needed <= present or options.address, problem)
        if needed > present:
            terminal.warn(f"{problem}; waiting for the cluster to grow")
    scaling = ray.train.ScalingConfig(num_workers=options.num_workers, use_gpu=use_gpu, resources_per_worker=each)
    quiet_logs = ray.train.LoggingConfig(log_level="ERROR")
    for attempt in range(options.max_restarts + 1):
        job = next_job()
        run = ray.train.RunConfig(f"attempt-{attempt + 1}", str(job.ray_folder), logging_config=quiet_logs)  # type: ignore[call-arg]
        group = TorchConfig(timeout_s=int(job.timeout.total_seconds()))
        try:
            # Not as Ray's `train_loop_config`, which it shows in its dashboard: the job holds access tokens.
            TorchTrainer(partial(_work, job), torch_config=group, scaling_config=scaling, run_config=run).fit()
            return
        except ray.train.WorkerGroupError as failure:
            errors = [worker_error(error) for error in failure.worker_failures.values()]
            for error in errors:
                if isinstance(error, UserError | Interrupted):
                    raise error from None
            if attempt == options.max_restarts:
                raise UserError(f"a worker failed, and ray.max_restarts allows no more attempts:\n{failure}") from None
            terminal.warn(f"a worker failed ({first_line(errors[0])}); going on from the last checkpoint")


def _work(job: WorkerJob) -> None:
    """On a worker: take the driver's surroundings, before any library has read its own."""
    os.environ.update(job.environment)
    logging.getLogger().setLevel(logging.WARNING)  # Ray Train has every library tell of every request
    if job.working_directory.is_dir():
        os.chdir(job.working_directory)
    import ray.train
    import torch.distributed as dist
    from ray.train.lightning import RayLightningEnvironment

    context = ray.train.get_context()
    device = ray.train.torch.get_device()
    places: list[Any] = [None] * context.get_world_size()
    dist.all_gather_object(places, (context.get_node_rank(), context.get_local_rank(), device.index))
    here = [index for node, _, index in sorted(places) if node == context.get_node_rank()]
    pickle.loads(job.pickled_call)(
        accelerator=device.type,
        devices=len(here) if device.type == "cpu" else here,
        num_nodes=len({node for node, *_ in places}),
        plugins=[RayLightningEnvironment()],
    )


def _loopback() -> str:
    return "lo0" if sys.platform == "darwin" else "lo"
