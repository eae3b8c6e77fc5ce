"""The settings of a study, as options, a YAML file or Python arguments."""

import os
from collections.abc import Sized
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    computed_field,
    model_validator,
)

from advtransfer.core.errors import InputError
from advtransfer.core.resize_policy import ResizeSetting
from advtransfer.core.settings import OneOrMany, Settings, check_known_keys, read_yaml
from advtransfer.core.sizes import Size
from advtransfer.core.user_code import resolve_path, use_base_directory
from advtransfer.data.datasets import DATASET_SOURCES

_MAX_IMAGE_SIZE = 4096
_PLURAL_KEYS = {
    "surrogate": "surrogates",
    "victim": "victims",
    "attack": "attacks",
    "defense": "defenses",
    "seed": "seeds",
    "budget": "budgets",
    "measure": "measures",
}


def _convert_path_to_str(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _describe_source(value: Any) -> str | None:
    """Return a path or None unchanged, and the type and size of any other `value`, without its content."""
    if isinstance(value, str | None):
        return value
    if hasattr(value, "shape"):
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "shape"):
        return f"({_describe_source(value[0])}, {type(value[1]).__name__})"
    return f"{type(value).__name__} of length {len(value)}" if isinstance(value, Sized) else type(value).__name__


_PathString = Annotated[str, BeforeValidator(_convert_path_to_str)]
# A path, a name, or a Python object that holds the data. run.json records only a description of an object.
_DataSource = Annotated[Any, BeforeValidator(_convert_path_to_str), PlainSerializer(_describe_source)]


class CommonSettings(Settings):
    """The settings that a study and an audit share."""

    images: _DataSource
    labels: _DataSource = None
    eps: OneOrMany[Size] = ()
    norm: Literal["linf", "l2"] = "linf"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    size: Annotated[int, Field(ge=1, le=_MAX_IMAGE_SIZE)] | None = None
    resize: ResizeSetting = None
    limit: PositiveInt | None = None
    skip: NonNegativeInt = 0
    sample: PositiveInt | None = None
    label_offset: int = 0
    allow_unmatched: bool = False
    check: bool = True
    # Whether report.html contains images. None keeps the run directory's choice: at first, only for public data sets.
    embed_images: bool | None = None

    def resolve_paths_for(self, setting: str) -> AbstractContextManager[None]:
        """Return a context in which the relative paths of `setting` are resolved."""
        return nullcontext()

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if self.limit and self.sample:
            raise InputError(f"Cannot combine --limit {self.limit} with --sample {self.sample}. Keep one.")
        return self


class Study(CommonSettings):
    """The product of attacks, surrogates, perturbation bounds, seeds, pass budgets, victims and defenses.

    Each setting is also an option of `advtransfer run`; docs/studies.md describes them. Singular keys such as
    `victim` work too. In Python `images` may be a tensor, an array or a `Dataset`, a model a module or a function,
    an ensemble a list of models, an attack an `Attack` or a function, and a defense a `Defense`.
    """

    surrogates: OneOrMany[Any] = ()
    # Defaults to the surrogates' models.
    victims: OneOrMany[Any] = ()
    # Defaults to `auto`, unless `adversarial` is set.
    attacks: OneOrMany[Any] = ()
    # Directories of adversarial images that another tool made.
    adversarial: OneOrMany[_PathString] = ()
    defenses: OneOrMany[Any] = ()
    measures: OneOrMany[Any] = ()
    targeted: bool = False
    seeds: Annotated[OneOrMany[NonNegativeInt], Field(min_length=1)] = (0,)
    budgets: OneOrMany[PositiveInt] = ()
    only_correct: bool = False
    # Images per chunk.
    unit_size: PositiveInt | None = None
    # For each setting from a study file, that file's directory, which its relative paths start from.
    origins: dict[str, Path] = {}  # noqa: RUF012 (pydantic copies defaults)

    def __init__(self, /, **values: Any) -> None:
        values = _pluralize_keys(values)
        if not values.get("attacks") and not values.get("adversarial"):
            values["attacks"] = "auto"
        super().__init__(**values)

    @classmethod
    def from_file(cls, path: str | Path, **overrides: Any) -> Self:
        """Read a study from a YAML file.

        Args:
            path: The file. Relative paths in it start from its directory.
            overrides: Settings that replace the file's settings of the same name.
        """
        file_settings, overrides = _pluralize_keys(read_yaml(Path(path))), _pluralize_keys(overrides)
        origins = dict.fromkeys(file_settings.keys() - overrides.keys(), Path(path).parent)
        return cls(**file_settings | overrides | {"origins": origins})

    @computed_field  # type: ignore[prop-decorator]
    @property
    def public_images(self) -> bool:
        """Whether `images` is the name of a public data set, and not a local path of the same name."""
        is_dataset_name = isinstance(self.images, str) and self.images in DATASET_SOURCES
        with self.resolve_paths_for("images"):
            return is_dataset_name and not resolve_path(self.images).exists()

    def resolve_paths_for(self, setting: str) -> AbstractContextManager[None]:
        """Return a context in which relative paths start from the directory that `setting` was written in."""
        return use_base_directory(self.origins.get(setting, Path()))

    @model_validator(mode="after")
    def _validate_models(self) -> Self:
        if self.attacks and not self.surrogates:
            raise InputError("An attack needs a surrogate to take gradients from. Set --surrogate.")
        if not self.surrogates and not self.victims:
            raise InputError("The study has no model to score the images on. Set --victim.")
        if self.adversarial and (len(self.eps) != 1 or len(self.surrogates) > 1):
            raise InputError(
                "--adversarial needs exactly one --eps to verify, and at most one --surrogate, "
                f"got {len(self.eps)} and {len(self.surrogates)}."
            )
        return self


def _pluralize_keys(values: dict[str, Any]) -> dict[str, Any]:
    check_known_keys(values, [*Study.model_fields, *_PLURAL_KEYS], "study")
    for singular, plural in _PLURAL_KEYS.items():
        if singular in values and plural in values:
            raise InputError(f"Both {singular} and {plural} are set. Keep one, with a list for several values.")
    return {_PLURAL_KEYS.get(key, key): value for key, value in values.items()}
