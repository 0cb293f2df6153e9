"""Read a manifest: detect the dataset's layout, read it into a raw table, and parse that table's columns."""

import glob
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from pytest_datacourt.core.files import format_path, make_absolute
from pytest_datacourt.core.runtime import disable_gc
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.columns import (
    assign_column_roles,
    derive_columns,
    find_column,
    find_path_column,
    get_assigned_columns,
    has_split_name,
    infer_split,
    read_folds,
    read_splits,
)
from pytest_datacourt.manifest.formats.directory import list_files, read_tree
from pytest_datacourt.manifest.formats.files import check_cell_encodings
from pytest_datacourt.manifest.formats.join import join_splits
from pytest_datacourt.manifest.formats.registry import DISCOVERABLE_SUFFIXES, is_yolo_description, read_file
from pytest_datacourt.manifest.formats.tabular import read_dataframe
from pytest_datacourt.manifest.geometry import drop_misdetected_columns, read_boxes, read_positions
from pytest_datacourt.manifest.groups import (
    find_group_columns,
    find_id_like_columns,
    is_column_listed,
    read_groups,
)
from pytest_datacourt.manifest.labels import read_labels
from pytest_datacourt.manifest.model import Manifest, ManifestSettings
from pytest_datacourt.manifest.paths import (
    UnreadInputError,
    build_unread_error,
    is_auxiliary_name,
    is_excluded,
    is_hidden,
    is_result_name,
    read_locations,
    resolve_image_root,
)
from pytest_datacourt.manifest.table import RawTable, format_cell_list
from pytest_datacourt.manifest.times import read_times
from pytest_datacourt.manifest.unread import find_unread_inputs, is_datacourt_output

if TYPE_CHECKING:
    from pandas import DataFrame


ManifestSource: TypeAlias = "str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | DataFrame"

# The stems of a table that lists the whole dataset, and of one that lists a split's directory.
_DATASET_TABLE_STEMS = ("manifest", "labels", "metadata")
_SPLIT_TABLE_STEMS = (*_DATASET_TABLE_STEMS, "_classes", "_annotations")
# In order of preference. The matches of one tuple are read together.
_COCO_PATTERNS = (
    ("*/_annotations.coco.json",),
    ("annotations/instances_*.json", "annotations/image_info_*.json"),
    ("annotations/*.json",),
    ("*.json",),
)


def read_manifest(source: ManifestSource, settings: ManifestSettings) -> Manifest:
    """Read a file, a directory, a glob pattern, a list of files or a DataFrame. No image is opened."""
    with disable_gc():
        return _build_manifest(read_raw_table(source, settings), settings)


def read_raw_table(source: ManifestSource, settings: ManifestSettings) -> RawTable:
    """Read `source` as text cells, without assigning roles to its columns."""
    if isinstance(source, str | os.PathLike):
        return _read_path(make_absolute(source), settings)
    if not isinstance(source, Sequence) and hasattr(source, "iloc"):  # a DataFrame, without importing pandas
        return read_dataframe(source, settings)
    if (
        not isinstance(source, Sequence)
        or not source
        or not all(isinstance(path, str | os.PathLike) for path in source)
    ):
        raise DatacourtError("the manifest must be a path, a list of paths or a pandas DataFrame")
    paths = [make_absolute(path) for path in source]
    if len(paths) == 1:
        return _read_path(paths[0], settings)
    return _read_files(paths, ", ".join(map(format_path, paths)), _find_common_directory(paths), settings)


def _build_manifest(source_table: RawTable, settings: ManifestSettings) -> Manifest:
    if not source_table.lines:
        raise source_table.build_error("has no rows, so nothing was checked")
    check_cell_encodings(source_table, is_declared=bool(settings.encoding))
    path_column = find_path_column(source_table, settings)
    image_root = resolve_image_root(source_table, settings.image_root)
    locations = read_locations(source_table, path_column, image_root)
    raw_table = derive_columns(source_table, locations, settings.derive)

    columns = assign_column_roles(raw_table, settings, path_column)
    columns = drop_misdetected_columns(raw_table, columns, settings.columns)
    group_columns = find_group_columns(raw_table, columns, settings)
    used_columns = {*get_assigned_columns(columns), *group_columns}
    unused_columns = [column for column in raw_table.table if column not in used_columns]

    labels = read_labels(raw_table, columns.label, unused_columns, settings.task)
    splits = read_splits(raw_table, columns.split, settings.splits)
    groups = read_groups(raw_table, group_columns, locations, labels.labels, settings)
    times = read_times(raw_table, columns.time, settings)
    boxes = read_boxes(raw_table, columns.box)
    id_candidates = [
        column
        for column in unused_columns
        if column not in labels.one_hot_columns and not is_column_listed(column, settings.exclude_groups)
    ]
    search_root = None if settings.image_root else raw_table.search_root
    return Manifest(
        name=raw_table.name,
        sha256=raw_table.sha256,
        image_root=image_root,
        is_root_declared=bool(settings.image_root),
        image_search_root=str(search_root) if search_root else None,
        files=raw_table.files,
        lines=raw_table.lines,
        table=raw_table.table,
        columns=columns,
        derived=tuple(column for column in raw_table.table if column not in source_table.table),
        style=raw_table.style,
        paths=raw_table.table[path_column],
        locations=locations,
        ids=_fill_missing_ids(raw_table.table[columns.id], locations) if columns.id else locations,
        task=labels.task,
        labels=labels.labels,
        classes=labels.classes,
        one_hot_columns=labels.one_hot_columns,
        targets=labels.targets,
        splits=splits.by_row,
        split_order=splits.order,
        folds=read_folds(raw_table, columns.fold),
        groups=groups.ids_by_column,
        times=times.by_row,
        positions=read_positions(raw_table, columns),
        boxes=boxes.by_row,
        annotation_issues=(*raw_table.annotation_issues, *labels.issues, *boxes.issues),
        id_like_columns=find_id_like_columns(raw_table, id_candidates),
        notes=(*raw_table.notes, *labels.notes, *splits.notes, *groups.notes, *times.notes, *boxes.notes),
    )


