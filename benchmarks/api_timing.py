"""Timing of Python calls for speed.py, which runs each `measure_*` function in a new process."""

import ctypes
import gc
import re
import statistics
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from baselines import build_baseline_attack
from torch.utils.flop_counter import FlopCounterMode
from workloads import ATTACKS, EPS, build_random_timm_model, copy_surrogates, load_benchmark_model

import advtransfer as at
from advtransfer.engine.devices import describe_device, has_native_bf16, select_device

# A call is repeated until the calls add up to this, and the median is reported.
_MIN_TOTAL_SECONDS = 0.5
# On a CPU, a baseline attacks this many images (or one batch) of a larger job, and its time is extrapolated.
_CPU_BASELINE_IMAGE_COUNT = 16
# Batches below 64 do not saturate a GPU, and each new shape costs cuDNN's plan selection.
_CANDIDATE_BATCH_SIZES = {"cuda": (64, 128, 256, 512), "cpu": (1, 2, 4, 8, 16, 32, 64, 128, 256)}
# Tiny timm models that between them use convolutions, matrix multiplications and attention.
_WARM_UP_MODELS = ("test_resnet", "test_vit")


@dataclass(frozen=True)
class Workload:
    attack_name: str
    model_name: str
    steps: int
    image_counts: tuple[int, ...]
    random_weights: bool

    def count_passes(self, image_count):
        return image_count * self.steps * ATTACKS[self.attack_name].passes_per_step


class TimingConfig(NamedTuple):
    library: str
    autocast: bool = False


class MachineProfile(NamedTuple):
    name: str
    has_bf16: bool
    # Of matrix multiplication, in bf16 if `has_bf16` and otherwise in float32.
    peak_flops_per_second: float


class AdvtransferTiming(NamedTuple):
    first_call_seconds: float
    repeated_call_seconds: float
    peak_megabytes: float
    flop_count: int


class BaselineTiming(NamedTuple):
    seconds: float
    peak_megabytes: float
    batch_size: int


class AttackTimer:
    """Times one library's attack on new copies of a model."""

    def __init__(self, timing_config, attack_name, model):
        self.timing_config = timing_config
        self.attack_name = attack_name
        self.device = select_device(None)
        self.models = [surrogate.to(self.device) for surrogate in copy_surrogates(model, attack_name)]

    def time_call(self, image_count, batch_size, steps):
        """Return the seconds that attacking `image_count` random images takes, with the images on the device."""
        images = torch.randint(256, (image_count, 3, *self.models[0].size), device=self.device) / 255
        labels = torch.randint(10, (image_count,), device=self.device)
        batches = list(zip(images.split(batch_size), labels.split(batch_size), strict=True))
        attack = self._build_attack(steps)
        _synchronize_device(self.device)
        start_time = time.perf_counter()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.timing_config.autocast):
            for batch, batch_labels in batches:
                adversarial = attack(batch, batch_labels)
        _synchronize_device(self.device)
        seconds = time.perf_counter() - start_time
        if not adversarial.isfinite().all() or torch.equal(adversarial, batch):
            raise RuntimeError(f"{self.timing_config} got a zero or non-finite gradient from {self.models[0].name}.")
        return seconds

    def time_repeated_calls(self, image_count, batch_size, steps):
        durations = []
        while sum(durations) < _MIN_TOTAL_SECONDS:
            durations.append(self.time_call(image_count, batch_size, steps))
        return statistics.median(durations)

    def find_best_batch_size(self, max_batch_size):
        """Double the batch size until the throughput has failed to rise twice, and return the fastest size."""
        candidates = sorted({min(size, max_batch_size) for size in _CANDIDATE_BATCH_SIZES[self.device.type]})
        if len(candidates) == 1:
            return candidates[0]
        throughputs = {}
        for batch_size in candidates:
            try:
                seconds = self.time_call(batch_size, batch_size, steps=1)
                if seconds < 2 or self.device.type == "cuda":  # the first call may be mostly setup for the new shape
                    seconds = min(seconds, self.time_call(batch_size, batch_size, steps=1))
            except torch.OutOfMemoryError:
                break
            throughputs[batch_size] = batch_size / seconds
            if batch_size >= 4 * max(throughputs, key=throughputs.get):
                break
        return max(throughputs, key=throughputs.get, default=1)

    def _build_attack(self, steps):
        if self.timing_config.library != "advtransfer":
            return build_baseline_attack(self.timing_config.library, self.attack_name, steps, self.models)
        spec = ATTACKS[self.attack_name].spec_template.format(steps=steps)
        return partial(at.attack(spec, eps=EPS), self.models)


