"""ONNX files whose weights are in a second file, as `torch.onnx.export` writes them by default."""

import contextlib
import pickle
import shutil
from pathlib import Path

import nets
import onnx
import pytest
import torch
from helpers import run_test_study

import advtransfer as at

IMAGES, _ = nets.make_stripe_images(4, seed=5)
NETWORKS = {"first": nets.make_small_net(0, width=16), "second": nets.make_small_net(1, width=16)}


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    for name, network in NETWORKS.items():
        (directory / name).mkdir()
        torch.onnx.export(network, (IMAGES,), directory / name / "model.onnx")
        assert (directory / name / "model.onnx.data").stat().st_size > 0
    return directory


@pytest.mark.parametrize("working_directory", [".", "first", "second"])
def test_each_export_loads_its_own_weights(export_directory, working_directory):
    with contextlib.chdir(export_directory / working_directory):
        for name, network in NETWORKS.items():
            model = at.load_model(export_directory / name / "model.onnx")
            torch.testing.assert_close(model(IMAGES), network(IMAGES), atol=1e-4, rtol=1e-4)


def test_pickled_model_includes_external_weights(export_directory, tmp_path):
    """Ray sends models to its workers as pickles."""
    with contextlib.chdir(shutil.copytree(export_directory / "first", tmp_path / "copy")):
        pickled = pickle.dumps(at.load_model("model.onnx"))
    shutil.rmtree(tmp_path / "copy")
    torch.testing.assert_close(pickle.loads(pickled)(IMAGES), NETWORKS["first"](IMAGES), atol=1e-4, rtol=1e-4)


def test_digest_covers_external_weights(export_directory, project):
    shutil.copytree(export_directory / "first", project, dirs_exist_ok=True)
    run_test_study(victims="model.onnx", check=False)
    shutil.copy(export_directory / "second/model.onnx.data", project)
    with pytest.raises(at.InputError, match="weights digest"):
        run_test_study(victims="model.onnx", check=False)


def test_missing_weights_file_error_names_file(export_directory, tmp_path):
    shutil.copy(export_directory / "first/model.onnx", tmp_path)
    with contextlib.chdir(export_directory / "second"), pytest.raises(at.InputError, match=r"not found: .*onnx\.data"):
        at.load_model(tmp_path / "model.onnx")


def test_weights_outside_model_directory_are_rejected(export_directory, tmp_path):
    graph = onnx.load(export_directory / "first/model.onnx", load_external_data=False)
    for tensor in graph.graph.initializer:
        for entry in tensor.external_data:
            entry.value = "../model.onnx.data" if entry.key == "location" else entry.value
    Path(tmp_path, "model.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(at.InputError, match="outside the graph's directory"):
        at.load_model(tmp_path / "model.onnx")
