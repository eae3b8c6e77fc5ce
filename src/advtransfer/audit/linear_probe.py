"""Adapting a surrogate to another task's classes, as an attacker with a few labeled images would."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advtransfer.core.label_space import Indices, LabelSpace
from advtransfer.core.png import Pixels, compute_digest, get_image_shape
from advtransfer.core.tensors import convert_to_float
from advtransfer.engine.victim import VictimRunner
from advtransfer.models.model import Model

# The ridge penalty, as a fraction of the features' mean squared norm.
_RIDGE_FRACTION = 0.3
# The regression target for the logit of an image's own class. The others have 0.
_TARGET_LOGIT = 8.0


@dataclass(frozen=True)
class ProbeTrainingSet:
    pixels: Pixels
    labels: Indices
    label_space: LabelSpace


class _LinearProbe(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        # Kept out of the weights digest, so that rounding on another machine does not stop a run from resuming.
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features.to(self.weight), self.weight)


def attach_linear_probe(model: Model, training_set: ProbeTrainingSet, device: torch.device) -> tuple[Model, float]:
    """Return `model` followed by a linear layer, and the leave-one-out accuracy of the two on `training_set`.

    The layer is fitted by ridge regression of the labels on the centered logits of `model`.
    """
    pixels, labels = training_set.pixels, training_set.labels
    features = VictimRunner([model], get_image_shape(pixels), device)(convert_to_float(pixels)).double()
    features -= features.mean(1, keepdim=True)
    # The dual form, since there are fewer images than features.
    gram_matrix = features @ features.T
    gram_matrix += _RIDGE_FRACTION * gram_matrix.diagonal().mean() * torch.eye(len(gram_matrix))
    targets = _TARGET_LOGIT * F.one_hot(torch.tensor(labels), training_set.label_space.count).double()
    coefficients = torch.linalg.solve(gram_matrix, targets)
    weight = (coefficients.T @ features).float()
    held_out_logits = targets - coefficients / gram_matrix.inverse().diagonal()[:, None]
    accuracy = float((held_out_logits.argmax(1).numpy() == labels).mean())
    if (model_weight := model.get_first_weight()) is not None:
        weight = weight.to(model_weight.device)
    # Run directories store this name.
    name = f"{model.name} (head {compute_digest(pixels.tobytes() + labels.tobytes())[:4]})"
    module = nn.Sequential(model, _LinearProbe(weight)).eval()
    return Model(module, name=name, classes=training_set.label_space.names, outputs="logits"), accuracy
