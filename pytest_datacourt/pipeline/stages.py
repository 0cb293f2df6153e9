"""The order of the stages, and the stages that every profile runs.

Stage names, such as "census", are keys of `timings` and `algorithms` in audit.json.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import asdict, replace

from pytest_datacourt.checks.capture import distances, resolve
from pytest_datacourt.checks.capture.holdout import audit_holdout
from pytest_datacourt.checks.capture.model import Spacing
from pytest_datacourt.checks.code_scan import detect as code_scan
from pytest_datacourt.checks.code_scan.model import CodeScan
from pytest_datacourt.checks.duplicates.model import DuplicateResult
from pytest_datacourt.checks.groups import detect as groups
from pytest_datacourt.checks.leakage import detect as leakage
from pytest_datacourt.checks.leakage.completeness import check_ambiguous_columns, describe_small_columns
from pytest_datacourt.checks.leakage.model import Leakage, SimilarImages, Suspects
from pytest_datacourt.checks.leakage.suspects import collect_suspects
from pytest_datacourt.checks.statistics import detect as statistics
from pytest_datacourt.checks.statistics.model import DatasetProfile
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.audit import NO_MODELS, NO_PIXELS, Assessment, StageResults
from pytest_datacourt.core.findings import Cause, NotAssessed, get_result_or_none, need
from pytest_datacourt.core.names import match_column
from pytest_datacourt.core.partitions import PartitionPair, RowIndices, build_partition_pairs
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex
from pytest_datacourt.manifest.groups import add_dicom_column
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.pipeline.plan import AuditPlan, Intermediate, Intermediates, StageRunner
from pytest_datacourt.triage import cases as triage
from pytest_datacourt.triage import debt, preflight
from pytest_datacourt.triage.model import ReviewStatus

CODE_SCAN_NOT_REQUIRED = NotAssessed(Cause.PROFILE, "the code is scanned only if a rule requires it")


def run_stages(
    manifest: Manifest, plan: AuditPlan, cache: Cache, progress: Progress | None = None
) -> tuple[StageResults, Intermediates]:
    """Run the stages of `plan` in one pass. Return their results, and the intermediates in `plan.keep`."""
    runner = StageRunner(progress)
    partition_pairs = build_partition_pairs(manifest)
    check_ambiguous_columns(manifest, partition_pairs, plan.settings, plan.rule_group_columns)
    if plan.settings.profile.opens_images:
        results, intermediates = _run_stages_with_images(manifest, partition_pairs, plan, cache, runner)
    else:
        results = _run_manifest_stages(manifest, partition_pairs, plan, runner)
        intermediates = Intermediates()
    return replace(results, timings=runner.timings, algorithms=runner.algorithms), intermediates


def run_triage(results: StageResults, root: Path, review_statuses: Mapping[str, ReviewStatus]) -> Assessment:
    """Derive the cases, the debt and the preflight verdict. The assessment has no history yet."""
    runner = StageRunner()
    cases = runner.run("cases", triage.VERSION, lambda: triage.triage_rows(results, review_statuses))
    debt_result = runner.run("debt", debt.VERSION, lambda: debt.assess_debt(results, need(cases)))
    verdict = runner.run("preflight", preflight.VERSION, lambda: preflight.run_preflight(results, cases))
    results = replace(
        results,
        timings={**results.timings, **runner.timings},
        algorithms={**results.algorithms, **runner.algorithms},
    )
    return Assessment(
        **asdict(results), root=str(root), cases=cases, debt=debt_result, preflight=need(verdict)
    )


def _run_stages_with_images(
    manifest: Manifest,
    partition_pairs: Sequence[PartitionPair],
    plan: AuditPlan,
    cache: Cache,
    runner: StageRunner,
) -> tuple[StageResults, Intermediates]:
    # Imported here, so that the manifest profile loads no imaging library.
    from pytest_datacourt.images.attributes import ATTRIBUTES
    from pytest_datacourt.images.descriptors import SCENE_DESCRIPTOR
    from pytest_datacourt.pipeline import content, images

    settings = plan.settings
    with images.limit_library_threads():
        with runner.time_stage("profiling"):
            content_extractors = (
                content.select_extractors(plan) if settings.profile.has_content_stages else None
            )
            extractors = list(images.COMPARISON_EXTRACTORS)
            if content_extractors:
                extractors += content_extractors.list_available()
            if Intermediate.ATTRIBUTES in plan.keep:
                extractors.append(ATTRIBUTES)
            extraction = images.read_images(manifest, extractors, settings, cache, runner.progress)
        comparison = images.compare_images(manifest, partition_pairs, extraction, settings, cache, runner)

    results = _run_manifest_stages(
        manifest, partition_pairs, plan, runner, inventory=extraction.inventory, **asdict(comparison)
    )

    intermediates = Intermediates(
        descriptors=extraction.get_features(SCENE_DESCRIPTOR)
        if Intermediate.DESCRIPTORS in plan.keep
        else None,
        attributes=extraction.get_features(ATTRIBUTES) if Intermediate.ATTRIBUTES in plan.keep else None,
    )
    with images.limit_library_threads():
        results = images.run_file_stages(manifest, results, cache, runner)
        if content_extractors:
            results, examples = content.run_content_stages(
                manifest, results, extraction, content_extractors, plan, cache, runner
            )
            intermediates = replace(intermediates, examples=examples)
    return results, intermediates


def _run_manifest_stages(
    manifest: Manifest,
    partition_pairs: Sequence[PartitionPair],
    plan: AuditPlan,
    runner: StageRunner,
    *,
    inventory: ImageIndex | NotAssessed = NO_PIXELS,
    duplicates: DuplicateResult | NotAssessed = NO_PIXELS,
    lookalikes: SimilarImages | NotAssessed = NO_PIXELS,
    scene_pairs: RowIndices | None = None,
) -> StageResults:
    """Run the stages of every profile. The keyword arguments are the results of comparing the images."""
    settings, image_index = plan.settings, get_result_or_none(inventory)
    manifest = add_dicom_column(manifest, _list_dicom_patients(image_index), settings)
    families = () if isinstance(duplicates, NotAssessed) else duplicates.families
    holdout_columns = _match_columns(manifest, [*settings.holdout.columns, *plan.rule_holdout_columns])

    census = need(
        runner.run(
            "census", statistics.STATISTICS_VERSION, lambda: statistics.compute_manifest_statistics(manifest)
        )
    )
    captures = runner.run("capture", resolve.VERSION, lambda: resolve.resolve_captures(manifest, image_index))
    spacing = runner.run(
        "spacing",
        distances.VERSION,
        lambda: distances.measure_spacing(need(captures), partition_pairs, settings.holdout),
    )

    def measure_leakage() -> Leakage | NotAssessed:
        need(spacing)  # a count must not pass if the distances between the splits could not be measured
        return leakage.measure_leakage(
            manifest, partition_pairs, duplicates, need(captures), image_index, settings
        )

    leaks = runner.run("leakage", leakage.VERSION, measure_leakage)
    if isinstance(leaks, Leakage):
        notes = (*manifest.notes, *describe_small_columns(manifest, leaks, settings))
        manifest = replace(manifest, notes=notes)

    dataset_profile: DatasetProfile | NotAssessed = NO_MODELS
    if (
        plan.profiles_dataset and not settings.profile.has_content_stages
    ):  # otherwise a content stage computes it
        dataset_profile = runner.run(
            "dna",
            statistics.PROFILE_VERSION,
            lambda: statistics.compute_dataset_profile(manifest, image_index, None, None),
        )

    return StageResults(
        manifest=manifest,
        settings=settings,
        timings={},
        algorithms={},
        census=census,
        annotations=manifest.annotation_issues,
        captures=captures,
        spacing=spacing,
        leakage=leaks,
        watched={
            column: leakage.measure_column_leakage(manifest, column, partition_pairs, settings)
            for column in _match_columns(manifest, plan.rule_group_columns)
            if column not in manifest.groups
        },
        suspects=runner.run(
            "suspects",
            leakage.VERSION,
            lambda: _find_suspects(partition_pairs, duplicates, lookalikes, need(spacing), leaks, settings),
        ),
        holdout=runner.run(
            "holdout",
            resolve.VERSION,
            lambda: audit_holdout(manifest, need(captures), holdout_columns, settings),
        ),
        groups=runner.run(
            "groups",
            groups.VERSION,
            lambda: groups.audit_groups(
                manifest, need(captures), families, scene_pairs, settings.group_audit
            ),
        ),
        code=runner.run("code", code_scan.VERSION, partial(_scan_code, plan.code_root, settings)),
        inventory=inventory,
        duplicates=duplicates,
        dna=dataset_profile,
    )


def _list_dicom_patients(inventory: ImageIndex | None) -> list[tuple[str, str]]:
    """Return each row's `(PatientID, IssuerOfPatientID)`, or an empty list if no image has a PatientID."""
    if inventory is None or not any(image.patient for image in inventory.pictures):
        return []
    patients = [(image.patient, image.patient_issuer) for image in inventory.pictures]
    return [("", "") if index == NO_IMAGE else patients[index] for index in inventory.image_by_row]


