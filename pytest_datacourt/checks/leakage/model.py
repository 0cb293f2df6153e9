"""The settings, findings, results and messages of the leakage check."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from pytest_datacourt.checks.duplicates.model import DuplicateLink
from pytest_datacourt.core.commands import format_repair_command
from pytest_datacourt.core.findings import Cause, EvidenceType, Finding, FindingKey, NotAssessed, Stage
from pytest_datacourt.core.metrics import count_distinct_rows
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Severity
from pytest_datacourt.core.text import format_count, format_list
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

# A match lists this many partners and only counts the rest, which keeps a very large group linear.
MAX_LISTED_PARTNERS = 20
# A message states the overlap of two copies only below this fraction.
_FULL_OVERLAP = 0.95

Radians = Annotated[float, Meta(gt=0, le=3)]
# The text form of a `core.partitions.Partition`, such as "test" or "fold 3". Until redaction, the value is
# that Partition itself.
PartitionName = Annotated[str, Redaction.PARTITION]


class SuspectSettings(Struct, frozen=True, kw_only=True):
    """Thresholds for images that are similar without being copies.

    The margin of two images is the angle by which they are closer to each other than to other neighbors.
    """

    strict_margin: Radians = 0.67
    """The margin, in radians, at which a similar image is always a suspect."""
    relaxation: Annotated[float, Meta(ge=0, lt=1)] = 0.32
    """The largest fraction by which `strict_margin` is lowered in a partition with many repeated scenes."""
    common_share: Annotated[float, Meta(gt=0, le=1)] = 0.12
    """The fraction of a partition's rows that must be clear repeats for the full `relaxation` to apply."""
    same_scene_margin: Radians = 0.6
    """The margin, in radians, for the same-scene pairs that group columns are checked against."""
    min_pictures: Annotated[int, Meta(ge=8)] = 20
    """The number of distinct images below which similar images are not searched for."""


class Route(StrEnum):
    """The way in which two rows are related."""

    EXACT = "exact"
    COPY = "copy"
    GROUP = "group"
    TIME = "time"
    LOCATION = "place"
    # These produce a suspect, never a leak.
    POSSIBLE_COPY = "possible_copy"
    LOOKALIKE = "lookalike"
    BURST = "burst"


ROUTE_NAMES = {
    Route.EXACT: "exact copy",
    Route.COPY: "edited copy",
    Route.GROUP: "group id",
    Route.TIME: "too close in time",
    Route.LOCATION: "too close on the ground",
    Route.POSSIBLE_COPY: "possible copy",
    Route.LOOKALIKE: "look-alike",
    Route.BURST: "same burst",
}
# The predicates of the routes whose message needs only the partner and the amount.
_PREDICATE_TEMPLATES = {
    Route.TIME: "was taken {amount:g} s from {partner}",
    Route.BURST: "was taken {amount:g} s from {partner}",
    Route.LOCATION: "was taken {amount:g} m from {partner}",
    Route.POSSIBLE_COPY: "may be a copy of {partner}: match {amount:.2f}, but in too few pixels",
    Route.LOOKALIKE: "looks like {partner}, similarity {amount:.2f}",
}


