"""Checks of adversarial images against their clean originals."""

from collections.abc import Sequence

from torch import Tensor

from advtransfer.attacks import Threat
from advtransfer.core.errors import InputError, format_names
from advtransfer.core.sizes import format_size


def check_same_shape(images: Tensor, adversarial: Tensor) -> None:
    if images.shape != adversarial.shape:
        raise InputError(
            f"images has shape {tuple(images.shape)}, but adversarial has shape {tuple(adversarial.shape)}. "
            "Pass one adversarial image of the same size per clean image."
        )


def check_perturbation_bound(threat: Threat, adversarial: Tensor, clean: Tensor, image_names: Sequence[object]) -> None:
    """Raise `InputError`, listing `image_names` and norms, if a perturbation exceeds `threat.eps`."""
    violation_indices = threat.find_violations(adversarial, clean).nonzero().flatten().tolist()
    if not violation_indices:
        return
    norms = threat.compute_norm(adversarial - clean).flatten()
    violations = [f"{image_names[index]} ({format_size(float(norms[index]))})" for index in violation_indices]
    raise InputError(
        f"These images exceed the {threat.get_name()} perturbation bound of {format_size(threat.eps)}: "
        f"{format_names(violations)}. Check eps, and that the clean images are exactly the attack's inputs: "
        "after any resizing (see --resize), and without later JPEG compression."
    )
