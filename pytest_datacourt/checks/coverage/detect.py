"""Finds coverage gaps and ranks them in a collection plan.

Small classes and missing capture conditions come from counts. The other gap types, and the 2-D map, come
from clusters of the embeddings (regions), so they are only as reliable as the embedder.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from math import ceil, log, log1p
from statistics import median
from typing import Any

import faiss
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from pytest_datacourt.checks.coverage.model import (
    NO_REGION,
    Coverage,
    CoverageGap,
    CoverageSettings,
    GapKind,
    GapLevel,
    Region,
)
from pytest_datacourt.checks.population import (
    NORMAL_CONDITION,
    Population,
    bin_capture_attributes,
    build_population,
)
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.core.partitions import NO_CODE
from pytest_datacourt.images.attributes import Attributes
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.ml.arrays import Codes, Floats, Mask, group_indices_by_code
from pytest_datacourt.ml.neighbors import find_nearest_neighbors
from pytest_datacourt.ml.projection import CenteredUnitVectors, center_embeddings

MAX_EXAMPLE_ROWS = 8

_KMEANS_SAMPLES_PER_REGION = 100
_KMEANS_ITERATIONS = 12
_MAX_COSINE_DISTANCE = 2

_PCA_DIMENSIONS = 40
_MAX_PERPLEXITY = 20
_INTERPOLATION_NEIGHBORS = 3
# Inverse distance weighting. The high power keeps an image beside its nearest neighbor when its other
# neighbors are far away on the map. The offset exceeds the maximum cosine, so no distance is zero.
_INTERPOLATION_POWER = 8
_INTERPOLATION_OFFSET = 1.01

VERSION = "coverage-v1"

# Gaps that rest on counts weigh more than gaps that rest on embedding similarity.
_PRIORITY_WEIGHTS = {
    GapKind.SMALL_CLASS: 1.0,
    GapKind.BLIND_SPOT: 1.0,
    GapKind.CONDITION: 0.8,
    GapKind.BOUNDARY: 0.5,
    GapKind.WEAK_MODE: 0.5,
    GapKind.SPARSE_REGION: 0.5,
}
_BASE_PRIORITY = 0.4  # of a gap with severity 0, before weighting
_MIN_IMAGES_TO_COLLECT = 5

# With a smaller expected count, a class may lack a capture condition by chance.
_MIN_EXPECTED_CONDITION_COUNT = 8
# Fewer rows are outliers, not a mode, a boundary or a sparse region.
_MIN_REGION_ROWS = 5
# A boundary is a region that two classes dominate. A mix of many classes indicates a weak embedder.
_MIN_BOUNDARY_PAIR_FRACTION = 0.8
# A blind spot has severity 1 when the odds against its occurring by chance reach this value.
_MAX_SEVERITY_ODDS = 1e5


def find_regions(
    vectors: CenteredUnitVectors, population: Population, max_regions: int
) -> tuple[tuple[Region, ...], Codes]:
    """Cluster `vectors` (one per image) by spherical k-means, with k = sqrt(image_count / 2).

    Return the regions, largest first, and the region index of each row of `population`.
    """
    cluster_count = min(max_regions, round((len(vectors) / 2) ** 0.5))
    # Images are ordered by hash, so a prefix is a uniform sample that a few edits barely change.
    centroids = _fit_centroids(vectors[: _KMEANS_SAMPLES_PER_REGION * cluster_count], cluster_count)
    block_results = [
        find_nearest_neighbors(centroids, block_vectors, 1) for _, block_vectors in vectors.iter_blocks()
    ]
    similarity_by_image, cluster_by_image = map(np.concatenate, zip(*block_results, strict=True))
    similarities = similarity_by_image[population.image_indices, 0]
    clusters = cluster_by_image[population.image_indices, 0]

    size_rank_by_cluster = np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))
    region_indices = size_rank_by_cluster[clusters]
    # Column 0 is the centroid itself.
    neighbor_similarities = find_nearest_neighbors(centroids, centroids, 2)[0][:, 1]
    regions = tuple(
        _summarize_region(
            population, indices, similarities[indices], neighbor_similarities[clusters[indices[0]]]
        )
        for indices in group_indices_by_code(region_indices)
    )
    return regions, region_indices


def _fit_centroids(sample: Floats, cluster_count: int) -> Floats:
    kmeans = faiss.Kmeans(
        sample.shape[1], cluster_count, niter=_KMEANS_ITERATIONS, spherical=True, min_points_per_centroid=1
    )
    kmeans.train(sample, init_centroids=_select_initial_centroids(sample, cluster_count))
    return np.asarray(kmeans.centroids)


def _select_initial_centroids(sample: Floats, cluster_count: int) -> Floats:
    """Run k-means++ on `sample`, which holds unit vectors in hash order.

    Each weighted draw is an exponential race. An image's exponential variate is the quantile of its hash
    rank instead of a random number, so most initial centroids survive an edit of the dataset.
    """
    inverse_variates = -1 / np.log1p(-(np.arange(len(sample)) + 0.5) / len(sample))
    distances = np.full(len(sample), _MAX_COSINE_DISTANCE, np.float32)
    selected_indices = []
    for _ in range(cluster_count):
        index = int(np.argmax(distances**2 * inverse_variates))
        selected_indices.append(index)
        distances = np.minimum(distances, 1 - sample @ sample[index])
    return sample[selected_indices]


def _summarize_region(
    population: Population, indices: Codes, similarities: Floats, neighbor_similarity: float
) -> Region:
    """Summarize the members `indices` of `population`.

    `similarities` holds each member's cosine to the centroid, and `neighbor_similarity` is the cosine
    between that centroid and the nearest other one.
    """
    class_counts = population.classes.select_items(indices).count_by_name()
    central_indices = indices[np.argsort(-similarities, kind="stable")[:MAX_EXAMPLE_ROWS]]
    return Region(
        size=len(indices),
        classes=class_counts,
        splits=population.splits.select_items(indices).count_by_name(),
        purity=max(class_counts.values()) / sum(class_counts.values()) if class_counts else None,
        density=round(float(similarities.mean()), 3),
        examples=tuple(population.rows[central_indices].tolist()),
        is_distinct=bool(similarities.mean() > neighbor_similarity),
    )


def compute_map_coordinates(vectors: CenteredUnitVectors, sample_count: int) -> Floats:
    """Return (x, y) from 0 to 1, with shape (image_count, 2).

    t-SNE embeds the first `sample_count` images. The others are interpolated from their nearest neighbors
    in that sample.
    """
    sample = vectors[:sample_count]
    points = np.zeros((len(vectors), 2), np.float32)
    if not np.ptp(sample, axis=0).any():  # all vectors are equal
        return points + 0.5
    points[:sample_count] = _run_tsne(sample)
    for block, block_vectors in CenteredUnitVectors(
        vectors.embeddings[sample_count:], vectors.mean
    ).iter_blocks():
        similarities, neighbors = find_nearest_neighbors(sample, block_vectors, _INTERPOLATION_NEIGHBORS)
        weights = 1 / (_INTERPOLATION_OFFSET - similarities[..., None]) ** _INTERPOLATION_POWER
        points[sample_count:][block] = (points[neighbors] * weights).sum(axis=1) / weights.sum(axis=1)
    points -= points.min(axis=0)
    points /= np.maximum(points.max(axis=0), 1e-9)
    return points


def _run_tsne(vectors: Floats) -> Floats:
    # Imported here, so that a run without a map does not load these modules.
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    pca = PCA(min(_PCA_DIMENSIONS, *vectors.shape), random_state=0)
    perplexity = min(_MAX_PERPLEXITY, len(vectors) // 4)
    tsne = TSNE(perplexity=perplexity, max_iter=400, angle=0.8, init="random", random_state=0)
    # Parallel sums round differently, and t-SNE amplifies any difference into another map.
    with threadpool_limits(1):
        points: Floats = tsne.fit_transform(pca.fit_transform(vectors))
    return points


class _Deficit(Struct, frozen=True, kw_only=True):
    """A shortage of images in one class or region. `CoverageGap` documents the fields from `kind` on."""

    severity: float  # 0 to 1
    missing_count: float  # images that would remove the deficit
    kind: GapKind
    labels: tuple[str, ...]
    condition: str = ""
    regions: tuple[int, ...] = ()
    rows: tuple[int, ...]
    count: int
    value: float
    reference: float


def assess_coverage(
    manifest: Manifest,
    inventory: ImageIndex,
    embeddings: NDArray[Any],
    attributes: Attributes,
    settings: CoverageSettings,
    *,
    deep: bool,
    with_map: bool,
) -> Coverage | NotAssessed:
    """Find the regions and gaps. `embeddings` has shape (image_count, dimensions).

    `with_map` adds the 2-D map, and `deep` selects `settings.deep_map_samples` for it.
    """
    if len(inventory.pictures) < settings.min_images:
        return NotAssessed(Cause.DATA, f"too small: coverage needs {settings.min_images} distinct images")
    population = build_population(manifest, inventory)
    vectors = center_embeddings(embeddings)
    regions, region_indices = find_regions(vectors, population, settings.max_regions)

    deficits = {GapKind.SPARSE_REGION: _find_sparse_regions(regions, settings)}
    if population.classes.names:
        deficits[GapKind.SMALL_CLASS] = _find_small_classes(population, settings)
        deficits[GapKind.WEAK_MODE] = _find_weak_modes(regions, population, settings)
    if len(population.classes.names) > 1:
        deficits[GapKind.BOUNDARY] = _find_class_boundaries(regions, settings)
        deficits[GapKind.CONDITION] = _find_missing_conditions(population, attributes, settings)
    if population.is_evaluation.any():
        deficits[GapKind.BLIND_SPOT] = _find_blind_spots(regions, region_indices, population, settings)

    region_by_row = np.full(len(manifest), NO_REGION)
    region_by_row[population.rows] = region_indices
    coordinates = None
    if with_map:
        sample_count = settings.deep_map_samples if deep else settings.map_samples
        coordinates = _get_row_coordinates(compute_map_coordinates(vectors, sample_count), inventory)
    return Coverage(
        regions=regions,
        region_of_row=tuple(region_by_row.tolist()),
        gaps=_build_collection_plan(chain.from_iterable(deficits.values()), settings),
        kinds_checked=tuple(kind for kind in GapKind if kind in deficits),
        map=coordinates,
    )


def _get_row_coordinates(points: Floats, inventory: ImageIndex) -> tuple[tuple[float, float] | None, ...]:
    point_by_image = [(x, y) for x, y in points.astype(float).round(4).tolist()]
    return tuple(None if index == NO_IMAGE else point_by_image[index] for index in inventory.image_by_row)


def _build_collection_plan(
    deficits: Iterable[_Deficit], settings: CoverageSettings
) -> tuple[CoverageGap, ...]:
    """Merge the deficits that have the same key into gaps, and sort those by descending priority."""
    sorted_deficits = sorted(deficits, key=lambda deficit: (_get_gap_key(deficit), -deficit.severity))
    gaps = (_merge_deficits(list(group), settings) for _, group in groupby(sorted_deficits, _get_gap_key))
    return tuple(sorted(gaps, key=lambda gap: -gap.priority))


def _get_gap_key(deficit: _Deficit) -> tuple[str, ...]:
    return deficit.kind, deficit.condition, *deficit.labels


def _merge_deficits(deficits: list[_Deficit], settings: CoverageSettings) -> CoverageGap:
    """Build one gap from `deficits`, which are sorted by descending severity."""
    worst = deficits[0]
    urgency = _BASE_PRIORITY + (1 - _BASE_PRIORITY) * worst.severity
    priority = round(_PRIORITY_WEIGHTS[worst.kind] * urgency, 3)
    min_quantity = max(_MIN_IMAGES_TO_COLLECT, ceil(sum(deficit.missing_count for deficit in deficits)))
    return CoverageGap(
        rows=worst.rows,
        kind=worst.kind,
        level=_classify_priority(priority, settings),
        priority=priority,
        quantity=(min_quantity, 2 * min_quantity),
        labels=worst.labels,
        condition=worst.condition,
        regions=tuple(region for deficit in deficits for region in deficit.regions),
        count=sum(deficit.count for deficit in deficits),
        value=round(worst.value, 4),
        reference=round(worst.reference, 4),
    )


def _classify_priority(priority: float, settings: CoverageSettings) -> GapLevel:
    if priority >= settings.high_priority:
        return GapLevel.HIGH
    return GapLevel.MEDIUM if priority >= settings.medium_priority else GapLevel.LOW


def _find_small_classes(population: Population, settings: CoverageSettings) -> Iterator[_Deficit]:
    classes = population.classes
    median_size = float(np.median(classes.count_by_code()))
    target_size = max(settings.class_size, settings.class_median_share * median_size)
    for indices in group_indices_by_code(classes.codes):
        code, size = int(classes.codes[indices[0]]), len(indices)
        if code != NO_CODE and size < target_size:
            yield _Deficit(
                kind=GapKind.SMALL_CLASS,
                severity=1 - size / target_size,
                missing_count=target_size - size,
                labels=(classes.names[code],),
                rows=_select_example_rows(population, indices),
                count=size,
                value=size,
                reference=target_size,
            )


def _find_missing_conditions(
    population: Population, attributes: Attributes, settings: CoverageSettings
) -> Iterator[_Deficit]:
    for bins in bin_capture_attributes(attributes).values():
        for code, condition in enumerate(bins.names):
            if condition != NORMAL_CONDITION:
                has_condition = bins.codes[population.image_indices] == code
                yield from _find_classes_without_condition(population, condition, has_condition, settings)


def _find_classes_without_condition(
    population: Population, condition: str, has_condition: Mask, settings: CoverageSettings
) -> Iterator[_Deficit]:
    """Yield the classes in which `condition` is rare although it is common in the other classes."""
    classes = population.classes
    class_sizes = classes.count_by_code()
    counts = classes.select_items(has_condition).count_by_code()
    class_fractions = counts / np.maximum(class_sizes, 1)
    other_fractions = (counts.sum() - counts) / np.maximum(class_sizes.sum() - class_sizes, 1)
    is_missing = (
        (other_fractions >= settings.common_condition)
        & (class_fractions <= settings.rare_condition)
        & (other_fractions * class_sizes >= _MIN_EXPECTED_CONDITION_COUNT)
    )
    for code in np.flatnonzero(is_missing).tolist():
        yield _Deficit(
            kind=GapKind.CONDITION,
            severity=min(1.0, 2 * float(other_fractions[code] - class_fractions[code])),
            missing_count=float(settings.common_condition * class_sizes[code] - counts[code]),
            labels=(classes.names[code],),
            condition=condition,
            rows=_select_example_rows(population, has_condition & (classes.codes != code)),
            count=int(counts[code]),
            value=float(class_fractions[code]),
            reference=float(other_fractions[code]),
        )


def _select_example_rows(population: Population, selection: Codes | Mask) -> tuple[int, ...]:
    return tuple(population.rows[selection][:MAX_EXAMPLE_ROWS].tolist())


def _find_weak_modes(
    regions: Sequence[Region], population: Population, settings: CoverageSettings
) -> Iterator[_Deficit]:
    """Yield the modes that are small relative both to their class and to its other modes.

    A mode is a region that one class dominates.
    """
    class_sizes = population.classes.count_by_name()
    mode_sizes_by_class: dict[str, dict[int, int]] = defaultdict(dict)
    for region_index, region in enumerate(regions):
        if region.purity is not None and region.purity >= settings.boundary_purity:
            (label,) = _get_majority_label(region)
            mode_sizes_by_class[label][region_index] = region.classes[label]
    for label, mode_sizes in mode_sizes_by_class.items():
        mean_mode_size = sum(mode_sizes.values()) / len(mode_sizes)
        target_size = min(settings.mode_share * class_sizes[label], mean_mode_size / 2)
        for region_index, size in mode_sizes.items():
            # k-means also splits small fragments off a large mode. Those are not distinct.
            if _MIN_REGION_ROWS <= size < target_size and regions[region_index].is_distinct:
                yield _Deficit(
                    kind=GapKind.WEAK_MODE,
                    severity=1 - size / target_size,
                    missing_count=target_size - size,
                    labels=(label,),
                    regions=(region_index,),
                    rows=regions[region_index].examples,
                    count=size,
                    value=size / class_sizes[label],
                    reference=target_size / class_sizes[label],
                )


def _find_class_boundaries(regions: Sequence[Region], settings: CoverageSettings) -> Iterator[_Deficit]:
    """Yield the regions of low purity that consist mainly of two classes."""
    for region_index, region in enumerate(regions):
        if region.purity is None or region.purity >= settings.boundary_purity or len(region.classes) < 2:
            continue
        (first_label, first_count), (second_label, second_count) = list(region.classes.items())[:2]
        pair_count = first_count + second_count
        is_dominant_pair = pair_count >= _MIN_BOUNDARY_PAIR_FRACTION * sum(region.classes.values())
        if second_count >= _MIN_REGION_ROWS and is_dominant_pair:
            yield _Deficit(
                kind=GapKind.BOUNDARY,
                severity=2 * second_count / region.size,
                missing_count=pair_count / 2,
                labels=tuple(sorted((first_label, second_label))),
                regions=(region_index,),
                rows=region.examples,
                count=region.size,
                value=region.purity,
                reference=settings.boundary_purity,
            )


def _find_blind_spots(
    regions: Sequence[Region], region_indices: Codes, population: Population, settings: CoverageSettings
) -> Iterator[_Deficit]:
    """Yield the regions that have many training rows and no evaluation row."""
    training_counts = np.bincount(region_indices[population.is_training], minlength=len(regions)).tolist()
    evaluation_counts = np.bincount(region_indices[population.is_evaluation], minlength=len(regions)).tolist()
    for region_index, region in enumerate(regions):
        training_count = training_counts[region_index]
        if training_count < settings.blind_spot_rows or evaluation_counts[region_index]:
            continue
        evaluation_ratio = sum(evaluation_counts) / sum(training_counts)
        expected_count = evaluation_ratio * training_count
        # A random split misses a few small regions by chance. The severity therefore follows the negative
        # log probability of that event, with a Bonferroni correction for the number of regions.
        surprisal = training_count * log1p(evaluation_ratio) - log(len(regions))
        yield _Deficit(
            kind=GapKind.BLIND_SPOT,
            severity=min(1.0, max(0.0, surprisal / log(_MAX_SEVERITY_ODDS))),
            missing_count=expected_count,
            labels=_get_majority_label(region),
            regions=(region_index,),
            rows=region.examples,
            count=training_count,
            value=0,
            reference=expected_count,
        )


def _find_sparse_regions(regions: Sequence[Region], settings: CoverageSettings) -> Iterator[_Deficit]:
    median_density = median(region.density for region in regions)
    for region_index, region in enumerate(regions):
        if region.size >= _MIN_REGION_ROWS and 0 < region.density < settings.sparse_density * median_density:
            severity = 1 - region.density / median_density
            yield _Deficit(
                kind=GapKind.SPARSE_REGION,
                severity=severity,
                missing_count=region.size * severity,
                labels=_get_majority_label(region),
                regions=(region_index,),
                rows=region.examples,
                count=region.size,
                value=region.density,
                reference=median_density,
            )


def _get_majority_label(region: Region) -> tuple[str, ...]:
    """Return the most frequent class as a 1-tuple, or an empty tuple if `region` has no labeled row."""
    return tuple(region.classes)[:1]
