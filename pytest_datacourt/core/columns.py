"""A text column that caches its distinct values and repeats, so that several stages share one search."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

# A dict with more keys than this no longer fits the CPU cache, and sorting the hashes is faster.
_MAX_DICT_SIZE = 20_000


class Column(list[str]):
    """The cells of one column. It must not be modified after a cached property has been read."""

    @cached_property
    def distinct(self) -> frozenset[str]:
        return frozenset(self)

    @cached_property
    def has_repeats(self) -> bool:
        # If all values differ, as paths normally do, sorted hashes prove it at a third of the cost of a set.
        hashes = np.sort(self._compute_hashes())
        return bool((hashes[1:] == hashes[:-1]).any()) and len(self.distinct) < len(self)

    @cached_property
    def first_rows(self) -> NDArray[np.intp]:
        """For each row, the index of the first row with the same value."""
        if len(self.distinct) > _MAX_DICT_SIZE:
            unique_hashes, hash_codes = np.unique(self._compute_hashes(), return_inverse=True)
            if len(unique_hashes) == len(self.distinct):  # there is no hash collision
                first_row_by_code = np.full(len(unique_hashes), len(self), np.intp)
                np.minimum.at(first_row_by_code, hash_codes, np.arange(len(self)))
                return first_row_by_code[hash_codes]
        first_row_by_value: dict[str, int] = {}
        return np.fromiter(map(first_row_by_value.setdefault, self, count()), np.intp, len(self))

    def _compute_hashes(self) -> NDArray[np.intp]:
        return np.fromiter(map(hash, self), np.intp, len(self))


def convert_to_column(cells: Sequence[str]) -> Column:
    return cells if isinstance(cells, Column) else Column(cells)


def get_distinct_values(cells: Sequence[str]) -> frozenset[str]:
    return convert_to_column(cells).distinct
