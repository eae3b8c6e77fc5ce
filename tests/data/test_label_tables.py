"""Label tables in the formats that spreadsheets and scripts write."""

import csv
import io
import random
from pathlib import Path

import nets
import pytest
from helpers import run_test_study, save_images

import advtransfer as at
from advtransfer.core.label_space import LabelSpace
from advtransfer.data.discovery import open_images
from advtransfer.data.image_set import ImageSet
from advtransfer.data.label_tables import apply_label_table
from advtransfer.data.labels import read_labels
from advtransfer.models.hubs import load_imagenet_classes

EXPECTED_LABELS_AND_TARGETS = {"0012": (305, 7), "1e5": (0, 999), "é x": (17, 3)}
BASE_TABLE = "filename,label,targeted_label\n0012.png,305,7\n1e5.png,0,999\né x.png,17,3\n"
TABLE_VARIANTS = {
    "base": BASE_TABLE.encode(),
    "NIPS": "ImageId,URL,TrueLabel,TargetClass\n0012,a,306,8\n1e5,b,1,1000\né x,c,18,4\n".encode(),
    "BOM and CRLF": BASE_TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons": BASE_TABLE.replace(",", ";").encode(),
    "tabs in UTF-16": BASE_TABLE.replace(",", "\t").encode("utf-16"),
    "header case": BASE_TABLE.replace("filename,label", "File Name,LABEL").encode(),
    "column order": "targeted_label,label,filename\n7,305,0012\n999,0,1e5\n3,17,é x\n".encode(),
    "padded": BASE_TABLE.replace(",", " , ").encode(),
    "floats": BASE_TABLE.replace("305", "305.0").encode(),
    "three decimals": BASE_TABLE.replace("305", "305.000").replace(",3\n", ",3.000\n").encode(),
    "cp1252": BASE_TABLE.encode("cp1252"),
    "0-based true_label": BASE_TABLE.replace(",label", ",true_label").encode(),
    "NIPS in snake case": "image_id,true_label,target_class\n0012,306,8\n1e5,1,1000\né x,18,4\n".encode(),
    "exponents": BASE_TABLE.replace("305", "3.050000e+02").replace(",0,", ",0E+00,").encode(),
    "decimal commas": BASE_TABLE.replace(",", ";").replace("305", "305,0").encode(),
    "blank rows": BASE_TABLE.replace("\n", "\n,,\n\n").encode(),
    "title": ("My labels\n\n" + BASE_TABLE).encode(),
    "title in cells": ("My labels;;\n" + BASE_TABLE.replace(",", ";")).encode(),
    "no header": BASE_TABLE.partition("\n")[2].encode(),
    "paths": BASE_TABLE.replace("\n0", "\nC:\\data\\0").replace("\n1", "\n./images/1").encode(),
    "decomposed accent": BASE_TABLE.replace("é", "e\u0301").encode(),
    "names": BASE_TABLE.replace("305", "dung beetle").replace(",0,", ",n01440764,").replace("17", "Jay").encode(),
}


def parse_table(directory, content):
    """Return (label, target) by image id for the table `content`, in the ImageNet label space."""
    save_images(directory, nets.make_noise_images(3), [f"{name}.png" for name in EXPECTED_LABELS_AND_TARGETS])
    (directory / "labels.csv").write_bytes(content)
    images = open_images(directory)
    label_spaces = {"model": LabelSpace(1000, load_imagenet_classes())}
    labels = read_labels(images, label_spaces, offset=0, targeted=True, run_label_space=None)
    return dict(zip(images.ids, zip(labels.labels, labels.targets, strict=True), strict=True))


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_parse_to_same_labels(tmp_path, variant):
    assert parse_table(tmp_path, TABLE_VARIANTS[variant]) == EXPECTED_LABELS_AND_TARGETS


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (BASE_TABLE + "0012,1,2\n", "duplicate rows for 0012.png"),
        (BASE_TABLE.replace("0012", "12"), "No image found for '12.png'. No row found for 0012.png"),
        (BASE_TABLE.replace("0012", "../0013"), "No image found for '../0013.png'"),
        (BASE_TABLE.replace("305", ""), "no label for 0012.png"),
        (BASE_TABLE.replace("305", "30.5"), "label of 0012.png is '30.5'"),
        (BASE_TABLE.replace("305", "1.000"), "'1.000'"),
        (BASE_TABLE.replace("305", "-100"), "label of 0012.png is -100"),
        (BASE_TABLE.replace(",7", ",305"), "target equals the label for 0012.png"),
        (BASE_TABLE.replace(",7", ","), "Missing target for 0012.png"),
        (BASE_TABLE.replace("305", "1000").replace(",0,", ",1,"), "--label-offset -1"),
        (BASE_TABLE.replace("targeted_label", "Label"), "twice"),
        (BASE_TABLE.replace("label,", "y,", 1), "needs a header"),
        (BASE_TABLE.replace(",label", ",true_label").replace(",0,", ",1,"), "'true_label'.*from 0 or from 1"),
        ("", "labels.csv"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, table, message):
    with pytest.raises(at.InputError, match=message):
        parse_table(tmp_path, table.encode())


