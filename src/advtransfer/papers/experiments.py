"""Experiment files: a study that uses the paper's model and attack names, and the paper's published values."""

from pathlib import Path
from typing import Any, Literal

from advtransfer.core.errors import make_unknown_name_error
from advtransfer.core.settings import OneOrMany, Settings, read_yaml

_DATA_DIRECTORY = Path(__file__).parent
# The suffixes of an experiment's parts, as in table-2a and table-2b.
_PART_SUFFIXES = "abc"


class PaperModel(Settings):
    """An entry of models.yaml. With neither `model` nor `train`, the model is omitted unless the user supplies one."""

    # The name to load.
    model: str | None = None
    # The architecture, if the model must be trained first.
    train: str | None = None
    defense: str | None = None
    # How the model differs from the paper's.
    note: str = ""


class Experiment(Settings):
    """The content of one experiment file."""

    title: str
    # "imagenet" is the validation set, which requires a license.
    images: Literal["imagenet", "nips17", "cifar10", "mnist"]
    # Additional `Study` settings.
    study: dict[str, Any]
    surrogates: OneOrMany[str]
    victims: OneOrMany[str]
    # Attack specs by the paper's name.
    attacks: dict[str, str]
    # The name of the measure table that is the experiment's result; None if the summary is.
    result_table: str | None = None
    # published[column][attack][surrogate] has one value per victim, or "-" where the paper has none. The column is
    # one of the result table. If the experiment has a single surrogate, its key is "zoo".
    published: dict[str, dict[str, dict[str, list[str]]]] = {}  # noqa: RUF012 (pydantic copies defaults)


def load_paper_models() -> dict[str, PaperModel]:
    """Return the entries of models.yaml by the paper's model name."""
    entries = read_yaml(_DATA_DIRECTORY / "models.yaml", keep_hyphens=True)
    return {name: PaperModel(**entry) for name, entry in entries.items()}


def load_experiment_parts(name: str) -> dict[str, Experiment]:
    """Return the experiment `name`, or all of its parts, such as vr/table-2a and vr/table-2b, by name."""
    parts = {
        part_name: Experiment(**read_yaml(path))
        for part_name, path in _find_experiment_files().items()
        if name in (part_name, _strip_part_suffix(part_name))
    }
    if not parts:
        raise make_unknown_name_error("experiment", name, list_experiments())
    return parts


def list_experiments() -> dict[str, str]:
    """Return the title of each experiment by name. The titles of an experiment's parts are joined."""
    part_titles: dict[str, list[str]] = {}
    for part_name, path in _find_experiment_files().items():
        part_titles.setdefault(_strip_part_suffix(part_name), []).append(read_yaml(path)["title"])
    return {name: " ".join(titles) for name, titles in part_titles.items()}


def _find_experiment_files() -> dict[str, Path]:
    paths = sorted(_DATA_DIRECTORY.glob("*/*.yaml"), key=_get_sort_key)
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def _get_sort_key(path: Path) -> tuple[Path, bool, int, str]:
    """Order by paper, tables before figures, then by number and part."""
    kind, _, number = _strip_part_suffix(path.stem).partition("-")
    return path.parent, kind == "figure", int(number), path.stem


def _strip_part_suffix(part_name: str) -> str:
    return part_name.rstrip(_PART_SUFFIXES)
