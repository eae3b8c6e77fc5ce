"""Execution in the current process, as a whole run or as one shard of it."""

import os
from dataclasses import dataclass

import torch

from advtransfer.study.execution.runner import TaskRunner
from advtransfer.study.execution.tasks import TaskQueue
from advtransfer.study.execution.worker import Worker


@dataclass(frozen=True)
class LocalExecutor:
    primary_worker: Worker

    def run_tasks(self, queue: TaskQueue, runner: TaskRunner) -> None:
        while not queue.is_finished:
            with queue.claim_task() as task:
                if task:
                    runner.run_task(task, self.primary_worker)


def choose_shard_device(device: str | None) -> str | None:
    """Return `device` or, by default, this process's own GPU. torchrun and srun may show it every GPU."""
    if device in (None, "auto", "cuda") and (gpu_count := torch.cuda.device_count()) > 1:
        local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")))
        return f"cuda:{local_rank % gpu_count}"
    return device
