"""Relate the current dataset to its history: load and assess the base, then apply it and the waivers.

The base is a git ref, another manifest or a saved audit.
"""

import os
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.checks.capture.holdout import apply_rule_gaps
from pytest_datacourt.config.loading import find_settings_file, to_portable_dict
from pytest_datacourt.config.settings import Profile
from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.contracts.evaluate import compute_metric_value, evaluate_rule
from pytest_datacourt.contracts.guarantees import compare_rules
from pytest_datacourt.core.audit import Assessment, get_row_hashes
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import Cause, Finding, NotAssessed, get_result_or_none
from pytest_datacourt.core.rules import Query, Rule, Value
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.history.checkout import UntrackedRowsError, export_code, read_base_manifest
from pytest_datacourt.history.diff import compare_with_base, match_base_findings
from pytest_datacourt.history.git import Mirror, find_commit
from pytest_datacourt.history.loosening import (
    Configuration,
    compare_settings,
    compare_waivers,
    list_waivers,
    load_git_configuration,
    load_stored_settings,
    read_saved_configuration,
)
from pytest_datacourt.history.model import Loosening, Snapshot, Suppressions, Waiver
from pytest_datacourt.history.snapshot import (
    BaseAudit,
    FindingIndex,
    compute_match_extents,
    compute_row_keys,
    create_snapshot,
    iter_all_findings,
    read_saved_audit,
)
from pytest_datacourt.history.waiver_matching import WaiverMatch, match_waivers
from pytest_datacourt.images.model import UnreadableRow
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.manifest.read import ManifestSource, read_manifest
from pytest_datacourt.pipeline.plan import AuditPlan
from pytest_datacourt.pipeline.project import Project
from pytest_datacourt.review.ledger import check_nothing_removed
from pytest_datacourt.triage.model import PreflightIssue, ReviewItem
from pytest_datacourt.triage.preflight import apply_waivers

if TYPE_CHECKING:
    from pytest_datacourt.history.base_images import BaseImages

_EMPTY_BASE = BaseAudit(
    Snapshot(
        paths=(),
        hashes=(),
        labels=(),
        sides=(),
        evaluation_sides=(),
        groups=(),
        facts=(),
        facts_by_path=(),
        dna=None,
    ),
    {},
)
_EVIDENCE_HINT = (
    "To supply evidence, run `datacourt audit --report=DIRECTORY` on the base's data with a profile that "
    "opens images, and pass DIRECTORY/audit.json as the base."
)
_JSON_HEADER_BYTES = 4096  # audit.json has its `format_version` key within this many bytes


class CurrentRun(Struct, frozen=True, kw_only=True):
    """The parts of the current run that loading a base requires."""

    project: Project
    rules: Sequence[Rule]
    manifest: Manifest
    plan: AuditPlan
    assess_manifest: Callable[[Manifest, AuditPlan], Assessment]
    get_assessment: Callable[[], Assessment]  # of `manifest`; memoized


class LoadedBase(Struct, frozen=True, kw_only=True):
    name: str
    base: BaseAudit | None  # None if the dataset is identical to the current one
    notes: tuple[str, ...] = ()
    configuration: Configuration | None = None  # None if the base is another manifest


def compute_metrics(assessment: Assessment, catalog: Catalog) -> dict[str, Value | None]:
    """Return the value of each metric over the whole dataset, or None if it is not measurable."""
    return {
        name: get_result_or_none(compute_metric_value(metric, assessment)) for name, metric in catalog.items()
    }


def index_findings(
    assessment: Assessment, rules: Sequence[Rule], catalog: Catalog, base: Snapshot | None = None
) -> FindingIndex:
    """Collect all findings, waived or not. `base` determines which of two identical files is the older."""
    unsuppressed = replace(assessment, suppressions=Suppressions())
    findings = list(iter_all_findings(assessment, catalog))
    # Every row has a nearest distance, so a distance is a finding only if it breaks a rule.
    for rule in rules:
        metric = catalog[rule.metric]
        if metric.gap_unit:
            findings += evaluate_rule(rule, metric, unsuppressed).findings
    unfiltered_rules = [replace(rule, query=Query()) for rule in rules]
    holdout = apply_rule_gaps(assessment.settings.holdout, unfiltered_rules)
    extents = compute_match_extents(assessment, findings, holdout)
    base_paths = set(base.paths if base else ())
    return FindingIndex(
        findings=findings,
        extents=extents,
        row_keys=compute_row_keys(assessment.manifest, get_row_hashes(assessment), base_paths=base_paths),
        snapshot=create_snapshot(assessment, findings, extents),
    )