def _fill_missing_ids(cells: Sequence[str], locations: Sequence[str]) -> Sequence[str]:
    return [cell.strip() or location for cell, location in zip(cells, locations, strict=True)]


def _read_path(path: Path, settings: ManifestSettings) -> RawTable:
    """Read a directory, a file or a glob pattern."""
    if os.path.isdir(path) or (is_yolo_description(path) and os.path.exists(path)):  # noqa: PTH110, PTH112
        raw_table, unread_patterns = _read_dataset(path, settings)
        if unread_patterns:
            raise _explain_unread_inputs(path, raw_table, unread_patterns, settings)
        return raw_table
    if os.path.exists(path):  # noqa: PTH110
        return read_file(path, settings)
    matches = sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
    if not matches:
        raise InputError("no such file or directory", format_path(path))
    directory = _find_common_directory(matches)
    matches = _drop_excluded(matches, directory, settings)
    if not matches:
        raise InputError("matches only files that the `exclude` setting names", format_path(path))
    return _read_files(matches, format_path(path), directory, settings)


def _find_common_directory(paths: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([path.parent for path in paths]))


def _drop_excluded(paths: Iterable[Path], directory: Path, settings: ManifestSettings) -> list[Path]:
    return [
        path for path in paths if not is_excluded(path.relative_to(directory).as_posix(), settings.exclude)
    ]


def _read_dataset(path: Path, settings: ManifestSettings) -> tuple[RawTable, list[str]]:
    """Read a directory or a YOLO file. Also return the `exclude` patterns of the inputs left unread."""
    if path.is_dir():
        directory, files, manifests = path, list_files(path, settings), _find_manifests(path, settings)
    else:
        directory, files, manifests = path.parent, [], [path]
    sources = [manifest.relative_to(directory).as_posix() for manifest in manifests]
    if not manifests:
        raw_table = read_tree(path, files, settings)
    elif is_yolo_description(manifests[0]):
        from pytest_datacourt.manifest.formats import yolo  # no other layout needs PyYAML

        raw_table = yolo.read_yolo(manifests[0], settings)
        sources += yolo.list_sources(manifests[0], settings)
        files = sorted({*files, *yolo.list_neighbor_files(manifests[0], raw_table.table["path"], settings)})
    else:
        raw_table = _read_files(manifests, format_path(path), path, settings)
    return raw_table, find_unread_inputs(raw_table, directory, files, sources, settings)


def _find_manifests(directory: Path, settings: ManifestSettings) -> list[Path]:
    """Return the files that describe the images of `directory`, or an empty list for a directory tree.

    In order of preference: one table for the whole dataset, a YOLO file, one table or COCO file for each
    split, and a Roboflow export of a single split.
    """
    dataset_tables = [
        path for stem in _DATASET_TABLE_STEMS for path in _find_tables(directory, f"{stem}.*", settings)
    ]
    if len(dataset_tables) > 1 and dataset_tables[0].stem != "manifest":
        names = format_cell_list([path.name for path in dataset_tables])
        raise InputError(f"holds {names}. Name the one to read.", format_path(directory))
    if dataset_tables:
        return dataset_tables[:1]
    if yolo_files := _find_files(directory, ["data.y*ml", "dataset.y*ml"], settings):
        return yolo_files[:1]
    for candidates in _iter_split_table_candidates(directory, settings):
        if split_tables := [path for path in candidates if _infer_file_split(path, directory, settings)]:
            return split_tables
    return _find_files(directory, ["_annotations.*", "_classes.csv"], settings)[:1]


def _iter_split_table_candidates(directory: Path, settings: ManifestSettings) -> Iterator[list[Path]]:
    """Yield the files of each layout that has one file per split, in order of preference."""
    yield _find_tables(directory, "*", settings)
    for stem in _SPLIT_TABLE_STEMS:
        yield _find_tables(directory, f"*/{stem}.*", settings)
    for patterns in _COCO_PATTERNS:
        yield _find_files(directory, patterns, settings)
    for stem in _SPLIT_TABLE_STEMS:
        nested_tables = _find_tables(directory, f"*/*/{stem}.*", settings)
        # Under several parents they are separate datasets or versions, and must not be joined.
        if len({path.parent.parent for path in nested_tables}) == 1:
            yield nested_tables


