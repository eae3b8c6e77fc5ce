"""`train`, the entry point for training a small architecture."""

from pathlib import Path
from typing import Any

from advtransfer.core.progress import NULL_PROGRESS, Progress
from advtransfer.engine.devices import select_device
from advtransfer.models.small.architectures import get_architecture
from advtransfer.training.schedule import Schedule
from advtransfer.training.training_directory import TrainingDirectory
from advtransfer.training.training_loop import Trainer
from advtransfer.training.training_set import LabeledImages


def train(
    architecture: str,
    data: str | Path,
    out: str | Path,
    *,
    validation: str | Path | None = None,
    device: str | None = None,
    progress: Progress = NULL_PROGRESS,
    **settings: Any,
) -> dict[str, Any]:
    """Train one of the small architectures, or resume its training.

    `out` receives the weights `model.safetensors`, the model card `model.yaml` for `load_model`, the log
    `training.yaml`, and `checkpoint.pt`. The checkpoint is saved every minute, and the same call resumes from it.

    Args:
        architecture: A name from `advtransfer list architectures`, such as "resnet20".
        data: The labeled training images: a directory, a Parquet file, or a data set name such as "cifar10-train".
            They are loaded into memory as uint8, up to 4 GiB.
        out: The output directory. It must be new, be empty, or contain this training run.
        validation: Labeled images, in the same forms as `data`, on which the final accuracy is measured.
        device: A PyTorch device, such as "cpu" or "cuda:1". Defaults to CUDA if it is available.
        progress: The receiver of progress events.
        **settings: The keyword arguments below.

    Keyword Args:
        recipe: The transformation of each batch, as a spec: "plain", "fgsm", "least-likely", "gaussian-noise" or
            "ensemble-adversarial:models=[a.yaml,b.yaml]". Defaults to the architecture's.
        epochs: The number of epochs. Defaults to 30.
        batch_size: The number of images per step. Defaults to 128.
        optimizer: "sgd" or "adam". Defaults to the architecture's.
        learning_rate: The peak of the one-cycle schedule. Defaults to 0.1 for SGD and 0.002 for Adam.
        augment: Whether to apply random horizontal flips and shifts. Defaults to True for color images only.
        limit: The number of leading images of `data` to use. Defaults to all.
        size: The side length that images are resized and center-cropped to. Required if their sizes differ.
        seed: The seed for initialization, shuffling, augmentation and the recipe. Defaults to 0.

    Returns:
        The content of `training.yaml`: the resolved settings, the training time `seconds`, `train_accuracy` and, if
        `validation` is set, `validation_accuracy`. Accuracies are in [0, 1].

    Raises:
        InputError: If an argument is invalid, the images have no labels, `out` contains other files or a checkpoint
            with different settings, or the loss becomes non-finite.
    """
    schedule = Schedule(**settings)
    training_device = select_device(device)
    get_architecture(architecture)  # reject an unknown name before reading the images
    output_directory = TrainingDirectory(Path(out).expanduser())
    output_directory.validate_contents()

    progress.begin_stage("Reading images")
    training_set = LabeledImages.load_images(str(data), schedule.limit, schedule.size)
    validation_set = None
    if validation:
        validation_set = LabeledImages.load_images(str(validation), limit=None, size=None, training_set=training_set)

    trainer = Trainer(architecture, training_set, schedule, training_device)
    with output_directory.create_lock():
        trainer.run_steps(output_directory.checkpoint_path, output_directory.scratch_directory, progress)
        progress.begin_stage("Measuring accuracy")
        log = trainer.config | {
            "seconds": round(trainer.elapsed_seconds),
            "train_accuracy": trainer.compute_accuracy(training_set),
        }
        if validation_set:
            log["validation_accuracy"] = trainer.compute_accuracy(validation_set)
        output_directory.write_outputs(trainer.model, architecture, training_set.label_space.count, log)
    return log
