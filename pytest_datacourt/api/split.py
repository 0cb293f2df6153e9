"""`datacourt split`: plan repaired or new splits and folds, write the manifest, and audit the output."""

import math
from collections import Counter
from pathlib import Path

from msgspec import Struct

from pytest_datacourt.checks.leakage.model import get_reportable_leakage
from pytest_datacourt.core.audit import Audit, StageResults
from pytest_datacourt.core.files import format_path, make_absolute
from pytest_datacourt.core.findings import Cause, NotAssessed, get_result_or_none
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.model import Manifest, ManifestSettings
from pytest_datacourt.manifest.read import ManifestSource, read_manifest
from pytest_datacourt.manifest.write import (
    CellChanges,
    check_output_format,
    get_split_spelling,
    rebase_paths,
    write_manifest,
)
from pytest_datacourt.pipeline.audit import (
    load_manifest,
    open_session,
    restrict_to_leakage,
    run_audit,
    run_leakage_stages,
)
from pytest_datacourt.pipeline.plan import Intermediate, Intermediates
from pytest_datacourt.pipeline.project import Project
from pytest_datacourt.splitting.components import SplitConstraints, add_suspect_constraints, build_constraints
from pytest_datacourt.splitting.model import (
    PartitionChanges,
    SplitOptions,
    SplitPlan,
    describe_empty_partitions,
)
from pytest_datacourt.splitting.plan import plan_split


class SplitResult(Struct, frozen=True, kw_only=True):
    input_results: StageResults  # of the input manifest
    plan: SplitPlan
    output_audit: Audit | None  # of the output file; None if nothing was written
    is_modified: bool = True  # False if `in_place` found nothing to change


