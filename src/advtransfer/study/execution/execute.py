"""The entry point of the execution phase."""

from typing import Protocol

from advtransfer.core.progress import Progress
from advtransfer.results.summary import write_results
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.execution.plan import Plan
from advtransfer.study.execution.runner import TaskRunner, estimate_task_seconds
from advtransfer.study.execution.tasks import Shard, TaskQueue, list_tasks
from advtransfer.study.execution.worker import Worker


class Executor(Protocol):
    """Owns workers, and assigns tasks to them."""

    @property
    def primary_worker(self) -> Worker:
        """The worker that planning uses."""

    def run_tasks(self, queue: TaskQueue, runner: TaskRunner) -> None:
        """Run tasks until `queue` is finished."""


def execute_plan(
    plan: Plan,
    run_directory: RunDirectory,
    executor: Executor,
    shard: Shard | None,
    progress: Progress,
    title: str = "Attacking and scoring",
) -> None:
    """Write the chunks that the committed `plan` still lacks: all of them, or those of `shard`."""
    write_results(run_directory)  # so that a killed run leaves a summary that is marked as partial
    task_seconds = {task: estimate_task_seconds(task, plan, run_directory) for task in list_tasks(plan, shard)}
    queue = TaskQueue(run_directory, [task for task, seconds in task_seconds.items() if seconds > 0])
    progress.begin_stage(title, sum(task_seconds.values()))
    executor.run_tasks(queue, TaskRunner(plan, run_directory, task_seconds, progress))
