"""The guard: leakage checks on the split that training code actually uses, and scikit-learn splitters."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy, deepcopy
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from pytest_datacourt.checks.leakage.completeness import check_ambiguous_columns
from pytest_datacourt.checks.leakage.detect import measure_leakage
from pytest_datacourt.checks.leakage.model import get_reportable_leakage
from pytest_datacourt.config.loading import find_root, read_output_settings
from pytest_datacourt.config.options import Options
from pytest_datacourt.core.audit import StageResults
from pytest_datacourt.core.findings import Cause, NotAssessed, get_result_or_none
from pytest_datacourt.core.headline import format_leak_count
from pytest_datacourt.core.names import match_column
from pytest_datacourt.core.partitions import Fold, FoldSet, PartitionPair, RowIndices, build_split_pairs
from pytest_datacourt.core.text import escape_terminal_text, format_count
from pytest_datacourt.errors import DatacourtError, LeakageError
from pytest_datacourt.manifest.formats.tabular import format_cell
from pytest_datacourt.manifest.model import TEST, TRAIN, VALIDATION, Manifest
from pytest_datacourt.manifest.paths import normalize_paths
from pytest_datacourt.manifest.read import ManifestSource
from pytest_datacourt.pipeline.audit import (
    load_manifest,
    open_session,
    restrict_to_leakage,
    run_leakage_stages,
)
from pytest_datacourt.pipeline.gate import redact_errors
from pytest_datacourt.pipeline.project import open_project
from pytest_datacourt.reports.failure import format_leaks_by_route
from pytest_datacourt.splitting.assign import assign_components
from pytest_datacourt.splitting.components import (
    build_components,
    build_leakage_relations,
    build_stratification,
)
from pytest_datacourt.splitting.model import explain_imbalance
from pytest_datacourt.splitting.plan import find_largest_component

if TYPE_CHECKING:
    from pandas import DataFrame

_FoldIndices = tuple[RowIndices, RowIndices]  # the training indices and the test indices


def check_split(
    manifest: ManifestSource,
    train: Any,
    test: Any = None,
    *,
    validation: Any = None,
    y: Any = None,
    groups: Any = None,
    raises: bool = True,
    **options: Unpack[Options],
) -> int:
    """Count the evaluation rows of a split that leak, as an audit would. The manifest's splits are ignored.

    Args:
        manifest: The manifest, as a path or a DataFrame.
        train: The training rows: integer positions, a boolean mask, paths, a pandas Index, a DataFrame with
            the manifest's path column, or a PyTorch subset. Without `test` and `validation`, it is a
            scikit-learn splitter or an iterable of (train, test) pairs.
        test: The test rows, in any of the forms of `train`.
        validation: The validation rows, in any of the forms of `train`.
        y: Passed to the `split` method if `train` is a splitter.
        groups: Passed to the `split` method if `train` is a splitter.
        raises: Whether to raise LeakageError if a row leaks.
        **options: The options of `audit`.

    Returns:
        The number of evaluation rows that leak, which is 0 unless `raises` is false.

    Raises:
        LeakageError: If a row leaks and `raises` is true.
        DatacourtError: If the rows do not match the manifest, or if leakage is not measurable.
    """
    with redact_errors(read_output_settings(options, [manifest])):
        results = _run_stages(manifest, options)
        if test is None and validation is None:
            partition_pairs = _build_fold_pairs(_resolve_folds(train, results.manifest, y, groups))
        else:
            rows_by_split = {
                name: np.unique(_resolve_rows(_convert_labels(selection, manifest), results.manifest, name))
                for name, selection in {TRAIN: train, VALIDATION: validation, TEST: test}.items()
                if selection is not None
            }
            partition_pairs = build_split_pairs(rows_by_split)
        return _count_leaks(results, partition_pairs, raises=raises)


class _ManifestSplitter:
    """Reads the images once, in the constructor, so that copies and pickles need no files or settings."""

    def __init__(self, manifest: ManifestSource, rows: Any, options: Options) -> None:
        self._output_settings = read_output_settings(options, [manifest])
        with redact_errors(self._output_settings):
            self._results = _run_stages(manifest, options)
            self._rows = None
            if rows is not None:
                self._rows = _resolve_rows(_convert_labels(rows, manifest), self._results.manifest, "rows")
        self._manifest_index = tuple(cast("DataFrame", manifest).index) if hasattr(manifest, "iloc") else None

    def _get_sample_rows(self, samples: Any) -> RowIndices:
        with redact_errors(self._output_settings):
            if self._rows is None:
                _check_sample_order(samples, self._results.manifest, self._manifest_index)
            return _resolve_samples(samples, self._results.manifest, self._rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the stage results, which are large and immutable: scikit-learn copies `cv` for each clone."""
        clone = copy(self)
        vars(clone).update(deepcopy({**vars(self), "_results": None}, memo), _results=self._results)
        return clone

    def __sklearn_clone__(self) -> Self:
        return deepcopy(self)


