"""Opening the `images` and `labels` of a study or an audit, whether they are files or Python objects."""

from advtransfer.core.errors import InputError
from advtransfer.data.datasets import resolve_image_source
from advtransfer.data.discovery import open_images
from advtransfer.data.image_set import ImageSet
from advtransfer.data.python_images import open_python_images
from advtransfer.study.config import CommonSettings


def open_image_set(settings: CommonSettings) -> ImageSet:
    """Return the image set that `settings.images` and `settings.labels` specify."""
    if not isinstance(settings.images, str):
        return open_python_images(settings.images, settings.labels)
    if not isinstance(settings.labels, str | None):
        raise InputError(
            f"For image files, labels must be the path of a label table, 'folders' or 'none', got "
            f"{type(settings.labels).__name__}. A table matches labels to files by name."
        )
    with settings.resolve_paths_for("images"):
        path = resolve_image_source(settings.images)
    with settings.resolve_paths_for("labels"):
        return open_images(path, settings.labels, settings.allow_unmatched)
