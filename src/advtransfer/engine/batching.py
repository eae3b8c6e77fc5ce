"""Batch sizes. They depend on the model and the device, never on a timing."""

import torch

# Limits per micro-batch on the layer outputs and the input pixels. On a CPU, larger batches exceed the cache and are
# no faster. On a GPU, the limit is memory.
_MAX_CPU_ACTIVATION_BYTES = 360_000_000
_MAX_CPU_PIXELS = 16 * 224 * 224
_MAX_CPU_MICRO_BATCH_SIZE = 128
_GPU_BYTES_PER_ACTIVATION = 40
_MAX_GPU_PIXELS = 256 * 224 * 224
_MAX_GPU_MICRO_BATCH_SIZE = 1024
_MAX_IMAGE_BATCH_SIZE = 512
# Peak memory of a pass relative to the outputs of its convolutions and linear layers. It covers the outputs of other
# layers, the gradients and heap fragmentation.
_PEAK_MEMORY_FACTOR = 6


def compute_micro_batch_size(activation_count: int, pixel_count: int, dtype: torch.dtype, device: torch.device) -> int:
    """Return the number of rows per model call, a power of two.

    Args:
        activation_count: `ModelProfile.activation_count` of the model.
        pixel_count: Height times width of one image.
        dtype: The precision that the model runs in.
        device: The device that the model runs on.
    """
    if device.type == "cuda":
        max_activations = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_ACTIVATION
        max_size = min(_MAX_GPU_PIXELS // pixel_count, _MAX_GPU_MICRO_BATCH_SIZE)
    else:
        max_activations = _MAX_CPU_ACTIVATION_BYTES // dtype.itemsize
        max_size = min(_MAX_CPU_PIXELS // pixel_count, _MAX_CPU_MICRO_BATCH_SIZE)
    batch_size = max(min(max_activations // activation_count, max_size), 1)
    return 1 << (batch_size.bit_length() - 1)


def compute_image_batch_size(pixel_count: int, device: torch.device) -> int:
    """Return how many images of `pixel_count` pixels to process together: enough to fill micro-batches."""
    max_pixels = _MAX_GPU_PIXELS if device.type == "cuda" else 4 * _MAX_CPU_PIXELS
    return max(1, min(max_pixels // pixel_count, _MAX_IMAGE_BATCH_SIZE))


def estimate_heap_bytes(activation_count: int, batch_size: int, dtype: torch.dtype, device: torch.device) -> int:
    """Return a generous estimate of the host memory that one model allocates and frees per micro-batch."""
    if device.type != "cpu":
        return 0
    return _PEAK_MEMORY_FACTOR * activation_count * batch_size * dtype.itemsize
