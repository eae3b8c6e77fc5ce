import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load_saved_images, read_results, save_images
from nets import CLASSES, make_noise_images, make_stripe_images
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import advtransfer as at
from advtransfer.core.png import decode_png
from advtransfer.core.tensors import convert_to_uint8
from advtransfer.study.config import CommonSettings
from advtransfer.study.resolution.image_selection import select_images
from advtransfer.study.resolution.image_sources import open_image_set

IMAGES, LABELS = make_noise_images(6, shape=(3, 8, 10)), torch.tensor([2, 0, 1, 3, 1, 0])
PIXELS = convert_to_uint8(IMAGES)
PIL_IMAGES = [Image.fromarray(pixels) for pixels in PIXELS]
DATASET = TensorDataset(IMAGES, LABELS)


class GeneratedDataset(Dataset):
    def __init__(self, length, make_item):
        self.length, self.make_item, self.read_indices = length, make_item, set()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read_indices.add(index)
        return self.make_item(index)


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return iter(IMAGES)


def open_selection(images, labels=None, **options):
    settings = CommonSettings(images=images, labels=labels, **options)
    return select_images(open_image_set(settings), settings, seed=0, only_correct=False)


def read_all_pixels(image_set):
    return np.stack([decode_png(content) for _, content in image_set.read_encoded_images(range(len(image_set)))])


def run_fgsm_study(images, out="run", **settings):
    return at.run_study(at.Study(images=images, surrogate="a.yaml", victim="b.yaml", attack="fgsm", **settings), out)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES, LABELS),
        (IMAGES.clone().requires_grad_(), LABELS.tolist()),
        (IMAGES.half(), LABELS.float()),
        (IMAGES.double().numpy() - 3e-8, LABELS.numpy()[:, None]),
        (PIXELS, torch.eye(4)[LABELS]),
        (torch.tensor(PIXELS).permute(0, 3, 1, 2).long(), LABELS),
        ((IMAGES, LABELS), None),
        ([PIXELS, LABELS.tolist()], None),
        ((PIL_IMAGES, LABELS), None),
        ([image.convert("RGBA") for image in PIL_IMAGES], LABELS),
        (list(zip(PIL_IMAGES, LABELS.tolist(), strict=True)), None),
        ([{"image": image, "label": label} for image, label in DATASET], None),
        (DATASET, None),
        (TensorDataset(IMAGES), LABELS),
        (TensorDataset(IMAGES, LABELS.flip(0)), LABELS),
        (DataLoader(DATASET, batch_size=4, shuffle=True), None),
    ],
)
def test_every_input_form_gives_the_same_pixels_and_labels(images, labels):
    image_set = open_selection(images, labels).image_set
    assert np.array_equal(read_all_pixels(image_set), PIXELS)
    assert list(image_set.labels) == ["2", "0", "1", "3", "1", "0"]
    assert list(image_set.ids) == ["0", "1", "2", "3", "4", "5"]


def test_grayscale_batch_needs_no_channel_axis():
    assert np.array_equal(read_all_pixels(open_selection(PIXELS[..., 0]).image_set), PIXELS[..., :1])


