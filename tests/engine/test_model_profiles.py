"""Models that are random, keep state, limit the batch size or override `train`."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

import advtransfer as at
from advtransfer.engine.victim import VictimRunner
from advtransfer.evaluation.predictions import compute_victim_logits

SHAPE = (3, 4, 4)
IMAGES = torch.randint(256, (21, *SHAPE), generator=torch.Generator().manual_seed(0)) / 255


class HookedNet(nn.Module):
    """A linear classifier that applies `hook(module, images)` to its input."""

    def __init__(self, hook=lambda module, images: images):
        super().__init__()
        self.linear, self.hook = nn.Linear(48, 3), hook
        self.register_buffer("total", torch.zeros(()))

    def forward(self, images):
        return self.linear(self.hook(self, images).flatten(1))


def compute_logits(module, images=IMAGES, ids=range(21)):
    return compute_victim_logits(VictimRunner([at.Model(module)], SHAPE, "cpu"), None, images, ids)


@pytest.mark.parametrize("sample", [lambda: torch.rand(()), np.random.rand, random.random])
def test_random_victim_is_seeded_by_image_id(sample):
    module = HookedNet(lambda module, images: images + sample())
    logits = compute_logits(module)
    assert torch.equal(compute_logits(module, IMAGES[5:9], range(5, 9)), logits[5:9])
    assert not torch.equal(compute_logits(module, IMAGES[5:9], range(4)), logits[5:9])


def test_stateful_victim_is_rejected_and_unchanged():
    module = HookedNet(lambda module, images: images + module.total.add_(1))
    with pytest.raises(at.InputError, match="keeps state"):
        compute_logits(module)
    assert module.total == 0


def test_victim_that_averages_consecutive_calls_is_rejected_and_unchanged():
    def average_calls(module, images):
        module.history.append(images)
        return torch.stack(module.history).mean(0)

    module = HookedNet(average_calls)
    module.history = []
    with pytest.raises(at.InputError, match="keeps state"):
        compute_logits(module)
    assert module.history == []


def test_buffer_without_effect_on_logits_is_restored():
    module = HookedNet(lambda module, images: images + 0 * module.total.add_(1))
    torch.testing.assert_close(compute_logits(module), module.linear(IMAGES.flatten(1)))
    assert module.total == 0


def test_model_error_is_named_without_size_advice():
    def raise_error(module, images):
        raise ConnectionError("server is down")

    with pytest.raises(at.InputError, match=r"raised ConnectionError: server is down$"):
        compute_logits(HookedNet(raise_error))


def test_train_method_that_starts_job_is_not_called():
    class Trainer(HookedNet):
        def train(self, trainer=None):
            pytest.fail("train was called")

    module = nn.Sequential(Trainer(), nn.Dropout())
    expected = module[0](IMAGES)
    torch.testing.assert_close(compute_logits(module), expected)
    assert not torch.equal(at.attack("fgsm")(module, IMAGES, expected.argmax(1)), IMAGES)


@pytest.mark.filterwarnings("ignore")
def test_int8_victim_is_scored_and_active_observers_are_rejected():
    layers = nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(8, 3)
    module = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    module.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    quantization.prepare_qat(module, inplace=True)(IMAGES)
    with pytest.raises(at.InputError, match="disable_observer"):
        compute_logits(module)
    module = quantization.convert(module.eval())
    assert torch.equal(compute_logits(module), module(IMAGES))


@pytest.mark.parametrize("sizes", [[1], [4], range(1, 6)])
def test_module_with_batch_size_limit_is_scored_and_attacked(sizes):
    def check_batch_size(module, images):
        assert len(images) in sizes
        return images

    reference = HookedNet()
    module = copy.deepcopy(reference)
    module.hook = check_batch_size
    torch.testing.assert_close(compute_logits(module), reference(IMAGES))
    examples = [at.attack("fgsm")(item, IMAGES, [0] * 21, precision="fp32") for item in (module, reference)]
    assert torch.equal(*examples)


@pytest.mark.parametrize("bounds", [{"max": 8}, {"min": 4, "max": 8}, {}])
def test_exported_program_runs_within_batch_size_bounds(bounds, tmp_path):
    module = HookedNet().eval()
    program = torch.export.export(module, (IMAGES[:4],), dynamic_shapes=[{0: torch.export.Dim("batch", **bounds)}])
    torch.export.save(program, tmp_path / "model.pt2")
    model = at.load_model(tmp_path / "model.pt2")
    torch.testing.assert_close(model(IMAGES[:17]), module(IMAGES[:17]))


def test_exported_program_moves_device_arguments(tmp_path):
    module = HookedNet(lambda module, images: images + torch.ones(4, device=images.device)).eval()
    torch.export.save(torch.export.export(module, (IMAGES,)), tmp_path / "model.pt2")
    model = at.load_model(tmp_path / "model.pt2").to("meta")
    assert model.module(IMAGES.to("meta")).is_meta


class Calibration:
    scale = None


def calibrate_attribute(module, images):
    module.scale = getattr(module, "scale", None) or float(images.std())
    return images / module.scale


def calibrate_buffer(module, images):
    if module.total == 0:
        module.total.copy_(images.max())
    return images / module.total


def calibrate_parameter(module, images):
    if not hasattr(module, "is_calibrated"):
        module.linear.bias.data.sub_(module.linear(images.flatten(1)).mean(0))
        module.is_calibrated = True
    return images


def calibrate_dict_entry(module, images):
    return images - module.cache.setdefault("mean", images.mean())


def calibrate_helper_object(module, images):
    module.calibration.scale = module.calibration.scale or float(images.mean())
    return images / module.calibration.scale


def calibrate_array(module, images):
    module.array[0] = module.array[0] or float(images.mean())
    return images - float(module.array[0])


def calibrate_batch_statistics(module, images):
    if "variance" not in module.cache:
        module.cache["variance"] = (images - images.mean(0)).square().sum(0) / (len(images) - 1)
    return images / module.cache["variance"]


@pytest.mark.parametrize(
    "hook",
    [
        calibrate_attribute,
        calibrate_buffer,
        calibrate_parameter,
        calibrate_dict_entry,
        calibrate_helper_object,
        calibrate_array,
        calibrate_batch_statistics,
    ],
)
def test_first_batch_calibration_is_rejected_until_calibrated(hook):
    module = HookedNet(hook)
    module.cache, module.calibration, module.array = {}, Calibration(), np.zeros(1)
    reference = copy.deepcopy(module)
    with pytest.raises(at.InputError, match="calibration on the first batch"):
        compute_logits(module)
    with pytest.raises(at.InputError, match="calibration on the first batch"):
        at.attack("fgsm")(module, IMAGES, [0] * 21)
    with torch.no_grad():
        expected = reference(IMAGES)
        assert torch.equal(module(IMAGES), expected)
    torch.testing.assert_close(compute_logits(module), expected)


def test_calibration_after_several_calls_is_rejected():
    def calibrate_after_warmup(module, images):
        if len(module.means) < 4:
            module.means.append(images.mean())
            return images
        return images - sum(module.means)

    module = HookedNet(calibrate_after_warmup)
    module.means = []
    with pytest.raises(at.InputError, match="keeps state"):
        compute_logits(module)
    assert len(module.means) < 4


def initialize_attribute(module, images):
    if not hasattr(module, "offset"):
        module.offset = torch.linspace(0, 1, images.shape[-1])
    return images + module.offset


def initialize_buffer_with_flag(module, images):
    if not hasattr(module, "is_initialized"):
        module.total.fill_(2)
        module.is_initialized = True
    return images * module.total


def initialize_parameter_with_buffer_flag(module, images):
    if module.total == 0:
        module.linear.weight.data.mul_(2)
        module.total.fill_(1)
    return images


def store_last_input(module, images):
    module.last_input = images.detach()
    return images


@pytest.mark.parametrize(
    "hook", [initialize_attribute, initialize_buffer_with_flag, initialize_parameter_with_buffer_flag, store_last_input]
)
def test_state_that_is_independent_of_images_gives_reference_logits(hook):
    module = HookedNet(hook)
    reference = copy.deepcopy(module)
    expected = reference(IMAGES)
    for _ in range(2):
        torch.testing.assert_close(compute_logits(module), expected)
        examples = [at.attack("fgsm")(item, IMAGES, [0] * 21, precision="fp32") for item in (module, reference)]
        assert torch.equal(*examples)
    torch.testing.assert_close(module(IMAGES), expected)


@pytest.mark.parametrize("has_weights", [True, False])
def test_lazy_layers_are_scored_as_deterministic(has_weights):
    reference = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(48, 3)).eval()
    module = nn.Sequential(nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(3)).eval()
    if has_weights:
        module.load_state_dict(reference.state_dict())
    runner = VictimRunner([at.Model(module)], SHAPE, "cpu")
    assert not runner.is_random
    torch.testing.assert_close(runner(IMAGES), (reference if has_weights else module)(IMAGES))


def test_victim_with_batch_statistics_is_scored_one_image_at_a_time():
    module = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), HookedNet()).eval()
    torch.testing.assert_close(compute_logits(module), torch.cat([module(image[None]) for image in IMAGES]))
    assert VictimRunner([at.Model(HookedNet())], SHAPE, "cpu").batch_size > 1
