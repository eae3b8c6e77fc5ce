"""Defenses that aggregate the victim's outputs over several random transformations."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from scipy.special import bdtrc
from torch import Tensor

from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import Count, PixelSize
from advtransfer.defenses.transforms import Defense, GaussianNoise, Jpeg, VictimFunction


@register_part("smoothing")
class Smoothing(Defense):
    """Randomized smoothing (Cohen et al., 2019): a majority vote under Gaussian noise, with abstention.

    Args:
        sigma: The standard deviation of the noise.
        samples: The number of votes per image.
        alpha: The significance level of the binomial test between the two most frequent classes. It bounds the
            probability of a prediction that differs from the one with infinitely many samples.
    """

    sigma: PixelSize = 0.25
    samples: Count = 100
    alpha: float = Field(0.001, gt=0, le=1)

    @model_validator(mode="after")
    def _validate_sample_count(self) -> Self:
        if 2 * 0.5**self.samples > self.alpha:
            raise InputError(
                f"With samples={self.samples} and alpha={self.alpha}, smoothing always abstains. Increase either."
            )
        return self

    @property
    def victim_call_count(self) -> int:
        return self.samples

    def sample_victim_input(self, images: Tensor, rng: RandomStreams) -> Tensor:
        return images + self.sigma * rng.normal_like(images)

    def compute_logits(self, victim: VictimFunction, images: Tensor, rng: RandomStreams) -> Tensor:
        votes = torch.tensor(0.0)
        for sample_index in range(self.samples):
            logits = victim(self.sample_victim_input(images, rng.fold_in(sample_index)))
            # The last term makes a row's votes NaN if its logits are not finite.
            votes = votes + F.one_hot(logits.argmax(1), logits.shape[1]) + 0 * logits.amax(1, keepdim=True)
        top_count, runner_up_count = votes.nan_to_num().topk(2).values.long().T.numpy()
        p_values = 2 * bdtrc(top_count - 1, top_count + runner_up_count, 0.5)
        should_abstain = torch.from_numpy(p_values > self.alpha) & votes.isfinite().all(1)
        return (votes / self.samples).log().masked_fill(should_abstain[:, None], -torch.inf)


@register_part("nips-r3")
class NipsR3(Defense):
    """The rank-3 defense of NIPS 2017, with one victim for all members: weighted logits over six mild distortions."""

    @property
    def victim_call_count(self) -> int:
        return 5

    def compute_logits(self, victim: VictimFunction, images: Tensor, rng: RandomStreams) -> Tensor:
        compressed = Jpeg(quality=50).apply(images, rng)
        noisy = GaussianNoise(sigma=2 / 255).apply(images, rng.fold_in("noise"))
        sheared = _apply_random_affine(
            images, rng.fold_in(0), degrees=(1.4, 1.4), scale=(0.95, 0.95), shear_degrees=1.4, translation=0.02
        )
        weighted_inputs = (
            (0.7, sheared),
            (0.2, compressed),  # two of the six members have this input
            (0.2, _apply_random_affine(noisy, rng.fold_in(1), degrees=(2, 3), scale=(1.05, 1.1))),
            (0.1, _apply_random_affine(compressed, rng.fold_in(2), degrees=(2, 3), scale=(1.1, 1.1))),
            (0.05, _apply_random_affine(compressed, rng.fold_in(3), degrees=(2, 3), scale=(1.1, 1.1))),
        )
        total_weight = sum(weight for weight, _ in weighted_inputs)
        return torch.stack([weight * victim(batch) for weight, batch in weighted_inputs]).sum(0) / total_weight


def _apply_random_affine(
    images: Tensor,
    rng: RandomStreams,
    degrees: tuple[float, float],
    scale: tuple[float, float],
    shear_degrees: float = 0,
    translation: float = 0,
) -> Tensor:
    """Apply one random affine transformation per image, with reflection padding.

    The angle and the scale are sampled from the ranges `degrees` and `scale`. The rotation, the shear and the
    translation (a fraction of the side) have random signs.
    """
    uniforms = rng.uniform(6).T
    angle_fraction, scale_fraction = uniforms[:2]
    angle_sign, shear_sign, x_sign, y_sign = (uniforms[2:] - 0.5).sign()
    angle = angle_sign * torch.deg2rad(degrees[0] + angle_fraction * (degrees[1] - degrees[0]))
    sheared_angle = angle + torch.deg2rad(shear_sign * shear_degrees)
    factor = scale[0] + scale_fraction * (scale[1] - scale[0])
    x_row = torch.stack([angle.cos() / factor, -sheared_angle.sin() / factor, 2 * translation * x_sign], 1)
    y_row = torch.stack([angle.sin() / factor, sheared_angle.cos() / factor, 2 * translation * y_sign], 1)
    grid = F.affine_grid(torch.stack([x_row, y_row], 1).to(images), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
