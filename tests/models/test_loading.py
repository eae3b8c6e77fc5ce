"""`load_model` with model cards, checkpoints, factories and exported graphs."""

import os
from pathlib import Path

import nets
import pytest
import torch
from helpers import run_test_study, write_modified_card
from safetensors.torch import save_file

import advtransfer as at

IMAGES, LABELS = nets.make_stripe_images(6, seed=5)


class CodeExecutingObject:
    """Creates the directory `executed` when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.fixture
def reference_model(project):
    return at.load_model("a.yaml")


def assert_same_logits(model_name, reference_model):
    torch.testing.assert_close(at.load_model(model_name)(IMAGES), reference_model(IMAGES), atol=1e-4, rtol=1e-4)


def test_card_sets_weights_preprocessing_and_classes(reference_model):
    assert reference_model(IMAGES).argmax(1).tolist() == LABELS.tolist()
    assert list(reference_model.classes) == nets.CLASSES
    assert reference_model.size == (16, 16)
    assert not reference_model.training


def test_card_paths_are_relative_to_card_directory(reference_model, project, monkeypatch):
    monkeypatch.chdir(project.parent)
    assert_same_logits("project/a.yaml", reference_model)


def test_card_accepts_key_aliases(project):
    card = write_modified_card("a.yaml", "card.yaml", size=None, input_size=12, classes=None, class_names=list("wxyz"))
    model = at.load_model(card)
    assert (model.size, model.classes) == ((12, 12), tuple("wxyz"))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_checkpoint_loads_with_nesting_and_wrapper_prefix(reference_model, is_nested, prefix):
    state_dict = {prefix + key: tensor for key, tensor in reference_model.module.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state_dict} if is_nested else state_dict, "checkpoint.pth")
    assert_same_logits(write_modified_card("a.yaml", "card.yaml", weights="checkpoint.pth"), reference_model)


def test_card_loads_safetensors_weights(reference_model):
    save_file(reference_model.module.state_dict(), "a.safetensors")
    assert_same_logits(write_modified_card("a.yaml", "card.yaml", weights="a.safetensors"), reference_model)


def test_checkpoint_with_pickled_code_is_rejected_without_execution(project):
    torch.save({"weight": CodeExecutingObject()}, "a.pt")
    with pytest.raises(at.InputError, match="could execute code"):
        at.load_model("a.yaml")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("card_changes", "message"),
    [
        ({"weights": "b.pt"}, "shape mismatch: 0.weight"),
        ({"architecture": "resnet18", "arguments": None}, "missing: conv1.weight"),
        ({"weights": "missing.pt"}, "Weights file not found"),
        ({"std": None}, "mean and std together"),
        ({"input_size": 16}, "both 'size' and its alias 'input_size'"),
        ({"clases": ["a", "b"]}, "Did you mean 'classes'"),
        ({"architecture": "nets.py:Smal"}, "Did you mean 'Small'"),
        ({"architecture": "resnet18", "mean": None, "std": None}, "must set mean, std"),
    ],
)
def test_invalid_card_error_names_cause(project, card_changes, message):
    with pytest.raises(at.InputError, match=message):
        at.load_model(write_modified_card("a.yaml", "card.yaml", **card_changes))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet43.tv_in1k", "Did you mean 'resnet34.tv_in1k'"),
        ("resnet34.tv_in2k", "Did you mean 'resnet34.tv_in1k'"),
        ("torchvision/resnet05", "Did you mean 'resnet50'"),
        ("a.pt", "model card"),
        ("nets.py", "nets.py:build"),
        ("missing.yaml", "not found: missing.yaml"),
    ],
)
def test_invalid_model_name_error_names_cause(project, name, message):
    with pytest.raises(at.InputError, match=message):
        at.load_model(name)


def test_factory_function_can_return_model(reference_model):
    Path("factory.py").write_text("import advtransfer as at\ndef build():\n    return at.load_model('a.yaml')\n")
    assert_same_logits("factory.py:build", reference_model)


@pytest.mark.parametrize("has_dynamic_batch_size", [False, True])
def test_exported_program_matches_logits_and_attack_of_source_model(reference_model, has_dynamic_batch_size):
    dynamic_shapes = ({0: torch.export.Dim.AUTO},) if has_dynamic_batch_size else None
    program = torch.export.export(reference_model.module, (IMAGES[:4],), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, "a.pt2")
    card = write_modified_card("a.yaml", "card.yaml", architecture="a.pt2", weights=None, arguments=None)
    assert_same_logits(card, reference_model)
    attack = at.attack("fgsm:precision=fp32")
    actual, expected = attack(at.load_model(card), IMAGES, LABELS), attack(reference_model, IMAGES, LABELS)
    assert (actual == expected).float().mean() > 0.995


def test_program_exported_in_training_mode_is_rejected(project):
    torch.export.save(torch.export.export(nets.Small(), (IMAGES,)), "a.pt2")
    with pytest.raises(at.InputError, match="training mode"):
        at.load_model("a.pt2")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_export_is_white_box_victim_and_surrogate_of_square_only(reference_model):
    for name in ("a", "b"):
        torch.onnx.export(at.load_model(f"{name}.yaml").module, (IMAGES[:1],), f"{name}.onnx", dynamo=False)
        write_modified_card("a.yaml", f"{name}-onnx.yaml", architecture=f"{name}.onnx", weights=None, arguments=None)
    assert_same_logits("a-onnx.yaml", reference_model)
    assert run_test_study(victims=["a-onnx.yaml", "b-onnx.yaml"])["white_box"].tolist() == [True, False]
    with pytest.raises(at.InputError, match="only be a victim"):
        run_test_study("other", surrogates="a-onnx.yaml")
    settings = {"attacks": "square:queries=30", "victims": "a.yaml", "limit": 8}
    actual = run_test_study("onnx", surrogates="a-onnx.yaml", **settings)
    expected = run_test_study("pytorch", surrogates="a.yaml", **settings)
    assert actual["queries"].item() > 1 and actual[["fooled", "queries"]].equals(expected[["fooled", "queries"]])
