"""Pretrained models on real images."""

import json

import pytest
import torch
from helpers import import_peer, load_first_images, read_results, run_command

import advtransfer as at
from advtransfer.engine.gradients import GradientEngine


@pytest.mark.parametrize(
    ("spec", "peer_class_name", "peer_settings"),
    [
        ("fgsm", "FGSM", {}),
        ("i-fgsm:steps=4", "BIM", {"steps": 4, "alpha": 2 / 255}),
        ("mi-fgsm:steps=4", "MIFGSM", {"steps": 4, "alpha": 2 / 255}),
    ],
)
@pytest.mark.parametrize(("dtype", "min_agreement"), [(torch.float64, 0.9999), (torch.float32, 0.97)])
def test_attack_matches_torchattacks(
    data_directory, cifar_cards, spec, peer_class_name, peer_settings, dtype, min_agreement
):
    model = at.load_model(cifar_cards["resnet20"]).to(dtype)
    images, labels = load_first_images(data_directory / "cifar10/test.parquet", 32, 32)
    # Where 1 - p rounds to zero in float32, torchattacks' gradient is no longer that of cross-entropy.
    is_unsaturated = model(images).softmax(1).amax(1) < 0.999
    images, labels = images[is_unsaturated].to(dtype), labels[is_unsaturated]
    expected = getattr(import_peer("torchattacks"), peer_class_name)(model, eps=8 / 255, **peer_settings)(
        images, labels
    )
    actual = at.attack(spec, eps=8 / 255, precision="fp32" if dtype == torch.float32 else "auto")(model, images, labels)
    assert len(images) >= 4 and ((actual - expected).abs() < 1e-5).float().mean() > min_agreement


def test_cifar_weights_give_published_logits(data_directory, cifar_cards):
    metadata = json.loads((data_directory / "cifar10-weights/index.json").read_text())
    image, _ = load_first_images(data_directory / "cifar10/test.parquet", 1, 32)
    for name, card in cifar_cards.items():
        expected = metadata[f"cifar10_{name}.safetensors"]["logits_test_image_0"]
        assert at.load_model(card)(image)[0].tolist() == pytest.approx(expected, abs=2e-3)


def test_smoothing_transfers_better_on_cifar(data_directory, cifar_cards, tmp_path):
    study = at.Study(
        images=data_directory / "cifar10/test.parquet",
        limit=500,
        surrogates=cifar_cards["resnet20"],
        victims=cifar_cards["resnet44"],
        attacks=["noise", "fgsm", "vr-fgsm"],
        eps="10/255",
    )
    noise, plain, smoothed = at.run_study(study, tmp_path)["rate"]
    assert noise < 0.3 and plain > noise + 0.3 and smoothed > plain
    differences = at.measures_of(tmp_path)["differences"].query("attack == 'vr-fgsm' and against == 'fgsm'")
    assert differences["gap_low"].min() > 0.03  # the lower end of the paired 95% interval


def test_targeted_study_runs_on_nips17_with_hub_models(data_directory, resnet18, tmp_path):
    settings = {"surrogates": resnet18, "victims": ["microsoft/resnet-50", resnet18], "attacks": "mi-fgsm"}
    summary = at.run_study(
        at.Study(images=data_directory / "nips17/images", limit=4, targeted=True, **settings), tmp_path
    )
    assert summary["white_box"].tolist() == [False, True] and summary["correct"].min() >= 3
    assert summary["rate"][1] == 1 and summary["passes"].tolist() == [10, 10]
    first_row = read_results(tmp_path).iloc[0]
    assert (first_row["id"], first_row["label"], first_row["target"]) == ("0c7ac4a8c9dfa802", 305, 778)


def test_resnet18_surrogate_is_optimized(resnet18):
    (surrogate,) = GradientEngine([resnet18], (3, 224, 224)).surrogates
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in surrogate.model.modules())
    assert surrogate.model.memory_format == torch.channels_last
    assert not any(weight.requires_grad for weight in surrogate.model.parameters())


def test_hub_model_uses_preprocessing_of_its_processor():
    model = at.load_model("microsoft/resnet-50")
    assert model.traits.mean == pytest.approx((0.485, 0.456, 0.406), abs=1e-4) and model.size == (224, 224)
    assert model.traits.std == pytest.approx((0.229, 0.224, 0.225), abs=1e-4)
    assert model.classes[1].startswith("n01443537 goldfish")


def test_torchvision_model_loads_from_torch_cache(tmp_path, monkeypatch):
    # timm's tv_in1k weights are torchvision's, so they replace the download.
    timm_model = at.load_model("resnet34.tv_in1k")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(timm_model.module.state_dict(), tmp_path / "hub/checkpoints/resnet34-b627a593.pth")
    model, image = at.load_model("torchvision/resnet34.IMAGENET1K_V1"), torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(model(image), timm_model(image))
    assert model.compute_digest() == timm_model.compute_digest() and model.classes == timm_model.classes


def test_demo_succeeds_with_empty_stderr(tmp_path):
    process = run_command("demo", "--out", tmp_path)
    assert (process.returncode, process.stderr) == (0, "")
    assert "no labels" in process.stdout and "FAIL: the worst-case robust accuracy" in process.stdout
    assert "data:image/png" in (tmp_path / "audit/report.html").read_text()
    success_rates = read_results(tmp_path).query("not white_box").groupby("attack")["hit"].mean()
    assert success_rates["auto:steps=20"] > success_rates["noise"] + 0.3
