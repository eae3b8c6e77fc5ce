"""Printing lines and tables that contain the user's text."""

import math
from datetime import timedelta

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from advtransfer.core.text import escape_control_characters, escape_lines

# Where the output is a file, so that tables are not wrapped.
_FILE_WIDTH = 400


def create_console(*, stderr: bool = False) -> Console:
    # Markup is off, because names may contain brackets.
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    return console


def print_line(text: str, style: str = "") -> None:
    create_console().print(escape_lines(text), style=style, soft_wrap=True)


def print_table(cells: pd.DataFrame, label_column_count: int) -> None:
    """Print a table of strings. The first `label_column_count` columns are left-aligned, the others right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(cells.columns):
        header = escape_control_characters(name)
        table.add_column(header, justify="left" if index < label_column_count else "right", overflow="fold")
    for row in cells.itertuples(index=False):
        table.add_row(*map(escape_control_characters, row))
    create_console().print(table)


def format_duration(seconds: float) -> str:
    return "unknown" if math.isnan(seconds) else str(timedelta(seconds=round(seconds)))