def _match_columns(manifest: Manifest, names: Sequence[str]) -> list[str]:
    """Return the columns that `names` match. A rule that names a missing column reports that itself."""
    matches = {match_column(name, manifest.table) for name in names}
    return [column for column in manifest.table if column in matches]


def _find_suspects(
    partition_pairs: Sequence[PartitionPair],
    duplicates: DuplicateResult | NotAssessed,
    lookalikes: SimilarImages | NotAssessed,
    spacing: Spacing,
    leaks: Leakage | NotAssessed,
    settings: Settings,
) -> Suspects | NotAssessed:
    # Without images, only bursts of capture times make a row suspect.
    if not settings.profile.opens_images and (not spacing.seconds or isinstance(leaks, NotAssessed)):
        return NO_PIXELS
    possible_copies = () if isinstance(duplicates, NotAssessed) else duplicates.possible_copies
    return collect_suspects(
        partition_pairs,
        need(leaks).leaks,
        lookalikes,
        possible_copies,
        spacing.seconds,
        settings.holdout.burst_seconds,
    )


def _scan_code(code_root: Path | None, settings: Settings) -> CodeScan | NotAssessed:
    if code_root is None:
        return CODE_SCAN_NOT_REQUIRED
    return code_scan.find_unguarded_splits(code_root, settings.code)
