"""The review API: build the queue, record and undo decisions, and verify and append to the ledger."""

import getpass
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Unpack

from msgspec.structs import replace

from pytest_datacourt.checks.labels.examples import Examples
from pytest_datacourt.config.loading import compute_settings_digest, find_root, to_portable_dict
from pytest_datacourt.config.options import Options
from pytest_datacourt.config.settings import Profile
from pytest_datacourt.core.audit import Audit, get_row_hashes
from pytest_datacourt.core.findings import NotAssessed, NotAssessedError, get_result_or_none
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.errors import DatacourtError, InputError, suggest_closest_name
from pytest_datacourt.history.git import find_commit, get_user_name
from pytest_datacourt.manifest.read import ManifestSource
from pytest_datacourt.pipeline.audit import load_manifest, open_session, run_pipeline
from pytest_datacourt.pipeline.images import read_images
from pytest_datacourt.pipeline.plan import Intermediate
from pytest_datacourt.pipeline.project import Project, open_project
from pytest_datacourt.reports.directory import REPORT_FILES
from pytest_datacourt.reports.redaction import redact_audit
from pytest_datacourt.review.decisions import (
    ImageRowIndex,
    build_review_histories,
    compute_review_state,
    find_entry_to_undo,
    get_review_statuses,
)
from pytest_datacourt.review.ledger import append_events, check_nothing_removed, read_ledger
from pytest_datacourt.review.model import (
    AdjudicationEvent,
    AuditEvent,
    Budget,
    DecisionEvent,
    Event,
    Ledger,
    LedgerEntry,
    Objective,
    OverrideEvent,
    Proposal,
    QueueFilter,
    QueueRequest,
    ReportEvent,
    ReviewHistories,
    ReviewQueue,
    ReviewState,
    UndoEvent,
)
from pytest_datacourt.review.queue import build_queue, select_extra_rows
from pytest_datacourt.triage.cases import triage_rows
from pytest_datacourt.triage.model import format_preflight_issue

_REVIEWER_VARIABLE = "DATACOURT_REVIEWER"
_MAX_NOTE_LENGTH = 10_000


class QueueContext(NamedTuple):
    """A queue, with the results that the review page shows beside it."""

    queue: ReviewQueue  # redacted if the settings require that
    audit: Audit  # not redacted
    examples: Examples | NotAssessed


def review_queue(
    manifest: "ManifestSource | None" = None,
    *,
    objective: str = Objective.BALANCED,
    items: int | None = None,
    minutes: float | None = None,
    stack: str = QueueFilter.OPEN,
    reviewer: str | None = None,
    **options: Unpack[Options],
) -> ReviewQueue:
    """Audit a manifest, and return the cases that are most worth reviewing within a budget.

    Args:
        manifest: The manifest to audit. By default, the one that the settings name.
        objective: What to prioritize: "balanced", "leakage", "label-errors", "model-impact" or "quality".
        items: The maximum number of cases. Without `items` and `minutes`, the setting `review.items`.
        minutes: The maximum estimated review time.
        stack: The cases to select from: "open", "second-opinion", "disputed" or "all".
        reviewer: The reviewer, whose own reviews "open" and "second-opinion" exclude. By default
            `DATACOURT_REVIEWER`, git's `user.name` or the login name.
        **options: The options of `audit`. A profile that opens no case is replaced with "fast".

    Returns:
        The queue. Its `items` are in review order, and each has a `path`, a `case`, a `value` and the
        estimated `minutes`.

    Raises:
        DatacourtError: If an argument is invalid, the ledger is broken, or the audit cannot produce cases.
    """
    project = open_project(find_root(), options)
    reviewer_name, budget = get_reviewer_name(project, reviewer), Budget(items=items, minutes=minutes)
    return load_queue(project, manifest, reviewer_name, objective, stack, budget).queue


def decide(
    manifest: "ManifestSource | None",
    *proposals: Proposal,
    reviewer: str | None = None,
    adjudicate: bool = False,
    **options: Unpack[Options],
) -> ReviewHistories:
    """Record decisions in the ledger. The manifest does not change until `export`.

    Args:
        manifest: The manifest that lists the images, or None for the one that the settings name.
        *proposals: The decisions. If one is invalid, none is recorded.
        reviewer: The author of the entries. By default `DATACOURT_REVIEWER`, git's `user.name` or the
            login name.
        adjudicate: Record adjudications, which override all reviews of their images.
        **options: The options of `audit`.

    Returns:
        For the SHA-256 of each decided image, its `reviews`, its `adjudication` and its `status`.

    Raises:
        DatacourtError: If a proposal is invalid, or the ledger is broken or cannot be written.
    """
    project = open_project(find_root(), options)
    author = get_reviewer_name(project, reviewer)
    return record_decisions(
        project, load_row_index(project, manifest), proposals, author, adjudicate=adjudicate
    )


