"""Parsing of label strings, either integers or class names, to the indices of one label space."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from advtransfer.core.errors import InputError, format_names
from advtransfer.core.label_space import NO_CLASS, ClassFinder, Indices, LabelSpace
from advtransfer.data.image_set import ImageSet

# Number formats of spreadsheets and NumPy.
_NUMBER_PATTERN = re.compile(r"[+-]?\d{1,15}([.,]\d+)?([eE][+-]\d\d?)?")
# An integer with three decimals or, in another locale, a multiple of 1000.
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]000")
TEXT_ORDER_HINT = (
    "If the model was trained with ImageFolder on numbered directories, its classes are sorted as text (1, 10, 2): "
    "set 'classes' in a model card to the training directory, and omit --label-offset."
)


def parse_integer(text: str) -> int | None:
    """Return the integer in `text`, such as "305", "305.0", "305,0" or "3.05e+02", or None if it is not one."""
    if not _NUMBER_PATTERN.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 1e15 else None


def is_integer_column(values: Iterable[str]) -> bool:
    """Return whether `parse_integer` accepts all `values`."""
    return all(parse_integer(value) is not None for value in set(values))


class LabelParser:
    """Converts the labels or targets of an image set to class indices.

    Args:
        images: The image set.
        label_space: The label space of the result.
        owner_name: The model, data set or run that defines `label_space`, for error messages.
        offset: The value of `--label-offset`, which is added to numeric labels.
    """

    def __init__(self, images: ImageSet, label_space: LabelSpace, owner_name: str, offset: int) -> None:
        self._images = images
        self._label_space = label_space
        self._owner_name = owner_name
        self._offset = offset
        self._class_finder = ClassFinder(label_space.names or ())

    def parse_column(self, values: Sequence[str], kind: str) -> Indices:
        """Return the class index for each of `values`, one per image. `kind` is "label" or "target"."""
        missing_names = [name for name, value in zip(self._images.names, values, strict=True) if not value]
        if missing_names:
            raise InputError(f"Missing {kind} for {format_names(missing_names)}. Set it for all images or for none.")
        integers = {value: number for value in set(values) if (number := parse_integer(value)) is not None}
        first_name_index = next((index for index, value in enumerate(values) if value not in integers), None)
        if first_name_index is None:
            self._validate_separators(integers, kind)
            indices = self._convert_integers(np.array([integers[value] for value in values]))
            self._validate_range(indices, values, kind)
            return indices
        if integers and not self._class_finder.find_candidates(values[first_name_index]):
            raise InputError(
                f"The {kind} of {self._images.names[first_name_index]} is '{values[first_name_index]}', but other "
                f"{kind}s in {self._images.label_source} are integers. Write it as an integer, without separators."
            )
        indices_by_name = {name: self._find_class_index(name) for name in dict.fromkeys(values)}
        return np.array([indices_by_name[name] for name in values])

    def _validate_separators(self, integers: Mapping[str, int], kind: str) -> None:
        """Reject a value such as "1.000" if it may be class 1000: no other value shows that it has decimals."""
        max_label = self._label_space.count + self._images.first_index - self._offset
        ambiguous_values = {
            value
            for value, number in integers.items()
            if _THOUSANDS_PATTERN.fullmatch(value) and number * 1000 <= max_label
        }
        if ambiguous_values and not any(re.search(r"[.,]000$", value) for value in integers.keys() - ambiguous_values):
            value = min(ambiguous_values)
            raise InputError(
                f"The {kind} '{value}' in {self._images.label_source} may be {integers[value]} or "
                f"{integers[value] * 1000}. Write it as an integer, without separators."
            )

    def _convert_integers(self, integers: Indices) -> Indices:
        shifted_integers = integers - self._images.first_index + self._offset
        # If all class names are numbers, such as "1", "10" and "2", labels refer to these names and not to indices.
        names = self._label_space.names or ()
        indices_by_number = {int(name): index for index, name in enumerate(names) if name.isdecimal()}
        if len(indices_by_number) == self._label_space.count:
            return np.array([indices_by_number.get(number, NO_CLASS) for number in shifted_integers.tolist()])
        return shifted_integers

    def _find_class_index(self, name: str) -> int:
        hint = (
            f"The labels were read from {self._images.label_source}; to override that, use --labels FILE "
            "or --labels none."
        )
        if not self._label_space.names:
            raise InputError(
                f"The label '{name}' is a class name, but no model declares class names, and the class order is never "
                f"guessed. List the names under 'classes' in a model card. {hint}"
            )
        try:
            return self._class_finder.find_index(name, self._owner_name)
        except InputError as error:
            raise InputError(f"{error} {hint}") from None

    def _validate_range(self, indices: Indices, values: Sequence[str], kind: str) -> None:
        class_count = self._label_space.count
        invalid_image_indices = np.flatnonzero((indices < 0) | (indices >= class_count))
        if len(invalid_image_indices) == 0:
            return
        image_index = int(invalid_image_indices[0])
        min_label = self._images.first_index - self._offset
        message = (
            f"The {kind} of {self._images.names[image_index]} is {values[image_index]}, but the classes of "
            f"{self._owner_name} are numbered {min_label} to {min_label + class_count - 1} in "
            f"{self._images.label_source}."
        )
        correction = -1 if indices[image_index] > 0 else 1
        if indices.min() + correction >= 0 and indices.max() + correction < class_count:
            message += f" If the {kind}s are off by one, use --label-offset {self._offset + correction}."
            if class_count >= 10 and not self._label_space.names:
                message += f" {TEXT_ORDER_HINT}"
        raise InputError(message)
