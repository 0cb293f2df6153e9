"""Match waivers with the findings of an audit.

A version 2 waiver of a leak records the identities of its row and partners. Any other waiver matches by
fingerprint. A version 1 waiver of a leak records no partners, so its `about` text and the base limit it.
"""

import os
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import date
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from pytest_datacourt.checks.leakage.model import LeakageMatch, Route
from pytest_datacourt.core.audit import Assessment, StageResults
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import Cause, Stage, get_result_or_none, get_stages_by_key_kind
from pytest_datacourt.core.names import match_column
from pytest_datacourt.core.rules import Rule, Severity
from pytest_datacourt.history.model import (
    MatchKey,
    Snapshot,
    Suppressions,
    Waiver,
    Waivers,
    get_fingerprint_kind,
)
from pytest_datacourt.history.snapshot import (
    COPY_ROUTES,
    FindingIndex,
    MatchExtent,
    Member,
    MemberIdentity,
    collect_partners,
    collect_rows,
    compute_identities,
    compute_row_keys,
    find_unknown_partners,
    list_fingerprints,
    match_members,
)

_DIGEST_LENGTH = 10
_IDENTITY_SEPARATOR = "/"
_ROUTE_BY_KIND = {f"{route}-leak": route for route in Route}
_OPTIONAL_STAGES = (Stage.CODE, Stage.PRIVACY)

# The metric names and the wordings of release 0.1.0, which wrote the `about` text of version 1 waivers with
# one clause for each leakage match. They are frozen, and must not follow later messages.
_LEAK_COUNT_METRICS = ("leakage_eval_samples", "leakage_eval_fraction")
_PARTIAL_LEAK_METRICS = (
    "exact_cross_split_duplicates",
    "leakage_findings_high",
    "groups_across_splits",
    "min_gap_seconds",
    "min_gap_metres",
    "preflight_status",
    "unresolved_high_priority_cases",
)
_CLAUSE_SEPARATOR = ", and "
_EXACT_CLAUSE = r"is one file listed twice: also as |is an exact copy of "
_COPY_CLAUSE = rf"{_EXACT_CLAUSE}|is linked through other copies to |, match \d\.\d\d"
_PARTNER_PATH_PREFIX = re.compile(r" of | to | as |: ")
_CLAUSE_BY_ROUTE = {
    Route.EXACT: _COPY_CLAUSE,
    Route.COPY: _COPY_CLAUSE,
    Route.TIME: r"was taken \S+ s from ",
    Route.LOCATION: r"was taken \S+ m from ",
}


class WaiverMatch(Struct, frozen=True, kw_only=True):
    waivers: Waivers
    waived_fingerprints: frozenset[str]
    unwaived_partners: Mapping[MatchKey, tuple[int, ...]]  # as in Suppressions
    absent: tuple[Waiver, ...]  # of any manifest: the run checked for their findings and found none
    unmigrated: Mapping[Waiver, str]  # the applied waivers without `manifest`, with their current fingerprint
    # The identity to write for each member: the recorded one if it has one, so that no row is recorded twice.
    row_identities: Mapping[Member, str]
    partner_identities: Mapping[Member, str]


def get_manifest_key(results: StageResults) -> str:
    """Return the manifest's path relative to the waivers file, which is the same in every checkout."""
    path, directory = Path(results.manifest.name).absolute(), Path(results.settings.waivers).parent
    return Path(os.path.relpath(path, directory) if path.drive == directory.drive else path).as_posix()


