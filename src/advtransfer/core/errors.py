"""The exception for invalid user input, and helpers that build its messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

_MAX_LISTED_NAMES = 30


class InputError(ValueError):
    """An invalid argument, setting or input file. The message names the cause and the fix.

    The command line prints the message without a traceback and exits with status 2.

    Example:
        >>> import advtransfer as at
        >>> try:
        ...     at.attack("fgsm", eps=16)
        ... except at.InputError as error:
        ...     print("Did you mean 16/255?" in str(error))
        True
    """


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` names with commas, and append the number of omitted names."""
    all_names = [str(name) for name in names]
    joined = ", ".join(all_names[:max_count])
    omitted_count = len(all_names) - max_count
    return f"{joined} and {omitted_count} more" if omitted_count > 0 else joined


def make_unknown_name_error(
    kind: str, name: str, valid_names: Iterable[str], include_valid_names: bool = True
) -> InputError:
    """Return an error for an unknown `name` that suggests the closest of `valid_names`.

    Args:
        kind: The category of `name` in the message, such as "attack".
        name: The name that was not found.
        valid_names: The accepted names.
        include_valid_names: Whether the message lists `valid_names`. More than 30 are never listed.
    """
    choices = list(valid_names)
    close_matches = get_close_matches(name, choices, n=1, cutoff=0.5)
    message = f"Unknown {kind} '{name}'."
    if close_matches:
        message += f" Did you mean '{close_matches[0]}'?"
    if include_valid_names and 0 < len(choices) <= _MAX_LISTED_NAMES:
        message += f" Valid: {', '.join(choices)}."
    return InputError(message)


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import an optional dependency, or raise an `InputError` that names the extra that installs it."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"Cannot import the optional dependency {module_name} ({get_first_line(error)}). "
            f"Install advtransfer with the [{extra_name}] extra, or run: pip install {module_name}"
        ) from error