def add_history(
    assessment: Assessment,
    rules: Sequence[Rule],
    catalog: Catalog,
    waivers: Sequence[Waiver],
    loaded_base: LoadedBase | None,
) -> Assessment:
    """Return `assessment` with its snapshot, the comparison with `loaded_base`, and `waivers` applied."""
    base = loaded_base.base if loaded_base else None
    index = index_findings(assessment, rules, catalog, base.snapshot if base else None)
    suppressions = Suppressions(row_keys=index.row_keys)
    if loaded_base:
        metrics = compute_metrics(assessment, catalog)
        base = base or BaseAudit(index.snapshot, metrics)
        base_match = match_base_findings(base.snapshot, assessment.manifest, index)
        suppressions = replace(suppressions, inherited=base_match.kept, new_partners=base_match.new_partners)
        comparison = compare_with_base(loaded_base.name, base, index.snapshot, metrics, base_match)
        assessment = replace(assessment, comparison=comparison)  # a waiver can name one of its changes
    waiver_states, preflight = assessment.waivers, assessment.preflight
    if waivers:
        waiver_match = match_waivers(waivers, assessment, index, rules, suppressions)
        suppressions = _add_waived_findings(suppressions, waiver_match, index)
        waiver_states, preflight = waiver_match.waivers, apply_waivers(preflight, suppressions.is_waived)
    return replace(
        assessment,
        snapshot=index.snapshot,
        suppressions=suppressions,
        waivers=waiver_states,
        preflight=preflight,
    )


def _add_waived_findings(suppressions: Suppressions, match: WaiverMatch, index: FindingIndex) -> Suppressions:
    """Merge `match` in. A leakage match is not new if the base or the waivers cover all of its partners."""
    new_partners = {**match.unwaived_partners, **suppressions.new_partners}
    if new_partners:
        for extent in index.extents:
            fingerprint = extent.get_fingerprint(index.row_keys)
            is_inherited = (
                fingerprint in suppressions.inherited and extent.key not in suppressions.new_partners
            )
            is_waived = fingerprint in match.waived_fingerprints and extent.key not in match.unwaived_partners
            if is_inherited or is_waived:
                new_partners.pop(extent.key, None)
    return replace(
        suppressions,
        waived=match.waived_fingerprints,
        unwaived_partners=match.unwaived_partners,
        new_partners=new_partners,
    )


def find_loosening(
    assessment: Assessment, project: Project, rules: Sequence[Rule], loaded_base: LoadedBase
) -> tuple[Loosening, ...]:
    """Return the changes since `loaded_base` that loosen the settings, the rules or the waivers."""
    base = loaded_base.configuration
    if base is None:
        return ()
    settings, root = project.settings, str(project.root)
    changes = list(base.errors)
    if base.settings:
        settings_path = find_settings_file(project.root, project.overrides)
        if base.is_saved_audit:
            current_settings = replace(settings, base=base.settings.base)
        else:
            # The run's options would apply to both versions, and would hide an edit of the file.
            current_settings = load_stored_settings(settings_path, settings_path.parent)
        before, after = to_portable_dict(base.settings, root), to_portable_dict(current_settings, root)
        changes += compare_settings(before, after, format_path(settings_path), redact=settings.redact)
    changes += compare_rules(base.rules, rules, project.catalog, assessment.manifest.groups)
    if base.waivers is not None:
        waivers = assessment.waivers
        if base.omits_unchecked_waivers:
            waivers = replace(waivers, unchecked=())
        waivers_name = format_path(Path(settings.waivers))
        changes += compare_waivers(
            base.waivers, list_waivers(waivers), waivers_name, date.today(), redact=settings.redact
        )
    return tuple(changes)


def load_base(run: CurrentRun, source: ManifestSource) -> LoadedBase:
    """Load the base that the settings name. A git ref supplies its own version of `source`."""
    base_name = run.project.settings.base or ""
    path = Path(base_name).expanduser()
    run = replace(run, plan=replace(run.plan, draws_coverage_map=False, keep=frozenset()))
    if (path / "audit.json").is_file() or _is_saved_audit(path):
        return _load_saved_audit(run, path)
    if path.exists():
        return _load_base_manifest(run, path)
    return _load_commit(run, base_name, _list_source_paths(source))


