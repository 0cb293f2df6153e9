"""The subcommands around the ledger: `review`, `ledger` and `export`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_datacourt.cli.common import (
    add_audit_options,
    add_manifest_argument,
    add_relabel_option,
    add_reviewer_option,
    load_project,
    print_lines,
)
from pytest_datacourt.config.options import OPTION_SPECS
from pytest_datacourt.core.findings import need
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.text import format_list
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.pipeline.gate import run_gate
from pytest_datacourt.pipeline.project import Project
from pytest_datacourt.reports.redaction import list_row_names, redact_audit, redact_record
from pytest_datacourt.reports.terminal import show_progress_bar
from pytest_datacourt.review.model import EVENT_KINDS, Budget, Choice, Objective, Proposal, QueueFilter

if TYPE_CHECKING:
    from pytest_datacourt.review.decisions import ImageRowIndex
    from pytest_datacourt.review_page.session import ReviewSession


# The decisions that take no argument besides the images.
_HELP_BY_CHOICE = {
    Choice.KEEP: "keep these images unchanged; this clears no leak",
    Choice.REMOVE: "remove these images from the dataset",
    Choice.UNSURE: "leave these images to other reviewers",
    Choice.ESCALATE: "request an adjudication",
}
_MAX_NAMES_PER_IMAGE = 3


def add_review_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    add_reviewer_option(parser)
    queue = parser.add_argument_group("the queue")
    queue.add_argument(
        "--objective",
        default=Objective.BALANCED,
        metavar="NAME",
        help=f"{', '.join(Objective)} (default: the first)",
    )
    queue.add_argument("--items", type=int, metavar="N", help="the maximum number of cases (default: 50)")
    queue.add_argument("--minutes", type=float, metavar="M", help="the maximum review time, in minutes")
    queue.add_argument(
        "--stack",
        default=QueueFilter.OPEN,
        metavar="NAME",
        help=f"{', '.join(QueueFilter)} (default: the first)",
    )
    queue.add_argument(
        "--port", type=int, default=0, metavar="N", help="the port of the page (default: any free port)"
    )

    mode = parser.add_argument_group("mode (default: open the page on a terminal, or else list)")
    exclusive_modes = mode.add_mutually_exclusive_group()
    exclusive_modes.add_argument("--serve", action="store_true", help="serve the page, and open no browser")
    exclusive_modes.add_argument("--list", action="store_true", help="print the queue")
    exclusive_modes.add_argument("--json", action="store_true", help="print the queue as JSON")
    exclusive_modes.add_argument(
        "--status", action="store_true", help="show progress, disputes and agreement"
    )
    exclusive_modes.add_argument(
        "--undo", nargs="?", const="", metavar="ENTRY", help="undo your last decision, or this one"
    )

    decisions = parser.add_argument_group(
        "decisions; an IMAGE is a path, an id, row-N or the start of a SHA-256"
    )
    for choice, description in _HELP_BY_CHOICE.items():
        decisions.add_argument(
            f"--{choice}", action="extend", nargs="+", default=[], metavar="IMAGE", help=description
        )
    add_relabel_option(decisions)
    decisions.add_argument(
        "--decisions", type=Path, metavar="CSV", help="columns: path, decision, new_label, note"
    )
    decisions.add_argument("--note", default="", metavar="TEXT", help="the reason for the decisions")
    decisions.add_argument(
        "--adjudicate", action="store_true", help="overrule all reviews; alone, queue the disputes"
    )
    decisions.add_argument(
        "--all-copies", action="store_true", help="remove every identical file, and keep no copy"
    )
    decisions.add_argument("--new-class", action="store_true", help="allow a label that no row has yet")
    add_audit_options(parser, exclude=("base", "report"))


def run_review_command(arguments: Namespace) -> int:
    from pytest_datacourt.api.review import (
        get_reviewer_name,
        load_review_state,
        load_row_index,
        record_decisions,
        undo_decision,
    )
    from pytest_datacourt.review import messages
    from pytest_datacourt.review.messages import format_entry

    project = load_project(arguments)
    reviewer, decisions = get_reviewer_name(project, arguments.reviewer), _collect_decisions(arguments)
    has_decisions = bool(decisions or arguments.decisions)
    is_query = arguments.serve or arguments.list or arguments.json or arguments.status
    if has_decisions and (is_query or arguments.undo is not None):
        raise DatacourtError("decisions cannot be combined with --serve, --list, --json, --status or --undo")
    if arguments.undo is not None:
        undone_entry = undo_decision(project, reviewer, arguments.undo, arguments.note)
        print_lines([f"Undone: {format_entry(redact_record(undone_entry, project.settings))}"])
    elif has_decisions or arguments.status:
        with show_progress_bar() as progress:
            row_index = load_row_index(project, arguments.manifest, progress)
        names = _format_image_names(row_index, project)
        if has_decisions:
            histories = record_decisions(
                project, row_index, decisions, reviewer, adjudicate=arguments.adjudicate
            )
            histories = redact_record(histories, project.settings, row_index.manifest, Redaction.KEEP)
            lines = [
                messages.format_review_history(names[image_hash], history)
                for image_hash, history in histories.items()
            ]
            print_lines(lines or [f"{arguments.decisions} holds no decision."])
        else:
            state = redact_record(load_review_state(project, row_index), project.settings, row_index.manifest)
            print_lines(messages.format_review_state(state, names))
    else:
        _show_queue(project, reviewer, arguments)
    return 0


def _collect_decisions(arguments: Namespace) -> list[Proposal]:
    """Return the decisions of the command line and of `--decisions`, with the shared options applied."""
    from pytest_datacourt.review.decisions import read_proposals

    decisions = [Proposal(name, choice) for choice in _HELP_BY_CHOICE for name in getattr(arguments, choice)]
    decisions += [Proposal(name, Choice.RELABEL, label) for name, label in arguments.relabel]
    if arguments.decisions:
        decisions += read_proposals(arguments.decisions)
    return [
        replace(
            decision,
            note=decision.note or arguments.note,
            all_copies=arguments.all_copies,
            new_class=arguments.new_class,
        )
        for decision in decisions
    ]


def _format_image_names(row_index: "ImageRowIndex", project: Project) -> dict[str, str]:
    """Return the names of the rows of each image, by the image's SHA-256."""
    names = list_row_names(row_index.manifest, redact=project.settings.redact)
    return {
        image_hash: format_list(
            dict.fromkeys(names[row] for row in row_index.get_image_rows(image_hash)), _MAX_NAMES_PER_IMAGE
        )
        for image_hash in set(row_index.hashes)
    }


