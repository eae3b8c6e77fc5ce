"""The output directory of a training run: its checkpoint, weights, training log and model card."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml
from filelock import FileLock

from advtransfer.core.errors import InputError, format_names
from advtransfer.models.model import Model
from advtransfer.storage.files import write_atomically

_WEIGHTS_FILE_NAME = "model.safetensors"
_LOG_FILE_NAME = "training.yaml"
_CARD_FILE_NAME = "model.yaml"


@dataclass(frozen=True)
class TrainingDirectory:
    """Writes the files of a training run to `path`, and never replaces a file that the run did not write."""

    path: Path

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def scratch_directory(self) -> Path:
        """The hidden subdirectory for the lock file and temporary files."""
        return self.path / ".advtransfer"

    def validate_contents(self) -> None:
        """Raise an `InputError` unless the directory is missing, is empty, or contains a training run."""
        if self.path.is_file():
            raise InputError(f"Output path {self.path} is a file. Use a new or empty directory.")
        entry_names = sorted(entry.name for entry in self.path.glob("[!.]*"))
        has_training_run = self.scratch_directory.is_dir() and self.checkpoint_path.name in entry_names
        if entry_names and not has_training_run:
            raise InputError(
                f"{self.path} contains other files ({format_names(entry_names)}). Use a new or empty directory."
            )

    def create_lock(self) -> FileLock:
        """Create the directory, and return an unacquired lock that excludes other training processes."""
        self.scratch_directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.scratch_directory / "folder.lock")

    def write_outputs(self, model: Model, architecture_name: str, class_count: int, log: dict[str, Any]) -> None:
        """Write the weights of `model`, the training `log` and, unless one exists, a model card."""
        state_dict = {key: tensor.cpu().contiguous() for key, tensor in model.module.state_dict().items()}
        weights = safetensors.torch.save(state_dict)
        self._validate_existing_outputs(weights)
        self._write_file(_WEIGHTS_FILE_NAME, weights)
        self._write_file(_LOG_FILE_NAME, _encode_yaml(log))
        if not (self.path / _CARD_FILE_NAME).exists():  # the user may have edited the card
            self._write_file(_CARD_FILE_NAME, _encode_yaml(_build_card(model, architecture_name, class_count)))

    def _validate_existing_outputs(self, weights: bytes) -> None:
        """Raise an `InputError` if the weights file or the log belongs to the user.

        The weights are written first and never change, so different weights, or a log without weights, are the user's.
        """
        weights_path, log_path = self.path / _WEIGHTS_FILE_NAME, self.path / _LOG_FILE_NAME
        if weights_path.exists() and weights_path.read_bytes() != weights:
            raise InputError(
                f"Cannot replace {weights_path}: it contains different weights. Move it, and repeat the command."
            )
        if log_path.exists() and not weights_path.exists() and b"train_accuracy" not in log_path.read_bytes():
            raise InputError(
                f"Cannot replace {log_path}: this training run did not write it. Move it, and repeat the command."
            )

    def _write_file(self, file_name: str, content: bytes) -> None:
        with write_atomically(self.path / file_name, self.scratch_directory) as temporary_path:
            temporary_path.write_bytes(content)


def _build_card(model: Model, architecture_name: str, class_count: int) -> dict[str, Any]:
    card = {
        "format": 1,
        "architecture": f"advtransfer/{architecture_name}",
        "weights": _WEIGHTS_FILE_NAME,
        **model.traits.model_dump(mode="json", exclude_defaults=True),
    }
    if not model.classes:
        card["arguments"] = {"num_classes": class_count}
    return card


def _encode_yaml(values: dict[str, Any]) -> bytes:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None).encode()