def match_waivers(
    waivers: Sequence[Waiver],
    assessment: Assessment,
    index: FindingIndex,
    rules: Sequence[Rule],
    base_suppressions: Suppressions,
) -> WaiverMatch:
    """Determine the state of each waiver, and the fingerprints and partners that the active ones cover.

    `rules` and `base_suppressions` (the base's leaks and their new partners) limit version 1 waivers.
    """
    today, manifest_key = date.today(), get_manifest_key(assessment)
    expired = tuple(waiver for waiver in waivers if waiver.expires and waiver.expires < today)
    active = [waiver for waiver in waivers if not waiver.expires or waiver.expires >= today]

    recorded_rows = [(waiver, [waiver.row]) for waiver in active if waiver.row]
    recorded_partners = [(waiver, waiver.partners) for waiver in active]
    row_identities, waived_rows = _match_identities(
        collect_rows(index.extents), recorded_rows, index.snapshot, manifest_key
    )
    partner_identities, waived_partners = _match_identities(
        collect_partners(index.extents), recorded_partners, index.snapshot, manifest_key
    )
    waived_extents = [extent for extent in index.extents if extent.member in waived_rows]
    waived_fingerprints = {extent.get_fingerprint(index.row_keys) for extent in waived_extents}
    unwaived_partners = find_unknown_partners(waived_extents, waived_partners)

    fingerprint_waivers = [waiver for waiver in active if not waiver.row]
    fingerprint_by_waiver = _match_fingerprints(fingerprint_waivers, assessment, index)
    about_by_fingerprint = {
        fingerprint: waiver.about
        for waiver, fingerprint in fingerprint_by_waiver.items()
        if fingerprint not in waived_fingerprints
    }
    unwaived_partners |= _find_grown_matches(
        about_by_fingerprint, index, assessment.manifest.paths, rules, base_suppressions
    )
    waived_fingerprints |= {
        fingerprint_by_waiver.get(waiver, waiver.finding) for waiver in fingerprint_waivers
    }

    waived_identities = {row_identities[member] for member in waived_rows}
    applied = {
        waiver for waiver in active if waiver.row in waived_identities or waiver in fingerprint_by_waiver
    }
    # A long list of partners is stored in one waiver, which is still needed after its own row is gone.
    needed_partners = {partner_identities[member] for member in collect_partners(waived_extents)}
    needed_partners.difference_update(*(waiver.partners for waiver in applied))
    applied |= {waiver for waiver in active if not needed_partners.isdisjoint(waiver.partners)}

    absent: tuple[Waiver, ...] = ()
    if not _has_unwaived_unreadable_rows(assessment, index.row_keys, waived_fingerprints):
        absent = _select_checked_waivers([waiver for waiver in active if waiver not in applied], assessment)
    stale = tuple(waiver for waiver in absent if waiver.manifest in (None, manifest_key))
    checked = applied.union(stale)
    unmigrated = {waiver: value for waiver, value in fingerprint_by_waiver.items() if not waiver.manifest}
    return WaiverMatch(
        waivers=Waivers(
            file=format_path(Path(assessment.settings.waivers)),
            applied=tuple(waiver for waiver in active if waiver in applied),
            stale=stale,
            expired=expired,
            unchecked=tuple(waiver for waiver in active if waiver not in checked),
            unmigrated_count=sum(
                get_fingerprint_kind(waiver.finding) in _ROUTE_BY_KIND for waiver in unmigrated
            ),
        ),
        waived_fingerprints=frozenset(waived_fingerprints),
        unwaived_partners=unwaived_partners,
        absent=absent,
        unmigrated=unmigrated,
        row_identities=row_identities,
        partner_identities=partner_identities,
    )


def _match_fingerprints(
    waivers: Sequence[Waiver], assessment: Assessment, index: FindingIndex
) -> dict[Waiver, str]:
    """Return the current fingerprint of each waiver whose finding exists."""
    if not waivers:
        return {}
    # A snapshot omits the changes and the class sizes, but a waiver can name them.
    comparison = get_result_or_none(assessment.comparison)
    findings = [
        *index.findings,
        *(comparison.changes if comparison else ()),
        *assessment.census.get_class_sizes(),
    ]
    fingerprints = list_fingerprints(findings, index.row_keys)
    path_fingerprints = list_fingerprints(findings, compute_row_keys(assessment.manifest))
    # A waiver may have been written by a run that opened images, or by one that did not.
    current_by_stored = dict(zip(path_fingerprints, fingerprints, strict=True))
    current_by_stored |= zip(fingerprints, fingerprints, strict=True)
    fingerprint_by_waiver = {}
    for waiver in waivers:
        if waiver.finding in current_by_stored:
            fingerprint_by_waiver[waiver] = current_by_stored[waiver.finding]
        elif waiver.by_path in current_by_stored and not assessment.settings.profile.opens_images:
            fingerprint_by_waiver[waiver] = current_by_stored[waiver.by_path]
    return fingerprint_by_waiver


