"""The figure of a transfer matrix."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advtransfer.report.figures import format_legend_label, get_color, get_marker, wrap_label
from advtransfer.report.tables import TransferMatrix, format_quantity


def draw_matrix(matrix: TransferMatrix) -> Figure:
    """Plot each attack's ASR on each victim with its interval, and its passes per image in the right margin."""
    victim_count, row_count = len(matrix.victims), len(matrix.rows)
    row_height = max(0.42, 0.11 * victim_count + 0.1)
    figure = Figure((7, row_count * row_height + 0.3))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1.5, 101.5), ylim=(row_count - 0.5, -0.5))
    for victim_index in range(victim_count):
        _draw_victim_rates(axes, matrix, victim_index)

    row_labels = []
    for y, row in enumerate(matrix.rows):
        label = wrap_label(row.attack)
        if matrix.has_multiple_surrogates:
            label += f"\non {wrap_label(row.surrogate)}"
        row_labels.append(label)
        axes.axhspan(y - 0.5, y + 0.5, color="#f3f4f6" if y % 2 else "white", zorder=0, linewidth=0)
        if not math.isnan(row.passes):
            unit = "pass" if row.passes == 1 else "passes"
            costs = [f"{format_quantity(row.passes)} {unit}"]
            if row.queries > 0:
                costs.append(f"{format_quantity(row.queries)} {'query' if row.queries == 1 else 'queries'}")
            axes.text(103, y, "\n".join(costs), va="center")
    axes.set_yticks(range(row_count), row_labels)
    axes.set_xlabel("Attack success rate (%) with its 95% interval; hollow markers are white-box")
    axes.grid(axis="x", color="#d9dce1", linewidth=0.6)
    axes.tick_params(axis="y", length=0)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=min(victim_count, 3), frameon=False)
    return figure


def _draw_victim_rates(axes: Axes, matrix: TransferMatrix, victim_index: int) -> None:
    victim_count = len(matrix.victims)
    y_offset = (victim_index - (victim_count - 1) / 2) * 0.7 / max(victim_count, 3)
    y_values, cells = [], []
    for y, row in enumerate(matrix.rows):
        cell = row.cells[victim_index]
        if cell is not None and cell.correct:
            y_values.append(y + y_offset)
            cells.append(cell)
    color, marker = get_color(victim_index), get_marker(victim_index)
    axes.hlines(y_values, [100 * cell.rate_low for cell in cells], [100 * cell.rate_high for cell in cells], color)
    fill_colors = ["white" if cell.white_box else color for cell in cells]
    rates = [100 * cell.rate for cell in cells]
    axes.scatter(rates, y_values, s=26, c=fill_colors, marker=marker, edgecolors=color, zorder=3)
    axes.plot([], [], marker=marker, color=color, markersize=5, label=format_legend_label(matrix.victims[victim_index]))
