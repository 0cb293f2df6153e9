"""Validate decisions against a manifest, and derive the state of review from the ledger.

A decision refers to an image by its SHA-256, so that it survives a rename. ImageRowIndex maps it to rows.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path

from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.names import match_column
from pytest_datacourt.errors import DatacourtError, InputError, suggest_closest_name
from pytest_datacourt.images.model import ImageIndex
from pytest_datacourt.manifest.formats.delimited import iter_csv_rows
from pytest_datacourt.manifest.model import Manifest, Task
from pytest_datacourt.review.model import (
    AdjudicationEvent,
    Agreement,
    Choice,
    CopyKey,
    DecisionEvent,
    Ledger,
    LedgerEntry,
    ManifestEdits,
    Proposal,
    Review,
    ReviewDecision,
    ReviewHistories,
    ReviewHistory,
    ReviewState,
    UndoEvent,
)
from pytest_datacourt.triage.model import ReviewStatus

_MIN_HASH_PREFIX_LENGTH = 8
_ROW_ALIAS = re.compile(r"row-([1-9][0-9]{0,9})")
_CSV_COLUMNS = ("path", "decision", "new_label", "note")


class ImageRowIndex:
    """The rows of `manifest`, indexed by the SHA-256 of their image file."""

    def __init__(self, manifest: Manifest, inventory: ImageIndex) -> None:
        self.manifest = manifest
        self.hashes = inventory.get_row_hashes()  # by row; "" for an unreadable file
        self.classes = sorted(set(manifest.labels or ()) - {""})
        self._rows_by_hash: dict[str, list[int]] = defaultdict(list)
        for row, image_sha256 in enumerate(self.hashes):
            self._rows_by_hash[image_sha256].append(row)

    def get_image_rows(self, image_sha256: str) -> Sequence[int]:
        return self._rows_by_hash.get(image_sha256, ())

    def list_copies(self, image_sha256: str) -> list[list[int]]:
        """Return the rows of each identical file, earliest split first. A file has one row per box."""
        manifest = self.manifest
        rows_by_copy: dict[Hashable, list[int]] = defaultdict(list)
        for row in sorted(self.get_image_rows(image_sha256), key=manifest.get_sort_key):
            rows_by_copy[manifest.locations[row] if manifest.boxes else row].append(row)
        return list(rows_by_copy.values())

    def get_copy_key(self, row: int) -> CopyKey:
        splits, labels = self.manifest.splits, self.manifest.labels
        return CopyKey(splits[row] if splits else "", labels[row] if labels else "")

    def find_image_row(self, name: str | int) -> int:
        """Return the row that `name` identifies, in any form of `Proposal.picture`.

        Among identical files, the row in the latest split is returned.
        """
        if isinstance(name, str):
            rows = self._rows_by_name.get(name) or self._find_by_alias(name) or self._find_by_hash(name)
        else:
            rows = [name] if 0 <= name < len(self.hashes) else []
        if not rows:
            raise DatacourtError(
                f"{self.manifest.name} has no image '{name}'. Name one by its path in the manifest, "
                f"its id, row-N, or at least {_MIN_HASH_PREFIX_LENGTH} characters of its SHA-256."
            )
        hashes = {self.hashes[row] for row in rows}
        if len(hashes) > 1:
            raise DatacourtError(f"'{name}' matches {len(hashes)} different images. Use a path or row-N.")
        if hashes == {""}:
            raise DatacourtError(f"'{name}' cannot be read, and a decision requires the image's content")
        return max(rows, key=self.manifest.get_sort_key)

    def validate_proposal(self, row: int, proposal: Proposal) -> ReviewDecision:
        """Return the decision on `row`, or raise DatacourtError if an export could not apply it."""
        if proposal.choice not in list(Choice):
            hint = suggest_closest_name(proposal.choice, Choice)
            raise DatacourtError(f"unknown decision '{proposal.choice}'. {hint}")
        choice = Choice(proposal.choice)
        if choice is Choice.RELABEL:
            return ReviewDecision(choice, label=self._validate_new_label(row, proposal))
        if proposal.label:
            raise DatacourtError(f"a label is valid only with the decision relabel, not with {choice}")
        other_copies = [rows for rows in self.list_copies(self.hashes[row]) if row not in rows]
        if choice is Choice.REMOVE and other_copies and not proposal.all_copies:
            return ReviewDecision(choice, sparing=self.get_copy_key(other_copies[0][0]))
        return ReviewDecision(choice)

    def compute_manifest_edits(self, histories: ReviewHistories) -> ManifestEdits:
        removed_rows: set[int] = set()
        label_by_row: dict[int, str] = {}
        for image_sha256, history in histories.items():
            if not history.effective_reviews:
                continue
            review = history.effective_reviews[0]  # all of them have the same decision
            if review.decision.choice is Choice.REMOVE:
                removed_rows.update(self._list_removed_rows(review, image_sha256))
            elif review.decision.choice is Choice.RELABEL:
                for row in self.get_image_rows(image_sha256):
                    if self.can_relabel(row) and self.get_copy_key(row).label != review.decision.label:
                        label_by_row[row] = review.decision.label
        return ManifestEdits(removed=frozenset(removed_rows), relabelled=dict(sorted(label_by_row.items())))

    def can_relabel(self, row: int) -> bool:
        """Return whether the image of `row` has one label. A decision cannot select a class or a box."""
        if self.manifest.task is not Task.CLASSIFICATION:
            return False
        boxes = self.manifest.boxes
        return boxes is None or len({boxes[other] for other in self.get_image_rows(self.hashes[row])}) == 1

    def _list_removed_rows(self, review: Review, image_sha256: str) -> list[int]:
        """A decision that retains a copy never removes the last one, so an export is idempotent."""
        copies, retained_key = self.list_copies(image_sha256), review.decision.sparing

        def rank_copy(rows: Sequence[int]) -> tuple[bool, bool]:
            """Prefer a copy with the recorded key, and then one other than the reviewed file."""
            is_reviewed_file = self.manifest.locations[rows[0]] == review.path
            return self.get_copy_key(rows[0]) != retained_key, is_reviewed_file

        if retained_key and copies:
            copies.remove(min(copies, key=rank_copy))
        return [row for rows in copies for row in rows]

    def _validate_new_label(self, row: int, proposal: Proposal) -> str:
        if not self.can_relabel(row):
            raise DatacourtError(
                "relabel requires one class for each image. Edit this label in the manifest."
            )
        label = proposal.label.strip()
        if not label:
            raise DatacourtError("relabel requires the new label")
        if label not in self.classes and not proposal.new_class:
            # Under `redact`, outputs name the classes by these aliases.
            class_by_alias = {f"class-{number}": name for number, name in enumerate(self.classes, 1)}
            if label not in class_by_alias:
                raise DatacourtError(
                    f"no row has the label '{label}'. {suggest_closest_name(label, self.classes)} "
                    "To create a class, add --new-class."
                )
            label = class_by_alias[label]
        if label not in self.classes and re.search(r"[|;]", label):
            raise DatacourtError(f"'{label}' would be read as several classes. Name it without | and ;")
        if all(self.get_copy_key(other).label == label for other in self.get_image_rows(self.hashes[row])):
            raise DatacourtError(f"the image already has the label '{label}'. To confirm it, use keep.")
        return label

    @cached_property
    def _rows_by_name(self) -> dict[str, list[int]]:
        """The rows of each id, location and path. A path takes precedence over an equal location or id."""
        rows_by_name: dict[str, list[int]] = {}
        for column in (self.manifest.ids, self.manifest.locations, self.manifest.paths):
            rows_by_value = defaultdict(list)
            for row, value in enumerate(column):
                rows_by_value[value].append(row)
            rows_by_name |= rows_by_value
        return rows_by_name

    def _find_by_alias(self, name: str) -> list[int]:
        alias = _ROW_ALIAS.fullmatch(name)
        return [int(alias[1]) - 1] if alias and int(alias[1]) <= len(self.hashes) else []

    def _find_by_hash(self, prefix: str) -> Sequence[int]:
        if len(prefix) < _MIN_HASH_PREFIX_LENGTH:
            return ()
        if prefix in self._rows_by_hash:
            return self._rows_by_hash[prefix]
        prefix = prefix.lower()
        return [row for row, image_sha256 in enumerate(self.hashes) if image_sha256.startswith(prefix)]


def read_proposals(path: Path) -> list[Proposal]:
    """Read a CSV file of decisions. Other columns, and rows with a blank decision, are ignored."""
    records = iter_csv_rows(path)
    header_line, header = next(records, (1, []))
    columns = {name: match_column(name, header) for name in _CSV_COLUMNS}
    if not columns["path"] or not columns["decision"]:
        problem = "needs the columns path and decision, and may have new_label and note"
        raise InputError(problem, format_path(path), header_line)
    proposals = []
    for line_number, cells in records:
        cell_by_column = dict(zip(header, cells, strict=False))  # a row may be shorter than the header
        values = {name: cell_by_column.get(column, "") if column else "" for name, column in columns.items()}
        if values["decision"].strip():
            proposals.append(
                Proposal(
                    picture=values["path"].strip(),
                    choice=values["decision"].strip().lower(),
                    label=values["new_label"].strip(),
                    note=values["note"],
                    source=(format_path(path), line_number),
                )
            )
    return proposals


def build_review_histories(ledger: Ledger) -> ReviewHistories:
    """Replay `ledger`. A reviewer's later decision supersedes the earlier one, unless it was undone."""
    reviews_by_image: dict[str, dict[str, Review]] = defaultdict(dict)
    adjudications: dict[str, Review] = {}
    for entry, event in _list_active_decisions(ledger):
        reviewer = entry.body.by
        review = Review(
            entry=entry.hash, reviewer=reviewer, decision=event.ruling, note=event.note, path=event.path
        )
        review_by_reviewer = reviews_by_image[event.picture]
        if isinstance(event, AdjudicationEvent):
            adjudications[event.picture] = review
        else:
            review_by_reviewer.pop(reviewer, None)  # so that the dict stays in chronological order
            review_by_reviewer[reviewer] = review
    return {
        image: ReviewHistory(reviews=tuple(reviews.values()), adjudication=adjudications.get(image))
        for image, reviews in reviews_by_image.items()
    }