def _match_identities(
    members: Iterable[Member],
    recorded: Sequence[tuple[Waiver, Sequence[str]]],
    snapshot: Snapshot,
    manifest_key: str,
) -> tuple[dict[Member, str], set[Member]]:
    """Return the encoded identity of each member, and the members whose identity is in `recorded`."""
    texts_of_manifest = {
        text for waiver, texts in recorded if waiver.manifest == manifest_key for text in texts
    }
    text_by_identity = {}
    for text in sorted({text for _, texts in recorded for text in texts}):
        identity = _decode_identity(text)
        if text not in texts_of_manifest:  # a row of another manifest was not renamed to one of this manifest
            identity = identity._replace(cells="")
        text_by_identity[identity] = text
    current = {
        member: _hash_identity(identity) for member, identity in compute_identities(members, snapshot).items()
    }
    shared_paths = {identity.path for identity in text_by_identity}
    if shared_paths:
        shared_paths.intersection_update(map(_hash_text, snapshot.paths))
    matches = match_members(current, text_by_identity, shared_paths)
    text_by_member = {
        member: text_by_identity[matches[member]] if member in matches else _encode_identity(identity)
        for member, identity in current.items()
    }
    return text_by_member, set(matches)


def _hash_identity(identity: MemberIdentity) -> MemberIdentity:
    """Return `identity` in the form that a waiver stores, with short digests in place of text."""
    return identity._replace(
        path=_hash_text(identity.path),
        cells=_hash_text(identity.cells),
        content=identity.content[:_DIGEST_LENGTH],
    )


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="backslashreplace")).hexdigest()[:_DIGEST_LENGTH] if text else ""


def _encode_identity(identity: MemberIdentity) -> str:
    return _IDENTITY_SEPARATOR.join(map(str, identity))


def _decode_identity(text: str) -> MemberIdentity:
    relation, path, cells, content, occurrence = text.split(_IDENTITY_SEPARATOR)
    return MemberIdentity(relation, path, cells, content, int(occurrence))


def _has_unwaived_unreadable_rows(
    results: StageResults, row_keys: Sequence[str], waived_fingerprints: Container[str]
) -> bool:
    """An unreadable image may still have any of its findings, so their absence proves nothing."""
    inventory = get_result_or_none(results.inventory)
    fingerprints = list_fingerprints(inventory.unreadable if inventory else (), row_keys)
    return any(fingerprint not in waived_fingerprints for fingerprint in fingerprints)


def _select_checked_waivers(waivers: Iterable[Waiver], assessment: Assessment) -> tuple[Waiver, ...]:
    """Return the waivers whose finding this run would have reported if it existed."""
    stages_by_kind, not_assessed = get_stages_by_key_kind(), assessment.not_assessed()
    has_run_all_stages = all(
        result.cause is Cause.KIND for stage, result in not_assessed.items() if stage not in _OPTIONAL_STAGES
    )

    def is_checked(waiver: Waiver) -> bool:
        kind = get_fingerprint_kind(waiver.finding)
        route = _ROUTE_BY_KIND.get(kind)
        if waiver.by_path and not assessment.settings.profile.opens_images and route is not Route.GROUP:
            return False
        if kind not in stages_by_kind:
            return has_run_all_stages
        if not not_assessed.keys().isdisjoint(stages_by_kind[kind]):
            return False
        return route is None or _is_route_checked(route, waiver, assessment)

    return tuple(filter(is_checked, waivers))


def _is_route_checked(route: Route, waiver: Waiver, results: StageResults) -> bool:
    rule_column = match_column(waiver.column, results.watched) if waiver.column else None
    leakage = get_result_or_none(results.watched[rule_column] if rule_column else results.leakage)
    if leakage is None or leakage.incomplete_routes:
        return False
    if waiver.column:
        return match_column(waiver.column, leakage.columns_checked) is not None
    # A copy leak without `by_path` is a file listed twice, which every profile finds.
    return route in leakage.routes_checked or (route is Route.COPY and not waiver.by_path)


