"""An audit of a model with masked gradients finds the unmasked model's robust accuracy, or is inconclusive."""

import json
from pathlib import Path

import nets
import pytest
import torch
from helpers import load_first_images, read_results

import advtransfer as at
from advtransfer.attacks import Linf
from advtransfer.audit import diagnostics, gradient_quality
from advtransfer.core.tensors import convert_to_uint8
from advtransfer.defenses import Defense
from advtransfer.study.execution.local_worker import LocalWorker

# The unmasked model keeps some of the 24 images at this bound, and transfer with one pass breaks few.
SETTINGS = {"surrogates": "b.yaml", "budget": 1, "eps": "4/255", "fail_under": 0}
MASKINGS = {
    "rounding": {"before": lambda x: (x * 255).round() / 255},
    "sine": {"before": lambda x: x + 0.0006 * torch.sin(5000 * x)},
    "reversed gradient": {"before": lambda x: 2 * x.detach() - x},
    "numpy": {"before": lambda x: torch.from_numpy(x.detach().cpu().numpy()).to(x)},
    "one-hot": {"after": lambda y: torch.nn.functional.one_hot(y.argmax(1), 4).to(y)},
}


@pytest.fixture(scope="module")
def unmasked_count(project_template):
    """The number of images that 50 steps of targeted APGD leave correct on the unmasked model."""
    model, (images, labels) = at.load_model(project_template / "a.yaml"), nets.make_stripe_images(24, seed=77)
    adversarial = at.attack("apgd-t:steps=50", eps=SETTINGS["eps"])(model, images, labels)
    count = int(((model(adversarial).argmax(1) == labels) & (model(images).argmax(1) == labels)).sum())
    assert 2 <= count <= 16
    return count


def mask_model(**functions):
    return at.Model(nets.WrappedModule(at.load_model("a.yaml"), **functions), name="<b>mine</b>", classes=nets.CLASSES)


def run_audit(model, **settings):
    return at.audit(model, "photos", "run", **SETTINGS | settings)


def get_detected(findings):
    return {diagnostic.name: diagnostic for diagnostic in findings.diagnostics if diagnostic.detected}


def export_model():
    model = at.load_model("a.yaml")
    module = nets.WrappedModule(model.module, before=model.preprocess).eval()
    torch.onnx.export(module, (torch.rand(2, 3, 16, 16),), "a.onnx", dynamic_shapes=({0: "batch"},), verbose=False)
    return at.load_model("a.onnx").replace_traits(classes=nets.CLASSES)


def test_plain_model_has_no_masking_flag(project, unmasked_count):
    findings = run_audit("a.yaml")
    assert abs(findings.levels[0].worst_case.right - unmasked_count) <= 1
    assert findings.outcome == "pass" and not findings.masked_gradients
    assert not read_results()["attack"].str.contains("survivors").any()


@pytest.mark.parametrize("name", MASKINGS)
def test_bpda_recovers_unmasked_robust_accuracy(project, unmasked_count, name):
    findings = run_audit(mask_model(**MASKINGS[name]))
    assert abs(findings.levels[0].worst_case.right - unmasked_count) <= 1
    assert findings.outcome == "pass" and findings.masked_gradients == [4 / 255]
    assert any("BPDA" in diagnostic.remedy for diagnostic in get_detected(findings).values())
    assert "<b>mine" not in Path("run/report.html").read_text()


def test_approximate_gradient_must_clear_threshold_by_safety_margin(project):
    model = mask_model(**MASKINGS["rounding"])
    threshold = run_audit(model).levels[0].worst_case.low - 0.01
    findings = run_audit(model, fail_under=threshold)
    assert findings.outcome == "inconclusive" and "less than 5 points" in findings.inconclusive_causes[0]
    assert run_audit(model, fail_under=threshold - 0.08).outcome == "pass"


def test_masking_without_repair_is_inconclusive_and_queried(project, monkeypatch):
    monkeypatch.setattr(diagnostics, "list_bpda_candidates", lambda *_: [])
    findings = run_audit(mask_model(**MASKINGS["reversed gradient"]), eps="7/255")
    (level,), detected = findings.levels, get_detected(findings)
    assert findings.outcome == "inconclusive" and findings.passed is False
    assert not detected["misleading-gradient"].resolved and not detected["queries-beat-gradients"].resolved
    assert level.worst_case.right < level.white_box.right