class GuardedSplitter(_ManifestSplitter):
    """A scikit-learn splitter that returns the folds of another splitter, after checking them for leakage.

    X must have one sample for each row of the manifest, in the same order, unless `rows` is given or X is a
    DataFrame with the manifest's path column.

    Args:
        splitter: Anything that scikit-learn accepts as `cv`.
        manifest: The manifest, as a path or a DataFrame.
        rows: The manifest row of each sample of X, in any form that `check_split` accepts.
        **options: The options of `audit`.

    Raises:
        DatacourtError: If the manifest or its images cannot be read, or if `rows` does not match it.
    """

    def __init__(
        self, splitter: Any, manifest: ManifestSource, *, rows: Any = None, **options: Unpack[Options]
    ) -> None:
        self.splitter = check_cv(splitter)
        super().__init__(manifest, rows, options)

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[_FoldIndices]:  # noqa: N803
        """Return the (train, test) indices into X. Raise LeakageError, before any fit, if a fold leaks."""
        rows = self._get_sample_rows(X)
        folds = list(self.splitter.split(X, y, groups))
        fold_rows = [(rows[train], rows[test]) for train, test in folds]
        _count_leaks(self._results, _build_fold_pairs(fold_rows), raises=True)
        return iter(folds)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:  # noqa: N803
        """Return the number of folds of the wrapped splitter."""
        return int(self.splitter.get_n_splits(X, y, groups))

    def get_metadata_routing(self) -> Any:
        """Return the metadata routing of the wrapped splitter."""
        return get_routing_for_object(self.splitter)

    def __repr__(self) -> str:
        return f"GuardedSplitter({self.splitter!r}, {self._results.manifest.name!r})"