def split_manifest(
    project: Project,
    source: "ManifestSource | None",
    options: SplitOptions,
    *,
    output: Path | None = None,
    in_place: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> SplitResult:
    """Split or repair `source`. With neither `output` nor `in_place`, only plan the changes.

    `force` lets `output` replace a file that is not an earlier output of this manifest.
    """
    _validate_options(options)
    project = restrict_to_leakage(project)
    with open_session(project) as cache:
        manifest = load_manifest(project, source)
        output_path = _get_output_path(manifest, output, in_place)
        if output_path and not in_place and not force:
            _check_is_replaceable(output_path, manifest, project.settings)
        keep = [Intermediate.DESCRIPTORS] if options.separate_suspects else []
        results, intermediates = run_leakage_stages(project, manifest, cache, progress, keep=keep)
        _check_is_measurable(results, options)
        constraints = build_constraints(results, project.load_rules())
        if options.separate_suspects:
            plan = _plan_with_suspects(results, intermediates, constraints, options)
        else:
            plan = plan_split(results, constraints, options)
    for column in plan.columns:
        if column.empty_partitions:
            raise InputError(describe_empty_partitions(column, manifest, options), manifest.name)
    if output_path is None:
        return SplitResult(input_results=results, plan=plan, output_audit=None)
    changes = dict(_build_cell_changes(manifest, column) for column in plan.columns)
    write_manifest(manifest, output_path, changes=changes, dropped=plan.dropped_rows)
    audit = run_audit(project, output_path, progress)
    is_modified = not in_place or audit.manifest.sha256 != manifest.sha256
    return SplitResult(input_results=results, plan=plan, output_audit=audit, is_modified=is_modified)


def _validate_options(options: SplitOptions) -> None:
    ratios = options.ratios
    if not all(0 <= ratio < math.inf for ratio in ratios) or not ratios[0] or not any(ratios[1:]):
        raise DatacourtError("--ratios needs a training ratio and another above 0, as in 70/15/15 or 80/20")
    if options.folds is not None and options.folds < 2:
        raise DatacourtError(f"--folds must be at least 2, not {options.folds}")
    if not 0 <= options.tolerance <= 1:
        raise DatacourtError(f"--tolerance must be from 0 to 1, not {options.tolerance:g}")
    if options.drop and not options.repair and not options.freeze_test:
        raise DatacourtError("--drop needs --repair or --freeze-test: a new split has nothing to drop")


def _check_is_measurable(results: StageResults, options: SplitOptions) -> None:
    manifest, duplicates = results.manifest, results.duplicates
    if isinstance(duplicates, NotAssessed) and duplicates.cause is not Cause.PROFILE:
        raise InputError(
            f"cannot be split, because no images were compared: {duplicates.reason.rstrip('.')}. "
            "To split by ids alone, add --profile=manifest.",
            manifest.name,
        )
    leakage = get_reportable_leakage(results.leakage)
    if options.repair and isinstance(leakage, NotAssessed) and len(manifest.split_order) > 1:
        raise InputError(f"cannot be repaired: {leakage.reason}", manifest.name)


def _plan_with_suspects(
    results: StageResults, intermediates: Intermediates, constraints: SplitConstraints, options: SplitOptions
) -> SplitPlan:
    if get_result_or_none(results.duplicates):
        # Imported here, so that the manifest profile loads no imaging library.
        from pytest_datacourt.pipeline.images import limit_library_threads

        with limit_library_threads():
            constraints = add_suspect_constraints(constraints, results, intermediates.descriptors)
            return plan_split(results, constraints, options)
    captures = get_result_or_none(results.captures)
    if not captures or captures.times is None:
        raise DatacourtError("--separate-suspects needs images that can be read, or capture times")
    return plan_split(results, add_suspect_constraints(constraints, results, None), options)


def _get_output_path(manifest: Manifest, output: Path | None, in_place: bool) -> Path | None:
    if in_place:
        if path := manifest.get_editable_path():
            return path
        raise InputError("cannot be rewritten in place. Give --output=FILE.", manifest.name)
    if output is None:
        return None
    output = make_absolute(output)
    check_output_format(manifest, output)
    input_paths = map(Path, {*manifest.files, *(source.path for source in manifest.style.source_tables)})
    if output.exists() and any(path.exists() and path.samefile(output) for path in input_paths):
        raise InputError(
            "is the input. Choose another name, or overwrite it with --in-place.", format_path(output)
        )
    return output


def _check_is_replaceable(output: Path, manifest: Manifest, settings: ManifestSettings) -> None:
    if output.is_file() and output.stat().st_size and not _is_earlier_output(output, manifest, settings):
        raise InputError(
            f"exists, and is not {manifest.name} with other splits. "
            "Choose another --output, or add --force to replace it.",
            format_path(output),
        )


def _is_earlier_output(output: Path, manifest: Manifest, settings: ManifestSettings) -> bool:
    """Return whether `output` holds only rows of `manifest`, apart from their splits and folds."""
    try:
        existing = read_manifest(output, settings)
    except DatacourtError:
        return False
    ignored_columns = {existing.columns.split, existing.columns.fold, *existing.derived}
    column_names = [name for name in existing.table if name not in ignored_columns]
    has_partitions = len(existing.split_order) > 1 or bool(existing.folds)
    worksheet_count = max(len(manifest.style.worksheet_titles), 1)
    if (
        not has_partitions
        or not manifest.table.keys() >= set(column_names)
        or len(existing.style.worksheet_titles) > worksheet_count
    ):
        return False

    def collect_rows(source: Manifest, changes: CellChanges) -> set[tuple[str, ...]]:
        columns = (
            [
                changes.get(name, {}).get(row, cell).removeprefix("./")
                for row, cell in enumerate(source.table[name])
            ]
            for name in column_names
        )
        return set(zip(*columns, strict=True))

    return collect_rows(existing, {}) <= collect_rows(manifest, rebase_paths(manifest, output.parent))


def _build_cell_changes(manifest: Manifest, column: PartitionChanges) -> tuple[str, dict[int, str]]:
    """Return the name of the column and its new cells by row, in the manifest's own spelling."""
    role = "fold" if column.is_folds else "split"
    column_name = manifest.columns.fold if column.is_folds else manifest.columns.split
    if column_name is None and role in manifest.table:
        raise InputError(
            f"has a column '{role}' that the settings give no such role. Rename it.", manifest.name
        )
    spelling_by_name: dict[str, str] = {}
    if not column.is_folds:
        spelling_by_name = {name: get_split_spelling(manifest, name) for name in column.sizes}
    elif column_name is not None and manifest.folds and not column.is_new:
        counts = Counter(zip(manifest.folds, manifest.table[column_name], strict=True))
        for (name, spelling), _ in counts.most_common():
            spelling_by_name.setdefault(name, spelling)
    cells = {row: spelling_by_name.get(name, name) for row, name in column.changes.items()}
    return column_name or role, cells
