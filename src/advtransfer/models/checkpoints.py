"""Loading of weights from a PyTorch checkpoint or a safetensors file, without executing code from the file."""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from advtransfer.core.errors import InputError, format_names, make_unknown_name_error

# The checkpoint keys under which training scripts store the state dict, in order of preference.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_EMA_KEY_PATTERN = re.compile(r"(^|_)ema(_|$)", re.IGNORECASE)
# The state of a loss or metric, which a Lightning module saves along with the network.
_TRAINING_STATE_PATTERN = re.compile(r"[^.]*(criterion|loss|metric|accuracy)[^.]*\.|n_averaged$", re.IGNORECASE)
# The constructors of common metadata. They are unpickled as `_IgnoredMetadata`, and never called.
_METADATA_GLOBALS = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    *("numpy.dtype", "numpy.ndarray", "pathlib.Path", "datetime.datetime", "datetime.date", "datetime.timedelta"),
)
_LFS_POINTER_HEADER = b"version https://git-lfs"


class _IgnoredMetadata:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def check_file_content(path: Path) -> None:
    """Raise an `InputError` if the model file at `path` is empty or a Git LFS pointer."""
    with path.open("rb") as file:
        header = file.read(len(_LFS_POINTER_HEADER))
    if not header:
        raise InputError(f"{path} is empty. Save or download it again.")
    if header == _LFS_POINTER_HEADER:
        raise InputError(f"{path} is a Git LFS pointer. Run 'git lfs pull' in its repository to download the file.")


def load_weights(
    module: nn.Module,
    path: Path,
    weights_key: str | None = None,
    weights_prefix: str | None = None,
    optional_prefixes: tuple[str, ...] = (),
) -> None:
    """Load the checkpoint at `path` into `module`, or raise an `InputError` if any key or shape differs.

    Args:
        module: The architecture.
        path: A PyTorch checkpoint or a safetensors file.
        weights_key: The key of the state dict in the checkpoint. Detected by default.
        weights_prefix: The prefix of the state dict keys to load. Detected by default.
        optional_prefixes: The key prefixes of layers that do not run in eval mode, whose weights may mismatch.
    """
    expected = module.state_dict()
    required_keys = [key for key in expected if not _is_batch_counter(key) and not key.startswith(optional_prefixes)]
    weights = _select_state_dict(_read_checkpoint(path), path, weights_key)
    if weights_prefix:
        prefix = weights_prefix.removesuffix(".") + "."
        weights = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
    weights = {
        key: tensor
        for key, tensor in _remove_wrapper_prefix(weights, required_keys, path).items()
        if (key in expected and tensor.shape == expected[key].shape)
        or key in required_keys
        or not (key.startswith(optional_prefixes) or _TRAINING_STATE_PATTERN.match(key))
    }
    mismatches = {
        "missing": [key for key in required_keys if key not in weights],
        "unexpected": [key for key in weights if key not in expected and not _is_batch_counter(key)],
        "shape mismatch": [
            f"{key} is {tuple(tensor.shape)} instead of {tuple(expected[key].shape)}"
            for key, tensor in weights.items()
            if key in expected and tensor.shape != expected[key].shape
        ],
    }
    if any(mismatches.values()):
        details = "; ".join(f"{kind}: {format_names(keys, max_count=3)}" for kind, keys in mismatches.items() if keys)
        raise InputError(
            f"The weights in {path} do not match the architecture ({details}). Check the card's "
            "architecture, classes, arguments and weights_prefix."
        )
    module.load_state_dict(weights, strict=False)


def _read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"Weights file not found: {path}.")
    check_file_content(path)
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    try:
        with torch.serialization.safe_globals(
            [argparse.Namespace, *((_IgnoredMetadata, name) for name in _METADATA_GLOBALS)]
        ):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} contains objects other than weights, and unpickling them could execute code. Save only the "
            "state dict: torch.save(model.state_dict(), path)."
        ) from None


def _select_state_dict(content: Any, path: Path, weights_key: str | None) -> Mapping[str, Tensor]:
    entries = content.items() if isinstance(content, Mapping) else ()
    nested_keys = [str(key) for key, value in entries if isinstance(value, Mapping)]
    if weights_key is not None:
        if weights_key not in nested_keys:
            raise make_unknown_name_error("weights_key", weights_key, nested_keys)
        content = content[weights_key]
    else:
        candidates = [key for key in _STATE_DICT_KEYS if key in nested_keys][:1]
        candidates += [key for key in nested_keys if _EMA_KEY_PATTERN.search(key) and _has_tensors(content[key])]
        if len(candidates) > 1:
            raise InputError(
                f"{path} has both regular and EMA weights. Set weights_key in the card to one of: "
                f"{format_names(candidates)}."
            )
        content = content[candidates[0]] if candidates else content
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        searched_keys = format_names([weights_key] if weights_key else _STATE_DICT_KEYS)
        raise InputError(f"{path} is not a state dict, and has none under the keys {searched_keys}. Set weights_key.")
    return content


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _remove_wrapper_prefix(weights: Mapping[str, Tensor], required_keys: list[str], path: Path) -> Mapping[str, Tensor]:
    """Remove the prefix under which `weights` has the most `required_keys`. Keys without it are kept."""
    required_key_set = set(required_keys)
    match_counts: Counter[str] = Counter()
    for key in weights:
        starts = [0, *(separator.end() for separator in re.finditer(r"\.", key))]
        match_counts.update(key[:start] for start in starts if key[start:] in required_key_set)
    prefixes = [prefix for prefix, count in match_counts.items() if count == len(required_keys)]
    if "" in prefixes or not match_counts:
        return weights
    if len(prefixes) > 1:
        raise InputError(
            f"{path} has several networks of this architecture. Set weights_prefix in the card to one of: "
            f"{format_names(prefixes)}"
        )
    ((prefix, _),) = match_counts.most_common(1)
    renamed = {key.removeprefix(prefix): tensor for key, tensor in weights.items()}
    # If two keys collide, keep all prefixes, so that the mismatch is reported.
    return renamed if len(renamed) == len(weights) else weights


def _is_batch_counter(key: str) -> bool:
    return key.endswith("num_batches_tracked")