def _is_saved_audit(path: Path) -> bool:
    """Tell an audit.json from a JSON manifest, such as a COCO file, by its content."""
    if not path.name.endswith(".json") or not path.is_file():
        return False
    return b'"format_version"' in path.read_bytes()[:_JSON_HEADER_BYTES]


def _list_source_paths(source: ManifestSource) -> list[Path]:
    if isinstance(source, str | os.PathLike):
        return [Path(source).expanduser()]
    if isinstance(source, Sequence):
        return [Path(path).expanduser() for path in source]
    raise DatacourtError("a DataFrame has no version in git; give a manifest or an audit.json as the base")


def _load_saved_audit(run: CurrentRun, path: Path) -> LoadedBase:
    audit_path = path / "audit.json" if path.is_dir() else path
    base = read_saved_audit(audit_path)
    lacks_hashes = run.project.settings.profile.opens_images and not any(base.snapshot.hashes)
    cause = f"{format_path(path)} was written by a run that read no image"
    return LoadedBase(
        name=format_path(path),
        base=base,
        notes=(_format_evidence_note(cause),) if lacks_hashes else (),
        configuration=read_saved_configuration(audit_path),
    )


def _load_base_manifest(run: CurrentRun, path: Path) -> LoadedBase:
    settings = run.project.settings
    manifest = read_manifest(path, settings)
    run = replace(run, plan=replace(run.plan, code_root=None))
    images, notes = None, []
    if settings.profile.opens_images:
        # Imported here, so that the manifest profile loads no imaging library.
        from pytest_datacourt.history.base_images import find_shared_images

        images = find_shared_images(manifest, run.manifest, masks=bool(settings.mask_values))
        if images.unverified_rows:
            count = len(images.unverified_rows)
            cause = (
                f"{count:,} of the {len(manifest):,} rows of {format_path(path)} use the current image files"
            )
            notes.append(_format_evidence_note(cause))
    return LoadedBase(name=format_path(path), base=_assess_base(run, manifest, images), notes=tuple(notes))


def _load_commit(run: CurrentRun, ref: str, source_paths: Sequence[Path]) -> LoadedBase:
    project, first_source = run.project, source_paths[0].absolute()
    directory = next(path for path in (first_source, *first_source.parents) if path.is_dir())
    commit = find_commit(ref, directory)
    check_nothing_removed(Path(project.settings.ledger), commit, ref)
    with TemporaryDirectory(prefix="datacourt-") as temporary_directory:
        mirror = Mirror(commit, Path(temporary_directory).resolve() / "tree")
        try:
            configuration = load_git_configuration(
                mirror, project.root, project.overrides, project.settings, project.catalog
            )
            base, notes = _assess_commit(run, ref, mirror, source_paths, configuration)
        except DatacourtError as error:
            message = str(error).replace(f"{mirror.directory.as_posix()}/", "")
            raise DatacourtError(f"in the base {ref}: {message}") from error
    return LoadedBase(name=ref, base=base, notes=notes, configuration=configuration)


def _assess_commit(
    run: CurrentRun, ref: str, mirror: Mirror, source_paths: Sequence[Path], configuration: Configuration
) -> tuple[BaseAudit | None, tuple[str, ...]]:
    """Return the base at `ref`, as `_assess_base` does, and notes on what could not be verified."""
    settings, current_manifest = run.project.settings, run.manifest
    base_settings = configuration.settings if configuration.has_settings_file else None
    if base_settings and run.project.overrides.get("image_root"):
        base_settings = replace(base_settings, image_root=settings.image_root)
    try:
        manifest = read_base_manifest(mirror, source_paths, current_manifest, settings, base_settings)
    except UntrackedRowsError:
        cause = f"{ref} does not contain the image directories of {current_manifest.name}"
        return _EMPTY_BASE, (f"{cause}, so every finding is new. {_EVIDENCE_HINT}",)
    if manifest is None:
        return _EMPTY_BASE, (f"{ref} has no {current_manifest.name}, so every finding is new.",)

    images, notes = None, []
    if settings.profile.opens_images:
        from pytest_datacourt.history.base_images import restore_git_images

        images = restore_git_images(mirror, manifest, current_manifest, masks=bool(settings.mask_values))
        if images.unverified_rows:
            count = len(images.unverified_rows)
            cause = f"Git does not track {count:,} of the {len(manifest):,} images of {ref}"
            notes.append(_format_evidence_note(cause))
    if run.plan.code_root:
        run = replace(run, plan=replace(run.plan, code_root=export_code(mirror, run.plan.code_root)))
    return _assess_base(run, manifest, images), tuple(notes)


