"""Image directories and Parquet files as the input of a study."""

from pathlib import Path

import nets
import pandas as pd
import pytest
from helpers import read_results, run_test_study, save_images, write_modified_card
from PIL import Image

import advtransfer as at
from advtransfer.data.discovery import open_images


def write_hub_parquet(path, image_indices):
    files = sorted(Path("flat").iterdir())
    cells = [{"bytes": files[index].read_bytes(), "path": None} for index in image_indices]
    labels = [index % 4 for index in image_indices]
    pd.DataFrame({"image": cells, "label": labels}).to_parquet(path, row_group_size=5)


def test_discovery_accepts_mixed_files_and_skips_system_files_and_run_directory(project):
    Path("mixed").mkdir()
    source_image = Image.open("flat/0000.png")
    for index, name in enumerate(["a.jpg", "a.png", "Café au lait.JPG", "v1.2.webp"]):
        source_image.resize((20 + 9 * index, 30)).save(Path("mixed", name))
    for name in (".DS_Store", "._a.jpg", "Thumbs.db"):
        Path("mixed", name).write_bytes(b"\0")
    for _ in range(2):  # the second run finds the first run's images under mixed/
        assert run_test_study("mixed/run", images="mixed")["images"][0] == 4
    saved_names = {file.name for file in Path("mixed/run/clean").iterdir()}
    assert saved_names == {"a.jpg.png", "a.png.png", "Café au lait.png", "v1.2.png"}
    assert "no labels" in Path("mixed/run/report.html").read_text()


def test_same_file_name_in_two_classes_gets_distinct_ids(project):
    save_images("duplicates", nets.make_stripe_images(2, 0)[0], ["upright/x.png", "level/x.png"])
    run_test_study(images="duplicates")
    assert read_results().set_index("id")["label"].to_dict() == {"upright/x": 0, "level/x": 1}


def test_images_must_share_one_size_if_no_size_is_set(project):
    cards = {
        "surrogates": write_modified_card("a.yaml", "a2.yaml", size=None),
        "victims": write_modified_card("b.yaml", "b2.yaml", size=None),
    }
    run_test_study(images="flat", **cards)
    assert Path("run/clean/0000.png").read_bytes() == Path("flat/0000.png").read_bytes()
    Image.open("flat/0000.png").resize((32, 24)).save("flat/wide.png")
    with pytest.raises(at.InputError, match=r"wide.png is 32x24.*--size"):
        run_test_study("other", images="flat", **cards)
    run_test_study("other", images="flat", size=20, **cards)
    assert Image.open("other/clean/wide.png").size == (20, 20)


def test_parquet_file_and_shards_give_same_results_as_directory(project):
    Path("shards").mkdir()
    write_hub_parquet("all.parquet", range(24))
    write_hub_parquet("shards/test-00000-of-00002.parquet", range(13))
    write_hub_parquet("shards/test-00001-of-00002.parquet", range(13, 24))
    run_test_study("from-directory", images="flat", labels="table.csv", skip=7, limit=11)
    expected = read_results("from-directory")["confidence"]
    for source in ("all.parquet", "shards"):
        run_test_study(f"from-{source}", images=source, skip=7, limit=11)
        assert read_results(f"from-{source}")["confidence"].equals(expected)


def test_open_images_rejects_parquet_shards_of_different_splits(project):
    Path("shards").mkdir()
    write_hub_parquet("shards/test-00000-of-00001.parquet", range(3))
    write_hub_parquet("shards/train-00000-of-00001.parquet", range(3))
    with pytest.raises(at.InputError, match="different splits"):
        open_images(Path("shards"))


def test_open_images_skips_symlink_cycle(project):
    Path("photos/level/parent").symlink_to("..")
    assert len(open_images(Path("photos"))) == 24


def test_limit_selects_balanced_classes(project):
    assert run_test_study(limit=4)["images"][0] == 4
    assert read_results()["label"].nunique() == 4


def test_sample_depends_on_seed_and_can_be_extended(project):
    selected_ids = {}
    for run_name, seed in (("first", 0), ("same-seed", 0), ("other-seed", 1)):
        run_test_study(run_name, sample=8, seeds=seed)
        selected_ids[run_name] = read_results(run_name)["id"].tolist()
    assert selected_ids["first"] == selected_ids["same-seed"] != selected_ids["other-seed"]
    assert run_test_study("first", sample=12)["images"][0] == 12


def test_only_correct_fills_limit_with_correctly_classified_images(project):
    Path("photos/upright/00.png").rename("photos/level/00.png")
    for _ in range(2):  # the second call resumes
        summary = run_test_study(only_correct=True, limit=10)
        assert summary["images"][0] == summary["correct"][0] == 10
    assert "level/00" not in set(read_results()["id"])
    assert run_test_study("unfiltered", limit=10)["correct"][0] == 9


def test_jpe_files_are_listed_and_system_directories_are_skipped(tmp_path):
    names = ["a.jpe", "b.png", "@eaDir/b.png/SYNOFILE_THUMB_M.jpg", "#recycle/c.png", "$RECYCLE.BIN/d.png"]
    save_images(tmp_path, nets.make_noise_images(5), names)
    assert open_images(tmp_path).ids == ["a", "b"]


def test_parquet_shards_with_hashes_are_one_split(project):
    Path("shards").mkdir()
    write_hub_parquet("shards/test-00000-of-00002-8c1f0a9be27d4c35.parquet", range(3))
    write_hub_parquet("shards/test-00001-of-00002-f04b7e6612aa90dd.parquet", range(3, 5))
    assert open_images(Path("shards")).labels == ["0", "1", "2", "3", "0"]
    write_hub_parquet("shards/test-00001-of-00002-0123456789abcdef.parquet", range(3, 5))
    with pytest.raises(at.InputError, match="revisions"):
        open_images(Path("shards"))


@pytest.mark.parametrize("image_path", [".", "images"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "a.png 3\nb.png 0\n"),
        ("labels.txt", "File Name\tLabel\na.png\t3\nb.png\t0\n"),
        ("metadata.jsonl", '{"file_name": "a.png", "label": 3}\n{"label": 0, "file_name": "b.png"}\n'),
    ],
)
def test_text_and_json_lines_label_files_are_used(tmp_path, image_path, name, content):
    save_images(tmp_path / image_path, nets.make_noise_images(2), ["a.png", "b.png"])
    (tmp_path / name).write_text(content)
    assert open_images(tmp_path).labels == open_images(tmp_path / image_path).labels == ["3", "0"]


@pytest.mark.parametrize(
    "name", ["labels.xlsx", "Ground Truth.ods", "annotations.json", "labels.txt", "metadata.jsonl"]
)
def test_unreadable_label_file_is_named_unless_class_directories_exist(tmp_path, name):
    save_images(tmp_path, nets.make_noise_images(3), ["flat/a.png", "classes/cat/a.png", "classes/dog/a.png"])
    for directory_name in ("flat", "classes"):
        (tmp_path / directory_name / name).write_text("cat\ndog\n")
    with pytest.raises(at.InputError, match=f"{name}.*--labels none"):
        open_images(tmp_path / "flat")
    assert open_images(tmp_path / "classes").labels == ["cat", "dog"]


def test_unrelated_text_file_leaves_images_unlabeled(tmp_path):
    save_images(tmp_path, nets.make_noise_images(1), ["a.png"])
    (tmp_path / "README.txt").write_text("a.png 3\n")
    assert open_images(tmp_path).labels is None