def review_state(manifest: "ManifestSource | None" = None, **options: Unpack[Options]) -> ReviewState:
    """Return the state of review for a manifest.

    Args:
        manifest: The manifest. By default, the one that the settings name.
        **options: The options of `audit`.

    Returns:
        The state. `dockets` has the reviews by image SHA-256, and `lapsed` counts the reviewed images that
        the manifest does not list. `amendments` has the rows that an export would remove and relabel.
        `pairs` and `pooled` have the agreement between reviewers, with Cohen's `kappa`.

    Raises:
        DatacourtError: If the manifest cannot be read or the ledger is broken.
    """
    project = open_project(find_root(), options)
    return load_review_state(project, load_row_index(project, manifest))


def verify_ledger(**options: Unpack[Options]) -> Ledger:
    """Verify the hash chain of the project's ledger.

    Args:
        **options: The options of `audit`. With a git ref as `base`, the ledger must also contain every
            entry of that commit.

    Returns:
        The ledger, with its `entries` from oldest to newest.

    Raises:
        DatacourtError: If an entry was changed, moved or removed. The message names the first one.
    """
    return verify_project_ledger(open_project(find_root(), options), os.fspath(options.get("base") or ""))


def get_reviewer_name(project: Project, name: str | None) -> str:
    """Return the author for new ledger entries. It is not authenticated, except by the commit's review."""
    for candidate in (name, os.environ.get(_REVIEWER_VARIABLE)):
        if candidate and candidate.strip():
            return candidate.strip()
    try:
        return get_user_name(project.root) or getpass.getuser()
    except (KeyError, OSError) as error:
        raise DatacourtError(f"the reviewer is unknown. Set --reviewer or {_REVIEWER_VARIABLE}.") from error


def with_review_settings(project: Project) -> Project:
    """Return `project` with a profile that produces cases, and without a base or a report."""
    profile = project.settings.profile if project.settings.profile.has_content_stages else Profile.FAST
    return replace(project, settings=replace(project.settings, profile=profile, base=None, report=None))


def run_review_audit(
    project: Project, source: "ManifestSource | None", progress: Progress | None = None
) -> tuple[Audit, Examples | NotAssessed]:
    """Audit `source` for review or what-if. Also return the examples of the baseline classifier."""
    project = with_review_settings(project)
    audit, intermediates = run_pipeline(project, source, progress, keep=[Intermediate.EXAMPLES])
    return audit, intermediates.examples


@contextmanager
def convert_not_assessed_error(message_prefix: str) -> Iterator[None]:
    """Raise a missing stage result as a DatacourtError, for commands that have no rule to fail."""
    try:
        yield
    except NotAssessedError as error:
        raise DatacourtError(f"{message_prefix}: {error.result.reason}") from error


def load_queue(
    project: Project,
    source: "ManifestSource | None",
    reviewer: str,
    objective: str,
    stack: str,
    budget: Budget,
    progress: Progress | None = None,
) -> QueueContext:
    """Validate the arguments, audit `source` and build the queue."""
    objective = objective.replace("_", "-")
    for name, value, choices in (("objective", objective, Objective), ("stack", stack, QueueFilter)):
        if value not in list(choices):
            raise DatacourtError(f"unknown {name} '{value}'. {suggest_closest_name(value, choices)}")
    for name, limit in (("items", budget.items), ("minutes", budget.minutes)):
        if limit is not None and not 0 < limit < math.inf:
            raise DatacourtError(f"the budget of {name} ({limit}) must be finite and above 0")
    if budget == Budget():
        budget = Budget(items=project.settings.review.items)
    request = QueueRequest(reviewer, Objective(objective), QueueFilter(stack), budget)

    audit, examples = run_review_audit(project, source, progress)
    ledger = load_ledger(project)
    histories = build_review_histories(ledger)
    with convert_not_assessed_error("there are no cases to review"):
        cases = triage_rows(audit, get_review_statuses(ledger), select_extra_rows(audit, histories, request))
    queue = build_queue(redact_audit(replace(audit, cases=cases)), histories, request)
    return QueueContext(queue, audit, examples)


def load_row_index(
    project: Project, source: "ManifestSource | None", progress: Progress | None = None
) -> ImageRowIndex:
    """Read the manifest and hash its images, which is all that a decision requires."""
    with open_session(with_review_settings(project)) as cache:
        manifest = load_manifest(project, source)
        return ImageRowIndex(manifest, read_images(manifest, (), project.settings, cache, progress).inventory)


def load_ledger(project: Project) -> Ledger:
    return read_ledger(Path(project.settings.ledger))


def load_review_state(project: Project, index: ImageRowIndex) -> ReviewState:
    return compute_review_state(load_ledger(project), index)