class LeakFreeKFold(_ManifestSplitter):
    """A stratified K-fold splitter that keeps groups, copies and rows within a declared gap in one fold.

    It stratifies by the manifest's labels. X is matched to the manifest as in `GuardedSplitter`.

    Args:
        manifest: The manifest, as a path or a DataFrame.
        n_splits: The number of folds, at least 2.
        seed: Selects another pseudorandom assignment.
        rows: The manifest row of each sample of X, in any form that `check_split` accepts.
        **options: The options of `audit`.

    Raises:
        DatacourtError: If `n_splits` is invalid, the manifest or its images cannot be read, or `rows` does
            not match the manifest.
    """

    def __init__(
        self,
        manifest: ManifestSource,
        n_splits: int = 5,
        *,
        seed: int = 0,
        rows: Any = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(n_splits, int | np.integer) or n_splits < 2:
            raise DatacourtError(f"n_splits must be an integer of at least 2, not {n_splits!r}")
        self.n_splits, self.seed = n_splits, seed
        super().__init__(manifest, rows, options)

    def split(self, X: Any = None, y: Any = None, groups: Any = None) -> Iterator[_FoldIndices]:  # noqa: N803
        """Return the (train, test) indices into X. `y` and `groups` are not used.

        Raise DatacourtError if there are fewer components than folds, or if leakage is not measurable.
        """
        manifest, relations = self._results.manifest, build_leakage_relations(self._results)
        sample_rows = self._get_sample_rows(X)
        rows, index_by_sample = np.unique(sample_rows, return_inverse=True)
        components = build_components(relations, rows, build_stratification(manifest), self.seed)
        if len(components) < self.n_splits:
            reason = explain_imbalance(find_largest_component(components, rows, relations), manifest)
            with redact_errors(self._output_settings):
                raise DatacourtError(f"{manifest.name} cannot fill {self.n_splits} folds. {reason}")
        fractions = np.full(self.n_splits, 1 / self.n_splits)
        fold_by_component = assign_components(components, fractions, train_all_classes=False)
        fold_by_sample = fold_by_component[components.component_by_row[index_by_sample]]
        folds = [
            (np.flatnonzero(fold_by_sample != fold), np.flatnonzero(fold_by_sample == fold))
            for fold in range(self.n_splits)
        ]
        # This raises if no route can be checked, in which case the folds would merely be random.
        fold_rows = [(sample_rows[train], sample_rows[test]) for train, test in folds]
        _count_leaks(self._results, _build_fold_pairs(fold_rows), raises=True)
        return iter(folds)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:  # noqa: N803
        """Return `n_splits`."""
        return self.n_splits

    def get_metadata_routing(self) -> Any:
        """Return an empty request: the splitter uses no metadata."""
        return MetadataRequest(owner=type(self).__name__)

    def __repr__(self) -> str:
        return f"LeakFreeKFold({self._results.manifest.name!r}, n_splits={self.n_splits}, seed={self.seed})"


def _run_stages(source: ManifestSource, options: Options) -> StageResults:
    """Run the leakage stages on `source` without its own splits and folds."""
    project = restrict_to_leakage(open_project(find_root(), options))
    with open_session(project) as cache:
        manifest = replace(load_manifest(project, source), splits=None, split_order=(), folds=None)
        results, _ = run_leakage_stages(project, manifest, cache)
    if isinstance(results.duplicates, NotAssessed) and results.duplicates.cause is not Cause.PROFILE:
        raise DatacourtError(
            f"copies cannot be looked for: {results.duplicates.reason} "
            'To check ids alone, pass profile="manifest".'
        )
    inventory = get_result_or_none(results.inventory)
    if inventory and inventory.unreadable:
        rows_text = format_count(len(inventory.unreadable), "row")
        warnings.warn(
            f"{rows_text} of {manifest.name} could not be read, and were not compared", stacklevel=3
        )
    return results


def _count_leaks(results: StageResults, partition_pairs: Sequence[PartitionPair], *, raises: bool) -> int:
    manifest, settings = results.manifest, results.settings
    check_ambiguous_columns(manifest, partition_pairs, settings)
    leakage = get_reportable_leakage(
        measure_leakage(
            manifest,
            partition_pairs,
            results.duplicates,
            get_result_or_none(results.captures),
            get_result_or_none(results.inventory),
            settings,
            partitions_can_overlap=True,
        )
    )
    if isinstance(leakage, NotAssessed):
        raise DatacourtError(leakage.reason)
    if leakage.leaked and raises:
        details = [] if settings.redact else format_leaks_by_route(leakage.leaks, manifest)
        fix = "Fix: split by the manifest's groups, or make the folds with pytest_datacourt.LeakFreeKFold"
        lines = [f"{format_leak_count(leakage)} in this split of {manifest.name}", *details, fix]
        raise LeakageError("\n".join(map(escape_terminal_text, lines)), leakage.leaked)
    return leakage.leaked


def _build_fold_pairs(folds: Sequence[_FoldIndices]) -> list[PartitionPair]:
    """Return one pair for each fold, because a splitter may choose any training rows."""
    if not folds:
        raise DatacourtError("there are no folds, so nothing was checked. Was the generator exhausted?")
    partition_pairs = []
    for index, (train, test) in enumerate(folds):
        fold = Fold.from_name(index)
        training_rows = FoldSet(f"the training rows of {fold}")
        partition_pairs.append(PartitionPair(fold, training_rows, np.unique(test), np.unique(train)))
    return partition_pairs


def _resolve_folds(folds: Any, manifest: Manifest, y: Any, groups: Any) -> list[_FoldIndices]:
    """Return the manifest rows of `folds`, a splitter or an iterable of (train, test) pairs."""
    if hasattr(folds, "split") and not isinstance(folds, str):
        folds = folds.split(np.arange(len(manifest))[:, None], y, groups)
    pairs = list(folds) if isinstance(folds, Iterable) else [folds]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise DatacourtError(
            "`test` is required unless `train` is a splitter or an iterable of (train, test) pairs"
        )
    return [
        (_resolve_rows(train, manifest, TRAIN), _resolve_rows(test, manifest, TEST)) for train, test in pairs
    ]


def _convert_labels(selection: Any, source: Any) -> Any:
    """Convert a pandas Index to positions in the DataFrame `source`. Return any other `selection` as it is.

    Index labels equal positions only until a DataFrame is filtered or sorted.
    """
    if not (hasattr(selection, "get_indexer") and hasattr(source, "iloc")):
        return selection
    if not source.index.is_unique:
        raise DatacourtError("manifest.index has duplicate labels, so pass positions instead of index labels")
    missing_count = int((~selection.isin(source.index)).sum())
    if missing_count:
        raise DatacourtError(
            f"manifest.index lacks {format_count(missing_count, 'label')} of the given Index, "
            "so pass positions instead of index labels"
        )
    return source.index.get_indexer(selection)


def _resolve_rows(selection: Any, manifest: Manifest, name: str) -> RowIndices:
    """Return the manifest rows of positions, a mask, paths, a DataFrame or a PyTorch subset, in its order.

    `name` is the parameter that error messages name.
    """
    values, row_count = _convert_to_array(selection, manifest, name), len(manifest)
    if values.dtype.kind == "b":
        if len(values) != row_count:
            raise DatacourtError(
                f"{name} is a mask of {len(values):,}, but {manifest.name} has {row_count:,} rows"
            )
        values = np.flatnonzero(values)
    if not len(values):
        raise DatacourtError(f"{name} has no rows, so nothing was checked")
    if values.dtype.kind in "iu":
        invalid_positions = values[(values < 0) | (values >= row_count)]
        if len(invalid_positions):
            raise DatacourtError(
                f"{name} holds {invalid_positions[0]}, but {manifest.name} has positions 0 to {row_count - 1}"
            )
        if len(values) == row_count and row_count > 2 and values.max() <= 1:
            raise DatacourtError(f"{name} holds only 0 and 1. If it is a mask, give it as booleans.")
        return values.astype(np.intp)
    if not all(isinstance(value, str | os.PathLike) for value in values):
        raise DatacourtError(f"{name} must hold integer positions, booleans or paths, not {values[0]}")
    return _resolve_paths(list(map(os.fspath, values)), manifest, name)


def _convert_to_array(selection: Any, manifest: Manifest, name: str) -> NDArray[Any]:
    paths = _get_dataframe_paths(selection, manifest)
    if paths is not None:
        return np.array(paths, object)
    if _is_torch_subset(selection):
        if _is_torch_subset(selection.dataset):
            return np.asarray(_convert_to_array(selection.dataset, manifest, name)[selection.indices])
        paths = _get_torchvision_paths(selection.dataset)
        return np.asarray(selection.indices if paths is None else np.array(paths, object)[selection.indices])
    values = np.asarray(list(selection) if isinstance(selection, set | frozenset) else selection)
    if values.ndim != 1:
        raise DatacourtError(
            f"{name} must be positions, a mask, paths or a DataFrame with the column "
            f"'{manifest.columns.path}'. Features cannot say which rows they came from."
        )
    return values


def _is_torch_subset(value: Any) -> bool:
    return hasattr(value, "indices") and hasattr(value, "dataset")


def _get_torchvision_paths(dataset: Any) -> list[str] | None:
    """Return the files of a torchvision ImageFolder, whose order is alphabetical, not the manifest's."""
    if not (hasattr(dataset, "class_to_idx") and hasattr(dataset, "samples")):
        return None
    return [os.fspath(Path(path).absolute()) for path, _ in dataset.samples]


def _get_dataframe_paths(table: Any, manifest: Manifest) -> list[str] | None:
    """Return the paths in `table`, or None unless it is a DataFrame with the manifest's path column."""
    columns = [column for column in getattr(table, "columns", ()) if isinstance(column, str)]
    column = match_column(manifest.columns.path or "", columns)
    return None if column is None else list(map(format_cell, table[column]))


def _resolve_paths(paths: Sequence[str], manifest: Manifest, name: str) -> RowIndices:
    """Return the row of each of `paths`. Repeats of a file with several rows get those rows in turn."""
    rows_by_location = defaultdict(list)
    for row, location in enumerate(manifest.locations):
        rows_by_location[location].append(row)
    locations = normalize_paths(paths, manifest.image_root)
    for path, location in zip(paths, locations, strict=True):
        if location not in rows_by_location:
            raise DatacourtError(f"{name} names {path!r}, which {manifest.name} does not list")
    row_iterators = {location: cycle(rows_by_location[location]) for location in locations}
    return np.array([next(row_iterators[location]) for location in locations], np.intp)


def _resolve_samples(samples: Any, manifest: Manifest, declared_rows: RowIndices | None) -> RowIndices:
    """Return the manifest row of each of `samples`, a splitter's X. `declared_rows` is its `rows`."""
    paths = _get_dataframe_paths(samples, manifest)
    if paths is not None:
        return _resolve_paths(paths, manifest, "X")
    rows = np.arange(len(manifest)) if declared_rows is None else declared_rows
    if samples is None:
        return rows
    sample_count = samples.shape[0] if hasattr(samples, "shape") else len(samples)
    if sample_count != len(rows):
        subject = f"{manifest.name} has" if declared_rows is None else "`rows` names"
        raise DatacourtError(
            f"X has {sample_count:,} rows, but {subject} {len(rows):,}. Say which they are with `rows=`, or, "
            f"as nested cross-validation needs, make X a DataFrame with the column '{manifest.columns.path}'."
        )
    return rows


def _check_sample_order(samples: Any, manifest: Manifest, manifest_index: Sequence[Any] | None) -> None:
    """Raise DatacourtError if the pandas index of `samples` is a reordering of the manifest's.

    `manifest_index` is None for a manifest file, whose rows pandas numbers from 0.
    """
    if not hasattr(samples, "iloc") or _get_dataframe_paths(samples, manifest) is not None:
        return
    labels, expected_labels = list(samples.index), list(manifest_index or range(len(manifest)))
    if labels != expected_labels and set(labels) == set(expected_labels):
        raise DatacourtError(
            f"X.index is in another order than the rows of {manifest.name}. Pass rows=X.index to the "
            "splitter, or reset X's index if X is in the manifest's order."
        )
