"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

IMAGES_PANEL, THREAT_PANEL, HARDWARE_PANEL = "Images", "Threat model and cost", "Hardware"


def make_option(name: str, metavar: str, help_text: str, panel: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar, help=help_text, rich_help_panel=panel, show_default=False)


def make_flag(name: str, help_text: str, panel: str | None = None) -> Any:
    return typer.Option(name, help=help_text, rich_help_panel=panel)


def drop_unset(**settings: Any) -> dict[str, Any]:
    """Return `settings` without those that are None, so that defaults and a study file's values apply."""
    return {name: value for name, value in settings.items() if value is not None}


RunDirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory: the --out of a run.")]
OutOption = Annotated[Path | None, make_option("--out", "DIR", "The run directory. The same command again resumes.")]
VictimsOption = Annotated[list[str] | None, make_option("--victim", "MODEL", "A model to score on. Repeatable.")]
DefensesOption = Annotated[
    list[str] | None, make_option("--defense", "DEFENSE", "Such as jpeg:quality=75, or none. Repeatable.")
]
NoCheckFlag = Annotated[bool, make_flag("--no-check", "Skip the checks of clean accuracy and of constant predictions.")]
DryRunFlag = Annotated[bool, make_flag("--dry-run", "Run all checks, show the plan and its cost, and write nothing.")]
EmbedImagesFlag = Annotated[
    bool | None,
    typer.Option(
        "--embed-images/--no-embed-images",
        help="Show images in report.html. Remembered for the run. Default: only for public data sets.",
        show_default=False,
    ),
]

DeviceOption = Annotated[
    str | None, make_option("--device", "NAME", "cpu, cuda or cuda:N. Default: CUDA if available.", HARDWARE_PANEL)
]
ShardOption = Annotated[
    str | None, make_option("--shard", "I/N", "Do one shard of the work; auto under torchrun or Slurm.", HARDWARE_PANEL)
]
RayOption = Annotated[
    str | None, make_option("--ray", "ADDRESS", "Run on a Ray cluster; local starts one.", HARDWARE_PANEL)
]

ImagesOption = Annotated[
    str | None, make_option("--images", "PATH", "A directory, a Parquet file, nips17, cifar10 or mnist.", IMAGES_PANEL)
]
LabelsOption = Annotated[str | None, make_option("--labels", "FILE", "A label table, folders, or none.", IMAGES_PANEL)]
LimitOption = Annotated[int | None, make_option("--limit", "N", "Take the first N images.", IMAGES_PANEL)]
SampleOption = Annotated[int | None, make_option("--sample", "N", "Take N images at random, by seed.", IMAGES_PANEL)]
SkipOption = Annotated[int | None, make_option("--skip", "N", "Skip the first N images.", IMAGES_PANEL)]
ResizeOption = Annotated[
    str | None,
    make_option("--resize", "POLICY", "Such as squash or center:crop_pct=0.875. Default: the model's.", IMAGES_PANEL),
]
LabelOffsetOption = Annotated[
    int | None, make_option("--label-offset", "N", "Add N to labels and targets.", IMAGES_PANEL)
]
AllowUnmatchedFlag = Annotated[
    bool, make_flag("--allow-unmatched", "Keep only the images that have both a file and a label.", IMAGES_PANEL)
]

NormOption = Annotated[str | None, make_option("--norm", "linf|l2", "The norm of --eps. Default: linf.", THREAT_PANEL)]
PrecisionOption = Annotated[
    str | None, make_option("--precision", "auto|fp32|bf16|fp16", "Of the surrogates. Default: auto.", THREAT_PANEL)
]
