"""Progress in the terminal."""

import time
from typing import Self

from rich import progress

from advtransfer.cli.console import create_console, format_duration, print_line
from advtransfer.core.progress import Progress

_LOG_INTERVAL_SECONDS = 30


class RichProgress(Progress):
    """Draws a bar on stderr. If that is not a terminal, it prints a line to stdout at intervals."""

    def __init__(self) -> None:
        console = create_console(stderr=True)
        self._display = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            disable=not console.is_terminal,
        )
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._display.live.stop()

    def begin_stage(self, stage: str, total: float | None = None) -> None:
        for task_id in self._display.task_ids:
            self._display.remove_task(task_id)
        self._display.add_task(stage, total=total)

    def advance(self, amount: float) -> None:
        (task,) = self._display.tasks
        self._display.advance(task.id, amount)
        if self._display.disable and time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            line = f"{task.description}: {task.percentage:.0f}%"
            if task.time_remaining is not None:
                line += f", {format_duration(task.time_remaining)} left"
            print_line(line)
