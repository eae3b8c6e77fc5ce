"""Argument parsing, process timing and Markdown output for the benchmark scripts."""

import argparse
import os
import subprocess
import sys
import time
from typing import NamedTuple


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float


def make_parser(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def measure_python_process(*arguments):
    """Run Python with `arguments` in a new process, and return its wall time and peak resident memory (Linux only)."""
    command = [sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    stderr = process.stderr.read()
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"{' '.join(command)} exited with status {os.waitstatus_to_exitcode(wait_status)}:\n{stderr}")
    return Measurement(time.perf_counter() - start_time, resource_usage.ru_maxrss / 1024)


def print_table_header(*column_names):
    print_table_row(*column_names)
    print("|---" * len(column_names) + "|")


def print_table_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