class Risk(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"
    CRITICAL = "critical"


def _select_value_redaction(record: "LeakageMatch | CrossSplitGroup") -> Redaction:
    """`value` is a group id if there is a `column`, and otherwise a duplicate cluster id, which is a hash."""
    return Redaction.ID if record.column else Redaction.KEEP


class LeakageMatch(Struct, frozen=True, kw_only=True, gc=False):
    """The rows of one reference partition to which one route relates an evaluation row."""

    route: Route
    against: PartitionName
    partners: tuple[int, ...]  # the first MAX_LISTED_PARTNERS of those rows
    partner_count: int = 1
    column: Annotated[str, Redaction.KEEP] = ""  # for GROUP
    # For GROUP, the group id. For EXACT and COPY, the duplicate cluster id, if images were opened.
    value: Annotated[str, _select_value_redaction] = ""
    amount: float = 0.0  # seconds, meters or a similarity, depending on `route`
    edge: DuplicateLink | None = (
        None  # for COPY, the verified edge to a partner; None if they connect indirectly
    )

    def build_key(self, partition: str, row_key: str) -> FindingKey:
        """Return the finding key of this match, for the evaluation row `row_key` in `partition`."""
        if self.route is Route.GROUP:
            return "group-leak", partition, row_key, self.column, self.value
        # A copy that turns out to be exact is still the same leak.
        route = Route.COPY if self.route is Route.EXACT else self.route
        return f"{route}-leak", partition, row_key


class Leak(Finding, frozen=True, kw_only=True):
    """One evaluation row, with all of its matches in the reference partitions."""

    key_kinds: ClassVar[tuple[str, ...]] = tuple(f"{route}-leak" for route in Route)
    stages: ClassVar[tuple[Stage, ...]] = (Stage.LEAKAGE,)

    side: PartitionName
    ties: tuple[LeakageMatch, ...]

    def iter_matches(self) -> Iterator[tuple["Leak", LeakageMatch]]:
        """Yield `(self, match)` for each match that makes the row a leak."""
        return ((self, match) for match in self.ties)

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        return (match.build_key(self.side, row_keys[self.rows[0]]) for match in self.ties)

    def format_message(self, manifest: Manifest) -> str:
        predicates = (describe_match(manifest, self.rows[0], match) for match in self.ties)
        return f"{manifest.paths[self.rows[0]]} {', and '.join(predicates)}"

    def format_fix(self, audit: "Audit") -> str | None:
        return format_repair_command(audit)


class Suspect(Leak, frozen=True, kw_only=True):
    """An evaluation row whose matches are all heuristic."""

    evidence = EvidenceType.HEURISTIC
    key_kinds = ("suspect",)
    stages = (Stage.INVENTORY, Stage.SUSPECTS)

    def iter_matches(self) -> Iterator[tuple[Leak, LeakageMatch]]:
        """Yield nothing: a heuristic match establishes no leak."""
        return iter(())

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "suspect", self.side, row_keys[self.rows[0]]

    def format_fix(self, audit: "Audit") -> str | None:
        return format_repair_command(audit, "--separate-suspects")


class CrossSplitGroup(Finding, frozen=True, kw_only=True):
    """A group or a duplicate cluster with rows in several partitions. It is suppressed when its leaks are."""

    key_kinds = ()  # its keys are those of its leaks
    stages = (Stage.LEAKAGE,)

    column: Annotated[str, Redaction.KEEP]  # "" for a duplicate cluster
    value: Annotated[str, _select_value_redaction]  # the group id or the cluster id
    leaks: tuple[Leak, ...]
    risk: Risk

    def iter_matches(self) -> Iterator[tuple[Leak, LeakageMatch]]:
        """Yield `(leak, match)` for each match with this `column` and `value`. A leak may have others."""
        for leak in self.leaks:
            for match in leak.ties:
                if match.column == self.column and match.value == self.value:
                    yield leak, match

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        return (match.build_key(leak.side, row_keys[leak.rows[0]]) for leak, match in self.iter_matches())

    def drop_suppressed_parts(self, is_suppressed: Callable[[Finding], bool]) -> Self:
        leaks = tuple(leak for leak in self.leaks if not is_suppressed(replace(self, leaks=(leak,))))
        return replace(self, rows=leaks[0].rows, leaks=leaks)

    def format_message(self, manifest: Manifest) -> str:
        leak, match = next(self.iter_matches())
        message = f"{manifest.paths[self.rows[0]]} {describe_match(manifest, leak.rows[0], match)}"
        if not self.column:
            return f"{message} ({self.value}, {self.risk} risk)"
        other_count = count_distinct_rows(self.leaks) - 1
        if not other_count:
            return message
        verb = "does" if other_count == 1 else "do"
        return f"{message}; so {verb} {format_count(other_count, 'more evaluation row')}"

    def format_fix(self, audit: "Audit") -> str | None:
        if self.column and not self._is_column_kept_together(audit):
            return format_repair_command(audit, f"--group={self.column}")
        return format_repair_command(audit)

    def _is_column_kept_together(self, audit: "Audit") -> bool:
        """A repair keeps `column` together if it is a group column, or if an error rule requires that."""
        return self.column in audit.manifest.groups or any(
            (outcome.rule.metric, outcome.rule.severity) == ("groups_across_splits", Severity.ERROR)
            and normalize_name(outcome.rule.query.column or "") == normalize_name(self.column)
            for outcome in audit.outcomes
        )


class IncompleteRoute(Struct, frozen=True, kw_only=True):
    """A route that lacks the id, image, time or position of too many rows to show that nothing leaks."""

    route: Route
    column: Annotated[str, Redaction.KEEP] = ""  # for GROUP
    partition: PartitionName = ""  # the partition of those rows; "" if the route is incomplete in all
    reason: Annotated[str, Redaction.MESSAGE]  # includes the fix; contains no id under `redact`


class Leakage(Struct, frozen=True, kw_only=True):
    """The result of the leakage stage."""

    evaluated: int  # the number of distinct evaluation rows
    leaked: int  # the number of those that leak: the leakage count
    routes_found: frozenset[Route]
    evaluated_by_partition: Annotated[Mapping[str, int], Redaction.PARTITION]
    routes_checked: tuple[Route, ...]
    leaks: tuple[Leak, ...]
    groups: tuple[CrossSplitGroup, ...]
    families: tuple[CrossSplitGroup, ...]
    # The group columns that have ids in both partitions of some pair.
    columns_checked: Annotated[tuple[str, ...], Redaction.KEEP]
    incomplete_routes: tuple[IncompleteRoute, ...] = ()


class Suspects(Struct, frozen=True, kw_only=True):
    """The result of the suspects stage."""

    routes_checked: tuple[Route, ...]
    rows: tuple[Suspect, ...]


class SimilarImageMatch(Struct, frozen=True, gc=False):
    """An evaluation row and its most similar reference row."""

    row: int
    partition: str
    reference_partition: str
    partner: int
    similarity: float  # the cosine of the two descriptors
    margin: float  # in radians; see SuspectSettings


class MarginThreshold(Struct, frozen=True, kw_only=True):
    """The margin that a match needs in one pair of partitions, and the counts that determine it."""

    partition: str
    reference_partition: str
    margin: float
    row_count: int  # the readable evaluation rows
    repeat_count: int  # those of them that are copies or reach `strict_margin`


class SimilarImages(Struct, frozen=True, kw_only=True):
    matches: tuple[SimilarImageMatch, ...]
    thresholds: tuple[MarginThreshold, ...]


def combine_incomplete_routes(routes: Sequence[IncompleteRoute]) -> NotAssessed | None:
    """Return one result with the first reason for each route and column, or None for no `routes`."""
    if not routes:
        return None
    reasons = {(record.route, record.column): record.reason for record in reversed(routes)}
    return NotAssessed(Cause.DATA, ". In addition, ".join(reversed(reasons.values())))


def get_reportable_leakage(leakage: Leakage | NotAssessed) -> Leakage | NotAssessed:
    """Return `leakage`, or NotAssessed if its count is 0 while one of its routes is incomplete."""
    if isinstance(leakage, NotAssessed) or leakage.leaked:
        return leakage
    return combine_incomplete_routes(leakage.incomplete_routes) or leakage


def filter_leaks_by_route(leakage: Leakage, *routes: Route) -> list[Leak]:
    """Return the leaks that have a match by one of `routes`, without their other matches."""
    if leakage.routes_found.isdisjoint(routes):
        return []
    leaks = []
    for leak in leakage.leaks:
        matches = tuple(match for match in leak.ties if match.route in routes)
        if matches:
            leaks.append(replace(leak, ties=matches))
    return leaks


def get_best_partner(row: int, match: LeakageMatch) -> int:
    """Return the partner of `row` that illustrates `match` best."""
    if match.edge is None:
        return match.partners[0]
    return match.edge.source if match.edge.row == row else match.edge.row


def format_route(match: LeakageMatch) -> str:
    return f"same {match.column}" if match.route is Route.GROUP else ROUTE_NAMES[match.route]


def describe_edge(edge: DuplicateLink) -> str:
    """Return the scores of `edge`, such as "match 0.98, 60% overlap"."""
    overlap = f", {edge.overlap:.0%} overlap" if edge.overlap < _FULL_OVERLAP else ""
    return f"match {edge.match:.2f}{overlap}"


def describe_match(manifest: Manifest, row: int, match: LeakageMatch) -> str:
    """Return the text after the path of `row`, such as "shares skid_id 'a' with 1 row in train (line 4)"."""
    if match.route is Route.GROUP:
        partners_text = f"{format_count(match.partner_count, 'row')} in {match.against}"
        lines = manifest.format_lines(match.partners, match.partner_count)
        spellings = _describe_spellings(manifest, row, match)
        return f"shares {match.column} '{match.value}' with {partners_text} ({lines}){spellings}"
    partner = get_best_partner(row, match)
    partner_text = f"{manifest.format_row(partner)} in {match.against}"
    if match.route not in (Route.EXACT, Route.COPY):
        return _PREDICATE_TEMPLATES[match.route].format(partner=partner_text, amount=match.amount)
    if manifest.locations[row] == manifest.locations[partner]:
        predicate = f"is one file listed twice: also as {partner_text}"
    else:
        predicate = _describe_copy(row, match, partner_text)
    return predicate + _describe_label_conflict(manifest, row, partner)


def _describe_spellings(manifest: Manifest, row: int, match: LeakageMatch) -> str:
    """Name both spellings if `row` and a partner write their id differently. A redacted table has none."""
    cells = manifest.table.get(match.column)
    if cells is None:
        return ""
    spelling = cells[row].strip()
    other_spellings = {cells[partner].strip() for partner in match.partners} - {spelling, ""}
    if not spelling or not other_spellings:
        return ""
    return (
        f", written {spelling!r} here and {format_list(map(repr, sorted(other_spellings)))} there "
        "(set `exact_ids: true` if these are different ids)"
    )


def _describe_copy(row: int, match: LeakageMatch, partner_text: str) -> str:
    if match.route is Route.EXACT:
        return f"is an exact copy of {partner_text}"
    if match.edge is None:
        return f"is linked through other copies to {partner_text}"
    if match.edge.row == row:
        return f"is {match.edge.relation} of {partner_text}, {describe_edge(match.edge)}"
    return f"has {match.edge.relation}: {partner_text}, {describe_edge(match.edge)}"


def _describe_label_conflict(manifest: Manifest, row: int, partner: int) -> str:
    if not manifest.labels:
        return ""
    label, partner_label = manifest.labels[row], manifest.labels[partner]
    if label and partner_label and label != partner_label:
        return f"; labels conflict ({label}, {partner_label})"
    return ""
