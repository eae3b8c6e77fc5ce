"""An audit's findings in the terminal output and in report.html."""

import html
import re
from pathlib import Path

import pytest
from synthetic_audits import UNDETECTED, UNRESOLVED, write_audit

from advtransfer.storage.manifest import Diagnostic

BROKEN_ROWS = {("transfer", 2): range(10), ("transfer", 8): range(20), ("white_box", 8): range(100)}


@pytest.fixture
def render_audit(tmp_path, monkeypatch, run_cli):
    """A function that writes an audit, and returns its terminal output and its page's text, with single spaces."""
    monkeypatch.chdir(tmp_path)

    def render(broken_rows=BROKEN_ROWS, **arguments):
        status, output = run_cli("report", write_audit("run", broken_rows, eps_levels=[2, 8], **arguments))
        assert status == 0
        body = Path("run/report.html").read_text().partition("</h1>")[2].replace("<wbr>", "")
        return [" ".join(text.split()) for text in (output, html.unescape(re.sub(r"<[^>]*>", " ", body)))]

    return render


def assert_in_order(text, phrases):
    for phrase in phrases:
        assert phrase in text
        text = text.partition(phrase)[2]


def test_outcome_comes_first_then_subject_accuracies_diagnostics_and_cost(render_audit):
    remedied = Diagnostic(name="zero-gradient", detected=True, evidence="It is <zero>.", remedy="The attack uses BPDA.")
    texts = render_audit(
        eps_thresholds=[(8 / 255, 0.4)],
        sample_sizes={8: 40},
        diagnostics=[UNDETECTED, remedied],
        heads_fitted_on=150,
        probe_accuracies={"surrogate.yaml": 0.83},
    )
    for text in texts:
        assert text.startswith("PASS: the worst-case robust accuracy")
        assert "At 2/255, it is 95.0%, and there is no threshold." in text
        assert_in_order(text, ["model.yaml", "ab" * 16, "photos: 200 labeled images", "L-inf", "advtransfer 9.8.7"])
        rows = ["Transfer 95.0% (91 to 97) 90.0%", "Queries not run 90.0%", "40 images", "White-box 95.0%"]
        rows += ["Worst case 95.0% (91 to 97) 50.0% (43 to 57)", "Threshold none 40%: met"]
        diagnostics = ["zero-gradient: detected and remedied It is <zero>. Remedy: The attack uses BPDA."]
        diagnostics += ["Not detected: random-output, uninformative-transfer"]
        assert_in_order(text, ["9.8.7", *rows, "83% for surrogate.yaml", *diagnostics, "transfer took 23%"])
        assert "secret" not in text and "Attack success rate" not in text and "0.4.0" not in text


@pytest.mark.parametrize(
    ("arguments", "expected_phrases"),
    [
        ({}, ["NO THRESHOLD", "95.0% at 2/255, 50.0% at 8/255"]),
        ({"fail_under": 0.6}, ["FAIL", "threshold at 8/255 At 8/255, it is 50.0%, below 60%.", "met 60%: missed"]),
        ({"fail_under": 0.45}, ["FAIL", "Only the 95% interval misses 45%, with the lower bound 43.1%. More images"]),
        ({"fail_under": 0.9, "image_count": 34, "broken_rows": {}}, ["FAIL", "34 images: 90% takes at least 35."]),
        ({"fail_under": 0.4, "diagnostics": [UNRESOLVED]}, ["INCONCLUSIVE", "0.10", "40%: undecided", "unresolved"]),
        ({"fail_under": 0.6, "has_pending_stage": True}, ["INCONCLUSIVE", "unfinished", "undecided 60%: undecided"]),
        ({"fail_under": 0.4, "correct_fraction": 0.25}, ["FAIL", "25.0% over repeated draws", "Repeated draws 25.0%"]),
        ({"fail_under": 0.8, "gate": "transfer"}, ["PASS", "under transfer", "transfer only", "50.0% at 8/255"]),
        ({"broken_rows": {}}, ["NO THRESHOLD", "uninformative-transfer: detected", "no better than noise"]),
    ],
)
def test_outcome_is_explained(render_audit, arguments, expected_phrases):
    for text in render_audit(**arguments):
        assert text.startswith(expected_phrases[0])
        assert_in_order(text, expected_phrases)


def test_audit_of_version_0_4_0_claims_no_newer_attack(render_audit):
    broken_rows = {("noise", 8): range(5), ("transfer", 8): range(5)}
    output, page = render_audit(broken_rows, diagnostics=[], gate="transfer", fail_under=0.9)
    for text in (output, page):
        assert_in_order(text, ["PASS", "transfer only", "attacks of version 0.4.0", "no better than noise"])
        assert "195 against 200 correct images at 8/255" in text and "Diagnostics" not in text
    assert "White-box is PGD" in page and "APGD" not in page
