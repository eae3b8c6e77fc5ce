"""Label tables: column detection, and matching of rows to images."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.text_files import is_unicode
from advtransfer.data.image_set import ImageFinder, ImageSet
from advtransfer.data.label_parsing import parse_integer
from advtransfer.data.table_files import read_table_file

# Column headers in order of preference, in lowercase and without separators.
_IMAGE_HEADERS = ("filename", "file", "filepath", "path", "imagepath", "imageid", "imagename", "image", "id", "name")
_LABEL_HEADERS = ("truelabel", "label", "class", "classid", "classname", "category")
_TARGET_HEADERS = ("targetclass", "targetedlabel", "targetlabel", "target")
# The NIPS 2017 layout, whose labels start at 1.
_NIPS_HEADERS = {"imageid", "truelabel", "targetclass"}


@dataclass(frozen=True)
class _LabelRow:
    image_name: str
    label: str
    target: str


def apply_label_table(images: ImageSet, path: Path, allow_unmatched: bool) -> ImageSet:
    """Return the `images` that the table at `path` lists, in row order, with its labels and targets."""
    finder = ImageFinder(images.names)
    table, encoding = read_table_file(path, _is_header)
    rows, first_index = _parse_table(table, finder, path)
    rows_by_image_index = _match_rows(rows, images, finder, path, encoding, allow_unmatched)
    unlabeled_names = [images.names[index] for index, row in rows_by_image_index.items() if not row.label]
    if unlabeled_names:
        raise InputError(f"{path} has no label for {format_names(unlabeled_names)}. Add a label or remove the image.")
    targets = [row.target for row in rows_by_image_index.values()]
    return replace(
        images.select_images(list(rows_by_image_index)),
        labels=[row.label for row in rows_by_image_index.values()],
        targets=targets if any(targets) else None,
        first_index=first_index,
        label_source=str(path) if is_unicode(encoding) else f"{path} (read in the encoding {encoding})",
    )


def _match_rows(
    rows: Sequence[_LabelRow], images: ImageSet, finder: ImageFinder, path: Path, encoding: str, allow_unmatched: bool
) -> dict[int, _LabelRow]:
    """Return the row of each matched image, by image index and in row order."""
    matches: list[tuple[int, _LabelRow]] = []
    names_without_image = []
    for row in rows:
        indices = finder.find_candidates(row.image_name)
        if len(indices) > 1:
            candidate_names = format_names(images.names[index] for index in indices)
            raise InputError(
                f"Image name '{row.image_name}' in {path} is ambiguous: {candidate_names}. Use the full relative path."
            )
        if indices:
            matches.append((indices[0], row))
        else:
            names_without_image.append(repr(row.image_name))

    row_counts = Counter(index for index, _ in matches)
    duplicate_names = [images.names[index] for index, count in row_counts.items() if count > 1]
    if duplicate_names:
        raise InputError(f"{path} has duplicate rows for {format_names(duplicate_names)}. Keep one row per image.")

    names_without_row = [name for index, name in enumerate(images.names) if index not in row_counts]
    # Names with non-ASCII characters on both sides indicate a wrong encoding, which --allow-unmatched must not hide.
    non_ascii_names = [name for name in names_without_image if not name.isascii()]
    if non_ascii_names and not "".join(names_without_row).isascii() and not is_unicode(encoding):
        raise InputError(
            f"No image found for {format_names(non_ascii_names)} in {path}, which was read in the encoding "
            f"{encoding}. Save the table in UTF-8."
        )
    if not matches or ((names_without_image or names_without_row) and not allow_unmatched):
        message = f"{path} does not match the images."
        if names_without_image:
            message += f" No image found for {format_names(names_without_image)}."
        if names_without_row:
            message += f" No row found for {format_names(names_without_row)}."
        if matches:
            message += " Correct the table, or use only the matched images with --allow-unmatched."
        raise InputError(message)
    return dict(matches)


def _parse_table(rows: Sequence[list[str]], finder: ImageFinder, path: Path) -> tuple[list[_LabelRow], int]:
    """Return the data rows among the `rows` of the table at `path`, and the numeric label of the first class."""
    for row_index, header_row in enumerate(rows):  # title rows may precede the header
        headers = _normalize_headers(header_row)
        image_column = _find_column(headers, _IMAGE_HEADERS, path)
        label_column = _find_column(headers, _LABEL_HEADERS, path)
        target_column = _find_column(headers, _TARGET_HEADERS, path)
        if image_column is None or label_column is None:
            continue
        data_rows = [row for row in rows[row_index + 1 :] if row != header_row]
        overlong_rows = [row[0] for row in data_rows if any(row[len(headers) :])]
        if overlong_rows:
            raise InputError(f"{path} has more cells than headers in the rows of {format_names(overlong_rows)}.")
        label_rows = [_parse_row(row, image_column, label_column, target_column) for row in data_rows]
        return label_rows, _get_first_index(header_row, label_column, label_rows, path)
    if rows and all(len(row) in (2, 3) for row in rows) and finder.find_candidates(rows[0][0]):
        return [_parse_row(row, image_column=0, label_column=1, target_column=2) for row in rows], 0
    first_row = f"Its first row is: {format_names(rows[0])}." if rows else "It is empty."
    raise InputError(
        f"{path} needs a header with the columns filename and label, or ImageId and TrueLabel. {first_row}"
    )


def _normalize_headers(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]


def _is_header(cells: Sequence[str]) -> bool:
    headers = set(_normalize_headers(cells))
    return not headers.isdisjoint(_IMAGE_HEADERS) and not headers.isdisjoint(_LABEL_HEADERS)


def _get_first_index(header_row: Sequence[str], label_column: int, rows: Sequence[_LabelRow], path: Path) -> int:
    """Return the numeric label of the first class. A spelling such as `true_label` is used with both 0 and 1."""
    headers, label_header = _normalize_headers(header_row), header_row[label_column]
    if headers[label_column] != "truelabel":
        return 0
    if label_header.lower() == "truelabel":
        return 1
    numbers = {parse_integer(value) for row in rows for value in (row.label, row.target)} - {None}
    if 0 in numbers or not numbers:
        return 0
    if _NIPS_HEADERS.issubset(headers):
        return 1
    raise InputError(
        f"The column '{label_header}' of {path} may number the classes from 0 or from 1. Rename it to 'label' if "
        "the first class is 0, or to 'TrueLabel' if it is 1."
    )


def _find_column(headers: Sequence[str], accepted_headers: Sequence[str], path: Path) -> int | None:
    """Return the column index of the first of `accepted_headers` that occurs in `headers`."""
    for header in accepted_headers:
        if headers.count(header) > 1:
            raise InputError(f"{path} has the column '{header}' twice. Remove one of the columns.")
        if header in headers:
            return headers.index(header)
    return None


def _parse_row(cells: Sequence[str], image_column: int, label_column: int, target_column: int | None) -> _LabelRow:
    def get_cell(column: int | None) -> str:
        return cells[column] if column is not None and column < len(cells) else ""

    return _LabelRow(get_cell(image_column), get_cell(label_column), get_cell(target_column))
