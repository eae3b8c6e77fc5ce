"""Measure how the wall time and peak memory of `advtransfer run` grow with ten times the images or the views.

    python benchmarks/scaling.py --images cifar10 --surrogate a.yaml --victim b.yaml

Run it on an idle Linux machine.
"""

import tempfile

from benchmark_utils import make_parser, measure_python_process


def measure_run_command(options, image_count, attack_spec):
    with tempfile.TemporaryDirectory() as run_directory:
        return measure_python_process(
            *("-m", "advtransfer", "run", "--eps=8/255"),
            f"--images={options.images}",
            f"--surrogate={options.surrogate}",
            f"--victim={options.victim}",
            f"--limit={image_count}",
            f"--attack={attack_spec}",
            f"--out={run_directory}",
        )


def print_scaling_ratios(dimension, small_run, large_run):
    time_ratio = large_run.seconds / small_run.seconds
    memory_ratio = large_run.peak_megabytes / small_run.peak_megabytes
    print(
        f"Ten times the {dimension}: {small_run.seconds:.0f} s to {large_run.seconds:.0f} s ({time_ratio:.1f}x), "
        f"{small_run.peak_megabytes:.0f} MB to {large_run.peak_megabytes:.0f} MB ({memory_ratio:.2f}x)",
        flush=True,
    )


def main():
    parser = make_parser(__doc__)
    for option in ("--images", "--surrogate", "--victim"):
        parser.add_argument(option, required=True)
    parser.add_argument("--limit", type=int, default=1000, help="the image count of the small runs")
    options = parser.parse_args()

    print_scaling_ratios(
        "images",
        measure_run_command(options, options.limit, "mi-fgsm:steps=5"),
        measure_run_command(options, 10 * options.limit, "mi-fgsm:steps=5"),
    )
    print_scaling_ratios(
        "views",
        measure_run_command(options, options.limit, "vr-fgsm:samples=5"),
        measure_run_command(options, options.limit, "vr-fgsm:samples=50"),
    )


if __name__ == "__main__":
    main()
