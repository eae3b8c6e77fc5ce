"""`advtransfer report`."""

from typing import Annotated

from advtransfer.cli.shared_options import EmbedImagesFlag, RunDirectoryArgument, make_flag


def handle_report(
    run_path: RunDirectoryArgument,
    export: Annotated[
        bool, make_flag("--export", "Also write figures as PDF and SVG, and tables as CSV and LaTeX.")
    ] = False,
    embed_images: EmbedImagesFlag = None,
) -> None:
    """Rewrite the report and the summary of a run, finished or not."""
    from advtransfer import write_report
    from advtransfer.cli.terminal import print_findings, print_results
    from advtransfer.results.findings import read_findings
    from advtransfer.storage.run_directory import RunDirectory

    summary = write_report(run_path, export=export, embed_images=embed_images)
    if findings := read_findings(RunDirectory(run_path)):
        print_findings(run_path, findings, summary)
    else:
        print_results(run_path, summary)
