"""Writing a checked plan to its run directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from advtransfer.storage.run_directory import RunDirectory
from advtransfer.study.execution.plan import Plan


@contextmanager
def open_staging_directory(run_directory: RunDirectory) -> Iterator[Path]:
    """Lock `run_directory`, and yield an empty directory for images that planning may still refuse."""
    staging_directory = run_directory.scratch_directory / "staging"
    with run_directory.get_lock():
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
        staging_directory.mkdir()
        try:
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory)


def commit_plan(plan: Plan, run_directory: RunDirectory) -> None:
    """Write the new clean images, the image table and the manifest. Each refers only to what precedes it."""
    if plan.staged_files:
        run_directory.write_clean_images(plan.staged_files)
        run_directory.write_image_table(plan.image_table)
    run_directory.write_manifest(plan.manifest)
