"""The stages that the fast and deep profiles add: image quality, labels, shortcuts, coverage and privacy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from pytest_datacourt.checks.coverage import detect as coverage
from pytest_datacourt.checks.labels import baseline
from pytest_datacourt.checks.labels import detect as labels
from pytest_datacourt.checks.labels.examples import Examples, select_examples
from pytest_datacourt.checks.labels.model import Dynamics, Influence, LabelStageResults
from pytest_datacourt.checks.privacy import detect as privacy
from pytest_datacourt.checks.quality import detect as quality
from pytest_datacourt.checks.quality.model import Quality
from pytest_datacourt.checks.shortcuts import detect as shortcuts
from pytest_datacourt.checks.shortcuts.model import MaskingResult, Shortcuts
from pytest_datacourt.checks.statistics import detect as statistics
from pytest_datacourt.config.settings import Profile, Settings
from pytest_datacourt.core.audit import NO_MODELS, StageResults
from pytest_datacourt.core.findings import Cause, NotAssessed, get_result_or_none, need, run_guarded
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.embedders.registry import load_embedder
from pytest_datacourt.images.attributes import ATTRIBUTES, compute_capture_vectors
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.descriptors import CLASS_DESCRIPTOR
from pytest_datacourt.images.extract import Extraction
from pytest_datacourt.images.model import DEFAULT_EMBEDDER, NO_IMAGE, ImageIndex, Measure
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.pipeline.images import NO_READABLE_IMAGE, read_images
from pytest_datacourt.pipeline.plan import AuditPlan, Intermediate, StageRunner

PRIVACY_SCAN_NOT_REQUIRED = NotAssessed(
    Cause.PROFILE, "the privacy scan needs `privacy: {scan: true}`, a privacy rule or the deep profile"
)
NO_MASKING_TEST = NotAssessed(Cause.KIND, "supplied embeddings cannot be recomputed from masked images")
_LABEL_STAGE_VERSIONS = {
    "baseline": baseline.BASELINE_VERSION,
    "dynamics": baseline.DYNAMICS_VERSION,
    "influence": baseline.INFLUENCE_VERSION,
    "labels": labels.LABELS_VERSION,
}


class ContentExtractors(Struct, frozen=True, kw_only=True):
    """The feature extractors that the content stages add to the decoding pass."""

    embedder: Measure | NotAssessed | None  # None if the user supplies the embeddings
    privacy: Measure | NotAssessed

    def list_available(self) -> list[Measure]:
        extractors = (ATTRIBUTES, self.embedder, self.privacy)
        return [extractor for extractor in extractors if isinstance(extractor, Measure)]


def select_extractors(plan: AuditPlan) -> ContentExtractors:
    """Load the extractors. One that fails to load is a NotAssessed, which fails only the stages using it."""
    embedder = run_guarded("the embedder", lambda: select_embedder(plan.settings, plan.find_plugin_embedder))
    privacy_extractor: Measure | NotAssessed = PRIVACY_SCAN_NOT_REQUIRED
    if plan.scans_privacy:
        privacy_extractor = run_guarded(
            "the privacy scan", lambda: privacy.make_privacy_extractor(plan.settings.privacy)
        )
    return ContentExtractors(embedder=embedder, privacy=privacy_extractor)


def select_embedder(
    settings: Settings, find_plugin_embedder: Callable[[str], Measure | None] | None = None
) -> Measure | None:
    """Return the extractor that `settings.embedder` names, or None if the user supplies the embeddings."""
    if settings.embedding.embeddings:
        return None
    if settings.embedder == DEFAULT_EMBEDDER:
        return CLASS_DESCRIPTOR
    plugin_embedder = find_plugin_embedder(settings.embedder) if find_plugin_embedder else None
    return plugin_embedder or load_embedder(settings.embedder, settings.embedding)


def run_content_stages(
    manifest: Manifest,
    results: StageResults,
    extraction: Extraction,
    extractors: ContentExtractors,
    plan: AuditPlan,
    cache: Cache,
    runner: StageRunner,
) -> tuple[StageResults, Examples | NotAssessed]:
    """Return `results` with the content stages, and the training examples if `plan.keep` has them.

    `manifest` is the manifest as it was read; `results.manifest` also has the DICOM patient groups.
    """
    settings, inventory = plan.settings, extraction.inventory
    if not inventory.pictures:
        stage_names = [name for name, result in results.not_assessed().items() if result is NO_MODELS]
        return replace(results, **dict.fromkeys(stage_names, NO_READABLE_IMAGE)), NO_READABLE_IMAGE

    is_deep = settings.profile is Profile.DEEP
    families = () if isinstance(results.duplicates, NotAssessed) else results.duplicates.families
    attributes, embedder = extraction.get_features(ATTRIBUTES), extractors.embedder
    embedder_version = embedder.version if isinstance(embedder, Measure) else "supplied"
    runner.algorithms["attributes"] = ATTRIBUTES.version

    image_quality = runner.run(
        "quality",
        quality.VERSION,
        lambda: quality.assess_quality(manifest, inventory, attributes, settings.quality),
    )
    embeddings = runner.run(
        "embedding",
        embedder_version,
        lambda: _load_embeddings(manifest, extraction, need(embedder), settings),
    )

    def build_examples(source: Manifest = manifest) -> Examples | NotAssessed:
        # The examples are large, so each user builds them from `embeddings` and releases them.
        return select_examples(source, inventory, need(embeddings), families, settings.learning)

    def compute_label_results() -> LabelStageResults:
        need(embeddings)
        return _compute_label_results(
            manifest, build_examples, need(image_quality), attributes, settings, runner
        )

    def run_masking_test() -> MaskingResult | NotAssessed:
        extractor = need(embedder)
        if extractor is None:
            return NO_MASKING_TEST
        examples = need(build_examples())
        return _run_masking_test(manifest, inventory, examples, extractor, settings, cache, runner.progress)

    def find_shortcuts() -> Shortcuts:
        result = need(shortcuts.find_shortcuts(manifest, inventory, attributes, settings.shortcuts))
        if is_deep:
            result = replace(result, perturbation=run_guarded("the masking test", run_masking_test))
        return result

    results = replace(
        results,
        quality=image_quality,
        **asdict(_run_label_stages(compute_label_results, runner)),
        shortcuts=runner.run("shortcuts", shortcuts.VERSION, find_shortcuts),
        coverage=runner.run(
            "coverage",
            coverage.VERSION,
            lambda: coverage.assess_coverage(
                manifest,
                inventory,
                need(embeddings),
                attributes,
                settings.coverage,
                deep=is_deep,
                with_map=plan.draws_coverage_map,
            ),
        ),
        privacy=runner.run(
            "privacy",
            privacy.VERSION,
            lambda: privacy.scan_privacy(
                inventory, extraction.get_features(need(extractors.privacy)), settings.privacy
            ),
        ),
        dna=runner.run(
            "dna",
            statistics.PROFILE_VERSION,
            lambda: statistics.compute_dataset_profile(
                manifest, inventory, attributes, get_result_or_none(embeddings), embedder_version
            ),
        ),
    )
    if Intermediate.EXAMPLES not in plan.keep:
        return results, NO_MODELS
    if isinstance(results.baseline, NotAssessed):
        return results, results.baseline
    return results, build_examples(results.manifest)


def _load_embeddings(
    manifest: Manifest, extraction: Extraction, embedder: Measure | None, settings: Settings
) -> NDArray[Any]:
    """Return the embeddings, of shape (image_count, dimension). With no `embedder`, read the user's file."""
    if embedder is not None:
        return extraction.get_features(embedder)
    from pytest_datacourt.embedders.precomputed import read_embeddings

    embeddings_by_row = read_embeddings(Path(settings.embedding.embeddings or ""), manifest)
    # Of the rows with one image, take the first by location, so that the row order has no effect.
    sorted_rows = np.argsort(manifest.locations)
    image_by_row = np.array(extraction.inventory.image_by_row)
    images, first_indices = np.unique(image_by_row[sorted_rows], return_index=True)
    return np.asarray(embeddings_by_row.take(sorted_rows[first_indices[images != NO_IMAGE]], axis=0))


