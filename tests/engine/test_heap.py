"""`reserve_heap` prevents repeated page faults, and leaves glibc's allocator settings unchanged."""

import json
import os
import platform
import subprocess
import sys

import pytest
from nets import make_noise_images, make_small_net

import advtransfer as at
from advtransfer.engine import heap
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.victim import VictimRunner

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")

# Each script runs in a new process without PyTorch, because glibc's thresholds depend on the allocation history.
SCRIPT_HEADER = """
import ctypes, json, resource, runpy, sys

heap = runpy.run_path(sys.argv[1])
glibc, reserve_heap = heap["_GLIBC"], heap["reserve_heap"]
glibc.sbrk.restype = ctypes.c_void_p
glibc.prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE: one fault per page

def count_page_faults(block_bytes):
    start_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    addresses = [glibc.malloc(block_bytes) for _ in range(2)]
    for address in addresses:
        ctypes.memset(address, 1, block_bytes)
        glibc.free(address)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_count
"""


def run_script(script):
    """Run `script` with default allocator settings, and return the JSON value that it prints."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD"))
    }
    command = [sys.executable, "-c", SCRIPT_HEADER + script, heap.__file__]
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def test_engine_and_victim_reserve_heap_for_their_activations(monkeypatch):
    block_counts = []
    monkeypatch.setattr(heap, "_allocate_top_block", lambda glibc, block_count: block_counts.append(block_count))
    models, images = [at.Model(make_small_net(0))], make_noise_images(16, shape=(3, 224, 224))
    with GradientEngine(models, images.shape[1:], "fp32", "cpu").activate():
        engine_block_count = block_counts[-1]
    block_counts.clear()
    VictimRunner(models, images.shape[1:], "cpu")(images)
    first_output_bytes = 16 * 8 * 224 * 224 * 4
    assert min(engine_block_count, block_counts[-1]) * heap._BLOCK_BYTES > 4 * first_output_bytes


def test_reserve_heap_reuses_pages_until_outermost_context_exits():
    fault_counts = run_script("""
counts = {}
with reserve_heap(200 << 20):
    counts["first"] = count_page_faults(40 << 20)
    with reserve_heap(100 << 20):
        pass
    counts["second"] = count_page_faults(40 << 20)
count_page_faults(40 << 20)
counts["after_exit"] = count_page_faults(40 << 20)
print(json.dumps(counts))
""")
    if fault_counts["first"] == 0:
        pytest.skip("the kernel does not count page faults")
    assert fault_counts["second"] < 0.05 * fault_counts["first"]
    assert fault_counts["after_exit"] > 0.4 * fault_counts["first"]


def test_reserve_heap_releases_address_space_on_exit():
    growth_bytes = run_script("""
initial_break = glibc.sbrk(0)
with reserve_heap(300 << 20):
    growth = {"inside": glibc.sbrk(0) - initial_break}
growth["after_exit"] = glibc.sbrk(0) - initial_break
print(json.dumps(growth))
""")
    assert growth_bytes["inside"] >= 300 << 20
    assert growth_bytes["after_exit"] < 64 << 20


def test_reserve_heap_keeps_dynamic_mmap_threshold_enabled():
    # After any `mallopt` call that sets a threshold, freeing an mmapped block would no longer raise the threshold.
    is_on_heap = run_script("""
with reserve_heap(100 << 20):
    pass
block_bytes = heap["_BLOCK_BYTES"] + (512 << 10)
is_on_heap = []
for _ in range(2):
    addresses = [glibc.malloc(block_bytes) for _ in range(4)]
    is_on_heap.append(max(addresses) < glibc.sbrk(0))
    for address in addresses:
        glibc.free(address)
print(json.dumps(is_on_heap))
""")
    assert is_on_heap == [False, True]
