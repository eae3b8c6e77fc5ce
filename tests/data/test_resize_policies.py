"""Photos are resized and cropped as by the model's own pipeline."""

import json
import shutil
import zipfile
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import read_results, run_test_study, write_modified_card
from PIL import Image
from torchvision import models, transforms

import advtransfer as at
from advtransfer.core.resize_policy import parse_resize_policy
from advtransfer.data.decoding import resize_and_crop
from advtransfer.models.hubs import _infer_preprocessing
from advtransfer.models.resize_inference import convert_timm_data_config

PHOTO_DIRECTORY = resources.files("skimage") / "data"
PHOTOS = [Image.open(PHOTO_DIRECTORY / name).convert("RGB") for name in ("chelsea.png", "rocket.jpg")]
PHOTOS.append(PHOTOS[0].transpose(Image.Transpose.ROTATE_90))


def preprocess_photo(model, photo):
    pixels = resize_and_crop(photo, (3, *model.size), model.traits.resize)
    return model.preprocess(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)


@pytest.mark.parametrize("size", [(224, 224), (96, 160)])
@pytest.mark.parametrize("crop_pct", [0.875, 0.95, 1.0, 1.15])
@pytest.mark.parametrize(
    ("crop_mode", "interpolation"), [("center", "bilinear"), ("squash", "bicubic"), ("border", "bicubic")]
)
def test_pixels_equal_timm_transform(size, crop_pct, crop_mode, interpolation):
    config = {"crop_pct": crop_pct, "crop_mode": crop_mode, "interpolation": interpolation, "mean": (0.2, 0.4, 0.6)}
    transform = timm.data.create_transform((3, *size), normalize=False, **config)
    for photo in PHOTOS:
        pixels = resize_and_crop(photo, (3, *size), convert_timm_data_config(config))
        np.testing.assert_array_equal(pixels, transform(photo).permute(1, 2, 0))


@pytest.mark.parametrize("name", ["resnet18.IMAGENET1K_V1", "mobilenet_v2.IMAGENET1K_V2", "efficientnet_b0.DEFAULT"])
def test_pixels_equal_torchvision_transform(name, monkeypatch):
    monkeypatch.setattr(models, "get_model", lambda *arguments, **options: torch.nn.Identity())
    model, (architecture, tag) = at.load_model(f"torchvision/{name}"), name.split(".")
    transform = models.get_model_weights(architecture)[tag].transforms()
    for photo in PHOTOS:
        torch.testing.assert_close(preprocess_photo(model, photo)[0], transform(photo))


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("ViTImageProcessor", {}),
        ("SiglipImageProcessor", {}),
        ("BeitImageProcessor", {"size": {"height": 96, "width": 160}}),
        ("DeiTImageProcessor", {}),
        ("CLIPImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}, "crop_pct": 0.9}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 288}}),
        ("EfficientNetImageProcessor", {"do_center_crop": True, "resample": 0}),
    ],
)
def test_pixels_match_transformers_processor(class_name, options):
    import transformers

    processor = getattr(transformers, class_name)(**options)
    model = at.Model(torch.nn.Identity(), **_infer_preprocessing(processor))
    for photo in PHOTOS:
        difference = preprocess_photo(model, photo) - processor(photo, return_tensors="pt")["pixel_values"]
        assert difference.abs().mean() * max(model.traits.std) * 255 < 0.5


def test_processor_with_variable_output_size_has_mode_none():
    import transformers

    assert _infer_preprocessing(transformers.CLIPImageProcessor(do_center_crop=False))["resize"].mode == "none"


def test_run_gives_pixels_and_predictions_of_timm_pipeline(resnet18, tmp_path):
    for index, photo in enumerate(PHOTOS):
        photo.save(tmp_path / f"{index}.bmp")
    at.run_study(at.Study(images=tmp_path, surrogates=resnet18, attacks="noise", check=False), tmp_path / "run")
    config = timm.data.resolve_model_data_config(resnet18.module)
    for index, photo in enumerate(PHOTOS):
        expected = timm.data.create_transform(**config, normalize=False)(photo).permute(1, 2, 0)
        np.testing.assert_array_equal(Image.open(tmp_path / f"run/clean/{index}.png"), expected)
    logits = resnet18.module(torch.stack([timm.data.create_transform(**config)(photo) for photo in PHOTOS]))
    assert read_results(tmp_path / "run")["clean_prediction"].tolist() == logits.argmax(1).tolist()
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert manifest["models"][manifest["resize_source"]]["source"].startswith("timm/resnet18.a1_in1k@")


def test_extreme_aspect_ratio_is_cropped_at_center():
    image = Image.new("L", (2, 60_000))
    image.paste(255, (0, 29_990, 2, 30_010))
    assert (resize_and_crop(image, (1, 224, 224), parse_resize_policy("center:crop_pct=0.875")) == 255).all()


