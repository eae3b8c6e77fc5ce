"""Draws each kind of plot that `advtransfer.results.table_specs` declares."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, SymmetricalLogLocator

from advtransfer.core.sizes import MAX_LEVEL, format_size
from advtransfer.report.figures import format_legend_label, get_color, get_marker, wrap_label
from advtransfer.results.summary import THREAT_COLUMNS
from advtransfer.results.sweeps import extract_setting, parse_spec_leniently
from advtransfer.results.table_specs import (
    BoundaryPlot,
    CapacityPlot,
    CostPlot,
    DestructionPlot,
    DistributionPlot,
    DotPlot,
    LinePlot,
    Plot,
    SweepPlot,
)

_MAX_PANEL_COUNT = 18
# The columns that can appear in the label of a row, line or panel, in that order.
_LABEL_COLUMNS = ["measure", "attack", "against", "surrogate", "victim", "defense", *THREAT_COLUMNS]
_LABEL_PREFIXES = {name: f"{name} " for name in THREAT_COLUMNS} | {
    "against": "over ",
    "surrogate": "from ",
    "victim": "on ",
    "defense": "with ",
    "id": "around ",
}
# Settings on the pixel scale, which are plotted in 8-bit levels under the L-inf norm.
_PIXEL_SCALE_SETTINGS = ("eps", "sigma", "step_size")
_CORRECT_CLASS_COLOR = "#f1f3f5"
_OTHER_CLASS_COLORS = ["#e6a23c", "#5b9bd5", "#70ad47", "#d96459", "#9673c6", "#4cb5ae", "#d987b5", "#a08060"]


def draw_plot(plot: Plot, table: pd.DataFrame) -> Figure:
    """Draw `table` as `plot` declares."""
    match plot:
        case LinePlot():
            return _draw_lines(plot, table)
        case DotPlot():
            return _draw_dots(plot, table)
        case SweepPlot():
            return _draw_sweep(plot, table)
        case CostPlot():
            return _draw_cost(table)
        case DestructionPlot():
            return _draw_destruction(table)
        case CapacityPlot():
            return _draw_capacity(table)
        case BoundaryPlot():
            return _draw_boundaries(table)
        case DistributionPlot():
            return _draw_distributions(table)


def list_value_columns(table: pd.DataFrame) -> list[str]:
    """Return the numeric and boolean columns of a measure's per-image `table` that have a finite value."""
    numbers = table.drop(columns=["id", *_LABEL_COLUMNS], errors="ignore").select_dtypes(["number", "bool"])
    return [name for name, column in numbers.items() if np.isfinite(column.astype(float)).any()]


def _draw_distributions(table: pd.DataFrame) -> Figure:
    labels = _format_row_labels(table, _LABEL_COLUMNS, required_column="surrogate")
    values = pd.concat(
        (
            pd.DataFrame({"name": name, "row_label": labels, "value": table[name].astype(float)})
            for name in list_value_columns(table)
        ),
        ignore_index=True,
    )
    row_labels = labels.unique()
    panel_inches = (4.4, 0.8 + 0.32 * len(row_labels))
    figure, panels = _create_panels(values, values["name"], "", panel_inches)
    for axes, rows in panels:
        finite_rows = rows[np.isfinite(rows["value"])]
        samples = [finite_rows.loc[finite_rows["row_label"] == label, "value"] for label in row_labels]
        axes.boxplot(samples, orientation="horizontal", manage_ticks=False, widths=0.6)
        axes.set_yticks(range(1, len(row_labels) + 1), [wrap_label(label) for label in row_labels])
        axes.set_ylim(len(row_labels) + 0.5, 0.5)
        axes.label_outer()
        axes.tick_params(labelbottom=True)
    return figure


