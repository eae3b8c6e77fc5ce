"""The measures as parts of a study."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_file_versions, run_test_study
from nets import make_stripe_images

import advtransfer as at
from advtransfer.measures import Measure, MeasureSetup, list_measures
from advtransfer.results.table_specs import get_table_spec

STUDY_SETTINGS = {
    "surrogates": ["a.yaml", "b.yaml"],
    "victims": ["a.yaml", "b.yaml"],
    "attacks": "vr-fgsm:samples=1|4",
    "eps": ["4/255", "8/255"],
    "defenses": ["none", "gaussian-blur:radius=0.5|1"],
    "measures": ["gradient-cosine:samples=[1,3]", "perturbation-cosine", "least-perturbation", "capacity"],
    "limit": 8,
    "precision": "fp32",
}


def test_every_builtin_measure_is_registered_and_has_a_plot():
    expected_names = {"boundary-map", "capacity", "gradient-cosine", "least-perturbation", "perturbation-cosine"}
    assert set(list_measures()) == expected_names
    for name in expected_names:
        assert get_table_spec(name).plot is not None


def test_study_computes_each_measure_once_and_exports_its_table(project):
    boundary_map_spec = "boundary-map:samples=8,points=5,images=2"
    settings = STUDY_SETTINGS | {"measures": [*STUDY_SETTINGS["measures"], boundary_map_spec]}
    summary = run_test_study(**settings)
    file_versions = read_file_versions("run")
    tables = at.measures_of("run")
    run_test_study(**settings)
    at.write_report("run", export=True)
    assert read_file_versions("run") == file_versions
    assert len(tables) == 12
    for name, table in tables.items():
        assert Path(f"run/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert len(pd.read_csv(f"run/tables/{name}.csv")) == len(table) > 0
    latex = Path("run/tables/sweep-samples.tex").read_text()
    assert r"\toprule" in latex
    assert r"white\_box" not in latex
    assert Path("run/report.html").read_text().count('class="figure"') == 2 + len(tables)

    row_filter = "attack == 'vr-fgsm:samples=4' and eps > 0.03"
    rates = summary.query(f"defense == '' and {row_filter}").set_index(["surrogate", "victim"])["rate"]
    assert tables["asymmetry"].query(row_filter)["gap"].item() == rates["a.yaml", "b.yaml"] - rates["b.yaml", "a.yaml"]
    assert set(tables["sweep-samples"]["value"]) == {1, 4}
    assert set(tables["sweep-samples"]["attack"]) == {"vr-fgsm"}
    assert len(tables["boundary-map"]) == 2 * 2 * 2 * 5**2  # surrogates, models, images, grid points
    assert set(tables["capacity"]["error"]) == {0}
    white_box_rows = tables["gradient-cosine"].query("surrogate == victim and samples == 0")
    assert white_box_rows["cosine"].tolist() == pytest.approx([1, 1])
    assert set(white_box_rows["images"]) == {8}


def test_study_tables_match_measure_functions(project):
    image_settings = {"images": "flat", "labels": "table.csv", "limit": None, "unit_size": 5}
    attack_settings = {"surrogates": "a.yaml", "victims": "b.yaml", "attacks": "fgsm", "eps": "8/255"}
    run_test_study(**STUDY_SETTINGS | image_settings | attack_settings)
    tables = at.measures_of("run")
    images, labels = make_stripe_images(24, seed=77)
    image_ids = [f"{index:04}" for index in range(24)]
    surrogate, victim = at.load_model("a.yaml"), at.load_model("b.yaml")
    attack = at.attack("fgsm:precision=fp32", eps=8 / 255)
    adversarial = attack(surrogate, images, labels)

    gradient_cosines = at.gradient_cosine(surrogate, victim, images, labels, samples=[1, 3], ids=image_ids)
    expected_cosines = gradient_cosines.groupby("samples")["cosine"].mean().tolist()
    assert tables["gradient-cosine"]["cosine"].tolist() == pytest.approx(expected_cosines, abs=1e-4)
    expected_cosine = at.perturbation_cosine(victim, images, adversarial, labels).mean().item()
    assert tables["perturbation-cosine"]["cosine"][0] == pytest.approx(expected_cosine, abs=1e-4)
    expected_l2 = at.least_perturbation(attack, surrogate, victim, images, labels)["l2"].mean()
    assert tables["least-perturbation"]["l2"][0] == pytest.approx(expected_l2)
    expected_rate = at.destruction_rate(victim, images, adversarial, labels, "gaussian-blur:radius=0.5").rate
    assert tables["destruction"]["destroyed"][0] == expected_rate


@pytest.mark.parametrize(
    ("spec", "changes", "message"),
    [
        ("capacity", {"can_measure_error": False}, "no --only-correct"),
        ("least-perturbation", {"has_untargeted_attack": False}, "untargeted"),
        ("gradient-cosine", {"victims_without_gradients": ["a.onnx"]}, "a.onnx is not differentiable"),
        ("perturbation-cosine", {"victims_without_gradients": ["a.onnx"]}, "a.onnx is not differentiable"),
    ],
)
def test_check_setup_rejects_unmet_requirement(spec, changes, message):
    measure = Measure.from_config(spec)
    setup = MeasureSetup(can_measure_error=True, has_untargeted_attack=True, victims_without_gradients=[])
    measure.check_setup(spec, setup)
    with pytest.raises(at.InputError, match=message):
        measure.check_setup(spec, replace(setup, **changes))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"measures": "capasity"}, "Did you mean 'capacity'"),
        ({"measures": "capacity", "only_correct": True}, "no --only-correct"),
        ({"measures": "least-perturbation", "targeted": True}, "untargeted"),
    ],
)
def test_study_rejects_inapplicable_measure_before_writing_files(project, settings, message):
    with pytest.raises(at.InputError, match=message):
        run_test_study(**settings)
    assert not list(Path().glob("run/[!.]*"))
