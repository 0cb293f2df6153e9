"""Find the clusters of rows whose images are exact or edited duplicates of each other.

Candidate search and verification alternate until no cluster grows. Matched and identical thumbnails are then
checked for equal pixels, and each cluster is reduced to a spanning tree.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import lru_cache
from hashlib import sha256
from itertools import chain, compress
from zlib import crc32

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from pytest_datacourt.checks.duplicates import variants
from pytest_datacourt.checks.duplicates.documents import DOCUMENT_LONG_EDGE
from pytest_datacourt.checks.duplicates.families import (
    Edge,
    build_clusters,
    build_spanning_trees,
    classify_edges,
    find_longest_path,
    group_rows_by_image,
    make_link,
)
from pytest_datacourt.checks.duplicates.model import DuplicateLink, DuplicateResult, DuplicateSettings
from pytest_datacourt.checks.duplicates.search import (
    CandidatePairs,
    build_view_index,
    find_color_candidates,
    find_view_candidates,
)
from pytest_datacourt.checks.duplicates.thumbnails import Gray, Thumbnails, compute_content_sizes
from pytest_datacourt.checks.duplicates.variants import (
    VariantTable,
    build_variant_table,
    confirm_matches,
    downgrade_shared_frames,
    find_comparable_pairs,
)
from pytest_datacourt.checks.duplicates.verify import (
    MATCH_DTYPE,
    VERIFICATION_DTYPE,
    Matches,
    MatchType,
    compare_thumbnails,
    resolve_conditional_matches,
    verify_pairs,
)
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.decode import DECODER, decode_gray, hash_pixels, use_decoder_settings
from pytest_datacourt.images.model import ImageIndex, ImageInfo
from pytest_datacourt.images.raster import Background
from pytest_datacourt.ml.arrays import Codes, Floats, label_connected_components

VERSION = "copy-families-v3"

_MAX_ROUNDS = 8
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 32, 256  # pairs
_MIN_BATCH_COUNT = 8  # so that a small round also uses several threads
_MIN_SWAP_AREA_RATIO = 1.001  # above 1, so that rounding does not swap two views of equal area
_MAX_INVERTED_Y_SCALE = -0.5  # a transform that scales y by less turns the image upside down
_MIN_CHAIN_LENGTH = 4  # edges; the ends of a shorter path may be two crops of one photo
_MAX_THUMBNAIL_DIFFERENCE = 2  # mean gray levels between thumbnails of equal pixels in different formats

_PIXEL_HASH_NAMESPACE = f"pixel-hash {DECODER}"
_MAX_CACHED_DATASETS = 8
_MAX_CACHED_DOCUMENTS = 64  # decoded images, in memory
_CONFIG_KEY_LENGTH, _IMAGE_KEY_LENGTH = 12, 20  # hexadecimal digits
# Initial transforms are rounded to this many steps per unit, so that the cache key of a pair stays the same
# when other images change.
_TRANSFORM_STEPS = 32


def find_duplicates(
    inventory: ImageIndex,
    thumbnails: Thumbnails,
    labels: Sequence[str] | None,
    read_file: Callable[[int], bytes],
    cache: Cache,
    settings: DuplicateSettings,
    workers: int,
) -> DuplicateResult:
    """Cluster the rows of `inventory`. `thumbnails` and `read_file` are indexed by image, `labels` by row."""
    images = inventory.pictures
    if not images:
        return DuplicateResult(families=(), possible_copies=(), reopened_count=0)
    image_sizes = np.array([(image.width, image.height) for image in images], np.float32)
    reopened_indices = set()

    def reopen_file(image_index: int) -> bytes:
        reopened_indices.add(image_index)
        return read_file(image_index)

    # Work is parallelized over batches, so BLAS threads would only oversubscribe the CPUs.
    with use_decoder_settings(), threadpool_limits(1, "blas"), ThreadPoolExecutor(workers) as pool:
        matches = _find_matches(images, thumbnails, reopen_file, cache, settings, pool)
        exact_pairs = _find_exact_pairs(images, thumbnails, matches["pair"], reopen_file, cache, pool)
        content_areas = compute_content_sizes(thumbnails["box"], image_sizes).prod(axis=1)
        largest_first = np.argsort(-content_areas, kind="stable").tolist()
        is_duplicate = matches["match_type"] == MatchType.DUPLICATE
        trees = build_spanning_trees(exact_pairs, matches[is_duplicate], largest_first)
        chain_roots = _find_chain_roots(trees, thumbnails, image_sizes, settings)

    edges = list(chain.from_iterable(trees.values()))
    edits = classify_edges(edges, thumbnails, image_sizes)
    edit_by_target = {edge.target: edit for edge, edit in zip(edges, edits, strict=True)}
    return DuplicateResult(
        families=build_clusters(trees, edit_by_target, chain_roots, inventory, labels),
        possible_copies=_link_possible_matches(
            matches[~is_duplicate], trees, inventory, thumbnails, image_sizes
        ),
        reopened_count=len(reopened_indices),
    )


def _find_matches(
    images: tuple[ImageInfo, ...],
    thumbnails: Thumbnails,
    read_file: Callable[[int], bytes],
    cache: Cache,
    settings: DuplicateSettings,
    pool: Executor,
) -> Matches:
    """Return enough verified pairs to connect every cluster, and the possible matches, best first."""
    config = msgspec.json.encode((VERSION, variants.VERSION, DECODER, settings))
    config_key = sha256(config).hexdigest()[:_CONFIG_KEY_LENGTH]
    dataset_key = sha256("".join([config_key, *(image.sha256 for image in images)]).encode()).hexdigest()
    if cached := cache.get("matches", [dataset_key]):
        return np.frombuffer(cached[dataset_key], MATCH_DTYPE)

    table = build_variant_table(images, thumbnails, read_file, cache, pool)
    attributes = table.attributes
    variant_sizes = np.ascontiguousarray(attributes["size"])
    namespace = f"verdicts {config_key}"

    @lru_cache(maxsize=_MAX_CACHED_DOCUMENTS)
    def load_document(row: int) -> Gray:
        data = read_file(int(table.image_indices[row]))
        frame_index, background = int(attributes["frame_index"][row]), attributes["background"][row]
        return decode_gray(data, DOCUMENT_LONG_EDGE, frame_index, Background(background))

    def get_variant_key(row: int) -> str:
        digest = images[int(table.image_indices[row])].sha256[:_IMAGE_KEY_LENGTH]
        if row < len(images):
            return digest
        return f"{digest}({attributes['frame_index'][row]},{attributes['background'][row]})"

    def verify_with_cache(pairs: Codes, transforms: Floats) -> Matches:
        pairs, transforms = _order_wider_view_first(pairs, transforms)
        quantized = np.rint(transforms * _TRANSFORM_STEPS).astype(np.int16)
        # The result depends only on the two variants and the initial transform.
        keys = [
            f"{get_variant_key(source)}{get_variant_key(target)}{transform[:2].tobytes().hex()}"
            for (source, target), transform in zip(pairs.tolist(), quantized, strict=True)
        ]
        entries = cache.get(namespace, keys)
        if misses := [index for index, key in enumerate(keys) if key not in entries]:
            initial_transforms = np.divide(quantized[misses], _TRANSFORM_STEPS, dtype=np.float32)
            results = verify_pairs(
                pairs[misses], initial_transforms, table.thumbnails, variant_sizes, load_document, settings
            )
            new_entries = {
                keys[index]: result.tobytes() for index, result in zip(misses, results, strict=True)
            }
            cache.put(namespace, new_entries)
            entries |= new_entries
        verifications = np.frombuffer(b"".join(entries[key] for key in keys), VERIFICATION_DTYPE)
        matches = np.empty(len(pairs), MATCH_DTYPE)
        matches["pair"] = pairs
        matches[list(VERIFICATION_DTYPE.names or ())] = verifications
        return matches

    def verify_candidates(candidates: CandidatePairs) -> Matches:
        matches = verify_with_cache(candidates["pair"], candidates["transform"])
        matches = np.compress(matches["match_type"] != MatchType.DIFFERENT, matches)
        return confirm_matches(table, matches, verify_with_cache, settings.least_match)

    matches = _run_search_rounds(table, len(images), verify_candidates, settings, pool)
    cache.put("matches", {dataset_key: matches.tobytes()}, max_entries=_MAX_CACHED_DATASETS)
    return matches


def _run_search_rounds(
    table: VariantTable,
    image_count: int,
    verify_candidates: Callable[[CandidatePairs], Matches],
    settings: DuplicateSettings,
    pool: Executor,
) -> Matches:
    """Alternate search and verification. Candidates are pairs of `table` rows, and matches of images."""
    thumbnails = table.thumbnails[: table.searched_count]
    image_indices = table.image_indices[: table.searched_count]
    matches, verified_keys = np.empty(0, MATCH_DTYPE), np.empty(0, np.intp)
    index = build_view_index(thumbnails, pool)
    if index is None:
        return matches
    clusters, is_query = np.arange(image_count), np.ones(image_count, bool)
    for round_index in range(_MAX_ROUNDS):
        row_clusters = clusters[image_indices]
        candidates = find_view_candidates(
            index, thumbnails, is_query[image_indices], row_clusters, settings, pool
        )
        if round_index == 0:
            candidates = np.concatenate([find_color_candidates(thumbnails), candidates])
        candidates = np.compress(find_comparable_pairs(table, candidates["pair"]), candidates)
        candidates = _select_new_candidates(candidates, verified_keys, row_clusters, settings.candidates)
        verified_keys = np.concatenate([verified_keys, _pack_candidate_keys(candidates)])
        batch_size = min(_MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, len(candidates) // _MIN_BATCH_COUNT + 1))
        batches = [candidates[start : start + batch_size] for start in range(0, len(candidates), batch_size)]
        matches = np.concatenate([matches, *pool.map(verify_candidates, batches)])
        resolved = downgrade_shared_frames(
            table, resolve_conditional_matches(matches, image_count), image_count
        )
        duplicate_pairs = resolved["pair"][resolved["match_type"] == MatchType.DUPLICATE]
        previous_sizes = np.bincount(clusters)[clusters]
        clusters = label_connected_components(image_count, *duplicate_pairs.T)
        # The members of a large cluster fill each other's candidate lists, so they search again without it.
        cluster_sizes = np.bincount(clusters)[clusters]
        is_query = (cluster_sizes > previous_sizes) & (cluster_sizes >= settings.candidates)
        if not is_query.any():
            break
    # Two images may match in several variants or orientations. Keep the best match of each type.
    keys = np.stack([_pack_pair_keys(resolved["pair"]), resolved["match_type"]])
    return resolved[np.sort(np.unique(keys, axis=1, return_index=True)[1])]


def _pack_pair_keys(pairs: Codes) -> Codes:
    """Return one int64 per unordered pair: the smaller index in the high 32 bits, the larger in the low."""
    smaller, larger = np.sort(pairs).astype(np.int64).T
    return np.asarray((smaller << 32) | larger)


def _pack_candidate_keys(candidates: CandidatePairs) -> Codes:
    """Return the pair key shifted left by 2, with bit 1 set for mirrored and bit 0 for upside down.

    A symmetric subject may be found in the wrong orientation, so each orientation is verified separately.
    """
    linear = candidates["transform"][:, :2, :2]
    is_mirrored, is_inverted = np.linalg.det(linear) < 0, linear[:, 1, 1] < _MAX_INVERTED_Y_SCALE
    return np.asarray((_pack_pair_keys(candidates["pair"]) << 2) | (is_mirrored << 1) | is_inverted)


def _select_new_candidates(
    candidates: CandidatePairs, verified_keys: Codes, clusters: Codes, max_count: int
) -> CandidatePairs:
    """Keep the best candidate for each unverified key, and of those `max_count` per pair of clusters."""
    candidates = candidates[np.argsort(-candidates["cosine"], kind="stable")]
    keys, first_indices = np.unique(_pack_candidate_keys(candidates), return_index=True)
    candidates = candidates[np.sort(first_indices[~np.isin(keys, verified_keys, assume_unique=True)])]
    cluster_keys = _pack_pair_keys(clusters[candidates["pair"]])
    order = np.argsort(cluster_keys, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(cluster_keys[order], cluster_keys[order])
    return candidates[order[ranks < max_count]]


def _order_wider_view_first(pairs: Codes, transforms: Floats) -> tuple[Codes, Floats]:
    """Swap pairs so that the target, on whose pixel grid they are compared, is the narrower view."""
    needs_swap = np.abs(np.linalg.det(transforms)) > _MIN_SWAP_AREA_RATIO
    pairs = np.where(needs_swap[:, None], pairs[:, ::-1], pairs)
    return pairs, np.where(needs_swap[:, None, None], np.linalg.inv(transforms), transforms)


def _find_exact_pairs(
    images: tuple[ImageInfo, ...],
    thumbnails: Thumbnails,
    matched_pairs: Codes,
    read_file: Callable[[int], bytes],
    cache: Cache,
    pool: Executor,
) -> list[tuple[int, int]]:
    """Return pairs that connect each set of images with equal pixels. Only candidates are decoded again."""
    grays = thumbnails["gray"]
    candidates = _pair_equal_keys(
        (index, (_get_shape(image), crc32(thumbnails["colors"][index], crc32(grays[index]))))
        for index, image in enumerate(images)
    )
    for first_index, second_index in matched_pairs.tolist():
        first, second = images[first_index], images[second_index]
        if _get_shape(first) != _get_shape(second):
            continue
        if first.has_transparency != second.has_transparency:
            # Equal samples are displayed differently if only one file declares a no-data value.
            candidates.append((first_index, second_index))
        elif first.format != second.format:
            # Formats are downscaled differently, so equal pixels give only similar thumbnails.
            difference = np.abs(grays[first_index].astype(int) - grays[second_index]).mean()
            if difference <= _MAX_THUMBNAIL_DIFFERENCE:
                candidates.append((first_index, second_index))

    index_by_digest = {images[index].sha256: index for pair in candidates for index in pair}
    pixel_hashes = cache.get(_PIXEL_HASH_NAMESPACE, index_by_digest)
    misses = [digest for digest in index_by_digest if digest not in pixel_hashes]
    results = pool.map(lambda digest: hash_pixels(read_file(index_by_digest[digest])).encode(), misses)
    new_hashes = dict(zip(misses, results, strict=True))
    cache.put(_PIXEL_HASH_NAMESPACE, new_hashes)
    pixel_hashes |= new_hashes
    return _pair_equal_keys(
        sorted((index_by_digest[digest], value) for digest, value in pixel_hashes.items())
    )


def _get_shape(image: ImageInfo) -> tuple[int, int, int]:
    return image.frame_count, image.height, image.width


def _pair_equal_keys(indexed_keys: Iterable[tuple[int, Hashable]]) -> list[tuple[int, int]]:
    """Return (first index, later index) for every repetition of a key."""
    first_index_by_key: dict[Hashable, int] = {}
    pairs = []
    for index, key in indexed_keys:
        first_index = first_index_by_key.setdefault(key, index)
        if first_index != index:
            pairs.append((first_index, index))
    return pairs


def _find_chain_roots(
    trees: Mapping[int, Sequence[Edge]],
    thumbnails: Thumbnails,
    image_sizes: Floats,
    settings: DuplicateSettings,
) -> set[int]:
    """Return the roots of the trees in which the two ends of the longest path do not match."""
    paths = {root: find_longest_path(tree) for root, tree in trees.items() if len(tree) >= _MIN_CHAIN_LENGTH}
    paths = {root: path for root, path in paths.items() if path.length >= _MIN_CHAIN_LENGTH}
    if not paths:
        return set()
    pairs = np.array([(path.source, path.target) for path in paths.values()])
    transforms = np.array([path.transform for path in paths.values()])
    similarities, _ = compare_thumbnails(pairs, transforms, thumbnails, image_sizes, settings.least_overlap)
    is_chain = similarities["correlation"] < settings.least_match
    return set(compress(paths, is_chain))


def _link_possible_matches(
    matches: Matches,
    trees: Mapping[int, Sequence[Edge]],
    inventory: ImageIndex,
    thumbnails: Thumbnails,
    image_sizes: Floats,
) -> tuple[DuplicateLink, ...]:
    """Convert the `matches` between different clusters to links between rows."""
    root_by_image = {edge.target: root for root, tree in trees.items() for edge in tree}
    edges = [
        Edge(source, target, correlation, transform)
        for (source, target), correlation, transform in zip(
            matches["pair"].tolist(), matches["correlation"].tolist(), matches["transform"], strict=True
        )
        if root_by_image.get(source, source) != root_by_image.get(target, target)
    ]
    rows_by_image = group_rows_by_image(inventory)
    links = []
    for edge, edit in zip(edges, classify_edges(edges, thumbnails, image_sizes), strict=True):
        target_rows, source_rows = rows_by_image[edge.target], rows_by_image[edge.source]
        # Link every row of both images, without forming their Cartesian product.
        links += [make_link(row, source_rows[0], edit, edge.correlation) for row in target_rows]
        links += [make_link(target_rows[0], row, edit, edge.correlation) for row in source_rows[1:]]
    return tuple(links)
