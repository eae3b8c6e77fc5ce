"""Image directories, either flat or with one subdirectory per class."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path

from advtransfer.core.errors import InputError, format_names
from advtransfer.data.decoding import IMAGE_SUFFIXES
from advtransfer.data.image_set import ImageSet, remove_image_suffix

# These entries identify a run directory, whose images are outputs and never inputs.
_RUN_DIRECTORY_MARKERS = ("run.json", ".advtransfer")
# Directories in which operating systems and file servers keep thumbnails, snapshots and deleted files.
_SYSTEM_NAMES = {"__macosx", "@eadir", "@recycle", "#recycle", "#snapshot", "$recycle.bin", "system volume information"}


def is_hidden_name(name: str) -> bool:
    """Return whether a directory entry is hidden, a system directory, or the lock file of an open spreadsheet."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def list_image_names(directory: Path) -> list[str]:
    """Return the sorted relative POSIX paths of all images under `directory`."""
    names = sorted(_iter_image_names(directory, "", {directory.resolve()}))
    invalid_names = [ascii(name) for name in names if name != name.encode(errors="replace").decode()]
    if invalid_names:
        raise InputError(f"File names are not valid UTF-8: {format_names(invalid_names)}. Rename the files.")
    return names


def open_image_files(directory: Path, names: Sequence[str]) -> ImageSet:
    """Return an unlabeled image set of the files `names`, which are relative to `directory`."""

    def read_files(indices: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        return ((index, (directory / names[index]).read_bytes()) for index in indices)

    return ImageSet(_derive_image_ids(names), names, read_files)


def open_class_directories(directory: Path, names: Sequence[str]) -> ImageSet:
    """Return an image set of the files `names`, each labeled with its top-level subdirectory.

    The classes are interleaved, so that any prefix of the set is a balanced sample.
    """
    top_level_names = [name for name in names if "/" not in name]
    if top_level_names:
        raise InputError(
            f"{directory} has class subdirectories, but also images outside them: {format_names(top_level_names)}. "
            "Move those images, pass a label table with --labels FILE, or disable labels with --labels none."
        )
    names_by_class = defaultdict(list)
    for name in names:
        names_by_class[name.partition("/")[0]].append(name)
    interleaved_names = [name for name in chain.from_iterable(zip_longest(*names_by_class.values())) if name]
    return replace(
        open_image_files(directory, interleaved_names),
        labels=[name.partition("/")[0] for name in interleaved_names],
        label_source=f"the subdirectories of {directory}",
    )


def _iter_image_names(directory: Path, prefix: str, ancestors: set[Path]) -> Iterator[str]:
    """Yield image paths recursively. Skip hidden entries, run directories and symbolic links to `ancestors`."""
    with os.scandir(directory) as entries:
        visible_entries = [entry for entry in entries if not is_hidden_name(entry.name)]
    for entry in visible_entries:
        if entry.is_dir():
            real_path = Path(entry).resolve()
            if real_path not in ancestors and not _is_run_directory(real_path):
                yield from _iter_image_names(Path(entry), f"{prefix}{entry.name}/", ancestors | {real_path})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield prefix + entry.name


def _is_run_directory(directory: Path) -> bool:
    return any((directory / marker).exists() for marker in _RUN_DIRECTORY_MARKERS)


def _derive_image_ids(names: Sequence[str]) -> list[str]:
    """Return each name without its suffix, except where two ids would collide on a case-insensitive file system."""
    ids = [remove_image_suffix(name) for name in names]
    while True:  # a restored suffix can cause another collision
        id_counts = Counter(map(str.casefold, ids))
        new_ids = [
            name if id_counts[image_id.casefold()] > 1 else image_id for name, image_id in zip(names, ids, strict=True)
        ]
        if new_ids == ids:
            return ids
        ids = new_ids
