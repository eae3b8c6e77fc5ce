import copy

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from nets import CLASSES, MEAN, STD, WrappedModule, make_noise_images, make_small_net
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torchvision import models

import advtransfer as at
from advtransfer.models import onnx_operators
from advtransfer.models.onnx_twin import build_differentiable_twin, is_onnx_model

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = (3, 16, 16)
IMAGES = make_noise_images(5, shape=SHAPE)
ARCHITECTURES = {
    "resnet": lambda: torch.nn.Sequential(
        torch.nn.MaxPool2d(3, 2, 1), models.resnet.BasicBlock(3, 3), make_small_net(0)
    ),
    "mobilenet": lambda: torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.ReLU6(),
        models.mobilenetv3.InvertedResidual(
            models.mobilenetv3.InvertedResidualConfig(8, 3, 16, 8, True, "HS", 2, 1, 1), torch.nn.BatchNorm2d
        ),
    ),
    "densenet": lambda: models.DenseNet(4, (1, 1), 8, num_classes=4),
    "convnext": lambda: models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)], layer_scale=1, num_classes=4),
    "vit": lambda: models.VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=4),
}


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"images": image[None].numpy()} for image in IMAGES)

    def get_next(self):
        return next(self.batches, None)


def make_architecture(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = WrappedModule(ARCHITECTURES[name](), after=lambda output: output.flatten(1)).eval()
        for parameter in net.parameters():
            if not parameter.any():
                parameter.data.normal_(0, 0.5)
    return net


def export_model(net, path, batch_size=1, **options):
    options = {"dynamo": False, "input_names": ["images"], "verbose": False} | options
    torch.onnx.export(net.eval(), (IMAGES[:batch_size],), path, **options)
    return at.load_model(path)


def load_graph(path, nodes, input_shape=("n", *SHAPE), opset=18, **initializers):
    """Save and load a graph from the input "x" through `nodes` to "y", which is flattened to the scores."""
    graph = helper.make_graph(
        [*nodes, helper.make_node("Flatten", ["y"], ["scores"])],
        "graph",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), path)
    return at.load_model(path)


