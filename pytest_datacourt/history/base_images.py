"""Locate the base's version of each image and mask.

A file is *unverified* if nothing records its content at the time of the base. It may have been overwritten
since, so no finding that depends on its pixels counts as old.

This module imports imaging libraries, which the manifest profile must not load.
"""

import os
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Hashable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.history.git import Mirror, list_ignored
from pytest_datacourt.images.raster import UnreadableImageError
from pytest_datacourt.images.storage import LocalFiles, resolve_address
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.manifest.paths import is_url, normalize_paths

# Maps manifest locations to the locations of the base's content, with None for an unverified file.
_Restore = Callable[[Sequence[str]], Sequence[str | None]]


class BaseImages(Struct, frozen=True, kw_only=True):
    manifest: Manifest  # overwritten and deleted files point into the mirror, and unverified masks are blank
    unverified_rows: frozenset[int] = frozenset()


def restore_git_images(mirror: Mirror, base: Manifest, current: Manifest, *, masks: bool) -> BaseImages:
    """Export the tracked files that the working tree has changed. Untracked files are unverified."""
    # A manifest may use the other Unicode normal form of a name, or omit its suffix.
    name_by_nfc = {unicodedata.normalize("NFC", name): name for name in mirror.commit_by_name}
    name_by_spelling = {posixpath.splitext(nfc)[0]: name for nfc, name in name_by_nfc.items()} | name_by_nfc
    # A renamed image supplies the content of the LFS pointer at its old name.
    base_locations = set(base.locations) if base.image_root == current.image_root else set()
    added_files = [
        resolve_address(current.image_root, location)
        for location in current.locations
        if location not in base_locations
    ]

    def find_tracked_name(listed_name: str | None) -> str | None:
        if not listed_name:
            return None
        name = name_by_spelling.get(unicodedata.normalize("NFC", mirror.follow_links(listed_name)))
        if name is None:
            return None
        target = mirror.follow_links(name)
        return target if target in mirror.commit_by_name else None

    def restore_files(locations: Sequence[str]) -> list[str | None]:
        listed_names = mirror.get_names(base.image_root, locations)
        tracked_names = list(map(find_tracked_name, listed_names))
        changed_names = set(mirror.export_changed(set(filter(None, tracked_names))))
        mirror.fetch_lfs_files(changed_names, added_files)
        missing_names = _find_missing_names(mirror, listed_names, tracked_names)
        restored: list[str | None] = []
        for location, listed_name, name in zip(locations, listed_names, tracked_names, strict=True):
            if listed_name in missing_names:
                restored.append(location)
            elif name is None:
                restored.append(None)
            elif name in changed_names:
                restored.append((mirror.directory / name).as_posix())
            elif listed_name and mirror.follow_links(listed_name) != listed_name:
                restored.append((mirror.work_tree / name).as_posix())  # the link may have another target now
            else:
                restored.append(location)
        return restored

    return _build_base_images(base, restore_files, masks=masks)


def find_shared_images(base: Manifest, current: Manifest, *, masks: bool) -> BaseImages:
    """Mark as unverified each file that `base`, another manifest, has in common with `current`."""
    files = LocalFiles(max_megabytes=0)

    def get_file_identity(root: str, location: str) -> Hashable:
        address = resolve_address(root, location)
        if is_url(address):
            return address
        try:
            status = os.stat(files.resolve_path(address))  # noqa: PTH116
        except (UnreadableImageError, OSError):
            return os.path.normpath(address)
        return status.st_dev, status.st_ino  # equal for symbolic and hard links too

    current_locations = [*current.locations, *_locate_masks(current)] if masks else current.locations
    current_files = {get_file_identity(current.image_root, location) for location in current_locations}

    def drop_shared_files(locations: Sequence[str]) -> list[str | None]:
        return [
            None if get_file_identity(base.image_root, location) in current_files else location
            for location in locations
        ]

    return _build_base_images(base, drop_shared_files, masks=masks)


def hide_images(manifest: Manifest, rows: Collection[int], empty_directory: Path) -> Manifest:
    """Point `rows` at missing files in `empty_directory`. Rows that share a location still share one."""
    replacements: dict[str, str] = {}
    locations = [
        replacements.setdefault(location, f"{empty_directory.as_posix()}/{row}") if row in rows else location
        for row, location in enumerate(manifest.locations)
    ]
    return replace(manifest, locations=locations)


def _find_missing_names(
    mirror: Mirror, listed_names: Sequence[str | None], tracked_names: Sequence[str | None]
) -> set[str]:
    """Return the listed files that were missing in the base too.

    Where git tracks the images, those are the missing files that it neither tracks nor ignores.
    """
    if not any(tracked_names):
        return set()
    files = LocalFiles(max_megabytes=0)
    missing_names = {
        listed_name
        for listed_name, tracked_name in zip(listed_names, tracked_names, strict=True)
        if listed_name and not tracked_name and _is_missing(files, mirror.work_tree / listed_name)
    }
    if missing_names:
        missing_names -= list_ignored(mirror.work_tree, missing_names)
    return missing_names


def _is_missing(files: LocalFiles, path: Path) -> bool:
    try:
        files.resolve_path(str(path))
    except UnreadableImageError:
        return True
    return False


def _locate_masks(manifest: Manifest) -> Sequence[str]:
    column = manifest.columns.mask
    return normalize_paths(manifest.table[column], manifest.image_root) if column else ()


def _build_base_images(base: Manifest, restore: _Restore, *, masks: bool) -> BaseImages:
    restored = restore(base.locations)
    locations = [new or old for new, old in zip(restored, base.locations, strict=True)]
    manifest = base if locations == list(base.locations) else replace(base, locations=locations)
    if masks and base.columns.mask:
        mask_locations = _locate_masks(base)
        pairs = zip(restore(mask_locations), mask_locations, strict=True)
        cells = [new if new and old else "" for new, old in pairs]
        if cells != mask_locations:
            manifest = replace(manifest, table={**base.table, base.columns.mask: cells})
    unverified_rows = frozenset(row for row, location in enumerate(restored) if location is None)
    return BaseImages(manifest=manifest, unverified_rows=unverified_rows)