@pytest.mark.parametrize("spec", ["cover", "center:crop_pct=224/232,interpolation=box", "border:fill=[1,2,3]"])
def test_policy_round_trips_through_its_spec(spec):
    policy = parse_resize_policy(spec)
    assert parse_resize_policy(str(policy)) == policy


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("stretch", "'squash'"),
        ("256", "'center'"),
        ("center:crop_pct=87.5", "crop_pct"),
        ("center:crop_pct=1/0", "224/256"),
        ("center:crop=0.9", "crop_pct"),
        ("border:fill=[1,2]", "1 or 3"),
    ],
)
def test_invalid_policy_error_names_cause(spec, message):
    with pytest.raises(at.InputError, match=message):
        at.Study(images="photos", surrogates="a.yaml", resize=spec)


@pytest.fixture
def raw_photos(project):
    """The directory `raw`, with three photos and one image of the input size, and a card that crops."""
    Path("raw").mkdir()
    for index, photo in enumerate([*PHOTOS, PHOTOS[0].resize((16, 16))]):
        photo.save(f"raw/{index}.bmp")
    write_modified_card("a.yaml", "crop.yaml", resize="center:crop_pct=16/20,interpolation=bilinear")


def run_on_photos(**settings):
    return run_test_study(**{"images": "raw", "surrogates": "crop.yaml", "check": False} | settings)


def assert_clean_image_equals(index, expected):
    np.testing.assert_array_equal(Image.open(f"run/clean/{index}.png"), expected)


def crop_photo(photo):
    return transforms.CenterCrop(16)(transforms.Resize(20)(photo))


def test_card_policy_is_applied_recorded_and_kept(raw_photos):
    run_on_photos(limit=1)
    assert json.loads(Path("run/run.json").read_text())["resize"]["crop_pct"] == 0.8
    at.score_run("run", "c.yaml", check=False)
    run_on_photos(surrogates="c.yaml")
    for index, photo in enumerate(PHOTOS):
        assert_clean_image_equals(index, crop_photo(photo))
    assert_clean_image_equals(3, Image.open("raw/3.bmp"))


@pytest.mark.parametrize("command", [("run", "--victim", "b.yaml"), ("audit", "crop.yaml", "--budget", "2")])
def test_resize_option_overrides_model(raw_photos, run_cli, command):
    surrogate = "crop.yaml" if command[0] == "run" else "b.yaml"
    options = "--images", "raw", "--limit", 1, "--eps", "8/255", "--no-check", "--out", "run", "--resize", "squash"
    assert run_cli(*command, "--surrogate", surrogate, *options)[0] == 0
    assert_clean_image_equals(0, PHOTOS[0].resize((16, 16)))


def test_audit_uses_policy_of_audited_model(raw_photos):
    write_modified_card("b.yaml", "squash.yaml", resize={"mode": "squash"})
    at.audit("crop.yaml", "raw", "run", surrogates="squash.yaml", limit=1, eps="8/255", budget=2, check=False)
    assert_clean_image_equals(0, crop_photo(PHOTOS[0]))


def test_changed_policy_is_rejected(raw_photos):
    run_on_photos(limit=1)
    with pytest.raises(at.InputError, match="--resize specifies 'squash'"):
        run_on_photos(resize="squash")
    write_modified_card("a.yaml", "crop.yaml", resize="border")
    with pytest.raises(at.InputError, match=r"crop\.yaml specifies 'border'"):
        run_on_photos()


def test_mode_none_rejects_only_other_sizes(raw_photos):
    with pytest.raises(at.InputError, match=r"0\.bmp is 451x300, not 16x16"):
        run_on_photos(resize="none", limit=1)
    assert run_on_photos(resize="none", skip=3)["images"][0] == 1


def test_saved_examples_are_imported_with_same_policy(raw_photos):
    summary = run_on_photos(out="first")
    imported = run_on_photos(attacks=None, adversarial=f"first/{summary['examples'][0]}")
    assert imported["rate"].tolist() == summary["rate"].tolist()


def test_format_1_run_keeps_its_policy_and_model_digest(raw_photos):
    """The card gains a policy, as a pretrained model does that release 0.4.0 loaded without one."""
    zipfile.ZipFile(Path(__file__).parents[1] / "stored/format-1-plugin.zip").extractall("stored")
    study = at.Study.from_file("stored/study.yaml", limit=None)
    for card in Path("stored").glob("*.yaml"):
        if "architecture" in card.read_text():
            card.write_text(card.read_text() + "resize: squash\n")
    new_path = max(Path("stored", study.images).rglob("*.png"))
    PHOTOS[0].save(new_path)
    at.run_study(study, "stored/run", device="cpu")
    pixels = np.array(Image.open(Path("stored/run/clean", new_path.relative_to(Path("stored", study.images)))))
    np.testing.assert_array_equal(pixels, resize_and_crop(PHOTOS[0], (3, *pixels.shape[:2])))


def test_nips17_images_are_resized_whole(raw_photos, data_directory):
    path = min((data_directory / "nips17/images").iterdir())
    Path("nips").mkdir()
    shutil.copy(path, "nips")
    run_on_photos(images="nips")
    assert_clean_image_equals(path.stem, Image.open(path).convert("RGB").resize((16, 16)))
