"""The starting points and candidates of Square Attack under each norm. All are on the 8-bit grid and within eps."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache

import torch
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.threats import L2, Linf, Threat
from advtransfer.core.errors import InputError
from advtransfer.core.sizes import MAX_LEVEL
from advtransfer.core.tensors import copy_to_device

# Under L2: the number of tiles along the shorter side of the starting point, and the smallest side of a square.
_TILE_COUNT = 5
_MIN_L2_SIDE = 3
_MIN_NORM = 1e-12
# Its multiples modulo 1 are evenly spread over [0, 1).
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class SquareSampler(ABC):
    """The sampling distribution of Square Attack under one norm."""

    @abstractmethod
    def count_draws(self, channel_count: int) -> int:
        """Return how many uniform numbers one candidate takes."""

    @abstractmethod
    def create_state(self, context: Context) -> State:
        """Return the tensors, with one row per image, that the other methods read from the state."""

    @abstractmethod
    def sample_start(self, state: State, context: Context) -> Tensor:
        """Return the (N, C, H, W) starting points."""

    @abstractmethod
    def sample_candidate(self, state: State, area: float, draws: Tensor, context: Context) -> Tensor:
        """Return the state's "best_images" with one square changed in each.

        Args:
            state: The state of the search.
            area: The fraction of the image that the square covers.
            draws: Uniform numbers in [0, 1), shape (N, `count_draws`).
            context: The context of the N images.
        """


class LinfSampler(SquareSampler):
    """Starts from vertical stripes, and sets each channel of a square to its lower or upper bound."""

    def count_draws(self, channel_count: int) -> int:
        return 2 + channel_count

    def create_state(self, context: Context) -> State:
        threat, clean = context.threat, context.clean
        offsets = {"lower_bounds": -threat.eps, "upper_bounds": threat.eps}
        return {key: threat.round_to_levels((clean + offset).clamp_(0, 1), clean) for key, offset in offsets.items()}

    def sample_start(self, state: State, context: Context) -> Tensor:
        _, channel_count, _, width = context.clean.shape
        is_upper = context.draws.uniform(channel_count * width).view(-1, channel_count, 1, width) < 0.5
        return state["upper_bounds"].where(copy_to_device(context.clean, is_upper), state["lower_bounds"])

    def sample_candidate(self, state: State, area: float, draws: Tensor, context: Context) -> Tensor:
        images = state["best_images"]
        indices = _locate_windows(images, _fit_window(images, max(_compute_side(images, area), 1)), draws[:, :2])
        lower, upper, current = (
            state[key].flatten(2).gather(2, indices) for key in ("lower_bounds", "upper_bounds", "best_images")
        )
        is_upper = draws[:, 2:, None] < 0.5
        # A candidate that equals the current point would waste a query, so its signs are inverted.
        is_upper = is_upper ^ (upper.where(is_upper, lower) == current).all((1, 2), keepdim=True)
        return images.flatten(2).scatter(2, indices, upper.where(is_upper, lower)).view_as(images)


class L2Sampler(SquareSampler):
    """Starts from tiles of two opposite peaks, and moves the perturbation of one square into another.

    Perturbations are in 8-bit levels and have shape (N, C, pixels). Their energy is their squared norm.
    """

    def count_draws(self, channel_count: int) -> int:
        return 6 + channel_count

    def create_state(self, context: Context) -> State:
        return {"clean_levels": context.clean.flatten(2) * MAX_LEVEL}

    def sample_start(self, state: State, context: Context) -> Tensor:
        clean, clean_levels = context.clean, state["clean_levels"]
        image_count, channel_count, height, width = clean.shape
        side = max(min(height, width) // _TILE_COUNT, 1)
        grid_shape = height // side, width // side
        draws = context.draws.uniform((1 + channel_count) * math.prod(grid_shape))
        is_set = copy_to_device(clean, draws.view(image_count, -1, *grid_shape) < 0.5)
        patterns = _make_patterns(side, side, clean.dtype, clean.device).view(2, side, side)
        tiles = patterns[is_set[:, :1].long()] * (2 * is_set[:, 1:, :, :, None, None] - 1)
        tiles = tiles.transpose(3, 4).flatten(4).flatten(2, 3)
        top, left = height % side // 2, width % side // 2
        direction = torch.zeros_like(clean)
        direction[:, :, top : top + tiles.shape[2], left : left + tiles.shape[3]] = tiles

        max_energy = (context.threat.eps * MAX_LEVEL) ** 2
        free_energy = (max_energy - _compute_energy(clean_levels.round() - clean_levels).sum(1, True)).clamp_(min=0)
        perturbation = _normalize(direction.view(image_count, 1, -1)) * free_energy.sqrt()
        dither_offsets = copy_to_device(clean, context.draws.uniform(1))
        levels = _round_within_energy(perturbation.view_as(clean_levels), clean_levels, max_energy, dither_offsets)
        return levels.view_as(clean) / MAX_LEVEL

    def sample_candidate(self, state: State, area: float, draws: Tensor, context: Context) -> Tensor:
        images, clean_levels = state["best_images"], state["clean_levels"]
        window_shape = _fit_window(images, max(_compute_side(images, area), _MIN_L2_SIDE) | 1)
        indices = _locate_windows(images, window_shape, draws[:, :2])
        source_indices = _locate_windows(images, window_shape, draws[:, 2:4])
        clean_window = clean_levels.gather(2, indices)
        levels = images.flatten(2) * MAX_LEVEL
        energy = _compute_energy(levels - clean_levels)
        direction = _normalize(levels.gather(2, indices) - clean_window)

        # Each channel's energy in both squares goes to the first square, with an equal share of the unused energy.
        levels.scatter_(2, source_indices, clean_levels.gather(2, source_indices).round_())
        levels.scatter_(2, indices, clean_window.round())
        unused_energy = (context.threat.eps * MAX_LEVEL) ** 2 - energy.sum(1, True)
        free_energy = energy - _compute_energy(levels - clean_levels) + unused_energy / images.shape[1]
        max_energy = (free_energy + _compute_energy(clean_window.round() - clean_window)).sum(1, True)

        patterns = _make_patterns(*window_shape, images.dtype, images.device)[(draws[:, 4:5] < 0.5).long()]
        direction = _normalize(direction + patterns.where(draws[:, 6:, None] < 0.5, -patterns))
        perturbation = direction * free_energy.clamp_(min=0).sqrt_()
        levels.scatter_(2, indices, _round_within_energy(perturbation, clean_window, max_energy, draws[:, 5:6]))
        return levels.round_().div_(MAX_LEVEL).view_as(images)


def select_sampler(threat: Threat) -> SquareSampler:
    """Return the sampler for the norm of `threat`, or raise `InputError` if there is none."""
    if isinstance(threat, Linf):
        return LinfSampler()
    if isinstance(threat, L2):
        return L2Sampler()
    raise InputError(f"Square Attack supports the norms linf and l2, got '{threat.get_name()}'.")


def _compute_side(images: Tensor, area: float) -> int:
    return round(math.sqrt(area * images.shape[2] * images.shape[3]))


def _fit_window(images: Tensor, side: int) -> tuple[int, int]:
    """Return the height and width of a square of `side` pixels, cropped to the size of `images`."""
    return min(side, images.shape[2]), min(side, images.shape[3])


def _locate_windows(images: Tensor, window_shape: tuple[int, int], draws: Tensor) -> Tensor:
    """Return the (N, C, window pixels) indices into `images.flatten(2)` of the windows that (N, 2) `draws` select."""
    image_count, channel_count, height, width = images.shape
    position_counts, offsets = _make_window_geometry(height, width, *window_shape, images.device)
    top, left = (draws * position_counts).long().unbind(1)
    return (left.add(top, alpha=width).view(image_count, 1, 1) + offsets).expand(-1, channel_count, -1)


@lru_cache(maxsize=32)
def _make_window_geometry(
    height: int, width: int, window_height: int, window_width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the numbers of vertical and horizontal positions of a window, and the flat offsets of its pixels."""
    position_counts = torch.tensor([height - window_height + 1, width - window_width + 1])
    offsets = torch.arange(window_height)[:, None] * width + torch.arange(window_width)
    return position_counts.to(device), offsets.flatten().to(device)


