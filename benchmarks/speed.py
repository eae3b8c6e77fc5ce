"""Compare passes per second with torchattacks and torchattack, for every combination of the options.

    pip install --no-deps --ignore-requires-python --target .peers torchattacks==3.5.1 torchattack==1.7.2
    python benchmarks/speed.py --attacks mi-fgsm --via api
    python benchmarks/speed.py --attacks mi-fgsm --via api --images 1 8 512 --random-weights

--via api times Python calls, in one process per model for advtransfer and one for the baselines. advtransfer's first
call includes optimizing the model; its repeated call and all baselines are timed after a warm-up. --via cli times
whole commands, startup included. Each baseline gets its best batch size. Run it on an idle Linux machine.
"""

import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from api_timing import (
    TimingConfig,
    Workload,
    measure_advtransfer,
    measure_baselines,
    measure_best_batch_sizes,
    measure_machine,
)
from benchmark_utils import make_parser, measure_python_process, print_table_header, print_table_row
from torchvision.io import write_png
from workloads import ATTACKS, CIFAR_RESNET, load_benchmark_model

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
CNN_NAMES = ["resnet34.tv_in1k", "resnet50.a1_in1k", "densenet121.tv_in1k", "mobilenetv2_100.ra_in1k"]
SURROGATE_SOURCE = """\
from workloads import load_benchmark_model

def load_surrogate():
    return load_benchmark_model({model_name!r}, {random_weights})
"""


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        return executor.submit(function, *arguments).result()


def list_baselines(workload, autocast):
    return [TimingConfig(library, autocast) for library in ATTACKS[workload.attack_name].baseline_libraries]


def print_api_table(workloads, machine):
    """Time the Python calls and print a row per workload and image count. Return the CNNs' speedups by case."""
    print_table_header(
        *("Attack", "Model", "Images", "First call", "Repeated call", "Baselines (batch size)"),
        *("Speedup, first / repeated", "Over autocast, first / repeated", "Of peak", "MB, advtransfer / baseline"),
    )
    cnn_speedups = defaultdict(list)
    for workload in workloads:
        timing_configs = list_baselines(workload, autocast=False)
        if machine.has_bf16:
            timing_configs += list_baselines(workload, autocast=True)
        advtransfer_timings = run_in_new_process(measure_advtransfer, workload)
        baseline_timings = run_in_new_process(measure_baselines, workload, timing_configs)
        for image_count, timing in advtransfer_timings.items():
            speedups = print_api_row(workload, image_count, timing, baseline_timings[image_count], machine)
            if workload.model_name in CNN_NAMES:
                for comparison, speedup in speedups.items():
                    cnn_speedups[f"{workload.attack_name}, {image_count} images, {comparison}"].append(speedup)
    return cnn_speedups


def print_api_row(workload, image_count, timing, baseline_timings, machine):
    """Print one row, and return the speedups over the fastest baseline by the name of the comparison."""
    pass_count = workload.count_passes(image_count)
    fastest_baselines = {}
    baseline_cells = []
    for timing_config, baseline in baseline_timings.items():
        mode = "autocast" if timing_config.autocast else "float32"
        fastest_baselines[mode] = min(baseline, fastest_baselines.get(mode, baseline))
        baseline_cells.append(
            f"{timing_config.library} {mode} {pass_count / baseline.seconds:.1f} ({baseline.batch_size})"
        )
    speedups = {}
    speedup_cells = {"float32": "", "autocast": ""}
    for mode, baseline in fastest_baselines.items():
        first_speedup = baseline.seconds / timing.first_call_seconds
        repeated_speedup = baseline.seconds / timing.repeated_call_seconds
        speedups |= {f"first call over {mode}": first_speedup, f"repeated call over {mode}": repeated_speedup}
        speedup_cells[mode] = f"{first_speedup:.2f} / {repeated_speedup:.2f}"
    print_table_row(
        workload.attack_name,
        workload.model_name,
        image_count,
        f"{pass_count / timing.first_call_seconds:.1f}",
        f"{pass_count / timing.repeated_call_seconds:.1f}",
        ", ".join(baseline_cells),
        *speedup_cells.values(),
        f"{timing.flop_count / timing.repeated_call_seconds / machine.peak_flops_per_second:.0%}",
        f"{timing.peak_megabytes:.0f} / {fastest_baselines['float32'].peak_megabytes:.0f}",
    )
    return speedups


