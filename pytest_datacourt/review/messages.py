"""Format ledger entries, the review queue and the state of review, as text and as JSON."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, assert_never

import msgspec

from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.commands import format_review_command
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import NotAssessed, need
from pytest_datacourt.core.text import (
    format_capped_lines,
    format_command,
    format_count,
    format_list,
    format_timestamp,
    humanize_name,
)
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.review.ledger import DISPLAYED_HASH_LENGTH
from pytest_datacourt.review.model import (
    Agreement,
    AuditEvent,
    Choice,
    DecisionEvent,
    Event,
    ExportEvent,
    Ledger,
    LedgerEntry,
    ManifestEdits,
    Objective,
    OverrideEvent,
    QueueItem,
    ReportEvent,
    Review,
    ReviewDecision,
    ReviewHistory,
    ReviewQueue,
    ReviewState,
    UndoEvent,
    WhatIfEvent,
)
from pytest_datacourt.triage.model import ReviewItem, ReviewStatus, format_reasons
from pytest_datacourt.triage.reason_codes import ReasonPolarity

QUEUE_FORMAT_VERSION = 1
_MAX_LISTED_DISPUTES = 20
# The key under which the ledger stores the scores on the preserved holdout, in `WhatIfEvent.macro_f1`.
_PRESERVED_HOLDOUT = "preserved_holdout"


def format_entry(entry: LedgerEntry) -> str:
    body = entry.body
    timestamp = format_timestamp(body.at.timestamp())
    return "  ".join(
        [_abbreviate_hash(entry.hash), timestamp, body.by, body.event.kind, _format_event(body.event)]
    )


def format_entry_json(entry: LedgerEntry) -> str:
    return json.dumps({"hash": entry.hash, **msgspec.to_builtins(entry.body)})


def format_verification(ledger: Ledger, ref: str | None) -> str:
    """Return the result of `datacourt ledger verify`. `ref` is the base that it compared with, if any."""
    if ledger.entries:
        heads = format_list(_abbreviate_hash(head.hash) for head in ledger.heads)
        summary = f"{format_count(len(ledger.entries), 'entry', 'entries')} verified, up to {heads}"
    else:
        summary = "no entries"
    base_note = f"None was removed since {ref}." if ref else "Give --base to compare with a commit too."
    return f"{format_path(ledger.directory)}: {summary}. {base_note}"


def format_decision(decision: ReviewDecision) -> str:
    if decision.choice is Choice.RELABEL:
        return f"relabel as '{decision.label}'"
    if decision.sparing:
        location = f" in {decision.sparing.split}" if decision.sparing.split else ""
        return f"remove, but keep one identical file{location}"
    return decision.choice


def _format_event(event: Event) -> str:
    match event:
        case DecisionEvent():
            name = event.path or _abbreviate_hash(event.picture)
            return _append_note(f"{name}: {format_decision(event.ruling)}", event.note)
        case UndoEvent():
            return _append_note(_abbreviate_hash(event.entry), event.note)
        case AuditEvent():
            cases = format_count(sum(map(len, event.verdicts.values())), "case")
            result = "passed" if event.passed else "failed"
            return f"{event.manifest} {result}, preflight {event.preflight}, {cases}"
        case OverrideEvent():
            return _append_note(
                f"{event.manifest}, {format_count(len(event.blockers), 'blocker')}", event.reason
            )
        case ReportEvent():
            return f"{event.manifest}: {format_list(event.files)}"
        case WhatIfEvent():
            actions = ", ".join(map(humanize_name, event.actions)) or "no change"
            return f"{event.manifest}, {actions}: {_format_score_change(event)}"
        case ExportEvent():
            changes = f"{event.removed:,} removed, {event.relabelled:,} relabelled"
            return f"{event.manifest} to {event.output}: {changes}"
        case _:
            assert_never(event)


def _format_score_change(event: WhatIfEvent) -> str:
    if _PRESERVED_HOLDOUT not in event.macro_f1:
        return "no preserved holdout"
    before, after = event.macro_f1[_PRESERVED_HOLDOUT]
    return f"macro-F1 {after - before:+.4f}, {'within' if event.within_noise else 'beyond'} noise"


def _append_note(text: str, note: str) -> str:
    return f'{text} ("{note}")' if note else text


def _abbreviate_hash(digest: str) -> str:
    return digest[:DISPLAYED_HASH_LENGTH]


def format_queue_headline(queue: ReviewQueue, audit: Audit) -> str:
    if queue.items:
        minutes = format_count(max(1, round(queue.minutes)), "minute")
        headline = (
            f"{len(queue.items):,} of {format_count(queue.candidates, 'case')} for the objective "
            f"{queue.objective}: about {minutes}, {queue.coverage:.0%} of their value."
        )
    elif queue.candidates:
        headline = "No case fits in this budget."
    else:
        headline = f"The {queue.stack} stack has no case for you."
    if queue.objective is Objective.LABEL_ERRORS and isinstance(audit.labels, NotAssessed):
        headline += f" Labels were not assessed: {audit.labels.reason}."
    return headline


def format_queue(queue: ReviewQueue, audit: Audit) -> list[str]:
    width = len(str(len(queue.items)))
    lines = [
        f"  {number:>{width}}. {item.case.format_with_location(audit.manifest)}"
        for number, item in enumerate(queue.items, 1)
    ]
    return [format_queue_headline(queue, audit), *lines]


def format_queue_json(queue: ReviewQueue, audit: Audit) -> str:
    items = [_serialize_item(item, audit.manifest) for item in queue.items]
    document = {"format_version": QUEUE_FORMAT_VERSION, **msgspec.structs.asdict(queue), "items": items}
    return json.dumps(document, indent=1)


def _serialize_item(item: QueueItem, manifest: Manifest) -> dict[str, Any]:
    row = item.case.rows[0]
    return {
        "path": item.path,
        "line": manifest.lines[row] or None,
        "sha256": item.image_sha256,
        "label": manifest.labels[row] if manifest.labels else None,
        "split": manifest.splits[row] if manifest.splits else None,
        "verdict": item.case.verdict,
        "status": item.case.status,
        "suggested_label": item.case.suggested_label or None,
        "value": round(item.value, 4),
        "minutes": round(item.minutes, 2),
        **{polarity: format_reasons(item.case, polarity) for polarity in ReasonPolarity},
    }


def format_next_steps(audit: Audit, state: ReviewState) -> list[str]:
    """Return the commands to run after a review, because a decision alone does not change the data."""
    manifest_name, edits = audit.manifest.name, state.amendments
    lines = []
    if edits.removed or edits.relabelled:
        lines += [
            _format_edit_counts(edits),
            f"  Try it:   {format_review_command('whatif', audit, '--apply-decisions')}",
            f"  Apply it: {format_command('export', manifest_name, *audit.options)}",
        ]
    leak_count = sum(
        _is_decided_but_leaking(case, edits) and not audit.suppressions.is_waived(case)
        for case in need(audit.cases)
    )
    if leak_count:
        lines.append(
            f"Keeping an image does not clear its leak ({format_count(leak_count, 'row')}). "
            "Remove it, waive it, or move it: "
            f"{format_command('split', manifest_name, '--repair', *audit.options)}"
        )
    return lines


def _is_decided_but_leaking(case: ReviewItem, edits: ManifestEdits) -> bool:
    """Return whether `case` is decided, but `edits` remove neither its row nor all of its partners."""
    if case.status not in (ReviewStatus.DECIDED, ReviewStatus.RESOLVED) or case.rows[0] in edits.removed:
        return False
    return any(not edits.removed.issuperset(match.partners) for leak in case.leaks for match in leak.ties)


def format_review_history(image_name: str, history: ReviewHistory) -> str:
    reviews = list(map(_format_review, history.reviews))
    if history.adjudication:
        reviews.append(f"adjudicated by {_format_review(history.adjudication)}")
    return f"{image_name} is {history.status}. {'; '.join(reviews)}"


def _format_review(review: Review) -> str:
    text = _append_note(f"{review.reviewer}: {format_decision(review.decision)}", review.note)
    return f"{text} [{_abbreviate_hash(review.entry)}]"


def format_review_state(state: ReviewState, name_by_hash: Mapping[str, str]) -> list[str]:
    """Return the lines of `datacourt review --status`. `name_by_hash` names each image by its SHA-256."""
    counts = Counter(history.status for history in state.dockets.values())
    disputes = sorted(
        format_review_history(name_by_hash[image_sha256], history)
        for image_sha256, history in state.dockets.items()
        if history.status is ReviewStatus.DISPUTED
    )
    lines = [
        f"{format_count(len(state.dockets), 'image')} reviewed: {counts[ReviewStatus.DECIDED]:,} decided, "
        f"{counts[ReviewStatus.RESOLVED]:,} resolved, {len(disputes):,} disputed, "
        f"{counts[ReviewStatus.OPEN]:,} unsure.",
        *format_capped_lines(disputes, _MAX_LISTED_DISPUTES, str),
        _format_edit_counts(state.amendments),
    ]
    if state.lapsed:
        lines.append(
            f"Reviewed, but changed since or not in this manifest: {format_count(state.lapsed, 'image')}."
        )
    if state.pooled is None:
        return [*lines, "Agreement is not measurable: no image has decisive reviews from two reviewers."]
    pair_lines = (f"  {' and '.join(pair.reviewers)}: {_format_agreement(pair)}" for pair in state.pairs)
    return [*lines, f"Agreement: {_format_agreement(state.pooled)}", *pair_lines]


def _format_edit_counts(edits: ManifestEdits) -> str:
    removed_rows = format_count(len(edits.removed), "row")
    return f"An export would remove {removed_rows} and relabel {len(edits.relabelled):,}."


def _format_agreement(agreement: Agreement) -> str:
    kappa = "undefined" if agreement.kappa is None else f"{agreement.kappa:.2f}"
    comparisons = format_count(agreement.comparisons, "comparison")
    return f"{agreement.observed:.0%} of {comparisons}, Cohen's kappa {kappa}"