def _draw_lines(plot: LinePlot, table: pd.DataFrame) -> Figure:
    """Draw a `LinePlot`. If `table` has a column "x_label", it overrides `plot.x_label` for each panel."""
    line_labels = _format_row_labels(table, [name for name in _LABEL_COLUMNS if name not in plot.panel_columns])
    series_indices = {label: index for index, label in enumerate(line_labels.unique())}
    panel_titles = _format_row_labels(table, plot.panel_columns, required_column=plot.panel_columns[0])
    figure, panels = _create_panels(table.assign(line_label=line_labels), panel_titles, plot.y_label)
    legend_handles = {}
    for axes, rows in panels:
        for label, points in rows.groupby("line_label", sort=False):
            points = points.sort_values(plot.x_column)
            x = points[plot.x_column]
            y = plot.y_scale * points[plot.y_column]
            y_low = plot.y_scale * points[f"{plot.y_column}_low"]
            y_high = plot.y_scale * points[f"{plot.y_column}_high"]
            color, marker = get_color(series_indices[label]), get_marker(series_indices[label])
            legend_handles[label] = axes.plot(x, y, color=color, marker=marker, markersize=4)[0]
            axes.fill_between(x, y_low, y_high, color=color, alpha=0.13, linewidth=0)
            if len(points) == 1:  # the band has no width
                axes.vlines(x, y_low, y_high, color, alpha=0.5)
        axes.set_xlabel(rows["x_label"].iloc[0] if "x_label" in rows else plot.x_label)
        has_integer_x = bool((rows[plot.x_column].round(6) % 1 == 0).all())
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=has_integer_x))
    if len(legend_handles) > 1:
        figure.set_figheight(figure.get_figheight() + 0.1 * len(legend_handles))
        legend_labels = [format_legend_label(label, 60) for label in legend_handles]
        figure.legend(legend_handles.values(), legend_labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_dots(plot: DotPlot, table: pd.DataFrame) -> Figure:
    row_labels = [
        wrap_label(label, 70) for label in _format_row_labels(table, _LABEL_COLUMNS, required_column="attack")
    ]
    max_line_length = max(len(line) for label in row_labels for line in label.split("\n"))
    row_count, panel_count = len(row_labels), len(plot.axis_labels)
    figure = Figure((1.2 + 0.066 * max_line_length + 2.4 * panel_count, 0.8 + 0.32 * row_count), layout="constrained")
    panels = figure.subplots(1, panel_count, sharey=True, squeeze=False)[0]
    y = range(row_count)
    for axes, (column, axis_label) in zip(panels, plot.axis_labels.items(), strict=True):
        axes.hlines(y, plot.scale * table[f"{column}_low"], plot.scale * table[f"{column}_high"])
        axes.plot(plot.scale * table[column], y, "o", markersize=4)
        axes.axvline(0, color="#888", linewidth=0.7)
        axes.set(xlabel=axis_label, ylim=(row_count - 0.5, -0.5))
        axes.set_yticks(y, row_labels)
    return figure


def _draw_sweep(plot: SweepPlot, table: pd.DataFrame) -> Figure:
    x_label = plot.setting
    if plot.setting.endswith(_PIXEL_SCALE_SETTINGS) and (table["norm"] == "linf").all():
        table = table.assign(value=table["value"] * MAX_LEVEL)
        x_label += " (8-bit levels)"
    line_plot = LinePlot(
        panel_columns=["victim", "defense"],
        x_column="value",
        x_label=x_label,
        y_column="rate",
        y_label=plot.y_label,
        y_scale=100,
    )
    return _draw_lines(line_plot, table)


def _draw_cost(table: pd.DataFrame) -> Figure:
    has_queries = "queries" in table
    line_plot = LinePlot(
        panel_columns=["surrogate", "eps", "norm", "targeted"],
        x_column="pass_equivalents" if has_queries else "passes",
        x_label="Passes per image (a query is half a pass)" if has_queries else "Passes per image",
        y_column="rate",
        y_label="Mean transfer ASR (%)",
        y_scale=100,
    )
    # Without the column "budget", all pass budgets of an attack form one line.
    figure = _draw_lines(line_plot, table.drop(columns="budget"))
    for axes in figure.axes:
        # The axis is linear below 1, because the attack "noise" costs 0 passes.
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        axes.xaxis.set_major_locator(SymmetricalLogLocator(subs=(1, 2, 5), linthresh=1, base=10))
        axes.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def _draw_destruction(table: pd.DataFrame) -> Figure:
    axis_label = "Destruction rate (%)"
    sweep_table = _convert_to_defense_sweep(table)
    if sweep_table is None:
        return _draw_dots(DotPlot({"destroyed": axis_label}, scale=100), table)
    line_plot = LinePlot(
        panel_columns=["defense"], x_column="value", x_label="", y_column="destroyed", y_label=axis_label, y_scale=100
    )
    return _draw_lines(line_plot, sweep_table)


def _convert_to_defense_sweep(table: pd.DataFrame) -> pd.DataFrame | None:
    """Split each defense spec into the columns "defense" (its name), "x_label" (its setting) and "value".

    Returns None unless each defense has exactly one setting, which takes several values.
    """
    defense_names, setting_names, values = [], [], []
    for spec in table["defense"]:
        name, settings = parse_spec_leniently(spec)
        if len(settings) != 1:
            return None
        (setting,) = settings
        defense_names.append(name)
        setting_names.append(setting)
        values.append(extract_setting(spec, setting)[1])
    sweep_table = table.assign(defense=defense_names, x_label=setting_names, value=values)
    groups = sweep_table.groupby("defense")
    is_sweep = groups["value"].nunique().min() > 1 and groups["x_label"].nunique().max() == 1
    return sweep_table if is_sweep else None


def _draw_capacity(table: pd.DataFrame) -> Figure:
    title_columns = [name for name in _LABEL_COLUMNS if name != "surrogate"]
    panel_titles = _format_row_labels(table, title_columns, required_column="attack")
    figure, panels = _create_panels(table, panel_titles, "Surrogate parameters (millions)", (4.4, 3.6))
    for axes, rows in panels:
        x_values, y_values = 100 * rows["error"], rows["parameters"] / 1e6
        scatter = axes.scatter(x_values, y_values, s=60, c=100 * rows["rate"], cmap="viridis", vmin=0, vmax=100)
        for x, y, row in zip(x_values, y_values, rows.itertuples(), strict=True):
            annotation = f"{wrap_label(row.surrogate, 30)}\n{100 * row.rate:.0f}"
            axes.annotate(annotation, (x, y), (0, 6), textcoords="offset points", ha="center", fontsize=7)
        axes.margins(0.22)
        axes.set_xlabel("Surrogate error rate (%)")
    figure.colorbar(scatter, ax=figure.axes, label="Attack success rate (%)")
    return figure


def _draw_boundaries(table: pd.DataFrame) -> Figure:
    panel_titles = _format_row_labels(table, ["model", "id", *_LABEL_COLUMNS], required_column="model")
    figure, panels = _create_panels(table, panel_titles, "Orthogonal direction (8-bit levels)", (3.1, 3.2))
    color_map = ListedColormap([_CORRECT_CLASS_COLOR, *_OTHER_CLASS_COLORS])
    # By descending frequency, so that only rare classes share a color.
    other_classes = table.loc[table["prediction"] != table["label"], "prediction"].value_counts().index
    class_colors = {class_index: 1 + rank % len(_OTHER_CLASS_COLORS) for rank, class_index in enumerate(other_classes)}
    for axes, rows in panels:
        color_indices = np.where(rows["prediction"] == rows["label"], 0, rows["prediction"].map(class_colors))
        grid = rows.assign(color_index=color_indices).pivot(index="across", columns="along", values="color_index")
        x_values, y_values = grid.columns * MAX_LEVEL, grid.index * MAX_LEVEL
        axes.pcolormesh(x_values, y_values, grid, cmap=color_map, vmin=-0.5, vmax=color_map.N - 0.5, rasterized=True)
        axes.plot(0, 0, "k+")
        axes.set(xlabel="Smoothed gradient (8-bit levels)", aspect=1)
    return figure


def _create_panels(
    table: pd.DataFrame, titles: pd.Series, y_label: str, panel_inches: tuple[float, float] = (3.3, 2.7)
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """Return a figure with a grid of axes that share y, one per distinct value of `titles`, each with its rows."""
    groups = list(table.groupby(titles, sort=False))
    panel_count = min(len(groups), _MAX_PANEL_COUNT)
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    panel_width, panel_height = panel_inches
    figure = Figure((max(panel_width * column_count, 5), panel_height * row_count + 0.6), layout="constrained")
    if len(groups) > panel_count:
        figure.suptitle(f"The first {panel_count} of {len(groups)} panels; the table has all values")
    panels: list[tuple[Axes, pd.DataFrame]] = []
    for index, (title, rows) in enumerate(groups[:panel_count]):
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=panels[0][0] if panels else None)
        axes.set_title(wrap_label(title), fontsize=9)
        if index % column_count == 0:
            axes.set_ylabel(y_label)
        panels.append((axes, rows))
    return figure, panels


def _format_row_labels(table: pd.DataFrame, columns: Sequence[str], required_column: str = "") -> pd.Series:
    """Label each row with those `columns` that vary in `table`. `required_column` and "against" always appear."""
    label_columns = [
        name
        for name in columns
        if name in table and (name in (required_column, "against") or table[name].nunique(dropna=False) > 1)
    ]
    labels = [
        " ".join(_format_label_term(name, row[name]) for name in label_columns).strip()
        for row in table.to_dict("records")
    ]
    return pd.Series(labels, table.index)


def _format_label_term(column: str, value: object) -> str:
    if column == "eps":
        return f"at {format_size(float(str(value)))}"
    if pd.isna(value) or value == "":
        return ""
    return _LABEL_PREFIXES.get(column, "") + str(value)
