"""The arguments and helpers that the subcommands share."""

from argparse import ArgumentParser, Namespace, _ArgumentGroup
from collections.abc import Container, Iterable
from typing import cast

from msgspec.structs import replace

from pytest_datacourt.config.loading import OutputSettings, find_root, read_output_settings
from pytest_datacourt.config.options import OPTION_SPECS, Options, format_flag
from pytest_datacourt.core.text import escape_terminal_text
from pytest_datacourt.pipeline.gate import apply_preserved_base
from pytest_datacourt.pipeline.project import Project, open_project

_PATH_ARGUMENTS = ("manifest", "predictions", "decisions", "output")


def add_manifest_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "manifest",
        nargs="?",
        help="a table, a glob pattern for several tables, or a directory (default: from the settings)",
    )


def add_audit_options(parser: ArgumentParser, *, exclude: Container[str] = ()) -> None:
    group = parser.add_argument_group("audit options")
    for name, spec in OPTION_SPECS.items():
        if name not in exclude:
            group.add_argument(format_flag(name), **spec.get_argparse_keywords())


def add_reviewer_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--reviewer",
        metavar="NAME",
        help="the name to record in the ledger (default: $DATACOURT_REVIEWER, or git's user.name)",
    )


def add_relabel_option(group: _ArgumentGroup) -> None:
    group.add_argument(
        "--relabel",
        action="append",
        nargs=2,
        default=[],
        metavar=("IMAGE", "LABEL"),
        help="change the label of an image; repeatable",
    )


def get_options(arguments: Namespace) -> Options:
    return cast(Options, {name: value for name, value in vars(arguments).items() if name in OPTION_SPECS})


def get_output_settings(arguments: Namespace) -> OutputSettings:
    """Return the output settings. A subcommand without `--report` writes no report, whatever the settings."""
    input_paths = [getattr(arguments, name, None) for name in _PATH_ARGUMENTS]
    outputs = read_output_settings(
        get_options(arguments), [*input_paths, *getattr(arguments, "references", ())]
    )
    return outputs if "report" in arguments else replace(outputs, report=None)


def load_project(arguments: Namespace) -> Project:
    project = open_project(find_root(), get_options(arguments))
    # `run_gate` selects the base itself for the commands that can write a report.
    return project if "report" in arguments else apply_preserved_base(project)


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines` with control characters escaped, since they may contain text from the user's files."""
    for line in lines:
        print(escape_terminal_text(line))
