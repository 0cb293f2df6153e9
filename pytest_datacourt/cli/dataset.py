"""The subcommands that set a dataset up: `init` and `split`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from pytest_datacourt.cli.common import (
    add_audit_options,
    add_manifest_argument,
    get_options,
    load_project,
    print_lines,
)
from pytest_datacourt.config.loading import find_root
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.headline import format_headline
from pytest_datacourt.core.text import format_count
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.reports.failure import format_failure_messages
from pytest_datacourt.reports.redaction import redact_audit, redact_record
from pytest_datacourt.reports.terminal import format_dataset_summary, show_progress_bar
from pytest_datacourt.splitting.model import SplitOptions, is_verified, iter_output_lines, iter_plan_lines


def add_init_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "manifest", nargs="?", help="a table, a pattern or a directory (default: detected by its name)"
    )
    parser.add_argument(
        "--source",
        metavar="OWNER/REPO@REF",
        help="the GitHub source of pytest-datacourt in the workflow (default: the source that pip used)",
    )
    waivers = parser.add_mutually_exclusive_group()
    waivers.add_argument(
        "--owner",
        metavar="NAME",
        help="the owner of the waivers for the current findings (default: git's user.name)",
    )
    waivers.add_argument("--no-waivers", action="store_true", help="let the current findings fail the gate")
    parser.add_argument("--force", action="store_true", help="overwrite the contract and the workflow")
    add_audit_options(parser, exclude=("contracts", "embedder", "base", "report", "config"))


def run_init_command(arguments: Namespace) -> int:
    from pytest_datacourt.api.init import initialize_project

    with show_progress_bar() as progress:
        result = initialize_project(
            find_root(),
            arguments.manifest,
            get_options(arguments),
            source=arguments.source,
            waive_findings=not arguments.no_waivers,
            owner=arguments.owner,
            force=arguments.force,
            progress=progress,
        )
    audit = redact_audit(result.audit)
    print_lines([*format_dataset_summary(audit), format_headline(audit), ""])
    for message in format_failure_messages([outcome for outcome in audit.outcomes if outcome.fails], audit):
        print(message, end="\n\n")
    print_lines(f"Wrote {format_path(path)}" for path in result.written_paths)
    print_lines(f"Kept {format_path(path)} as it was" for path in result.kept_paths)
    if result.waived_count:
        print_lines(
            [
                f"Waived {format_count(result.waived_count, 'finding')}. "
                "Reports still show them; new ones fail."
            ]
        )
    print_lines(["", *(f"To do in {step}" for step in result.manual_steps)])
    if audit.passed:
        print_lines(
            [f"`{result.command}` passes. Commit these files, and make the `dataset` job a required check."]
        )
    else:
        has_findings = any(outcome.fails and outcome.findings for outcome in audit.outcomes)
        waiver_hint = ", or accept findings with `datacourt waive`" if has_findings else ""
        print_lines([f"`{result.command}` fails. Fix what is shown above{waiver_hint}."])
    return 0


def add_split_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    destination = parser.add_mutually_exclusive_group()
    destination.add_argument(
        "--output",
        "-o",
        type=Path,
        metavar="FILE",
        help="the manifest to write (default: only show the plan)",
    )
    destination.add_argument("--in-place", action="store_true", help="overwrite the manifest")
    parser.add_argument("--force", action="store_true", help="let --output replace an unrelated file")
    parser.add_argument("--repair", action="store_true", help="clear every leak, changing the fewest rows")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument(
        "--ratios", type=_parse_ratios, metavar="A/B/C", help="the sizes of new splits (default: 70/15/15)"
    )
    layout.add_argument(
        "--folds", type=int, metavar="K", help="create a fold column from the rows outside the test set"
    )
    parser.add_argument(
        "--separate-suspects", action="store_true", help="also keep similar images and bursts together"
    )
    parser.add_argument(
        "--freeze-test",
        action="store_true",
        help="keep the test set as it is; rows related to it get a blank split",
    )
    parser.add_argument(
        "--drop", action="store_true", help="remove rows, instead of moving them or setting them aside"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=SplitOptions().tolerance,
        metavar="FRACTION",
        help="the fraction by which a split may shrink before a repair refills it (default: %(default)s)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the random seed that selects the rows (default: 0)"
    )
    add_audit_options(parser, exclude=("embedder", "base", "report"))


def _parse_ratios(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in re.split(r"[/,:]", text))
    except ValueError as error:
        raise ArgumentTypeError(f"expected ratios such as 70/15/15 or 0.8/0.2, not '{text}'") from error


def run_split_command(arguments: Namespace) -> int:
    from pytest_datacourt.api.split import split_manifest

    if arguments.repair and arguments.ratios:
        raise DatacourtError("--repair keeps the manifest's own ratios, so it cannot take --ratios")
    values: dict[str, Any] = {name: getattr(arguments, name) for name in SplitOptions.__struct_fields__}
    split_options = SplitOptions(**{name: value for name, value in values.items() if value is not None})
    with show_progress_bar() as progress:
        result = split_manifest(
            load_project(arguments),
            arguments.manifest,
            split_options,
            output=arguments.output,
            in_place=arguments.in_place,
            force=arguments.force,
            progress=progress,
        )
    plan = redact_record(result.plan, result.input_results.settings, result.input_results.manifest)
    print_lines(iter_plan_lines(plan, redact_audit(result.input_results), split_options))
    if result.output_audit is None:
        print_lines(["Nothing was written. Add --output=FILE or --in-place."])
        return 0
    print_lines(iter_output_lines(plan, redact_audit(result.output_audit), is_modified=result.is_modified))
    return 0 if is_verified(result.plan, result.output_audit) else 1
