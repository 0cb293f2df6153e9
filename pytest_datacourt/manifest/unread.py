"""Find the tables, lists and image directories of a dataset that hold samples and were not read."""

import glob
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path

from msgspec import Struct

from pytest_datacourt.core.files import make_absolute
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.manifest.columns import (
    find_column,
    find_mentioned_splits,
    find_path_column,
    has_split_name,
    infer_split,
)
from pytest_datacourt.manifest.formats.files import LFS_POINTER_PREFIX, read_text
from pytest_datacourt.manifest.formats.json_records import parse_json
from pytest_datacourt.manifest.formats.registry import DISCOVERABLE_SUFFIXES, get_table_format, read_file
from pytest_datacourt.manifest.formats.tabular import HEADER_SEARCH_ROWS
from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.manifest.paths import (
    get_stem,
    has_word,
    is_auxiliary_name,
    is_excluded,
    is_image,
    is_result_name,
    normalize_paths,
)
from pytest_datacourt.manifest.table import RawTable

# Files that may list images without being tables.
_LIST_SUFFIXES = (".json", ".txt", ".lst", ".list")
_UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".arw", ".cr2", ".dng", ".exr", ".jxl", ".nef", ".tga"}
    | {".dicom", ".ima", ".mha", ".nii", ".nrrd", ".svs"}
)
# Formats that can hold samples and have no reader, so they are never opened. DICOM often has no suffix.
_OPAQUE_SUFFIXES = frozenset(
    {"", ".7z", ".bz2", ".dvc", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zip", ".zst"}
    | {".arrow", ".feather", ".h5", ".hdf5", ".npy", ".npz", ".ods", ".pickle", ".pkl", ".tfrecord", ".xls"}
    | _UNSUPPORTED_IMAGE_SUFFIXES
).difference(DISCOVERABLE_SUFFIXES)

# Words in the names of directories whose images are targets, not samples.
_TARGET_WORD = re.compile(r"(mask|label|annotation|trimap|seg|segmentation|groundtruth)s?|gt|truth|panoptic")
_CLASS_LIST_WORD = re.compile(r"class|classes|classnames|categories|labelmap|map|mapping|names|synsets")
# The normalized names of the columns that predictions and review decisions have.
_OUTPUT_COLUMN = re.compile(r"y?pred(s|ictions?|icted.*|label|class)?|y?prob(a|s|ability)?\d*|decision")
_RUN_DIRECTORIES = frozenset({"lightning_logs", "mlruns", "runs", "wandb"})
_REPORT_FILES = ("audit.json", "junit.xml", "report.html", "summary.md")
# The output of the repair command that a failure prints for a dataset that is not a single table.
_REPAIR_FILE = "fixed.csv"

_CELL_SEPARATOR = re.compile(r'[,;\t|"]')
_JSON_PUNCTUATION = frozenset({"", "{", "}", ":"})  # what remains between the cells of a JSON Lines record
_HEAD_BYTES = 2**16
_HEAD_ROWS = 200
_MAX_JSON_DEPTH = 3
_MAX_CLASS_ID_DIGITS = 3
_MAX_NAMED_IMAGES = 3  # per directory and suffix; more are covered by a wildcard


class _DatasetIndex(Struct, frozen=True, kw_only=True):
    """The image stems and column names by which a file is recognized as part of the dataset."""

    stems: Collection[str]  # of the images that are in the manifest or on disk
    manifest_stems: Collection[str]
    path_key: str  # the normalized name of the path column
    column_keys: Collection[str]


def find_unread_inputs(
    raw_table: RawTable,
    directory: Path,
    files: Sequence[str],
    sources: Collection[str],
    settings: ManifestSettings,
) -> list[str]:
    """Return an `exclude` pattern for each input among `files` that holds samples and is not in `raw_table`.

    `sources` are the tables, lists and directories that were read. Both are relative to `directory`.
    """
    if not raw_table.lines:
        return []
    # A source that is a directory accounts for every file below it.
    skipped_patterns = [*settings.exclude, *map(glob.escape, sources)]
    files = [file for file in files if not is_excluded(file, skipped_patterns)]
    images = list(filter(is_image, files))
    path_column = find_path_column(raw_table, settings)
    root = make_absolute(settings.image_root) if settings.image_root else raw_table.base_directory
    locations = _rebase_cells(raw_table.table[path_column], root, directory)
    stems_by_split = _group_stems_by_split(raw_table, locations, settings)
    manifest_stems = set().union(*stems_by_split.values())
    index = _DatasetIndex(
        stems=manifest_stems.union(map(get_stem, images)),
        manifest_stems=manifest_stems,
        path_key=normalize_name(path_column),
        column_keys=set(map(normalize_name, raw_table.table)),
    )

    references = [*locations]
    for column, cells in raw_table.table.items():
        if column != path_column and is_image(next(filter(None, cells), "")):  # masks, depth maps and so on
            references += _rebase_cells(cells, root, directory)
    read_directories = _find_referenced_directories(images, references)
    used_directories = {
        prefix
        for path in {*read_directories, *map(posixpath.dirname, (*sources, *references))}
        for prefix in _list_prefixes(path)
    }

    patterns, unlisted_images = set(), []
    for file in files:
        parent = posixpath.dirname(file)
        if is_image(file) and parent in read_directories:
            continue
        unused_directory = next((path for path in _list_prefixes(parent) if path not in used_directories), "")
        if _is_in_non_sample_directory(file, unused_directory, stems_by_split, settings.splits):
            continue
        is_sample_image = is_image(file) or (not sources and _is_unsupported_image(file, manifest_stems))
        if is_sample_image and not unused_directory:
            unlisted_images.append(file)
        elif is_image(file) or _is_opaque_split(file, stems_by_split, settings.splits):
            patterns.add(glob.escape(unused_directory or file))
        elif _is_unread_table(directory, file, index, stems_by_split, settings):
            patterns.add(glob.escape(file))
    return sorted({*patterns, *_build_image_patterns(unlisted_images)})


def _build_image_patterns(images: Iterable[str]) -> Iterator[str]:
    """Yield each image's path, or a wildcard where a directory has many with one suffix."""
    images_by_wildcard = defaultdict(list)
    for image in map(glob.escape, images):
        wildcard = posixpath.join(posixpath.dirname(image), f"*{posixpath.splitext(image)[1]}")
        images_by_wildcard[wildcard].append(image)
    for wildcard, matches in images_by_wildcard.items():
        yield from [wildcard] if len(matches) > _MAX_NAMED_IMAGES else matches


def _rebase_cells(cells: Sequence[str], root: Path, directory: Path) -> list[str]:
    """Convert paths that are relative to `root` to paths that are relative to `directory`."""
    locations = normalize_paths(cells, str(root))
    if root == directory:
        return locations
    return normalize_paths(
        [posixpath.join(root.as_posix(), location) for location in locations], str(directory)
    )


def _group_stems_by_split(
    raw_table: RawTable, locations: Sequence[str], settings: ManifestSettings
) -> dict[str, set[str]]:
    column = find_column(raw_table, "split", settings)
    cells = raw_table.table[column] if column else [""] * len(locations)
    split_by_cell = {cell: infer_split(cell, settings.splits) or cell for cell in set(cells)}
    stems_by_split: dict[str, set[str]] = {split: set() for split in split_by_cell.values()}
    for location, cell in zip(locations, cells, strict=True):
        stems_by_split[split_by_cell[cell]].add(get_stem(location))
    return stems_by_split


def _list_prefixes(path: str) -> Iterable[str]:
    """Return "a", "a/b" and "a/b/c" for the `path` "a/b/c"."""
    return accumulate(path.split("/"), posixpath.join) if path else ()


def _find_referenced_directories(images: Sequence[str], references: Sequence[str]) -> set[str]:
    """Return the directories that hold at least one referenced image.

    A reference that is not the path of one of `images` matches by stem, since the images may have been moved.
    """
    parent_by_path = {}
    for image in images:
        path = unicodedata.normalize("NFC", image)
        parent_by_path[path] = parent_by_path[posixpath.splitext(path)[0]] = posixpath.dirname(image)
    directories = {parent_by_path[path] for path in references if path in parent_by_path}
    if unresolved_references := [path for path in references if path not in parent_by_path]:
        directories |= _match_by_stem(images, unresolved_references, directories)
    return directories


def _match_by_stem(
    images: Sequence[str], references: Sequence[str], resolved_directories: Collection[str]
) -> set[str]:
    """Return, for each of `references`, the directories that have its stem and the longest common suffix."""
    parents_by_stem = defaultdict(list)
    for image in images:
        parents_by_stem[get_stem(unicodedata.normalize("NFC", image))].append(posixpath.dirname(image))
    candidates = set()
    for path in references:
        stem = get_stem(path)
        # A missing file in a directory that was found is no evidence for any other directory.
        if stem in parents_by_stem and posixpath.dirname(path) not in resolved_directories:
            candidates.add((posixpath.dirname(path), tuple(parents_by_stem[stem])))
    directories = set()
    for referenced_parent, parents in candidates:
        suffix_lengths = [
            len(posixpath.commonprefix([referenced_parent.split("/")[::-1], parent.split("/")[::-1]]))
            for parent in parents
        ]
        max_length = max(suffix_lengths)
        directories |= {
            parent for parent, length in zip(parents, suffix_lengths, strict=True) if length == max_length
        }
    return directories


def _is_in_non_sample_directory(
    file: str, unused_directory: str, manifest_splits: Collection[str], declared_splits: Sequence[str]
) -> bool:
    """Return whether `file` is in a directory of predictions, training runs, masks or plots.

    `unused_directory` is the topmost parent of `file` below which nothing was read, or "".
    """
    name = posixpath.basename(unused_directory)
    if is_auxiliary_name(name) or name in _RUN_DIRECTORIES:
        return True
    is_target = has_word(name, _TARGET_WORD) and not _is_unread_split_name(
        name, manifest_splits, declared_splits
    )
    return is_image(file) and (is_target or is_result_name(name))


def _is_unsupported_image(file: str, manifest_stems: Collection[str]) -> bool:
    """Return whether `file` is an image without a decoder, and not the raw original of a listed one."""
    stem, suffix = posixpath.splitext(posixpath.basename(file))
    return suffix.lower() in _UNSUPPORTED_IMAGE_SUFFIXES and stem not in manifest_stems


def _is_opaque_split(file: str, manifest_splits: Collection[str], declared_splits: Sequence[str]) -> bool:
    """Return whether `file` has no reader, and its path names a split that has no rows."""
    if posixpath.splitext(file)[1].lower() not in _OPAQUE_SUFFIXES or is_auxiliary_name(file):
        return False
    return any(_is_unread_split_name(name, manifest_splits, declared_splits) for name in file.split("/"))


def _is_unread_split_name(
    name: str, manifest_splits: Collection[str], declared_splits: Sequence[str]
) -> bool:
    return has_split_name(name, declared_splits) and find_mentioned_splits(name, declared_splits).isdisjoint(
        manifest_splits
    )


def _is_unread_table(
    directory: Path,
    file: str,
    index: _DatasetIndex,
    stems_by_split: Mapping[str, set[str]],
    settings: ManifestSettings,
) -> bool:
    """Return whether `file` is a table or a list that adds samples to those in `stems_by_split`."""
    stem, suffix = posixpath.splitext(posixpath.basename(file))
    if suffix.lower() in DISCOVERABLE_SUFFIXES:
        return _contains_samples(directory / file, index, settings)
    if suffix.lower() not in _LIST_SUFFIXES or stem in index.stems:
        return False  # a file with the stem of an image holds the annotations of that image
    names = _list_named_images(directory / file, index, settings.encoding)
    if not names:
        return names is None and has_split_name(file, settings.splits)
    # A second listing of a split that was read adds no sample: COCO's captions beside its instances.
    stems = set(map(get_stem, names))
    splits = find_mentioned_splits(stem, settings.splits) or find_mentioned_splits(file, settings.splits)
    return not any(stems <= stems_by_split.get(split, set()) for split in splits)


def _contains_samples(path: Path, index: _DatasetIndex, settings: ManifestSettings) -> bool:
    """Return whether the first rows of a table name images. One that cannot be parsed is assumed to."""
    if is_auxiliary_name(path.stem) or is_datacourt_output(path):
        return False
    try:
        rows = _read_first_rows(path, settings)
    except (DatacourtError, OSError):
        return True
    header_candidates = [
        set(map(normalize_name, row)) - _JSON_PUNCTUATION for row in rows[:HEADER_SEARCH_ROWS]
    ]
    cells = [cell for row in rows for cell in row]
    if path.name == _REPAIR_FILE and rows and _is_repaired_manifest(header_candidates[0], cells, index):
        return False
    stems = {get_stem(cell) for cell in cells if _is_image_reference(cell, index)}
    if is_result_name(path.name) or (stems and any(map(_OUTPUT_COLUMN.fullmatch, header_candidates[0]))):
        return not all(stem in index.manifest_stems for stem in stems)
    if any(map(is_image, cells)):
        return True
    if has_word(path.stem, _CLASS_LIST_WORD):
        return False
    # Any lookup table has an `id` column, so that name counts only if the other columns match too.
    return bool(stems) or any(
        index.path_key in keys and (index.path_key != "id" or keys.issubset(index.column_keys))
        for keys in header_candidates
    )


def _read_first_rows(path: Path, settings: ManifestSettings) -> list[list[str]]:
    """Return the header and the first rows. Text is split loosely: it need not be a valid table."""
    if not get_table_format(path).is_binary:
        return [_split_cells(line) for line in _read_head(path)]
    table = read_file(path, settings).table
    return [list(table), *map(list, islice(zip(*table.values(), strict=True), _HEAD_ROWS))]


def _is_repaired_manifest(header_keys: set[str], cells: Sequence[str], index: _DatasetIndex) -> bool:
    """Return whether a table has the manifest's columns, and names existing images of the manifest only.

    It may also name images that were deleted after the repair.
    """
    existing_stems = {stem for stem in map(get_stem, cells) if stem in index.stems}
    return (
        header_keys.issuperset(index.column_keys)
        and bool(existing_stems)
        and all(stem in index.manifest_stems for stem in existing_stems)
    )


def _list_named_images(path: Path, index: _DatasetIndex, encoding: str | None) -> list[str] | None:
    """Return the images that a text list or JSON document names, or None if it cannot be parsed."""
    if is_auxiliary_name(path.stem):
        return []
    try:
        if path.suffix.lower() == ".json":
            names = [name for name in _read_json_entries(path, encoding) if _is_image_reference(name, index)]
        else:
            names = _read_list_entries(path, index, encoding)
    except (DatacourtError, OSError):
        return None
    if is_result_name(path.name):
        return [name for name in names if get_stem(name) not in index.manifest_stems]
    return names


def is_datacourt_output(path: Path) -> bool:
    """Return whether `path` belongs to a report or a ledger, or is the repaired copy of a manifest."""
    if path.stem.endswith(".fixed"):
        return path.with_stem(path.stem.removesuffix(".fixed")).exists()
    if path.name == "samples.csv":
        return any(path.with_name(name).exists() for name in _REPORT_FILES)
    return path.suffix == ".jsonl" and path.with_name("heads").is_dir()


def _read_head(path: Path) -> list[str]:
    """Return the first lines that are not blank. Only their ASCII characters are reliable."""
    if not path.is_file():
        raise DatacourtError(f"{path.name} is not a regular file")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(LFS_POINTER_PREFIX):
        raise DatacourtError(f"{path.name} is a Git LFS pointer")
    text = head.replace(b"\0", b"").decode("utf-8-sig", errors="ignore")
    return [line for line in text.splitlines() if line.strip()][:_HEAD_ROWS]


def _split_cells(line: str) -> list[str]:
    """Split `line` at any separator, or else at whitespace. The query string of a URL is dropped."""
    cells = [cell.strip().partition("?")[0] for cell in _CELL_SEPARATOR.split(line)]
    return line.split() if len(cells) == 1 and not is_image(cells[0]) else cells


def _read_list_entries(path: Path, index: _DatasetIndex, encoding: str | None) -> list[str]:
    """Return the images that a text file names, provided that at least half of its first lines name one."""
    head = _read_head(path)
    image_line_count = sum(bool(_parse_list_line(line, index)) for line in head)
    if not head or image_line_count < len(head) / 2:
        return []
    lines = read_text(path, encoding).splitlines()
    return list(filter(None, (_parse_list_line(line, index) for line in lines)))


def _parse_list_line(line: str, index: _DatasetIndex) -> str | None:
    fields = _CELL_SEPARATOR.sub(" ", line).split()
    names = [*filter(is_image, fields), *fields[:1]]
    return next((name for name in names if _is_image_reference(name, index)), None)


def _is_image_reference(cell: str, index: _DatasetIndex) -> bool:
    """Return whether `cell` has an image suffix, or is the stem of one of the dataset's images."""
    may_be_class_id = cell.isdigit() and len(cell) <= _MAX_CLASS_ID_DIGITS
    return is_image(cell) or (not may_be_class_id and cell.rpartition("/")[2] in index.stems)


def _read_json_entries(path: Path, encoding: str | None) -> Sequence[str]:
    if path.is_file() and not _read_head(path):
        return []
    document = parse_json(read_text(path, encoding), path.name)
    if not isinstance(document, dict):
        return list(_iter_json_entries(document, _MAX_JSON_DEPTH))
    if "format_version" in document:  # a saved audit
        return []
    return list(_iter_json_entries(document.get("images", document), _MAX_JSON_DEPTH))


def _iter_json_entries(value: object, depth: int) -> Iterator[str]:
    """Yield the keys and list items down to `depth`, and the first image of each record in a list."""
    if isinstance(value, Mapping) and depth:
        yield from value
        for child in value.values():
            yield from _iter_json_entries(child, depth - 1)
    elif isinstance(value, list):
        for item in value:
            strings = _list_strings(item)
            first_image = next(filter(is_image, strings), None)
            yield from [first_image] if first_image else strings


def _list_strings(item: object) -> list[str]:
    """Return the strings among the values of a JSON object or array, or a scalar `item` if it is one."""
    if isinstance(item, dict):
        item = list(item.values())
    values = item if isinstance(item, list) else [item]
    return [value for value in values if isinstance(value, str)]
