"""Downloading, verification and caching of named data sets, against a server on the loopback interface."""

import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run_test_study

import advtransfer as at
from advtransfer.data import datasets
from advtransfer.data.discovery import open_images


class HubRequestHandler(SimpleHTTPRequestHandler):
    """Serves static files with the revision headers that `hf_hub_download` requires."""

    def end_headers(self):
        self.server.request_count += 1
        path = Path(self.translate_path(self.path))
        if path.is_file():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            self.send_header("ETag", f'"{digest}"')
            self.send_header("X-Repo-Commit", digest[:40])
        super().end_headers()


class MockHub(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), partial(HubRequestHandler, directory=directory))
        self.directory = directory
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.request_count = 0

    def publish_file(self, dataset_name, file):
        """Serve `file` as the Hub data set `dataset_name`."""
        source = datasets.DATASET_SOURCES[dataset_name]
        path = self.directory / "datasets" / source.repo_id / "resolve/main" / source.filename
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A running `MockHub` that receives all Hub requests, with empty caches."""
    with MockHub(tmp_path / "served") as server:
        download = partial(huggingface_hub.hf_hub_download, endpoint=server.url)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        # With telemetry, the library also sends a request to its default endpoint.
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(datasets, "user_cache_path", lambda *args, **kwargs: tmp_path)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cifar10_train_table(data_directory):
    return pa.concat_tables(pq.read_table(file) for file in sorted(data_directory.glob("cifar10/train-*.parquet")))


def test_hub_dataset_is_downloaded_and_verified_once(hub, data_directory, cifar_cards, tmp_path, monkeypatch):
    hub.publish_file("cifar10", data_directory / "cifar10/test.parquet")
    digest_spy = Mock(wraps=datasets.compute_content_digest)
    monkeypatch.setattr(datasets, "compute_content_digest", digest_spy)
    settings = {"images": "cifar10", "sample": 20, "surrogates": cifar_cards["lenet"], "victims": None}
    assert run_test_study(tmp_path / "first", **settings)["images"][0] == 20
    first_request_count = hub.request_count
    assert run_test_study(tmp_path / "second", **settings)["images"][0] == 20
    assert hub.request_count == first_request_count > 0
    assert digest_spy.call_count == 1


def test_missing_hub_file_error_names_status_code(hub):
    with pytest.raises(at.InputError, match=r"Cannot fetch data set mnist.*404"):
        datasets.fetch_dataset("mnist")


def test_hub_file_with_wrong_content_is_rejected_until_replaced(hub, data_directory, tmp_path):
    pq.write_table(pq.read_table(data_directory / "mnist/test.parquet").slice(0, 5), tmp_path / "partial.parquet")
    hub.publish_file("mnist", tmp_path / "partial.parquet")
    for _ in range(2):  # the second call finds the rejected file in the Hub's cache
        with pytest.raises(at.InputError, match="expected 10000, got 5"):
            datasets.fetch_dataset("mnist")
    hub.publish_file("mnist", data_directory / "mnist/test.parquet")
    assert len(open_images(datasets.fetch_dataset("mnist"))) == 10_000


def test_corrupt_file_in_hub_cache_is_downloaded_again(hub, data_directory):
    hub.publish_file("mnist", data_directory / "mnist/test.parquet")
    datasets.fetch_dataset("mnist").write_bytes(b"corrupt")
    assert len(open_images(datasets.fetch_dataset("mnist"))) == 10_000


def test_dataset_cached_by_release_0_4_is_used_without_requests(hub, tmp_path):
    (tmp_path / "mnist").mkdir()
    assert datasets.fetch_dataset("mnist") == tmp_path / "mnist"
    assert hub.request_count == 0


def test_archive_dataset_is_cached_only_after_verification(hub, data_directory, tmp_path, monkeypatch):
    dataset_directory = tmp_path / "tree/repository-commit/dataset"
    shutil.copytree(data_directory / "nips17", dataset_directory, copy_function=shutil.copyfile)
    shutil.make_archive(hub.directory / "archive", "zip", tmp_path / "tree")
    source = replace(datasets.DATASET_SOURCES["nips17"], url=f"{hub.url}/archive.zip")
    monkeypatch.setitem(datasets.DATASET_SOURCES, "nips17", source)
    with pytest.raises(at.InputError, match="expected 1000, got 300"):  # the test data has the first 300 images
        datasets.fetch_dataset("nips17")
    assert not (tmp_path / "nips17").exists()
    monkeypatch.setitem(datasets.DATASET_SOURCES, "nips17", replace(source, image_count=300))
    images = open_images(datasets.fetch_dataset("nips17"))
    assert (len(images), images.labels[0], images.first_index) == (300, "306", 1)


def test_cifar10_train_loads_in_any_row_order(hub, cifar10_train_table, tmp_path):
    pq.write_table(cifar10_train_table.take(np.random.default_rng(0).permutation(50_000)), tmp_path / "train.parquet")
    hub.publish_file("cifar10-train", tmp_path / "train.parquet")
    assert len(open_images(datasets.fetch_dataset("cifar10-train"))) == 50_000


def test_cifar10_train_digest_covers_last_row(cifar10_train_table, tmp_path):
    pq.write_table(cifar10_train_table.take([*range(49_999), 0]), tmp_path / "train.parquet")
    with pytest.raises(at.InputError, match="digest mismatch"):
        datasets.DATASET_SOURCES["cifar10-train"].verify_images(tmp_path / "train.parquet")
