"""Dividing a plan into tasks and shards, and claiming tasks among processes."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from filelock import Timeout

from advtransfer.core.errors import InputError
from advtransfer.storage.manifest import CLEAN_KEY
from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.execution.plan import Plan


@dataclass(frozen=True)
class Task:
    """Consecutive images of one example set, or of the clean set: to be created, saved, scored and measured."""

    set_key: str
    row_range: range


@dataclass(frozen=True)
class Shard:
    # From 0.
    index: int
    count: int


def parse_shard(spec: str | None) -> Shard | None:
    """Parse "I/N" or "auto". Shards may be numbered from 0 or from 1, since N/N is 0/N."""
    if not spec:
        return None
    if spec == "auto":
        spec = _read_launcher_shard()
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", spec)
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"--shard must be auto or I/N with I from 0 to N-1 (or 1 to N), such as 0/4, got {spec}.")
    return Shard(int(match[1]) % int(match[2]), int(match[2]))


def _read_launcher_shard() -> str:
    variables = os.environ
    if "RANK" in variables and "WORLD_SIZE" in variables:
        return f"{variables['RANK']}/{variables['WORLD_SIZE']}"
    if "SLURM_ARRAY_TASK_ID" in variables and "SLURM_ARRAY_TASK_COUNT" in variables:
        return _read_array_shard()
    if "SLURM_PROCID" in variables and "SLURM_NTASKS" in variables:
        return f"{variables['SLURM_PROCID']}/{variables['SLURM_NTASKS']}"
    raise InputError("--shard auto needs the variables of torchrun or Slurm, and none is set. Write it as I/N.")


def _read_array_shard() -> str:
    """Return the shard of a Slurm array task, such that the submitted tasks together cover the whole run."""
    task_id, count = int(os.environ["SLURM_ARRAY_TASK_ID"]), int(os.environ["SLURM_ARRAY_TASK_COUNT"])
    step = max(int(os.environ.get("SLURM_ARRAY_TASK_STEP", "1")), 1)
    min_id, max_id = os.environ.get("SLURM_ARRAY_TASK_MIN"), os.environ.get("SLURM_ARRAY_TASK_MAX")
    if min_id and max_id and int(max_id) - int(min_id) != (count - 1) * step:
        # In a list such as 3,7,9 a task's rank is unknown, so all tasks claim chunks dynamically.
        return "0/1"
    return f"{task_id // step % count}/{count}"


def list_tasks(plan: Plan, shard: Shard | None) -> list[Task]:
    """Return the tasks of `shard`, ordered by image, so that an unfinished run can already compare its sets."""
    image_count = len(plan.image_table)
    chunk_sizes = {CLEAN_KEY: plan.manifest.clean_unit} | {key: plan.manifest.sets[key].unit for key in plan.set_keys}
    tasks = [
        Task(set_key, range(start, min(start + chunk_size, image_count)))
        for set_key, chunk_size in chunk_sizes.items()
        for start in range(0, image_count, chunk_size)
    ]
    tasks.sort(key=lambda task: task.row_range.start)
    if shard is None:
        return tasks
    # Assigned set by set. In image order, one shard could get every task of the most expensive attack.
    assigned = set(sorted(tasks, key=lambda task: task.set_key)[shard.index :: shard.count])
    return [task for task in tasks if task in assigned]


class TaskQueue:
    """A thread-safe queue. A task that another process has locked moves to the end, and is then waited for."""

    def __init__(self, run_directory: RunDirectory, tasks: Iterable[Task]) -> None:
        self._run_directory = run_directory
        # Each task with whether to wait for its lock.
        self._entries = deque((task, False) for task in tasks)
        self._unfinished_tasks = {task for task, _ in self._entries}

    @property
    def is_finished(self) -> bool:
        """Whether no task is queued or running."""
        return not self._unfinished_tasks

    @contextmanager
    def claim_task(self) -> Iterator[Task | None]:
        """Yield the next task under its lock, or None if none is queued. After an exception it is queued again."""
        while entry := self._pop_entry():
            task, should_wait = entry
            lock = self._run_directory.get_lock(f"{task.set_key}-{task.row_range.start}")
            try:
                lock.acquire(blocking=should_wait)
            except Timeout:
                self._entries.append((task, True))
                continue
            try:
                yield task
            except BaseException:
                self._entries.appendleft(entry)
                raise
            finally:
                lock.release()
            self._unfinished_tasks.discard(task)
            return
        yield None

    def _pop_entry(self) -> tuple[Task, bool] | None:
        try:
            return self._entries.popleft()
        except IndexError:  # another thread may empty the queue between a test and a pop
            return None
