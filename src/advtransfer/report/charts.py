"""A chart: one table with its title, description and figure, as the page and the export use it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from advtransfer.report.plots import draw_plot, list_value_columns
from advtransfer.results.table_specs import DistributionPlot, get_table_spec


@dataclass(frozen=True)
class Chart:
    title: str
    description: str
    # All rows and columns, for the CSV export.
    table: pd.DataFrame
    # The subset for the page and for LaTeX; None if the table is too long to display.
    display_table: pd.DataFrame | None
    # Deferred, because a figure must be drawn under the style of `render_figure`. None if there is no number.
    draw_figure: Callable[[], Figure] | None


def build_chart(name: str, table: pd.DataFrame) -> Chart:
    """Return the chart of the measure table `name`, as its `TableSpec` declares it."""
    spec = get_table_spec(name)
    selected_rows = spec.select_rows(table) if spec.select_rows else table
    constant_columns = [column for column in spec.hide_if_constant if table[column].nunique() == 1]
    has_figure = not isinstance(spec.plot, DistributionPlot) or bool(list_value_columns(table))
    return Chart(
        title=spec.title,
        description=spec.description,
        table=table,
        display_table=selected_rows.drop(columns=constant_columns) if spec.should_display else None,
        draw_figure=partial(draw_plot, spec.plot, selected_rows) if has_figure else None,
    )
