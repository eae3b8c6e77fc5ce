"""CUDA graph capture and replay. An FX trace mocks a graph on the CPU."""

import gc
import logging
import random
from contextlib import nullcontext

import pytest
import torch
from nets import WrappedModule, make_hybrid_net, make_noise_images, make_small_net
from torch.fx.experimental.proxy_tensor import make_fx

import advtransfer as at
from advtransfer.engine.backends import cuda_graphs
from advtransfer.engine.backends.optimize import OPTIMIZE_VARIABLE
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.tracing.hooks import HookPlan

# The last four calls replay a graph, if the capture succeeds.
CALL_COUNT, REPLAYED_CALL_COUNT = cuda_graphs._CALLS_BEFORE_CAPTURE + 3, 4


@pytest.fixture(autouse=True)
def default_settings(caplog, monkeypatch):
    caplog.set_level(logging.INFO, logger="advtransfer.engine")
    monkeypatch.delenv(OPTIMIZE_VARIABLE, raising=False)


@pytest.fixture
def mock_capture(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_forbid_synchronization", nullcontext)
    monkeypatch.setattr(
        cuda_graphs, "_capture_graph", lambda model, batch: make_fx(model, _error_on_data_dependent_ops=False)(batch)
    )


@pytest.fixture
def replay_log(monkeypatch):
    """A list that gets one item per replay of a real CUDA graph."""
    if not torch.cuda.is_available():
        pytest.skip("CUDA is not available")
    graph_ids = []
    replay_graph = torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        graph_ids.append(id(graph))
        replay_graph(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    return graph_ids


def is_replayed_by_cache(model, max_row_count=4):
    """Call `model` through a graph cache, check every output, and return whether the last call was a replay."""
    eager_batches = []

    def run_eagerly(batch):
        eager_batches.append(batch)
        return model(batch)

    cache = cuda_graphs.CudaGraphCache(run_eagerly, "net (fp32)", max_row_count)
    for batch in make_noise_images(2 * CALL_COUNT).view(CALL_COUNT, 2, -1):
        eager_batches.clear()
        torch.testing.assert_close(cache(batch.requires_grad_()), model(batch), atol=2e-3, rtol=0)
    return not eager_batches


def run_cuda_passes(module, precision="fp32", tolerance=1e-3):
    """Run CALL_COUNT passes on CUDA with different inputs, compare each with the CPU, and return the variant."""
    model = at.Model(module, name="net", mean=0.5, std=0.2)
    engine = GradientEngine([model], (3, 12, 12), precision, "cuda")
    batches = [make_noise_images(5, seed) for seed in range(CALL_COUNT)]
    logit_gradients = torch.randn(CALL_COUNT, 5, 4, generator=torch.Generator().manual_seed(0))
    results = []
    with engine.activate():
        for batch, logit_gradient in zip(batches, logit_gradients, strict=True):
            logits, pullback = engine.surrogates[0].forward(batch.cuda(), HookPlan())
            results.append((logits, pullback(logit_gradient.cuda())))
    # Comparing afterward also detects results that a later replay has overwritten.
    for batch, logit_gradient, (logits, gradient) in zip(batches, logit_gradients, results, strict=True):
        expected_logits = model(batch.requires_grad_())
        (expected_gradient,) = torch.autograd.grad(expected_logits, batch, logit_gradient)
        assert (logits.cpu() - expected_logits).norm() <= tolerance * expected_logits.norm()
        assert (gradient.cpu() - expected_gradient).norm() <= tolerance * expected_gradient.norm()
    return engine.variants["net"]


@pytest.mark.filterwarnings("ignore")
def test_cache_replays_deterministic_model(mock_capture, caplog):
    assert is_replayed_by_cache(torch.sin)
    assert caplog.messages == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda batch: batch.sin() * (1 + 1e-3 * random.random()), "draws random numbers"),
        (lambda batch: batch.sin() + 1e-3 * torch.rand(1), "draws random numbers"),
        (lambda batch: batch.sin() * float(batch.detach().max()), "of the replay exceeds tolerance"),
    ],
    ids=["python-rng", "torch-rng", "input-dependent-constant"],
)
def test_cache_rejects_and_logs_model_that_replay_cannot_reproduce(model, reason, mock_capture, caplog):
    assert not is_replayed_by_cache(model)
    (record,) = caplog.records
    assert record.levelno == logging.INFO
    assert record.message.startswith("net (fp32): rejected CUDA graph capture for batch size 2: ")
    assert reason in record.message


def test_cache_rejects_and_logs_capture_above_row_limit(mock_capture, caplog):
    assert not is_replayed_by_cache(torch.sin, max_row_count=1)
    (message,) = caplog.messages
    assert message.endswith("graphs already hold 0 of 1 rows")


@pytest.mark.parametrize(
    ("make_module", "precision", "tolerance"),
    [
        (make_small_net, "fp32", 1e-3),
        (make_small_net, "bf16", 0.1),
        (make_small_net, "fp16", 0.02),
        (make_hybrid_net, "fp32", 0.02),  # rounding can change a ReLU's sign or a max-pool's index
    ],
)
def test_cuda_replays_match_cpu_logits_and_gradients(make_module, precision, tolerance, replay_log, caplog):
    variant = run_cuda_passes(make_module(0), precision, tolerance)
    assert variant == f"{precision}+folded-batch-norm+channels-last+cuda-graphs"
    assert caplog.messages == []
    # Each call replays a forward and a backward graph, and so does the validation.
    assert len(replay_log) == 2 * (REPLAYED_CALL_COUNT + 1)
    assert gc.isenabled() and torch.cuda.get_sync_debug_mode() == 0
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.parametrize(
    ("preprocess", "reason"),
    [
        (lambda images: images + 0 * images.detach().max().item(), "synchroniz"),
        (lambda images: images + 0 * torch.rand_like(images), "draws random numbers"),
    ],
    ids=["synchronizing", "cuda-rng"],
)
def test_uncapturable_model_runs_eagerly_on_cuda(preprocess, reason, replay_log, caplog):
    run_cuda_passes(WrappedModule(make_small_net(0), before=preprocess))
    assert replay_log == []
    (message,) = caplog.messages
    assert "rejected CUDA graph capture" in message and reason in message
    assert torch.cuda.get_sync_debug_mode() == 0


def test_model_with_module_hook_is_not_captured_on_cuda(replay_log):
    module = make_small_net(0)
    module.register_forward_hook(lambda module, inputs, output: None)
    assert run_cuda_passes(module) == "fp32+folded-batch-norm+channels-last"
    assert replay_log == []


def test_disabled_optimization_captures_no_graph_on_cuda(replay_log, monkeypatch):
    monkeypatch.setenv(OPTIMIZE_VARIABLE, "0")
    assert run_cuda_passes(make_small_net(0)) == "fp32"
    assert replay_log == []


def test_ensemble_attack_with_cuda_graphs_matches_cpu(replay_log):
    modules, images, labels = [make_small_net(0), make_hybrid_net(0)], make_noise_images(5), [0, 1, 2, 3, 0]
    attack = at.attack("mi-fgsm:steps=20", precision="fp32")
    actual = attack(modules, images, labels, device="cuda")
    assert len(set(replay_log)) == 2 * len(modules)
    expected = attack(modules, images, labels, device="cpu")
    assert ((actual - expected).abs() < 1e-4).float().mean() > 0.95
