"""The training loop, with periodic checkpoints from which it resumes."""

import math
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.label_space import LabelSpace
from advtransfer.core.progress import Progress
from advtransfer.core.random_streams import fork_global_rng
from advtransfer.core.tensors import convert_to_float
from advtransfer.engine.tracing.profiling import profile_model
from advtransfer.engine.victim import VictimRunner
from advtransfer.models.model import Model
from advtransfer.models.small.architectures import get_architecture
from advtransfer.models.small.defended_networks import CustomLossModule
from advtransfer.storage.files import write_atomically
from advtransfer.training.augmentation import augment_images
from advtransfer.training.batch_recipes import Recipe
from advtransfer.training.schedule import DEFAULT_LEARNING_RATES, Schedule, compute_learning_rate_factor
from advtransfer.training.training_set import LabeledImages

CHECKPOINT_INTERVAL_SECONDS = 60.0
_EVALUATION_BATCH_SIZE = 512
# The normalization statistics are estimated from at most this many evenly spaced images.
_MAX_STATISTICS_SAMPLE_SIZE = 2000


class Trainer:
    """Trains one architecture on one training set.

    Attributes:
        model: The model in training.
        config: The resolved settings and the data digest. A checkpoint resumes only if its config is equal.
        elapsed_seconds: The training time up to the last checkpoint, including that of earlier processes.
    """

    def __init__(
        self, architecture_name: str, training_set: LabeledImages, schedule: Schedule, device: torch.device
    ) -> None:
        architecture = get_architecture(architecture_name)
        self._training_set = training_set
        self._schedule = schedule
        self._device = device
        self._recipe = schedule.recipe or Recipe.from_config(architecture.default_recipe)
        # Grayscale images are usually digits, whose class a flip does not preserve.
        self._should_augment = training_set.shape[0] == 3 if schedule.augment is None else schedule.augment
        self._batch_size = min(schedule.batch_size, training_set.image_count)
        if self._batch_size < 2:
            raise InputError(f"Training requires at least 2 images per batch, got {self._batch_size}.")
        self._steps_per_epoch = training_set.image_count // self._batch_size

        with fork_global_rng(schedule.seed):
            module = architecture.build_module(training_set.label_space.count, training_set.shape)
        self.model = _wrap_module(module, architecture_name, training_set)
        for model in (self.model, *self._recipe.auxiliary_models):
            _validate_class_order(model, training_set)
            model.to(device)
        self.model.memory_format = torch.channels_last

        optimizer_name = schedule.optimizer or architecture.default_optimizer
        self._peak_learning_rate = schedule.learning_rate or DEFAULT_LEARNING_RATES[optimizer_name]
        self._optimizer = _build_optimizer(optimizer_name, module, self._peak_learning_rate)
        self.config: dict[str, Any] = {
            "architecture": architecture_name,
            "images": training_set.image_count,
            "data": training_set.compute_digest(),
            **schedule.model_dump(exclude={"limit", "size"}),
            "recipe": self._recipe.to_config(),
            "optimizer": optimizer_name,
            "learning_rate": self._peak_learning_rate,
            "augment": self._should_augment,
        }
        self.elapsed_seconds = 0.0
        self._step_index = 0

    def run_steps(self, checkpoint_path: Path, scratch_directory: Path, progress: Progress) -> None:
        """Run the remaining steps, starting from `checkpoint_path` if it exists and saving to it periodically."""
        if checkpoint_path.exists():
            self._load_checkpoint(checkpoint_path)
        step_count = self._schedule.epochs * self._steps_per_epoch
        last_save_time = time.perf_counter()
        progress.begin_stage("Training", step_count - self._step_index)
        self.model.train()
        while self._step_index < step_count:
            # Each step has its own seed, so that a resumed run reproduces an uninterrupted one.
            with fork_global_rng((self._schedule.seed, "step", self._step_index)):
                self._run_step(elapsed_fraction=(self._step_index + 0.5) / step_count)
            self._step_index += 1
            progress.advance(1)
            seconds_since_save = time.perf_counter() - last_save_time
            if seconds_since_save > CHECKPOINT_INTERVAL_SECONDS or self._step_index == step_count:
                self.elapsed_seconds += seconds_since_save
                self._save_checkpoint(checkpoint_path, scratch_directory)
                last_save_time = time.perf_counter()

    def compute_accuracy(self, examples: LabeledImages) -> float:
        """Return the fraction of `examples` that the model classifies correctly in eval mode."""
        runner = VictimRunner([self.model], examples.shape, self._device)
        predictions = [
            runner(convert_to_float(examples.pixels[start : start + _EVALUATION_BATCH_SIZE])).argmax(1)
            for start in range(0, examples.image_count, _EVALUATION_BATCH_SIZE)
        ]
        return float((torch.cat(predictions).numpy() == examples.labels).mean())

    def _run_step(self, elapsed_fraction: float) -> None:
        epoch_index, batch_index = divmod(self._step_index, self._steps_per_epoch)
        images, labels = self._load_batch(epoch_index, batch_index)
        if self._should_augment:
            images = augment_images(images)
        loss = self._compute_loss(self._recipe.transform_batch(self.model, images, labels), labels)
        if not loss.isfinite():
            raise InputError(
                f"Training diverged in epoch {epoch_index + 1}: the loss is {loss.item()}. "
                "Use a lower --learning-rate and a new --out directory."
            )
        learning_rate = self._peak_learning_rate * compute_learning_rate_factor(elapsed_fraction)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()

    def _load_batch(self, epoch_index: int, batch_index: int) -> tuple[Tensor, Tensor]:
        with fork_global_rng((self._schedule.seed, "epoch", epoch_index)):
            permutation = torch.randperm(self._training_set.image_count).numpy()
        start = batch_index * self._batch_size
        image_indices = permutation[start : start + self._batch_size]
        images = convert_to_float(self._training_set.pixels[image_indices])
        labels = torch.from_numpy(self._training_set.labels[image_indices])
        return images.to(self._device), labels.to(self._device)

    def _compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if isinstance(self.model.module, CustomLossModule):
            return self.model.module.compute_training_loss(self.model.preprocess(images), labels)
        return F.cross_entropy(self.model(images), labels)

    def _save_checkpoint(self, path: Path, scratch_directory: Path) -> None:
        checkpoint = {
            "model": self.model.module.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "identity": self.config,
            "step": self._step_index,
            "seconds": self.elapsed_seconds,
        }
        with write_atomically(path, scratch_directory) as temporary_path:
            torch.save(checkpoint, temporary_path)

    def _load_checkpoint(self, path: Path) -> None:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        stored_config = checkpoint.get("identity", {})
        changed_keys = [key for key, value in self.config.items() if stored_config.get(key) != value]
        if changed_keys:
            raise InputError(
                f"{path} was trained with different settings: {format_names(changed_keys)}. "
                "Restore those settings to resume, or use a new --out directory."
            )
        self.model.module.load_state_dict(checkpoint["model"])
        self._optimizer.load_state_dict(checkpoint["optimizer"])
        self._step_index = checkpoint["step"]
        self.elapsed_seconds = checkpoint["seconds"]


