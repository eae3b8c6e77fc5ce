"""Static discovery of the user's own source files that a Python file imports."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]


@cache
def is_user_file(path: Path) -> bool:
    """Return whether `path` is outside the standard library, the installed packages and this package."""
    libraries: list[str | Path] = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        _PACKAGE_DIRECTORY,
    ]
    return not any(path.resolve().is_relative_to(Path(library).resolve()) for library in libraries)


def find_imported_files(path: Path, package: str = "") -> dict[str, Path]:
    """Return the user's files that `path` imports, directly or indirectly, by module name.

    No file is executed, so imports inside function bodies are found too.

    Args:
        path: A Python source file. Its directory is searched before `sys.path`, as for a script.
        package: The package that contains `path`, for relative imports.
    """
    search_path = [] if package else [str(path.parent)]
    files: dict[str, Path] = {}
    pending = [(path, package)]
    while pending:
        for module_name in _list_import_names(*pending.pop()):
            for name, spec in _find_module_specs(module_name, search_path):
                file = Path(spec.origin or "")
                if name not in files and file.suffix == ".py" and is_user_file(file):
                    files[name] = file
                    pending.append((file, name if spec.submodule_search_locations else name.rpartition(".")[0]))
    return files


def _list_import_names(path: Path, package: str) -> Iterator[str]:
    """Yield the absolute names in the import statements of `path`. `from a import b` yields `a.b`."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # importing the file reports it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _find_module_specs(module_name: str, search_path: Sequence[str]) -> Iterator[tuple[str, ModuleSpec]]:
    """Yield the name and spec of `a`, `a.b` and `a.b.c` for `module_name` "a.b.c", while they exist."""
    name, *children = module_name.split(".")
    spec = PathFinder.find_spec(name, search_path)
    if spec is None or spec.origin is None:  # a regular package anywhere takes precedence over a namespace package
        spec = (getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)) or spec
    while spec is not None:
        yield name, spec
        if not children or not spec.submodule_search_locations:
            return
        child = children.pop(0)
        name, spec = f"{name}.{child}", PathFinder.find_spec(child, list(spec.submodule_search_locations))