def _find_files(directory: Path, patterns: Sequence[str], settings: ManifestSettings) -> list[Path]:
    """Return the matches of the glob `patterns` that are not excluded, hidden, auxiliary or outputs."""
    matches = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
    return [
        path
        for path in _drop_excluded(matches, directory, settings)
        if not any(map(is_hidden, path.relative_to(directory).parts))
        and not (is_auxiliary_name(path.name) or is_result_name(path.name) or is_datacourt_output(path))
    ]


def _find_tables(directory: Path, pattern: str, settings: ManifestSettings) -> list[Path]:
    files = _find_files(directory, [pattern], settings)
    return [path for path in files if path.suffix.lower() in DISCOVERABLE_SUFFIXES]


def _infer_file_split(path: Path, dataset_directory: Path, settings: ManifestSettings) -> str | None:
    """Return the split in the file's name, or else in the name of its directory.

    `dataset_directory` itself names no split, even if it is called test_data.
    """
    split = infer_split(path.stem, settings.splits)
    if split or path.parent == dataset_directory:
        return split
    return infer_split(path.parent.name, settings.splits)


def _read_files(
    paths: Sequence[Path], name: str, dataset_directory: Path, settings: ManifestSettings
) -> RawTable:
    """Read one file per split, and join them into a raw table called `name`."""
    splits = [_infer_file_split(path, dataset_directory, settings) for path in paths]
    if splits == [None]:
        return read_file(paths[0], settings)
    raw_tables = [_use_split_directory(read_file(path, settings), path) for path in paths]
    return join_splits(list(zip(raw_tables, splits, strict=True)), name, settings)


def _use_split_directory(raw_table: RawTable, path: Path) -> RawTable:
    """Resolve the bare file names of train.csv in train_images/ or train/, as Kaggle datasets require."""
    if any("/" in cells[0] or "\\" in cells[0] for cells in raw_table.table.values() if cells):
        return raw_table
    directory = raw_table.base_directory
    candidates = (directory / f"{path.stem}_images", directory / path.stem)
    return replace(
        raw_table,
        base_directory=next(filter(Path.is_dir, candidates), directory),
        search_root=raw_table.search_root or directory,
    )


def _explain_unread_inputs(
    path: Path, raw_table: RawTable, unread_patterns: Sequence[str], settings: ManifestSettings
) -> UnreadInputError:
    """Return the error for the unread inputs of the dataset at `path`, with the likelier remedy first."""
    problem = f"holds samples that were not read, and so not checked: {format_cell_list(unread_patterns)}."
    alternative_hint = ""
    if splits := _propose_splits(path, raw_table, unread_patterns, settings):
        setting = f"splits: {json.dumps(splits, ensure_ascii=False)}"
        declaration = f"declare every split in the settings, earliest first: {setting}."
        if any(_is_likely_split(path, pattern, raw_table) for pattern in unread_patterns):
            problem += f" To read them, {declaration}"
        else:
            alternative_hint = f"If it is a split, {declaration}"
    elif raw_table.name != format_path(path):
        problem += f" To audit only {raw_table.name}, give that file as the manifest."
    else:
        problem += " To read them, give a manifest that lists them, or a pattern of tables."
    return build_unread_error(problem, format_path(path), unread_patterns, settings.exclude, alternative_hint)


def _is_likely_split(directory: Path, pattern: str, raw_table: RawTable) -> bool:
    """Return whether `pattern` is a table, has a split's name, or has a subdirectory named after a class."""
    if PurePosixPath(pattern).suffix or has_split_name(pattern, ()):
        return True
    child_names = {path.name for path in directory.glob(f"{pattern}/*")}
    return not child_names.isdisjoint(raw_table.table.get("label", ()))


def _propose_splits(
    path: Path, raw_table: RawTable, unread_patterns: Sequence[str], settings: ManifestSettings
) -> list[str]:
    """Return a value of the `splits` setting under which nothing is left unread, or an empty list."""
    unread_paths = list(map(PurePosixPath, unread_patterns))
    unread_files = [unread_path for unread_path in unread_paths if unread_path.suffix]
    if unread_files:
        names = [file.parent.name if file.stem in _SPLIT_TABLE_STEMS else file.stem for file in unread_files]
    else:
        names = [directory.name for directory in unread_paths]
    new_splits = [name for name in dict.fromkeys(names) if name and not infer_split(name, settings.splits)]
    if not new_splits:
        return []
    try:
        split_column = find_column(raw_table, "split", settings)
        current_splits = read_splits(raw_table, split_column, settings.splits).order
        splits = [*(settings.splits or current_splits), *new_splits]
        _, remaining_patterns = _read_dataset(path, replace(settings, splits=tuple(splits)))
    except DatacourtError:
        return []
    return splits if current_splits and not remaining_patterns else []
