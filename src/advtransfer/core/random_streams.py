"""Random numbers that depend only on the seed, the image id and the position in the attack."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomStreams:
    """One random stream per batch row.

    Each sampling call returns new numbers. A row's numbers are a function of its key and of the number of earlier
    calls on this object, so they do not depend on the batch size or on the other rows. `fold_in` derives independent
    streams, which start anew regardless of earlier calls.

    Attributes:
        keys: The key of each row's stream. Its length is the batch size N.

    Example:
        >>> rng = RandomStreams.from_image_ids(0, ["cat", "dog"])
        >>> rng.fold_in("crop").uniform(3).shape
        torch.Size([2, 3])
    """

    keys: tuple[str, ...]
    _call_counts: Counter[str] = field(default_factory=Counter, init=False, repr=False, compare=False)

    @classmethod
    def from_image_ids(cls, seed: int, ids: Iterable[object]) -> Self:
        """Create one stream per image.

        Args:
            seed: The seed shared by all images.
            ids: The N image ids. Each is converted to a string.

        Returns:
            N streams, in the order of `ids`.
        """
        return cls(tuple(f"{seed}\0{image_id}" for image_id in ids))

    def fold_in(self, *key_components: object) -> "RandomStreams":
        """Derive streams that are independent of these.

        Args:
            *key_components: Values that identify the use, such as a name and a step index. Each is converted to a
                string and appended to every key.

        Returns:
            N streams. Equal `key_components` give equal streams.
        """
        suffix = "".join(f"\0{component}" for component in key_components)
        return RandomStreams(tuple(key + suffix for key in self.keys))

    def fold_in_per_row(self, image_indices: Sequence[int], view_indices: Sequence[int]) -> "RandomStreams":
        """Derive streams for a batch of M views of these images.

        Args:
            image_indices: For each of the M rows, the index of its source stream in `keys`.
            view_indices: For each of the M rows, the value to fold into its source stream.

        Returns:
            M streams.

        Raises:
            ValueError: If `image_indices` and `view_indices` differ in length.
        """
        index_pairs = zip(image_indices, view_indices, strict=True)
        return RandomStreams(
            tuple(f"{self.keys[image_index]}\0{view_index}" for image_index, view_index in index_pairs)
        )

    def uniform(self, count: int) -> Tensor:
        """Sample a few uniform numbers per row, such as the parameters of a transformation.

        Args:
            count: The number of samples per row.

        Returns:
            A float64 CPU tensor of shape (N, count) with values in [0, 1).
        """
        random_bytes = b"".join(_generate_bytes(key, 4 * count) for key in self._advance_keys("parameters"))
        return torch.from_numpy(np.frombuffer(random_bytes, "<u4").reshape(len(self.keys), count) / 2**32)

    def normal_like(self, batch: Tensor) -> Tensor:
        """Sample standard normal noise.

        Args:
            batch: A floating-point tensor of shape (N, ...). Its values are not used.

        Returns:
            A tensor with the shape, dtype and device of `batch`. The values differ between device types.

        Raises:
            ValueError: If `batch` does not have one row per stream.
        """
        return self._sample_noise(batch, Tensor.normal_)

    def uniform_like(self, batch: Tensor) -> Tensor:
        """Sample uniform noise in [0, 1).

        Args:
            batch: A floating-point tensor of shape (N, ...). Its values are not used.

        Returns:
            A tensor with the shape, dtype and device of `batch`. The values differ between device types.

        Raises:
            ValueError: If `batch` does not have one row per stream.
        """
        return self._sample_noise(batch, Tensor.uniform_)

    def _advance_keys(self, generator_name: str) -> tuple[str, ...]:
        """Count one call of a generator, and return the keys for that call."""
        call_index = self._call_counts[generator_name]
        self._call_counts[generator_name] += 1
        return self.fold_in("\0call", call_index).keys if call_index else self.keys

    def _sample_noise(self, batch: Tensor, fill_row: Callable[..., Tensor]) -> Tensor:
        # Sample in float32 for every dtype, so that a float64 run gets the same noise.
        noise = torch.empty(batch.shape, dtype=torch.float32, device=batch.device)
        generator = torch.Generator(batch.device)
        for row, key in zip(noise, self._advance_keys("noise"), strict=True):
            fill_row(row, generator=generator.manual_seed(_derive_seed(key)))
        return noise.to(batch.dtype)


@contextmanager
def fork_global_rng(key: object) -> Iterator[None]:
    """Seed PyTorch's global generators from `str(key)` for third-party code, and restore their state on exit."""
    gpu_indices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    seed = _derive_seed(str(key))
    with torch.random.fork_rng(devices=gpu_indices):
        torch.default_generator.manual_seed(seed)
        for gpu_index in gpu_indices:
            torch.cuda.default_generators[gpu_index].manual_seed(seed)
        yield


def _generate_bytes(key: str, byte_count: int) -> bytes:
    return hashlib.shake_128(key.encode()).digest(byte_count)


def _derive_seed(key: str) -> int:
    return int.from_bytes(_generate_bytes(key, 7), "little")
