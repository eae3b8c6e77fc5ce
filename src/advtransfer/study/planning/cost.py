"""The work that remains in a plan, and how long it would take on this machine."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from advtransfer.core.png import Pixels
from advtransfer.storage.manifest import CLEAN_KEY, RunManifest
from advtransfer.storage.run_directory import ATTACK_STAGE, RunDirectory
from advtransfer.study.execution.plan import Plan
from advtransfer.study.execution.sources import AttackSource
from advtransfer.study.execution.worker import ModelNames, Worker
from advtransfer.study.planning.staging import read_clean_pixels

_TIMED_IMAGE_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class CostItem:
    """One attack, victim or measure. Values that do not apply or are unknown are None."""

    description: str
    model: str
    pending_image_count: int
    seconds_per_image: float | None
    eps: float | None = None
    passes_per_image: int | None = None
    queries_per_image: int = 0


@dataclass(frozen=True)
class CostEstimate:
    manifest: RunManifest
    image_count: int
    items: list[CostItem]


def estimate_plan_cost(plan: Plan, run_directory: RunDirectory, worker: Worker) -> CostEstimate:
    """Count the pending images of each attack, victim and measure, and time a few passes."""
    sample = read_clean_pixels(plan.image_table.iloc[:_TIMED_IMAGE_COUNT], plan.staged_files, run_directory)
    items = [
        *_estimate_attack_costs(plan, run_directory, worker, sample),
        *_estimate_scoring_costs(plan, run_directory, worker, sample),
        *_estimate_measure_costs(plan, run_directory),
    ]
    return CostEstimate(plan.manifest, len(plan.image_table), items)


def _estimate_attack_costs(
    plan: Plan, run_directory: RunDirectory, worker: Worker, sample: Pixels
) -> Iterator[CostItem]:
    @cache
    def time_step(model_names: ModelNames, precision: str, uses_gradients: bool) -> float:
        """Return the seconds per image of one pass through each model or, without `uses_gradients`, of one query."""
        take_step = worker.check_gradient if uses_gradients else worker.check_scores
        return _time_call(partial(take_step, model_names, precision, sample)) / len(sample)

    for set_key, source in plan.sources.items():
        if not isinstance(source, AttackSource):
            continue
        attack, model_names = source.attack, tuple(source.example_set.members)
        pass_count, query_count = attack.count_passes(len(model_names)), attack.count_queries()
        seconds_per_image = None
        if pass_count is not None:
            step_counts = {True: pass_count / len(model_names), False: query_count}
            seconds_per_image = sum(
                step_count * time_step(model_names, attack.engine_precision, uses_gradients)
                for uses_gradients, step_count in step_counts.items()
                if step_count
            )
        yield CostItem(
            description=source.example_set.attack,
            model=source.example_set.surrogate,
            pending_image_count=source.count_covered_images(
                _count_pending_images(run_directory, set_key, ATTACK_STAGE, len(plan.image_table))
            ),
            seconds_per_image=seconds_per_image,
            eps=source.example_set.eps,
            passes_per_image=pass_count,
            queries_per_image=query_count,
        )


def _estimate_scoring_costs(
    plan: Plan, run_directory: RunDirectory, worker: Worker, sample: Pixels
) -> Iterator[CostItem]:
    for stage in plan.scoring_stages:
        record, image_count = stage.record, len(plan.image_table)
        seconds = _time_call(partial(worker.score_images, record.victim, stage.defense, sample, [""] * len(sample)))
        yield CostItem(
            description=f"score {record.defense}".strip(),
            model=record.victim,
            pending_image_count=sum(
                _count_pending_images(run_directory, set_key, record.key, image_count)
                for set_key in (CLEAN_KEY, *plan.set_keys)
            ),
            seconds_per_image=seconds / len(sample),
        )


def _estimate_measure_costs(plan: Plan, run_directory: RunDirectory) -> Iterator[CostItem]:
    """Measures are estimated and not timed, since one call can take minutes."""
    for stage in plan.measure_stages:
        record, image_count = stage.record, len(stage.limit_rows(range(len(plan.image_table))))
        yield CostItem(
            description=record.measure,
            model=record.surrogate,
            pending_image_count=_count_pending_images(run_directory, record.examples, record.key, image_count),
            seconds_per_image=stage.seconds_per_image,
        )


def _count_pending_images(run_directory: RunDirectory, set_key: str, stage_key: str, image_count: int) -> int:
    finished = run_directory.read_chunks(set_key, stage_key)
    return image_count if finished is None else image_count - len(finished)


def _time_call(function: Callable[[], object]) -> float:
    """Return the seconds of the second call. The first one prepares kernels."""
    function()
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
