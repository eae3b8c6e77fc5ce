"""Where the adversarial images of an example set come from: an attack, or a directory that another tool wrote."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from advtransfer.attacks import Attack, Threat
from advtransfer.core.errors import InputError
from advtransfer.core.label_space import NO_CLASS, Indices
from advtransfer.core.png import Pixels, get_image_shape
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.tensors import convert_to_float
from advtransfer.data.decoding import decode_image, get_pil_shape, resize_and_crop
from advtransfer.data.image_set import ImageSet
from advtransfer.evaluation.perturbation_checks import check_perturbation_bound
from advtransfer.storage.manifest import ExampleSet
from advtransfer.study.execution.worker import AttackRequest, Worker


@dataclass(frozen=True, kw_only=True)
class ExampleSource(ABC):
    example_set: ExampleSet
    # The expected cost, for progress bars. It includes the equivalent of the score queries.
    passes_per_image: int = 0
    seconds_per_pass: float = 0.0

    @property
    def prerequisite_keys(self) -> Sequence[str]:
        """The example sets, or the clean set, whose chunks `create_examples` reads for the same images."""
        return ()

    def count_covered_images(self, image_count: int) -> int:
        """Return how many of `image_count` pending images the set covers."""
        return image_count

    @abstractmethod
    def create_examples(self, worker: Worker, image_table: pd.DataFrame, clean: Pixels) -> tuple[Pixels, pd.DataFrame]:
        """Return adversarial images for the rows of `image_table`, and a table of passes, seconds, flag and target."""


@dataclass(frozen=True, kw_only=True)
class AttackSource(ExampleSource):
    attack: Attack
    # From the run's classes to the surrogate's.
    class_index_map: Indices

    def create_examples(self, worker: Worker, image_table: pd.DataFrame, clean: Pixels) -> tuple[Pixels, pd.DataFrame]:
        example_set, model_names = self.example_set, tuple(self.example_set.members)
        rng = RandomStreams.from_image_ids(example_set.seed, image_table["id"])
        if example_set.goal == "own prediction":
            # A NaN output has a negative prediction. The attack flags that image.
            attack_classes = worker.predict_classes(model_names, clean).clip(0)
        else:
            attack_classes = self.class_index_map[image_table["label"]]
        targets = np.full(len(image_table), NO_CLASS)
        if example_set.targeted:
            given_targets = image_table["target"].to_numpy()
            targets = np.where(given_targets == NO_CLASS, self._sample_targets(attack_classes, rng), given_targets)
            attack_classes = self.class_index_map[targets]
        request = AttackRequest(
            self.attack, model_names, example_set.precision, clean, attack_classes, example_set.targeted, rng
        )
        adversarial, table = worker.run_attack(request)
        return adversarial, table.assign(target=targets)

    def _sample_targets(self, surrogate_labels: Indices, rng: RandomStreams) -> Indices:
        """Return for each image a random class of the run that the surrogate has, other than the image's label."""
        shared_classes = np.flatnonzero(self.class_index_map != NO_CLASS)
        fractions = rng.fold_in("target").uniform(1).flatten().tolist()
        targets = []
        for label, fraction in zip(surrogate_labels, fractions, strict=True):
            choices = shared_classes[self.class_index_map[shared_classes] != label]
            targets.append(choices[int(fraction * len(choices))])
        return np.array(targets)


@dataclass(frozen=True, kw_only=True)
class DirectorySource(ExampleSource):
    image_set: ImageSet
    threat: Threat
    # The index in `image_set` for each image id of the run.
    file_indices: Mapping[str, int]

    def create_examples(self, worker: Worker, image_table: pd.DataFrame, clean: Pixels) -> tuple[Pixels, pd.DataFrame]:
        adversarial = self.read_examples(image_table["id"].tolist(), clean)
        is_unchanged = (adversarial == clean).all((1, 2, 3)) & (self.threat.eps > 0)
        columns = {
            "passes": np.nan,
            "seconds": np.nan,
            "flag": np.where(is_unchanged, "unchanged", ""),
            "target": image_table["target"].to_numpy() if self.example_set.targeted else NO_CLASS,
        }
        return adversarial, pd.DataFrame(columns)

    def read_examples(self, image_ids: list[str], clean: Pixels) -> Pixels:
        """Read the files for `image_ids`, and check their shape and perturbation bound against `clean`."""
        indices = [self.file_indices[image_id] for image_id in image_ids]
        contents, run_shape = dict(self.image_set.read_encoded_images(indices)), get_image_shape(clean)
        adversarial = np.empty_like(clean)
        for row, index in enumerate(indices):
            name = f"{self.example_set.attack}/{self.image_set.names[index]}"
            image = decode_image(contents[index], name)
            shape = get_pil_shape(image)
            if shape[1:] != run_shape[1:] or shape[0] > run_shape[0]:
                raise InputError(
                    f"{name} has the shape {shape}, but its original has {run_shape} in this run. Converting it "
                    "would change the perturbation, so score one size at a time."
                )
            adversarial[row] = resize_and_crop(image, run_shape)
        check_perturbation_bound(self.threat, convert_to_float(adversarial), convert_to_float(clean), image_ids)
        return adversarial
