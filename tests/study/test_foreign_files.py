"""A command never replaces a file that its run did not write."""

from pathlib import Path

import nets
import pytest
from helpers import run_test_study, save_images

import advtransfer as at


def read_files(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


def test_originals_in_directory_of_failed_command_are_not_replaced(project):
    with pytest.raises(at.InputError, match="off by one"):
        run_test_study("job", images="flat", labels="table.csv", label_offset=1)
    save_images("job/clean", nets.make_noise_images(3, shape=(3, 400, 400)), ["0.png", "1.png", "2.png"])
    originals = read_files("job/clean")
    with pytest.raises(at.InputError, match=r"other files \(clean\)"):
        run_test_study("job", images="job/clean")
    assert read_files("job/clean") == originals


def test_extending_run_does_not_replace_foreign_clean_image(project):
    run_test_study(images="flat", limit=4)
    save_images("run/clean", nets.make_noise_images(1, shape=(3, 40, 40)), ["0005.png"])
    before = read_files("run")
    with pytest.raises(at.InputError, match=r"Cannot replace .*0005\.png"):
        run_test_study(images="flat", limit=8)
    assert read_files("run") == before


def test_report_ignores_foreign_figures_and_export_refuses_to_replace_them(project):
    run_test_study()
    figure = Path("run/figures/rates-1.pdf")
    figure.parent.mkdir()
    figure.write_text("the user's figure")
    at.write_report("run")
    with pytest.raises(at.InputError, match=r"Cannot replace .*rates-1\.pdf"):
        at.write_report("run", export=True)
    assert figure.read_text() == "the user's figure"
    figure.unlink()
    for _ in range(2):
        at.write_report("run", export=True)
    assert figure.read_bytes().startswith(b"%PDF")


def test_audit_does_not_replace_foreign_csv(project):
    run_test_study()
    Path("run/audit.csv").write_text("the user's table")
    with pytest.raises(at.InputError, match=r"Cannot replace .*audit\.csv"):
        at.audit("b.yaml", "photos", "run", surrogates="a.yaml", budget=2, eps="8/255")
    assert Path("run/audit.csv").read_text() == "the user's table"


def test_repeated_training_does_not_replace_foreign_weights(project):
    at.train("fnn0", "photos", "trained", epochs=1)
    Path("trained/model.safetensors").write_text("fine-tuned elsewhere")
    with pytest.raises(at.InputError, match=r"Cannot replace .*model\.safetensors"):
        at.train("fnn0", "photos", "trained", epochs=1)
    assert Path("trained/model.safetensors").read_text() == "fine-tuned elsewhere"
