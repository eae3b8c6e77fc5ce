"""The run directory. Results are only appended, and every file is written atomically.

run.json                               the manifest
images.parquet                         one row per image; later images are appended
clean/<id>.png, examples/<set>/<id>.png
units/<set>/attack/<row>.parquet       a chunk that commits the adversarial images from that row on
units/<set>/<victim>/<row>.parquet     a chunk of the victim's predictions; <set> may be "clean"
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import BaseFileLock, FileLock
from pydantic import ValidationError

from advtransfer.core.errors import InputError, format_names, get_first_line
from advtransfer.core.png import Pixels, compute_digest, decode_png
from advtransfer.storage.files import write_atomically
from advtransfer.storage.manifest import CLEAN_KEY, FORMAT_VERSION, RunManifest

ATTACK_STAGE = "attack"

_MANIFEST_FILE = "run.json"
_IMAGE_TABLE_FILE = "images.parquet"
_CHUNK_DIRECTORY = "units"
# Excludes the copies that sync clients create, such as "0 2.parquet".
_CHUNK_NAME_PATTERN = re.compile(r"(0|[1-9][0-9]*)\.parquet")
# Processes of all releases must agree on this name to exclude each other.
_DIRECTORY_LOCK_NAME = "folder"


class RunDirectory:
    """Reads and writes the files of one run. The `read_*` methods take no lock and create no file.

    In all methods, `key` is an example set's key or CLEAN_KEY, and `stage` is ATTACK_STAGE, a victim's key or a
    measurement's key.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        # Holds lock files and temporary files.
        self.scratch_directory = self.path / ".advtransfer"
        # Exists from the first clean image until run.json is written, so that a run killed in between can restart.
        self.commit_marker = self.scratch_directory / "committing"

    @property
    def has_manifest(self) -> bool:
        return (self.path / _MANIFEST_FILE).is_file()

    def check_no_foreign_files(self) -> None:
        """Raise `InputError` unless the path is absent, an empty directory or a run directory."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Choose a new or empty directory for --out.")
        foreign_names = {entry.name for entry in self.path.glob("[!.]*")}
        if self.commit_marker.exists():
            foreign_names -= {CLEAN_KEY, _IMAGE_TABLE_FILE}
        if foreign_names and not self.has_manifest:
            raise InputError(
                f"{self.path} contains other files ({format_names(sorted(foreign_names))}) and no run.json. "
                "Choose a new or empty directory for --out."
            )

    def get_lock(self, name: str = _DIRECTORY_LOCK_NAME) -> BaseFileLock:
        """Return a reentrant lock that excludes other processes and threads. Creates the scratch directory."""
        self._check_contained(self.scratch_directory)
        self.scratch_directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.scratch_directory / f"{name}.lock", is_singleton=True)

    def write_atomically(self, relative_path: str) -> AbstractContextManager[Path]:
        """Return a context that yields a temporary path and renames it to `relative_path` on success."""
        path = self.path / relative_path
        # The rename replaces a symbolic link at `path` itself, and does not follow it.
        self._check_contained(path.parent)
        return write_atomically(path, self.scratch_directory)

    def _check_contained(self, directory: Path) -> None:
        """Raise `InputError` if `directory`, with its symbolic links resolved, is outside the run directory."""
        resolved_directory = Path(os.path.realpath(directory))
        if not resolved_directory.is_relative_to(os.path.realpath(self.path)):
            raise InputError(
                f"Cannot write to {directory}: it resolves to {resolved_directory}, outside the run directory. "
                "Replace the symbolic link with a directory."
            )

    def write_exports(self, contents: Mapping[str, bytes]) -> None:
        """Write optional outputs by relative path. Raise `InputError` rather than replace a foreign file."""
        with self.get_lock():
            manifest = self.read_manifest()
            new_names = [name for name in contents if name not in manifest.exports]
            foreign_paths = [self.path / name for name in new_names if (self.path / name).exists()]
            if foreign_paths:
                raise InputError(
                    f"Cannot replace {format_names(foreign_paths)}: this run did not write it. "
                    "Move it, and repeat the command."
                )
            if new_names:
                manifest.exports += new_names
                self.write_manifest(manifest)
            for name, content in contents.items():
                with self.write_atomically(name) as temporary_path:
                    temporary_path.write_bytes(content)

    def write_clean_images(self, staged_paths: Mapping[str, Path]) -> None:
        """Copy staged PNG files, by image id, into clean/. An existing file must have the same pixels."""
        existing_ids = {image_id for image_id in staged_paths if self.get_png_path(CLEAN_KEY, image_id).exists()}
        for image_id in sorted(existing_ids):
            path = self.get_png_path(CLEAN_KEY, image_id)
            if not _has_same_pixels(path, staged_paths[image_id]):
                raise InputError(
                    f"Cannot replace {path}: it is not this run's image. Move it, or use a different --out directory."
                )
        if not self.has_manifest:
            with suppress(FileExistsError):  # exclusive creation does not follow a symbolic link
                self.commit_marker.touch(exist_ok=False)
        for image_id, staged_path in staged_paths.items():
            if image_id not in existing_ids:
                self.write_png(CLEAN_KEY, image_id, staged_path.read_bytes())

    def read_manifest(self) -> RunManifest:
        """Parse run.json. Raise `InputError` if it is missing, invalid, or has a newer format version."""
        if not self.has_manifest:
            raise InputError(f"{self.path} is not a run directory: it has no run.json. Pass the --out of a run.")
        path = self.path / _MANIFEST_FILE
        try:
            content = json.loads(path.read_bytes())
            format_version = content.get("format") if isinstance(content, dict) else None
            if isinstance(format_version, int) and format_version > FORMAT_VERSION:
                raise InputError(f"{self.path} has format {format_version}. Upgrade advtransfer to open it.")
            manifest = RunManifest.model_validate(content)
        except (json.JSONDecodeError, UnicodeError, RecursionError, ValidationError) as error:
            raise InputError(
                f"{path} is damaged or belongs to another program ({_describe_manifest_error(error)}). "
                "Restore it, or choose another directory."
            ) from None
        if "exports" not in manifest.model_fields_set:
            manifest.exports = self._infer_exports(manifest)
        return manifest

    def write_manifest(self, manifest: RunManifest) -> None:
        with self.write_atomically(_MANIFEST_FILE) as temporary_path:
            temporary_path.write_text(manifest.model_dump_json(indent=1), "utf-8")
        self.commit_marker.unlink(missing_ok=True)

    def _infer_exports(self, manifest: RunManifest) -> list[str]:
        """Return the optional outputs of a run whose run.json predates the key `exports`."""
        patterns = ["audit.json", "audit.csv"] if manifest.audit else []
        if (self.path / "figures/rates-1.svg").exists():  # the first file of every export
            patterns += ["figures/*", "tables/*", "comparison.*"]
        return [path.relative_to(self.path).as_posix() for pattern in patterns for path in self.path.glob(pattern)]

    def read_image_table(self) -> pd.DataFrame:
        """Return the columns id, source (file digest), digest (pixel digest), label and target (-1 if absent)."""
        return _read_parquet(self.path / _IMAGE_TABLE_FILE).to_pandas()

    def write_image_table(self, image_table: pd.DataFrame) -> None:
        with self.write_atomically(_IMAGE_TABLE_FILE) as temporary_path:
            image_table.to_parquet(temporary_path, index=False)

    def get_png_path(self, key: str, image_id: str) -> Path:
        return self.path / _get_relative_png_path(key, image_id)

    def write_png(self, key: str, image_id: str, content: bytes) -> None:
        with self.write_atomically(_get_relative_png_path(key, image_id)) as temporary_path:
            temporary_path.write_bytes(content)

    def read_verified_image(self, key: str, image_id: str, expected_digest: str) -> Pixels | None:
        """Return a saved image as uint8 (H, W, C), or None if it is missing, unreadable or has another digest."""
        try:
            pixels = decode_png(self.get_png_path(key, image_id).read_bytes())
        except OSError:
            return None
        return pixels if compute_digest(pixels) == expected_digest else None

    def iter_damaged_chunks(
        self, key: str, row_range: range, image_ids: pd.Series
    ) -> Iterator[tuple[pd.Series, list[int]]]:
        """Yield (digests by row, damaged rows) for each attack chunk in `row_range` that has a damaged PNG file.

        Only files that were modified after their chunk are decoded. A deleted file does not count as damaged.
        """
        for chunk in self._iter_consecutive_chunks(key, ATTACK_STAGE, row_range):
            digests = pd.Series(chunk["digest"].to_pylist(), chunk["row"].to_pylist())
            commit_time = (self.path / _get_relative_chunk_path(key, ATTACK_STAGE, digests.index[0])).stat().st_mtime
            damaged_rows = [
                row
                for (row, digest), image_id in zip(digests.items(), image_ids.iloc[digests.index[0] :], strict=False)
                if _is_modified_since(self.get_png_path(key, image_id), commit_time)
                and self.read_verified_image(key, image_id, digest) is None
            ]
            if damaged_rows:
                yield digests, damaged_rows

    def read_pixels(self, key: str, image_ids: Iterable[str], digests: Iterable[str]) -> Pixels:
        """Return saved images as uint8 (N, H, W, C). Raise `InputError` if one does not match its digest."""
        images = []
        for image_id, expected_digest in zip(image_ids, digests, strict=True):
            pixels = self.read_verified_image(key, image_id, expected_digest)
            if pixels is None:
                path = self.get_png_path(key, image_id)
                if key == CLEAN_KEY:
                    fix = "run the study in a new directory"
                else:
                    fix = f"remove {self.path / _CHUNK_DIRECTORY / key} and run the study again"
                raise InputError(f"{path} is missing or has changed since it was saved. Restore it, or {fix}.")
            images.append(pixels)
        return np.stack(images)

    def write_chunk(self, key: str, stage: str, table: pd.DataFrame) -> None:
        """Write `table`, whose index is a range of consecutive rows of the image table, as one chunk."""
        with self.write_atomically(_get_relative_chunk_path(key, stage, table.index[0])) as temporary_path:
            table.rename_axis("row").reset_index().to_parquet(temporary_path, index=False)

    def find_pending_rows(self, key: str, stage: str, row_range: range) -> range:
        """Return the suffix of `row_range` that no chunk covers."""
        finished_count = sum(len(chunk) for chunk in self._iter_consecutive_chunks(key, stage, row_range))
        return range(row_range.start + finished_count, row_range.stop)

    def read_chunks(self, key: str, stage: str, row_range: range | None = None) -> pd.DataFrame | None:
        """Return all chunks, or those that cover `row_range`, as one table indexed by row; None without any."""
        if row_range is None:
            paths = (self.path / _CHUNK_DIRECTORY / key / stage).glob("*.parquet")
            chunks = [_read_chunk(path) for path in paths if _CHUNK_NAME_PATTERN.fullmatch(path.name)]
        else:
            chunks = list(self._iter_consecutive_chunks(key, stage, row_range))
        if not chunks:
            return None
        # A chunk from an earlier release may lack a column, which promotion fills with nulls.
        return pa.concat_tables(chunks, promote_options="default").to_pandas().set_index("row").sort_index()

    def read_finished_rows(self, key: str, stage: str, row_range: range) -> pd.DataFrame:
        """Return the rows `row_range`, which are finished, but may start and end inside a chunk."""
        start = row_range.start
        while start and not (self.path / _get_relative_chunk_path(key, stage, start)).exists():
            start -= 1
        table = self.read_chunks(key, stage, range(start, row_range.stop))
        assert table is not None
        return table.loc[row_range]

    def list_foreign_chunk_files(self) -> list[Path]:
        """Return the relative paths of the Parquet files among the chunks whose name is not that of a chunk."""
        paths = sorted(self.path.glob(f"{_CHUNK_DIRECTORY}/*/*/[!.]*.parquet"))
        return [path.relative_to(self.path) for path in paths if not _CHUNK_NAME_PATTERN.fullmatch(path.name)]

    def _iter_consecutive_chunks(self, key: str, stage: str, row_range: range) -> Iterator[pa.Table]:
        """Yield the chunks of `row_range` up to the first gap. A range spans several if images were appended."""
        row = row_range.start
        while row < row_range.stop:
            path = self.path / _get_relative_chunk_path(key, stage, row)
            if not path.exists():
                return
            chunk = _read_chunk(path)
            yield chunk
            row += len(chunk)


def _describe_manifest_error(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return get_first_line(error)
    details = error.errors()[0]
    return f"{'.'.join(map(str, details['loc']))}: {details['msg']}".removeprefix(": ")


def _get_relative_chunk_path(key: str, stage: str, first_row: int) -> str:
    return f"{_CHUNK_DIRECTORY}/{key}/{stage}/{first_row}.parquet"


def _get_relative_png_path(key: str, image_id: str) -> str:
    file_name = f"{image_id}.png"
    if any(component in ("", "..") for component in file_name.split("/")):
        raise InputError(f"The image id '{image_id}' would resolve to a path outside the run directory.")
    return f"{CLEAN_KEY}/{file_name}" if key == CLEAN_KEY else f"examples/{key}/{file_name}"


def _has_same_pixels(path: Path, other_path: Path) -> bool:
    try:
        return np.array_equal(decode_png(path.read_bytes()), decode_png(other_path.read_bytes()))
    except OSError:
        return False


def _is_modified_since(path: Path, timestamp: float) -> bool:
    try:
        return path.stat().st_mtime >= timestamp
    except FileNotFoundError:
        return False


def _read_chunk(path: Path) -> pa.Table:
    """Read a chunk. Raise `InputError` unless it holds consecutive rows, from the one that its file name states."""
    chunk, first_row = _read_parquet(path), int(path.stem)
    rows = chunk["row"].to_pylist() if "row" in chunk.column_names else []
    if not rows or rows != list(range(first_row, first_row + len(rows))):
        raise InputError(f"{path} does not hold the rows from {first_row} on. Remove it, and run the study again.")
    return chunk


def _read_parquet(path: Path) -> pa.Table:
    try:
        with pq.ParquetFile(path) as reader:
            return reader.read(use_threads=False).replace_schema_metadata()
    except (OSError, pa.ArrowException) as error:
        fix = "Remove it, and run the study again" if _CHUNK_DIRECTORY in path.parts else "Restore it"
        raise InputError(f"{path} cannot be read ({get_first_line(error)}). {fix}.") from None
