"""`advtransfer list`."""

import pkgutil
from typing import Annotated

import typer

from advtransfer.core.errors import make_unknown_name_error

# Functions that return a description for each name. Only the requested one is imported.
_LIST_FUNCTIONS = {
    "attacks": "advtransfer.attacks.registry:list_attacks",
    "defenses": "advtransfer.defenses.lookup:list_defenses",
    "measures": "advtransfer.measures:list_measures",
    "experiments": "advtransfer.papers.experiments:list_experiments",
    "architectures": "advtransfer.models.small.architectures:list_architectures",
}


def handle_list(kind: Annotated[str, typer.Argument(metavar="|".join(_LIST_FUNCTIONS))]) -> None:
    """List the built-in names of one kind, one per line."""
    if kind not in _LIST_FUNCTIONS:
        raise make_unknown_name_error("list", kind, _LIST_FUNCTIONS)
    descriptions = pkgutil.resolve_name(_LIST_FUNCTIONS[kind])()
    name_width = max(map(len, descriptions))
    for name, description in descriptions.items():
        print(f"{name:{name_width}}  {description}")