def _load_probabilities(manifest: Manifest, settings: Settings) -> NDArray[Any] | None:
    """Return the user's class probabilities, of shape (row_count, class_count), if there are any."""
    if not settings.embedding.probabilities:
        return None
    from pytest_datacourt.embedders.precomputed import read_probabilities

    classes = sorted(set(manifest.labels or ()) - {""})
    return read_probabilities(Path(settings.embedding.probabilities), manifest, classes)


def _create_missing_label_results(reason: NotAssessed) -> LabelStageResults:
    return LabelStageResults(baseline=reason, dynamics=reason, influence=reason, labels=reason)


def _run_label_stages(compute: Callable[[], LabelStageResults], runner: StageRunner) -> LabelStageResults:
    """Like `StageRunner.run`, for the four stages that share one classifier and fail together."""
    learning = run_guarded("the label stages", compute)
    if isinstance(learning, NotAssessed):
        return _create_missing_label_results(learning)
    for stage_name, result in asdict(learning).items():
        if not isinstance(result, NotAssessed):
            runner.algorithms[stage_name] = _LABEL_STAGE_VERSIONS[stage_name]
    return learning


def _compute_label_results(
    manifest: Manifest,
    build_examples: Callable[[], Examples | NotAssessed],
    image_quality: Quality,
    attributes: NDArray[Any],
    settings: Settings,
    runner: StageRunner,
) -> LabelStageResults:
    """Fit the baseline classifier, then assess training dynamics, influence and label errors with it."""
    is_deep = settings.profile is Profile.DEEP
    probabilities = _load_probabilities(manifest, settings)
    with runner.time_stage("baseline"):
        examples = build_examples()
        if isinstance(examples, NotAssessed):
            return _create_missing_label_results(examples)
        fit = baseline.fit_baseline(examples, settings.learning, deep=is_deep)
        baseline_result = baseline.assess_baseline(examples, fit, settings.learning)

    dynamics: Dynamics | NotAssessed
    influence: Influence | NotAssessed
    if isinstance(fit.head, NotAssessed):
        dynamics = influence = fit.head
    else:
        with runner.time_stage("dynamics"):
            checkpoints = baseline.train_checkpoints(examples, settings.learning)
            dynamics = baseline.assess_dynamics(examples, checkpoints, settings.learning)
        with runner.time_stage("influence"):
            calibrated_head = fit.head / fit.temperature
            influence = baseline.assess_influence(
                examples, checkpoints, calibrated_head, settings.learning, deep=is_deep
            )

    with runner.time_stage("labels"):
        label_result = labels.assess_labels(
            examples,
            fit.out_of_fold,
            dynamics,
            image_quality.severity,
            compute_capture_vectors(attributes),
            probabilities,
            settings.labels,
        )
    return LabelStageResults(
        baseline=baseline_result, dynamics=dynamics, influence=influence, labels=label_result
    )


def _run_masking_test(
    manifest: Manifest,
    inventory: ImageIndex,
    examples: Examples,
    embedder: Measure,
    settings: Settings,
    cache: Cache,
    progress: Progress,
) -> MaskingResult | NotAssessed:
    """Score the baseline on a sample of images, once with only the border and once with only the content.

    The sample depends on which images are readable, so it is decoded after the main pass.
    """
    rows = shortcuts.select_rows_to_mask(manifest, inventory, settings.shortcuts)
    extractors = [
        shortcuts.make_masked_embedder(embedder, "border"),
        shortcuts.make_masked_embedder(embedder, "content"),
    ]
    sample = replace(manifest, locations=[manifest.locations[row] for row in rows])
    extraction = read_images(sample, extractors, settings, cache, progress)
    image_by_row = list(extraction.inventory.image_by_row)
    border, content = (extraction.get_features(extractor)[image_by_row] for extractor in extractors)
    head = baseline.fit_baseline(examples, settings.learning, deep=False).head
    return shortcuts.run_masking_test(examples, head, rows, border, content)