def _format_evidence_note(cause: str) -> str:
    return (
        f"{cause}, so the base has no record of their content: an overwritten file is not listed as a "
        f"change, and no finding that depends on their pixels counts as old. {_EVIDENCE_HINT}"
    )


def _assess_base(run: CurrentRun, manifest: Manifest, images: "BaseImages | None") -> BaseAudit | None:
    """Return the snapshot and metrics of `manifest`, or None if it is identical to the current dataset.

    `images` is None in a profile that opens no image.
    """
    readable_manifest = images.manifest if images else manifest
    is_current = not run.plan.code_root and _is_same_dataset(readable_manifest, run.manifest)
    assessment = run.get_assessment() if is_current else _assess_or_raise(run, readable_manifest, run.plan)
    assessment = replace(assessment, manifest=replace(assessment.manifest, locations=manifest.locations))
    if images:
        images = replace(images, unverified_rows=images.unverified_rows | _find_lfs_pointer_rows(assessment))
    if images and images.unverified_rows:
        snapshot = _take_verified_snapshot(run, assessment, images)
    elif is_current:
        return None
    else:
        snapshot = index_findings(assessment, run.rules, run.project.catalog).snapshot
    return BaseAudit(snapshot, compute_metrics(assessment, run.project.catalog))


def _find_lfs_pointer_rows(assessment: Assessment) -> set[int]:
    """Return the rows with an unfetched Git LFS pointer, which does not show that the image is unreadable."""
    from pytest_datacourt.images.formats import LFS_POINTER

    inventory = get_result_or_none(assessment.inventory)
    unreadable = inventory.unreadable if inventory else ()
    return {finding.rows[0] for finding in unreadable if finding.reason == LFS_POINTER}


def _is_same_dataset(base: Manifest, current: Manifest) -> bool:
    field_names = ("sha256", "image_root", "columns", "split_order", "table")
    has_same_files = list(base.locations) == list(current.locations)
    return has_same_files and all(getattr(base, name) == getattr(current, name) for name in field_names)


def _take_verified_snapshot(run: CurrentRun, full_assessment: Assessment, images: "BaseImages") -> Snapshot:
    """Return a snapshot with only the findings that the manifest and the verified images establish.

    `full_assessment` read the current files for the unverified rows. Its hashes serve only to identify rows.
    """
    from pytest_datacourt.history.base_images import hide_images

    plan, unverified_rows = run.plan, images.unverified_rows
    if len(unverified_rows) == len(images.manifest):
        manifest_plan = replace(plan, settings=replace(plan.settings, profile=Profile.MANIFEST))
        verified = _assess_or_raise(run, images.manifest, manifest_plan)
    else:
        with TemporaryDirectory(prefix="datacourt-") as empty_directory:
            verified_manifest = hide_images(images.manifest, unverified_rows, Path(empty_directory))
            verified = _assess_or_raise(run, verified_manifest, plan)

    def is_established(finding: Finding) -> bool:
        if isinstance(finding, PreflightIssue) and finding.findings:
            return all(map(is_established, finding.findings))
        depends_on_file = isinstance(finding, UnreadableRow) or (
            isinstance(finding, ReviewItem) and not finding.leaks
        )
        return not (depends_on_file and finding.rows[0] in unverified_rows)

    index = index_findings(verified, run.rules, run.project.catalog)
    manifest = replace(verified.manifest, locations=full_assessment.manifest.locations)
    return create_snapshot(
        replace(verified, manifest=manifest, inventory=full_assessment.inventory, dna=full_assessment.dna),
        list(filter(is_established, index.findings)),
        index.extents,
    )


def _assess_or_raise(run: CurrentRun, manifest: Manifest, plan: AuditPlan) -> Assessment:
    assessment = run.assess_manifest(manifest, plan)
    # Other stages may fail: files that the user supplies describe the current rows, not those of the base.
    for result in (assessment.leakage, assessment.duplicates):
        if isinstance(result, NotAssessed) and result.cause is Cause.FAILURE:
            raise DatacourtError(f"the base could not be audited: {result.reason}")
    return assessment
