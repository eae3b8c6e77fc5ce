"""Image data sets in the Parquet layout of the Hugging Face Hub. An image's id is its row index."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from advtransfer.core.errors import InputError, format_names, get_first_line
from advtransfer.data.image_set import ImageSet

# Column names in order of preference.
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class")
_TARGET_COLUMNS = ("targeted_label", "target_label", "target")
_SHARD_NUMBER_PATTERN = re.compile(r"[\d_-]+(of[\d_-]+)?")
# The content hash that the Hub appends to the name of each shard.
_SHARD_HASH_PATTERN = re.compile(r"(?<=\d)-[0-9a-f]{8,}(?=\.parquet$)")
_READ_BATCH_SIZE = 64
_READ_BUFFER_BYTES = 2**20


def open_parquet_files(files: Sequence[Path]) -> ImageSet:
    """Return the image set stored in `files`, which are the shards of one split, in order."""
    shard_names = {_SHARD_HASH_PATTERN.sub("", str(file)) for file in files}
    if len(shard_names) < len(files) or len({_SHARD_NUMBER_PATTERN.sub("", name) for name in shard_names}) > 1:
        file_names = format_names(file.name for file in files)
        raise InputError(
            f"The Parquet files {file_names} appear to belong to different splits or revisions. Pass a single file."
        )
    try:
        schema = pq.read_schema(files[0])
        row_count = sum(pq.read_metadata(file).num_rows for file in files)
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {files[0]} as Parquet: {get_first_line(error)}") from None
    image_columns = [field.name for field in schema if _is_image_type(field.type)]
    if len(image_columns) != 1:
        raise InputError(
            f"{files[0]} must have exactly one column of encoded images. Its columns are: {format_names(schema.names)}."
        )
    label_column, target_column = _find_label_and_target_columns(schema)
    labels = _read_label_column(files, label_column)
    unlabeled_rows = [row_index for row_index, label in enumerate(labels or ()) if not label]
    if unlabeled_rows:
        raise InputError(f"{files[0]} has no label in row {format_names(unlabeled_rows)}. Remove those rows.")
    ids = [str(row_index) for row_index in range(row_count)]
    return ImageSet(
        ids=ids,
        names=ids,
        read_encoded_images=partial(_read_encoded_images, files, image_columns[0]),
        labels=labels,
        targets=_read_label_column(files, target_column),
        class_names=_get_class_names(schema, label_column),
        label_source=f"the column '{label_column}' of {files[0]}",
    )


def _is_image_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))


def _find_label_and_target_columns(schema: pa.Schema) -> tuple[str | None, str | None]:
    label_column = next((name for name in _LABEL_COLUMNS if name in schema.names), None)
    target_column = next((name for name in _TARGET_COLUMNS if name in schema.names), None)
    if label_column is None:
        label_column = next((name for name in schema.names if _get_class_names(schema, name)), None)
    if not label_column:  # without another label column, "target" is the ground truth
        return target_column, None
    return label_column, target_column


def _read_label_column(files: Sequence[Path], column: str | None) -> list[str] | None:
    """Return the values of `column` as strings, with "" for null and for the Hub's withheld label -1.

    Return None if `column` is None or all values are missing.
    """
    if column is None:
        return None
    values = [value for file in files for value in pq.read_table(file, columns=[column])[column].to_pylist()]
    labels = ["" if value in (None, -1) else str(value) for value in values]
    return labels if any(labels) else None


def _get_class_names(schema: pa.Schema, column: str | None) -> list[str] | None:
    hub_metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names: list[str] | None = hub_metadata.get("info", {}).get("features", {}).get(column, {}).get("names")
    return names


def _read_encoded_images(files: Sequence[Path], column: str, indices: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    """Yield (row index, encoded image) for `indices` in file order. Read only the row groups that contain them."""
    requested_rows = set(indices)
    next_row = 0
    for file in files:
        with pq.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as reader:
            for group_index in range(reader.num_row_groups):
                group_rows = range(next_row, next_row + reader.metadata.row_group(group_index).num_rows)
                next_row = group_rows.stop
                if requested_rows.isdisjoint(group_rows):
                    continue
                last_row = max(requested_rows.intersection(group_rows))
                batches = reader.iter_batches(_READ_BATCH_SIZE, [group_index], [column], use_threads=False)
                cells = (cell for batch in batches for cell in batch[column].to_pylist())
                for row_index, cell in zip(range(group_rows.start, last_row + 1), cells, strict=False):
                    if row_index in requested_rows:
                        content = cell["bytes"] if isinstance(cell, dict) else cell
                        yield row_index, content or b""
