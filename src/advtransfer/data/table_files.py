"""Reading of delimited text files and JSON Lines files as rows of strings."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.core.text_files import read_text_file

# Formats in which labels are commonly stored, and which are not read.
UNSUPPORTED_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".json", ".parquet", ".npy", ".mat", ".xml")
# In order of preference: commas occur inside cells more often than the other delimiters do.
_DELIMITERS = "\t;|,"
_SAMPLE_LINE_COUNT = 100
_MAX_QUOTED_LENGTH = 80
# Hidden from `csv.Sniffer`, which counts delimiters inside quotes and takes apostrophes for quotes.
_QUOTED_TEXT_PATTERN = re.compile('"[^"\n]*"|\'')


def read_table_file(path: Path, is_header: Callable[[Sequence[str]], bool]) -> tuple[list[list[str]], str]:
    """Return the nonempty rows of the table at `path` with stripped cells, and the name of its encoding."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES:
        raise InputError(f"Cannot read labels from {path}: {suffix} files are not supported. Save it as CSV.")
    text, encoding = read_text_file(path)
    lines = [line for line in io.StringIO(text, newline="") if line.strip()]
    if not lines:
        raise InputError(f"The label table {path} is empty. It needs a header with the columns filename and label.")
    try:
        if suffix == ".jsonl":
            rows = _parse_json_lines(lines, path)
        else:
            rows = _parse_delimited_lines(lines, _DELIMITERS + " " * (suffix == ".txt"), is_header)
    except csv.Error as error:
        raise InputError(
            f"Cannot read {path} as a table ({get_first_line(error)}). It needs a header with the columns filename "
            "and label, separated by commas, semicolons, tabs or vertical bars."
        ) from None
    stripped_rows = ([cell.strip() for cell in row] for row in rows)
    return [row for row in stripped_rows if any(row)], encoding


def _parse_delimited_lines(
    lines: Sequence[str], delimiters: str, is_header: Callable[[Sequence[str]], bool]
) -> list[list[str]]:
    first_lines = lines[:_SAMPLE_LINE_COUNT]
    # The header is the best sample, since titles and data cells may contain any punctuation.
    sample = next((line for line in first_lines if is_header(re.split(f"[{delimiters}]", line))), "".join(first_lines))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    delimiter = sniffer.sniff(_QUOTED_TEXT_PATTERN.sub("x", sample), delimiters).delimiter
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _parse_json_lines(lines: Sequence[str], path: Path) -> list[list[str]]:
    """Return the keys of the objects in `lines` as a header row, followed by one row of values per object."""
    records = []
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"The line {line.strip()[:_MAX_QUOTED_LENGTH]!r} of {path} is not a JSON object. Write one per line, "
                'such as {"file_name": "a.png", "label": 3}.'
            )
        records.append(record)
    keys = list(dict.fromkeys(key for record in records for key in record))
    return [keys, *(["" if record.get(key) is None else str(record[key]) for key in keys] for record in records)]
