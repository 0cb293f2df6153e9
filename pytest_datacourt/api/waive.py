"""Add, prune and migrate waivers: the work of `datacourt waive`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.checks.leakage.model import MAX_LISTED_PARTNERS
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import Finding
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.core.text import escape_terminal_text
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.history.loosening import list_waivers
from pytest_datacourt.history.model import Waiver
from pytest_datacourt.history.snapshot import FindingIndex, MatchExtent, compute_row_keys, list_fingerprints
from pytest_datacourt.history.waiver_matching import WaiverMatch, get_manifest_key, match_waivers
from pytest_datacourt.history.waivers import WaiverEdit, edit_waivers
from pytest_datacourt.manifest.read import ManifestSource
from pytest_datacourt.pipeline.audit import run_audit
from pytest_datacourt.pipeline.history import index_findings
from pytest_datacourt.pipeline.project import Project
from pytest_datacourt.triage.model import PreflightIssue, PreflightIssueType


class _WaiverState(Struct, frozen=True):
    audit: Audit
    index: FindingIndex
    match: WaiverMatch

    def find_grown_fingerprints(self) -> set[str]:
        """Return the waived fingerprints of the leaks that have partners which no waiver covers."""
        extents = (extent for extent in self.index.extents if extent.key in self.match.unwaived_partners)
        return {extent.get_fingerprint(self.index.row_keys) for extent in extents}


def add_waivers(
    project: Project,
    source: "ManifestSource | None",
    *,
    reason: str,
    owner: str,
    expires: date | None = None,
    progress: Progress | None = None,
) -> tuple[int, int]:
    """Waive every finding that fails a rule. Return the counts of added and of replaced expired waivers."""
    if not reason.strip() or not owner.strip():
        raise DatacourtError("a waiver needs --reason and --owner")
    if expires and expires < date.today():
        raise DatacourtError(f"--expires ({expires}) is in the past")
    state = _load_state(project, source, progress)
    template = Waiver(finding="", reason=reason.strip(), owner=owner.strip(), expires=expires)
    fingerprint_by_waiver = {waiver: waiver.finding for waiver in _iter_new_waivers(template, state)}
    new_waivers = _add_identities(fingerprint_by_waiver, state)
    new_fingerprints = set(fingerprint_by_waiver.values())
    replaced = {waiver for waiver in state.match.waivers.expired if waiver.finding in new_fingerprints}

    def plan_edit(waivers: Sequence[Waiver]) -> WaiverEdit:
        # Another run may have written the same waivers since this one read the file.
        existing = set(waivers)
        return WaiverEdit(
            added=[waiver for waiver in new_waivers if waiver not in existing], removed=replaced & existing
        )

    edit = edit_waivers(Path(project.settings.waivers), plan_edit)
    return len(edit.added), len(edit.removed)


def prune_waivers(
    project: Project,
    source: "ManifestSource | None",
    *,
    force: bool = False,
    progress: Progress | None = None,
) -> tuple[int, int]:
    """Remove expired and stale waivers. Return the counts of removed ones, and of those that need `force`.

    Without `force`, a waiver that does not name this manifest is kept, since another may have its finding.
    """
    state = _load_state(project, source, progress)
    manifest_key = get_manifest_key(state.audit)
    stale = [waiver for waiver in state.match.absent if force or waiver.manifest == manifest_key]
    removed = {*stale, *state.match.waivers.expired}
    edit = edit_waivers(
        Path(project.settings.waivers), lambda waivers: WaiverEdit(removed=removed.intersection(waivers))
    )
    return len(edit.removed), len(state.match.absent) - len(stale)


def migrate_waivers(
    project: Project, source: "ManifestSource | None", progress: Progress | None = None
) -> tuple[int, int]:
    """Record the manifest and the current partners in the version 1 waivers that apply to this manifest.

    Return the counts of migrated waivers, and of those left unchanged because their leak has grown.
    """
    state = _load_state(project, source, progress)
    grown_fingerprints = state.find_grown_fingerprints()
    fingerprint_by_waiver = {
        waiver: fingerprint
        for waiver, fingerprint in state.match.unmigrated.items()
        if fingerprint not in grown_fingerprints
    }
    migrated = dict(zip(fingerprint_by_waiver, _add_identities(fingerprint_by_waiver, state), strict=True))

    def plan_edit(waivers: Sequence[Waiver]) -> WaiverEdit:
        return WaiverEdit(extended={waiver: migrated[waiver] for waiver in waivers if waiver in migrated})

    edit = edit_waivers(Path(project.settings.waivers), plan_edit)
    return len(edit.extended), len(state.match.unmigrated) - len(migrated)


def _load_state(project: Project, source: "ManifestSource | None", progress: Progress | None) -> _WaiverState:
    audit = run_audit(project, source, progress)
    rules, waivers = [outcome.rule for outcome in audit.outcomes], list_waivers(audit.waivers)
    index = index_findings(audit, rules, project.catalog)
    if audit.suppressions.row_keys:  # the audit's keys number identical files in the order of the base
        index = replace(index, row_keys=audit.suppressions.row_keys)
    return _WaiverState(audit, index, match_waivers(waivers, audit, index, rules, audit.suppressions))


def _iter_new_waivers(template: Waiver, state: _WaiverState) -> Iterator[Waiver]:
    """Yield a copy of `template` for each fingerprint of a failing finding that is not fully waived."""
    audit = state.audit
    path_keys = compute_row_keys(audit.manifest)
    covered_fingerprints = set(state.match.waived_fingerprints) - state.find_grown_fingerprints()
    for finding in _iter_failing_findings(audit):
        about = (
            ""
            if audit.settings.redact
            else escape_terminal_text(finding.format_message(audit.manifest)).strip()
        )
        fingerprints = list_fingerprints([finding], state.index.row_keys)
        for fingerprint, path_fingerprint in zip(
            fingerprints, list_fingerprints([finding], path_keys), strict=True
        ):
            if fingerprint not in covered_fingerprints:
                covered_fingerprints.add(fingerprint)
                by_path = None if path_fingerprint == fingerprint else path_fingerprint
                yield replace(template, finding=fingerprint, about=about, by_path=by_path)


def _iter_failing_findings(audit: Audit) -> Iterator[Finding]:
    """A preflight blocker is waived through the findings that cause it. A crash cannot be waived."""
    for outcome in audit.outcomes:
        if not outcome.fails:
            continue
        for finding in outcome.findings:
            is_crash = (
                isinstance(finding, PreflightIssue) and finding.check is PreflightIssueType.STAGE_FAILED
            )
            if not is_crash:
                yield from finding.get_causes() or [finding]


def _add_identities(fingerprint_by_waiver: Mapping[Waiver, str], state: _WaiverState) -> list[Waiver]:
    """Return the waivers with their manifest and, for leaks, the identities of the row and its partners.

    A list of more than MAX_LISTED_PARTNERS partners is written only in the first waiver that needs it.
    """
    extents_by_fingerprint: dict[str, list[MatchExtent]] = defaultdict(list)
    for extent in state.index.extents:
        extents_by_fingerprint[extent.get_fingerprint(state.index.row_keys)].append(extent)
    manifest_key = get_manifest_key(state.audit)
    written_tuple_ids: set[int] = set()
    waivers = []
    for waiver, fingerprint in fingerprint_by_waiver.items():
        extents = extents_by_fingerprint[fingerprint]
        partners: set[str] = set()
        for extent in extents:
            if len(extent.partners) <= MAX_LISTED_PARTNERS or id(extent.partners) not in written_tuple_ids:
                written_tuple_ids.add(id(extent.partners))
                partners.update(state.match.partner_identities[member] for member in extent.partners)
        column = row = None
        if extents:
            column, row = extents[0].match.column or None, state.match.row_identities[extents[0].member]
        waivers.append(
            replace(waiver, manifest=manifest_key, column=column, row=row, partners=tuple(sorted(partners)))
        )
    return waivers
