"""The estimator of DeCoWA: thin-plate spline warps that are adjusted to lower the loss."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.estimators.estimator import Gradient
from advtransfer.attacks.estimators.neighborhoods import Neighbourhood
from advtransfer.attacks.views.resampling import make_centered_coordinates, resample_images
from advtransfer.core.parts import register_part
from advtransfer.core.tensors import copy_to_device


@register_part("gentle-warps")
class ConstrainedWarping(Neighbourhood):
    """The mean gradient over elastic warps, each adjusted by a descent step of size `rho` to keep content (DeCoWA).

    Args:
        mesh: The number of control points per side.
        reach: The maximum initial displacement of an interior control point, in units of half the image side.
        rho: The learning rate of the descent step on the displacements.
    """

    calls_per_sample = 2
    mesh: int = Field(3, ge=3, le=16)
    reach: NonNegativeFloat = 1.0
    rho: NonNegativeFloat = 0.01

    def estimate(self, gradient: Gradient, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        mean = torch.zeros_like(images)
        for _, points, sample_context in self.iter_sample_batches(images, context):
            uniforms = sample_context.draws.fold_in("warp").uniform(2 * (self.mesh - 2) ** 2).view(len(points), 2, -1)
            displacements = copy_to_device(points, self.reach * (2 * uniforms - 1)).requires_grad_()
            warped = self._warp_images(points, displacements)
            warped_gradient = gradient(warped.detach(), sample_context)
            (displacement_gradient,) = torch.autograd.grad(warped, displacements, warped_gradient)

            adjusted_displacements = displacements.detach() - self.rho * displacement_gradient
            warped = self._warp_images(points.requires_grad_(), adjusted_displacements)
            warped_gradient = gradient(warped.detach(), sample_context.derive_context("adjusted"))
            (image_gradient,) = torch.autograd.grad(warped, points, warped_gradient)
            mean += self.compute_partial_mean(image_gradient, images)
        return mean, state

    def _warp_images(self, batch: Tensor, displacements: Tensor) -> Tensor:
        """Warp the (R, C, H, W) `batch` by the (R, 2, interior points) `displacements` in y and x."""
        height, width = batch.shape[2:]
        basis = copy_to_device(batch, _compute_spline_basis(self.mesh, height, width))
        offset_y, offset_x = (displacements @ basis).view(-1, 2, height, width).unbind(1)
        y = make_centered_coordinates(height, batch)[:, None] + offset_y * height / 2
        x = make_centered_coordinates(width, batch) + offset_x * width / 2
        return resample_images(batch, y, x)


@lru_cache(1)
def _compute_spline_basis(mesh: int, height: int, width: int) -> Tensor:
    """Return the weight of each interior control point on each pixel, shape (interior points, H * W)."""
    from scipy.interpolate import RBFInterpolator  # slow to import, and only DeCoWA needs it

    control_points = _make_grid(mesh, mesh)
    interior_basis = np.eye(len(control_points))[:, (abs(control_points) < 1).all(1)]
    interpolator = RBFInterpolator(control_points, interior_basis, kernel="thin_plate_spline")
    return torch.from_numpy(interpolator(_make_grid(height, width)).T)


def _make_grid(height: int, width: int) -> NDArray[np.float64]:
    """Return the (y, x) coordinates in [-1, 1] of a regular grid, shape (height * width, 2)."""
    axes = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    return np.stack(axes, -1).reshape(-1, 2)
