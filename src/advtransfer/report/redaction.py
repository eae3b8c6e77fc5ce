"""Removal of absolute paths from the text of report.html, which is meant to be shared."""

import re
from collections.abc import Collection

import pandas as pd

from advtransfer.storage.manifest import RunManifest

_REDACTED_DIRECTORY = ".../"
# A POSIX root, a Windows drive or a UNC prefix that does not continue a word, a relative path, a URL or a tag.
_ROOT = r"(?<![\w./\\~<)\]])(?:/|[A-Za-z]:[\\/]+|\\\\)"
_PATH_IN_SPEC = re.compile(rf"{_ROOT}[^,()\[\]=|]+")
_DIRECTORY_IN_TEXT = re.compile(rf"{_ROOT}(?:[^\s\\/]+[\\/]+)+")


class PathRedactor:
    """Shortens each absolute path to ".../name", with as many parent directories as keep the run's paths distinct."""

    def __init__(self, manifest: RunManifest) -> None:
        paths = _find_absolute_paths(manifest)
        self._replacements = {path: _shorten_path(path, paths) for path in paths}
        # The key of an example set starts with a slug of its attack spec.
        for key, example_set in manifest.sets.items():
            if re.search(_ROOT, example_set.attack):
                self._replacements[f"examples/{key}"] = f"examples/...-{key.rpartition('-')[2]}"
        alternatives = "|".join(map(re.escape, sorted(self._replacements, key=len, reverse=True)))
        self._known_paths = re.compile(rf"(?<![\w./\\])(?:{alternatives})") if alternatives else None

    def redact_text(self, text: str) -> str:
        if self._known_paths:
            text = self._known_paths.sub(lambda match: self._replacements[match[0]], text)
        # Error messages and configs may contain other paths.
        return _DIRECTORY_IN_TEXT.sub(_REDACTED_DIRECTORY, text)

    def redact_table(self, table: pd.DataFrame) -> pd.DataFrame:
        redacted_table = table.copy()
        for name, column in table.select_dtypes(["object", "string"]).items():
            redacted_table[name] = column.map(lambda cell: self.redact_text(cell) if isinstance(cell, str) else cell)
        return redacted_table


def _find_absolute_paths(manifest: RunManifest) -> set[str]:
    """Return the absolute paths among the names and in the specs of `manifest`. They may contain spaces."""
    example_sets = manifest.sets.values()
    names = [*manifest.models, *(example_set.attack for example_set in example_sets if example_set.config is None)]
    specs = [
        *(example_set.attack for example_set in example_sets if example_set.config is not None),
        *(record.defense for record in manifest.victims.values()),
        *(record.measure for record in manifest.measurements.values()),
    ]
    paths = {name for name in names if re.match(_ROOT, name)}
    return paths.union(*map(_PATH_IN_SPEC.findall, specs))


def _shorten_path(path: str, all_paths: Collection[str]) -> str:
    components = _split_path(path)
    other_components = [_split_path(other_path) for other_path in all_paths if other_path != path]
    length = 1
    while length < len(components) and any(other[-length:] == components[-length:] for other in other_components):
        length += 1
    return _REDACTED_DIRECTORY + "/".join(components[-length:])


def _split_path(path: str) -> list[str]:
    """Split `path` at the separators of any platform. A trailing separator stays in the last component."""
    return re.split(r"[\\/](?!$)", path)
