"""What an audit applies to: the model, the images and the software version."""

import json
from pathlib import PureWindowsPath

import pandas as pd
from pydantic import BaseModel

from advtransfer.core.png import compute_digest
from advtransfer.storage.manifest import RunManifest


class AuditSubject(BaseModel):
    """The model and the images of an audit.

    Attributes:
        model: The name of the audited model.
        defense: The spec of its defense; empty without one.
        weights_digest: The XXH3 digest of its weights; empty for a model that exposes none.
        data: The name of the data set, or the last component of its path.
        data_digest: The XXH3 digest of the images' ids, source files and labels. It does not depend on their order.
        image_count: The number of images, finished or not.
        shape: (C, H, W) of every image.
        versions: Each version of advtransfer that added results to the run directory.
    """

    model: str
    defense: str
    weights_digest: str
    data: str
    data_digest: str
    image_count: int
    shape: tuple[int, int, int]
    versions: list[str]


def describe_audit_subject(manifest: RunManifest, image_table: pd.DataFrame) -> AuditSubject:
    """Return the subject of `manifest.audit`, which must not be None."""
    assert manifest.audit is not None
    victim = manifest.victims[manifest.audit.victim]
    sources = [study["settings"]["images"] for study in manifest.studies if study["settings"].get("images")]
    image_rows = sorted(image_table[["id", "source", "label"]].to_numpy().tolist())
    return AuditSubject(
        model=victim.victim,
        defense=victim.defense,
        weights_digest=manifest.models[victim.victim].weights,
        # A Windows path accepts both separators, and the run may come from any platform.
        data=PureWindowsPath(sources[-1]).name if sources else "",
        data_digest=compute_digest(json.dumps(image_rows).encode()),
        image_count=len(image_table),
        shape=manifest.shape,
        versions=list(dict.fromkeys(study["versions"]["advtransfer"] for study in manifest.studies)),
    )
