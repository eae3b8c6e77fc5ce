"""The per-image outcomes of the latest audit in a run directory."""

import numpy as np
import pandas as pd

from advtransfer.core.label_space import LabelSpace
from advtransfer.results.per_image import iter_results
from advtransfer.storage.manifest import AuditRole, RunManifest
from advtransfer.storage.run_directory import ATTACK_STAGE, RunDirectory

# The roles of an audit's example sets. They are values of the column "attack" in audit.csv.
TRANSFER_ROLE: AuditRole = "transfer"
NOISE_ROLE: AuditRole = "noise"
WHITE_BOX_ROLE: AuditRole = "white_box"
# Queries on a stratified sample of the images, or on all, without the help of the white-box examples.
QUERIES_ROLE: AuditRole = "queries"
# Queries on every image that all other attacks left correct.
SURVIVOR_QUERIES_ROLE: AuditRole = "survivor_queries"

# Columns of the attack chunks that only some roles have.
_CASCADE_COLUMNS = ["queries", "margin", "extensions", "correct_fraction"]


def read_audit_outcomes(run_directory: RunDirectory, manifest: RunManifest) -> pd.DataFrame:
    """Return one row per example set of the audit and per image that all of its sets have finished.

    A set has no row for an image that it skips. The columns are the per-image results, plus "row" (the index in the
    image table), "set", "eps", "role", "label_name", "robust" (whether both the clean and the adversarial prediction
    are correct), and those that `CascadeSource` adds, which are NaN for other sets.
    """
    audit = manifest.audit
    if audit is None:
        return pd.DataFrame()
    audit_manifest = manifest.model_copy(update={"pairs": [(set_key, audit.victim) for set_key in audit.sets]})
    tables, finished_rows = [], run_directory.read_image_table().index
    for example_set, victim, table, skipped_rows in iter_results(run_directory, audit_manifest):
        finished_rows = finished_rows.intersection(table.index.union(skipped_rows))
        if finished_rows.empty:
            return pd.DataFrame()
        attack_table = run_directory.read_chunks(example_set.key, ATTACK_STAGE)
        assert attack_table is not None
        cascade_table = attack_table.reindex(index=table.index, columns=_CASCADE_COLUMNS).astype(np.float64)
        role = manifest.get_audit_role(example_set, victim)
        tables.append(table.assign(**cascade_table, set=example_set.key, eps=example_set.eps, role=role))
    outcomes = pd.concat(table for table in tables if not table.empty).rename_axis("row").reset_index()
    outcomes = outcomes[outcomes["row"].isin(finished_rows)]
    if manifest.labelled:
        label_space = LabelSpace(manifest.class_count, manifest.class_names)
        label_names = outcomes["row"].map(run_directory.read_image_table()["label"]).map(label_space.get_name)
    else:
        label_names = outcomes["clean_class"]
    is_robust = outcomes["correct"] & (outcomes["prediction"] == outcomes["label"])
    return outcomes.assign(robust=is_robust, label_name=label_names)


def compute_robust_mask(outcomes: pd.DataFrame, eps: float) -> pd.Series:
    """Return, by row, whether an image is correct under every attack in `outcomes` at `eps` and below."""
    return outcomes[outcomes["eps"] <= eps].groupby("row")["robust"].all()


def compute_white_box_only_mask(outcomes: pd.DataFrame, eps: float) -> pd.Series:
    """Return, by row, whether the gradient attacks broke an image at `eps` that noise and transfer did not."""
    is_black_box = outcomes["role"].isin([NOISE_ROLE, TRANSFER_ROLE])
    is_white_box = outcomes["role"] == WHITE_BOX_ROLE
    return compute_robust_mask(outcomes[is_black_box], eps) & ~compute_robust_mask(
        outcomes[is_black_box | is_white_box], eps
    )


def compute_worst_cases(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return audit.csv: per image, the smallest eps at which an attack succeeded, its role and the predicted class."""
    image_rows = outcomes.drop_duplicates("row").set_index("row")[["id", "label_name", "clean_class", "correct"]]
    successes = outcomes[outcomes["correct"] & ~outcomes["robust"]].sort_values("eps", kind="stable")
    first_successes = successes.drop_duplicates("row").set_index("row")[["eps", "role", "class", "set"]]
    first_successes = first_successes.assign(set="examples/" + first_successes["set"].astype(str))
    stored_names = {"label_name": "label", "eps": "least_eps", "role": "attack", "set": "examples"}
    return image_rows.join(first_successes).rename(columns=stored_names)
