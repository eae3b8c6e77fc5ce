"""`advtransfer reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from advtransfer.cli import shared_options as options
from advtransfer.cli.shared_options import make_flag, make_option
from advtransfer.core.errors import InputError


def handle_reproduce(
    experiment: Annotated[str, typer.Argument(metavar="EXPERIMENT", help="From `advtransfer list experiments`.")],
    out: Annotated[Path, make_option("--out", "DIR", "The run directory. The same command again resumes.")],
    images: Annotated[str | None, make_option("--images", "PATH", "Other images, or your copy of the paper's.")] = None,
    limit: Annotated[int | None, make_option("--limit", "N", "Take the first N images.")] = None,
    models: Annotated[
        list[str] | None,
        make_option("--model", "NAME=MODEL", "Substitute a model of the paper; none removes it. Repeatable."),
    ] = None,
    trained_directory: Annotated[
        Path, make_option("--trained", "DIR", "Holds the output directories of train. Default: models.")
    ] = Path("models"),
    settings: Annotated[
        list[str] | None,
        make_option("--set", "KEY=VALUE", "Change a setting of the attacks, such as tasks=10. Repeatable."),
    ] = None,
    precision: Annotated[str, make_option("--precision", "auto|fp32|bf16|fp16", "Default: fp32.")] = "fp32",
    dry_run: Annotated[bool, make_flag("--dry-run", "Show only the substitutions and the cost.")] = False,
    device: options.DeviceOption = None,
    shard: options.ShardOption = None,
    ray: options.RayOption = None,
) -> None:
    """Run a table or figure of either paper, and print the published values beside the measured ones."""
    from advtransfer.papers.experiments import load_experiment_parts
    from advtransfer.papers.substitution import ExperimentOverrides, resolve_experiments

    overrides = ExperimentOverrides(
        images, limit, _parse_assignments(models), trained_directory, _parse_assignments(settings), precision
    )
    experiments = resolve_experiments(load_experiment_parts(experiment), overrides)
    # The parts of an experiment, such as table-2a and table-2b, get the subdirectories a and b.
    run_paths = {name: out / name[-1] if len(experiments) > 1 else out for name in experiments}

    from advtransfer.cli.console import print_line
    from advtransfer.cli.progress_bars import RichProgress
    from advtransfer.cli.terminal import print_comparison, print_cost_estimate
    from advtransfer.papers.published import adopt_stored_specs, format_comparison, reproduce_experiment
    from advtransfer.study.api import estimate_cost
    from advtransfer.study.resolution.resolve import resolve_study

    experiments = {name: adopt_stored_specs(resolved, run_paths[name]) for name, resolved in experiments.items()}
    for name, resolved in experiments.items():
        print_line(f"\n{name}: {resolved.experiment.title}", "bold")
        for substitution in resolved.substitutions:
            print_line(f"Substitution: {substitution}")
        with RichProgress() as progress:
            progress.begin_stage("Loading models")
            estimate = estimate_cost(resolve_study(resolved.study), run_paths[name], device, progress)
        print_cost_estimate(estimate)
        if defended_victims := [victim for victim, (_, defense) in resolved.victims.items() if defense]:
            print_line(f"The estimate excludes scoring {', '.join(defended_victims)}.")
    if dry_run:
        return
    for name, resolved in experiments.items():
        with RichProgress() as progress:
            comparison = reproduce_experiment(
                name, resolved, run_paths[name], device=device, shard=shard, ray=ray, progress=progress
            )
        print_line(f"\n{name}: {resolved.experiment.title}", "bold")
        print_comparison(run_paths[name], format_comparison(comparison), resolved.experiment.result_table)


def _parse_assignments(assignments: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments or ():
        name, _, value = assignment.partition("=")
        if not value or values.get(name, value) != value:
            raise InputError(f"Cannot use '{assignment}'. Write NAME=VALUE, once for each name.")
        values[name] = value
    return values
