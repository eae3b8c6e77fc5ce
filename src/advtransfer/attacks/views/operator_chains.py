"""The view of OPS: uniform noise, then a random chain of simple operators."""

import math
from typing import NamedTuple, Self

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from advtransfer.attacks.context import BatchContext
from advtransfer.attacks.views.resampling import (
    make_centered_coordinates,
    resample_images,
    rotate_coordinates,
    transform_masked_rows,
)
from advtransfer.attacks.views.resizing import resize_and_pad
from advtransfer.attacks.views.view import View
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import Count
from advtransfer.core.tensors import broadcast_per_image, copy_to_device


class _Operator(NamedTuple):
    """The parameters of one operator. The defaults are the identity, and the first five are the rigid transform."""

    flip_y: bool = False
    flip_x: bool = False
    roll_y: bool = False
    roll_x: bool = False
    degrees: float = 0
    intensity_divisor: float = 1
    resize_rate: float = 1


_OPERATORS = [
    _Operator(),
    _Operator(flip_y=True),
    _Operator(flip_x=True),
    _Operator(roll_y=True),
    _Operator(roll_x=True),
    *(_Operator(degrees=degrees) for degrees in (5, -5, 15, -15, 45, -45, 90, -90, 180)),
    *(_Operator(intensity_divisor=divisor) for divisor in range(2, 9)),
    *(_Operator(resize_rate=tenths / 10) for tenths in range(11, 30, 2)),
]
_OPERATOR_TABLE = torch.tensor(_OPERATORS, dtype=torch.float64, device="cpu")
_MIN_CHAIN_LENGTH = 2
_MAX_CHAIN_LENGTH = 4
_RADIUS_COUNT = 6


@register_part("operator-chains")
class OperatorChains(View):
    """Noisy neighbors under random chains of flips, rolls, rotations, intensity scalings and resize-pads (OPS).

    Args:
        neighbors: The number of noise samples.
        operators: The number of operator chains per noise sample.
        radius: The largest of six evenly spaced radii of the uniform noise, in units of eps.
        plain: Whether the untransformed image is an additional view.
    """

    neighbors: Count = 30
    operators: Count = 30
    radius: NonNegativeFloat = 3.0
    plain: bool = True

    @property
    def view_count(self) -> int:
        return self.neighbors * self.operators + int(self.plain)

    def with_view_count(self, max_count: int) -> Self:
        plain = self.plain and max_count > 1
        chain_count = max_count - int(plain)
        target_log_ratio = math.log(self.neighbors / self.operators)

        def compute_ratio_error(neighbor_count: int) -> float:
            return round(abs(math.log(neighbor_count**2 / chain_count) - target_log_ratio), 9)

        divisors = [count for count in range(chain_count, 0, -1) if chain_count % count == 0]
        neighbors = min(divisors, key=compute_ratio_error)
        return self.replace(neighbors=neighbors, operators=chain_count // neighbors, plain=plain)

    def apply(self, batch: Tensor, view_index: Tensor, rng: BatchContext) -> Tensor:
        is_transformed = view_index < self.neighbors * self.operators
        neighbor_rng = rng.get_shared_streams(view_index // self.operators)
        radius_indices = (neighbor_rng.fold_in("radius").uniform(1)[:, 0] * _RADIUS_COUNT).floor()
        radii = (radius_indices + 1) / _RADIUS_COUNT * self.radius
        amplitudes = broadcast_per_image(radii * is_transformed * rng.context.pixel_eps, batch)
        batch = batch.addcmul(neighbor_rng.uniform_like(batch).mul_(2).sub_(1), amplitudes)
        return _apply_random_chains(batch, is_transformed, rng)


def _apply_random_chains(batch: Tensor, is_transformed: Tensor, rng: RandomStreams) -> Tensor:
    length_range = _MAX_CHAIN_LENGTH - _MIN_CHAIN_LENGTH + 1
    chain_lengths = (_MIN_CHAIN_LENGTH + rng.uniform(1)[:, 0] * length_range).floor() * is_transformed
    total_divisors = torch.ones_like(chain_lengths)
    for position in range(_MAX_CHAIN_LENGTH):
        uniforms = rng.fold_in(position).uniform(4)
        # Past the end of its chain, a row gets operator 0, the identity.
        operators = _OPERATOR_TABLE[(uniforms[:, 0] * len(_OPERATOR_TABLE)).long() * (position < chain_lengths)]
        rigid_parameters, divisors, rates = operators[:, :5], operators[:, 5], operators[:, 6]
        is_rigid = rigid_parameters.any(1)
        batch = transform_masked_rows(is_rigid, _apply_rigid_transform, batch, rigid_parameters, uniforms[:, 1])
        batch = transform_masked_rows(rates > 1, resize_and_pad, batch, rates, uniforms[:, 1:])
        total_divisors = total_divisors * divisors
    return batch / broadcast_per_image(total_divisors, batch)


def _apply_rigid_transform(batch: Tensor, parameters: Tensor, roll_fractions: Tensor) -> Tensor:
    """Flip, roll and rotate each row. `parameters` has the first five fields of `_Operator`, shape (R, 5)."""
    flip_y, flip_x, roll_y, roll_x, degrees = copy_to_device(batch, parameters).T[..., None]

    def compute_source_coordinates(size: int, flip: Tensor, roll: Tensor) -> Tensor:
        shift = roll * copy_to_device(batch, (roll_fractions[:, None] * size).floor())
        indices = (torch.arange(size, device=batch.device) - shift.long()) % size
        return make_centered_coordinates(size, batch)[indices] * (1 - 2 * flip)

    y = compute_source_coordinates(batch.shape[2], flip_y, roll_y)
    x = compute_source_coordinates(batch.shape[3], flip_x, roll_x)
    y, x = rotate_coordinates(y[:, :, None], x[:, None], degrees.deg2rad()[..., None])
    return resample_images(batch, y, x, mode="nearest")
