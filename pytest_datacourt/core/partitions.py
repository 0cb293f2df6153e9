"""Partitions (splits and folds), and the pairs of partitions that are compared for leakage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from pytest_datacourt.core.columns import convert_to_column
from pytest_datacourt.manifest.model import Manifest

RowIndices = NDArray[np.intp]
_Mask = NDArray[np.bool_]
Distances = NDArray[np.float64]
# Maps query rows and reference rows to the distance and the nearest reference row of each query.
NearestSearch = Callable[[RowIndices, RowIndices], tuple[Distances, RowIndices]]

NO_CODE = -1
_FOLD_PREFIX = "fold "
# Above this fold count, two searches for each bit of the fold code are fewer than one for each fold.
_MAX_FOLDS_SEARCHED_SINGLY = 16


class Partition(str):
    """A set of rows that is compared with another one: a `Split`, a `Fold` or a `FoldSet`.

    The subclass is the kind of partition. The string value is the text form, which fingerprints and
    audit.json store. msgspec encodes no subclass of str, so convert it with `str` for JSON.
    """

    __slots__ = ()


class Split(Partition):
    """One value of the split column, such as "test"."""

    __slots__ = ()


class Fold(Partition):
    """One cross-validation fold, such as "fold 3"."""

    __slots__ = ()

    @classmethod
    def from_name(cls, name: str | int) -> Self:
        return cls(format_fold(name))


class FoldSet(Partition):
    """Rows of several folds, such as the training rows of one fold."""

    __slots__ = ()


ALL_FOLDS = FoldSet("the folds")
OTHER_FOLDS = FoldSet("other folds")


class Folds(Struct, frozen=True):
    codes: RowIndices  # for each manifest row, an index into `partitions`, or NO_CODE
    partitions: Sequence[Fold]


class PartitionPair(Struct, frozen=True):
    """The rows that a model is evaluated on, and the reference rows that it may have been trained on.

    With `folds`, one pair stands for every fold against the others, so its size is independent of the
    fold count. `evaluated` and `reference` then hold the rows of all folds, and only rows in different
    folds are compared.
    """

    partition: Partition
    reference_partition: Partition
    evaluated: RowIndices
    reference: RowIndices
    folds: Folds | None = None

    @property
    def compares_folds(self) -> bool:
        return not isinstance(self.partition, Split)

    def get_partitions(self, rows: RowIndices) -> list[Partition]:
        """Return the split or fold of each of the evaluated `rows`."""
        if self.folds is None:
            return [self.partition] * len(rows)
        return list(map(self.folds.partitions.__getitem__, self.folds.codes[rows].tolist()))

    def count_rows_by_partition(self) -> dict[Partition, int]:
        """Return the number of evaluated rows in each split or fold."""
        if self.folds is None:
            return {self.partition: len(self.evaluated)}
        codes, counts = np.unique(self.folds.codes[self.evaluated], return_counts=True)
        return dict(zip(map(self.folds.partitions.__getitem__, codes.tolist()), counts.tolist(), strict=True))

    def select_rows(self, mask: _Mask) -> Self | None:
        """Restrict both partitions to `mask`. Return None if no two rows are left to compare."""
        evaluated, reference = self.evaluated[mask[self.evaluated]], self.reference[mask[self.reference]]
        if not len(evaluated) or not len(reference):
            return None
        if self.folds is not None and np.ptp(self.folds.codes[reference]) == 0:
            return None
        return replace(self, evaluated=evaluated, reference=reference)

    def match_pairs(self, rows: RowIndices, partners: RowIndices) -> _Mask:
        """Return a mask of the row pairs `(rows[i], partners[i])` that are compared."""
        mask: _Mask = np.isin(rows, self.evaluated) & np.isin(partners, self.reference)
        if self.folds is not None:
            mask &= self.folds.codes[rows] != self.folds.codes[partners]
        return mask

    def match_shared_codes(self, codes: RowIndices) -> _Mask:
        """Return a mask over `evaluated`: the row's code also occurs in a row that it is compared with."""
        reference_codes = codes[self.reference]
        if self.folds is not None:
            # A code spans folds if one of its rows is outside an arbitrary fold of that code.
            fold_codes = self.folds.codes[self.reference]
            any_fold_by_code = np.empty(codes.max() + 2, np.intp)  # NO_CODE indexes the last entry
            any_fold_by_code[reference_codes] = fold_codes
            reference_codes = reference_codes[any_fold_by_code[reference_codes] != fold_codes]
        evaluated_codes = codes[self.evaluated]
        mask: _Mask = (evaluated_codes != NO_CODE) & np.isin(evaluated_codes, reference_codes, kind="table")
        return mask

    def find_nearest(self, search: NearestSearch) -> tuple[Distances, RowIndices]:
        """Return, for each row of `evaluated`, the distance to the nearest compared row, and that row."""
        distances = np.full(self.evaluated.max(initial=0) + 1, np.inf)
        partners = np.full(len(distances), NO_CODE)
        for queries, reference in self.iter_searches():
            new_distances, new_partners = search(queries, reference)
            is_nearer = new_distances < distances[queries]
            distances[queries[is_nearer]] = new_distances[is_nearer]
            partners[queries[is_nearer]] = new_partners[is_nearer]
        return distances[self.evaluated], partners[self.evaluated]

    def iter_searches(self) -> Iterator[tuple[RowIndices, RowIndices]]:
        """Yield non-empty (query rows, reference rows) that together cover exactly the compared rows."""
        for queries, reference in self._iter_bipartitions():
            if len(queries) and len(reference):
                yield queries, reference

    def _iter_bipartitions(self) -> Iterator[tuple[RowIndices, RowIndices]]:
        if self.folds is None:
            yield self.evaluated, self.reference
            return
        query_folds, reference_folds = self.folds.codes[self.evaluated], self.folds.codes[self.reference]
        fold_count = len(self.folds.partitions)
        if fold_count <= _MAX_FOLDS_SEARCHED_SINGLY:
            for fold in range(fold_count):
                yield self.evaluated[query_folds == fold], self.reference[reference_folds != fold]
            return
        # Two different fold codes differ in at least one bit.
        for shift in range((fold_count - 1).bit_length()):
            query_bits, reference_bits = (query_folds >> shift) & 1, (reference_folds >> shift) & 1
            for bit in (0, 1):
                yield self.evaluated[query_bits == bit], self.reference[reference_bits != bit]


