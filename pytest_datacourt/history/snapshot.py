"""Record the rows, findings and leak partners of an audit, so that a later one can recognize them.

A cross-split pair is known if both of its rows were recorded in the same relation. Recording rows instead
of pairs keeps the work linear in the size of a group.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from pytest_datacourt.checks.capture.model import HoldoutSettings, NearestDistance
from pytest_datacourt.checks.leakage.model import Leak, LeakageMatch, Route
from pytest_datacourt.checks.leakage.relations import find_partners
from pytest_datacourt.checks.statistics.model import ClassSize
from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.core.audit import AUDIT_FORMAT_VERSION, Assessment, StageResults, get_row_hashes
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import Finding, compute_fingerprint, get_result_or_none, run_guarded
from pytest_datacourt.core.metrics import FindingAggregate
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.core.partitions import encode_values, format_fold
from pytest_datacourt.core.rules import Query, Value
from pytest_datacourt.errors import InputError
from pytest_datacourt.history.model import Change, MatchKey, Snapshot, get_match_key
from pytest_datacourt.manifest.ids import compute_id_keys
from pytest_datacourt.manifest.model import Manifest

COPY_ROUTES = (Route.EXACT, Route.COPY)

_GROUP_DIGEST_LENGTH = 12


class Member(NamedTuple):
    """A row on one end of a leak."""

    relation: str  # a hash of the route, the row's partition, and its group id, time or position
    row: int


class MemberIdentity(NamedTuple):
    """What identifies a member in another version of the manifest. An unknown part is ""."""

    relation: str
    path: str
    cells: str  # the label and the group ids
    content: str
    occurrence: int  # distinguishes the rows of one relation that list the same path


class MatchExtent(Struct, frozen=True, kw_only=True):
    """One leakage match with all of its partners. `match.partners` is truncated."""

    leak: Leak
    match: LeakageMatch
    member: Member  # the evaluation row
    # The matches of one group or family share one tuple, which callers recognize by `id()` and process once.
    # It is empty between folds, where each partner is a leak itself.
    partners: tuple[Member, ...]

    @property
    def key(self) -> MatchKey:
        return get_match_key(self.leak, self.match)

    def get_fingerprint(self, row_keys: Sequence[str]) -> str:
        return compute_fingerprint(self.match.build_key(self.leak.side, row_keys[self.member.row]))


def compute_match_extents(
    results: StageResults, findings: Iterable[Finding], holdout: HoldoutSettings
) -> list[MatchExtent]:
    """Return one extent for each distinct match of `findings`. `holdout` bounds the time and distance."""
    pairs = list(
        {get_match_key(*pair): pair for finding in findings for pair in finding.iter_matches()}.values()
    )
    if not pairs:
        return []
    captures, duplicates = get_result_or_none(results.captures), get_result_or_none(results.duplicates)
    families = duplicates.families if duplicates else ()
    partner_rows = find_partners(pairs, results.manifest, families, captures, results.settings, holdout)

    # A relation id hashes normalized keys, so that respelling an id or a header does not change it.
    group_ids = sorted({match.value for _, match in pairs if match.route is Route.GROUP})
    id_keys = group_ids if results.settings.exact_ids else compute_id_keys(group_ids)
    key_by_id = dict(zip(group_ids, id_keys, strict=True))
    get_relation_id, get_column_key = cache(compute_fingerprint), cache(normalize_name)

    def create_member(match: LeakageMatch, partition: str, row: int) -> Member:
        if match.route in COPY_ROUTES:
            return Member(get_relation_id((Route.COPY, partition)), row)  # the content identifies the family
        value: object = key_by_id.get(match.value, match.value)
        if captures and captures.times and match.route is Route.TIME:
            value = captures.times[row]
        elif captures and captures.positions and match.route is Route.LOCATION:
            value = captures.positions[row]
        return Member(
            get_relation_id((match.route, partition, get_column_key(match.column), str(value))), row
        )

    members_by_tuple_id: dict[int, tuple[Member, ...]] = {}
    extents = []
    for (leak, match), rows in zip(pairs, partner_rows, strict=True):
        if id(rows) not in members_by_tuple_id:
            members_by_tuple_id[id(rows)] = tuple(create_member(match, match.against, row) for row in rows)
        member = create_member(match, leak.side, leak.rows[0])
        extents.append(
            MatchExtent(leak=leak, match=match, member=member, partners=members_by_tuple_id[id(rows)])
        )
    return extents


def collect_rows(extents: Iterable[MatchExtent]) -> set[Member]:
    """Return the evaluation rows of `extents`."""
    return {extent.member for extent in extents}


def collect_partners(extents: Iterable[MatchExtent]) -> set[Member]:
    distinct_tuples = {id(extent.partners): extent.partners for extent in extents}
    return {member for partners in distinct_tuples.values() for member in partners}


def group_by_relation(members: Iterable[Member]) -> dict[str, list[int]]:
    rows_by_relation = defaultdict(list)
    for relation, row in sorted(members):
        rows_by_relation[relation].append(row)
    return dict(rows_by_relation)


def is_copy_relation(relation: str) -> bool:
    return relation.startswith(f"{Route.COPY}-")


def find_unknown_partners(
    extents: Iterable[MatchExtent], known_members: Container[Member]
) -> dict[MatchKey, tuple[int, ...]]:
    """Return the partner rows outside `known_members`, for the matches that have any."""
    rows_by_tuple_id: dict[int, tuple[int, ...]] = {}
    unknown_partners = {}
    for extent in extents:
        rows = rows_by_tuple_id.get(id(extent.partners))
        if rows is None:
            rows = tuple(member.row for member in extent.partners if member not in known_members)
            rows_by_tuple_id[id(extent.partners)] = rows
        if rows:
            unknown_partners[extent.key] = rows
    return unknown_partners


def compute_identities(members: Iterable[Member], snapshot: Snapshot) -> dict[Member, MemberIdentity]:
    """Return the identity of each member, in an order that does not depend on the order of the rows."""
    occurrences: Counter[tuple[str, str]] = Counter()
    identities = {}
    for member in sorted(
        members, key=lambda member: (member.relation, snapshot.paths[member.row], member.row)
    ):
        relation, row = member
        path, groups = snapshot.paths[row], snapshot.groups[row]
        # Without a group id, nothing in its cells distinguishes a renamed copy from another one.
        cells = f"{groups}\0{snapshot.labels[row]}" if groups or not is_copy_relation(relation) else ""
        identities[member] = MemberIdentity(
            relation, path, cells, snapshot.hashes[row], occurrences[relation, path]
        )
        occurrences[relation, path] += 1
    return identities


def match_members(
    current: Mapping[Member, MemberIdentity],
    recorded: Collection[MemberIdentity],
    shared_paths: Container[str],
) -> dict[Member, MemberIdentity]:
    """Match `current` members one to one with `recorded` ones of the same relation.

    A member matches by its path and content, then by its content, then by its path, and last, if the
    content is unknown, by its cells. `shared_paths` occur in both versions, so they were not renamed.
    """
    matches: dict[Member, MemberIdentity] = {}
    unmatched = dict.fromkeys(sorted(recorded, reverse=True))  # an ordered set, consumed from its end

    def match_by_key(
        list_recorded_keys: Callable[[MemberIdentity], Iterable[Hashable]],
        get_current_key: Callable[[MemberIdentity], Hashable],
    ) -> None:
        candidates = defaultdict(list)
        for identity in unmatched:
            for key in list_recorded_keys(identity):
                candidates[identity.relation, key].append(identity)
        if not candidates:
            return
        for member, identity in current.items():
            if member in matches:
                continue
            stack = candidates.get((identity.relation, get_current_key(identity)))
            while stack and member not in matches:
                candidate = stack.pop()
                if candidate in unmatched:  # it may have been matched under another of its keys
                    matches[member] = candidate
                    del unmatched[candidate]

    match_by_key(lambda old: [(old.path, old.content)], lambda new: (new.path, new.content))
    match_by_key(lambda old: [old.content] if old.content else [], lambda new: new.content)
    # The last two keys include whether the current member's content is known.
    match_by_key(_list_path_keys, lambda new: (new.path, bool(new.content)))
    match_by_key(
        lambda old: [] if old.path in shared_paths else _list_cell_keys(old),
        lambda new: None if new.path in shared_paths else (new.cells, bool(new.content)),
    )
    return matches


def _list_path_keys(recorded: MemberIdentity) -> list[tuple[str, bool]]:
    """A replaced image is still a member of its group, but is a different copy."""
    if recorded.content and is_copy_relation(recorded.relation):
        return [(recorded.path, False)]
    return [(recorded.path, False), (recorded.path, True)]


def _list_cell_keys(recorded: MemberIdentity) -> list[tuple[str, bool]]:
    """Cells identify a member only if its content is unknown in at least one of the two versions."""
    if not recorded.cells:
        return []
    if recorded.content:
        return [(recorded.cells, False)]
    return [(recorded.cells, False), (recorded.cells, True)]


class BaseAudit(msgspec.Struct, frozen=True):
    """The part of `audit.json` that a comparison reads."""

    snapshot: Snapshot
    metrics: dict[str, Value | None]


class FindingIndex(msgspec.Struct, frozen=True, kw_only=True):
    """The findings of an audit, with everything that identifies them in another version."""

    findings: Sequence[Finding]
    extents: Sequence[MatchExtent]
    row_keys: Sequence[str]
    snapshot: Snapshot


class _Version(msgspec.Struct):
    format_version: int


def compute_row_keys(
    manifest: Manifest,
    hashes: Sequence[str] | None = None,
    paths: Sequence[str] | None = None,
    base_paths: Container[str] = (),
) -> list[str]:
    """Return the key of each row in fingerprints: its entry of `hashes`, or else its path.

    `paths` defaults to the manifest's locations. Rows with one key in one split are numbered, so that each
    further copy is a further finding. Those in `base_paths` come first, so the new finding is the new row's.
    """
    paths = paths or manifest.locations
    keys = [digest or path for digest, path in zip(hashes, paths, strict=True)] if hashes else list(paths)
    if len(set(keys)) == len(keys):
        return keys
    occurrences: Counter[tuple[str, str]] = Counter()
    for row in sorted(range(len(keys)), key=lambda row: (paths[row] not in base_paths, paths[row])):
        key_in_split = keys[row], manifest.splits[row] if manifest.splits else ""
        if occurrences[key_in_split]:
            keys[row] = f"{keys[row]}\0{occurrences[key_in_split]}"
        occurrences[key_in_split] += 1
    return keys


def list_fingerprints(findings: Iterable[Finding], row_keys: Sequence[str]) -> list[str]:
    return [compute_fingerprint(key) for finding in findings for key in finding.iter_keys(row_keys)]


def iter_all_findings(assessment: Assessment, catalog: Catalog) -> Iterator[Finding]:
    """Yield the findings of every metric, the preflight warnings and the unresolved cases."""
    readings = [
        run_guarded(name, partial(metric.compute, assessment, Query())) for name, metric in catalog.items()
    ]
    finding_lists: list[Sequence[Finding]] = [
        *(reading.findings for reading in readings if isinstance(reading, FindingAggregate)),
        assessment.rule_column_crossings,
        assessment.preflight.warnings,
        [case for case in get_result_or_none(assessment.cases) or () if case.is_unresolved],
    ]
    # Several metrics may return the same list.
    for findings in {id(findings): findings for findings in finding_lists}.values():
        # Every row has a distance and every class a size, so these are findings only under a rule.
        yield from (
            finding for finding in findings if not isinstance(finding, NearestDistance | ClassSize | Change)
        )


def create_snapshot(
    results: StageResults, findings: Sequence[Finding], extents: Sequence[MatchExtent]
) -> Snapshot:
    manifest, hashes = results.manifest, get_row_hashes(results)
    partitions = _get_row_partitions(manifest)
    folds = tuple(sorted(set(partitions) - {"", *manifest.split_order}))
    path_fingerprints = tuple(sorted(set(list_fingerprints(findings, compute_row_keys(manifest)))))
    fingerprints = path_fingerprints
    if any(hashes):
        fingerprints = tuple(sorted(set(list_fingerprints(findings, compute_row_keys(manifest, hashes)))))
    label_cells = manifest.table[manifest.columns.label] if manifest.columns.label else [""] * len(manifest)
    return Snapshot(
        paths=manifest.locations,
        hashes=hashes,
        labels=manifest.labels or label_cells,  # a regression target has no label
        sides=partitions,
        evaluation_sides=manifest.split_order[1:] or folds,
        groups=_hash_group_ids(manifest),
        facts=fingerprints,
        facts_by_path=path_fingerprints,
        dna=get_result_or_none(results.dna),
        leak_members=group_by_relation(collect_rows(extents) | collect_partners(extents)),
    )


def _get_row_partitions(manifest: Manifest) -> Sequence[str]:
    """Return each row's split, or its fold if there are fewer than two splits. "" is unassigned."""
    if manifest.folds and len(manifest.split_order) < 2:
        return [format_fold(fold) if fold else "" for fold in manifest.folds]
    return manifest.splits or [""] * len(manifest)


