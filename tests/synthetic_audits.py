"""Run directories of audits with given per-image outcomes, written without a model."""

from pathlib import Path

import numpy as np
import pandas as pd

from advtransfer.storage.manifest import (
    CLEAN_KEY,
    AuditRecord,
    Diagnostic,
    ExampleSet,
    ModelRecord,
    RunManifest,
    VictimRecord,
)
from advtransfer.storage.run_directory import ATTACK_STAGE, RunDirectory

CLASSES = ["cat", "dog", "ship"]
UNDETECTED = Diagnostic(name="random-output", detected=False, evidence="Repeated calls give the same output.")
UNRESOLVED = Diagnostic(
    name="misleading-gradient", detected=True, evidence="The cosine is 0.10.", remedy="Smoothed.", resolved=False
)
_ATTACK_NAMES = {"noise": "noise", "transfer": "auto", "white_box": "apgd", "queries": "square"}


def write_audit(
    path,
    broken_rows=None,
    *,
    image_count=200,
    misclassified_rows=(),
    eps_levels=(8,),
    model="model.yaml",
    classes=CLASSES,
    norm="linf",
    size=32,
    is_labeled=True,
    sample_sizes=None,
    correct_fraction=np.nan,
    **audit_fields,
):
    """Write an audit in which image i has the label CLASSES[i % 3], and return `path`.

    Args:
        broken_rows: By (role, eps level), the rows that the attack breaks. Other roles inherit those of "transfer".
        misclassified_rows: The rows whose clean prediction is not the label.
        sample_sizes: By eps level, the number of first rows that queries attack.
        correct_fraction: The fraction of correct draws on each white-box example.
        audit_fields: Fields of `AuditRecord`. With `diagnostics=[]`, the sets have no roles, as in version 0.4.0.
    """
    run_directory, rows, broken_rows = RunDirectory(path), np.arange(image_count), broken_rows or {}
    run_directory.scratch_directory.mkdir(parents=True)
    audit = AuditRecord(**{"gate": "worst-case", "diagnostics": [UNDETECTED]} | audit_fields)
    class_indices = np.array([classes.index(name) for name in CLASSES])
    labels = class_indices[rows % 3] if is_labeled else np.full(image_count, -1)
    image_table = {"id": [f"image-{row}" for row in rows], "source": [f"file-{row}" for row in rows]}
    image_table |= {"digest": [f"pixels-{size}-{row}" for row in rows], "label": labels, "target": -1}
    run_directory.write_image_table(pd.DataFrame(image_table))
    victim = VictimRecord(victim=model)

    def write_predictions(key, class_offsets):
        predictions = class_indices[(rows + class_offsets) % 3]
        table = {"prediction": predictions, "class": np.array(classes)[predictions], "confidence": 0.9}
        table |= {"top5": [[0, 1, 2]] * image_count, "label": labels, "target": -1}
        run_directory.write_chunk(key, victim.key, pd.DataFrame(table))

    clean_offsets = np.isin(rows, misclassified_rows).astype(int)
    write_predictions(CLEAN_KEY, clean_offsets)
    sets, sample_sizes = {}, sample_sizes or {}
    for role, attack in _ATTACK_NAMES.items():
        for level in sample_sizes if role == "queries" else eps_levels:
            surrogate = "surrogate.yaml" if role in ("noise", "transfer") else model
            is_stage = bool(audit.diagnostics) and role != "noise"
            example_set = ExampleSet(
                **{"attack": attack, "surrogate": surrogate, "members": [surrogate], "eps": level / 255, "norm": norm},
                **{"targeted": False, "seed": 0, "config": {"steps": 10}, "unit": image_count},
                **({"role": role, "audited_victim": victim.key} if is_stage else {}),
            )
            sets[example_set.key] = example_set
            table = {"digest": "", "target": -1, "flag": "", "linf": level / 255, "l2": 0.1, "passes": 10.0}
            table |= {"seconds": {"noise": 0.0, "transfer": 0.01}.get(role, 0.03)}
            table["is_skipped"] = rows >= (sample_sizes[level] if role == "queries" else image_count)
            if role == "white_box":
                table["correct_fraction"] = correct_fraction
            run_directory.write_chunk(example_set.key, ATTACK_STAGE, pd.DataFrame(table))
            inherited_rows = broken_rows.get(("transfer", level), ()) if is_stage else ()
            is_broken = np.isin(rows, [*broken_rows.get((role, level), ()), *inherited_rows])
            write_predictions(example_set.key, clean_offsets + is_broken)
    records = {
        name: ModelRecord(weights=weights, preprocessing="", signature=[index], parameters=1, classes=3)
        for index, (name, weights) in enumerate({model: "ab" * 16, "surrogate.yaml": "cd" * 16}.items())
    }
    study = {"settings": {"images": "/home/secret client/photos"}, "hardware": "cpu"}
    manifest = RunManifest(
        **{"shape": (3, size, size), "labelled": is_labeled, "only_correct": False, "clean_unit": image_count},
        **{"class_count": len(classes), "class_names": classes, "models": records, "sets": sets},
        victims={victim.key: victim},
        pairs=[(key, victim.key) for key in sets],
        audit=audit.model_copy(update={"victim": victim.key, "sets": list(sets)}),
        studies=[study | {"versions": {"advtransfer": "9.8.7" if audit.diagnostics else "0.4.0"}}],
    )
    run_directory.write_manifest(manifest)
    return Path(path)