def _show_queue(project: Project, reviewer: str, arguments: Namespace) -> None:
    from pytest_datacourt.api.review import load_queue, load_review_state
    from pytest_datacourt.review import messages
    from pytest_datacourt.review.decisions import ImageRowIndex

    budget = Budget(items=arguments.items, minutes=arguments.minutes)
    stack = QueueFilter.DISPUTED if arguments.adjudicate else arguments.stack
    with show_progress_bar() as progress:
        context = load_queue(
            project, arguments.manifest, reviewer, arguments.objective, stack, budget, progress
        )
    audit, queue = context.audit, context.queue
    redacted_audit = redact_audit(audit)
    if arguments.json:
        print(messages.format_queue_json(queue, redacted_audit))
        return
    is_interactive = sys.stdout.isatty() and sys.stdin.isatty() and not os.environ.get("CI")
    if queue.items and (arguments.serve or (is_interactive and not arguments.list)):
        from pytest_datacourt.review_page.session import ReviewSession

        print_lines([messages.format_queue_headline(queue, redacted_audit)])
        _serve_page(
            ReviewSession(project, context, reviewer), arguments.port, open_browser=not arguments.serve
        )
    else:
        print_lines(messages.format_queue(queue, redacted_audit))
        if queue.items:
            print_lines(["Add --serve to see the images, or decide with --keep, --relabel and --remove."])
    row_index = ImageRowIndex(audit.manifest, need(audit.inventory))
    print_lines(messages.format_next_steps(redacted_audit, load_review_state(project, row_index)))


