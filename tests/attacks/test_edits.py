"""Surrogate edits and feature layers: on each model family, against manual gradients, and against torchattack."""

import copy
from functools import cache

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from helpers import import_peer, load_first_images, run_test_study
from nets import WrappedModule, make_hybrid_net, make_noise_images, make_small_net

import advtransfer as at
from advtransfer.attacks import Erosion, FeatureMix, RandomStreams, SmoothBackward
from advtransfer.attacks.photo_bank import load_photo_bank
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.tracing.hooks import HookPlan

IMAGES, LABELS = make_noise_images(2, shape=(3, 64, 64)), [1, 2]
VIT_CONFIG = {"image_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "num_labels": 5}
MODEL_FACTORIES = {
    "resnet": lambda: timm.create_model("resnet18", zero_init_last=False),
    "densenet": lambda: torchvision.models.DenseNet(8, (2, 4, 6, 2), 16),
    "mobilenet": lambda: timm.create_model("mobilenetv2_035"),
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=4),
    "transformers vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VIT_CONFIG)),
}


@cache
def build_model(family):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return MODEL_FACTORIES[family]().eval()


@pytest.mark.parametrize("family", MODEL_FACTORIES)
def test_edit_changes_output_or_rejects_architecture(family):
    model = build_model(family)
    unedited_output = at.attack("mi-fgsm:steps=2")(model, IMAGES, LABELS)
    unsupported_specs = ["linbp", "bpa"] if "vit" in family else ["pna:patches=196", "tgr"]
    for spec in ["sgm", "linbp", "bpa", "ghost", "pna:patches=196", "tgr", "fia:samples=1", "ila:guide_steps=1"]:
        if spec in unsupported_specs:
            with pytest.raises(at.InputError, match="found none"):
                at.attack(spec)(model, IMAGES, LABELS)
        else:
            assert not torch.equal(at.attack(spec, steps=2)(model, IMAGES, LABELS), unedited_output), spec


def test_study_rejects_unsupported_edit_before_first_attack(project):
    with pytest.raises(at.InputError, match=r"pna.*'skip-attention' requires attention, but found none in a\.yaml"):
        run_test_study(attacks=["fgsm", "pna"])
    assert not (project / "run/examples").exists()


@pytest.mark.parametrize(
    ("family", "middle_layer", "first_late_layer"),
    [
        ("resnet", "layer2", "layer3.1"),
        ("densenet", "features.denseblock2", "features.denseblock3.denselayer2.norm1"),
        ("mobilenet", "blocks.2", "blocks.3.2"),
    ],
)
def test_default_layers_match_published_layers(family, middle_layer, first_late_layer):
    graph = GradientEngine([at.Model(build_model(family))], (3, 64, 64), "fp32").surrogates[0].wiring
    assert graph.find_output_op(None) is graph.find_output_op(middle_layer)
    assert graph.find_late_ops(None) == graph.find_late_ops(first_late_layer)
    with pytest.raises(at.InputError, match="layer"):
        graph.find_output_op("lair2")


def test_edits_apply_to_exported_model():
    attack, images = at.attack("linbp:steps=2,edits=skip-gradient,precision=fp32"), IMAGES[:1]
    exported = at.Model(torch.export.export(build_model("resnet"), (images,)).module())
    exported.module.train = lambda mode=True: exported.module
    assert (attack(exported, images, [1]) == attack(build_model("resnet"), images, [1])).float().mean() > 0.98


def test_edit_raises_if_hooked_op_does_not_run():
    model = WrappedModule(make_small_net(0), before=lambda images: F.gelu(images) if len(images) == 1 else images)
    with pytest.raises(at.InputError, match=r"never|not run"):
        at.attack("ghost")(model, IMAGES, LABELS)


@pytest.mark.parametrize("spec", ["pna", "tgr"])
def test_fused_and_unfused_attention_give_same_output(spec):
    fused_model = build_model("timm vit")
    unfused_model = copy.deepcopy(fused_model)
    for block in unfused_model.blocks:
        block.attn.fused_attn = False
    attack = at.attack(spec, steps=2)
    assert torch.equal(attack(unfused_model, IMAGES.double(), LABELS), attack(fused_model, IMAGES.double(), LABELS))


@pytest.mark.parametrize("spec", ["sgm", "linbp", "bpa", "ghost", "pna", "tgr", "cfm", "fia", "ila", "bfa:samples=2"])
def test_edits_and_feature_losses_in_bf16_approximate_fp32(spec):
    attack, image = at.attack(spec, steps=1, step_size="eps"), make_noise_images(1)
    bf16_output = attack(make_hybrid_net(0), image, [1], precision="bf16")
    fp32_output = attack(make_hybrid_net(0), image, [1], precision="fp32")
    assert (bf16_output == fp32_output).float().mean() > 0.75


