"""The encoded group column, and the checks that need only its ids and the other manifest cells.

Each `check_*` function returns one finding for the column, or None if the column passes.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from heapq import nsmallest

import numpy as np
from msgspec import Struct

from pytest_datacourt.checks.capture.resolve import get_file_name
from pytest_datacourt.checks.groups.model import (
    MAX_EXAMPLES,
    MAX_ROWS_PER_EXAMPLE,
    GroupExample,
    GroupFinding,
    GroupIssueType,
    GroupSettings,
)
from pytest_datacourt.core.partitions import NO_CODE, RowIndices, encode_values
from pytest_datacourt.manifest.columns import split_words
from pytest_datacourt.manifest.groups import is_column_listed, is_source_image_column
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.manifest.table import AMBIGUOUS_PLACEHOLDERS, is_ambiguous_placeholder

# Maps a row index to a cell, or to a value derived from the row.
ValueGetter = Callable[[int], str]

_OBJECT_WORD = re.compile("(object|lesion|instance|track|item|specimen|container)(id)?")
_COLLECTION_WORD = re.compile(
    "(patient|subject|person|participant|donor|user|author|photographer|family|study|exam|case|slide"
    "|site|location|hospital|clinic|center|centre|farm|field|plot|region|city|country"
    "|session|visit|scene|video|clip|sequence|series|flight|burst|batch|date|day"
    "|camera|device|scanner|source|mrn|animal|individual)(id)?"
)

_SAMPLE_SIZE = 2000
# The agreement threshold is lowered by this much for a sample, to allow for sampling error.
_SAMPLING_TOLERANCE = 0.2
# With fewer rows, all ids may differ by chance.
_MIN_ROWS_FOR_UNIQUENESS = 10

# Two definitions of a file-name prefix: the first word, and the leading letters.
_PREFIX_PATTERNS = (re.compile(r"_?[^\s_.]*"), re.compile(r"_?[^\W\d_]*"))
_CAMERA_PREFIX = re.compile(r"_?(dji|img|mg|dsc[fn]?|pxl|gopr|mvimg|vid|imgp|cimg|pict)", re.IGNORECASE)
# A file name may legitimately contain an object id. A few prefixes that each cover many files are naming
# conventions instead.
_MAX_NAMING_CONVENTIONS = 5
_MIN_FILES_PER_CONVENTION = 10


class IdGranularity(Enum):
    """What one id identifies, as inferred from the column name."""

    OBJECT = auto()
    COLLECTION = auto()  # several objects: a patient may have two lesions in one frame, with different labels
    UNKNOWN = auto()


class IdColumn(Struct, frozen=True, kw_only=True):
    """A group column with its ids encoded as integers."""

    name: str
    granularity: IdGranularity
    codes: RowIndices  # for each row, an index into `ids`, or NO_CODE
    ids: list[str]
    sizes: RowIndices  # the row count of each id
    rows_with_id: RowIndices
    sampled_rows: RowIndices  # a subset of `rows_with_id`, for rejecting a comparison early

    def get_rows(self, code: int) -> RowIndices:
        return np.flatnonzero(self.codes == code)

    def select_example_codes(self, codes: Iterable[int]) -> list[int]:
        """Return the `codes` to report as examples. They are sorted by id, so row order has no effect."""
        return nsmallest(MAX_EXAMPLES, codes, key=self.ids.__getitem__)

    def select_pairs_across_ids(self, row_pairs: RowIndices) -> RowIndices:
        """Return the `row_pairs`, of shape (pair_count, 2), whose two rows have different ids."""
        left, right = self.codes[row_pairs].T
        return row_pairs.compress((left != right) & (left != NO_CODE) & (right != NO_CODE), axis=0)

    def make_example(self, rows: Sequence[int] | RowIndices, values: Iterable[str] = ()) -> GroupExample:
        example_rows = tuple(int(row) for row in rows[:MAX_ROWS_PER_EXAMPLE])
        ids = dict.fromkeys(self.ids[self.codes[row]] for row in example_rows)
        return GroupExample(ids=tuple(ids), rows=example_rows, values=tuple(values))

    def make_finding(
        self,
        issue_type: GroupIssueType,
        count: int,
        examples: Iterable[GroupExample],
        affected_codes: Iterable[int] = (),
    ) -> GroupFinding | None:
        """Return a finding, or None if `count` is zero."""
        if not count:
            return None
        examples = tuple(examples)
        return GroupFinding(
            rows=tuple(dict.fromkeys(row for example in examples for row in example.rows)),
            column=self.name,
            kind=issue_type,
            count=int(count),
            cases=examples,
            ids=tuple(sorted({self.ids[code] for code in affected_codes})),
        )

    def make_pair_finding(self, issue_type: GroupIssueType, row_pairs: RowIndices) -> GroupFinding | None:
        """Return a finding that counts the distinct pairs of ids in `row_pairs`, or None if it is empty."""
        code_pairs, first_indices = np.unique(
            np.sort(self.codes[row_pairs], axis=1), axis=0, return_index=True
        )
        id_pairs = [sorted((self.ids[left], self.ids[right])) for left, right in code_pairs.tolist()]
        example_indices = nsmallest(MAX_EXAMPLES, range(len(id_pairs)), key=id_pairs.__getitem__)
        examples = (self.make_example(row_pairs[first_indices[index]]) for index in example_indices)
        return self.make_finding(issue_type, len(id_pairs), examples, code_pairs.ravel().tolist())


def encode_id_column(name: str, values: Sequence[str], settings: GroupSettings) -> IdColumn:
    codes, ids = encode_values(values)
    rows_with_id = np.flatnonzero(codes != NO_CODE)
    sizes = np.bincount(codes[rows_with_id], minlength=len(ids))
    is_large = len(rows_with_id) > 2 * _SAMPLE_SIZE
    return IdColumn(
        name=name,
        granularity=_infer_granularity(name, settings),
        codes=codes,
        ids=ids,
        sizes=sizes,
        rows_with_id=rows_with_id,
        sampled_rows=_sample_rows(codes, sizes, rows_with_id) if is_large else rows_with_id,
    )


def _sample_rows(codes: RowIndices, sizes: RowIndices, rows_with_id: RowIndices) -> RowIndices:
    """Combine a sample of whole groups (variation within ids) with a uniform sample (between ids)."""
    rng = np.random.default_rng(0)
    repeated_codes = np.flatnonzero(sizes > 1)
    step = max(1, sizes[repeated_codes].sum() // _SAMPLE_SIZE)
    group_rows = np.flatnonzero(np.isin(codes, repeated_codes[::step]))
    group_sample = rng.choice(group_rows, min(len(group_rows), _SAMPLE_SIZE), replace=False)
    uniform_sample = rng.choice(rows_with_id, min(len(rows_with_id), _SAMPLE_SIZE), replace=False)
    return np.union1d(group_sample, uniform_sample)


def _infer_granularity(column_name: str, settings: GroupSettings) -> IdGranularity:
    if is_column_listed(column_name, settings.collections) or is_source_image_column(column_name):
        return IdGranularity.COLLECTION
    # The first recognized word decides: StudyInstanceUID identifies a study.
    for word in map(str.lower, split_words(column_name)):
        if _OBJECT_WORD.fullmatch(word):
            return IdGranularity.OBJECT
        if _COLLECTION_WORD.fullmatch(word):
            return IdGranularity.COLLECTION
    return IdGranularity.UNKNOWN


def check_missing_ids(column: IdColumn, manifest: Manifest) -> GroupFinding | None:
    """Report the rows without an id, with one example for each raw cell value."""
    rows = np.flatnonzero(column.codes == NO_CODE).tolist()
    if not rows:
        return None
    cells = manifest.table[column.name]
    rows_by_cell = defaultdict(list)
    for row in rows:
        rows_by_cell[cells[row]].append(row)
    examples = tuple(
        GroupExample(ids=(cell,), rows=tuple(rows_by_cell[cell][:MAX_ROWS_PER_EXAMPLE]))
        for cell in sorted(rows_by_cell)[:MAX_EXAMPLES]
    )
    return GroupFinding(
        rows=tuple(rows), column=column.name, kind=GroupIssueType.MISSING_IDS, count=len(rows), cases=examples
    )


def check_placeholder_ids(column: IdColumn) -> GroupFinding | None:
    """Report ids such as -1, which group their rows although they probably mean "unknown"."""
    lengths = np.fromiter(map(len, column.ids), np.intp, len(column.ids))
    candidates = np.flatnonzero(
        (column.sizes > 1) & (lengths <= max(map(len, AMBIGUOUS_PLACEHOLDERS)))
    ).tolist()
    codes = [code for code in candidates if is_ambiguous_placeholder(column.ids[code])]
    examples = (column.make_example(column.get_rows(code)) for code in column.select_example_codes(codes))
    return column.make_finding(GroupIssueType.PLACEHOLDER_IDS, len(codes), examples, codes)


def check_id_variants(column: IdColumn, manifest: Manifest, settings: GroupSettings) -> GroupFinding | None:
    """Report ids that several raw cell values normalize to.

    The values are reported with their whitespace, because the user's own code sees them unnormalized.
    """
    ids, cells = manifest.groups[column.name], manifest.table[column.name]
    if cells is ids:
        return None
    raw_ids = [cell if id_ and cell.strip() else "" for cell, id_ in zip(cells, ids, strict=True)]
    raw_column = encode_id_column(column.name, raw_ids, settings)
    rows = raw_column.rows_with_id
    if len(raw_column.ids) == len(column.ids) and len(rows) == len(column.rows_with_id):
        return None
    first_rows = rows[np.unique(raw_column.codes[rows], return_index=True)[1]].tolist()
    raw_codes_by_id = defaultdict(list)
    for raw_code, row in enumerate(first_rows):
        raw_codes_by_id[ids[row]].append(raw_code)
    variants_by_id = {id_: codes for id_, codes in raw_codes_by_id.items() if len(codes) > 1}
    examples = (
        raw_column.make_example(
            [first_rows[code] for code in raw_column.select_example_codes(variants_by_id[id_])]
        )
        for id_ in nsmallest(MAX_EXAMPLES, variants_by_id)
    )
    affected_codes = (code for codes in variants_by_id.values() for code in codes)
    return raw_column.make_finding(GroupIssueType.ID_VARIANTS, len(variants_by_id), examples, affected_codes)


def check_unique_ids(column: IdColumn, settings: GroupSettings) -> GroupFinding | None:
    """Report a column in which nearly every row has its own id. Such a column cannot reveal leakage."""
    if is_source_image_column(column.name):  # one row for each source image is correct
        return None
    row_count = len(column.rows_with_id)
    is_singleton = column.sizes == 1
    if row_count < _MIN_ROWS_FOR_UNIQUENESS or is_singleton.sum() < settings.unique_share * row_count:
        return None
    codes = np.flatnonzero(is_singleton).tolist()
    examples = (column.make_example(column.get_rows(code)) for code in column.select_example_codes(codes))
    return column.make_finding(GroupIssueType.NEARLY_UNIQUE, len(codes), examples)


def check_frame_equivalence(
    column: IdColumn, manifest: Manifest, settings: GroupSettings
) -> GroupFinding | None:
    """Report ids that identify frames. An object appears in many frames, so such ids separate no objects."""
    if manifest.columns.frame is None or is_source_image_column(column.name):
        return None
    get_frame = manifest.table[manifest.columns.frame].__getitem__
    if not is_equivalent_column(column, get_frame, settings):
        return None
    return _make_equivalence_finding(column, GroupIssueType.EQUIVALENT_TO_FRAME, get_frame)


def check_prefix_equivalence(
    column: IdColumn, manifest: Manifest, settings: GroupSettings
) -> GroupFinding | None:
    """Report ids that identify a camera's file-name prefix or another naming convention."""
    get_prefix = find_equivalent_prefix(column, manifest, settings)
    if get_prefix is None:
        return None
    rows = column.rows_with_id
    first_rows = rows[np.unique(column.codes[rows], return_index=True)[1]].tolist()
    has_camera_prefix = any(_CAMERA_PREFIX.fullmatch(get_prefix(row)) for row in first_rows)
    has_few_prefixes = len(column.ids) <= min(_MAX_NAMING_CONVENTIONS, len(rows) // _MIN_FILES_PER_CONVENTION)
    if not has_camera_prefix and not has_few_prefixes:
        return None
    return _make_equivalence_finding(column, GroupIssueType.EQUIVALENT_TO_PREFIX, get_prefix)


def _make_equivalence_finding(
    column: IdColumn, issue_type: GroupIssueType, get_value: ValueGetter
) -> GroupFinding | None:
    groups = map(column.get_rows, column.select_example_codes(range(len(column.ids))))
    examples = (column.make_example(rows, [get_value(rows[0])]) for rows in groups)
    return column.make_finding(issue_type, len(column.ids), examples)


def find_equivalent_prefix(
    column: IdColumn, manifest: Manifest, settings: GroupSettings
) -> ValueGetter | None:
    """Return the getter of the file-name prefix that groups the rows as the ids do, if there is one."""

    def get_prefix(pattern: re.Pattern[str], row: int) -> str:
        prefix: str = pattern.findall(get_file_name(manifest.paths[row]))[0]
        return prefix

    for pattern in _PREFIX_PATTERNS:
        getter = partial(get_prefix, pattern)
        if is_equivalent_column(column, getter, settings):
            return getter
    return None


def is_equivalent_column(column: IdColumn, get_value: ValueGetter, settings: GroupSettings) -> bool:
    """Return whether `get_value` groups the rows as the ids do.

    In a large manifest, a sample rejects most candidates before all their values are read.
    """

    def is_equivalent_on(rows: RowIndices, min_agreement: float) -> bool:
        value_codes, _ = encode_values(list(map(get_value, rows.tolist())))
        return are_equivalent_groupings(column.codes[rows], value_codes, min_agreement)

    is_sampled = len(column.sampled_rows) < len(column.rows_with_id)
    if is_sampled and not is_equivalent_on(column.sampled_rows, settings.mirror_share - _SAMPLING_TOLERANCE):
        return False
    return is_equivalent_on(column.rows_with_id, settings.mirror_share)


def are_equivalent_groupings(left: RowIndices, right: RowIndices, min_agreement: float) -> bool:
    """Return whether two arrays of codes correspond one to one on a fraction `min_agreement` of the rows.

    Two groups correspond if their intersection holds more than half of the larger one.
    """
    is_known = (left != NO_CODE) & (right != NO_CODE)
    if not is_known.any() or is_known.mean() < min_agreement:
        return False
    left, right = left[is_known], right[is_known]
    left_sizes, right_sizes = np.bincount(left), np.bincount(right)
    # The nonzero cells of the contingency table.
    cell_keys, cell_counts = np.unique(left * len(right_sizes) + right, return_counts=True)
    left_codes, right_codes = np.divmod(cell_keys, len(right_sizes))
    larger_sizes = np.maximum(left_sizes[left_codes], right_sizes[right_codes])
    # Singletons in both groupings are ignored, or any two columns of serial numbers would be equivalent.
    is_informative = larger_sizes > 1
    is_matched = is_informative & (2 * cell_counts > larger_sizes)

    have_several_groups = min(np.count_nonzero(left_sizes), np.count_nonzero(right_sizes)) > 1
    is_majority_matched = 2 * is_matched.sum() > np.count_nonzero(left_sizes > 1)
    has_enough_rows = cell_counts[is_matched].sum() >= min_agreement * cell_counts[is_informative].sum()
    return bool(have_several_groups and is_majority_matched and has_enough_rows)