def _find_grown_matches(
    about_by_fingerprint: Mapping[str, str],
    index: FindingIndex,
    paths: Sequence[str],
    rules: Sequence[Rule],
    base_suppressions: Suppressions,
) -> dict[MatchKey, tuple[int, ...]]:
    """Return the matches that exceed their version 1 waiver, with any new partners since the base."""
    if not about_by_fingerprint:
        return {}
    new_partners, manifest_paths = base_suppressions.new_partners, set(paths)
    is_complete = _are_descriptions_complete(rules)

    def has_grown(extent: MatchExtent) -> bool:
        fingerprint, match = extent.get_fingerprint(index.row_keys), extent.match
        about = about_by_fingerprint.get(fingerprint)
        if about is None:
            return False
        if extent.key in new_partners or _is_beyond_description(match, about, is_complete=is_complete):
            return True
        # All partners of a copy leak are known only if it has a family, and is not between folds.
        if match.route not in COPY_ROUTES or not match.value or not extent.partners:
            return False
        if fingerprint not in base_suppressions.inherited and _has_identical_partners(extent, index.snapshot):
            return True
        # If the named partner is no longer in the manifest, it may have been renamed.
        named_paths = _parse_partner_paths(about, match.against) & manifest_paths
        return bool(named_paths) and named_paths.isdisjoint(paths[row] for _, row in extent.partners)

    return {extent.key: new_partners.get(extent.key, ()) for extent in filter(has_grown, index.extents)}


def _are_descriptions_complete(rules: Sequence[Rule]) -> bool:
    """Return whether `about` names every match of a leak. It described the first failing rule's finding."""
    for rule in rules:
        if rule.severity is Severity.ERROR and rule.metric in (*_LEAK_COUNT_METRICS, *_PARTIAL_LEAK_METRICS):
            return rule.metric in _LEAK_COUNT_METRICS and not rule.query.splits
    return False


def _is_beyond_description(match: LeakageMatch, about: str, *, is_complete: bool) -> bool:
    """Return whether `match` has another split, more partners or a stronger route than `about` states."""
    route_pattern = _CLAUSE_BY_ROUTE.get(match.route) or rf"shares {re.escape(match.column)} '"
    route_clauses = [clause for clause in about.split(_CLAUSE_SEPARATOR) if re.search(route_pattern, clause)]
    split_pattern = rf" in {re.escape(match.against)}(?=$|[,;]| \()"
    clause = next((clause for clause in route_clauses if re.search(split_pattern, clause)), None)
    if clause is None:
        is_truncated = about.endswith("...")
        return is_complete and bool(route_clauses) and not is_truncated
    stated_count = re.search(rf" with ([\d,]+) rows?{split_pattern}", clause)
    if stated_count:
        return match.partner_count > int(stated_count[1].replace(",", ""))
    return is_complete and match.route is Route.EXACT and not re.search(_EXACT_CLAUSE, clause)


def _has_identical_partners(extent: MatchExtent, snapshot: Snapshot) -> bool:
    """Return whether two partners are different files with the same bytes. A file has one row per box."""
    hash_by_path = {snapshot.paths[row]: snapshot.hashes[row] for _, row in extent.partners}
    hashes = list(filter(None, hash_by_path.values()))
    return len(set(hashes)) < len(hashes)


def _parse_partner_paths(about: str, split: str) -> set[str]:
    """Return each text that may be the path of the copy in `split` that `about` names.

    A clause reads "... is a crop of PATH (line 10) in SPLIT, ...". It is ambiguous, because the line is
    optional and PATH may contain any text.
    """
    candidates: set[str] = set()
    for clause in about.split(_CLAUSE_SEPARATOR):
        before_split = re.match(rf"(.*) in {re.escape(split)}(?=$|[,;])", clause)
        if before_split and re.search(_COPY_CLAUSE, clause):
            for text in (before_split[1], before_split[1].rpartition(" (")[0]):
                candidates.update(text[prefix.end() :] for prefix in _PARTNER_PATH_PREFIX.finditer(text))
    return candidates
