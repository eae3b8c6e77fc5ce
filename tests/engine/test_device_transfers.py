"""Attack steps never synchronize the host with the device. The meta device mocks a GPU where there is none."""

import copy
from dataclasses import replace

import pytest
import torch
from attack_cases import IMAGES, LABELS, STEPWISE_SPECS, make_surrogates
from torch.overrides import TorchFunctionMode

import advtransfer as at
from advtransfer.attacks import Context, RandomStreams
from advtransfer.attacks.loop import run_projected_steps
from advtransfer.engine.backends import cuda_graphs
from advtransfer.engine.gradients import GradientEngine, PassCounter
from advtransfer.engine.tracing.profiling import find_tensors

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


class BlockingTransferDetector(TorchFunctionMode):
    """Raises on a blocking copy from the host to the meta device. A copy in the other direction raises by itself."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if any(tensor.is_meta for tensor in find_tensors([result, args[:1]])):
            has_host_input = any(tensor.is_cpu and tensor.ndim for tensor in find_tensors([args, kwargs]))
            assert not has_host_input or kwargs.get("non_blocking"), func
            assert func.__name__ not in ("tensor", "new_tensor", "as_tensor"), func
        return result


def make_engine(spec, precision, device):
    models = [at.Model(module, mean=0.5, std=0.2) for module in make_surrogates(spec)[:2]]
    return GradientEngine(models, IMAGES.shape[1:], precision, device)


def run_step_in_context(spec, engine, device, step_context):
    """Run one warmup step, which copies constants to `device`, then one inside `step_context`. Return its images."""
    attack, clean = at.attack(spec), IMAGES.to(device)
    image_count, model_count = len(clean), len(engine.surrogates)
    context = Context(
        engine=engine,
        pass_counter=PassCounter(image_count, model_count, clean.device),
        threat=attack.threat,
        clean=clean,
        classes=LABELS.to(device),
        targeted=False,
        model_mask=torch.ones(image_count, model_count, dtype=torch.bool),
        step_size=attack.absolute_step_size,
        draws=RandomStreams.from_image_ids(0, range(image_count)),
        source_image_indices=torch.arange(image_count),
    )
    initial_models = [surrogate.model for surrogate in engine.surrogates]
    with engine.activate():
        context = attack.method.prepare(context)
        images, state = run_projected_steps(attack.method.move, clean, {}, 1, context)
        with step_context:
            images, _ = run_projected_steps(attack.method.move, images, state, 1, context)
    # The engine would handle a detected transfer inside a surrogate by falling back to another variant.
    assert [surrogate.model for surrogate in engine.surrogates] == initial_models
    return images


@pytest.mark.parametrize("spec", STEPWISE_SPECS)
def test_attack_step_makes_no_blocking_transfer_on_meta_device(spec, monkeypatch):
    monkeypatch.setattr(RandomStreams, "_sample_noise", lambda self, batch, distribution: torch.empty_like(batch))
    engine = make_engine(spec, torch.float64, "cpu")
    for surrogate in engine.surrogates:
        meta_model = copy.deepcopy(surrogate.model).to("meta", torch.float32)
        surrogate._optimized.instance = replace(surrogate._optimized.instance, model=meta_model)
    assert run_step_in_context(spec, engine, "meta", BlockingTransferDetector()).is_meta


@pytest.mark.parametrize(
    "run_transfer",
    [
        lambda batch: torch.ones(2).to(batch),
        lambda batch: batch[torch.tensor([0])],
        lambda batch: batch.new_tensor([1]),
    ],
    ids=["to", "index", "new_tensor"],
)
def test_detector_raises_on_blocking_transfer(run_transfer):
    batch = torch.empty(2, device="meta")
    with pytest.raises(AssertionError), BlockingTransferDetector():
        run_transfer(batch)


@requires_cuda
@pytest.mark.parametrize("spec", STEPWISE_SPECS)
def test_attack_step_does_not_synchronize_on_cuda(spec, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_CALLS_BEFORE_CAPTURE", 10**6)  # a capture synchronizes, once per graph
    images = run_step_in_context(spec, make_engine(spec, "fp32", "cuda"), "cuda", cuda_graphs._forbid_synchronization())
    assert images.is_cuda and images.isfinite().all()