def verify_project_ledger(project: Project, ref: str = "") -> Ledger:
    """Return the verified ledger. With a git `ref`, it must also contain every entry of that commit."""
    ledger = load_ledger(project)
    if ref and not check_nothing_removed(ledger.directory, find_commit(ref, project.code_root), ref):
        raise DatacourtError(
            f"{ledger.directory} is outside the git repository, so {ref} has no version of it"
        )
    return ledger


def record_decisions(
    project: Project,
    index: ImageRowIndex,
    proposals: Sequence[Proposal],
    author: str,
    *,
    adjudicate: bool = False,
) -> ReviewHistories:
    """Validate and append all of `proposals`, or none. Return the histories of their images."""
    event_by_image: dict[str, DecisionEvent] = {}
    for proposal in proposals:
        try:
            event = _create_decision_event(
                proposal, index, adjudicate=adjudicate, redact=project.settings.redact
            )
            if event_by_image.setdefault(event.picture, event).ruling != event.ruling:
                raise DatacourtError(
                    f"'{proposal.picture}' has the same content as an image with a different decision. "
                    "Give one decision for identical files; --all-copies removes them all."
                )
        except DatacourtError as error:
            if proposal.source:
                raise InputError(str(error), *proposal.source) from error
            raise
    ledger = append_events(load_ledger(project), list(event_by_image.values()), author)
    histories = build_review_histories(ledger)
    return {image_sha256: histories[image_sha256] for image_sha256 in event_by_image}


def _create_decision_event(
    proposal: Proposal, index: ImageRowIndex, *, adjudicate: bool, redact: bool
) -> DecisionEvent:
    row = index.find_image_row(proposal.picture)
    decision = index.validate_proposal(row, proposal)
    if adjudicate and not decision.choice.is_decisive:
        raise DatacourtError(f"an adjudication is keep, relabel or remove, not {decision.choice}")
    if len(proposal.note) > _MAX_NOTE_LENGTH:
        raise DatacourtError(
            f"note has {len(proposal.note):,} characters, and the limit is {_MAX_NOTE_LENGTH:,}"
        )
    # A file name may contain surrogate escapes, which the ledger's UTF-8 cannot store.
    path = "" if redact else index.manifest.locations[row].encode(errors="backslashreplace").decode()
    event_type = AdjudicationEvent if adjudicate else DecisionEvent
    return event_type(picture=index.hashes[row], ruling=decision, note=proposal.note.strip(), path=path)


def undo_decision(project: Project, author: str, hash_prefix: str = "", note: str = "") -> LedgerEntry:
    """Undo the decision with `hash_prefix`, or else the latest of `author`. Return the undone entry."""
    ledger = load_ledger(project)
    entry = find_entry_to_undo(ledger, author, hash_prefix)
    append_events(ledger, [UndoEvent(entry=entry.hash, note=note)], author)
    return entry


def record_audit(project: Project, audit: Audit, author: str) -> Sequence[LedgerEntry]:
    """Append the result of `audit`, its override and its report to the ledger. Return the new entries."""
    events = list(_iter_audit_events(project, audit))
    return append_events(load_ledger(project), events, author).entries[-len(events) :]


def _iter_audit_events(project: Project, audit: Audit) -> Iterator[Event]:
    manifest_fields = {
        "manifest": format_ledger_path(audit.manifest.name, project),
        "manifest_sha256": audit.manifest.sha256,
    }
    hashes, hashes_by_verdict = get_row_hashes(audit), defaultdict(list)
    for case in get_result_or_none(audit.cases) or ():
        hashes_by_verdict[str(case.verdict)].append(hashes[case.rows[0]])
    yield AuditEvent(
        **manifest_fields,
        settings_sha256=hash_audit_settings(audit),
        passed=audit.passed,
        preflight=audit.preflight.status,
        metrics={name: value for name, value in audit.metrics.items() if value is not None},
        verdicts={verdict: tuple(image_hashes) for verdict, image_hashes in hashes_by_verdict.items()},
    )
    if audit.preflight.override:
        blockers = tuple(map(format_preflight_issue, audit.preflight.blockers))
        yield OverrideEvent(**manifest_fields, reason=audit.preflight.override, blockers=blockers)
    if project.settings.report:
        directory = Path(project.settings.report)
        digests = {name: sha256((directory / name).read_bytes()).hexdigest() for name in sorted(REPORT_FILES)}
        yield ReportEvent(**manifest_fields, files=digests)


def format_ledger_path(name: str, project: Project) -> str:
    """Return the path relative to the project root, or else the file name: the same in every checkout."""
    path = Path(os.path.normpath(Path(name).absolute()))
    return path.relative_to(project.root).as_posix() if path.is_relative_to(project.root) else path.name


def hash_audit_settings(audit: Audit) -> str:
    return compute_settings_digest(to_portable_dict(audit.settings, audit.root))
