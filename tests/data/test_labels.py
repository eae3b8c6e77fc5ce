"""Mapping of labels to a model's classes, and the clean accuracy check that detects a wrong mapping."""

from pathlib import Path

import nets
import pytest
import torch
import torch.nn.functional as F
from helpers import read_results, run_test_study, save_images, write_modified_card

import advtransfer as at
from advtransfer.core.label_space import LabelSpace
from advtransfer.data.discovery import open_images
from advtransfer.data.labels import read_labels
from advtransfer.models.card import read_card
from advtransfer.models.hubs import load_imagenet_classes


@pytest.mark.parametrize(
    "directory_names",
    [("9", "10", "305"), ("n01518878", "n01530575", "n02172182"), ("Ostrich", "brambling", "dung_beetle")],
)
def test_class_directories_match_by_index_wordnet_id_or_name(tmp_path, directory_names):
    file_names = [f"{name}/{index}.png" for index, name in enumerate(directory_names)]
    save_images(tmp_path, nets.make_noise_images(3), file_names)
    images = open_images(tmp_path)
    label_spaces = {"model": LabelSpace(1000, load_imagenet_classes())}
    labels = read_labels(images, label_spaces, offset=0, targeted=False, run_label_space=None).labels
    assert dict(zip(images.names, labels, strict=True)) == dict(zip(file_names, [9, 10, 305], strict=True))


def test_class_directory_names_must_match_model_class_names(project):
    assert run_test_study("valid")["correct"][0] == 24
    with pytest.raises(at.InputError, match="order is never guessed"):
        run_test_study(
            surrogates=write_modified_card("a.yaml", "a2.yaml", classes=None),
            victims=write_modified_card("b.yaml", "b2.yaml", classes=None),
        )
    Path("photos/level").rename("photos/levle")
    with pytest.raises(at.InputError, match="Did you mean 'level'"):
        run_test_study()


def test_numeric_class_names_take_precedence_over_indices(project):
    numeric_names = ["1", "10", "2", "3"]
    for name, numeric_name in zip(nets.CLASSES, numeric_names, strict=True):
        Path("photos", name).rename(Path("photos", numeric_name))
    card = write_modified_card("a.yaml", "numeric.yaml", classes=numeric_names)
    assert run_test_study(surrogates=card, victims=card)["correct"][0] == 24


def test_off_by_one_labels_error_suggests_label_offset(project):
    rows = "".join(f"{index:04},{index % 4 + 1}\n" for index in range(24) if index % 4 < 3)
    Path("shifted.csv").write_text("filename,label\n" + rows)
    settings = {"images": "flat", "labels": "shifted.csv", "allow_unmatched": True}
    with pytest.raises(at.InputError, match="--label-offset -1"):
        run_test_study(**settings)
    assert run_test_study(label_offset=-1, **settings)["correct"][0] == 18


def test_undeclared_background_class_error_suggests_background_class(project):
    padded_module = nets.WrappedModule(at.load_model("b.yaml"), lambda logits: F.pad(logits, (1, 0), value=-99))
    settings = {"images": "flat", "labels": "table.csv"}
    with pytest.raises(at.InputError, match=r"--label-offset 1.*background_class"):
        run_test_study(victims=padded_module, **settings)
    assert run_test_study(victims=at.Model(padded_module, background_class=True), **settings)["correct"][0] == 24


@pytest.mark.parametrize("role", ["surrogates", "victims"])
@pytest.mark.parametrize("card_changes", [{"mean": 0, "std": 0.01}, {"classes": nets.CLASSES[::-1]}])
def test_chance_level_clean_accuracy_stops_run(project, role, card_changes):
    settings = {role: write_modified_card("a.yaml", "wrong.yaml", **card_changes)}
    with pytest.raises(at.InputError, match=r"wrong.yaml.* \d of 24.*normali[sz]ation.*class order"):
        run_test_study(**settings)
    assert not list(Path().glob("run/[!.]*"))
    assert run_test_study(check=False, **settings)["images"][0] == 24


def test_wrong_normalization_error_suggests_better_statistics(data_directory, cifar_cards, tmp_path):
    card = write_modified_card(cifar_cards["resnet20"], tmp_path / "wrong.yaml", mean=0.5, std=1)
    with pytest.raises(at.InputError, match=r"normali[sz]ation.*mean: \[0.485"):
        run_test_study(tmp_path / "run", images=data_directory / "cifar10/test.parquet", surrogates=card, victims=card)


def test_targets_are_read_from_label_table(project):
    run_test_study(images="flat", labels="table.csv", targeted=True)
    results = read_results()
    assert (results["target"] == (results["label"] + 1) % 4).all()


def test_targets_without_table_depend_only_on_seed(project):
    run_test_study(targeted=True, seeds=[0, 1], attacks=["fgsm", "i-fgsm"], eps="16/255")
    results = read_results()
    targets = {key: rows["target"].tolist() for key, rows in results.groupby(["seed", "attack"])}
    assert targets[0, "fgsm"] == targets[0, "i-fgsm"] != targets[1, "fgsm"]
    assert (results["target"] != results["label"]).all()
    assert (results["hit"] == (results["prediction"] == results["target"])).all()
    assert results["hit"].any()


def test_class_names_with_commas_are_displayed_whole():
    label_space = LabelSpace(3, ["Apple, scab", "Apple, rust", "n01440764 tench, Tinca tinca"])
    assert [label_space.get_name(index) for index in range(3)] == ["Apple, scab", "Apple, rust", "tench"]


@pytest.mark.parametrize("name", ["niño", "cat"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_list_is_read_in_common_encodings(tmp_path, monkeypatch, encoding, name):
    monkeypatch.chdir(tmp_path)
    Path("classes.txt").write_bytes(f"{name}\r\nApple, scab\r\n".encode(encoding))
    Path("card.yaml").write_text("architecture: resnet18\nclasses: classes.txt\n")
    assert list(read_card(Path("card.yaml")).classes) == [name, "Apple, scab"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("кошка".encode("cp1251"), "encoding.*UTF-8"), ("猫".encode("cp932"), "encoding.*UTF-8"), (b"\n", "is empty")],
)
def test_unreadable_class_list_error_names_cause(tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    Path("classes.txt").write_bytes(content)
    Path("card.yaml").write_text("architecture: resnet18\nclasses: classes.txt\n")
    with pytest.raises(at.InputError, match=message):
        read_card(Path("card.yaml"))


@pytest.mark.parametrize(("numbers", "offsets"), [(range(1, 11), [0, -1]), (range(12), [0]), (range(1, 31), [-1])])
def test_numbered_directories_in_text_order_error_suggests_classes(tmp_path, numbers, offsets):
    class_names = sorted(map(str, numbers))
    images = torch.eye(36)[: len(class_names)].view(-1, 1, 6, 6)
    save_images(tmp_path / "images", images, [f"{name}/0.png" for name in class_names])
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, len(class_names), bias=False))
    torch.nn.init.eye_(module[1].weight)
    settings = {"out": tmp_path / "run", "images": tmp_path / "images", "victims": None}
    for offset in offsets:
        with pytest.raises(at.InputError, match=r"sorted as text.*'classes'"):
            run_test_study(surrogates=at.Model(module, channels=1), label_offset=offset, **settings)
    summary = run_test_study(surrogates=at.Model(module, channels=1, classes=class_names), **settings)
    assert summary["correct"][0] == len(class_names)