def get_review_statuses(ledger: Ledger) -> dict[str, ReviewStatus]:
    """Return the status of each reviewed image, by its SHA-256."""
    return {image: history.status for image, history in build_review_histories(ledger).items()}


def compute_review_state(ledger: Ledger, index: ImageRowIndex) -> ReviewState:
    all_histories = build_review_histories(ledger)
    histories = {image: history for image, history in all_histories.items() if index.get_image_rows(image)}
    pairs = _compute_pairwise_agreement(histories.values())
    return ReviewState(
        dockets=histories,
        lapsed=len(all_histories) - len(histories),
        amendments=index.compute_manifest_edits(histories),
        pairs=pairs,
        pooled=_compute_pooled_agreement(pairs),
    )


def find_entry_to_undo(ledger: Ledger, reviewer: str, hash_prefix: str = "") -> LedgerEntry:
    """Return the active decision whose hash starts with `hash_prefix`, or else the latest of `reviewer`."""
    entries = [entry for entry, _ in _list_active_decisions(ledger)]
    if not hash_prefix:
        reviewer_entries = [entry for entry in entries if entry.body.by == reviewer]
        if not reviewer_entries:
            raise DatacourtError(f"{reviewer} has no decision to undo")
        return reviewer_entries[-1]
    matches = [entry for entry in entries if entry.hash.startswith(hash_prefix.lower())]
    if len(hash_prefix) < _MIN_HASH_PREFIX_LENGTH or len(matches) != 1:
        raise DatacourtError(
            f"'{hash_prefix}' does not match exactly one decision that was not undone. Give at least "
            f"{_MIN_HASH_PREFIX_LENGTH} characters of its hash, as `datacourt ledger show` prints it."
        )
    return matches[0]


