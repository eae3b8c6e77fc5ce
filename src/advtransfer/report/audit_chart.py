"""An audit's chart of the robust accuracy against eps."""

import math
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from advtransfer.core.sizes import MAX_LEVEL
from advtransfer.report.audit_tables import ACCURACY_TITLES, get_accuracies
from advtransfer.report.charts import Chart
from advtransfer.report.figures import get_marker
from advtransfer.results.findings import Findings

_COLORS = {
    "noise": "#7a8394",
    "transfer": "#c8402b",
    "queries": "#b07800",
    "white_box": "#2463a8",
    "worst_case": "#1c2330",
    "repeated_draws": "#7b4fa3",
}


def build_accuracy_chart(findings: Findings) -> Chart:
    table = pd.DataFrame({"eps": [result.eps for result in findings.levels]})
    for field, accuracies in get_accuracies(findings).items():
        column = ACCURACY_TITLES[field].lower()
        table[column] = [accuracy.accuracy if accuracy else math.nan for accuracy in accuracies]
        table[f"{column}_low"] = [accuracy.low if accuracy else math.nan for accuracy in accuracies]
        table[f"{column}_high"] = [accuracy.high if accuracy else math.nan for accuracy in accuracies]
    return Chart(
        title="Robust accuracy",
        description="",
        table=table,
        display_table=table,
        draw_figure=partial(_draw_accuracies, findings),
    )


def _draw_accuracies(findings: Findings) -> Figure:
    """Plot the robust accuracy against eps. Every line starts at the clean accuracy at eps 0."""
    figure = Figure((5.2, 3.2), layout="constrained")
    axes = figure.subplots()
    x_scale, x_label = (MAX_LEVEL, "eps (8-bit levels)") if findings.norm == "linf" else (1, "eps (L2)")
    positions = [result.eps * x_scale for result in findings.levels]
    for index, (field, accuracies) in enumerate(get_accuracies(findings).items()):
        points = [(x, accuracy) for x, accuracy in zip(positions, accuracies, strict=True) if accuracy]
        points.insert(0, (0, findings.clean))
        x, y = [x for x, _ in points], [100 * accuracy.accuracy for _, accuracy in points]
        (line,) = axes.plot(x, y, color=_COLORS[field], label=ACCURACY_TITLES[field], clip_on=False)
        if field == "worst_case":  # dotted, since it often coincides with the white-box line
            line.set(linestyle=":", zorder=3)
            y_low = [100 * accuracy.low for _, accuracy in points]
            y_high = [100 * accuracy.high for _, accuracy in points]
            axes.fill_between(x, y_low, y_high, color=_COLORS[field], alpha=0.12, linewidth=0)
        else:
            line.set(marker=get_marker(index), markersize=4)
    thresholds = [math.nan if result.fail_under is None else 100 * result.fail_under for result in findings.levels]
    if not all(map(math.isnan, thresholds)):
        axes.plot(positions, thresholds, "_", color="#1a6b35", markersize=16, markeredgewidth=2, label="Threshold")
    axes.set(xlabel=x_label, ylabel="Robust accuracy (%)", xticks=[0, *positions], ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
