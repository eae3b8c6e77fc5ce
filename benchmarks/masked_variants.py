"""Variants of a `PlainResNet` that mask its gradient and leave its decisions almost unchanged.

`MASKED_VARIANTS` maps a name to a function from the plain `Model` to a masked one, which takes pixels in [0, 1].
"""

import io
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import advtransfer as at


class MaskedResNet(nn.Module):
    """Runs a `PlainResNet` with a function applied to its pixels, stem activations, first residual branch or logits."""

    def __init__(self, model, pixels=None, activations=None, branch=None, logits=None):
        super().__init__()
        self.network = model.module
        self.register_buffer("mean", torch.tensor(model.traits.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(model.traits.std).view(-1, 1, 1))
        self.mask_pixels, self.mask_activations, self.mask_branch, self.mask_logits = (
            function or nn.Identity() for function in (pixels, activations, branch, logits)
        )

    def forward(self, x):
        network, block = self.network, self.network.layer1[0]
        x = self.mask_activations(F.relu(network.conv1((self.mask_pixels(x) - self.mean) / self.std)))
        x = F.relu(self.mask_branch(block.conv2(F.relu(block.conv1(x)))) + block.shortcut(x))
        x = network.layer2(network.layer1[1](x))
        return self.mask_logits(network.linear2(F.relu(network.linear1(x.flatten(1)))))


class NoGradResNet(MaskedResNet):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


class _RoundWithZeroGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x * 64).round() / 64

    @staticmethod
    def backward(context, gradient):
        return torch.zeros_like(gradient)


def _compress_as_jpeg(images):
    arrays = []
    for array in (images.detach().cpu() * 255).round().byte().permute(0, 2, 3, 1).numpy():
        buffer = io.BytesIO()
        Image.fromarray(array).save(buffer, "JPEG", quality=90)
        arrays.append(np.array(Image.open(buffer)))
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).to(images) / 255


def _round_in_numpy(x):
    return torch.from_numpy(np.round(x.detach().float().cpu().numpy(), 2)).to(x)


def make_masked_model(name, model, module_class=MaskedResNet, **functions):
    """Return `model` with the `functions` of `MaskedResNet` in its forward pass."""
    return at.Model(module_class(model, **functions).eval(), name=name, size=model.size, classes=model.classes)


_SETTINGS = {
    "input_rounding": {"pixels": lambda x: torch.round(x * 31) / 31},
    "input_floor_division": {"pixels": lambda x: (x * 255 // 4 * 4 + 2) / 255},
    "input_uint8_cast": {"pixels": lambda x: (x * 255 + 0.5).to(torch.uint8).to(x.dtype) / 255},
    "input_sine": {"pixels": lambda x: x + 0.0006 * torch.sin(5000 * x)},
    "input_detach": {"pixels": lambda x: x.detach()},
    "input_numpy": {"pixels": _round_in_numpy},
    "input_jpeg": {"pixels": _compress_as_jpeg},
    "input_noise": {"pixels": lambda x: x + 0.02 * torch.randn_like(x)},
    "activation_rounding": {"activations": lambda x: torch.round(x * 16) / 16},
    "activation_int_cast": {"activations": lambda x: (x * 64).int().to(x.dtype) / 64},
    "activation_sine": {"activations": lambda x: x + 0.002 * torch.sin(3000 * x)},
    "activation_numpy": {"activations": _round_in_numpy},
    "activation_zero_backward": {"activations": _RoundWithZeroGradient.apply},
    "branch_detach": {"branch": lambda x: x.detach()},
    "no_grad_forward": {"module_class": NoGradResNet},
    "output_temperature": {"logits": lambda x: x * 1000},
    "output_tanh": {"logits": lambda x: torch.tanh(20 * (x - x.amax(1, keepdim=True)))},
    "output_rounded_softmax": {"logits": lambda x: torch.round(x.softmax(1), decimals=2)},
    "output_noise": {"logits": lambda x: x + 0.05 * torch.randn_like(x)},
    "output_one_hot": {"logits": lambda x: F.one_hot(x.argmax(1), x.shape[1]).to(x.dtype)},
    "rounding_and_one_hot": {
        "pixels": lambda x: torch.round(x * 31) / 31,
        "logits": lambda x: F.one_hot(x.argmax(1), x.shape[1]).to(x.dtype),
    },
}
MASKED_VARIANTS = {name: partial(make_masked_model, name, **settings) for name, settings in _SETTINGS.items()}
