"""The table and the figure of a user's own measure."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import run_test_study

import advtransfer as at
from advtransfer.measures import Measure
from advtransfer.report.charts import build_chart


class RowsPerLayer(Measure):
    is_numeric: bool = True

    def estimate_passes(self, attack_passes):
        return 0

    def compute(self, inputs):
        rows = [
            {"image": index, "victim": victim.name, "layer": layer, "value": value if self.is_numeric else "text"}
            for index in range(len(inputs.images))
            for victim in inputs.victims
            for layer, value in (("first", 2), ("second", 6))
        ]
        return pd.DataFrame(rows)


def test_user_measure_keeps_all_rows_and_gets_box_plots(project):
    for victims in (["b.yaml"], ["b.yaml", "c.yaml"]):
        run_test_study(measures=RowsPerLayer(), victims=victims, limit=2)
    ((name, table),) = at.measures_of("run").items()
    assert table.groupby(["victim", "layer"]).size().tolist() == [2] * 4
    (axes,) = build_chart(name, table).draw_figure().axes
    assert axes.get_title() == "value" and tuple(axes.dataLim.intervalx) == (2, 6)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["from a.yaml on b.yaml", "from a.yaml on c.yaml"]


@pytest.mark.parametrize("is_numeric", [False, True])
def test_user_measure_has_figure_only_with_numbers(project, is_numeric):
    run_test_study(measures=RowsPerLayer(is_numeric=is_numeric), limit=2)
    at.write_report("run", export=True)
    assert len(list(Path("run/tables").glob("*RowsPerLayer.csv"))) == 1
    assert len(list(Path("run/figures").glob("*RowsPerLayer.svg"))) == is_numeric
    assert ('RowsPerLayer" src=' in Path("run/report.html").read_text()) == is_numeric