def _list_active_decisions(ledger: Ledger) -> list[tuple[LedgerEntry, DecisionEvent]]:
    """Return the decisions and adjudications that were not undone."""
    events = [(entry, entry.body.event) for entry in ledger.entries]
    undone_hashes = {event.entry for _, event in events if isinstance(event, UndoEvent)}
    return [
        (entry, event)
        for entry, event in events
        if isinstance(event, DecisionEvent) and entry.hash not in undone_hashes
    ]


def _compute_pairwise_agreement(histories: Iterable[ReviewHistory]) -> tuple[Agreement, ...]:
    """Return the agreement of each pair of reviewers who were both decisive on at least one image."""
    comparisons: dict[tuple[str, str], list[tuple[ReviewDecision, ReviewDecision]]] = defaultdict(list)
    for history in histories:
        decisions = {
            review.reviewer: review.decision
            for review in history.reviews
            if review.decision.choice.is_decisive
        }
        for first, second in combinations(sorted(decisions), 2):
            comparisons[first, second].append((decisions[first], decisions[second]))
    return tuple(_compute_agreement(reviewers, comparisons[reviewers]) for reviewers in sorted(comparisons))


def _compute_agreement(
    reviewers: tuple[str, str], comparisons: Sequence[tuple[ReviewDecision, ReviewDecision]]
) -> Agreement:
    first_counts, second_counts = map(Counter, zip(*comparisons, strict=True))
    chance_matches = sum(count * second_counts[decision] for decision, count in first_counts.items())
    return Agreement(
        reviewers=reviewers,
        comparisons=len(comparisons),
        observed=sum(first == second for first, second in comparisons) / len(comparisons),
        by_chance=chance_matches / len(comparisons) ** 2,
    )


def _compute_pooled_agreement(pairs: Sequence[Agreement]) -> Agreement | None:
    """Average both rates over `pairs`, weighted by their comparisons. The pooled kappa follows from them."""
    comparison_count = sum(pair.comparisons for pair in pairs)
    if not comparison_count:
        return None
    return Agreement(
        reviewers=tuple(sorted({reviewer for pair in pairs for reviewer in pair.reviewers})),
        comparisons=comparison_count,
        observed=sum(pair.observed * pair.comparisons for pair in pairs) / comparison_count,
        by_chance=sum(pair.by_chance * pair.comparisons for pair in pairs) / comparison_count,
    )
