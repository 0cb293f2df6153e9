"""The subcommands about model results: `score`, `stamp` and `whatif`."""

from argparse import ArgumentParser, Namespace

from msgspec.structs import replace

from pytest_datacourt.cli.common import (
    add_audit_options,
    add_manifest_argument,
    add_relabel_option,
    add_reviewer_option,
    load_project,
    print_lines,
)
from pytest_datacourt.core.text import format_count
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.reports.redaction import redact_audit, redact_record
from pytest_datacourt.reports.terminal import show_progress_bar
from pytest_datacourt.scoring.model import (
    STALE_STAMP_FIX,
    OutputFormat,
    format_scores,
    format_stale_reason,
    format_stamp,
)
from pytest_datacourt.whatif import model as messages
from pytest_datacourt.whatif.model import ChangeSet

_WHATIF_FLAGS = {
    "remove-duplicates": "keep one file of each family in each split",
    "exclude-low-quality": "remove training rows with a medium or high quality finding",
    "preserve-rare": "let no other action remove a training row that looks rare but valid",
    "drop-leaks": "take the leaking rows out of evaluation",
    "apply-decisions": "apply the consensus and adjudicated decisions",
    "apply-suggestions": "apply the suggested actions on cases that nobody has decided",
}


def add_score_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    parser.add_argument("predictions", help="a table with each image's path or id, and a `prediction` column")
    parser.add_argument("--column", metavar="NAME", help="the column of predictions, if it has another name")
    parser.add_argument(
        "--metric",
        metavar="NAME",
        help="accuracy (default), balanced_accuracy or macro_f1; for numbers mae (default), rmse or r2",
    )
    parser.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="slice by a column of the manifest; repeatable",
    )
    parser.add_argument(
        "--format",
        type=OutputFormat,
        choices=list(OutputFormat),
        default=OutputFormat.TEXT,
        help="default: text",
    )
    add_audit_options(parser, exclude=("embedder", "base", "report"))


def run_score_command(arguments: Namespace) -> int:
    from pytest_datacourt.api.score import score_predictions

    with show_progress_bar() as progress:
        scores = score_predictions(
            load_project(arguments),
            arguments.manifest,
            arguments.predictions,
            arguments.metric,
            arguments.by,
            arguments.column,
            progress,
        )
    print(format_scores(scores, arguments.format), end="")
    return 0


def add_stamp_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--format",
        type=OutputFormat,
        choices=list(OutputFormat),
        default=OutputFormat.TEXT,
        help="default: text",
    )
    mode.add_argument(
        "--check",
        nargs="*",
        metavar="DOCUMENT",
        help="fail if one of these has a stale stamp, or none (default: `stamped` in the settings)",
    )
    add_audit_options(parser, exclude=("embedder", "base", "report"))


def run_stamp_command(arguments: Namespace) -> int:
    from pytest_datacourt.api.score import check_stamps, compute_stamp
    from pytest_datacourt.scoring.stamps import find_documents

    project = load_project(arguments)
    if arguments.check is None:
        with show_progress_bar() as progress:
            stamp = compute_stamp(project, arguments.manifest, progress)
        print(format_stamp(stamp, arguments.format))
        return 0
    paths = find_documents(arguments.check or project.settings.stamped)
    if not paths:
        raise DatacourtError("name the documents to check, here or under `stamped` in the settings")
    with show_progress_bar() as progress:
        stale_stamps = check_stamps(project, arguments.manifest, map(str, paths), progress)
    for stale_stamp in stale_stamps:
        location = f"{stale_stamp.file}:{stale_stamp.line} " if stale_stamp.line else ""
        print_lines([location + format_stale_reason(stale_stamp)])
    print_lines(
        [
            f"Fix: {STALE_STAMP_FIX}"
            if stale_stamps
            else f"Up to date: {format_count(len(paths), 'document')}."
        ]
    )
    return 1 if stale_stamps else 0


def add_whatif_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    actions = parser.add_argument_group("actions, in any combination")
    actions.add_argument(
        "--remove", action="extend", nargs="+", default=[], metavar="IMAGE", help="remove these images"
    )
    add_relabel_option(actions)
    actions.add_argument(
        "--rebalance", type=float, metavar="RATIO", help="cut each training class to RATIO times the smallest"
    )
    for name, description in _WHATIF_FLAGS.items():
        actions.add_argument(f"--{name}", action="store_true", help=description)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--replay",
        nargs="+",
        default=[],
        metavar="IMAGE",
        help="report whether these evaluation rows flip; with no action, remove their harmful rows",
    )
    mode.add_argument(
        "--failures", action="store_true", help="list evaluation errors and their harmful training rows"
    )
    mode.add_argument(
        "--estimate", nargs="*", metavar="IMAGE", help="rank removals and new labels, without retraining"
    )
    parser.add_argument(
        "--top", type=int, default=20, metavar="N", help="errors or estimates to list (default: 20)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--no-record", action="store_true", help="leave this run out of the ledger")
    add_reviewer_option(parser)
    add_audit_options(parser, exclude=("base", "report"))


def run_whatif_command(arguments: Namespace) -> int:
    from pytest_datacourt.api.review import convert_not_assessed_error, get_reviewer_name
    from pytest_datacourt.api.whatif import estimate_edits, load_whatif_inputs, run_whatif

    changes, project = _parse_changes(arguments), load_project(arguments)
    with show_progress_bar() as progress:
        inputs = load_whatif_inputs(project, arguments.manifest, progress)
    audit = inputs.audit
    redacted_audit = redact_audit(audit)
    if arguments.failures:
        with convert_not_assessed_error("there are no evaluation errors to explain"):
            print_lines(messages.format_evaluation_errors(redacted_audit, arguments.top))
    elif arguments.estimate is not None:
        estimates = estimate_edits(project, inputs, arguments.estimate, arguments.top)
        estimates = redact_record(estimates, audit.settings, audit.manifest)
        if arguments.json:
            print(messages.format_estimates_json(estimates, redacted_audit))
        else:
            print_lines(messages.format_estimates(estimates, redacted_audit))
    else:
        reviewer = None if arguments.no_record else get_reviewer_name(project, arguments.reviewer)
        result = run_whatif(project, inputs, changes, arguments.replay, reviewer)
        result = redact_record(result, audit.settings, audit.manifest)
        if arguments.json:
            print(messages.format_experiment_json(result, redacted_audit))
        else:
            print_lines(messages.format_experiment(result, redacted_audit))
    return 0


def _parse_changes(arguments: Namespace) -> ChangeSet:
    values = {name: getattr(arguments, name) for name in ChangeSet.__struct_fields__}
    changes = replace(ChangeSet(**values), relabel=dict(arguments.relabel))
    if changes.get_actions() and (arguments.failures or arguments.estimate is not None):
        raise DatacourtError("--failures and --estimate describe the data as it is, so they take no action")
    if arguments.failures and arguments.json:
        raise DatacourtError(
            "--failures has no --json; the data is in the audit.json of `datacourt audit --report`"
        )
    if arguments.top < 1:
        raise DatacourtError(f"--top must be at least 1, not {arguments.top}")
    return changes
