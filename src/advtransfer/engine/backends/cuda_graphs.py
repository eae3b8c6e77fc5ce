"""CUDA graphs for small batches, whose kernels take longer to launch than to run."""

import gc
import logging
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from advtransfer.core.errors import get_first_line

logger = logging.getLogger(__name__)

type ModelFunction = Callable[[Tensor], Tensor]

# Capture and validation cost several calls, which a ten-step attack would not amortize.
_CALLS_BEFORE_CAPTURE = 12
# Relative L2 error: well above the noise of atomic additions in bf16, and far below the error of a stale buffer.
_REPLAY_TOLERANCE = 0.05


class CudaGraphCache:
    """Calls a frozen model, replaying a CUDA graph for each batch size that recurs.

    A graph has one set of buffers, so the backward pass of a call must run before the next call with that batch size.

    Args:
        model: Maps a batch to (N, classes) logits.
        description: The model's name and variant, for log messages.
        max_row_count: The limit on the sum of all captured batch sizes, since each graph holds its activations' memory.
    """

    def __init__(self, model: ModelFunction, description: str, max_row_count: int) -> None:
        self._model = model
        self._description = description
        self._max_row_count = max_row_count
        self._call_counts: Counter[int] = Counter()
        self._graphs: dict[int, ModelFunction] = {}

    def __call__(self, batch: Tensor) -> Tensor:
        batch_size = len(batch)
        self._call_counts[batch_size] += 1
        if self._call_counts[batch_size] == _CALLS_BEFORE_CAPTURE:
            self._add_graph(batch.detach())
        # The next replay overwrites the graph's output buffer.
        return self._graphs.get(batch_size, self._model)(batch).clone()

    def _add_graph(self, batch: Tensor) -> None:
        """Cache a graph for the size of `batch`, or log why that size keeps running eagerly."""
        captured_row_count = sum(self._graphs.keys())
        if captured_row_count + len(batch) > self._max_row_count:
            self._log_rejection(batch, f"graphs already hold {captured_row_count} of {self._max_row_count} rows")
            return
        try:
            self._graphs[len(batch)] = _capture_validated_graph(self._model, batch)
        except RuntimeError as error:
            self._log_rejection(batch, get_first_line(error))

    def _log_rejection(self, batch: Tensor, reason: str) -> None:
        logger.info("%s: rejected CUDA graph capture for batch size %d: %s", self._description, len(batch), reason)


def _capture_validated_graph(model: ModelFunction, batch: Tensor) -> ModelFunction:
    """Return a graph of `model` that reproduces its logits and gradient on `batch`, or raise RuntimeError."""
    rng_states = _serialize_rng_states(batch.device)
    # A model that synchronizes with the host cannot be captured, and a failed capture is hard to recover from.
    with _forbid_synchronization():
        expected_outputs = _compute_logits_and_gradient(model, batch)
    if rng_states != _serialize_rng_states(batch.device):
        raise RuntimeError("the model draws random numbers, which a graph would repeat")
    # Capturing on other values than `batch` exposes a graph that has baked in its input.
    graph = _capture_graph(model, torch.full_like(batch, 0.5).requires_grad_())
    for name, actual in _compute_logits_and_gradient(graph, batch).items():
        error = float((actual - expected_outputs[name]).norm())
        tolerance = _REPLAY_TOLERANCE * float(expected_outputs[name].norm())
        if not error <= tolerance:  # also true for NaN
            raise RuntimeError(f"{name} error {error:.3g} of the replay exceeds tolerance {tolerance:.3g}")
    return graph


def _capture_graph(model: ModelFunction, sample_batch: Tensor) -> ModelFunction:
    device = sample_batch.device
    # If a capture fails, PyTorch can leave its capture stream current. The stream context restores the caller's.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream(device)),
        _disable_garbage_collection(),
        warnings.catch_warnings(),
    ):
        # Some PyTorch versions warn about their own use of different streams for warmup and capture.
        warnings.filterwarnings("ignore", message="The AccumulateGrad node's stream")
        # Given a module instead of a function, PyTorch would replace its `forward` for all batch sizes.
        return torch.cuda.make_graphed_callables(lambda batch: model(batch), (sample_batch,), num_warmup_iters=2)  # type: ignore[return-value]


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Pause the cyclic garbage collector. Destroying an unreachable CUDA graph invalidates a running capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make every operation that synchronizes the host with the GPU raise RuntimeError."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    # PyTorch warns that this mode does not detect all synchronizing operations.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _compute_logits_and_gradient(model: ModelFunction, batch: Tensor) -> dict[str, Tensor]:
    """Return copies of the logits and of the first logit's gradient with respect to `batch`."""
    batch = batch.clone().requires_grad_()
    logits = model(batch)
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), batch)
    return {"logit": logits.detach().clone(), "gradient": gradient.clone()}


def _serialize_rng_states(device: torch.device) -> bytes:
    torch_states = [torch.get_rng_state().tolist()]
    if device.type == "cuda":
        torch_states.append(torch.cuda.get_rng_state(device).tolist())
    return pickle.dumps([random.getstate(), np.random.get_state(), torch_states])
