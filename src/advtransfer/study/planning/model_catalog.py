"""The models of a study as a worker sees them: their records, costs and classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.label_space import NO_CLASS, Indices, LabelSpace
from advtransfer.core.png import Pixels, Shape
from advtransfer.study.execution.worker import ModelInfo, Worker
from advtransfer.study.resolution.resolve import ResolvedStudy


@dataclass(frozen=True)
class ModelCatalog:
    """Both mappings are by model name, with the victims first."""

    worker: Worker
    victims: Sequence[str]
    infos: Mapping[str, ModelInfo]
    label_spaces: Mapping[str, LabelSpace]

    def map_classes(self, label_space: LabelSpace, model_names: Sequence[str]) -> Indices:
        """Return the index map from `label_space` to a model or ensemble.

        An ensemble has the classes of its first member that names them.
        """
        spaces = [self.label_spaces[name] for name in model_names]
        return label_space.map_indices_to(next((space for space in spaces if space.names), spaces[0]))

    def find_covering_models(self, label_space: LabelSpace, labels: Indices) -> dict[str, Indices]:
        """Return the class index map of each model that has a class for every label. Without labels, none has."""
        index_maps = {name: self.map_classes(label_space, [name]) for name in self.label_spaces}
        return {name: index_map for name, index_map in index_maps.items() if (index_map[labels] != NO_CLASS).all()}

    def compute_correct_mask(self, index_maps: Mapping[str, Indices], pixels: Pixels, labels: Indices) -> np.ndarray:
        """Return for each image whether all models in `index_maps` classify it correctly."""
        is_correct = np.ones(len(labels), bool)
        for name, index_map in index_maps.items():
            predictions = self.worker.predict_classes((name,), pixels[is_correct])
            is_correct[is_correct] = predictions == index_map[labels[is_correct]]
        return is_correct

    def check_victim_classes(self, label_space: LabelSpace, classes: Indices, role: str) -> None:
        """Raise if a victim lacks one of `classes`, which would count as misclassified or as unreachable.

        Args:
            role: "label" or "target", for the message.
        """
        classes = np.unique(classes[classes != NO_CLASS])
        for name in self.victims:
            missing_classes = classes[self.map_classes(label_space, [name])[classes] == NO_CLASS]
            if len(missing_classes):
                raise InputError(
                    f"The victim {name} ({self.label_spaces[name].count} classes) has no class for the {role} "
                    f"{format_names(map(label_space.get_name, missing_classes))} (of {label_space.count} classes). "
                    "Classes are matched by name: list them under 'classes' in a model card, and put the victim "
                    "with the fewest classes first."
                )


def build_model_catalog(study: ResolvedStudy, worker: Worker, shape: Shape) -> ModelCatalog:
    # Victims come first, because numeric labels refer to the classes of the first model.
    infos = {name: worker.describe_model(name, shape) for name in dict.fromkeys([*study.victims, *study.models])}
    label_spaces = {name: LabelSpace(info.record.classes, study.models[name].classes) for name, info in infos.items()}
    return ModelCatalog(worker, study.victims, infos, label_spaces)
