"""Detection of the image layout and the label source for `--images` and `--labels`."""

import re
from dataclasses import replace
from pathlib import Path

from advtransfer.core.errors import InputError, format_names, make_unknown_name_error
from advtransfer.core.user_code import resolve_path
from advtransfer.data.decoding import IMAGE_SUFFIXES
from advtransfer.data.directories import is_hidden_name, list_image_names, open_class_directories, open_image_files
from advtransfer.data.image_set import ImageSet
from advtransfer.data.label_tables import apply_label_table
from advtransfer.data.parquet import open_parquet_files
from advtransfer.data.table_files import UNSUPPORTED_SUFFIXES

_TABLE_SUFFIXES = (".csv", ".tsv")
_PREFERRED_TABLE_STEMS = ("images", "labels", "metadata")
# Files of these types have many other uses, so the name must also suggest labels.
_OTHER_LABEL_SUFFIXES = (".jsonl", ".txt", *UNSUPPORTED_SUFFIXES)
_LABEL_STEM_PATTERN = re.compile(r"label|annotation|ground.?truth|^(images|metadata|gt|train|val|test)$", re.IGNORECASE)


def open_images(path: Path, labels: str | None = None, allow_unmatched: bool = False) -> ImageSet:
    """Return the image set at `path`, without reading any pixels.

    Args:
        path: An image file, a Parquet file, or a directory of either.
        labels: The path of a label table, "folders" for class subdirectories, "none", or None to detect the source.
        allow_unmatched: Whether to drop images without a table row, and rows without an image, instead of raising.
    """
    table_path = _resolve_table_path(labels)
    names = _find_image_names(path)
    has_subdirectories = any("/" in name for name in names)
    is_in_images_directory = all(name.startswith("images/") for name in names)
    if labels is None and names and path.is_dir():
        table_path = _find_label_table(path)
        if table_path is None and (is_in_images_directory or not has_subdirectories):
            table_path = _find_other_label_file(path)

    if not names:
        images = open_parquet_files(_find_parquet_files(path))
    elif labels == "folders" or (labels is None and not table_path and has_subdirectories):
        images = open_class_directories(path, names)
    elif table_path and is_in_images_directory:
        images = open_image_files(path / "images", [name.removeprefix("images/") for name in names])
    else:
        images = open_image_files(path if path.is_dir() else path.parent, names)

    if labels == "none":
        return replace(images, labels=None, targets=None)
    if table_path is None:
        return images
    try:
        return apply_label_table(images, table_path, allow_unmatched)
    except InputError as error:
        if labels is not None:
            raise
        alternative = "folders" if has_subdirectories and not is_in_images_directory else "none"
        raise InputError(f"{error} If this file is not a label table, use --labels {alternative}.") from None


def _resolve_table_path(labels: str | None) -> Path | None:
    if labels is None or labels in ("folders", "none"):
        return None
    table_path = resolve_path(labels)
    if not table_path.is_file():
        raise InputError(f"Label table not found: {table_path}. Set --labels to a file, 'folders' or 'none'.")
    return table_path


def _find_image_names(path: Path) -> list[str]:
    """Return the names of the image files at `path`. The list is empty for Parquet data."""
    if not path.exists():
        siblings = [str(sibling) for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
        raise make_unknown_name_error("image directory or file", str(path), siblings, include_valid_names=False)
    if path.is_dir():
        return list_image_names(path)
    if path.is_file() and not path.name.lower().endswith((".parquet", *IMAGE_SUFFIXES)):
        raise InputError(f"{path} is not a directory, an image or a Parquet file. Pass a label table with --labels.")
    return [] if path.suffix.lower() == ".parquet" else [path.name]


def _find_parquet_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(
        file for file in path.rglob("*.parquet") if not any(map(is_hidden_name, file.relative_to(path).parts))
    )
    if not files:
        raise InputError(f"No images found in {path}. Supported suffixes: {' '.join(IMAGE_SUFFIXES)}.")
    return files


def _find_label_table(directory: Path) -> Path | None:
    """Return the table in `directory`, or else a sibling table, as in the NIPS 2017 layout images/ and images.csv."""
    tables = _list_files(directory, _TABLE_SUFFIXES)
    candidates = [file for file in tables if file.stem.lower() in _PREFERRED_TABLE_STEMS] or tables
    if len(candidates) > 1:
        file_names = format_names(file.name for file in candidates)
        raise InputError(f"{directory} contains several tables ({file_names}). Select one with --labels.")
    directory = directory.absolute()
    candidates.append(directory.parent / f"{directory.name}.csv")
    if directory.name == "images":
        candidates.append(directory.parent / "labels.csv")
    return next((file for file in candidates if file.is_file()), None)


def _find_other_label_file(directory: Path) -> Path | None:
    """Return a file in or next to `directory` that appears to hold labels in another format than CSV."""
    files = [file for file in _list_files(directory, _OTHER_LABEL_SUFFIXES) if _LABEL_STEM_PATTERN.search(file.stem)]
    directory = directory.absolute()
    # Outside the layout with images/, a sibling such as test.parquet or test.json is often another copy of the data.
    sibling_stems = _PREFERRED_TABLE_STEMS if directory.name == "images" else ()
    for suffix in _TABLE_SUFFIXES + _OTHER_LABEL_SUFFIXES:
        files += filter(Path.is_file, (directory.parent / f"{stem}{suffix}" for stem in sibling_stems))
    return min(files, key=lambda file: file.suffix.lower() in UNSUPPORTED_SUFFIXES, default=None)


def _list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    files = (file for file in directory.iterdir() if file.suffix.lower() in suffixes)
    return sorted(file for file in files if file.is_file() and not is_hidden_name(file.name))
