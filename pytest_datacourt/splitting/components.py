"""The units that a split assigns: connected components under the relations that constrain it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from zlib import crc32

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from pytest_datacourt.checks.capture.holdout import apply_rule_gaps
from pytest_datacourt.checks.capture.model import HoldoutSettings
from pytest_datacourt.checks.leakage.completeness import check_columns_before_splitting
from pytest_datacourt.checks.leakage.model import Route
from pytest_datacourt.checks.leakage.relations import (
    KeyRelation,
    Relation,
    build_distance_relations,
    build_relations,
    build_transitive_relation,
    find_components,
)
from pytest_datacourt.checks.population import encode_categorical
from pytest_datacourt.core.audit import StageResults
from pytest_datacourt.core.findings import get_result_or_none
from pytest_datacourt.core.names import match_column
from pytest_datacourt.core.partitions import PartitionPair, RowIndices, encode_values
from pytest_datacourt.core.rules import Query, Rule, Severity
from pytest_datacourt.manifest.groups import get_column_ids
from pytest_datacourt.manifest.model import TEST, Manifest, Task
from pytest_datacourt.ml.arrays import Codes

UNLABELED = 0  # the class code of a row without a label or target
_TARGET_BIN_COUNT = 5  # a numeric target is stratified by this many quantile bins

# Maps partition pairs to the similar rows across them, an array of shape (pair_count, 2).
SuspectSearch = Callable[[Sequence[PartitionPair]], RowIndices]


class Stratification(Struct, frozen=True):
    """The per-row inputs of a stratified assignment. None of them depends on the row order."""

    classes: Codes
    class_names: Sequence[str]  # by class code; empty for a numeric target
    hashes: NDArray[np.uint64]  # of the file locations
    requires_training_rows: bool  # whether each evaluated class needs rows in the training split


class Components(Struct, frozen=True, kw_only=True):
    """The sets of rows that are assigned as a whole. A hash of their file locations numbers them."""

    component_by_row: Codes  # the component of each of the rows that were given to `build_components`
    sizes: Codes
    strata: Codes  # for each component, the class of which it holds the largest fraction
    # The component-by-class table of row counts, in sparse coordinate (COO) format.
    cell_components: Codes
    cell_classes: Codes
    cell_counts: Codes

    def __len__(self) -> int:
        return len(self.sizes)


def build_leakage_relations(results: StageResults) -> tuple[Relation, ...]:
    """Return the non-empty relations of the leakage count.

    Raise InputError if an automatic group column may hold categories.
    """
    check_columns_before_splitting(results.manifest, results.settings)
    duplicates = get_result_or_none(results.duplicates)
    families = duplicates.families if duplicates else ()
    captures = get_result_or_none(results.captures)
    relations = build_relations(results.manifest, families, captures, results.settings.holdout)
    return tuple(relation for relation in relations if not relation.is_empty)


def build_stratification(manifest: Manifest) -> Stratification:
    classes, class_names = _encode_classes(manifest)
    locations = "\0".join(manifest.locations).encode(errors="backslashreplace").split(b"\0")
    hashes = _mix_bits(np.fromiter(map(crc32, locations), np.uint64, len(manifest)))
    return Stratification(classes, class_names, hashes, manifest.task is Task.CLASSIFICATION)


def build_components(
    relations: Sequence[Relation], rows: RowIndices, stratification: Stratification, seed: int
) -> Components:
    """Return the connected components of `rows`, in a pseudorandom order that `seed` selects."""
    labels = find_components(relations, rows)
    hashes = np.full(labels.max() + 1, seed % 2**64, np.uint64)
    np.add.at(hashes, labels, stratification.hashes[rows])
    component_by_label = np.empty(len(hashes), np.intp)
    component_by_label[_mix_bits(hashes).argsort()] = np.arange(len(hashes))
    component_by_row = component_by_label[labels]

    classes = stratification.classes[rows]
    class_sizes = np.bincount(classes)
    cell_components, cell_classes, cell_counts = count_pairs(component_by_row, classes, len(class_sizes))
    return Components(
        component_by_row=component_by_row,
        sizes=np.bincount(component_by_row),
        strata=cell_classes[argmax_by_group(cell_components, cell_counts / class_sizes[cell_classes])],
        cell_components=cell_components,
        cell_classes=cell_classes,
        cell_counts=cell_counts,
    )


def count_pairs(first: Codes, second: Codes, second_count: int) -> tuple[Codes, Codes, Codes]:
    """Return the sparse contingency table of two code arrays: first codes, second codes and counts.

    The codes in `second` are below `second_count`. The cells are sorted by first code, then second code.
    """
    keys, counts = np.unique(first * second_count + second, return_counts=True)
    first_codes, second_codes = np.divmod(keys, second_count)
    return first_codes, second_codes, counts


def argmax_by_group(groups: Codes, scores: NDArray[np.float64]) -> Codes:
    """Return the first index of the highest score of each code that occurs in `groups`, by ascending code."""
    max_scores = np.full(groups.max(initial=0) + 1, -np.inf)
    np.maximum.at(max_scores, groups, scores)
    max_indices = np.flatnonzero(scores == max_scores[groups])
    first_indices = np.full(len(max_scores), len(groups))
    np.minimum.at(first_indices, groups[max_indices], max_indices)
    return first_indices[first_indices < len(groups)]


def _encode_classes(manifest: Manifest) -> tuple[Codes, Sequence[str]]:
    no_classes = np.full(len(manifest), UNLABELED, np.intp)
    if manifest.targets is not None:
        targets = np.array(manifest.targets, np.float64)
        is_known = ~np.isnan(targets)
        if not is_known.any():
            return no_classes, ()
        bin_edges = np.quantile(targets[is_known], np.arange(1, _TARGET_BIN_COUNT) / _TARGET_BIN_COUNT)
        return np.where(is_known, np.digitize(targets, bin_edges) + 1, UNLABELED), ()
    if manifest.labels is None:
        return no_classes, ()
    labels = manifest.labels
    if manifest.classes is not None:  # a row with several classes counts as its rarest class
        counts = Counter(name for names in manifest.classes for name in names)
        labels = [min(names, key=lambda name: (counts[name], name), default="") for names in manifest.classes]
    categorical = encode_categorical(labels)
    return categorical.codes + 1, ("", *categorical.names)


def _mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the SplitMix64 finalizer. The CRC-32 values of sequentially numbered names are correlated."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))


class SplitConstraints(Struct, frozen=True, kw_only=True):
    relations: tuple[Relation, ...]
    # These apply only between the splits that their query covers.
    scoped_relations: tuple[tuple[Relation, Query], ...] = ()
    # For each rule that requires later splits to follow earlier ones: the row times, and its query.
    temporal_orders: tuple[tuple[NDArray[np.float64], Query], ...] = ()
    # Suspects depend on the partitions, so each new assignment is searched again.
    find_suspects: SuspectSearch | None = None


def build_constraints(results: StageResults, rules: Sequence[Rule]) -> SplitConstraints:
    """Return the constraints of the leakage count, the holdout columns and the error-level `rules`."""
    error_rules = [rule for rule in rules if rule.severity is Severity.ERROR]
    rule_relations = list(_iter_rule_relations(results, error_rules))
    captures = get_result_or_none(results.captures)
    times = captures.coarse_times if captures else None
    return SplitConstraints(
        relations=(
            *build_leakage_relations(results),
            *(relation for relation, query in rule_relations if not query.splits),
        ),
        scoped_relations=tuple((relation, query) for relation, query in rule_relations if query.splits),
        temporal_orders=tuple(
            (np.array(times, np.float64), rule.query)
            for rule in error_rules
            if rule.metric == "eval_before_train_samples" and times is not None
        ),
    )


def add_suspect_constraints(
    constraints: SplitConstraints, results: StageResults, descriptors: NDArray[np.float16] | None
) -> SplitConstraints:
    """Also keep together the rows that would be suspects: same scene, possible copy or same burst.

    `descriptors` has one row for each image of `results`, or is None if no images were compared.
    """
    duplicates, inventory = get_result_or_none(results.duplicates), get_result_or_none(results.inventory)
    manifest, settings = results.manifest, results.settings
    pairs: RowIndices = np.empty((0, 2), np.intp)
    if duplicates and inventory and descriptors is not None:
        # Imported here, so that the manifest profile loads no imaging library.
        from pytest_datacourt.checks.leakage.suspects import find_relaxed_scene_pairs, find_similar_images

        image_by_row, families = inventory.image_by_row, duplicates.families

        def find_suspects(partition_pairs: Sequence[PartitionPair]) -> RowIndices:
            lookalikes = get_result_or_none(
                find_similar_images(
                    descriptors, image_by_row, partition_pairs, families, manifest.labels, settings.suspects
                )
            )
            matches = lookalikes.matches if lookalikes else ()
            return np.array([(match.row, match.partner) for match in matches], np.intp)

        possible_copies = np.array([(edge.row, edge.source) for edge in duplicates.possible_copies], np.intp)
        scene_pairs = find_relaxed_scene_pairs(descriptors, image_by_row, settings.suspects)
        pairs = np.concatenate([scene_pairs, possible_copies.reshape(-1, 2)])
        constraints = replace(constraints, find_suspects=find_suspects)
    bursts = HoldoutSettings(gap_seconds=settings.holdout.burst_seconds)
    relations = (
        build_suspect_relation(len(manifest), pairs),
        *build_distance_relations(get_result_or_none(results.captures), bursts),
    )
    return replace(constraints, relations=(*constraints.relations, *relations))


def build_suspect_relation(row_count: int, pairs: RowIndices) -> Relation:
    return build_transitive_relation(Route.LOOKALIKE, "suspects", row_count, pairs)


def _iter_rule_relations(results: StageResults, rules: Sequence[Rule]) -> Iterator[tuple[Relation, Query]]:
    """Yield the relations that are not part of the leakage count, each with the splits that it applies to."""
    for column in results.settings.holdout.columns:
        if relation := _build_column_relation(results, column):
            yield relation, Query(splits=(TEST,))
    for rule in rules:
        if rule.metric == "groups_across_splits" and rule.query.column:
            if relation := _build_column_relation(results, rule.query.column):
                yield relation, rule.query
        elif rule.query.splits:  # a gap between all splits is already part of the count
            gaps = apply_rule_gaps(HoldoutSettings(), [replace(rule, query=Query())])
            for relation in build_distance_relations(get_result_or_none(results.captures), gaps):
                if not relation.is_empty:
                    yield relation, rule.query


def _build_column_relation(results: StageResults, name: str) -> Relation | None:
    """Return None if no column matches `name`, or if it is a group column, which has a relation already."""
    manifest = results.manifest
    column = match_column(name, manifest.table)
    if column is None or column in manifest.groups:
        return None
    return KeyRelation(
        Route.GROUP, column, *encode_values(get_column_ids(manifest, column, results.settings))
    )
