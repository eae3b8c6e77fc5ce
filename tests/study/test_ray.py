"""Ray opens ports and, by default, queries cloud metadata addresses, so it runs in a loopback-only namespace."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent
ISOLATION_COMMAND = ["unshare", "--map-root-user", "--net", sys.executable, DIRECTORY / "loopback_only.py"]


@pytest.mark.parametrize("scenario", ["two-nodes", "local-cluster", "missing-private-name"])
def test_ray_scenario_passes(project, scenario):
    if not shutil.which("unshare") or subprocess.run([*ISOLATION_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("cannot create a network namespace")
    python_path = os.pathsep.join(filter(None, [str(DIRECTORY.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"HOME": str(project), "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": python_path}
    command = [*ISOLATION_COMMAND, sys.executable, DIRECTORY / "ray_scenarios.py", scenario]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr[-3000:]
