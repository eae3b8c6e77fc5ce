"""Measure the wall time and peak memory of the commands other than the attack itself, on few and on many images.

    python benchmarks/features.py --images cifar10 --surrogate resnet20.yaml --victim lenet.yaml

The images need labels. Run it on an idle Linux machine.
"""

import tempfile
from pathlib import Path

from benchmark_utils import make_parser, measure_python_process, print_table_header, print_table_row

DEFENSES = ["jpeg", "bit-depth", "rotate", "gaussian-noise", "gaussian-blur", "resize-pad", "nips-r3"]
MEASURES = ["gradient-cosine:samples=2", "perturbation-cosine", "boundary-map:samples=100", "capacity"]


def build_commands(options, image_count, output_directory):
    """Return each command's arguments by its row label. Later commands use the run directory of the first."""
    run_directory = output_directory / "run"
    victim_option = f"--victim={options.victim}"
    limit_option = f"--limit={image_count}"
    run_command = ["run", f"--images={options.images}", f"--surrogate={options.surrogate}", victim_option]
    run_command += ["--attack=fgsm", "--eps=4/255", limit_option, f"--out={run_directory}"]
    train_command = ["train", "lenet", f"--data={options.images}", limit_option, "--epochs=1"]
    defense_options = [f"--defense={spec}" for spec in DEFENSES]
    measure_options = [f"--measure={spec}" for spec in MEASURES]
    return {
        "`run` with FGSM": run_command,
        "`run` again, with no work left": run_command,
        "`report`": ["report", run_directory],
        "`eval` on one more victim": ["eval", run_directory, f"--victim={options.surrogate}"],
        "`eval` with seven defenses": ["eval", run_directory, victim_option, *defense_options],
        "`run` with four measures": [*run_command, *measure_options],
        "`train`, one epoch of LeNet": [*train_command, f"--out={output_directory / 'model'}"],
    }


def measure_command(arguments):
    """Run advtransfer with `arguments`, and return its wall time and peak memory as text."""
    seconds, peak_megabytes = measure_python_process("-m", "advtransfer", *arguments)
    seconds_format = ".2g" if seconds < 10 else ".0f"
    return f"{seconds:{seconds_format}} s, {peak_megabytes:.0f} MB"


def main():
    parser = make_parser(__doc__)
    for option in ("--images", "--surrogate", "--victim"):
        parser.add_argument(option, required=True)
    parser.add_argument("--counts", nargs="+", type=int, default=[100, 10_000], help="image counts")
    options = parser.parse_args()

    print(f"`--help`: {measure_command(['--help'])}. `list attacks`: {measure_command(['list', 'attacks'])}.\n")
    print_table_header("Images", *options.counts)
    with tempfile.TemporaryDirectory() as directory:
        columns = [build_commands(options, count, Path(directory, str(count))) for count in options.counts]
        for row_label in columns[0]:
            print_table_row(row_label, *(measure_command(commands[row_label]) for commands in columns))


if __name__ == "__main__":
    main()
