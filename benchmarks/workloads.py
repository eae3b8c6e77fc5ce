"""The models and attacks that speed.py times."""

import copy
from dataclasses import dataclass

import torch

import advtransfer as at
from advtransfer.models.small.architectures import build_architecture

EPS = 16 / 255
SAMPLE_COUNT = 20
MGAA_MODEL_COUNT = 4
MGAA_INNER_STEPS = 5
MGAA_TRAIN_MODELS = 2
CIFAR_RESNET = "cifar-resnet20"


@dataclass(frozen=True)
class AttackDefinition:
    # The advtransfer spec, with a placeholder for the number of steps.
    spec_template: str
    default_steps: int
    passes_per_step: int
    # The libraries that implement the attack; "plain" is the PyTorch loop in baselines.py.
    baseline_libraries: tuple[str, ...]
    model_count: int = 1


ATTACKS = {
    "mi-fgsm": AttackDefinition("mi-fgsm:steps={steps}", 10, 1, ("torchattacks", "torchattack")),
    "ti-dim": AttackDefinition("ti-dim:kernel_size=7,steps={steps}", 10, 1, ("torchattacks",)),
    "vr-igsm": AttackDefinition("vr-igsm:steps={steps}", 5, SAMPLE_COUNT, ("plain",)),
    "bsr": AttackDefinition("bsr:steps={steps}", 10, SAMPLE_COUNT, ("torchattack",)),
    "mgaa": AttackDefinition(
        f"mgaa:base=i-fgsm,inner_steps={MGAA_INNER_STEPS},train_models={MGAA_TRAIN_MODELS},tasks={{steps}}",
        default_steps=10,
        passes_per_step=MGAA_INNER_STEPS * MGAA_TRAIN_MODELS + 1,
        baseline_libraries=("plain",),
        model_count=MGAA_MODEL_COUNT,
    ),
}


def load_benchmark_model(model_name, random_weights):
    """Load a model, or initialize it randomly, which needs no download and leaves the work per pass unchanged."""
    if model_name != CIFAR_RESNET and not random_weights:
        return at.load_model(model_name)
    torch.manual_seed(0)
    if model_name == CIFAR_RESNET:
        return at.Model(build_architecture("resnet20", (3, 32, 32)).eval(), size=32, mean=0.5, std=0.25)
    return build_random_timm_model(model_name)


def build_random_timm_model(model_name):
    """Return a timm model with random weights whose activations and input gradient are finite and nonzero."""
    import timm  # slow to import, and the CIFAR-10 model does not need it

    module = timm.create_model(model_name, pretrained=False).eval()
    with torch.no_grad():
        for layer in module.modules():
            # timm zeroes the last scale of each residual branch, which would zero the gradients inside the branch.
            if isinstance(layer, torch.nn.BatchNorm2d) and not layer.weight.any():
                layer.weight.fill_(0.2)
            # The default initialization ignores `groups`, so activations vanish in depthwise convolutions.
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
    config = module.pretrained_cfg
    return at.Model(module, name=model_name, mean=config["mean"], std=config["std"], size=config["input_size"][1:])


def copy_surrogates(model, attack_name):
    """Return one new copy of `model` per surrogate of the attack. advtransfer has cached nothing for a new copy."""
    return [copy.deepcopy(model) for _ in range(ATTACKS[attack_name].model_count)]
