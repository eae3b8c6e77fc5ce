"""Tune `auto`: run random trials in a search space of attacks, and estimate each choice's effect by regression.

    python benchmarks/search/search.py benchmarks/search/1-screen.yaml --images nips17 --out runs/search --trials 100

A search space has an attack config in which `{any: [...]}` is a choice, and a null list item is dropped. The first
`image_count` images are split into batches of `batch_size`, of which the last `batch_count` are used (default: all).
A trial samples every choice and attacks one batch, so it contributes to the estimates of all choices. Several processes
may add trials, each with its own --seed. Without --trials, the script only prints the effects.
"""

import argparse
import json
import random
from pathlib import Path

import candidates  # noqa: F401 (defines the parts that the search spaces name)
import numpy as np
import pandas as pd
import torch
import yaml
from torchvision.io import decode_image

import advtransfer as at
from advtransfer.attacks import Margin

# Success is scored as sigmoid(margin / temperature). Near misses then count, so far fewer images are needed.
SUCCESS_TEMPERATURE = 2.0


def sample_config(node, rng, choices, choice_name=""):
    """Return the config `node` with every choice sampled, and record the sampled levels in `choices`."""
    if isinstance(node, dict) and "any" in node:
        level = rng.choice(node["any"])
        label = level.get("part", level) if isinstance(level, dict) else level
        choices[node.get("name", choice_name)] = "none" if label is None else str(label)
        return sample_config(level, rng, choices, choice_name)
    if isinstance(node, dict):
        prefix = f"{node['part']}." if isinstance(node.get("part"), str) else ""
        return {key: sample_config(value, rng, choices, prefix + key) for key, value in node.items()}
    if isinstance(node, list):
        items = [sample_config(item, rng, choices, choice_name) for item in node]
        return [item for item in items if item is not None]
    return node


def load_tuning_images(space, options):
    """Return the image table and the (N, C, H, W) images, which a `noise` study resizes and saves on the first call."""
    run_directory = options.out / f"images-{Path(options.images).stem}-{space['image_count']}"
    if not (run_directory / "summary.csv").exists():
        study = at.Study(
            images=options.images, limit=space["image_count"], surrogate=space["surrogates"][0], attack="noise"
        )
        at.run_study(study, run_directory)
    image_table = pd.read_parquet(run_directory / "images.parquet")
    images = [decode_image(str(run_directory / "clean" / f"{image_id}.png")) for image_id in image_table["id"]]
    return image_table, torch.stack(images) / 255


def select_targets(image_table, class_count):
    """Return the table's target classes, with a deterministic incorrect class for each image that has none."""
    labels = torch.tensor(image_table["label"].to_numpy())
    table_targets = torch.tensor(image_table["target"].to_numpy())
    offsets = 1 + torch.arange(len(labels)) % (class_count - 1)
    return torch.where(table_targets >= 0, table_targets, (labels + offsets) % class_count)


@torch.no_grad()
def compute_margins(victim, adversarial, labels, targets):
    """Return one logit margin per image, which is positive where the attack succeeded."""
    logits = victim(adversarial)
    return Margin().of(logits, labels) if targets is None else -Margin().of(logits, targets)


def run_trials(space, options, log_path):
    image_table, images = load_tuning_images(space, options)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    surrogates = [at.load_model(name).to(device) for name in space["surrogates"]]
    victims = {name: at.load_model(name).to(device) for name in space["victims"]}
    images = images.to(device)
    labels = torch.tensor(image_table["label"].to_numpy(), device=device)
    targets = None
    if space.get("targeted"):
        targets = select_targets(image_table, class_count=surrogates[0](images[:1]).shape[1]).to(device)
    batches = torch.arange(len(images)).split(space["batch_size"])
    if "batch_count" in space:
        batches = batches[-space["batch_count"] :]

    for trial_index in range(options.trials):
        trial_name = f"{options.seed}.{trial_index}"
        batch_index = (trial_index + 7 * options.seed) % len(batches)
        # A batch keeps its eps and its random streams, so trials on it differ only in their choices.
        config = dict(space["attack"])
        if "eps" in space:
            config["threat"] = {"part": "linf", "eps": space["eps"][batch_index % len(space["eps"])]}
        choices = {}
        attack = at.Attack(**sample_config(config, random.Random(f"{log_path.stem} {trial_name}"), choices))
        image_indices = batches[batch_index].tolist()
        batch_labels = labels[image_indices]
        batch_targets = None if targets is None else targets[image_indices]
        adversarial = attack(surrogates, images[image_indices], batch_labels, targets=batch_targets, ids=image_indices)
        margins = {
            name: compute_margins(victim, adversarial, batch_labels, batch_targets).tolist()
            for name, victim in victims.items()
        }
        trial = {"trial": trial_name, "choices": choices, "image_indices": image_indices, "margins": margins}
        with log_path.open("a") as log_file:
            print(json.dumps(trial), file=log_file)


def estimate_effects(trials, scores):
    """Regress `scores` (one per trial) on the choices, with a fixed effect per batch.

    Return each level's effect relative to its choice's first level. The standard errors treat a trial as one
    observation.
    """
    choices = pd.DataFrame([trial["choices"] for trial in trials])
    level_indicators = pd.get_dummies(choices.astype("category"), prefix_sep=": ", drop_first=True)
    batch_indicators = pd.get_dummies([trial["image_indices"][0] for trial in trials])
    design_matrix = np.hstack([level_indicators, batch_indicators]).astype(float)
    coefficients, _, rank, _ = np.linalg.lstsq(design_matrix, scores)
    residual_variance = ((scores - design_matrix @ coefficients) ** 2).sum() / max(len(trials) - rank, 1)
    standard_errors = np.sqrt(residual_variance * np.diag(np.linalg.pinv(design_matrix.T @ design_matrix)))
    cells = [f"{effect:+.1f} ±{error:.1f}" for effect, error in zip(coefficients, standard_errors, strict=True)]
    return pd.Series(cells[: level_indicators.shape[1]], level_indicators.columns)


def print_effects(space, log_path):
    trials = [json.loads(line) for line in log_path.read_text().splitlines()]
    columns = {}
    for victim in space["victims"]:
        short_name = Path(victim).name[:9]
        trial_margins = [np.array(trial["margins"][victim]) for trial in trials]
        soft_rates = [np.mean(100 / (1 + np.exp(-margins / SUCCESS_TEMPERATURE))) for margins in trial_margins]
        mean_margins = [margins.mean() for margins in trial_margins]
        columns[f"{short_name}, points"] = estimate_effects(trials, np.array(soft_rates))
        columns[f"{short_name}, logits x 10"] = estimate_effects(trials, 10 * np.array(mean_margins))
    print(f"{len(trials)} trials of {space['batch_size']} images\n{pd.DataFrame(columns).to_string()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("space", type=Path)
    parser.add_argument("--images", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--trials", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    space = yaml.safe_load(options.space.read_text())
    log_path = options.out / f"{options.space.stem}.jsonl"
    if options.trials:
        run_trials(space, options, log_path)
    print_effects(space, log_path)


if __name__ == "__main__":
    main()
