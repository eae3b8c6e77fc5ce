"""Exports for a paper: figures as SVG and PDF, and tables as CSV and LaTeX."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from advtransfer.core.text import escape_control_characters
from advtransfer.report.charts import Chart
from advtransfer.report.figures import render_figure
from advtransfer.report.matrix_plot import draw_matrix
from advtransfer.report.tables import TransferMatrix, format_matrix, format_measure_table
from advtransfer.storage.files import format_csv
from advtransfer.storage.run_directory import RunDirectory

# LaTeX's default font encoding has other glyphs at these code points.
_LATEX_SYMBOLS = str.maketrans({"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"})


def export_figures_and_tables(
    run_directory: RunDirectory, matrices: Sequence[TransferMatrix], charts: Mapping[str, Chart]
) -> None:
    """Write figures/ and tables/. Matrices are named rates-1, rates-2 and so on, and charts by their key."""
    for number, matrix in enumerate(matrices, start=1):
        text_table = format_matrix(matrix)
        draw_figure = partial(draw_matrix, matrix)
        run_directory.write_exports(_render_files(f"rates-{number}", matrix.title, draw_figure, text_table, text_table))
    for name, chart in charts.items():
        latex_table = None if chart.display_table is None else format_measure_table(chart.display_table)
        run_directory.write_exports(_render_files(name, chart.title, chart.draw_figure, chart.table, latex_table))


def format_latex(table: pd.DataFrame, caption: str) -> str:
    """Return a `tabular` environment for the booktabs package, preceded by `caption` as a comment."""
    printable_table = table.map(_escape_cell).rename(columns=_escape_cell)
    styler = printable_table.style.hide().format(_escape_latex_symbols, escape="latex")
    styler = styler.format_index(_escape_latex_symbols, escape="latex", axis=1)
    single_line_caption = escape_control_characters(" ".join(caption.split()))
    return f"% {single_line_caption}\n{styler.to_latex(hrules=True)}"


def _escape_cell(cell: object) -> object:
    return escape_control_characters(cell) if isinstance(cell, str) else cell


def _escape_latex_symbols(cell: object) -> str:
    """Escape what pandas leaves. A leading [ or * would be an argument of the command that ends the previous row."""
    return re.sub(r"^\s*[\[*]", r"{}\g<0>", str(cell).translate(_LATEX_SYMBOLS))


def _render_files(
    name: str,
    title: str,
    draw_figure: Callable[[], Figure] | None,
    csv_table: pd.DataFrame,
    latex_table: pd.DataFrame | None,
) -> dict[str, bytes]:
    """Return the content of one figure's and one table's files, by relative path."""
    stem = re.sub(r"[^\w-]", "-", name)
    figures = {} if draw_figure is None else render_figure(draw_figure, ["svg", "pdf"])
    contents = {f"figures/{stem}.{file_format}": content for file_format, content in figures.items()}
    contents[f"tables/{stem}.csv"] = format_csv(csv_table).encode()
    if latex_table is not None:
        contents[f"tables/{stem}.tex"] = format_latex(latex_table, title).encode()
    return contents
