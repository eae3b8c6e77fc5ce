"""`advtransfer train`."""

from pathlib import Path
from typing import Annotated

import typer

from advtransfer.cli.shared_options import DeviceOption, drop_unset, make_option


def handle_train(
    architecture: Annotated[str, typer.Argument(metavar="ARCH", help="From `advtransfer list architectures`.")],
    data: Annotated[str, make_option("--data", "PATH", "Labeled images, cifar10-train or mnist-train.")],
    out: Annotated[Path, make_option("--out", "DIR", "For the weights and the card. The same command again resumes.")],
    validation: Annotated[
        str | None, make_option("--validation", "PATH", "Images to measure clean accuracy on at the end.")
    ] = None,
    recipe: Annotated[
        str | None,
        make_option(
            "--recipe", "NAME", "plain, fgsm, least-likely, gaussian-noise or ensemble-adversarial:models=a.yaml."
        ),
    ] = None,
    epochs: Annotated[int | None, make_option("--epochs", "N", "Default: 30.")] = None,
    batch_size: Annotated[int | None, make_option("--batch-size", "N", "Default: 128.")] = None,
    optimizer: Annotated[str | None, make_option("--optimizer", "sgd|adam", "Default: the architecture's.")] = None,
    learning_rate: Annotated[
        float | None, make_option("--learning-rate", "X", "The peak rate. Default: 0.1 for SGD, 0.002 for Adam.")
    ] = None,
    augment: Annotated[bool | None, typer.Option(help="Random flips and shifts. Default: color images only.")] = None,
    limit: Annotated[int | None, make_option("--limit", "N", "Take the first N images.")] = None,
    size: Annotated[int | None, make_option("--size", "PX", "The image size. Default: the images' own.")] = None,
    seed: Annotated[int | None, make_option("--seed", "N", "Default: 0.")] = None,
    device: DeviceOption = None,
) -> None:
    """Train one of the papers' small networks."""
    from advtransfer import train
    from advtransfer.cli.progress_bars import RichProgress

    settings = drop_unset(
        recipe=recipe,
        epochs=epochs,
        batch_size=batch_size,
        optimizer=optimizer,
        learning_rate=learning_rate,
        augment=augment,
        limit=limit,
        size=size,
        seed=seed,
    )
    with RichProgress() as progress:
        training_log = train(
            architecture, data, out, validation=validation, device=device, progress=progress, **settings
        )
    for split in ("train", "validation"):
        if f"{split}_accuracy" in training_log:
            print(f"Accuracy on the {split} images: {training_log[f'{split}_accuracy']:.2%}")
    print(f"Model card: {out / 'model.yaml'}")
