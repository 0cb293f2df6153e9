"""Compare a dataset with its base: the rows, the findings, the metrics and the dataset profile."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from math import dist, log2

from msgspec import Struct

from pytest_datacourt.checks.statistics.model import DatasetProfile, Drift, DriftLevel
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.core.rules import Value
from pytest_datacourt.history.model import (
    MODERATE_DRIFT,
    STRONG_DRIFT,
    Change,
    ChangeKind,
    Comparison,
    FingerprintCounts,
    MatchKey,
    MetricChange,
    Snapshot,
    get_fingerprint_kind,
)
from pytest_datacourt.history.snapshot import (
    BaseAudit,
    FindingIndex,
    MatchExtent,
    Member,
    collect_partners,
    collect_rows,
    compute_identities,
    compute_row_keys,
    find_unknown_partners,
    is_copy_relation,
    list_fingerprints,
    match_members,
)
from pytest_datacourt.manifest.model import Manifest

_DRIFT_DECIMALS = 4
_CENTROID_DRIFT_SCALE = 10  # lets a cosine distance use the drift thresholds of a divergence

# Returns the key by which a row of a snapshot is joined with the other version, or None for no match.
_JoinKey = Callable[[Snapshot, int], Hashable]

# In order: an unchanged row; the same file at the same path; a renamed file with the same cells; any renamed
# file; a replaced file.
_FILE_JOIN_KEYS: tuple[_JoinKey, ...] = (
    lambda rows, row: (rows.paths[row], rows.hashes[row], rows.sides[row], rows.labels[row]),
    lambda rows, row: (rows.paths[row], rows.hashes[row]),
    lambda rows, row: (rows.hashes[row], rows.sides[row], rows.labels[row]) if rows.hashes[row] else None,
    lambda rows, row: rows.hashes[row] or None,
    lambda rows, row: rows.paths[row],
)
# Without a hash, only its other cells identify a renamed file.
_FILE_AND_CELL_JOIN_KEYS: tuple[_JoinKey, ...] = (
    *_FILE_JOIN_KEYS,
    lambda rows, row: (rows.groups[row], rows.sides[row], rows.labels[row]) if rows.groups[row] else None,
)


class BaseMatch(Struct, frozen=True, kw_only=True):
    """The current fingerprints, classified by whether the base has them."""

    new: frozenset[str]
    kept: frozenset[str]
    fixed_counts: Counter[str]  # the base's fingerprints that no longer exist, by kind
    # The partner rows that the matches of kept fingerprints have gained. Those fingerprints are in `new` too.
    new_partners: Mapping[MatchKey, tuple[int, ...]]


def match_base_findings(base: Snapshot, manifest: Manifest, index: FindingIndex) -> BaseMatch:
    """Determine which findings of `index`, and which partners of its leaks, exist in `base`."""
    current = index.snapshot
    fingerprints = list_fingerprints(index.findings, index.row_keys)
    if any(base.hashes) and any(current.hashes):
        comparable_fingerprints, base_fingerprints = fingerprints, frozenset(base.facts)
    else:
        # Without hashes on both sides, the fingerprints are recomputed from the rows' paths in the base.
        base_rows = _join_rows(base, current, _FILE_AND_CELL_JOIN_KEYS)
        paths = [
            base.paths[base_rows[row]] if row in base_rows else f"\0{path}"  # no base path starts with NUL
            for row, path in enumerate(current.paths)
        ]
        comparable_fingerprints = list_fingerprints(index.findings, compute_row_keys(manifest, paths=paths))
        base_fingerprints = frozenset(base.facts_by_path)
    pairs = zip(fingerprints, comparable_fingerprints, strict=True)
    unchanged = {fingerprint for fingerprint, comparable in pairs if comparable in base_fingerprints}

    known_members = _find_known_members(base, current, index.extents)
    fingerprint_by_match = {extent.key: extent.get_fingerprint(index.row_keys) for extent in index.extents}
    kept = set(unchanged)
    if base.leak_members is not None:  # a leak is then matched by its row, instead of its fingerprint
        kept.difference_update(fingerprint_by_match.values())
        kept.update(
            fingerprint_by_match[extent.key] for extent in index.extents if extent.member in known_members
        )
    kept_extents = [extent for extent in index.extents if fingerprint_by_match[extent.key] in kept]
    new_partners = find_unknown_partners(kept_extents, known_members)
    grown = {fingerprint_by_match[key] for key in new_partners}
    # A leak whose id was respelled is kept under another fingerprint. Its old one does not count as fixed.
    missing_counts = _count_by_kind(base_fingerprints.difference(comparable_fingerprints))
    return BaseMatch(
        new=frozenset(fingerprints).difference(kept) | grown,
        kept=frozenset(kept),
        fixed_counts=missing_counts - _count_by_kind(kept - unchanged),
        new_partners=new_partners,
    )


def compare_with_base(
    base_name: str,
    base: BaseAudit,
    current: Snapshot,
    metrics: Mapping[str, Value | None],
    base_match: BaseMatch,
) -> Comparison:
    new_counts, fixed_counts = _count_by_kind(base_match.new), base_match.fixed_counts
    kept_counts = _count_by_kind(base_match.kept - base_match.new)
    drift: tuple[Drift, ...] | NotAssessed
    if base.snapshot.dna and current.dna:
        drift = measure_drift(base.snapshot.dna, current.dna)
    else:
        drift = NotAssessed(Cause.KIND, "one of the two versions has no dataset profile (`dna`)")
    return Comparison(
        base=base_name,
        changes=tuple(_iter_changes(base.snapshot, current)),
        evaluation_sides=tuple(dict.fromkeys(base.snapshot.evaluation_sides + current.evaluation_sides)),
        turnover={
            kind: FingerprintCounts(new=new_counts[kind], fixed=fixed_counts[kind], kept=kept_counts[kind])
            for kind in sorted(new_counts + fixed_counts + kept_counts)
        },
        trends={
            name: MetricChange(base.metrics[name], value)
            for name, value in metrics.items()
            if value is not None and base.metrics.get(name) not in (None, value)
        },
        drift=drift,
    )


def measure_drift(base: DatasetProfile, current: DatasetProfile) -> tuple[Drift, ...]:
    """Return the drift of each distribution and class centroid that both profiles have, the largest first.

    That of a distribution is the Jensen-Shannon divergence. That of a centroid is a scaled cosine distance.
    """
    drifts = []
    for attribute in base.mixes.keys() & current.mixes.keys():
        before, after = base.mixes[attribute], current.mixes[attribute]
        divergence = _compute_jensen_shannon_divergence(before, after)
        drifts.append(_create_drift(attribute, _find_largest_shift(before, after), divergence))
    if base.embedder == current.embedder:
        for label in base.centroids.keys() & current.centroids.keys():
            distance = _compute_cosine_distance(base.centroids[label], current.centroids[label])
            drifts.append(_create_drift("centroid", label, _CENTROID_DRIFT_SCALE * distance))
    return tuple(sorted(drifts, key=lambda drift: (-drift.amount, drift.trait, drift.subject)))


def _create_drift(attribute: str, subject: str, amount: float) -> Drift:
    amount = round(amount, _DRIFT_DECIMALS)
    if amount >= STRONG_DRIFT:
        level = DriftLevel.STRONG
    elif amount >= MODERATE_DRIFT:
        level = DriftLevel.MODERATE
    else:
        level = DriftLevel.NONE
    return Drift(trait=attribute, subject=subject, amount=amount, level=level)


def _find_largest_shift(before: Mapping[str, float], after: Mapping[str, float]) -> str:
    """Return the category whose probability differs most between two distributions."""
    categories = sorted({*before, *after})
    return max(categories, key=lambda category: abs(after.get(category, 0) - before.get(category, 0)))


def _compute_jensen_shannon_divergence(first: Mapping[str, float], second: Mapping[str, float]) -> float:
    """Return the divergence, from 0 to 1 bit, of two distributions given as probabilities by category."""
    bits = sum(
        probability * log2(2 * probability / (probability + other.get(category, 0)))
        for distribution, other in ((first, second), (second, first))
        for category, probability in distribution.items()
        if probability
    )
    return max(0.0, bits / 2)


def _compute_cosine_distance(first: Sequence[float], second: Sequence[float]) -> float:
    """For unit vectors. Unlike 1 minus the dot product, this is exactly 0 for equal, rounded vectors."""
    return dist(first, second) ** 2 / 2


def _count_by_kind(fingerprints: Iterable[str]) -> Counter[str]:
    return Counter(map(get_fingerprint_kind, fingerprints))


def _join_rows(base: Snapshot, current: Snapshot, join_keys: Sequence[_JoinKey]) -> dict[int, int]:
    """Map current rows one to one to base rows. Each key joins the rows that the earlier keys left over."""
    base_row_by_row: dict[int, int] = {}
    base_rows = sorted(range(len(base.paths)), key=base.paths.__getitem__)
    current_rows = sorted(range(len(current.paths)), key=current.paths.__getitem__)
    for get_key in join_keys:
        base_rows_by_key = defaultdict(list)
        for row in reversed(base_rows):
            base_rows_by_key[get_key(base, row)].append(row)
        base_rows_by_key.pop(None, None)
        for row in current_rows:
            candidates = base_rows_by_key.get(get_key(current, row))
            if candidates:
                base_row_by_row[row] = candidates.pop()
        joined_base_rows = set(base_row_by_row.values())
        base_rows = [row for row in base_rows if row not in joined_base_rows]
        current_rows = [row for row in current_rows if row not in base_row_by_row]
    return base_row_by_row


def _find_known_members(
    base: Snapshot, current: Snapshot, extents: Sequence[MatchExtent]
) -> Container[Member]:
    """Return the members of `extents` that were members of the same relation in `base`."""
    members = collect_rows(extents) | collect_partners(extents)
    if not members:
        return members
    if base.leak_members is not None:
        recorded = (Member(relation, row) for relation, rows in base.leak_members.items() for row in rows)
        shared_paths = set(base.paths).intersection(current.paths)
        return match_members(
            compute_identities(members, current), compute_identities(recorded, base).values(), shared_paths
        )

    # A snapshot of release 0.1.0 lists no members. A row was one if its split, ids and content are the same.
    base_rows = _join_rows(base, current, _FILE_AND_CELL_JOIN_KEYS)

    def is_unchanged(member: Member) -> bool:
        row, base_row = member.row, base_rows.get(member.row)
        if base_row is None or base.sides[base_row] != current.sides[row]:
            return False
        if is_copy_relation(member.relation):
            return not _has_other_content(base.hashes[base_row], current.hashes[row])
        return base.groups[base_row] == current.groups[row]

    return set(filter(is_unchanged, members))


def _has_other_content(base_hash: str, current_hash: str) -> bool:
    """Return whether both files were read, and differ."""
    return bool(base_hash and current_hash) and base_hash != current_hash


def _iter_changes(base: Snapshot, current: Snapshot) -> Iterator[Change]:
    base_rows = _join_rows(base, current, _FILE_JOIN_KEYS)
    for row, (path, partition) in enumerate(zip(current.paths, current.sides, strict=True)):
        base_row = base_rows.get(row)
        if base_row is None:
            yield Change(rows=(row,), kind=ChangeKind.ADDED, path=path, after=partition, sides=(partition,))
            continue
        partitions = base.sides[base_row], partition
        for kind, before, after in (
            (ChangeKind.RENAMED, base.paths[base_row], path),
            (ChangeKind.REPLACED, base.hashes[base_row], current.hashes[row]),
            (ChangeKind.RELABELED, base.labels[base_row], current.labels[row]),
            (ChangeKind.MOVED, *partitions),
        ):
            if before != after and (kind is not ChangeKind.REPLACED or _has_other_content(before, after)):
                yield Change(rows=(row,), kind=kind, path=path, before=before, after=after, sides=partitions)
    for base_row in sorted(set(range(len(base.paths))).difference(base_rows.values())):
        path, partition = base.paths[base_row], base.sides[base_row]
        yield Change(rows=(), kind=ChangeKind.REMOVED, path=path, before=partition, sides=(partition,))
