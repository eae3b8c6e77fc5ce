"""The result of an attack, and the per-image failure flags."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from advtransfer.attacks.context import Context
from advtransfer.core.errors import InputError
from advtransfer.core.sizes import MAX_LEVEL

# These values are stored in the "flag" column of results.parquet.
_NON_FINITE_FLAG = "NaN or infinite output"
_ZERO_GRADIENT_FLAG = "zero gradient"
_UNCHANGED_FLAG = "unchanged"
_HINTS = {
    _NON_FINITE_FLAG: "Check the model's weights and normalization. In fp16, try precision fp32.",
    _ZERO_GRADIENT_FLAG: "Check the model's forward method for detach, no_grad, rounding or conversion to NumPy.",
    _UNCHANGED_FLAG: "The perturbation rounds to zero on the 8-bit grid. Increase step_size.",
}


@dataclass(frozen=True)
class AttackResult:
    """Adversarial images with per-image costs and failure flags, as returned by `Attack.run`.

    Attributes:
        images: The adversarial images, shape (N, C, H, W).
        model_passes: The measured pass count per image and surrogate: float64, shape (N, models).
        gradient_magnitude: The largest absolute gradient value, summed over those passes, shape (N, models).
            It is zero if the surrogate gave no gradient, and NaN if a pass or a query was not finite.
        flags: For each image, "" or the cause of failure: "NaN or infinite output", "zero gradient" or "unchanged".
        extensions: How often an audit's gradient attack found that it had not converged, shape (N,); else 0.
        queries: The number of score queries (forward passes without a gradient) per image: float64, shape (N,).
    """

    images: Tensor
    model_passes: Tensor
    gradient_magnitude: Tensor
    flags: list[str]
    queries: Tensor
    extensions: Tensor

    @property
    def passes(self) -> Tensor:
        """The pass count per image over all surrogates: float64, shape (N,)."""
        return self.model_passes.sum(1)

    def raise_if_all_failed(self, model_names: Sequence[str]) -> None:
        """Raise `InputError` if every image is flagged, or a surrogate gave no finite, nonzero gradient.

        Without this check, such a model would be reported as robust.

        Args:
            model_names: The surrogates' names, in the order of the columns of `model_passes`.
        """
        for name, passes, magnitudes in zip(model_names, self.model_passes.T, self.gradient_magnitude.T, strict=True):
            magnitudes = magnitudes[passes > 0]
            if not len(magnitudes) or bool((magnitudes.isfinite() & (magnitudes > 0)).any()):
                continue
            if bool((magnitudes == 0).all()):
                flag, source = _ZERO_GRADIENT_FLAG, name
            else:  # one non-finite ensemble member makes the gradients of all members non-finite
                flag, source = _NON_FINITE_FLAG, " or ".join(model_names)
            raise InputError(f"{source} gives {flag} on every image. {_HINTS[flag]}")
        if self.flags and all(self.flags):
            raise InputError(f"The attack failed on every image: {self.flags[0]}. {_HINTS[self.flags[0]]}")


def compute_flags(context: Context, adversarial: Tensor) -> list[str]:
    """Return the failure flag of each image in `adversarial`, or "" where the attack ran normally."""
    magnitudes = context.pass_counter.gradient_magnitude.sum(1)
    pass_counts = context.pass_counter.passes.sum(1)
    is_changed = (adversarial - context.clean).abs().amax((1, 2, 3)).cpu() > 0.5 / MAX_LEVEL
    # A search on scores alone may find no better point than the clean image. That is a result and not a failure.
    is_changed |= (pass_counts == 0) & (context.pass_counter.queries > 0)
    return list(map(_select_flag, magnitudes.tolist(), pass_counts.tolist(), is_changed.tolist()))


def _select_flag(gradient_magnitude: float, pass_count: float, is_changed: bool) -> str:
    if not math.isfinite(gradient_magnitude):
        return _NON_FINITE_FLAG
    if gradient_magnitude == 0 and pass_count > 0:
        return _ZERO_GRADIENT_FLAG
    return "" if is_changed else _UNCHANGED_FLAG
