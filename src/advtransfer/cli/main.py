"""The `advtransfer` command."""

import errno
import io
import logging
import sys
from typing import Annotated

import typer

from advtransfer.cli.audit_command import handle_audit
from advtransfer.cli.compare_command import handle_compare
from advtransfer.cli.list_command import handle_list
from advtransfer.cli.process import tune_process
from advtransfer.cli.report_command import handle_report
from advtransfer.cli.reproduce_command import handle_reproduce
from advtransfer.cli.run_command import handle_demo, handle_eval, handle_run
from advtransfer.cli.train_command import handle_train
from advtransfer.core.errors import InputError
from advtransfer.core.memory import convert_allocation_errors
from advtransfer.core.text import escape_lines
from advtransfer.core.user_code import IMPORT_LOGGER

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("demo")(handle_demo)
app.command("audit")(handle_audit)
app.command("compare")(handle_compare)
app.command("run")(handle_run)
app.command("eval")(handle_eval)
app.command("report")(handle_report)
app.command("reproduce")(handle_reproduce)
app.command("train")(handle_train)
app.command("list")(handle_list)


class _StdoutHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(escape_lines(record.getMessage()), flush=True)


def _print_imported_files() -> None:
    """Name each Python file before it runs, since a model card or a study file can refer to one."""
    IMPORT_LOGGER.handlers = [_StdoutHandler()]
    IMPORT_LOGGER.setLevel(logging.INFO)
    IMPORT_LOGGER.propagate = False


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"advtransfer {version('advtransfer')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log each fallback of an optimization to stderr.")] = False,
) -> None:
    """Measure how adversarial examples transfer between image classifiers."""
    if verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("advtransfer").setLevel(logging.INFO)


def main() -> None:
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr: the encoding may lack a name's characters
    _print_imported_files()
    try:
        with convert_allocation_errors():
            app(prog_name="advtransfer")
    except (InputError, OSError) as error:
        message = f"Error: {error}"
        if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRORS:
            message += ". Finished chunks are kept: free some space, and the same command resumes."
        print(escape_lines(message), file=sys.stderr)
        sys.exit(2)