def test_linbp_matches_manual_backward_pass():
    net, image = make_hybrid_net(0).double(), IMAGES[:1, :, :12, :12].double().requires_grad_()
    block_input = net.stem(image)
    block_input = block_input + net.first(block_input)
    branch_output = net.second(block_input)
    block_output = (block_input + branch_output).detach().requires_grad_()
    tokens = block_output.flatten(2).mT
    tokens = tokens + F.scaled_dot_product_attention(*net.qkv(tokens)[:, None].chunk(3, -1))[:, 0]
    loss = F.cross_entropy(net.head(tokens.mean(1)), torch.tensor([1]))
    (output_gradient,) = torch.autograd.grad(loss, block_output)
    (true_gradient,) = torch.autograd.grad(branch_output, block_input, output_gradient)
    (linear_gradient,) = torch.autograd.grad(net.second[2](net.second[0](block_input)), block_input, output_gradient)
    input_gradient = output_gradient + linear_gradient * true_gradient.norm() / linear_gradient.norm()
    (image_gradient,) = torch.autograd.grad(block_input, image, input_gradient)
    expected = (image + 3 * image_gradient / image_gradient.norm()).clamp(0, 1)
    actual = at.attack("linbp:steps=1,step_size=eps,start=second", eps=3, norm="l2")(net, image.detach(), [1])
    assert (expected - actual).abs().max() < 1 / 255


def compute_edited_logits(edit, net, batch):
    surrogate = GradientEngine([at.Model(net)], batch.shape[1:], torch.float64).surrogates[0]
    hooks = list(edit.taps(surrogate, RandomStreams.from_image_ids(0, range(len(batch)))))
    logits, _ = surrogate.forward(batch, HookPlan(hooks))
    return logits


@pytest.mark.parametrize("edit", [SmoothBackward(), Erosion(spread=0)])
def test_backward_or_neutral_edit_preserves_logits(edit):
    net, batch = make_hybrid_net(0).double(), IMAGES.double()
    torch.testing.assert_close(compute_edited_logits(edit, net, batch), net(batch))


def test_erosion_differs_between_rows():
    logits = compute_edited_logits(Erosion(), make_hybrid_net(0).double(), IMAGES[[0, 0]].double())
    assert not torch.allclose(logits[0], logits[1])


def test_feature_mix_interpolates_each_channel_toward_bank_image():
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 30)).double()
    image = IMAGES[:1, :, :4, :4].double()
    differences = compute_edited_logits(FeatureMix(probability=0.5), net, image.repeat(60, 1, 1, 1)) - net(image)
    mixed_differences = differences[differences.abs().amax(1) > 1e-9]
    ratios = mixed_differences[:, None] / (net(load_photo_bank((3, 4, 4)).double()) - net(image))
    assert 20 < len(mixed_differences) < 40
    assert ((ratios > 0) & (ratios < 0.75)).all(2).any(1).all()


def load_as_torchvision_model(timm_name):
    """Load timm's weights into the torchvision module that torchattack's hooks require."""
    timm_model = at.load_model(timm_name)
    module = torchvision.models.get_model(timm_name.partition(".")[0])
    module.load_state_dict(timm_model.module.state_dict())
    return at.Model(module.eval().double(), mean=timm_model.traits.mean, std=timm_model.traits.std)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(
    ("spec", "peer_name", "peer_settings"),
    [
        ("sgm", "SGM", {"hook_cfg": "resnet50"}),
        ("bpa", "BPA", {}),
        ("bfa:samples=2", "BFA", {"num_ens": 2, "feature_layer_cfg": "layer2.3"}),
        ("vni-fgsm:samples=1,radius=0", "VNIFGSM", {"n": 1, "beta": 0}),
    ],
)
def test_attack_matches_torchattack_on_resnet50(data_directory, spec, peer_name, peer_settings):
    model = load_as_torchvision_model("resnet50.a1_in1k")
    images, labels = load_first_images(data_directory / "nips17", 1, 64)
    actual = at.attack(spec, eps=9 / 255, steps=3)(model, images.double(), labels)
    peer_class = getattr(import_peer("torchattack"), peer_name)
    peer_attack = peer_class(model.module, model.preprocess, "cpu", eps=9 / 255, steps=3, **peer_settings)
    assert ((peer_attack(images.double(), labels) - actual).abs() < 1e-6).float().mean() > 0.999


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(
    ("spec", "peer_name", "peer_settings"),
    [("pna:patches=196", "PNAPatchOut", {"pna_patchout": False}), ("tgr", "TGR", {})],
)
def test_attack_matches_torchattack_on_vit(spec, peer_name, peer_settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        vit = timm.create_model("vit_tiny_patch16_224", img_size=64, embed_dim=48).eval().double()
    image, label = IMAGES[:1].double(), torch.tensor([1])
    actual = at.attack(spec, eps=9 / 255, steps=3)(vit, image, label)
    for block in vit.blocks:
        block.attn.fused_attn = False  # torchattack's hooks run only in unfused attention
    peer_class = getattr(import_peer("torchattack"), peer_name)
    peer_attack = peer_class(vit, None, "cpu", hook_cfg="vit_base_patch16_224", eps=9 / 255, steps=3, **peer_settings)
    assert ((peer_attack(image, label) - actual).abs() < 1e-6).float().mean() > 0.999