def _hash_group_ids(manifest: Manifest) -> list[str]:
    """Return a digest of each row's ids in all group columns, or "" for a row without any."""
    columns = list(manifest.groups.values()) or [[""] * len(manifest)]
    if len(columns) == 1:
        joined_ids = columns[0]
    else:
        joined_ids = ["\0".join(ids).strip("\0") for ids in zip(*columns, strict=True)]
    codes, distinct_ids = encode_values(joined_ids)
    digests = [
        sha256(ids.encode(errors="replace")).hexdigest()[:_GROUP_DIGEST_LENGTH] for ids in distinct_ids
    ]
    digests.append("")  # selected by NO_CODE, which is -1
    return list(map(digests.__getitem__, codes.tolist()))


def read_saved_audit(path: Path) -> BaseAudit:
    """Read an `audit.json` as a base, or raise InputError."""
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Version).format_version
        if version != AUDIT_FORMAT_VERSION:
            problem = f"has format version {version}, which this release cannot read. Upgrade."
            raise InputError(problem, format_path(path))
        base = msgspec.json.decode(content, type=BaseAudit)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(
            f"is not an audit.json that can serve as a base: {error}", format_path(path)
        ) from error
    snapshot, row_count = base.snapshot, len(base.snapshot.paths)
    columns = (snapshot.hashes, snapshot.labels, snapshot.sides, snapshot.groups)
    if any(len(column) != row_count for column in columns):
        raise InputError("is damaged: the columns of its snapshot differ in length", format_path(path))
    if any(not 0 <= row < row_count for rows in (snapshot.leak_members or {}).values() for row in rows):
        raise InputError("is damaged: leak_members has a row index outside its snapshot", format_path(path))
    return base
