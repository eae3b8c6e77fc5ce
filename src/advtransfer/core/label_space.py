"""Label spaces: lookup of a class by name, and mapping of class indices between two models."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from advtransfer.core.errors import InputError, format_names, make_unknown_name_error

Indices = NDArray[np.int64]
# The index of a missing label or target, or of a class that a model lacks.
NO_CLASS = -1
_WORDNET_ID_PATTERN = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class LabelSpace:
    """The ordered classes that a model's outputs or a run's labels index.

    Attributes:
        count: The number of classes.
        names: The class names in index order, or None if they are unknown.
    """

    count: int
    names: Sequence[str] | None

    def get_name(self, index: int) -> str:
        """Return the display name of class `index`, or "" if `index` is negative."""
        if index < 0:
            return ""
        return shorten_class_name(self.names[index]) if self.names else f"class {index}"

    def map_indices_to(self, other: "LabelSpace") -> Indices:
        """Return an int64 array of length `count + 1` with each class's index in `other`, or `NO_CLASS`.

        The extra last entry is `NO_CLASS`, so that indexing the array with `NO_CLASS` gives `NO_CLASS`.
        """
        index_map = np.full(self.count + 1, NO_CLASS)
        if not (self.names and other.names) and abs(self.count - other.count) == 1:
            # Most likely a background class. The clean accuracy check detects whether it is first or last.
            shared_count = min(self.count, other.count)
            index_map[:shared_count] = np.arange(shared_count)
            return index_map
        # Name lookup is asymmetric, so match in both directions. The forward match takes precedence.
        for other_index, index in enumerate(match_classes(other.names, other.count, self.names, self.count)):
            if index is not None:
                index_map[index] = other_index
        for index, match in enumerate(match_classes(self.names, self.count, other.names, other.count)):
            if match is not None:
                index_map[index] = match
        return index_map


class ClassFinder:
    """Finds classes by full name, WordNet id or synonym, ignoring case and word separators."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._indices_by_exact_name: dict[str, list[int]] = defaultdict(list)
        # Ordered from most to least specific, so that "cardigan" finds the garment and not a dog breed's synonym.
        self._lookup_tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
        for index, name in enumerate(names):
            if name:
                self._indices_by_exact_name[name].append(index)
            wordnet_id, description = _split_wordnet_id(name)
            synonyms = [_normalize_class_name(synonym) for synonym in description.split(",")]
            keys_per_table = (
                [_normalize_class_name(name), wordnet_id],
                [_normalize_class_name(description)],
                synonyms[:1],
                synonyms,
            )
            for table, keys in zip(self._lookup_tables, keys_per_table, strict=True):
                for key in set(keys) - {""}:
                    table[key].append(index)

    def find_candidates(self, name: str) -> list[int]:
        """Return the indices of the classes that match `name` most specifically."""
        if name in self._indices_by_exact_name:
            return self._indices_by_exact_name[name]
        keys = [_normalize_class_name(name)]
        wordnet_id, description = _split_wordnet_id(name)
        if wordnet_id:
            keys += [wordnet_id, _normalize_class_name(description)]
        for key in keys:
            for table in self._lookup_tables:
                if key in table:
                    return table[key]
        return []

    def match_names(self, names: Sequence[str]) -> list[int | None]:
        """Return the class index of each name, or None if the name is unknown or ambiguous."""
        return [indices[0] if len(indices) == 1 else None for indices in map(self.find_candidates, names)]

    def find_index(self, name: str, owner_name: str) -> int:
        """Return the index of class `name`, or raise an `InputError` that names the model or data set `owner_name`."""
        indices = self.find_candidates(name)
        if not indices:
            raise make_unknown_name_error(f"class of {owner_name}:", name, map(shorten_class_name, self._names))
        if len(indices) > 1:
            choices = format_names(f"{index} ({self._names[index]})" for index in indices)
            raise InputError(f"Class name '{name}' is ambiguous in {owner_name}: {choices}. Use the class index.")
        return indices[0]


def match_classes(
    names: Sequence[str] | None, count: int, other_names: Sequence[str] | None, other_count: int
) -> list[int | None]:
    """Return, for each of `count` classes, the index of the same class in another label space, or None.

    Classes are matched by name. If either side has no names, they are matched by index if the counts are equal.
    """
    if names is None or other_names is None or list(names) == list(other_names):
        return list(range(count)) if count == other_count else [None] * count
    matches = ClassFinder(other_names).match_names(names)
    index_pairs = [(index, match) for index, match in enumerate(matches) if match is not None]
    # If at least half match at their own index, the rest differ only in spelling, such as "plane" and "airplane".
    if count == other_count and 2 * len(index_pairs) >= count and all(index == match for index, match in index_pairs):
        return list(range(count))
    return matches


def shorten_class_name(name: str) -> str:
    """Return "tench" for "n01440764 tench, Tinca tinca". A name without a WordNet id is returned unchanged."""
    wordnet_id, description = _split_wordnet_id(name)
    if wordnet_id and len(description) > 1:
        return description[1:].partition(",")[0]  # without the separator
    return name


def _split_wordnet_id(name: str) -> tuple[str, str]:
    """Return the leading WordNet id of `name`, or "" without one, and the remaining text."""
    match = _WORDNET_ID_PATTERN.match(name)
    return (match[0], name[match.end() :]) if match else ("", name)


def _normalize_class_name(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFC", name).casefold())).strip()
