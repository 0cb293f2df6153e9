"""Build duplicate clusters ("families" in the reports) from verified pairs of images.

Each cluster is a maximum spanning tree whose edges name the edit between two images.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count
from typing import NamedTuple

import cv2
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.checks.duplicates.model import (
    DuplicateCluster,
    DuplicateLink,
    DuplicateResult,
    DuplicateType,
)
from pytest_datacourt.checks.duplicates.thumbnails import (
    LUMA_WEIGHTS,
    ColorMaps,
    Thumbnails,
    build_box_transforms,
)
from pytest_datacourt.checks.duplicates.verify import Matches
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.ml.arrays import Codes, Floats, Mask

_IDENTITY = np.eye(3, dtype=np.float32)
_CORNERS = np.array([[-1, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]], np.float32)  # normalized, homogeneous
_FRAME_AREA = 4  # in normalized coordinates
# cv2.intersectConvexConvex is unreliable where edges coincide, as in most duplicates, so one is enlarged.
_ENLARGED_FRAME = _CORNERS[:, :2] * np.float32(1.0013)
_MIN_UNCROPPED_OVERLAP = 0.92
_MAX_LOG_SCALE = 0.03  # a smaller change of scale is not reported
_MAX_UPRIGHT_DEGREES = 2
_MIN_COLOR_CHANGE = 12  # levels of mean brightness or saturation
_MIN_ID_DIGITS = 6


class Edge(Struct, frozen=True, gc=False):
    """A directed match between two image indices. In a tree, `source` is the parent of `target`."""

    source: int
    target: int
    correlation: float
    transform: Floats  # from the target's content to the source's
    is_exact: bool = False


class TreePath(NamedTuple):
    length: int  # edges that are not exact
    source: int
    target: int
    transform: Floats  # from the target's content to the source's


class Edit(Struct, frozen=True, gc=False):
    """How the target of an edge differs from its source."""

    duplicate_type: DuplicateType
    description: str  # such as "a mirrored crop"
    overlap: float  # the fraction of the larger view that both images contain


_NO_EDIT = Edit(DuplicateType.EXACT, "an exact copy", 1.0)


def build_spanning_trees(
    exact_pairs: Sequence[tuple[int, int]], matches: Matches, root_order: Sequence[int]
) -> dict[int, list[Edge]]:
    """Return a maximum spanning tree for each connected component, keyed by root, with parents first.

    The root is the component's first image in `root_order`. Exact edges have priority, so that each set of
    exact duplicates is connected by those alone.
    """
    adjacency: dict[int, list[Edge]] = defaultdict(list)
    for first, second in exact_pairs:
        adjacency[first].append(Edge(first, second, 1.0, _IDENTITY, is_exact=True))
        adjacency[second].append(Edge(second, first, 1.0, _IDENTITY, is_exact=True))
    transforms = matches["transform"]
    for (first, second), correlation, transform, inverse in zip(
        matches["pair"].tolist(),
        matches["correlation"].tolist(),
        transforms,
        np.linalg.inv(transforms),
        strict=True,
    ):
        adjacency[first].append(Edge(first, second, correlation, transform))
        adjacency[second].append(Edge(second, first, correlation, inverse))

    trees = {}
    for root in root_order:
        if root in adjacency:
            trees[root] = _extract_spanning_tree(root, adjacency)
    return trees


def _extract_spanning_tree(root: int, adjacency: dict[int, list[Edge]]) -> list[Edge]:
    """Run Prim's algorithm from `root`, and remove each visited image from `adjacency`."""
    tree: list[Edge] = []
    heap: list[tuple[bool, float, int, int, Edge]] = []
    image_index = root
    while True:
        for edge in adjacency.pop(image_index):
            if edge.target in adjacency:
                heapq.heappush(heap, (not edge.is_exact, -edge.correlation, edge.target, edge.source, edge))
        while heap and heap[0][-1].target not in adjacency:
            heapq.heappop(heap)
        if not heap:
            return tree
        tree.append(heapq.heappop(heap)[-1])
        image_index = tree[-1].target


def find_longest_path(tree: Sequence[Edge]) -> TreePath:
    """Return the diameter of `tree`, in which exact edges have length 0."""
    root = tree[0].source
    to_root = {root: _IDENTITY}
    for edge in tree:
        to_root[edge.target] = to_root[edge.source] @ edge.transform
    # For each image, the depth and the index of its deepest descendant so far.
    deepest = {image_index: (0, image_index) for image_index in to_root}
    longest = (0, root, root)
    for edge in reversed(tree):
        depth, leaf = deepest[edge.target]
        if not edge.is_exact:
            depth += 1
        sibling_depth, sibling_leaf = deepest[edge.source]
        longest = max(longest, (depth + sibling_depth, leaf, sibling_leaf))
        deepest[edge.source] = max((sibling_depth, sibling_leaf), (depth, leaf))
    length, source, target = longest
    transform = np.asarray(np.linalg.pinv(to_root[source]) @ to_root[target], np.float32)
    return TreePath(length, source, target, transform)