def test_list_of_two_items_is_not_read_as_images_and_labels():
    assert open_selection([IMAGES[0], IMAGES[1]]).image_set.labels is None
    assert open_selection([DATASET[0], DATASET[1]]).image_set.labels == ["2", "0"]
    assert open_selection(DATASET, "none").image_set.labels is None


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ((IMAGES - 0.45) / 0.22, None, "looks normalized"),
        (IMAGES * 255, None, "Divide pixels in .0, 255. by 255"),
        (IMAGES / 255, None, "divided by 255 twice"),
        (PIXELS.astype(np.uint16) * 257, None, "Integers must be in"),
        (IMAGES * torch.nan, None, "NaN"),
        (IMAGES[..., :3], None, "ambiguous"),
        (IMAGES[0], None, r"images\[None\]"),
        (torch.rand(2, 4, 8, 8), None, "1 or 3 channels"),
        (IMAGES.flatten(1), None, "must have shape"),
        (IMAGES[:0], None, "empty"),
        (IMAGES, LABELS[:5], "got 5 for 6 images"),
        (IMAGES, LABELS + 0.5, "must be a class index"),
        (IMAGES, "labels.csv", "one label per image"),
        ((IMAGES, LABELS), LABELS, "set twice"),
        ("photos", LABELS, "path of a label table"),
        (["a.png", "b.png"], None, "got str"),
        (TensorDataset(IMAGES, IMAGES, LABELS), None, "3 elements"),
        (GeneratedDataset(9, DATASET.__getitem__), None, r"images\[6\] raised IndexError"),
        (GeneratedDataset(1, lambda index: transforms.RandomHorizontalFlip()(IMAGES[0])), None, "random transform"),
        (DataLoader(StreamingDataset()), None, "map-style"),
        (DataLoader(DATASET, sampler=[0, 1]), None, "custom sampler"),
        (DataLoader(DATASET, collate_fn=list), None, "collate_fn"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(images, labels, message):
    with pytest.raises(at.InputError, match=message):
        open_selection(images, labels)


@pytest.mark.parametrize("options", [{"limit": 5, "skip": 3000}, {"sample": 5}])
def test_large_dataset_is_read_lazily(options):
    dataset = GeneratedDataset(50_000, lambda index: (IMAGES[index % 6], index % 7))
    selection = open_selection(dataset, **options)
    assert len(dataset.read_indices) < 1300
    unlabeled = open_selection(dataset, "none", **options)
    image_ids = [selection.image_set.ids[index] for index in selection.eligible_indices]
    assert image_ids == [unlabeled.image_set.ids[index] for index in unlabeled.eligible_indices]
    labels = [selection.image_set.labels[index] for index in selection.eligible_indices]
    assert labels == [str(int(image_id) % 7) for image_id in image_ids]


def test_classes_of_a_dataset_are_mapped_to_the_model_by_name(project):
    dataset = ImageFolder("photos", transforms.ToTensor())
    assert dataset.classes != CLASSES
    actual = run_fgsm_study(Subset(dataset, range(24)))
    expected = run_fgsm_study("photos", "expected")
    assert actual[["correct", "fooled"]].equals(expected[["correct", "fooled"]])
    assert actual["correct"].item() > 20


def test_numbered_directories_keep_their_numbers_as_labels(tmp_path):
    save_images(tmp_path, IMAGES[:3], ["1/a.png", "10/b.png", "2/c.png"])
    dataset = ImageFolder(tmp_path)
    assert open_selection(dataset).image_set.labels == ["1", "10", "2"]
    remapped = ImageFolder(tmp_path, target_transform=lambda label: 2 - label)
    assert open_selection(remapped).image_set.labels == ["2", "1", "0"]
    remapped.target_transform, remapped.classes = None, ["x", "y", "z"]
    with pytest.raises(at.InputError, match="different classes"):
        open_selection(ConcatDataset([dataset, remapped]))


def test_run_extends_and_refuses_changed_pixels(project):
    images, labels = make_stripe_images(12, seed=77)
    run_fgsm_study(images[:8], labels=labels[:8])
    assert run_fgsm_study(TensorDataset(images, labels))["images"].item() == 12
    assert torch.equal(load_saved_images(Path("run/clean"), range(12)), images)
    assert read_results()["label"].tolist() == labels.tolist()
    recorded = [study["settings"] for study in json.loads(Path("run/run.json").read_text())["studies"]]
    assert [(settings["images"], settings["labels"]) for settings in recorded] == [
        ("Tensor of shape (8, 3, 16, 16)", "Tensor of shape (8,)"),
        ("TensorDataset of length 12", None),
    ]
    images[5, 0, 0, 0] += 1 / 255
    with pytest.raises(at.InputError, match="different pixels now: 5"):
        run_fgsm_study((images, labels))


def test_audit_takes_tensors(project):
    images, labels = make_stripe_images(8, seed=77)
    findings = at.audit("a.yaml", images, "run", labels=labels, surrogates="b.yaml", eps="8/255", budget=2)
    assert findings.clean.images == 8
    assert read_results()["label"].head(8).tolist() == labels.tolist()