def format_fold(name: str | int) -> str:
    """Return the text form of the fold `name`, such as "fold 3"."""
    return f"{_FOLD_PREFIX}{name}"


def parse_fold(text: str) -> str | None:
    """Return the name in the stored text form of a fold, or None if `text` is not one."""
    return text.removeprefix(_FOLD_PREFIX) if text.startswith(_FOLD_PREFIX) else None


def encode_values(values: Sequence[str]) -> tuple[RowIndices, list[str]]:
    """Return a code for each value, and the distinct values in order of appearance. "" gets NO_CODE."""
    column = convert_to_column(values)
    is_first = column.first_rows == np.arange(len(column))
    if "" in column.distinct:
        is_first[column.index("")] = False
    codes = np.where(is_first, is_first.cumsum() - 1, NO_CODE)
    return codes[column.first_rows], list(map(column.__getitem__, np.flatnonzero(is_first).tolist()))


def encode_folds(cells: Sequence[str]) -> Folds:
    """Number the folds in natural order, which is independent of the row order."""
    codes, names = encode_values(cells)
    order = sorted(range(len(names)), key=lambda code: (len(names[code]), names[code]))
    ranks = np.append(np.argsort(order), NO_CODE).astype(np.intp)
    return Folds(ranks[codes], [Fold.from_name(names[code]) for code in order])


def build_partition_pairs(manifest: Manifest) -> list[PartitionPair]:
    """Pair each split of `manifest` with every earlier split, and each fold with the other folds."""
    codes, names = encode_values(manifest.splits or ())
    code_by_split = {name: code for code, name in enumerate(names)}
    partition_pairs = build_split_pairs(
        {split: np.flatnonzero(codes == code_by_split.get(split)) for split in manifest.split_order}
    )
    folds = encode_folds(manifest.folds or ())
    if len(folds.partitions) > 1:
        partition_pairs.append(build_fold_pair(folds))
    return partition_pairs


def build_split_pairs(rows_by_split: Mapping[str, RowIndices]) -> list[PartitionPair]:
    """Pair each split with every split that precedes it in `rows_by_split`."""
    splits = list(map(Split, rows_by_split))
    return [
        PartitionPair(split, earlier_split, rows_by_split[split], rows_by_split[earlier_split])
        for index, split in enumerate(splits)
        for earlier_split in splits[:index]
    ]


def build_fold_pair(folds: Folds) -> PartitionPair:
    """Return the one pair that compares each of `folds` with the others."""
    rows = np.flatnonzero(folds.codes != NO_CODE)
    return PartitionPair(ALL_FOLDS, OTHER_FOLDS, rows[folds.codes[rows].argsort(kind="stable")], rows, folds)


def select_pair_rows(partition_pairs: Sequence[PartitionPair], mask: _Mask) -> list[PartitionPair]:
    """Restrict each pair to the rows in `mask`, and drop the pairs that have no rows left to compare."""
    selected_pairs = (pair.select_rows(mask) for pair in partition_pairs)
    return [pair for pair in selected_pairs if pair is not None]