def test_queries_expose_masking_that_other_diagnostics_miss(project, monkeypatch):
    monkeypatch.setattr(diagnostics, "list_bpda_candidates", lambda *_: [])
    monkeypatch.setattr(gradient_quality, "_MIN_AGREEMENT", -2)
    monkeypatch.setattr(diagnostics, "_MAX_UNBOUNDED_SURVIVOR_FRACTION", 1)
    findings = run_audit(mask_model(**MASKINGS["reversed gradient"]))
    assert findings.outcome == "inconclusive" and findings.masked_gradients
    assert "every surviving image" in get_detected(findings)["queries-beat-gradients"].remedy


def test_smoothed_gradient_attacks_high_frequency_term(project, monkeypatch):
    monkeypatch.setattr(diagnostics, "list_bpda_candidates", lambda *_: [])
    findings = run_audit(mask_model(before=lambda x: x + 0.001 * torch.sin(5000 * x)))
    assert findings.outcome == "inconclusive" and "noisy copies" in get_detected(findings)["misleading-gradient"].remedy


def test_rough_imagenet_model_has_no_masking_flag(data_directory, resnet18):
    images, _ = load_first_images(data_directory / "nips17", 4, 224)
    models = {resnet18.name: resnet18}
    arguments = (resnet18.name, None, None, convert_to_uint8(images), [Linf(eps="1/255")])
    diagnosis = diagnostics.diagnose_model(models, LocalWorker(models), *arguments)
    assert not any(diagnostic.detected for diagnostic in diagnosis.diagnostics) and not diagnosis.is_approximate


def test_random_model_gets_eot_and_repeated_draws(project, unmasked_count):
    findings = run_audit(mask_model(before=lambda x: x + 0.005 * torch.randn_like(x)))
    (level,) = findings.levels
    assert "EOT" in get_detected(findings)["random-output"].remedy and not findings.masked_gradients
    assert abs(level.repeated_draws.right - unmasked_count) <= 2 and abs(level.worst_case.right - unmasked_count) <= 3


class OutputNoise(Defense):
    def compute_logits(self, victim, images, rng):
        logits = victim(images)
        return logits + 0.1 * rng.normal_like(logits)


def test_defense_with_random_output_is_detected(project):
    assert "random-output" in get_detected(run_audit("a.yaml", defense=OutputNoise(), limit=4))


def test_onnx_export_is_attacked_through_its_twin(project, unmasked_count):
    findings = run_audit(export_model())
    assert abs(findings.levels[0].worst_case.right - unmasked_count) <= 1
    assert findings.outcome == "pass" and not findings.masked_gradients and not findings.no_white_box


def test_opaque_function_is_inconclusive_until_it_has_a_twin(project, unmasked_count):
    export = export_model()
    scores = at.Model(lambda x: export(x.detach()).numpy(), name="scores", classes=nets.CLASSES)
    labels = at.Model(lambda x: export(x.detach()).argmax(1).numpy(), name="labels", classes=nets.CLASSES)
    findings = run_audit(scores, eps="7/255")
    (level,) = findings.levels
    assert findings.outcome == "inconclusive" and "--twin" in findings.inconclusive_causes[0]
    assert level.white_box is None and level.queried_images == 24 and level.queries.right < level.transfer.right
    findings = run_audit(labels)
    assert findings.outcome == "inconclusive" and findings.levels[0].queries is None
    assert "labels-only" in get_detected(findings)
    for model in (scores, labels):
        findings = run_audit(model, twin="a.yaml")
        assert findings.outcome == "pass" and abs(findings.levels[0].worst_case.right - unmasked_count) <= 1
    findings = run_audit(labels, twin="c.yaml")
    assert findings.outcome == "inconclusive" and "another model" in findings.inconclusive_causes[0]


def test_inconclusive_audit_exits_with_3_only_with_a_threshold(project, run_cli):
    export_model()
    Path("opaque.py").write_text(
        "import advtransfer as at\n"
        "def build():\n"
        "    export = at.load_model('a.onnx')\n"
        f"    return at.Model(lambda x: export(x).argmax(1), classes={nets.CLASSES})\n"
    )
    command = ["audit", "opaque.py:build", "--images", "photos", "--out", "run", "--surrogate", "b.yaml"]
    command += ["--eps", "2/255", "--budget", "1"]
    assert [run_cli(*command, *options)[0] for options in ([], ["--fail-under", "99%"])] == [0, 1]
    status, output = run_cli(*command, "--fail-under", "10%")
    assert status == 3 and "INCONCLUSIVE" in output
    assert json.loads(Path("run/audit.json").read_text())["outcome"] == "inconclusive"
