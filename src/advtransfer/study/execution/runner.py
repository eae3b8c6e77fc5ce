"""Running one task: create its examples, save them, then run each stage on the saved files."""

from collections.abc import Mapping
from itertools import batched

import pandas as pd

from advtransfer.core.label_space import NO_CLASS
from advtransfer.core.png import compute_digest, encode_png
from advtransfer.core.progress import Progress
from advtransfer.core.threads import map_images
from advtransfer.evaluation.distances import compute_distances
from advtransfer.storage.manifest import CLEAN_KEY
from advtransfer.storage.run_directory import ATTACK_STAGE, RunDirectory
from advtransfer.study.execution.plan import Plan, compute_chunk_size
from advtransfer.study.execution.sources import ExampleSource
from advtransfer.study.execution.stages import SavedBatch
from advtransfer.study.execution.tasks import Task
from advtransfer.study.execution.worker import Worker

# Keeps the estimate positive while a source without passes, such as noise, has images left.
_MIN_SECONDS_PER_IMAGE = 1e-6


def estimate_task_seconds(task: Task, plan: Plan, run_directory: RunDirectory) -> float:
    """Return the expected duration of the chunks that `task` still lacks. It is 0 only if the task is finished."""
    seconds = 0.0
    if source := plan.sources.get(task.set_key):
        pending_rows = run_directory.find_pending_rows(task.set_key, ATTACK_STAGE, task.row_range)
        damaged_chunks = run_directory.iter_damaged_chunks(task.set_key, task.row_range, plan.image_table["id"])
        image_count = len(pending_rows) + sum(len(digests) for digests, _ in damaged_chunks)
        seconds += image_count * (source.passes_per_image * source.seconds_per_pass + _MIN_SECONDS_PER_IMAGE)
    for stage_key, stage in plan.get_stages(task.set_key).items():
        pending_rows = run_directory.find_pending_rows(task.set_key, stage_key, stage.limit_rows(task.row_range))
        seconds += len(pending_rows) * stage.seconds_per_image
    return seconds


class TaskRunner:
    """Writes the chunks of tasks. Several threads may run different tasks at once."""

    def __init__(
        self, plan: Plan, run_directory: RunDirectory, task_seconds: Mapping[Task, float], progress: Progress
    ) -> None:
        self._plan = plan
        self._run_directory = run_directory
        self._remaining_seconds = dict(task_seconds)
        self._progress = progress
        self._tasks_by_set: dict[str, list[Task]] = {}
        for task in task_seconds:
            self._tasks_by_set.setdefault(task.set_key, []).append(task)

    def run_task(self, task: Task, worker: Worker) -> None:
        """Write the chunks that `task` still lacks. The caller holds the task's lock."""
        if source := self._plan.sources.get(task.set_key):
            self._run_prerequisites(task, source, worker)
            worker.progress_callback = lambda count: self._advance_progress(task, count * source.seconds_per_pass)
            self._repair_examples(task, source, worker)
            self._write_examples(task, source, worker)
        self._run_stages(task, worker)
        self._advance_progress(task, self._remaining_seconds[task])

    def _run_prerequisites(self, task: Task, source: ExampleSource, worker: Worker) -> None:
        """Run the unfinished tasks whose chunks `source` reads. The audit that has any holds its own lock."""
        rows = task.row_range
        for key in source.prerequisite_keys:
            for other in self._tasks_by_set.get(key, ()):
                is_overlapping = other.row_range.start < rows.stop and rows.start < other.row_range.stop
                if is_overlapping and self._remaining_seconds[other] > 0:
                    self.run_task(other, worker)

    def _repair_examples(self, task: Task, source: ExampleSource, worker: Worker) -> None:
        """Regenerate damaged PNG files. Each is replaced only by the pixels that the stored predictions belong to."""
        image_ids = self._plan.image_table["id"]
        for digests, damaged_rows in self._run_directory.iter_damaged_chunks(task.set_key, task.row_range, image_ids):
            # The whole chunk, because rounding depends on the batch.
            image_table = self._plan.image_table.loc[digests.index]
            clean = self._run_directory.read_pixels(CLEAN_KEY, image_table["id"], image_table["digest"])
            adversarial, _ = source.create_examples(worker, image_table, clean)
            for row, pixels in zip(digests.index, adversarial, strict=True):
                if row in damaged_rows and compute_digest(pixels) == digests[row]:
                    self._run_directory.write_png(task.set_key, image_ids[row], encode_png(pixels))

    def _write_examples(self, task: Task, source: ExampleSource, worker: Worker) -> None:
        pending_rows = self._run_directory.find_pending_rows(task.set_key, ATTACK_STAGE, task.row_range)
        if not pending_rows:
            return
        image_table = self._plan.image_table.loc[pending_rows]
        clean = self._run_directory.read_pixels(CLEAN_KEY, image_table["id"], image_table["digest"])
        adversarial, table = source.create_examples(worker, image_table, clean)
        png_contents = map_images(encode_png, adversarial, bytes_per_image=adversarial[0].size)
        for image_id, content in zip(image_table["id"], png_contents, strict=True):
            self._run_directory.write_png(task.set_key, image_id, content)
        table = table.assign(**compute_distances(clean, adversarial), digest=list(map(compute_digest, adversarial)))
        # Written last, because the chunk is what commits the PNG files.
        self._run_directory.write_chunk(task.set_key, ATTACK_STAGE, table.set_axis(image_table.index))

    def _run_stages(self, task: Task, worker: Worker) -> None:
        saved_table = self._read_saved_table(task)
        saved_rows = range(task.row_range.start, task.row_range.start + len(saved_table))
        # Stages with the same chunk size share the decoded pixels.
        batches: dict[tuple[int, ...], SavedBatch] = {}
        for stage_key, stage in self._plan.get_stages(task.set_key).items():
            pending_rows = self._run_directory.find_pending_rows(task.set_key, stage_key, stage.limit_rows(saved_rows))
            for rows in batched(pending_rows, compute_chunk_size(stage.seconds_per_image)):
                if rows not in batches:
                    batches[rows] = SavedBatch(self._run_directory, task.set_key, saved_table.loc[list(rows)])
                table = stage.run_batch(worker, batches[rows])
                self._run_directory.write_chunk(task.set_key, stage_key, table.set_axis(list(rows)))
                self._advance_progress(task, len(rows) * stage.seconds_per_image)

    def _read_saved_table(self, task: Task) -> pd.DataFrame:
        """Return the table of a `SavedBatch` for the images of `task` that are saved. Under `eval`, some may not be."""
        image_table = self._plan.image_table.loc[task.row_range]
        if task.set_key == CLEAN_KEY:
            return image_table.assign(target=NO_CLASS, example_digest=image_table["digest"])
        examples = self._run_directory.read_chunks(task.set_key, ATTACK_STAGE, task.row_range)
        if examples is None:
            return image_table.iloc[:0]
        saved_table = image_table.loc[: examples.index[-1]]
        return saved_table.assign(target=examples["target"], example_digest=examples["digest"])

    def _advance_progress(self, task: Task, seconds: float) -> None:
        """Advance by `seconds`, but never by more than the task's estimate in total."""
        seconds = min(seconds, self._remaining_seconds[task])
        self._remaining_seconds[task] -= seconds
        self._progress.advance(seconds)