def compute_gradient(model):
    images = IMAGES.clone().requires_grad_()
    logits = model(images)
    return torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), images)[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ARCHITECTURES),
        ("vit", {"batch_size": 2}),
        ("vit", {"batch_size": 2, "opset_version": 14, "dynamic_axes": {"images": {0: "n"}}}),
        ("densenet", {"batch_size": 4, "opset_version": 9}),
        ("vit", {"dynamo": True, "external_data": True}),
    ],
)
def test_twin_has_the_logits_and_gradients_of_the_exported_module(tmp_path, name, options):
    net = make_architecture(name)
    twin = build_differentiable_twin(export_model(net, tmp_path / "net.onnx", **options), SHAPE)
    for batch_size in (1, 2, 5):
        torch.testing.assert_close(twin(IMAGES[:batch_size]), net(IMAGES[:batch_size]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(compute_gradient(twin), compute_gradient(net), atol=1e-5, rtol=1e-3)
    assert copy.deepcopy(twin).to("meta", torch.bfloat16)(IMAGES.to("meta")).shape == net(IMAGES).shape


def test_twin_keeps_the_traits_and_is_a_surrogate(tmp_path):
    net, traits = make_small_net(0), {"mean": MEAN, "std": STD, "classes": CLASSES}
    exported = export_model(WrappedModule(net, after=lambda y: (y.argmax(1), y)), tmp_path / "net.onnx")
    original = at.Model(net, **traits)
    for model in (exported.replace_traits(**traits), at.Model(exported, name="outer", **traits)):
        with torch.inference_mode():
            twin = build_differentiable_twin(model, SHAPE)
        assert is_onnx_model(model) and not is_onnx_model(twin) and not is_onnx_model(original)
        assert twin.name == f"{model.name} (twin)"
        assert twin.traits == model.traits.model_copy(update={"gradients": True})
        attack, labels = at.attack("fgsm", precision="fp32"), original(IMAGES).argmax(1)
        assert (attack(twin, IMAGES, labels) == attack(original, IMAGES, labels)).float().mean() > 0.99


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_saturated_softmax_keeps_its_gradient(tmp_path, name):
    net = make_architecture(name)
    model = export_model(WrappedModule(net, after=lambda y: (1000 * y).softmax(1)), tmp_path / "net.onnx")
    gradients = compute_gradient(build_differentiable_twin(model, SHAPE)), compute_gradient(net)
    assert F.cosine_similarity(*(gradient.flatten(1) for gradient in gradients)).min() > 0.999


def test_images_stay_independent_in_a_graph_that_reduces_over_the_batch(tmp_path):
    net = WrappedModule(make_small_net(0), before=lambda x: (x - x.mean()) / x.amax())
    model = export_model(net, tmp_path / "net.onnx")
    images = IMAGES * torch.linspace(0.2, 1, 5).view(-1, 1, 1, 1)
    torch.testing.assert_close(build_differentiable_twin(model, SHAPE)(images), model(images))


@pytest.mark.parametrize(
    "round_pixels",
    [lambda x: (x * 31).round() / 31, lambda x: (x * 31).floor() / 31, lambda x: (x * 31).byte().float() / 31],
)
def test_rounding_has_the_zero_gradient_of_pytorch(tmp_path, round_pixels):
    net = WrappedModule(make_small_net(0), before=lambda x: round_pixels(x) + 0 * x)
    twin = build_differentiable_twin(export_model(net, tmp_path / "net.onnx"), SHAPE)
    torch.testing.assert_close(twin(IMAGES), net(IMAGES))
    assert not compute_gradient(twin).any()


@pytest.mark.parametrize(
    "quantize",
    [
        lambda *paths: quantization.quantize_static(*paths, CalibrationReader(), per_channel=True, reduce_range=True),
        lambda *paths: quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8),
    ],
)
def test_quantized_graph_has_a_straight_through_gradient(tmp_path, quantize):
    net = make_small_net(0)
    export_model(net, tmp_path / "float.onnx")
    quantize(tmp_path / "float.onnx", tmp_path / "int8.onnx")
    twin = build_differentiable_twin(at.load_model(tmp_path / "int8.onnx"), SHAPE)
    assert any("Quantize" in node.operator for node in twin.module.nodes)
    assert F.cosine_similarity(compute_gradient(twin).flatten(1), compute_gradient(net).flatten(1)).min() > 0.9


def test_channels_last_graph_with_same_padding(tmp_path):
    nodes = [
        helper.make_node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["a", "weight"], ["b"], strides=[2, 2], auto_pad="SAME_UPPER"),
        helper.make_node("Transpose", ["b"], ["c"], perm=[0, 2, 3, 1]),
        helper.make_node("Reshape", ["c", "shape"], ["y"]),
    ]
    weight = make_noise_images(2, shape=(3, 3, 3))
    model = load_graph(tmp_path / "net.onnx", nodes, (1, 16, 16, 3), weight=weight, shape=[1, -1])
    expected = F.conv2d(F.pad(IMAGES, (0, 1, 0, 1)), weight, stride=2).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(build_differentiable_twin(model, SHAPE)(IMAGES), expected)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "opset"),
    [
        ("MaxPool", {}, {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}, 18),
        ("MaxPool", {}, {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}, 18),
        ("AveragePool", {}, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [0, 0, 1, 1]}, 18),
        ("AveragePool", {}, {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}, 18),
        ("Pad", {"pads": [0, 0, 1, 2, 0, 0, 3, 0]}, {"mode": "reflect"}, 18),
        ("Pad", {}, {"pads": [0, 1, 1, 2, 0, 0, 3, 0], "value": 0.5}, 10),
        ("Slice", {"starts": [-1, 2], "ends": [-99, 9], "axes": [1, 3], "steps": [-1, 2]}, {}, 18),
        ("Gather", {"indices": [[2, -3], [1, 1]]}, {"axis": 1}, 18),
        ("Softmax", {}, {}, 11),
        ("Clip", {}, {"min": 0.2, "max": 0.7}, 10),
        ("LRN", {}, {"size": 3, "alpha": 0.5}, 18),
        ("Resize", {"": None, "scales": np.float32([1, 1, 1.5, 2])}, {"mode": "linear"}, 18),
        ("Resize", {"": None, "scales": np.float32([1, 1, 2, 2])}, {}, 18),
        ("ReduceMax", {}, {"axes": [2], "keepdims": 0}, 13),
    ],
)
def test_operator_equals_that_of_onnx_runtime(tmp_path, operator, inputs, attributes, opset):
    node = helper.make_node(operator, ["x", *inputs], ["y"], **attributes)
    initializers = {name: value for name, value in inputs.items() if name}
    model = load_graph(tmp_path / "net.onnx", [node], opset=opset, **initializers).replace_traits(outputs="logits")
    torch.testing.assert_close(build_differentiable_twin(model, SHAPE).module(IMAGES), model(IMAGES))


def test_errors_name_the_operator_or_the_mismatch(tmp_path, monkeypatch):
    unsupported = load_graph(tmp_path / "a.onnx", [helper.make_node("Hardmax", ["x"], ["y"])])
    with pytest.raises(at.InputError, match="unsupported operator Hardmax"):
        build_differentiable_twin(unsupported, SHAPE)
    monkeypatch.setitem(onnx_operators.OPERATORS, "Tanh", torch.sin)
    mismatched = load_graph(tmp_path / "b.onnx", [helper.make_node("Tanh", ["x"], ["y"])])
    with pytest.raises(at.InputError, match="differ from those of ONNX Runtime"):
        build_differentiable_twin(mismatched, SHAPE)
    with pytest.raises(at.InputError, match="not an ONNX model"):
        build_differentiable_twin(at.Model(make_small_net(0)), SHAPE)
