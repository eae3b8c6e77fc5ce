"""report.html: a single file that opens offline and contains no script."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd

from advtransfer.report import tables
from advtransfer.report.audit_section import write_audit_files
from advtransfer.report.charts import build_chart
from advtransfer.report.export import export_figures_and_tables
from advtransfer.report.file_warnings import list_file_warnings
from advtransfer.report.gallery import MAX_GALLERY_SET_COUNT, build_gallery
from advtransfer.report.matrix_plot import draw_matrix
from advtransfer.report.redaction import PathRedactor
from advtransfer.report.templates import load_template
from advtransfer.results.measure_tables import compute_measure_tables
from advtransfer.results.notes import NO_LABELS_NOTE, list_notes, list_warnings
from advtransfer.results.summary import convert_to_top5, write_results
from advtransfer.storage.manifest import RunManifest
from advtransfer.storage.run_directory import RunDirectory


def write_report(out: str | Path, *, export: bool = False, embed_images: bool | None = None) -> pd.DataFrame:
    """Write report.html, summary.csv and results.parquet for a finished or unfinished run.

    For an audit, audit.json and audit.csv are written too. No model runs, and PyTorch is not imported.

    Args:
        out: The run directory.
        export: Whether to also write each figure to figures/ as SVG and PDF, and each table to tables/ as CSV and
            LaTeX. Files of an earlier export are updated in either case.
        embed_images: Whether report.html contains clean and adversarial images. The choice is stored in run.json.
            None keeps the stored choice; without one, only the images of a named public data set are embedded.

    Returns:
        The content of summary.csv: one row per attack, surrogate, victim, defense, eps, pass budget and seed.

    Raises:
        InputError: If `out` is not a run directory, one of its files is damaged, or an export would replace a file
            that the run did not write.
    """
    run_directory = RunDirectory(out)
    # Validate the path first: taking the lock creates the scratch directory, even outside a run directory.
    run_directory.read_manifest()
    with run_directory.get_lock():
        summary = write_results(run_directory)
        manifest = run_directory.read_manifest()
        if embed_images is not None:
            manifest.embed_images = embed_images
            run_directory.write_manifest(manifest)
        audit_section = write_audit_files(run_directory, manifest)
        has_study = audit_section is None or _has_results_beside_audit(manifest)
        study_manifest, study_summary = _drop_cascade_rows(manifest, summary) if audit_section else (manifest, summary)
        redactor = PathRedactor(manifest)
        measure_tables, study_sections = {}, {}
        if has_study:
            measure_tables = compute_measure_tables(run_directory, study_manifest, study_summary)
            study_sections = _build_study_sections(
                run_directory, study_manifest, study_summary, measure_tables, redactor
            )
        html = load_template("page.html", redactor).render(
            run_name=run_directory.path.absolute().name,
            manifest=manifest,
            audit_section=audit_section,
            has_study=has_study,
            warnings=list_warnings(summary) + list_file_warnings(run_directory, manifest),
            # An audit attacks the audited model's predictions, and its section says so.
            notes=[note for note in list_notes(manifest) if has_study or note != NO_LABELS_NOTE],
            variants_by_model=_collect_variants(manifest),
            **study_sections,
        )
        with run_directory.write_atomically("report.html") as temporary_path:
            temporary_path.write_text(html, "utf-8")
        if export or _has_exported_figures(run_directory, manifest):
            charts = {name: build_chart(name, table) for name, table in measure_tables.items()}
            if audit_section:
                charts["audit"] = audit_section.chart
            export_figures_and_tables(run_directory, list(tables.build_matrices(study_summary)), charts)
    return summary


def _has_results_beside_audit(manifest: RunManifest) -> bool:
    """Return whether the run has a measurement, or an attack success rate that is not part of an audit."""
    assert manifest.audit is not None
    return bool(manifest.measurements) or any(
        # An earlier audit leaves its noise and its cascade.
        manifest.sets[set_key].attack != "noise"
        and manifest.sets[set_key].audited_victim != victim_key
        and (set_key not in manifest.audit.sets or victim_key != manifest.audit.victim)
        for set_key, victim_key in manifest.pairs
    )


def _drop_cascade_rows(manifest: RunManifest, summary: pd.DataFrame) -> tuple[RunManifest, pd.DataFrame]:
    """Drop each cascade stage on the victim that steered it. It takes over earlier successes, so it has no own ASR."""
    is_kept = [manifest.sets[set_key].audited_victim != victim_key for set_key, victim_key in manifest.pairs]
    return manifest.model_copy(update={"pairs": list(compress(manifest.pairs, is_kept))}), summary[is_kept]


def _has_exported_figures(run_directory: RunDirectory, manifest: RunManifest) -> bool:
    return any(name.startswith("figures/") and (run_directory.path / name).exists() for name in manifest.exports)


def _build_study_sections(
    run_directory: RunDirectory,
    manifest: RunManifest,
    summary: pd.DataFrame,
    measure_tables: Mapping[str, pd.DataFrame],
    redactor: PathRedactor,
) -> dict[str, Any]:
    """Return the template variables of the attack success rates, the measures and the gallery."""
    # The template redacts its own text, but not the labels of figures.
    summary = redactor.redact_table(summary)
    charts = [build_chart(name, redactor.redact_table(table)) for name, table in measure_tables.items()]
    # For each victim, the row with the most finished images.
    victim_rows = summary.sort_values("images").drop_duplicates(["victim", "defense"], keep="last").sort_index()
    top5_matrices = list(tables.build_matrices(convert_to_top5(summary))) if manifest.class_count > 5 else []
    return {
        "image_count": int(summary["planned"].max()),
        "matrices": [(matrix, partial(draw_matrix, matrix)) for matrix in tables.build_matrices(summary)],
        "top5_matrices": top5_matrices,
        "charts": charts,
        "victim_rows": list(victim_rows.itertuples()),
        "gallery": build_gallery(run_directory, manifest) if manifest.should_embed_images else {},
        "max_gallery_set_count": MAX_GALLERY_SET_COUNT,
    }


def _collect_variants(manifest: RunManifest) -> dict[str, list[str]]:
    """Return, for each surrogate model, the distinct optimized variants that it ran as in any example set."""
    variants_by_model: dict[str, set[str]] = defaultdict(set)
    for example_set in manifest.sets.values():
        for model_name, variant in example_set.variants.items():
            variants_by_model[model_name].add(variant)
    return {model_name: sorted(variants) for model_name, variants in variants_by_model.items()}
