"""Connecting to Ray. This is the only module that touches Ray's private names."""

import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from advtransfer.core.errors import InputError, get_first_line, import_extra

# By default a local cluster listens on every interface. These keep it on loopback, behind a token.
_LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
# pyproject.toml bounds Ray's version for the sake of these patches. The constants are read from the environment when
# Ray is first imported, which the caller may have done already.
_PATCHES: dict[str, object] = {
    # Under `uv run`, Ray would upload the working directory to the cluster and start each worker through uv.
    "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
}
_LOCAL_PATCHES = {
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    # This server queries the cloud metadata addresses, even with usage reporting and the dashboard off.
    "ray._private.node.Node.start_api_server": lambda *args, **kwargs: None,
}


@contextmanager
def connect_ray(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`. "local" starts a cluster that lasts as long as the context."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0"} | (_LOCAL_ENVIRONMENT if address == "local" else {})
    with mock.patch.dict(os.environ, environment):
        ray = import_extra("ray", "ray")
        if ray.is_initialized():
            yield ray
            return
        _initialize_ray(ray, address)
        try:
            yield ray
        finally:
            ray.shutdown()


def _initialize_ray(ray: Any, address: str) -> None:
    patches = _PATCHES | (_LOCAL_PATCHES if address == "local" else {})
    with ExitStack() as stack:
        for target, replacement in patches.items():
            _check_patch_target(target, ray.__version__)
            stack.enter_context(mock.patch(target, replacement))
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Cannot connect to Ray at {address}: {get_first_line(error)}") from None


def _check_patch_target(target: str, ray_version: str) -> None:
    try:
        pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        raise InputError(
            f"Cannot configure Ray {ray_version} safely, because it has no {target}. Install the Ray version of the "
            "[ray] extra."
        ) from None
