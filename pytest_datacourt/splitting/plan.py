"""Planning the changes to a manifest's split and fold columns, from the options and the constraints."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.checks.leakage.metrics import is_pair_covered
from pytest_datacourt.checks.leakage.relations import Relation
from pytest_datacourt.core.audit import StageResults
from pytest_datacourt.core.columns import get_distinct_values
from pytest_datacourt.core.partitions import (
    NO_CODE,
    Fold,
    Folds,
    PartitionPair,
    RowIndices,
    build_fold_pair,
    build_split_pairs,
    encode_values,
)
from pytest_datacourt.core.rules import Query, Rule
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.columns import match_split
from pytest_datacourt.manifest.model import TEST, TRAIN, VALIDATION, Manifest
from pytest_datacourt.ml.arrays import Codes, Mask
from pytest_datacourt.splitting.assign import (
    TRAIN_INDEX,
    Numbers,
    assign_by_time,
    assign_components,
    find_undersized_partitions,
    match_related_rows,
    repair_assignment,
    select_rows_to_drop,
)
from pytest_datacourt.splitting.components import (
    UNLABELED,
    Components,
    SplitConstraints,
    Stratification,
    build_components,
    build_constraints,
    build_stratification,
    build_suspect_relation,
)
from pytest_datacourt.splitting.model import LargestComponent, PartitionChanges, SplitOptions, SplitPlan

_DEFAULT_SPLITS = {2: (TRAIN, TEST), 3: (TRAIN, VALIDATION, TEST)}
# Each round adds the relations that the previous one violated. The audit of the output checks the result.
_MAX_ROUNDS = 40
# A repair makes a pass over all rows for each fold that it changes, which is too slow for a hint.
_MAX_FOLDS_FOR_REPAIR_ESTIMATE = 100


class _PartitionSpec(Struct, frozen=True, kw_only=True):
    """A split column or a fold column that is to be created or repaired."""

    names: tuple[str, ...]
    is_folds: bool
    initial_codes: Codes  # for each manifest row, an index into `names`, or NO_CODE
    rows: RowIndices  # the rows that may be assigned; any other row keeps its initial code
    fractions: Numbers | None = None  # the target fractions of `rows` for new partitions; None for a repair
    freezes_last: bool = False  # the last partition neither gains nor loses rows

    def build_pairs(self, codes: Codes) -> list[PartitionPair]:
        """Return the partition pairs that the column would have with `codes`."""
        if self.is_folds:
            return [build_fold_pair(Folds(codes, list(map(Fold.from_name, self.names))))]
        return build_split_pairs(
            {name: np.flatnonzero(codes == code) for code, name in enumerate(self.names)}
        )


class _Assignment(Struct, frozen=True):
    codes: Codes  # for each manifest row, an index into the names of the spec, or NO_CODE
    relations: Sequence[Relation]
    rows: RowIndices  # the rows that form `components`
    components: Components | None  # None if `rows` is empty


def plan_split(results: StageResults, constraints: SplitConstraints, options: SplitOptions) -> SplitPlan:
    """Plan new or repaired splits, then folds. Raise DatacourtError if `options` do not fit the manifest."""
    manifest = results.manifest
    if options.freeze_test and (len(manifest.split_order) < 2 or manifest.split_order[-1] != TEST):
        raise InputError(
            "has no test set to freeze: that must be the last of two or more splits", manifest.name
        )
    stratification = build_stratification(manifest)
    column_changes: list[PartitionChanges] = []
    is_dropped = np.zeros(len(manifest), bool)

    def plan_column(spec: _PartitionSpec, manifest_codes: Codes, *, drop: bool) -> Codes:
        assignment = _solve_constraints(spec, constraints, stratification, replace(options, drop=drop))
        column_changes.append(
            _summarize_changes(spec, manifest_codes, assignment, stratification, options.tolerance)
        )
        if drop:
            is_dropped[spec.rows] |= assignment.codes[spec.rows] == NO_CODE
        return assignment.codes

    splits = _build_current_spec(manifest, manifest.splits, manifest.split_order, is_folds=False)
    split_codes = splits.initial_codes
    if not options.repair and not options.folds:
        spec = _build_new_split_spec(manifest, results.settings.splits, options)
        plan_column(spec, spec.initial_codes, drop=options.drop)
    elif options.repair and len(splits.names) > 1:
        spec = _freeze_last_partition(splits) if options.freeze_test else splits
        split_codes = plan_column(spec, splits.initial_codes, drop=options.drop)

    fold_names = sorted(get_distinct_values(manifest.folds or ()) - {""}, key=lambda name: (len(name), name))
    if options.folds:
        spec = _build_new_fold_spec(manifest, _select_rows_to_fold(splits.names, split_codes), options.folds)
        plan_column(spec, spec.initial_codes, drop=False)
    elif options.repair and len(fold_names) > 1:
        folds = _build_current_spec(manifest, manifest.folds, fold_names, is_folds=True)
        spec = _apply_split_changes(folds, splits.initial_codes, split_codes, is_dropped)
        # A frozen test set may be in the folds too, and must lose no row there.
        plan_column(spec, folds.initial_codes, drop=options.drop and not options.freeze_test)
    if not column_changes:
        raise InputError(
            "has no evaluation split or folds to repair. Leave out --repair to make some.", manifest.name
        )
    relations = (*constraints.relations, *(relation for relation, _ in constraints.scoped_relations))
    return SplitPlan(
        columns=tuple(column_changes),
        dropped_rows=frozenset(np.flatnonzero(is_dropped).tolist()),
        relation_names=tuple(dict.fromkeys(relation.name for relation in relations)),
    )


def count_rows_to_move(results: StageResults, rules: Sequence[Rule]) -> int | None:
    """Return the number of rows that `--repair` would change.

    Return None if it would leave a partition empty, or if there are too many folds for a fast estimate.
    """
    if len(get_distinct_values(results.manifest.folds or ())) > _MAX_FOLDS_FOR_REPAIR_ESTIMATE:
        return None
    plan = plan_split(results, build_constraints(results, rules), SplitOptions(repair=True))
    return None if any(column.empty_partitions for column in plan.columns) else plan.repaired_row_count


def find_largest_component(
    components: Components, rows: RowIndices, relations: Sequence[Relation]
) -> LargestComponent:
    """Describe the largest of `components`, which `relations` formed from `rows`."""
    component_rows = rows[components.component_by_row == components.sizes.argmax()]

    def relates_any_rows(relation: Relation) -> bool:
        labels = relation.label_rows(component_rows)
        return bool(np.bincount(labels[labels != NO_CODE]).max(initial=0) > 1)

    return LargestComponent(
        row_count=len(component_rows),
        total_row_count=len(rows),
        example_row=int(component_rows[0]),
        relation_names=tuple(
            dict.fromkeys(relation.name for relation in filter(relates_any_rows, relations))
        ),
        component_count=len(components),
    )


def _build_current_spec(
    manifest: Manifest, cells: Sequence[str] | None, names: Iterable[str], *, is_folds: bool
) -> _PartitionSpec:
    """Return the spec of the column `cells`. A row whose value is not among `names` is not assigned."""
    index_by_name = {name: index for index, name in enumerate(names)}
    codes, values = encode_values(cells) if cells else (np.full(len(manifest), NO_CODE), [])
    # NO_CODE indexes the last entry.
    initial_codes = np.array([*(index_by_name.get(value, NO_CODE) for value in values), NO_CODE])[codes]
    return _PartitionSpec(
        names=tuple(index_by_name),
        is_folds=is_folds,
        initial_codes=initial_codes,
        rows=np.flatnonzero(initial_codes != NO_CODE),
    )


def _freeze_last_partition(spec: _PartitionSpec) -> _PartitionSpec:
    rows = spec.rows[spec.initial_codes[spec.rows] < len(spec.names) - 1]
    return replace(spec, rows=rows, freezes_last=True)


def _build_new_split_spec(
    manifest: Manifest, declared_splits: Sequence[str], options: SplitOptions
) -> _PartitionSpec:
    ratio_count = len(options.ratios)
    names = [match_split(name) or name for name in declared_splits] or _DEFAULT_SPLITS.get(ratio_count, ())
    if len(names) != ratio_count:
        hint = "give 2 or 3, or declare `splits`"
        if declared_splits:
            hint = f"the settings declare {len(names)} splits"
        raise DatacourtError(f"--ratios has {ratio_count} parts, but {hint}")
    ratio_by_split = {name: ratio for name, ratio in zip(names, options.ratios, strict=True) if ratio}
    spec = _build_current_spec(manifest, manifest.splits, ratio_by_split, is_folds=False)
    spec = replace(spec, rows=np.arange(len(manifest)))
    ratios = np.array(list(ratio_by_split.values()))
    if options.freeze_test:
        if spec.names[-1] != TEST:
            raise DatacourtError("with --freeze-test, the test set's ratio cannot be 0")
        ratios, spec = ratios[:-1], _freeze_last_partition(spec)
    return replace(spec, fractions=ratios / ratios.sum())


def _select_rows_to_fold(split_names: Sequence[str], split_codes: Codes) -> RowIndices:
    """Return all rows, except those in no split and those in the test set, on which nothing is tuned."""
    if not split_names:
        return np.arange(len(split_codes))
    test_codes = [code for code, name in enumerate(split_names) if code != TRAIN_INDEX and name == TEST]
    return np.flatnonzero(~np.isin(split_codes, [NO_CODE, *test_codes]))


def _build_new_fold_spec(manifest: Manifest, rows: RowIndices, fold_count: int) -> _PartitionSpec:
    if fold_count > len(rows):
        raise InputError(f"has {len(rows):,} rows to fold, too few for {fold_count:,} folds", manifest.name)
    return _PartitionSpec(
        names=tuple(map(str, range(fold_count))),
        is_folds=True,
        initial_codes=np.full(len(manifest), NO_CODE),
        rows=rows,
        fractions=np.full(fold_count, 1 / fold_count),
    )


def _apply_split_changes(
    folds: _PartitionSpec, old_split_codes: Codes, new_split_codes: Codes, is_dropped: Mask
) -> _PartitionSpec:
    """Update the rows of `folds`: a row that changed its split has a fold if its new split has folds."""
    is_in_folded_split = np.isin(new_split_codes, old_split_codes[folds.rows])
    had_fold_or_moved = (folds.initial_codes != NO_CODE) | (old_split_codes != new_split_codes)
    needs_fold = is_in_folded_split & had_fold_or_moved & ~is_dropped
    initial_codes = np.where(needs_fold, folds.initial_codes, NO_CODE)
    return replace(folds, initial_codes=initial_codes, rows=np.flatnonzero(needs_fold))


def _solve_constraints(
    spec: _PartitionSpec, constraints: SplitConstraints, stratification: Stratification, options: SplitOptions
) -> _Assignment:
    """Assign the rows by lazy constraint generation: add violated relations and assign again."""
    relations = list(constraints.relations)
    if spec.fractions is not None and not spec.is_folds:
        relations += [relation for relation, _ in constraints.scoped_relations]
    for _ in range(_MAX_ROUNDS):
        assignment = _assign_rows(spec, tuple(relations), constraints, stratification, options)
        violated_relations = list(_iter_violated_relations(spec, assignment.codes, constraints))
        if not violated_relations:
            break
        relations += violated_relations
    return assignment


def _assign_rows(
    spec: _PartitionSpec,
    relations: Sequence[Relation],
    constraints: SplitConstraints,
    stratification: Stratification,
    options: SplitOptions,
) -> _Assignment:
    codes, rows, partition_count = spec.initial_codes.copy(), spec.rows, len(spec.names)
    if spec.freezes_last:
        partition_count -= 1
        is_related = match_related_rows(relations, rows, np.flatnonzero(codes == partition_count))
        codes[rows[is_related]] = NO_CODE
        rows = rows[~is_related]
    if not len(rows):
        return _Assignment(codes, relations, rows, None)

    components = build_components(relations, rows, stratification, options.seed)
    train_all_classes = stratification.requires_training_rows and not spec.is_folds
    if spec.fractions is not None:
        partitions = assign_components(components, spec.fractions, train_all_classes=train_all_classes)
    elif options.drop:
        codes[rows[select_rows_to_drop(relations, rows, components, codes[rows])]] = NO_CODE
        return _Assignment(codes, relations, rows, components)
    else:
        partitions = repair_assignment(
            components, codes[rows], partition_count, options.tolerance, train_all_classes=train_all_classes
        )
    codes[rows] = partitions[components.component_by_row]
    if not spec.is_folds:
        for times, query in constraints.temporal_orders:
            if not np.isnan(times[rows]).all() and _is_out_of_order(spec.build_pairs(codes), times, query):
                ordered_partitions = assign_by_time(components, times[rows], partitions, partition_count)
                codes[rows] = ordered_partitions[components.component_by_row]
    return _Assignment(codes, relations, rows, components)


def _is_out_of_order(partition_pairs: Sequence[PartitionPair], times: Numbers, query: Query) -> bool:
    return any(
        (times[pair.evaluated] <= np.fmax.reduce(times[pair.reference], initial=-np.inf)).any()
        for pair in partition_pairs
        if is_pair_covered(query, pair.partition, pair.reference_partition)
    )


def _iter_violated_relations(
    spec: _PartitionSpec, codes: Codes, constraints: SplitConstraints
) -> Iterator[Relation]:
    """Yield only those parts of the scoped and suspect relations that cross, which keeps a repair small."""
    if not spec.is_folds:
        for relation, query in constraints.scoped_relations:
            crossing_rows = [
                pair.evaluated[relation.match_rows(pair.evaluated, pair.reference)]
                for pair in spec.build_pairs(codes)
                if is_pair_covered(query, pair.partition, pair.reference_partition)
            ]
            if any(map(len, crossing_rows)):
                labels = relation.label_rows(np.arange(len(codes)))
                yield relation.select_rows(np.isin(labels, labels[np.concatenate(crossing_rows)]))
    if constraints.find_suspects:
        suspect_pairs = constraints.find_suspects(spec.build_pairs(codes))
        if len(suspect_pairs):
            yield build_suspect_relation(len(codes), suspect_pairs)


def _summarize_changes(
    spec: _PartitionSpec,
    manifest_codes: Codes,
    assignment: _Assignment,
    stratification: Stratification,
    tolerance: float,
) -> PartitionChanges:
    """`manifest_codes` holds the partition of each row in the input manifest."""

    def count_rows(codes: Codes) -> Codes:
        return np.bincount(codes + 1, minlength=len(spec.names) + 1)[1:]  # skips NO_CODE

    codes, is_new = assignment.codes, spec.fractions is not None
    sizes, target_sizes = count_rows(codes), count_rows(manifest_codes).astype(float)
    if spec.fractions is not None:
        target_sizes[: len(spec.fractions)] = spec.fractions * len(assignment.rows)
    changed_rows = np.flatnonzero((codes != manifest_codes) | is_new)
    new_names = map((*spec.names, "").__getitem__, codes[changed_rows].tolist())  # NO_CODE indexes ""
    undersized_indices = find_undersized_partitions(sizes.astype(float), target_sizes, tolerance)
    largest_component = None
    if assignment.components:
        largest_component = find_largest_component(
            assignment.components, assignment.rows, assignment.relations
        )
    return PartitionChanges(
        is_folds=spec.is_folds,
        is_new=is_new,
        changes=dict(zip(changed_rows.tolist(), new_names, strict=True)),
        unassigned_count=int(np.count_nonzero(codes[spec.rows] == NO_CODE)),
        target_sizes=dict(zip(spec.names, target_sizes.tolist(), strict=True)),
        sizes=dict(zip(spec.names, sizes.tolist(), strict=True)),
        undersized_partitions=tuple(spec.names[index] for index in undersized_indices),
        untrained_classes=() if spec.is_folds else _find_untrained_classes(codes, stratification),
        largest_component=largest_component,
    )


def _find_untrained_classes(split_codes: Codes, stratification: Stratification) -> tuple[str, ...]:
    if not stratification.requires_training_rows:
        return ()
    class_names = stratification.class_names
    is_trained, is_evaluated = (
        np.bincount(stratification.classes[mask], minlength=len(class_names)) > 0
        for mask in (split_codes == TRAIN_INDEX, split_codes > TRAIN_INDEX)
    )
    class_codes = np.flatnonzero(is_evaluated & ~is_trained).tolist()
    return tuple(class_names[code] for code in class_codes if code != UNLABELED)