@lru_cache(maxsize=32)
def _make_patterns(height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return two opposite peaks, one above the other and side by side: shape (2, height * width), each of norm 1."""

    def stack_peaks(row_count: int, column_count: int) -> Tensor:
        upper_count = row_count // 2
        return torch.cat([_make_peak(upper_count, column_count), -_make_peak(row_count - upper_count, column_count)])

    patterns = torch.stack([stack_peaks(height, width), stack_peaks(width, height).T])
    return _normalize(patterns.flatten(1)).to(device, dtype)


def _make_peak(height: int, width: int) -> Tensor:
    """Return a (height, width) sum of concentric squares of norm 1, in which the k-th smallest has weight 1 / k^2."""
    row_distances, column_distances = ((torch.arange(size) - size // 2).abs() for size in (height, width))
    weights = torch.arange(max(height, width) // 2 + 1, 0, -1, dtype=torch.float64) ** -2
    peak = weights.cumsum(0).flip(0)[torch.maximum(row_distances[:, None], column_distances)]
    return _normalize(peak.flatten()).view(height, width)


def _round_within_energy(
    perturbation: Tensor, clean_levels: Tensor, max_energy: Tensor | float, dither_offsets: Tensor
) -> Tensor:
    """Return integer levels in [0, 255] near `clean_levels + perturbation`, whose energy is at most `max_energy`.

    Each value rounds away from the clean value with the probability that preserves its expected energy, so that a
    perturbation of many small values does not vanish.

    Args:
        perturbation: Shape (N, C, pixels). Its energy plus that of rounding `clean_levels` is at most `max_energy`.
        clean_levels: The clean values, in the same shape.
        max_energy: The bound of each image, shape (N, 1, 1).
        dither_offsets: One uniform number per image, shape (N, 1).
    """
    clean_levels = clean_levels.flatten(1)[:, None]
    exact = (clean_levels + perturbation.view_as(clean_levels)).clamp_(0, MAX_LEVEL)
    floor, ceiling = exact.floor(), exact.ceil()
    is_floor_nearer = (floor + ceiling >= 2 * clean_levels).to(exact)
    near, far = ceiling.lerp(floor, is_floor_nearer), floor.lerp(ceiling, is_floor_nearer)
    near_energies = (near - clean_levels).square_()
    costs = (far - clean_levels).square_().sub_(near_energies)
    thresholds = (_make_dither(exact.shape[2], exact.dtype, exact.device) + dither_offsets[:, None].to(exact)).frac_()
    is_far = (exact - clean_levels).square_().sub_(near_energies) > thresholds.mul_(costs)
    is_far &= costs.mul_(is_far).cumsum(2) <= max_energy - near_energies.sum(2, True)
    return near.lerp_(far, is_far.to(exact)).view_as(perturbation)


@lru_cache(maxsize=32)
def _make_dither(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(length, dtype=torch.float64) * _GOLDEN_RATIO).frac_().to(device, dtype)


def _compute_energy(perturbation: Tensor) -> Tensor:
    return perturbation.square().sum(-1, keepdim=True)


def _normalize(values: Tensor) -> Tensor:
    return torch.nn.functional.normalize(values, dim=-1, eps=_MIN_NORM)