def classify_edges(edges: Sequence[Edge], thumbnails: Thumbnails, image_sizes: Floats) -> list[Edit]:
    """Return the edit of each edge. `image_sizes` has the width and height of each image in pixels."""
    if not edges:
        return []
    pairs = np.array([(edge.source, edge.target) for edge in edges])
    edits = _infer_edits(pairs, np.array([edge.transform for edge in edges]), thumbnails, image_sizes)
    return [_NO_EDIT if edge.is_exact else edit for edge, edit in zip(edges, edits, strict=True)]


def _infer_edits(pairs: Codes, transforms: Floats, thumbnails: Thumbnails, image_sizes: Floats) -> list[Edit]:
    """Decompose the (pair_count, 3, 3) `transforms` of (source, target) `pairs` into named operations."""
    to_frame = build_box_transforms(thumbnails["box"][pairs])
    frame_transforms = to_frame[:, 0] @ transforms @ np.linalg.inv(to_frame[:, 1])
    content_overlaps, frame_overlaps = _compute_overlaps(transforms), _compute_overlaps(frame_transforms)
    # Margins and bars do not count, unless the frames overlap more, as when only the trimming differed.
    overlaps = np.maximum(content_overlaps, frame_overlaps)
    uses_content = content_overlaps > frame_overlaps
    area_ratios = np.abs(np.linalg.det(np.where(uses_content[:, None, None], transforms, frame_transforms)))
    frame_area_ratios = np.abs(np.linalg.det(frame_transforms))
    source_sizes, target_sizes = image_sizes[pairs[:, 0], :, None], image_sizes[pairs[:, 1], None, :]
    pixel_transforms = source_sizes * frame_transforms[:, :2, :2] / target_sizes

    is_mirrored, quarter_turns, is_tilted = _decompose_rotations(pixel_transforms)
    is_wider = area_ratios > 1 / _MIN_UNCROPPED_OVERLAP
    has_same_area = (area_ratios >= _MIN_UNCROPPED_OVERLAP) & ~is_wider
    is_uncropped = np.where(is_tilted, has_same_area, overlaps >= _MIN_UNCROPPED_OVERLAP)
    log_scales = np.log(np.linalg.norm(pixel_transforms, axis=1))
    is_stretched = np.ptp(log_scales, axis=1) > _MAX_LOG_SCALE
    has_other_margins = is_uncropped & ~is_tilted & (frame_overlaps < _MIN_UNCROPPED_OVERLAP)
    has_same_frame = is_uncropped & ~is_tilted & ~has_other_margins
    # The adjectives and nouns are stored in audit.json.
    masks_by_adjective = {
        "mirrored": is_mirrored,
        # A mirror and a half turn together are a vertical mirror.
        "turned": np.where(is_mirrored, quarter_turns % 2, quarter_turns % 4) != 0,
        "tilted": is_tilted,
        "stretched": is_stretched,
        "resized": ~is_stretched & (np.abs(log_scales).max(axis=1) > _MAX_LOG_SCALE),
        "padded": has_other_margins & (frame_area_ratios > 1),
        "trimmed": has_other_margins & (frame_area_ratios <= 1),
        "recoloured": has_same_frame & _has_color_change(thumbnails["colors"][pairs]),
    }
    nouns = np.select([is_uncropped, is_wider], ["copy", "wider view"], "crop").tolist()
    flags_by_pair = np.stack(list(masks_by_adjective.values()), axis=1).tolist()
    return [
        _make_edit(list(compress(masks_by_adjective, flags)), noun, overlap)
        for flags, noun, overlap in zip(flags_by_pair, nouns, overlaps.tolist(), strict=True)
    ]


def _make_edit(adjectives: list[str], noun: str, overlap: float) -> Edit:
    if not adjectives and noun == "copy":
        return Edit(DuplicateType.NEAR, "a near copy", round(overlap, 2))
    description = f"a {', '.join(adjectives)} {noun}" if adjectives else f"a {noun}"
    return Edit(DuplicateType.TRANSFORMED, description, round(overlap, 2))


def _compute_overlaps(transforms: Floats) -> Floats:
    """Return the area of the intersection of each pair's views, as a fraction of the larger view."""
    polygons = np.ascontiguousarray(_CORNERS @ transforms[:, :2].transpose(0, 2, 1), np.float32)
    areas = np.array(
        [cv2.intersectConvexConvex(polygon, _ENLARGED_FRAME)[0] for polygon in polygons], np.float32
    )
    return np.asarray(np.minimum(1, areas / _FRAME_AREA / np.maximum(1, np.abs(np.linalg.det(transforms)))))


def _decompose_rotations(matrices: Floats) -> tuple[Mask, Codes, Mask]:
    """For (count, 2, 2) `matrices`, return: is mirrored, nearest quarter turn count, is tilted from that."""
    is_mirrored = np.linalg.det(matrices) < 0
    (m00, m01), (m10, m11) = matrices.transpose(1, 2, 0)
    # The angle of the closest rotation (the polar decomposition), after undoing a horizontal mirror.
    signs = np.where(is_mirrored, -1, 1)
    degrees = np.degrees(np.arctan2(signs * m10 - m01, signs * m00 + m11))
    quarter_turns = np.rint(degrees / 90).astype(np.intp)
    return is_mirrored, quarter_turns, np.abs(degrees - 90 * quarter_turns) > _MAX_UPRIGHT_DEGREES


