"""Functions that tests of several packages share."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import advtransfer as at
from advtransfer.core.png import encode_png
from advtransfer.core.tensors import convert_to_float, convert_to_uint8
from advtransfer.data.discovery import open_images
from advtransfer.data.preprocessing import ResizeSpec
from advtransfer.defenses import Defense

DEFENSES = list(Defense.list_builtins())
_DEFAULT_STUDY = {"images": "photos", "surrogates": "a.yaml", "victims": "b.yaml", "attacks": "fgsm", "eps": "8/255"}


def load_first_images(path, count, size):
    image_set = open_images(path)
    pixels = ResizeSpec((3, size, size)).load_batch(image_set, list(image_set.read_encoded_images(range(count))))
    labels = [int(label) - image_set.first_index for label in image_set.labels[:count]]
    return convert_to_float(pixels), torch.tensor(labels)


def import_peer(name):
    if not os.environ.get("ADVTRANSFER_PEERS"):
        pytest.skip("ADVTRANSFER_PEERS is not set")
    sys.path.append(os.environ["ADVTRANSFER_PEERS"])
    return importlib.import_module(name)


def save_images(directory, images, names):
    for pixels, name in zip(convert_to_uint8(images), names, strict=True):
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_bytes(encode_png(pixels))


def load_saved_images(directory, image_ids):
    return convert_to_float(np.stack([Image.open(Path(directory, f"{image_id}.png")) for image_id in image_ids]))


def write_modified_card(source_path, path, **changes):
    """Write a copy of a model card with `changes`, and return its path. A value of None removes the key."""
    values = yaml.safe_load(Path(source_path).read_text()) | changes
    Path(path).write_text(yaml.safe_dump({key: value for key, value in values.items() if value is not None}))
    return str(path)


def run_test_study(out="run", shard=None, **settings):
    """Run a study in the `project` fixture. A value of None removes a default setting."""
    settings = {key: value for key, value in (_DEFAULT_STUDY | settings).items() if value is not None}
    return at.run_study(at.Study(**settings), out, shard=shard)


def read_results(out="run"):
    return pd.read_parquet(Path(out, "results.parquet"))


def read_run_outputs(out):
    """Return the outputs of a finished run that must not depend on how it was executed."""
    png_contents = {str(path.relative_to(out)): path.read_bytes() for path in Path(out).rglob("*.png")}
    summary = pd.read_csv(Path(out, "summary.csv"))
    assert png_contents and not summary["partial"].any()
    return png_contents, read_results(out).drop(columns="seconds").to_csv(), summary.drop(columns="seconds").to_csv()


def read_file_versions(out):
    """Return the modification time and inode of each chunk and image, which change if it is written again."""
    paths = [*Path(out).rglob("*.png"), *Path(out, "units").rglob("*.parquet")]
    return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in paths}


def run_command(*arguments, **options):
    """Run advtransfer in a new process."""
    command = [sys.executable, "-m", "advtransfer", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
