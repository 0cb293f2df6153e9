"""List a directory tree, and read it as a dataset whose directory names are the splits and classes."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.columns import has_split_name, infer_split
from pytest_datacourt.manifest.formats.tabular import build_raw_table, check_row_count
from pytest_datacourt.manifest.model import TRAIN, ManifestSettings
from pytest_datacourt.manifest.paths import (
    is_auxiliary_name,
    is_excluded,
    is_hidden,
    is_image,
    is_result_name,
)
from pytest_datacourt.manifest.table import RawTable, format_cell_list

_IMAGE_DIRECTORY_NAMES = frozenset({"images", "image", "imgs", "img", "jpegimages"})
_MASK_DIRECTORY_NAMES = frozenset({"masks", "mask", "labels", "annotations", "segmentationclass"})


def list_files(directory: Path, settings: ManifestSettings, prefix: str = "") -> list[str]:
    """Return the files below `directory` that are neither hidden nor excluded, sorted.

    `prefix` is the path of `directory` within the dataset, with a final slash. Each result starts with it.
    """
    return sorted(_walk_files(directory, prefix, frozenset(), settings.exclude))


def _walk_files(
    directory: Path, prefix: str, ancestors: frozenset[Path], exclude: Sequence[str]
) -> Iterator[str]:
    # Symbolic links are followed, since a split is often a directory of links. Cycles are not.
    real_path = directory.resolve()
    if real_path in ancestors:
        return
    try:
        with os.scandir(directory) as scan:
            entries = [(entry.name, entry.is_dir()) for entry in scan]
    except OSError as error:
        raise InputError(f"cannot be listed: {error.strerror}", format_path(directory)) from error
    for name, is_directory in entries:
        if is_hidden(name) or is_excluded(prefix + name, exclude):
            continue
        if is_directory:
            yield from _walk_files(directory / name, f"{prefix}{name}/", ancestors | {real_path}, exclude)
        else:
            yield prefix + name


def read_tree(directory: Path, files: Sequence[str], settings: ManifestSettings) -> RawTable:
    """Read the images among the `files` of `directory`. If it has splits, images outside them get no row."""
    name = format_path(directory)
    paths = list(filter(is_image, files))
    check_row_count(len(paths), name, settings)
    if not paths:
        raise InputError("holds no manifest and no image, so nothing was checked", name)
    mask_by_image = _match_masks(paths)
    mask_paths = set(mask_by_image.values())
    paths = [path for path in paths if path not in mask_paths]

    parents = [path.rpartition("/")[0] for path in paths]
    parts_by_parent = {
        parent: [part for part in parent.split("/") if part and part.lower() not in _IMAGE_DIRECTORY_NAMES]
        for parent in set(parents)
    }
    split_depth = _find_split_depth(list(parts_by_parent.values()), settings.splits)
    split_by_parent = {}
    if split_depth is not None:
        split_by_parent = _infer_splits(parts_by_parent, split_depth, settings.splits)
        parts_by_parent = {parent: parts_by_parent[parent] for parent in split_by_parent}
        paths = [path for path, parent in zip(paths, parents, strict=True) if parent in split_by_parent]
        parents = [parent for parent in parents if parent in split_by_parent]
    label_by_parent = _infer_labels(parts_by_parent, split_depth)

    columns: dict[str, Sequence[object]] = {"path": paths}
    if any(label_by_parent.values()):
        columns["label"] = [label_by_parent[parent] for parent in parents]
    if split_by_parent:
        columns["split"] = [split_by_parent[parent] for parent in parents]
    if mask_by_image:
        columns["mask"] = [mask_by_image.get(path, "") for path in paths]
    raw_table = build_raw_table(
        columns.items(),
        [0] * len(paths),
        name=name,
        base_directory=directory,
        content=None,
        settings=settings,
    )
    if other_files := [file for file in files if not is_image(file)]:
        return raw_table.with_note(f"Left out, having no image suffix: {format_cell_list(other_files, 3)}.")
    return raw_table


def _match_masks(paths: Sequence[str]) -> dict[str, str]:
    """Map each image under images/ to the image that has the same relative path and stem under masks/."""
    mask_by_key = _index_by_stem(paths, _MASK_DIRECTORY_NAMES)
    if not mask_by_key:
        return {}
    image_by_key = _index_by_stem(paths, _IMAGE_DIRECTORY_NAMES)
    return {path: mask_by_key[key] for key, path in image_by_key.items() if key in mask_by_key}


def _index_by_stem(paths: Sequence[str], directory_names: frozenset[str]) -> dict[tuple[str, ...], str]:
    """Index the `paths` below one of `directory_names` by their parts, without that name and the suffix."""
    path_by_key = {}
    for path in paths:
        if not directory_names.isdisjoint(path.lower().split("/")):
            parts = PurePosixPath(path).with_suffix("").parts
            path_by_key[tuple("" if part.lower() in directory_names else part for part in parts)] = path
    return path_by_key


def _find_split_depth(directories: Sequence[Sequence[str]], declared_splits: Sequence[str]) -> int | None:
    """Return the index of the path part that names the splits, or None. Each directory is a list of parts.

    One split name among many other names is not enough: `train` may be a class of vehicles.
    """
    for depth in range(max(map(len, directories))):
        names = {parts[depth] for parts in directories if len(parts) > depth}
        splits = [infer_split(name, declared_splits) for name in names]
        if all(splits) or len(set(splits) - {None}) >= max(2, len(names) / 2):
            return depth
        if TRAIN in splits and _has_same_subdirectories(directories, depth):
            return depth
    return None


def _has_same_subdirectories(directories: Sequence[Sequence[str]], depth: int) -> bool:
    """Return whether all directories at `depth` hold the same classes, as train/ and holdout/ do."""
    children_by_name: dict[str, set[str]] = defaultdict(set)
    for parts in directories:
        if len(parts) > depth:
            children_by_name[parts[depth]].update(parts[depth + 1 : depth + 2])
    common_children = set.intersection(*children_by_name.values())
    return len(common_children) > 1 and not any(has_split_name(name, ()) for name in common_children)


def _infer_splits(
    parts_by_parent: Mapping[str, Sequence[str]], split_depth: int, declared_splits: Sequence[str]
) -> dict[str, str]:
    """Return the split of each directory that is in one. eval_results/ and val_predictions/ are not."""
    split_by_parent = {}
    for parent, parts in parts_by_parent.items():
        if len(parts) <= split_depth:
            continue
        name = parts[split_depth]
        split = infer_split(name, declared_splits)
        if split and not is_auxiliary_name(name) and not is_result_name(name):
            split_by_parent[parent] = split
    return split_by_parent


def _infer_labels(parts_by_parent: Mapping[str, list[str]], split_depth: int | None) -> dict[str, str]:
    """Return each directory's class: its first part that is neither the split nor common to all."""
    if split_depth is not None:
        parts_by_parent = _remove_split_parts(parts_by_parent, split_depth)
    directories = parts_by_parent.values()
    label_depth = 0
    while True:
        is_common = len({tuple(parts[: label_depth + 1]) for parts in directories}) == 1
        if not is_common or any(len(parts) <= label_depth + 1 for parts in directories):
            break
        label_depth += 1
    return {parent: parts[label_depth] if parts else "" for parent, parts in parts_by_parent.items()}


def _remove_split_parts(parts_by_parent: Mapping[str, list[str]], split_depth: int) -> dict[str, list[str]]:
    """Remove the split from each directory's parts, and the parts above it if all directories share them."""
    has_common_prefix = len({tuple(parts[:split_depth]) for parts in parts_by_parent.values()}) == 1
    remaining_parts = {}
    for parent, parts in parts_by_parent.items():
        parts_above = [] if has_common_prefix else parts[:split_depth]
        parts_below = parts[split_depth + 1 :]
        if parts_below[:1] == [parts[split_depth]]:  # an archive that was extracted as train/train/
            parts_below = parts_below[1:]
        remaining_parts[parent] = [*parts_above, *parts_below]
    return remaining_parts