def _has_color_change(color_pairs: ColorMaps) -> Mask:
    """Compare the mean brightness and saturation of color maps of shape (pair_count, 2, height, width, 3)."""
    brightness = (color_pairs @ np.array(LUMA_WEIGHTS)).mean(axis=(2, 3))
    saturation = np.ptp(color_pairs, axis=4).mean(axis=(2, 3))
    return np.asarray(np.maximum(np.ptp(brightness, axis=1), np.ptp(saturation, axis=1)) >= _MIN_COLOR_CHANGE)


def group_rows_by_image(inventory: ImageIndex) -> dict[int, list[int]]:
    rows_by_image = defaultdict(list)
    for row, image_index in enumerate(inventory.image_by_row):
        if image_index != NO_IMAGE:
            rows_by_image[image_index].append(row)
    return rows_by_image


def make_link(row: int, source_row: int, edit: Edit, correlation: float) -> DuplicateLink:
    return DuplicateLink(
        row=row,
        source=source_row,
        closeness=edit.duplicate_type,
        relation=edit.description,
        match=round(correlation, 3),
        overlap=edit.overlap,
    )


def build_clusters(
    trees: Mapping[int, Sequence[Edge]],
    edit_by_target: Mapping[int, Edit],
    chain_roots: set[int],
    inventory: ImageIndex,
    labels: Sequence[str] | None,
) -> tuple[DuplicateCluster, ...]:
    """Convert `trees` of images to clusters of rows, largest first. Rows with equal bytes also form one."""
    rows_by_image = group_rows_by_image(inventory)
    repeated_roots = {
        image_index
        for image_index, rows in rows_by_image.items()
        if len(rows) > 1 and image_index not in edit_by_target
    }

    def iter_identical_links(image_index: int) -> Iterator[DuplicateLink]:
        first_row, *other_rows = rows_by_image[image_index]
        return (make_link(row, first_row, _NO_EDIT, 1.0) for row in other_rows)

    clusters: dict[str, DuplicateCluster] = {}
    for root in sorted(repeated_roots | trees.keys()):
        links = list(iter_identical_links(root))
        for edge in trees.get(root, ()):
            row, source_row = rows_by_image[edge.target][0], rows_by_image[edge.source][0]
            links.append(make_link(row, source_row, edit_by_target[edge.target], edge.correlation))
            links.extend(iter_identical_links(edge.target))
        rows = (rows_by_image[root][0], *(link.row for link in links))
        distinct_labels = sorted({labels[row] for row in rows} - {""}) if labels else []
        cluster_id = _generate_cluster_id(inventory.pictures[root].sha256, clusters)
        clusters[cluster_id] = DuplicateCluster(
            id=cluster_id,
            rows=rows,
            lineage=tuple(links),
            conflicting_labels=tuple(distinct_labels) if len(distinct_labels) > 1 else (),
            is_chain=root in chain_roots,
        )
    return tuple(sorted(clusters.values(), key=lambda cluster: (-len(cluster.rows), cluster.id)))


def _generate_cluster_id(root_digest: str, clusters: Mapping[str, DuplicateCluster]) -> str:
    """Return the shortest unused id from `root_digest`. It is stable when other members are added."""
    cluster_ids = (f"fam-{root_digest[:length]}" for length in count(_MIN_ID_DIGITS))
    return next(cluster_id for cluster_id in cluster_ids if cluster_id not in clusters)


def sort_identical_rows(
    duplicates: DuplicateResult, manifest: Manifest, inventory: ImageIndex
) -> DuplicateResult:
    """Permute the rows that have equal bytes, so that the result does not depend on the manifest's order.

    The row in the earliest split, and then the first by label and name, becomes the source of the others.
    """
    rows_by_image = defaultdict(list)
    for row in sorted(row for cluster in duplicates.families for row in cluster.rows):
        rows_by_image[inventory.image_by_row[row]].append(row)
    permutation = {
        old_row: new_row
        for rows in rows_by_image.values()
        for old_row, new_row in zip(rows, sorted(rows, key=manifest.get_sort_key), strict=True)
    }

    def map_link(link: DuplicateLink) -> DuplicateLink:
        row, source_row = permutation.get(link.row, link.row), permutation.get(link.source, link.source)
        return replace(link, row=row, source=source_row)

    def map_cluster(cluster: DuplicateCluster) -> DuplicateCluster:
        rows = tuple(permutation[row] for row in cluster.rows)
        return replace(cluster, rows=rows, lineage=tuple(map(map_link, cluster.lineage)))

    return replace(
        duplicates,
        families=tuple(map(map_cluster, duplicates.families)),
        possible_copies=tuple(map(map_link, duplicates.possible_copies)),
    )
