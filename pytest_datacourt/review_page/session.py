"""The data and the actions of the review page, independent of HTTP.

The page renders every string as text, so nothing here is escaped.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from pytest_datacourt.api.review import QueueContext, load_ledger, record_decisions, undo_decision
from pytest_datacourt.checks.labels.examples import Examples
from pytest_datacourt.checks.leakage.model import (
    LeakageMatch,
    describe_edge,
    describe_match,
    format_route,
    get_best_partner,
)
from pytest_datacourt.config.loading import OutputSettings
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import get_result_or_none, need
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.text import humanize_name
from pytest_datacourt.images.model import NO_IMAGE
from pytest_datacourt.ml.arrays import normalize_rows
from pytest_datacourt.pipeline.gate import convert_error
from pytest_datacourt.pipeline.project import Project
from pytest_datacourt.reports.html import make_preview_loader
from pytest_datacourt.reports.redaction import redact_audit, redact_record
from pytest_datacourt.review.decisions import ImageRowIndex, build_review_histories
from pytest_datacourt.review.messages import format_decision, format_queue_headline
from pytest_datacourt.review.model import Proposal, QueueFilter, ReviewHistory
from pytest_datacourt.triage.model import ADVICE_BY_ACTION, ReviewItem
from pytest_datacourt.triage.reason_codes import ReasonPolarity, format_reason

Json = dict[str, Any]

_MAX_RELATED_IMAGES = 6
_MAX_PARTNERS_PER_MATCH = 4
_PREVIEW_SIZE = 900  # the longer edge, in pixels


class DecisionRequest(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    choice: str
    label: str = ""
    note: str = ""
    all_copies: bool = False
    adjudicate: bool = False


class UndoRequest(Struct, frozen=True, forbid_unknown_fields=True):
    entry: str


class ReviewSession:
    """One reviewer's work on one queue.

    The queue is fixed. The ledger is read for each request, so that other reviewers' decisions appear too.
    A method returns None if its `case_index` or `row` is out of range.
    """

    def __init__(self, project: Project, context: QueueContext, reviewer: str) -> None:
        audit = context.audit
        self._project, self._queue, self._reviewer = project, context.queue, reviewer
        self._redacted_audit = redact_audit(audit)
        self._index = ImageRowIndex(audit.manifest, need(audit.inventory))
        public_classes = redact_record(self._index.classes, audit.settings, audit.manifest, Redaction.LABEL)
        self._public_labels = {"": ""} | dict(zip(self._index.classes, public_classes, strict=True))
        self._render_previews = make_preview_loader(audit)
        examples = get_result_or_none(context.examples) if get_result_or_none(audit.baseline) else None
        self._find_neighbors = _create_neighbor_search(examples)

    def build_queue_payload(self) -> Json:
        histories = build_review_histories(load_ledger(self._project))
        histories = redact_record(histories, self._project.settings, self._index.manifest, Redaction.KEEP)
        # A second opinion is blinded, or the agreement would measure imitation.
        is_blind = self._queue.stack is QueueFilter.SECOND_OPINION
        cases = []
        for item in self._queue.items:
            history = histories.get(item.image_sha256, ReviewHistory())
            reviews = _serialize_history(history, self._reviewer, is_blind=is_blind)
            cases.append({"path": item.path, "verdict": humanize_name(item.case.verdict), **reviews})
        return {
            "manifest": self._redacted_audit.manifest.name,
            "reviewer": self._reviewer,
            "headline": format_queue_headline(self._queue, self._redacted_audit),
            "isAdjudicating": self._queue.stack is QueueFilter.DISPUTED,
            "isRedacted": self._render_previews is None,
            "classes": [self._public_labels[label] for label in self._index.classes],
            "cases": cases,
        }

    def build_case_payload(self, case_index: int) -> Json | None:
        if case_index >= len(self._queue.items):
            return None
        item = self._queue.items[case_index]
        row = item.case.rows[0]
        labels = (
            self._index.get_copy_key(other).label for other in self._index.get_image_rows(item.image_sha256)
        )
        return _serialize_case(item.case, self._redacted_audit, self._find_neighbors(row)) | {
            "canRelabel": self._index.can_relabel(row),
            "identicalFileCount": len(self._index.list_copies(item.image_sha256)),
            "currentLabels": sorted({self._public_labels[label] for label in labels}),
        }

    def render_preview(self, row: int) -> bytes | None:
        """Return a JPEG, or None if there is none to show. Images go by row, so no request names a file."""
        if self._render_previews is None or row >= len(self._index.manifest):
            return None
        return self._render_previews({row: _PREVIEW_SIZE})[0]

    def submit_decision(self, case_index: int, request: DecisionRequest) -> Json | None:
        """Record a decision, and return the updated queue."""
        if case_index >= len(self._queue.items):
            return None
        row = self._queue.items[case_index].case.rows[0]
        proposal = Proposal(row, request.choice, request.label, request.note, request.all_copies)
        record_decisions(
            self._project, self._index, [proposal], self._reviewer, adjudicate=request.adjudicate
        )
        return self.build_queue_payload()

    def submit_undo(self, request: UndoRequest) -> Json:
        """Undo a decision, and return the updated queue."""
        undo_decision(self._project, self._reviewer, request.entry)
        return self.build_queue_payload()

    def format_error(self, error: Exception) -> str:
        """Return the message of `error`, redacted if the settings require that."""
        redact, named_paths = self._project.settings.redact, (self._redacted_audit.manifest.name,)
        outputs = OutputSettings(report=None, base=None, redact=redact, named_paths=named_paths)
        return str(convert_error(error, outputs))


def _create_neighbor_search(examples: Examples | None) -> Callable[[int], list[int]]:
    """Return a function that lists the nearest rows to a row, by cosine similarity of their features.

    As in the label check, rows of the same duplicate family or group are excluded.
    """
    if examples is None:
        return lambda row: []
    directions = normalize_rows(examples.features[:, :-1])  # the last feature is the intercept

    def find_neighbors(row: int) -> list[int]:
        neighbor_rows: list[int] = []
        for index in np.flatnonzero(examples.rows == row):  # empty if the row is not an example
            candidates = np.flatnonzero(examples.groups != examples.groups[index])
            similarities = (directions @ directions[index])[candidates]
            nearest = np.argsort(-similarities, kind="stable")[:_MAX_RELATED_IMAGES]
            neighbor_rows += examples.rows[candidates[nearest]].tolist()
        return neighbor_rows

    return find_neighbors


def _serialize_case(case: ReviewItem, audit: Audit, neighbor_rows: Sequence[int]) -> Json:
    row, labels, suspects = case.rows[0], get_result_or_none(audit.labels), get_result_or_none(audit.suspects)
    leaks = list(case.leaks)
    if suspects:
        leaks += [suspect for suspect in suspects.rows if suspect.rows[0] == row]
    matches = [match for leak in leaks for match in leak.ties]
    relation_by_row: dict[int, str] = {}
    for related_row, relation in _iter_related_rows(row, matches, audit, neighbor_rows):
        relation_by_row.setdefault(related_row, relation)
    label = labels.rows[row] if labels else None
    reasons = sorted(case.reasons, key=lambda reason: -reason.spec.weight)
    return {
        "image": _serialize_image(row, audit),
        "relatedImages": [
            _serialize_image(related_row, audit) | {"relation": relation}
            for related_row, relation in list(relation_by_row.items())[:_MAX_RELATED_IMAGES]
        ],
        "verdict": humanize_name(case.verdict),
        "advice": ADVICE_BY_ACTION[case.verdict],
        "uncertainty": case.uncertainty,
        "matches": [f"It {describe_match(audit.manifest, row, match)}." for match in matches],
        "isLeak": bool(case.leaks),
        "suggestedLabel": case.suggested_label or (label.predicted if label else ""),
        "reasons": {
            polarity: [
                {"text": format_reason(reason), "evidence": reason.spec.evidence}
                for reason in reasons
                if reason.spec.polarity is polarity
            ]
            for polarity in ReasonPolarity
        },
    }


def _iter_related_rows(
    row: int, matches: Sequence[LeakageMatch], audit: Audit, neighbor_rows: Sequence[int]
) -> Iterator[tuple[int, str]]:
    """Yield the rows to compare with `row`, and their relation to it, the most relevant first."""
    for match in matches:
        for partner in (get_best_partner(row, match), *match.partners[:_MAX_PARTNERS_PER_MATCH]):
            yield partner, format_route(match)
    family = next((family for family in need(audit.duplicates).families if row in family.rows), None)
    if family:
        for link in family.lineage:
            if link.row == row:
                yield link.source, f"its source, {describe_edge(link)}"
            elif link.source == row:
                yield link.row, link.relation
        yield from ((member, "same family") for member in family.rows if member != row)
    yield from ((neighbor, "neighbor") for neighbor in neighbor_rows)


def _serialize_image(row: int, audit: Audit) -> Json:
    manifest, inventory = audit.manifest, need(audit.inventory)
    image_index = inventory.image_by_row[row]
    image = None if image_index == NO_IMAGE else inventory.pictures[image_index]
    return {
        "row": row,
        "path": manifest.paths[row],
        "label": manifest.labels[row] if manifest.labels else "",
        "split": manifest.splits[row] if manifest.splits else "",
        "line": manifest.lines[row],
        "size": f"{image.width} x {image.height}" if image else "unreadable",
    }


def _serialize_history(history: ReviewHistory, reviewer: str, *, is_blind: bool) -> Json:
    """If `is_blind`, the reviews are omitted until `reviewer` has made one."""
    reviews = [*history.reviews, history.adjudication] if history.adjudication else history.reviews
    own_review = next((review for review in reversed(reviews) if review.reviewer == reviewer), None)
    if is_blind and own_review is None:
        reviews = ()
    return {
        "status": history.status,
        "ownReview": {"entry": own_review.entry, "choice": own_review.decision.choice}
        if own_review
        else None,
        "reviews": [
            {
                "reviewer": review.reviewer,
                "decision": format_decision(review.decision),
                "note": review.note,
                "isAdjudication": review is history.adjudication,
            }
            for review in reviews
        ],
    }