def measure_machine():
    device = select_device(None)
    has_bf16 = has_native_bf16(device)
    matrix_size = 8192 if device.type == "cuda" else 2048
    matrix = torch.rand(matrix_size, matrix_size, device=device, dtype=torch.bfloat16 if has_bf16 else torch.float32)
    durations = []
    for _ in range(10):
        start_time = time.perf_counter()
        torch.mm(matrix, matrix)
        _synchronize_device(device)
        durations.append(time.perf_counter() - start_time)
    return MachineProfile(describe_device(device), has_bf16, 2 * matrix_size**3 / min(durations))


def measure_advtransfer(workload):
    """Return an `AdvtransferTiming` per image count. Each first call includes optimizing the surrogates."""
    timing_config = TimingConfig("advtransfer")
    _load_libraries(timing_config, workload.attack_name)
    model = load_benchmark_model(workload.model_name, workload.random_weights)
    flops_per_pass = _count_flops_per_pass(model)
    timings = {}
    for image_count in workload.image_counts:
        timer = AttackTimer(timing_config, workload.attack_name, model)
        _reset_peak_memory(timer.device)
        first_call_seconds = timer.time_call(image_count, image_count, workload.steps)
        if timer.device.type == "cuda":  # CUDA graphs are captured during the second call
            timer.time_call(image_count, image_count, workload.steps)
        timings[image_count] = AdvtransferTiming(
            first_call_seconds,
            repeated_call_seconds=timer.time_repeated_calls(image_count, image_count, workload.steps),
            peak_megabytes=_get_peak_megabytes(timer.device),
            flop_count=flops_per_pass * workload.count_passes(image_count),
        )
    return timings


def measure_baselines(workload, timing_configs):
    """Return a `BaselineTiming` per image count and timing config, each after a warm-up and at its best batch size."""
    model = load_benchmark_model(workload.model_name, workload.random_weights)
    timings = {image_count: {} for image_count in workload.image_counts}
    for timing_config in timing_configs:
        _load_libraries(timing_config, workload.attack_name)
        timer = AttackTimer(timing_config, workload.attack_name, model)
        best_batch_size = timer.find_best_batch_size(max(workload.image_counts))
        for image_count in workload.image_counts:
            batch_size = min(best_batch_size, image_count)
            timed_count = image_count
            if timer.device.type == "cpu":
                timed_count = min(image_count, max(batch_size, _CPU_BASELINE_IMAGE_COUNT))
            _reset_peak_memory(timer.device)
            timer.time_call(timed_count, batch_size, steps=1)
            seconds = timer.time_repeated_calls(timed_count, batch_size, workload.steps) * image_count / timed_count
            timings[image_count][timing_config] = BaselineTiming(seconds, _get_peak_megabytes(timer.device), batch_size)
    return timings


def measure_best_batch_sizes(workload, timing_configs):
    model = load_benchmark_model(workload.model_name, workload.random_weights)
    return {
        timing_config: AttackTimer(timing_config, workload.attack_name, model).find_best_batch_size(
            max(workload.image_counts)
        )
        for timing_config in timing_configs
    }


def _load_libraries(timing_config, attack_name):
    """Attack tiny models, so that CUDA context creation, lazy imports and library loading precede any timing."""
    for model_name in _WARM_UP_MODELS:
        AttackTimer(timing_config, attack_name, build_random_timm_model(model_name)).time_call(1, 1, steps=1)


def _count_flops_per_pass(model):
    """Return twice the FLOPs of a forward call, since the input gradient costs as much again."""
    with FlopCounterMode(display=False) as counter:
        model(torch.rand(1, 3, *model.size))
    return 2 * counter.get_total_flops()


def _synchronize_device(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _reset_peak_memory(device):
    """Release the memory of earlier measurements, and restart the peak from the current usage."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM; see proc(5)


def _get_peak_megabytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024
