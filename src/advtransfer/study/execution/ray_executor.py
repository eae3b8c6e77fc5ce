"""Execution on a Ray cluster. Models and images are sent to the workers, and only the driver writes files."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.core.user_code import list_user_modules
from advtransfer.engine.backends.optimize import OPTIMIZE_VARIABLE
from advtransfer.models.model import Model
from advtransfer.study.execution.local_worker import LocalWorker
from advtransfer.study.execution.ray_connection import connect_ray
from advtransfer.study.execution.runner import TaskRunner
from advtransfer.study.execution.tasks import TaskQueue
from advtransfer.study.execution.worker import Worker

# After so many lost actors with no finished task between them, the cause is assumed to be the task itself.
_MAX_CONSECUTIVE_FAILURES = 4
_STARTUP_TIMEOUT_SECONDS = 300
_POLL_SECONDS = 0.5


@contextmanager
def open_ray_executor(models: Mapping[str, Model], device: str | None, address: str) -> Iterator["RayExecutor"]:
    """Yield an executor with one worker per GPU or, without GPUs, per node. Only the primary worker is started."""
    if device not in (None, "auto", "cpu", "cuda"):
        raise InputError(f"Ray assigns each worker's GPU, so --device must be cpu or cuda, got {device}.")
    with connect_ray(address) as ray:
        models_reference = ray.put(_pickle_models(ray, models))
        workers = [_RemoteWorker(ray, resources, models_reference, device) for resources in _list_slots(ray, device)]
        try:
            workers[0].start_actor()
            if not workers[0].wait_until_ready(_STARTUP_TIMEOUT_SECONDS):
                raise InputError(
                    f"Ray started no worker with {workers[0].resources} within {_STARTUP_TIMEOUT_SECONDS} seconds. "
                    "Free those resources on the cluster."
                )
            yield RayExecutor(ray, workers)
        finally:
            for worker in workers:
                worker.kill_actor()


@dataclass(frozen=True)
class RayExecutor:
    ray: Any
    workers: Sequence["_RemoteWorker"]

    @property
    def primary_worker(self) -> Worker:
        return cast(Worker, self.workers[0])

    def run_tasks(self, queue: TaskQueue, runner: TaskRunner) -> None:
        stop_event = threading.Event()
        for worker in self.workers[1:]:
            worker.start_actor()
        with ThreadPoolExecutor(len(self.workers)) as pool:
            try:
                futures = [pool.submit(self._run_worker, worker, queue, runner, stop_event) for worker in self.workers]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                stop_event.set()
                for worker in self.workers:
                    worker.kill_actor()  # interrupts the calls that other threads are waiting for

    def _run_worker(
        self, worker: "_RemoteWorker", queue: TaskQueue, runner: TaskRunner, stop_event: threading.Event
    ) -> None:
        """Run tasks on `worker` until none is left, and replace its actor if that is lost."""
        failure_count = 0
        while not queue.is_finished and not stop_event.is_set():
            try:
                # Only a running actor claims a task, so a replacement that never starts blocks nothing.
                if not worker.wait_until_ready(_POLL_SECONDS):
                    continue
                with queue.claim_task() as task:
                    if task:
                        runner.run_task(task, cast(Worker, worker))
                        failure_count = 0
                    else:
                        stop_event.wait(_POLL_SECONDS)
            except self.ray.exceptions.RayError as error:
                failure_count += 1
                if failure_count == _MAX_CONSECUTIVE_FAILURES:
                    raise InputError(
                        f"A Ray worker was lost {failure_count} times in a row ({get_first_line(error)}). Check its "
                        "memory. The same command resumes."
                    ) from error
                worker.kill_actor()
                if not stop_event.is_set():
                    worker.start_actor()


class _WorkerActor:
    """The Ray actor around a `LocalWorker`."""

    def __init__(self, pickled_models: bytes, device: str | None, thread_count: int, optimize: str | None) -> None:
        self._pickled_models = pickled_models
        self._device = device
        self._thread_count = thread_count
        self._optimize = optimize
        self._worker: LocalWorker | None = None

    def call_worker(self, method_name: str, *arguments: Any) -> Any:
        # Loaded here, since Ray reports an error in a constructor as a lost actor.
        if self._worker is None:
            torch.set_num_threads(self._thread_count)
            if self._optimize is not None:
                os.environ[OPTIMIZE_VARIABLE] = self._optimize
            self._worker = LocalWorker(pickle.loads(self._pickled_models), self._device)
        return getattr(self._worker, method_name)(*arguments)

    def ping(self) -> None:
        """Return once the actor is running."""


class _RemoteWorker:
    """A proxy that implements `Worker`: each method runs on an actor, and blocks until it returns."""

    def __init__(self, ray: Any, resources: dict[str, float], models_reference: Any, device: str | None) -> None:
        self.resources = resources
        self._ray = ray
        self._actor_arguments = models_reference, device, int(resources["num_cpus"]), os.environ.get(OPTIMIZE_VARIABLE)
        self._actor: Any = None
        self._ping_reference: Any = None

    def start_actor(self) -> None:
        self._actor = self._ray.remote(_WorkerActor).options(**self.resources).remote(*self._actor_arguments)
        self._ping_reference = self._actor.ping.remote()

    def kill_actor(self) -> None:
        if self._actor is not None:
            self._ray.kill(self._actor)

    def wait_until_ready(self, timeout_seconds: float) -> bool:
        """Return whether the actor started in time. Raise `RayError` if it died while starting."""
        ready_references, _ = self._ray.wait([self._ping_reference], timeout=timeout_seconds)
        return bool(self._ray.get(ready_references))

    def __getattr__(self, method_name: str) -> Callable[..., Any]:
        def call_actor(*arguments: Any) -> Any:
            try:
                return self._ray.get(self._actor.call_worker.remote(method_name, *arguments))
            except self._ray.exceptions.RayTaskError as error:
                raise error.cause from error  # the method failed and not the actor, so a retry would not help

        return call_actor


def _pickle_models(ray: Any, models: Mapping[str, Model]) -> bytes:
    # The user's files exist only on the driver, so their code is sent by value with the models and attacks.
    for module in list_user_modules():
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        return cast(bytes, ray.cloudpickle.dumps(dict(models)))
    except Exception as error:
        raise InputError(
            f"Cannot pickle a model for Ray's workers ({get_first_line(error)}). Export it as .pt2, or use --shard."
        ) from error


def _list_slots(ray: Any, device: str | None) -> list[dict[str, float]]:
    """Return the Ray resources of each worker."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpu_slots = [
        {"num_gpus": 1, "num_cpus": max(node.get("CPU", 0) // node["GPU"], 1)}
        for node in nodes
        for _ in range(int(node.get("GPU", 0)))
    ]
    if device == "cuda" or (gpu_slots and device != "cpu"):
        slots, resource_name = gpu_slots, "GPU"
    else:
        slots, resource_name = [{"num_cpus": int(node["CPU"])} for node in nodes if node.get("CPU", 0) >= 1], "CPU"
    if not slots:
        raise InputError(f"The Ray cluster has no node with a {resource_name}. Add one.")
    return slots
