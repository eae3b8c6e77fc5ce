"""`advtransfer run`, `demo` and `eval`."""

from pathlib import Path
from typing import Annotated

import typer

from advtransfer.cli import shared_options as options
from advtransfer.cli.shared_options import HARDWARE_PANEL, IMAGES_PANEL, THREAT_PANEL, make_flag, make_option
from advtransfer.core.errors import InputError


def handle_run(
    study_file: Annotated[
        Path | None, typer.Argument(metavar="[STUDY.yaml]", help="A study file. Options override its settings.")
    ] = None,
    out: options.OutOption = None,
    surrogates: Annotated[
        list[str] | None,
        make_option("--surrogate", "MODEL", "A model to take gradients from; a+b is an ensemble. Repeatable."),
    ] = None,
    victims: options.VictimsOption = None,
    attacks: Annotated[
        list[str] | None, make_option("--attack", "ATTACK", "Default: auto, which is not AutoAttack. Repeatable.")
    ] = None,
    adversarial: Annotated[
        list[str] | None,
        make_option("--adversarial", "DIR", "Images that another tool made from --images. Repeatable."),
    ] = None,
    defenses: options.DefensesOption = None,
    measures: Annotated[
        list[str] | None, make_option("--measure", "MEASURE", "From `advtransfer list measures`. Repeatable.")
    ] = None,
    dry_run: options.DryRunFlag = False,
    no_check: options.NoCheckFlag = False,
    embed_images: options.EmbedImagesFlag = None,
    images: options.ImagesOption = None,
    labels: options.LabelsOption = None,
    limit: options.LimitOption = None,
    sample: options.SampleOption = None,
    skip: options.SkipOption = None,
    only_correct: Annotated[
        bool, make_flag("--only-correct", "Take only images that every model classifies correctly.", IMAGES_PANEL)
    ] = False,
    size: Annotated[
        int | None, make_option("--size", "PX", "The image size. Default: the first surrogate's.", IMAGES_PANEL)
    ] = None,
    resize: options.ResizeOption = None,
    label_offset: options.LabelOffsetOption = None,
    allow_unmatched: options.AllowUnmatchedFlag = False,
    eps: Annotated[
        list[str] | None,
        make_option("--eps", "SIZE", "The perturbation bound. Default: 16/255. Repeatable.", THREAT_PANEL),
    ] = None,
    norm: options.NormOption = None,
    targeted: Annotated[
        bool, make_flag("--targeted", "Use the label table's target classes, or random ones.", THREAT_PANEL)
    ] = False,
    seeds: Annotated[list[int] | None, make_option("--seed", "N", "Default: 0. Repeatable.", THREAT_PANEL)] = None,
    pass_budgets: Annotated[
        list[int] | None,
        make_option("--budget", "PASSES", "The pass budget per image for each attack. Repeatable.", THREAT_PANEL),
    ] = None,
    precision: options.PrecisionOption = None,
    device: options.DeviceOption = None,
    shard: options.ShardOption = None,
    ray: options.RayOption = None,
    chunk_size: Annotated[
        int | None, make_option("--unit-size", "N", "Images per chunk of work.", HARDWARE_PANEL)
    ] = None,
) -> None:
    """Attack surrogates, measure the attack success rate on victims, and write a report."""
    from advtransfer.study.config import Study

    if study_file is None and images is None:
        raise InputError("There are no images. Set --images PATH, or give a study file. See `advtransfer run --help`.")
    settings = options.drop_unset(
        images=images,
        labels=labels,
        surrogates=surrogates,
        victims=victims,
        attacks=attacks,
        adversarial=adversarial,
        defenses=defenses,
        measures=measures,
        eps=eps,
        norm=norm,
        seeds=seeds,
        budgets=pass_budgets,
        precision=precision,
        size=size,
        resize=resize,
        limit=limit,
        skip=skip,
        sample=sample,
        label_offset=label_offset,
        unit_size=chunk_size,
        embed_images=embed_images,
        # An absent flag must not override a study file.
        targeted=True if targeted else None,
        only_correct=True if only_correct else None,
        allow_unmatched=True if allow_unmatched else None,
        check=False if no_check else None,
    )
    study = Study.from_file(study_file, **settings) if study_file else Study(**settings)
    if out is None and not dry_run:
        raise InputError("There is no run directory. Set --out DIR.")

    from advtransfer.cli.progress_bars import RichProgress
    from advtransfer.cli.terminal import print_cost_estimate, print_results
    from advtransfer.study.api import estimate_cost, run_study
    from advtransfer.study.resolution.resolve import resolve_study

    if dry_run or out is None:
        with RichProgress() as progress:
            progress.begin_stage("Loading models")
            estimate = estimate_cost(resolve_study(study), out, device, progress)
        print_cost_estimate(estimate)
        return
    with RichProgress() as progress:
        summary = run_study(study, out, device=device, shard=shard, ray=ray, progress=progress)
    print_results(out, summary)


def handle_demo(
    out: Annotated[Path, make_option("--out", "DIR", "Default: advtransfer-demo.")] = Path("advtransfer-demo"),
    device: options.DeviceOption = None,
) -> None:
    """Run a small study and an audit on real models and sample photos."""
    from advtransfer.audit.audit_api import audit
    from advtransfer.cli.progress_bars import RichProgress
    from advtransfer.cli.terminal import print_findings, print_results
    from advtransfer.results.summary import compute_summary
    from advtransfer.storage.run_directory import RunDirectory
    from advtransfer.study.api import run_study
    from advtransfer.study.demo import AUDIT_SETTINGS, AUDITED_MODEL, create_demo_study

    audit_path = out / "audit"
    with create_demo_study() as study:
        with RichProgress() as progress:
            summary = run_study(study, out, device=device, progress=progress)
        print_results(out, summary)
        with RichProgress() as progress:
            findings = audit(
                AUDITED_MODEL, study.images, audit_path, device=device, progress=progress, **AUDIT_SETTINGS
            )
    print_findings(audit_path, findings, compute_summary(RunDirectory(audit_path)))


def handle_eval(
    run_path: options.RunDirectoryArgument,
    victims: options.VictimsOption = None,
    defenses: options.DefensesOption = None,
    no_check: options.NoCheckFlag = False,
    device: options.DeviceOption = None,
    shard: options.ShardOption = None,
    ray: options.RayOption = None,
) -> None:
    """Score a run's saved adversarial images on more victims or defenses."""
    from advtransfer.cli.progress_bars import RichProgress
    from advtransfer.cli.terminal import print_results
    from advtransfer.study.api import score_run

    with RichProgress() as progress:
        summary = score_run(
            run_path,
            victims,
            defenses or (),
            check=not no_check,
            device=device,
            shard=shard,
            ray=ray,
            progress=progress,
        )
    print_results(run_path, summary)
