"""Atomic file writes, and CSV text that is safe to open in a spreadsheet."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

# A spreadsheet evaluates a cell that starts with one of these, such as the name "=cmd()", as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def write_atomically(path: Path, scratch_directory: Path) -> Iterator[Path]:
    """Yield a temporary path in `scratch_directory`, and rename it to `path` if the block raises no exception."""
    temporary_path = scratch_directory / f"{uuid.uuid4().hex}.tmp"
    try:
        yield temporary_path
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV without its index. A header or cell that looks like a formula gets a leading apostrophe."""
    # Headers may repeat, since a victim can have the name of a fixed column.
    numbered_table = table.set_axis([str(index) for index in range(table.shape[1])], axis="columns")
    text_columns = numbered_table.select_dtypes(["object", "string"]).astype(object)
    escaped_table = numbered_table.assign(**text_columns.map(_escape_formula))
    headers = [_escape_formula(name) for name in table.columns]
    return str(escaped_table.to_csv(index=False, header=headers, lineterminator="\n"))


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