def _serve_page(session: "ReviewSession", port: int, *, open_browser: bool) -> None:
    import webbrowser

    from pytest_datacourt.review_page.server import PageServer

    with PageServer(session, port) as server, suppress(KeyboardInterrupt):
        print(f"Reviewing at {server.address}\nEach decision is saved at once. Ctrl-C stops.", flush=True)
        if open_browser:
            # A text-mode browser would block until it is closed.
            Thread(target=webbrowser.open, args=[server.address], daemon=True).start()
        server.serve_forever()
    print()  # end the line on which the terminal echoed ^C


def add_ledger_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    verify_parser = actions.add_parser("verify", help="check every entry, and name the first that is broken")
    verify_parser.add_argument(
        "--base", metavar="REF", help="a git ref whose entries must all still be there"
    )
    verify_parser.set_defaults(action=_verify_ledger)

    show_parser = actions.add_parser("show", help="list the entries, oldest first")
    show_parser.add_argument(
        "--type", choices=EVENT_KINDS, action="append", help="list only entries of this type; repeatable"
    )
    show_parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    show_parser.set_defaults(action=_show_ledger)

    for subparser in (verify_parser, show_parser):
        subparser.add_argument("--config", **OPTION_SPECS["config"].get_argparse_keywords())

    record_parser = actions.add_parser(
        "record", help="run an audit, and record its verdicts, override and report"
    )
    add_manifest_argument(record_parser)
    add_reviewer_option(record_parser)
    add_audit_options(record_parser)
    record_parser.set_defaults(action=_record_audit_run)


def run_ledger_command(arguments: Namespace) -> int:
    status: int = arguments.action(arguments)
    return status


def _verify_ledger(arguments: Namespace) -> int:
    from pytest_datacourt.api.review import verify_project_ledger
    from pytest_datacourt.review.ledger import BrokenLedgerError
    from pytest_datacourt.review.messages import format_verification

    project = load_project(arguments)
    try:
        print_lines(
            [format_verification(verify_project_ledger(project, arguments.base or ""), arguments.base)]
        )
    except BrokenLedgerError as error:
        print_lines([str(error)])
        return 1
    return 0


def _show_ledger(arguments: Namespace) -> int:
    from pytest_datacourt.api.review import load_ledger
    from pytest_datacourt.review.messages import format_entry, format_entry_json

    project = load_project(arguments)
    for entry in load_ledger(project).entries:
        if entry.body.event.kind not in (arguments.type or EVENT_KINDS):
            continue
        if arguments.json:
            print(format_entry_json(redact_record(entry, project.settings)))
        else:
            print_lines([format_entry(redact_record(entry, project.settings))])
    return 0


def _record_audit_run(arguments: Namespace) -> int:
    """Record an audit. A failed audit is recorded too, so the exit status is 0 for it as well."""
    from pytest_datacourt.api.review import get_reviewer_name, record_audit
    from pytest_datacourt.review.messages import format_entry

    project = load_project(arguments)
    reviewer = get_reviewer_name(project, arguments.reviewer)
    with show_progress_bar() as progress:
        audit = redact_audit(run_gate(project, arguments.manifest, progress))
    print_lines(
        format_entry(redact_record(entry, project.settings))
        for entry in record_audit(project, audit, reviewer)
    )
    return 0


def add_export_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="a new file (default: labels.v2.csv for labels.csv)"
    )
    parser.add_argument("--tree", type=Path, metavar="DIR", help="also copy the images to DIR/split/class/")
    add_reviewer_option(parser)
    add_audit_options(parser, exclude=("base", "report"))


def run_export_command(arguments: Namespace) -> int:
    from pytest_datacourt.api.export import run_export
    from pytest_datacourt.api.review import get_reviewer_name
    from pytest_datacourt.review.export import format_export_result

    project = load_project(arguments)
    reviewer = get_reviewer_name(project, arguments.reviewer)
    with show_progress_bar() as progress:
        export = run_export(project, arguments.manifest, arguments.output, arguments.tree, reviewer, progress)
    print_lines(format_export_result(export, project.options))
    return 0
