"""The declaration of every measure table: its aggregation, title, description and plot.

A new built-in measure needs a module in `advtransfer.measures`, and an entry in `_TABLE_SPECS` under its part name.
Plots are plain data here. `advtransfer.report.plots` draws them, so reading a table does not import Matplotlib.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import pandas as pd

from advtransfer.core.sizes import MAX_LEVEL
from advtransfer.results.attack_comparison import select_best_attack_rows
from advtransfer.results.measurements import AggregationInput, aggregate_capacity, aggregate_means
from advtransfer.results.summary import THREAT_COLUMNS

SWEEP_PREFIX = "sweep-"
TOP5_SWEEP_PREFIX = "top5-sweep-"


@dataclass(frozen=True)
class LinePlot:
    """Lines of `y_scale * y_column` against `x_column` with interval bands; one panel per value of `panel_columns`."""

    panel_columns: Sequence[str]
    x_column: str
    x_label: str
    y_column: str
    y_label: str
    y_scale: float = 1


@dataclass(frozen=True)
class DotPlot:
    """A dot with its interval per row; one panel per key of `axis_labels`, which are columns."""

    axis_labels: Mapping[str, str]
    scale: float = 1


@dataclass(frozen=True)
class SweepPlot:
    """Lines of the ASR against the column "value", which holds `setting`."""

    setting: str
    y_label: str


@dataclass(frozen=True)
class CostPlot:
    """Lines of the mean transfer ASR against passes per image, on a logarithmic axis."""


@dataclass(frozen=True)
class DestructionPlot:
    """Lines against each defense's strength if all defenses are swept, otherwise dots."""


@dataclass(frozen=True)
class CapacityPlot:
    """A scatter plot of the surrogates' error rate and parameter count, colored by ASR."""


@dataclass(frozen=True)
class BoundaryPlot:
    """A color mesh of predicted classes per image and model."""


@dataclass(frozen=True)
class DistributionPlot:
    """Box plots of per-image rows; one panel per numeric column that the measure returned."""


type Plot = LinePlot | DotPlot | DistributionPlot | SweepPlot | CostPlot | DestructionPlot | CapacityPlot | BoundaryPlot


@dataclass(frozen=True)
class TableSpec:
    title: str
    description: str = ""
    plot: Plot = field(default_factory=DistributionPlot)
    # Reduces the per-image rows of a `Measure` part to the table. With None, the table is those rows.
    aggregate: Callable[[AggregationInput], pd.DataFrame] | None = None
    # Selects the rows to plot and display. The exported CSV file always has all rows.
    select_rows: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    # Columns that are not displayed if they have a single value.
    hide_if_constant: Sequence[str] = ()
    # False for a table that is too long for the report and for LaTeX.
    should_display: bool = True


_EXAMPLE_SET_AND_VICTIM = ["attack", "surrogate", *THREAT_COLUMNS, "victim"]

_TABLE_SPECS = {
    "passes": TableSpec(
        title="ASR against cost",
        description="The mean ASR over the black-box victims. An attack that ran at several pass budgets is a line.",
        plot=CostPlot(),
        hide_if_constant=["surrogate"],
    ),
    "differences": TableSpec(
        title="Paired differences",
        description="The ASR of the best attack minus that of each other attack, on the same images. The 95% "
        "intervals are from a paired bootstrap over images, without correction for multiple comparisons. The exported "
        "table has every pair of attacks on every victim.",
        plot=DotPlot({"gap": "ASR difference (percentage points)"}, scale=100),
        select_rows=select_best_attack_rows,
        hide_if_constant=["surrogate"],
    ),
    "asymmetry": TableSpec(
        title="Asymmetry",
        description="The ASR from surrogate to victim, minus the ASR with the two models swapped.",
        plot=DotPlot({"gap": "ASR difference (percentage points)"}, scale=100),
    ),
    "destruction": TableSpec(
        title="Destruction rate",
        description="Of the adversarial images that fool the undefended victim, the percentage that it classifies "
        "correctly after the transformation.",
        plot=DestructionPlot(),
    ),
    "gradient-cosine": TableSpec(
        title="Gradient similarity",
        description="The mean cosine similarity between the victim's gradient and the surrogate's gradient averaged "
        "over Gaussian noise samples. 0 samples is the unsmoothed gradient.",
        plot=LinePlot(
            panel_columns=["victim"],
            x_column="samples",
            x_label="Noise samples",
            y_column="cosine",
            y_label="Cosine similarity",
        ),
        aggregate=partial(
            aggregate_means,
            group_columns=["measure", "surrogate", "seed", "victim", "samples"],
            value_columns=["cosine"],
            count_column="with_gradient",
        ),
    ),
    "perturbation-cosine": TableSpec(
        title="Alignment of perturbations with the victim's gradient",
        description="The mean cosine similarity between a perturbation and the victim's gradient at the clean image.",
        plot=DotPlot({"cosine": "Cosine similarity"}),
        aggregate=partial(
            aggregate_means,
            group_columns=_EXAMPLE_SET_AND_VICTIM,
            value_columns=["cosine"],
            count_column="with_gradient",
        ),
    ),
    "least-perturbation": TableSpec(
        title="Least perturbation",
        description="Means over the images on which the attack succeeds within eps, in 8-bit levels: the largest "
        "absolute change (L-inf), the mean absolute change per value (L1), and the mean L2 norm per pixel (L2).",
        plot=DotPlot({"linf": "L-inf", "l1": "L1", "l2": "L2"}, scale=MAX_LEVEL),
        aggregate=partial(
            aggregate_means,
            group_columns=_EXAMPLE_SET_AND_VICTIM,
            value_columns=["linf", "l1", "l2"],
            count_column="fooled",
        ),
    ),
    "capacity": TableSpec(
        title="ASR against the surrogate's parameter count and error rate",
        description="The error rate is measured on this run's clean images.",
        plot=CapacityPlot(),
        aggregate=aggregate_capacity,
    ),
    "boundary-map": TableSpec(
        title="Decision boundaries",
        description="Predictions around the clean image (+). Gray is the label, and each color is another class. "
        "Distances are the root mean square change per value.",
        plot=BoundaryPlot(),
        should_display=False,
    ),
}


def get_table_spec(name: str) -> TableSpec:
    """Return the spec of the table `name`. A user's measure gets box plots of its per-image rows."""
    for prefix, metric in ((SWEEP_PREFIX, "ASR"), (TOP5_SWEEP_PREFIX, "Top-5 ASR")):
        if name.startswith(prefix):
            setting = name.removeprefix(prefix).replace("-", " ")
            return TableSpec(
                title=f"{metric} against {setting}",
                description="All other settings are constant along a line.",
                plot=SweepPlot(setting, y_label=f"{metric} (%)"),
            )
    return _TABLE_SPECS.get(name, TableSpec(title=name))