def test_allow_unmatched_drops_rows_without_image(project):
    Path("flat/0003.png").unlink()
    with pytest.raises(at.InputError, match="--allow-unmatched"):
        run_test_study(images="flat", labels="table.csv")
    assert run_test_study(images="flat", labels="table.csv", allow_unmatched=True)["correct"][0] == 23


def test_labels_option_selects_class_directories_over_unrelated_table(project):
    Path("photos/notes.csv").write_text("camera,year\nold,1999\n")
    with pytest.raises(at.InputError, match="--labels folders"):
        run_test_study()
    assert run_test_study(labels="folders")["correct"][0] == 24


def read_table_labels(path, names, allow_unmatched=False):
    images = apply_label_table(ImageSet(names, names, read_encoded_images=None), path, allow_unmatched)
    return dict(zip(images.names, images.labels, strict=True))


@pytest.mark.parametrize(("cells", "class_count"), [(["1.000", "3.000"], 1000), (["1.000", "3"], 10)])
def test_three_decimals_are_read_unless_class_1000_is_plausible(cells, class_count):
    images = ImageSet(["a", "b"], ["a", "b"], read_encoded_images=None, labels=cells)
    assert read_labels(images, {"model": LabelSpace(class_count, None)}, 0, False, None).labels.tolist() == [1, 3]


def test_unsupported_code_page_error_names_encoding(tmp_path):
    (tmp_path / "labels.csv").write_bytes("filename,label\nżółw.png,1\nb.png,2\n".encode("cp1250"))
    with pytest.raises(at.InputError, match=r"encoding Windows-125\d. Save the table in UTF-8"):
        read_table_labels(tmp_path / "labels.csv", ["żółw.png", "b.png"], allow_unmatched=True)


LABEL_POOLS = [
    ["3", "17", "305"],
    ["3,0", "17,0"],
    ["Apple, scab", "Apple, rust", "Pear, rot, late"],
    ["potter's wheel", "jack-o'-lantern", "'tis"],
    ["cat's eye, marble", "it's, o'clock", "'a', 'b'"],
    ['12" pizza', "a;b", "c|d", "e\\"],
    ["piñata", "crème brûlée", "Größe"],
]
NAME_PATTERNS = ["IMG_{:04}.jpg", "Bob's {}.png", "a,b {}.png", "niño {}.png", "café_{}.png"]
PATH_PREFIXES = ["", "C:\\photos\\cat\\", "\\\\server\\my photos\\", "./images/"]


def generate_table(rng):
    """Return the encoded content of a random label table, and the expected label by image name."""
    label_pool, name_pattern, prefix = rng.choice(LABEL_POOLS), rng.choice(NAME_PATTERNS), rng.choice(PATH_PREFIXES)
    expected = {name_pattern.format(index): rng.choice(label_pool) for index in range(rng.choice([1, 3, 50]))}
    rows = [[prefix + name, label] for name, label in expected.items()]
    if len(rows) < 50 or rng.random() < 0.5:  # the delimiter of a few rows without a header can be ambiguous
        column_order = rng.sample(range(3), 3)
        rows = [["filename", "label", "notes"], *([*row, rng.choice(["", "x, y; z", "two\nlines"])] for row in rows)]
        title_rows = rng.choice([[], [["Ann's labels, v2; final"], []]])
        rows = title_rows + [[row[column] for column in column_order] for row in rows]
    buffer = io.StringIO()
    csv.writer(
        buffer,
        delimiter=rng.choice(",;\t|"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=rng.choice(["\n", "\r\n"]),
    ).writerows(rows)
    return buffer.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])), expected


def test_generated_tables_parse_to_their_labels(tmp_path):
    rng, path = random.Random(0), tmp_path / "labels.csv"
    for _ in range(700):
        content, expected = generate_table(rng)
        path.write_bytes(content)
        assert read_table_labels(path, list(expected)) == expected, content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"file_name": "a.png", "label": 1}\n{"file_name": "b.png",}\n', "b.png.* is not a JSON object"),
        ("\n", "is empty"),
    ],
)
def test_invalid_json_lines_error_names_cause(tmp_path, content, message):
    (tmp_path / "metadata.jsonl").write_text(content)
    with pytest.raises(at.InputError, match=message):
        read_table_labels(tmp_path / "metadata.jsonl", ["a.png", "b.png"])