def _wrap_module(module: nn.Module, name: str, training_set: LabeledImages) -> Model:
    """Return a `Model` with the shape, class names and per-channel statistics of `training_set`."""
    stride = math.ceil(training_set.image_count / _MAX_STATISTICS_SAMPLE_SIZE)
    std, mean = torch.std_mean(convert_to_float(training_set.pixels[::stride]), (0, 2, 3))
    channel_count, height, width = training_set.shape
    return Model(
        module,
        name=name,
        mean=mean.double().round(decimals=4),
        std=std.double().clamp_min(0.01).round(decimals=4),
        size=(height, width),
        channels=channel_count,
        classes=training_set.label_space.names,
        outputs="logits",
    )


def _validate_class_order(model: Model, training_set: LabeledImages) -> None:
    model_label_space = LabelSpace(profile_model(model, training_set.shape).class_count, model.classes)
    index_map = training_set.label_space.map_indices_to(model_label_space)
    if index_map[:-1].tolist() != list(range(training_set.label_space.count)):
        raise InputError(f"Model {model.name} must have the classes of the training set, in the same order.")


def _build_optimizer(name: str, module: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(module.parameters(), learning_rate, momentum=0.9, nesterov=True, weight_decay=5e-4)
    return torch.optim.Adam(module.parameters(), learning_rate)
