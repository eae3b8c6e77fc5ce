"""report.html."""

from pathlib import Path

from helpers import run_test_study

import advtransfer as at
from advtransfer.core.png import decode_png
from advtransfer.report.gallery import build_gallery
from advtransfer.storage.run_directory import RunDirectory


def write_report_with_variants(variants):
    """Set the variants of the run's only example set, and return the regenerated HTML."""
    run_directory = RunDirectory("run")
    manifest = run_directory.read_manifest()
    (example_set,) = manifest.sets.values()
    example_set.variants = variants
    run_directory.write_manifest(manifest)
    at.write_report("run")
    return Path("run/report.html").read_text()


def test_report_lists_surrogate_variants_if_recorded(project):
    run_test_study(limit=4)
    run_section = write_report_with_variants({"a.yaml": "<fused>"}).partition("What was run")[2]
    assert "<td>&lt;fused&gt;</td>" in run_section
    assert "Variant of a.yaml: &lt;fused&gt;" in run_section
    assert "Variant" not in write_report_with_variants({})


def test_audit_report_shows_attack_success_rates_only_of_other_victims(project):
    at.audit("a.yaml", "photos", "run", surrogates=["b.yaml"], eps="8/255", budget=1, limit=8, embed_images=True)
    html = Path("run/report.html").read_text()
    for phrase in ("not AutoAttack", "APGD", "Adversarial at 8/255: white-box", "What was run"):
        assert phrase in html
    assert "Attack success rates" not in html
    at.score_run("run", "c.yaml")
    section = Path("run/report.html").read_text().partition("Other results in this run directory")[2]
    white_box_row = section.partition("apgd cascade")[2].partition("</tr>")[0]
    assert "c.yaml" in section and white_box_row.count("not run") == 1


def test_gallery_embeds_thumbnails_of_large_images(project):
    run_test_study(limit=1, size=512, attacks="noise")
    run_directory = RunDirectory("run")
    ((item,),) = build_gallery(run_directory, run_directory.read_manifest()).values()
    contents = (item.clean_png, item.perturbation_png, item.adversarial_png)
    assert [decode_png(content).shape for content in contents] == [(224, 224, 3)] * 3
    assert decode_png(item.perturbation_png).std() > 50
