"""Text tables: the summary as one transfer matrix per threat model, and the measure tables."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from advtransfer.core.sizes import MAX_LEVEL, format_size
from advtransfer.results.summary import THREAT_COLUMNS
from advtransfer.storage.manifest import format_victim_name


class _NumberFormat(NamedTuple):
    scale: float
    digits: int
    header_suffix: str


_PERCENT_FORMAT = _NumberFormat(100, 1, " (%)")
_LEVEL_FORMAT = _NumberFormat(MAX_LEVEL, 2, " (levels)")
# The columns with an interval that are not percentages.
_ESTIMATE_FORMATS = {"cosine": _NumberFormat(1, 4, ""), "linf": _LEVEL_FORMAT, "l1": _LEVEL_FORMAT, "l2": _LEVEL_FORMAT}
_DISTORTION_DIGITS = {"l2": 2, "psnr": 1, "ssim": 3}
_HIDDEN_IF_CONSTANT = (*THREAT_COLUMNS, "measure", "defense", "white_box", "seeds")


@dataclass(frozen=True)
class MatrixRow:
    """The results of one example set."""

    attack: str
    surrogate: str
    # The cost per image.
    passes: float
    queries: float
    seconds: float
    # The formatted L2 norm, PSNR and SSIM.
    distortion: list[str]
    # For each victim, its summary row as a named tuple; None if the study does not include that pair.
    cells: list[Any]
    # The mean ASR over the black-box victims.
    transfer_mean: float


@dataclass(frozen=True)
class TransferMatrix:
    """The ASRs under one threat model and seed: a row per attack and surrogate, a column per victim."""

    title: str
    victims: list[str]
    rows: list[MatrixRow]

    @property
    def has_multiple_surrogates(self) -> bool:
        return len({row.surrogate for row in self.rows}) > 1

    @property
    def has_queries(self) -> bool:
        return any(row.queries > 0 for row in self.rows)


def build_matrices(summary: pd.DataFrame) -> Iterator[TransferMatrix]:
    """Yield one matrix for each combination of norm, eps, targeted, pass budget and seed in `summary`."""
    has_multiple_seeds = summary["seed"].nunique() > 1
    summary = summary.assign(victim_name=[format_victim_name(row) for row in summary.itertuples()])
    for _, group in summary.groupby(["norm", "eps", "targeted", "budget", "seed"], dropna=False):
        victims = group["victim_name"].unique().tolist()
        rows = [_build_matrix_row(set_rows, victims) for _, set_rows in group.groupby("examples", sort=False)]
        yield TransferMatrix(format_threat(next(group.itertuples()), include_seed=has_multiple_seeds), victims, rows)


def _build_matrix_row(set_rows: pd.DataFrame, victims: list[str]) -> MatrixRow:
    cells = {row.victim_name: row for row in set_rows.itertuples()}
    # In an unfinished run, the victims differ in their number of finished images.
    most_complete_row = set_rows.loc[set_rows["images"].idxmax()]
    return MatrixRow(
        attack=most_complete_row["attack"],
        surrogate=most_complete_row["surrogate"],
        passes=most_complete_row["passes"],
        queries=most_complete_row["queries"],
        seconds=most_complete_row["seconds"],
        distortion=[_format_decimal(most_complete_row[name], digits) for name, digits in _DISTORTION_DIGITS.items()],
        cells=[cells.get(victim) for victim in victims],
        transfer_mean=set_rows.loc[~set_rows["white_box"], "rate"].mean(),
    )


def format_threat(row: Any, *, include_seed: bool) -> str:
    """Return a title such as "L-inf 8/255, untargeted" for an `ExampleSet` or a summary row."""
    bound = f"L-inf {format_size(row.eps)}" if row.norm == "linf" else f"L2 {row.eps:g}"
    terms = [bound, "targeted" if row.targeted else "untargeted"]
    if not pd.isna(row.budget):
        terms.append(f"at most {row.budget} passes")
    if include_seed:
        terms.append(f"seed {row.seed}")
    return ", ".join(terms)


def format_percent(fraction: float) -> str:
    return _format_decimal(100 * fraction, 1)


def format_rate_interval(row: Any) -> str:
    """Return a summary row's ASR interval in percent, such as "42-58"; empty if the ASR is undefined."""
    return "" if math.isnan(row.rate) else f"{100 * row.rate_low:.0f}-{100 * row.rate_high:.0f}"


def format_quantity(value: float) -> str:
    """Format `value` with three significant digits, or as an integer from 100 upward."""
    if pd.isna(value):
        return "n/a"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_matrix(matrix: TransferMatrix) -> pd.DataFrame:
    """Return `matrix` with text cells. An asterisk marks a white-box ASR."""
    rows = [
        [
            row.attack,
            row.surrogate,
            format_quantity(row.passes),
            format_quantity(row.queries),
            *map(_format_matrix_cell, row.cells),
            format_percent(row.transfer_mean),
            *row.distortion,
        ]
        for row in matrix.rows
    ]
    columns = ["attack", "surrogate", "passes", "queries", *matrix.victims, "transfer", *_DISTORTION_DIGITS]
    return pd.DataFrame(rows, columns=columns).drop(columns=[] if matrix.has_queries else "queries")


def _format_matrix_cell(cell: Any) -> str:
    if cell is None:
        return ""
    text = format_percent(cell.rate)
    if cell.white_box:
        text += "*"
    interval = format_rate_interval(cell)
    return f"{text} ({interval})" if interval else text


def format_measure_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return a measure table with text cells: each estimate with its interval, and without constant settings."""
    text_columns = {}
    for name, column in table.items():
        is_constant_setting = name in _HIDDEN_IF_CONSTANT and column.nunique(dropna=False) == 1
        if is_constant_setting or name.endswith(("_low", "_high")):
            continue
        header = name.replace("_", " ")
        if f"{name}_low" in table or name.startswith("rate"):
            number_format = _ESTIMATE_FORMATS.get(name, _PERCENT_FORMAT)
            text_columns[header + number_format.header_suffix] = _format_estimates(table, name, number_format)
        else:
            text_columns[header] = [_format_value(name, value) for value in column]
    return pd.DataFrame(text_columns)


def _format_estimates(table: pd.DataFrame, name: str, number_format: _NumberFormat) -> list[str]:
    """Format the column `name` as "value (low to high)", or as "value" if it has no interval columns."""
    columns = [column for column in (name, f"{name}_low", f"{name}_high") if column in table]
    cells = []
    for row in table[columns].itertuples(index=False):
        estimate, *bounds = (_format_decimal(number_format.scale * value, number_format.digits) for value in row)
        cells.append(f"{estimate} ({' to '.join(bounds)})" if bounds else estimate)
    return cells


def _format_value(column: str, value: Any) -> str:
    if isinstance(value, str):  # a user's measure can have text under any column name
        return value
    if column in _DISTORTION_DIGITS:
        return _format_decimal(value, _DISTORTION_DIGITS[column])
    if pd.isna(value):
        return ""
    if column in ("eps", "value"):
        return format_size(value)
    if column == "parameters":
        return f"{value:,}"
    return format_quantity(value) if isinstance(value, float) else str(value)


def _format_decimal(value: float, digits: int) -> str:
    return "n/a" if pd.isna(value) else f"{value:.{digits}f}"
