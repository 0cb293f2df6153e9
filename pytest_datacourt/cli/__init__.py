"""The `datacourt` command. Only the module of the selected subcommand is imported.

Those modules import heavy libraries inside their functions, so that `--help` is fast and the previous
report is invalidated first.
"""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pytest_datacourt.core.text import escape_terminal_text
from pytest_datacourt.errors import CrashError, DatacourtError

# For each subcommand NAME: the module with `add_NAME_arguments` and `run_NAME_command`, and a summary.
COMMANDS = {
    "init": ("dataset", "write settings, a contract and a workflow that fit a manifest"),
    "audit": ("gate", "audit a manifest and check its contracts"),
    "split": ("dataset", "repair a manifest's splits, or create new ones"),
    "diff": ("gate", "show what changed since a base"),
    "contamination": ("gate", "find images that are also in a reference set"),
    "waive": ("gate", "accept the current failing findings, with a reason"),
    "review": ("review", "queue cases, and record decisions on them"),
    "ledger": ("review", "verify and show the ledger, or record an audit in it"),
    "whatif": ("evaluation", "try changes on the baseline classifier"),
    "export": ("review", "write a new manifest from the review decisions"),
    "stamp": ("evaluation", "write or check the leakage stamp of a results document"),
    "score": ("evaluation", "score predictions on leaked and on clean rows"),
    "metrics": ("gate", "list the metrics that rules can use"),
}
_EPILOG = "exit status: 0 success, 1 a rule is broken, 2 the run could not be completed"
# The exit statuses that shells report for these signals: 128 plus the signal number.
_SIGINT_EXIT_STATUS = 130
_SIGPIPE_EXIT_STATUS = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, by default `sys.argv[1:]`, and return its exit status."""
    try:
        return _run_command(_parse_arguments(list(sys.argv[1:] if argv is None else argv)))
    except KeyboardInterrupt:
        print("datacourt: interrupted", file=sys.stderr)
        return _SIGINT_EXIT_STATUS
    except Exception as error:  # noqa: BLE001
        printable_error = error if isinstance(error, DatacourtError) else CrashError.from_exception(error)
        print(f"datacourt: {escape_terminal_text(str(printable_error))}", file=sys.stderr)
        return 2


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="datacourt", description="A gate for image datasets.", epilog=_EPILOG
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EPILOG)
        if argv and argv[0] == name:
            module = import_module(f"{__name__}.{module_name}")
            getattr(module, f"add_{name}_arguments")(command)
            command.set_defaults(run=getattr(module, f"run_{name}_command"), command=name)
    return parser.parse_args(argv)


def _run_command(arguments: argparse.Namespace) -> int:
    """Return the command's exit status. Any failure is raised as a DatacourtError that may be printed."""
    from pytest_datacourt.cli.common import get_output_settings
    from pytest_datacourt.pipeline.gate import guard_run, invalidate_report

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console's encoding may lack a character
    outputs = get_output_settings(arguments)
    try:
        with guard_run(outputs):
            invalidate_report(outputs)
            return _run_and_flush(arguments)
    except DatacourtError as error:
        if arguments.command == "audit":
            from pytest_datacourt.reports.github import emit_github_error

            for line in emit_github_error(error):
                print(line)
        raise


def _run_and_flush(arguments: argparse.Namespace) -> int:
    """Flush stdout here, where a write error still determines the exit status."""
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Redirect stdout, because the interpreter's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_EXIT_STATUS
    return status


def run_script() -> int:
    """The console entry point: `main`, in a process that exits afterwards."""
    status = main()
    # Skip the collection at exit. After a fast-profile audit, exiting then takes 0.02 s instead of 0.11 s.
    gc.freeze()
    return status
