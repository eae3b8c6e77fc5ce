"""Run by test_ray.py, in a network namespace that has only loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import read_run_outputs

import advtransfer as at

# Each process that runs the view creates a file here, named after its pid.
PID_DIRECTORY = Path("workers").absolute()
# While this file exists, the view is slower, so that the first worker leaves tasks for the second.
THROTTLE_FILE = Path("throttle").absolute()
PLUGIN_SOURCE = f"""
import os, pathlib, time
from advtransfer.attacks import View

class SlowIdentity(View):
    def apply(self, rows, copy, draws):
        pathlib.Path({str(PID_DIRECTORY)!r}, str(os.getpid())).touch()
        time.sleep(0.8 if os.path.exists({str(THROTTLE_FILE)!r}) else 0.1)
        return rows * 1
"""
STUDY = at.Study(
    images="photos",
    surrogates="a.yaml+c.yaml",
    victims="b.yaml",
    attacks=["vr-igsm:samples=2,views=plugin.py:SlowIdentity", "mgaa:tasks=3,inner_steps=1"],
    unit_size=2,
)


def wait_for_workers(count):
    """Return the pids of the processes that have run the view, the most recently active one last."""
    while len(pid_files := sorted(PID_DIRECTORY.iterdir(), key=lambda path: path.stat().st_mtime)) < count:
        time.sleep(0.01)
    return [int(path.name) for path in pid_files]


def check_two_nodes_survive_killed_worker():
    from ray.cluster_utils import Cluster

    at.run_study(STUDY, "reference", device="cpu")
    shutil.rmtree(PID_DIRECTORY)
    PID_DIRECTORY.mkdir()
    THROTTLE_FILE.touch()
    killed_pids = []

    def kill_active_worker():
        killed_pids.append(wait_for_workers(2)[-1])
        os.kill(killed_pids[0], signal.SIGKILL)
        THROTTLE_FILE.unlink()

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    cluster.add_node(num_cpus=1)
    threading.Thread(target=kill_active_worker, daemon=True).start()
    try:
        at.run_study(STUDY, "ray", device="cpu", ray=cluster.address)
    finally:
        cluster.shutdown()
    assert killed_pids and os.getpid() not in wait_for_workers(1)
    assert read_run_outputs("ray") == read_run_outputs("reference")


def check_local_cluster_has_no_dashboard():
    process_lines = []

    def list_processes():
        wait_for_workers(1)
        listing = subprocess.run(["ps", "-wweo", "netns,args"], capture_output=True, text=True).stdout
        namespace = str(Path("/proc/self/ns/net").stat().st_ino)
        process_lines.extend(line for line in listing.splitlines() if line.split()[0] == namespace)

    threading.Thread(target=list_processes, daemon=True).start()
    assert not at.run_study(STUDY, "ray", ray="local")["partial"].any()
    assert any("gcs_server" in line for line in process_lines), process_lines
    assert not any("dashboard.py" in line for line in process_lines), process_lines


def check_local_cluster_is_refused_without_private_name():
    import ray
    from ray._private.node import Node

    del Node.start_api_server
    with pytest.raises(at.InputError, match="start_api_server"):
        at.run_study(STUDY, "ray", ray="local")
    assert not ray.is_initialized()


SCENARIOS = {
    "two-nodes": check_two_nodes_survive_killed_worker,
    "local-cluster": check_local_cluster_has_no_dashboard,
    "missing-private-name": check_local_cluster_is_refused_without_private_name,
}

if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    torch.set_num_threads(1)
    Path("plugin.py").write_text(PLUGIN_SOURCE)
    PID_DIRECTORY.mkdir()
    SCENARIOS[sys.argv[1]]()
