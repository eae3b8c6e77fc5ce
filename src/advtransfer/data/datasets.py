"""Public data sets by name. Each is downloaded once, verified against a content digest, and cached."""

import hashlib
import tempfile
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from filelock import FileLock
from platformdirs import user_cache_path

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.core.png import compute_digest
from advtransfer.core.user_code import resolve_path
from advtransfer.data.decoding import decode_image
from advtransfer.data.discovery import open_images
from advtransfer.data.image_set import ImageSet


@dataclass(frozen=True, kw_only=True)
class DatasetSource(ABC):
    """The location and the expected content of a data set.

    Attributes:
        image_count: The expected number of images.
        digest: The expected `compute_content_digest`. Hosts repack their files, so a file digest cannot be pinned.
        digest_image_count: The number of leading images that `digest` covers, or None for all.
    """

    image_count: int
    digest: str
    digest_image_count: int | None = None

    @property
    @abstractmethod
    def location(self) -> str:
        """The download location, for error messages."""

    @abstractmethod
    def fetch_images(self, cache_path: Path) -> Path:
        """Return the path of the verified images. `cache_path` is this data set's entry in the package's cache."""

    def verify_images(self, path: Path) -> None:
        """Raise an `InputError` unless the images at `path` have the expected count and digest."""
        images = open_images(path)
        if len(images) != self.image_count:
            raise InputError(f"Image count mismatch: expected {self.image_count}, got {len(images)}.")
        digest = compute_content_digest(images, self.digest_image_count or self.image_count)
        if digest != self.digest:
            raise InputError(f"Content digest mismatch: expected {self.digest}, got {digest}.")


@dataclass(frozen=True, kw_only=True)
class HubSource(DatasetSource):
    """A Parquet file on the Hugging Face Hub. It stays in the Hub's cache, and a marker file records verification."""

    repo_id: str
    filename: str

    @property
    def location(self) -> str:
        return f"hf://datasets/{self.repo_id}/{self.filename}"

    def fetch_images(self, cache_path: Path) -> Path:
        # Look in the cache first, since `hf_hub_download` sends a request even for a cached file.
        cached_file = huggingface_hub.try_to_load_from_cache(self.repo_id, self.filename, repo_type="dataset")
        if isinstance(cached_file, str) and self._get_marker_path(cache_path, Path(cached_file)).exists():
            return Path(cached_file)
        path = self._download_file(force_download=False)
        try:
            self.verify_images(path)
        except (InputError, OSError):  # `hf_hub_download` never replaces a corrupt cached file by itself
            path = self._download_file(force_download=True)
            self.verify_images(path)
        self._get_marker_path(cache_path, path).touch()
        return path

    def _download_file(self, force_download: bool) -> Path:
        file = huggingface_hub.hf_hub_download(
            self.repo_id, self.filename, repo_type="dataset", force_download=force_download, token=False
        )
        return Path(file)

    def _get_marker_path(self, cache_path: Path, file: Path) -> Path:
        """Return a path that is specific to this version of `file`, since other programs can update the Hub's cache."""
        status = file.stat()
        version = f"{self.digest} {file.resolve()} {status.st_size} {status.st_mtime_ns}"
        return cache_path.with_suffix(f".{compute_digest(version.encode())}.verified")


@dataclass(frozen=True, kw_only=True)
class ArchiveSource(DatasetSource):
    """A ZIP archive of a repository that contains `dataset/images/` and `dataset/images.csv`."""

    url: str

    @property
    def location(self) -> str:
        return self.url

    def fetch_images(self, cache_path: Path) -> Path:
        with FileLock(cache_path.with_suffix(".lock")):
            if not cache_path.exists():
                with tempfile.TemporaryDirectory(dir=cache_path.parent) as temporary_directory:
                    image_directory = self._download_and_extract_archive(Path(temporary_directory))
                    self.verify_images(image_directory)
                    image_directory.rename(cache_path)
        return cache_path

    def _download_and_extract_archive(self, directory: Path) -> Path:
        from torch.hub import download_url_to_file

        archive_path = directory / "archive.zip"
        download_url_to_file(self.url, str(archive_path))
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(directory, [name for name in archive.namelist() if "/dataset/images" in name])
        image_directory = next(directory.glob("*/dataset"), None)
        if image_directory is None:
            raise InputError("The archive has no dataset/images directory.")
        return image_directory


DATASET_SOURCES: dict[str, DatasetSource] = {
    "nips17": ArchiveSource(
        url="https://github.com/ZhengyuZhao/Targeted-Tansfer/archive/ae67d1be838681280c3806cc1c7e590a4e7ea371.zip",
        image_count=1000,
        digest="0d7ee7bb988eff4731b4cbf3f9953336",
        digest_image_count=300,
    ),
    "cifar10": HubSource(
        repo_id="uoft-cs/cifar10",
        filename="plain_text/test-00000-of-00001.parquet",
        image_count=10_000,
        digest="2443dae486a81b408275b8d8664522d9",
    ),
    "cifar10-train": HubSource(
        repo_id="uoft-cs/cifar10",
        filename="plain_text/train-00000-of-00001.parquet",
        image_count=50_000,
        digest="c0ff15dcb099f8d2e2a23bc2d6aa2770",
    ),
    "mnist": HubSource(
        repo_id="ylecun/mnist",
        filename="mnist/test-00000-of-00001.parquet",
        image_count=10_000,
        digest="0f5c5baeb45ff32ae387893b8b9b878f",
    ),
    "mnist-train": HubSource(
        repo_id="ylecun/mnist",
        filename="mnist/train-00000-of-00001.parquet",
        image_count=60_000,
        digest="8fe74dc3797652aa7a9ba55872a512be",
    ),
}


def resolve_image_source(source: str) -> Path:
    """Return the path for a path or data set name. An existing path takes precedence over a data set."""
    path = resolve_path(source)
    if source in DATASET_SOURCES and not path.exists():
        return fetch_dataset(source)
    return path


def fetch_dataset(name: str) -> Path:
    """Return the directory or Parquet file of the data set `name`, downloading and verifying it on first use."""
    source = DATASET_SOURCES[name]
    cache_path = user_cache_path("advtransfer", ensure_exists=True) / name
    # The directory is created only after verification. Release 0.4.0 also stored the Hub data sets there.
    if cache_path.is_dir():
        return cache_path
    try:
        return source.fetch_images(cache_path)
    except Exception as error:  # the HTTP, Xet, ZIP and Parquet errors have no common base class
        cause = error.__cause__ or error  # `hf_hub_download` wraps connection and HTTP errors in a generic one
        raise InputError(
            f"Cannot fetch data set {name} from {source.location}: {get_first_line(cause)}\n"
            "Check the network connection, or download the data set manually and pass its path."
        ) from error


def compute_content_digest(images: ImageSet, image_count: int) -> str:
    """Return an order-independent digest of the labels, targets and decoded pixels of the first `image_count` images.

    The digest is the first half of a SHA-256 digest, in hexadecimal.
    """
    image_digests = []
    for index, content in images.read_encoded_images(range(image_count)):
        annotations = "".join(f"{column[index]}\0" for column in (images.labels, images.targets) if column)
        pixels = decode_image(content, images.names[index]).tobytes()
        image_digests.append(hashlib.sha256(annotations.encode() + pixels).digest())
    return hashlib.sha256(b"".join(sorted(image_digests))).hexdigest()[:32]
