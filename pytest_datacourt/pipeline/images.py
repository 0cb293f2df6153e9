"""Reading the images, and the stages that the leakage profile adds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from pytest_datacourt.checks.annotations import detect as annotations
from pytest_datacourt.checks.contamination import detect as contamination
from pytest_datacourt.checks.contamination.model import Contamination
from pytest_datacourt.checks.duplicates import detect as duplicates
from pytest_datacourt.checks.duplicates.families import sort_identical_rows
from pytest_datacourt.checks.duplicates.model import DuplicateCluster, DuplicateResult
from pytest_datacourt.checks.duplicates.thumbnails import THUMBNAIL
from pytest_datacourt.checks.leakage import suspects
from pytest_datacourt.checks.leakage.detect import NO_EVALUATION
from pytest_datacourt.checks.leakage.model import SimilarImages
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.audit import NO_REFERENCE, StageResults
from pytest_datacourt.core.findings import Cause, NotAssessed, NotAssessedError
from pytest_datacourt.core.partitions import PartitionPair, RowIndices
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.images import decode
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.descriptors import SCENE_DESCRIPTOR
from pytest_datacourt.images.extract import Extraction, extract_features
from pytest_datacourt.images.model import ImageIndex, Measure
from pytest_datacourt.manifest.model import Manifest, ManifestSettings
from pytest_datacourt.manifest.read import read_manifest
from pytest_datacourt.pipeline.plan import StageRunner

COMPARISON_EXTRACTORS = (THUMBNAIL, SCENE_DESCRIPTOR)  # the features that `compare_images` reads
NO_READABLE_IMAGE = NotAssessed(Cause.DATA, "no image could be read")


class ImageComparison(Struct, frozen=True, kw_only=True):
    """The relations between images that the leakage, suspects and groups stages take as input."""

    duplicates: DuplicateResult | NotAssessed
    lookalikes: SimilarImages | NotAssessed
    scene_pairs: RowIndices | None  # shape (pair_count, 2); None without group columns or readable images


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Limit the decoders, BLAS and OpenMP to one thread each. The stages use their own thread pools.

    The rounding of a multithreaded sum depends on the thread count, and results must not.
    """
    with decode.use_decoder_settings(), threadpool_limits(1):
        yield


def read_images(
    manifest: Manifest,
    extractors: Sequence[Measure],
    settings: Settings,
    cache: Cache,
    progress: Progress | None = None,
) -> Extraction:
    """Hash each image file of `manifest`, and decode it once for those `extractors` that `cache` lacks."""
    extractor_by_version = {extractor.version: extractor for extractor in extractors}
    return extract_features(
        manifest,
        list(extractor_by_version.values()),
        cache,
        settings.images,
        workers=settings.worker_count,
        allow_remote=settings.allow_remote,
        progress=partial(progress, "reading images") if progress else None,
    )


def compare_images(
    manifest: Manifest,
    partition_pairs: Sequence[PartitionPair],
    extraction: Extraction,
    settings: Settings,
    cache: Cache,
    runner: StageRunner,
) -> ImageComparison:
    """Find duplicates, images of the same scene, and similar images across `partition_pairs`."""
    runner.algorithms |= {
        "decoding": decode.VERSION,
        "thumbnail": THUMBNAIL.version,
        "descriptor": SCENE_DESCRIPTOR.version,
    }
    inventory, descriptors = extraction.inventory, extraction.get_features(SCENE_DESCRIPTOR)
    duplicate_result = runner.run(
        "duplicates", duplicates.VERSION, lambda: _find_duplicates(manifest, extraction, settings, cache)
    )
    families = () if isinstance(duplicate_result, NotAssessed) else duplicate_result.families

    scene_pairs = None
    with runner.time_stage("scenes"):
        if manifest.groups and inventory.pictures:
            scene_pairs = suspects.find_same_scene_pairs(
                descriptors, inventory.image_by_row, settings.suspects
            )

    def find_lookalikes() -> SimilarImages | NotAssessed:
        _check_has_images(inventory)
        return suspects.find_similar_images(
            descriptors,
            inventory.image_by_row,
            partition_pairs,
            families,
            manifest.labels,
            settings.suspects,
        )

    lookalikes = (
        runner.run("lookalikes", suspects.VERSION, find_lookalikes) if partition_pairs else NO_EVALUATION
    )
    return ImageComparison(duplicates=duplicate_result, lookalikes=lookalikes, scene_pairs=scene_pairs)


def run_file_stages(
    manifest: Manifest, results: StageResults, cache: Cache, runner: StageRunner
) -> StageResults:
    """Return `results` with the stages that open other files: segmentation masks and reference sets."""
    settings = results.settings
    return replace(
        results,
        annotations=runner.run(
            "masks",
            annotations.VERSION,
            lambda: manifest.annotation_issues + annotations.check_masks(manifest, settings),
        ),
        contamination=runner.run(
            "contamination",
            contamination.VERSION,
            lambda: _find_contamination(manifest, settings, cache, runner.progress),
        ),
    )


def _check_has_images(inventory: ImageIndex) -> None:
    if not inventory.pictures:
        raise NotAssessedError(Cause.DATA, inventory.diagnosis or NO_READABLE_IMAGE.reason)


def _find_duplicates(
    manifest: Manifest, extraction: Extraction, settings: Settings, cache: Cache
) -> DuplicateResult:
    _check_has_images(extraction.inventory)
    result = duplicates.find_duplicates(
        extraction.inventory,
        extraction.get_features(THUMBNAIL),
        manifest.labels,
        extraction.read_file,
        cache,
        settings.duplicates,
        settings.worker_count,
    )
    result = sort_identical_rows(result, manifest, extraction.inventory)
    families = tuple(family for family in result.families if not _is_one_row_per_box(family, manifest))
    return replace(result, families=families)


def _is_one_row_per_box(family: DuplicateCluster, manifest: Manifest) -> bool:
    """Return whether `family` is one file that is listed once per bounding box, and thus no duplicate."""
    if manifest.boxes is None or len({manifest.locations[row] for row in family.rows}) > 1:
        return False
    return len({manifest.boxes[row] for row in family.rows}) == len(family.rows)


def _find_contamination(
    manifest: Manifest, settings: Settings, cache: Cache, progress: Progress
) -> Contamination | NotAssessed:
    if not settings.references:
        return NO_REFERENCE
    # The other manifest settings, such as column names and `image_root`, describe only `manifest`.
    reference_settings = ManifestSettings(
        splits=settings.splits,
        allow_remote=settings.allow_remote,
        exclude=settings.exclude,
        encoding=settings.encoding,
    )
    references = [read_manifest(source, reference_settings) for source in settings.references]
    pooled_manifest = contamination.concatenate_manifests(manifest, references)
    extraction = read_images(pooled_manifest, [THUMBNAIL], settings, cache, progress)
    families = _find_duplicates(pooled_manifest, extraction, settings, cache).families
    return contamination.find_overlaps(
        manifest, references, extraction.inventory, families, settings.contamination
    )