def print_cli_table(workloads):
    """Time whole commands and print a row per workload and image count. Return the CNNs' speedups by case."""
    print_table_header(
        "Attack", "Model", "Images", "Command", "Baselines (batch size)", "Speedup", "MB, advtransfer / baseline"
    )
    cnn_speedups = defaultdict(list)
    for workload in workloads:
        best_batch_sizes = run_in_new_process(
            measure_best_batch_sizes, workload, list_baselines(workload, autocast=False)
        )
        for image_count in workload.image_counts:
            pass_count = workload.count_passes(image_count)
            baselines = []
            baseline_cells = []
            with tempfile.TemporaryDirectory() as image_directory:
                run_in_new_process(write_random_images, workload, image_count, image_directory)
                measurement = measure_run_command(workload, image_directory)
                for timing_config, best_batch_size in best_batch_sizes.items():
                    batch_size = min(best_batch_size, image_count)
                    baseline = measure_baseline_script(workload, timing_config.library, batch_size, image_directory)
                    baselines.append(baseline)
                    baseline_cells.append(f"{timing_config.library} {pass_count / baseline.seconds:.1f} ({batch_size})")
            fastest_baseline = min(baselines)
            speedup = fastest_baseline.seconds / measurement.seconds
            print_table_row(
                workload.attack_name,
                workload.model_name,
                image_count,
                f"{pass_count / measurement.seconds:.1f}",
                ", ".join(baseline_cells),
                f"{speedup:.2f}",
                f"{measurement.peak_megabytes:.0f} / {fastest_baseline.peak_megabytes:.0f}",
            )
            if workload.model_name in CNN_NAMES:
                cnn_speedups[f"{workload.attack_name}, {image_count} images, whole command"].append(speedup)
    return cnn_speedups


def write_random_images(workload, image_count, image_directory):
    image_size = load_benchmark_model(workload.model_name, workload.random_weights).size
    for index in range(image_count):
        write_png(torch.randint(256, (3, *image_size), dtype=torch.uint8), f"{image_directory}/{index}.png")


def measure_run_command(workload, image_directory):
    attack = ATTACKS[workload.attack_name]
    source = SURROGATE_SOURCE.format(model_name=workload.model_name, random_weights=workload.random_weights)
    with tempfile.TemporaryDirectory() as directory:
        # A study identifies a model by its name, so each copy gets its own file.
        surrogate_names = []
        for index in range(attack.model_count):
            path = Path(directory, f"surrogate{index}.py")
            path.write_text(source)
            surrogate_names.append(f"{path}:load_surrogate")
        return measure_python_process(
            *("-m", "advtransfer", "run", "--no-check", "--labels=none"),
            f"--images={image_directory}",
            f"--attack={attack.spec_template.format(steps=workload.steps)}",
            f"--surrogate={'+'.join(surrogate_names)}",
            f"--victim={surrogate_names[0]}",
            f"--out={directory}/run",
        )


def measure_baseline_script(workload, library, batch_size, image_directory):
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = [
            f"--library={library}",
            f"--attack={workload.attack_name}",
            f"--model={workload.model_name}",
            f"--steps={workload.steps}",
            f"--batch-size={batch_size}",
            f"--images={image_directory}",
            f"--out={output_directory}",
        ]
        if workload.random_weights:
            arguments.append("--random-weights")
        return measure_python_process(BENCHMARK_DIRECTORY / "baselines.py", *arguments)


def print_geometric_means(cnn_speedups):
    print()
    for case, speedups in cnn_speedups.items():
        if len(speedups) == len(CNN_NAMES):
            print(f"Geometric mean over the four CNNs ({case}): {statistics.geometric_mean(speedups):.2f}")


def configure_child_processes(peer_directory):
    sys.path.append(peer_directory)
    search_paths = [peer_directory, str(BENCHMARK_DIRECTORY), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))
    # Without this, an import that calls `torch.cuda.is_available` in the fork server disables CUDA in its children.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(["api_timing", "advtransfer.attacks.registry", "timm"])


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--models", nargs="+", help="default: four ImageNet CNNs, ViT-B and a CIFAR-10 ResNet-20")
    parser.add_argument("--attacks", nargs="+", default=list(ATTACKS), choices=ATTACKS)
    parser.add_argument("--images", nargs="+", type=int, default=[1, 8, 100], help="image counts")
    parser.add_argument("--via", nargs="+", default=["api", "cli"], choices=["api", "cli"])
    parser.add_argument("--steps", type=int, help="overrides each attack's default")
    parser.add_argument("--random-weights", action="store_true", help="build timm models without downloading weights")
    parser.add_argument("--peers", default=".peers", help="the directory that contains torchattacks and torchattack")
    options = parser.parse_args()

    vit_name = "vit_base_patch16_224" if options.random_weights else "google/vit-base-patch16-224"
    model_names = options.models or [*CNN_NAMES, vit_name, CIFAR_RESNET]
    workloads = [
        Workload(
            attack_name,
            model_name,
            steps=options.steps or ATTACKS[attack_name].default_steps,
            image_counts=tuple(options.images),
            random_weights=options.random_weights,
        )
        for attack_name, model_name in itertools.product(options.attacks, model_names)
    ]
    configure_child_processes(options.peers)
    machine = run_in_new_process(measure_machine)
    precision = "bf16" if machine.has_bf16 else "float32, so no autocast"
    print(f"{machine.name}; PyTorch {torch.__version__}")
    print(f"Peak: {machine.peak_flops_per_second / 1e9:.0f} GFLOP/s in {precision}. Speeds are passes per second.\n")
    if "api" in options.via:
        print_geometric_means(print_api_table(workloads, machine))
    if "cli" in options.via:
        print_geometric_means(print_cli_table(workloads))


if __name__ == "__main__":
    main()
