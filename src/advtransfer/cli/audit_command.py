"""`advtransfer audit`."""

from typing import Annotated

import typer

from advtransfer.cli import shared_options as options
from advtransfer.cli.shared_options import IMAGES_PANEL, THREAT_PANEL, make_option
from advtransfer.core.errors import InputError


def handle_audit(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The model to audit: a name, a card or an export.")],
    images: options.ImagesOption = None,
    out: options.OutOption = None,
    fail_under: Annotated[
        list[str] | None,
        make_option(
            "--fail-under",
            "60%",
            "Exit with 1 if the robust accuracy may be below it (95% interval), and with 3 if the audit is "
            "inconclusive. 8/255=40% sets it for one eps. Repeatable.",
        ),
    ] = None,
    gate: Annotated[
        str | None,
        make_option(
            "--gate", "worst-case|transfer", "The robust accuracy that --fail-under reads. Default: worst-case."
        ),
    ] = None,
    defense: Annotated[
        str | None,
        make_option("--defense", "DEFENSE", "A defense in front of the model. Gradients use BPDA and EOT through it."),
    ] = None,
    twin: Annotated[
        str | None, make_option("--twin", "MODEL", "A differentiable model with the same outputs, to attack an export.")
    ] = None,
    surrogates: Annotated[
        list[str] | None, make_option("--surrogate", "MODEL", "Replaces the public surrogates. Repeatable.")
    ] = None,
    dry_run: options.DryRunFlag = False,
    no_check: options.NoCheckFlag = False,
    embed_images: options.EmbedImagesFlag = None,
    labels: options.LabelsOption = None,
    limit: options.LimitOption = None,
    sample: options.SampleOption = None,
    skip: options.SkipOption = None,
    size: Annotated[
        int | None, make_option("--size", "PX", "The image size. Default: the model's.", IMAGES_PANEL)
    ] = None,
    resize: options.ResizeOption = None,
    label_offset: options.LabelOffsetOption = None,
    allow_unmatched: options.AllowUnmatchedFlag = False,
    eps: Annotated[
        list[str] | None,
        make_option(
            "--eps", "SIZE", "The perturbation bound. Default: 4/255, 8/255 and 16/255. Repeatable.", THREAT_PANEL
        ),
    ] = None,
    norm: options.NormOption = None,
    pass_budget: Annotated[
        int | None,
        make_option(
            "--budget",
            "PASSES",
            "Run the transfer attack in full, with so many passes per image and eps.",
            THREAT_PANEL,
        ),
    ] = None,
    query_budget: Annotated[
        int | None,
        make_option("--queries", "N", "Run the query attack on every image, and not on a sample.", THREAT_PANEL),
    ] = None,
    seed: Annotated[int | None, make_option("--seed", "N", "Default: 0.", THREAT_PANEL)] = None,
    precision: options.PrecisionOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Measure one model's robust accuracy under transfer, gradient and query attacks."""
    if images is None:
        raise InputError("There are no images. Set --images PATH.")
    if out is None and not dry_run:
        raise InputError("There is no run directory. Set --out DIR.")
    settings = options.drop_unset(
        surrogates=surrogates,
        defense=defense,
        eps=eps,
        norm=norm,
        twin=twin,
        gate=gate,
        budget=pass_budget,
        queries=query_budget,
        seed=seed,
        precision=precision,
        fail_under=fail_under,
        labels=labels,
        limit=limit,
        sample=sample,
        skip=skip,
        size=size,
        resize=resize,
        label_offset=label_offset,
        allow_unmatched=allow_unmatched,
        check=not no_check,
        embed_images=embed_images,
    )

    from advtransfer.audit.audit_api import audit, estimate_audit_cost
    from advtransfer.cli.progress_bars import RichProgress
    from advtransfer.cli.terminal import print_audit_estimate, print_findings
    from advtransfer.results.summary import compute_summary
    from advtransfer.storage.run_directory import RunDirectory

    if dry_run or out is None:
        with RichProgress() as progress:
            estimate = estimate_audit_cost(model, images, out, device=device, progress=progress, **settings)
        print_audit_estimate(estimate)
        return
    with RichProgress() as progress:
        findings = audit(model, images, out, device=device, progress=progress, **settings)
    print_findings(out, findings, compute_summary(RunDirectory(out)))
    if findings.passed is False:
        raise typer.Exit(1 if findings.outcome == "fail" else 3)
