"""Warnings about the files of a run directory that the results ignore."""

from advtransfer.core.errors import format_names
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory


def list_file_warnings(run_directory: RunDirectory, manifest: RunManifest) -> list[str]:
    """Return a sentence for the damaged adversarial images, and one for the foreign files among the chunks."""
    image_ids = run_directory.read_image_table()["id"]
    damaged_paths = [
        run_directory.get_png_path(key, image_id).relative_to(run_directory.path)
        for key in manifest.sets
        for _, damaged_rows in run_directory.iter_damaged_chunks(key, range(len(image_ids)), image_ids)
        for image_id in image_ids[damaged_rows]
    ]
    warnings = []
    if damaged_paths:
        warnings.append(
            f"Damaged or replaced since the run saved them: {format_names(damaged_paths)}. The results are those of "
            "the original images. Restore the files, or run the study again to regenerate them."
        )
    if foreign_paths := run_directory.list_foreign_chunk_files():
        warnings.append(f"Ignored, because the run did not write them: {format_names(foreign_paths)}.")
    return warnings
