"""Read a YOLO dataset: a data.yaml that names the splits, and a label file of objects for each image."""

import glob
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path, PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.core import yaml as yamlfile
from pytest_datacourt.core.files import format_path, make_absolute
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.columns import EVAL, has_split_name, match_split
from pytest_datacourt.manifest.formats.directory import list_files
from pytest_datacourt.manifest.formats.files import decode_text, read_bytes, read_text
from pytest_datacourt.manifest.formats.tabular import build_raw_table, check_row_count
from pytest_datacourt.manifest.geometry import (
    BOX_COORDINATE_COUNT,
    build_box_from_center,
    find_box_issue,
    format_box,
)
from pytest_datacourt.manifest.model import AnnotationIssue, AnnotationIssueType, Box, ManifestSettings, Task
from pytest_datacourt.manifest.paths import (
    build_unread_error,
    compute_relative_path,
    is_excluded,
    is_hidden,
    is_image,
    normalize_paths,
)
from pytest_datacourt.manifest.table import RawTable, quote_cell, strip_zero_fraction

_BOX_TOLERANCE = 0.005  # how far rounding may move a box outside its image, as a fraction of the image size
_MIN_POLYGON_COORDINATE_COUNT = 6


class _Description(Struct, frozen=True):
    """The content of a data.yaml."""

    class_by_id: Mapping[str, str]
    root: str  # the `path` key
    entries_by_split: Mapping[str, Sequence[str]]  # image directories, or text files that list images
    other_entries: Sequence[str]  # the text values of all other keys, which may be paths too
    has_keypoints: bool


def read_yolo(path: Path, settings: ManifestSettings) -> RawTable:
    """Read the images of the data.yaml at `path`. The hash covers the rows and the label files."""
    name, description = format_path(path), _read_description(path, settings)
    images, splits = [], []
    notes: list[str] = []
    for split, entries in description.entries_by_split.items():
        for entry in entries:
            entry_images, entry_notes = _read_split_entry(split, entry, path, description.root, settings)
            images += entry_images
            notes += entry_notes
            splits += [split] * len(entry_images)
            check_row_count(len(images), name, settings)

    labels, issues = [], []
    digests = (sha256(), sha256(), sha256())  # of the label files as they are, with LF and with CRLF
    for row, image in enumerate(images):
        label_path = _get_label_path(image)
        text = read_text(label_path) if os.path.isfile(label_path) else ""  # noqa: PTH113
        lf_text = text.replace("\r\n", "\n")
        for digest, variant in zip(digests, (text, lf_text, lf_text.replace("\n", "\r\n")), strict=True):
            digest.update(sha256(variant.encode()).digest())
        label, image_issues = _parse_label_file(text, description, row, format_path(label_path))
        labels.append(label)
        issues += image_issues

    # Reports embed the images below the base directory, so the file's `path` key must not choose it.
    directory = path.parent
    paths = [compute_relative_path(image, directory) for image in images]
    columns = {"path": paths, "label": labels, "split": splits}
    raw_table = build_raw_table(
        columns.items(),
        [0] * len(paths),
        name=name,
        base_directory=directory,
        content=None,
        settings=settings,
    )
    for digest in digests:
        digest.update(raw_table.sha256.encode())
    exact_sha256, *equivalent_sha256s = (digest.hexdigest() for digest in digests)
    return replace(
        raw_table,
        sha256=exact_sha256,
        style=replace(raw_table.style, equivalent_sha256s=tuple(equivalent_sha256s)),
        task=Task.DETECTION,
        annotation_issues=tuple(issues),
        notes=tuple(notes),
    )


def _read_split_entry(
    split: str, entry: str, path: Path, root: str, settings: ManifestSettings
) -> tuple[list[Path], Sequence[str]]:
    """Return the images and notes of an `entry` of the data.yaml at `path`.

    Raise UnreadInputError if it has no image and is not excluded.
    """
    candidates = _resolve_entry(entry, path.parent, root)
    if candidates and is_excluded(compute_relative_path(candidates[0], path.parent), settings.exclude):
        return [], ()
    images, notes = _list_images(candidates[0], path.parent, settings) if candidates else ([], ())
    normalized_entry = PurePosixPath(entry).as_posix()
    if not images and not is_excluded(normalized_entry, settings.exclude):
        problem = "holds no image" if candidates else "does not exist"
        raise build_unread_error(
            f"`{split}` names {quote_cell(entry)}, which {problem}. Correct the path.",
            format_path(path),
            [glob.escape(normalized_entry)],
            settings.exclude,
        )
    return images, notes


def list_sources(path: Path, settings: ManifestSettings) -> list[str]:
    """Return the directories and lists that the splits name, relative to the directory of `path`.

    They include the candidates of `_resolve_entry` that are not read.
    """
    description = _read_description(path, settings)
    return [
        compute_relative_path(candidate, path.parent)
        for entries in description.entries_by_split.values()
        for entry in entries
        for candidate in _resolve_entry(entry, path.parent, description.root)
    ]


def list_neighbor_files(path: Path, images: Sequence[str], settings: ManifestSettings) -> list[str]:
    """Return the files that may belong to a split that `path` does not name, relative to its directory.

    A data.yaml often lies at the top of a repository, so only its other keys and the siblings of its splits
    are searched: images/* for images/train, and */images for train/images.
    """
    directory, description = path.parent, _read_description(path, settings)
    neighbors = {
        candidate
        for entry in description.other_entries
        for candidate in _resolve_entry(entry, directory, description.root)[:1]
        if not directory.is_relative_to(candidate)
    }
    for source in {*list_sources(path, settings), *map(posixpath.dirname, images)}:
        neighbors.update(_find_siblings(directory, source.split("/"), settings.splits))
    files = set()
    for neighbor in neighbors:
        name = compute_relative_path(neighbor, directory)
        files.update(list_files(neighbor, settings, f"{name}/") if neighbor.is_dir() else [name])
    return sorted(files)


def _find_siblings(directory: Path, parts: Sequence[str], declared_splits: Sequence[str]) -> Iterator[Path]:
    """Yield the likely splits beside the last of `parts` that names a split."""
    indices = [index for index, part in enumerate(parts) if has_split_name(part, declared_splits)]
    if not indices:
        return
    source = make_absolute(directory.joinpath(*parts[: indices[-1] + 1]))
    if not source.exists():
        return
    for sibling in source.parent.iterdir():
        has_labels = (sibling / "labels").is_dir() and (sibling / "images").is_dir()
        is_split = (
            source.parent.name == "images" or has_labels or has_split_name(sibling.name, declared_splits)
        )
        is_list = source.is_file() and sibling.suffix == source.suffix
        if (is_split or is_list) and not is_hidden(sibling.name):
            yield sibling


def _read_description(path: Path, settings: ManifestSettings) -> _Description:
    document = yamlfile.compose_file(path)
    nodes = yamlfile.read_mapping(document) if document else {}
    if "names" not in nodes:
        raise InputError("is not a YOLO dataset file: it has no `names`", format_path(path))
    if nodes["names"].tag.endswith(":map"):
        class_by_id = yamlfile.read_value(nodes["names"], dict[str, str])
    else:
        class_names = yamlfile.read_value(nodes["names"], tuple[str, ...])
        class_by_id = {str(index): name for index, name in enumerate(class_names)}
    root = yamlfile.read_value(nodes["path"], str) if "path" in nodes and nodes["path"].value else ""
    entries_by_split, other_entries = {}, []
    for key, node in nodes.items():
        if match_split(key, settings.splits) or key == EVAL:
            if node.value:
                entries_by_split[key] = yamlfile.read_value(node, tuple[str, ...])
        elif key not in ("path", "names"):
            items = node.value if node.tag.endswith(":seq") else [node]
            other_entries += [item.value for item in items if item.tag.endswith(":str") and item.value]
    return _Description(
        class_by_id, root, entries_by_split, other_entries, has_keypoints="kpt_shape" in nodes
    )


def _resolve_entry(entry: str, directory: Path, root: str) -> list[Path]:
    """Return the existing paths that `entry` can mean, in Ultralytics' order of preference.

    Ultralytics tries `entry` under `root`, and only then drops a leading ../, which Roboflow writes.
    `root` often names a directory of another machine, so `directory` is tried after it.
    """
    entry = entry.replace("\\", "/")
    bases = (make_absolute(directory / root), directory)
    candidates = [_join_path(base, path) for base in bases for path in (entry, entry.removeprefix("../"))]
    return [path for path in dict.fromkeys(candidates) if os.path.exists(path)]  # noqa: PTH110


def _join_path(base: Path, path: str) -> Path:
    """Join as the operating system does: `..` leaves the target of a symbolic link."""
    return make_absolute((base.resolve() if path.startswith("../") and base.is_symlink() else base) / path)


def _list_images(
    source: Path, directory: Path, settings: ManifestSettings
) -> tuple[list[Path], Sequence[str]]:
    """Return the images of a directory or list file, and the notes on its encoding."""
    if source.is_dir():
        prefix = f"{compute_relative_path(source, directory)}/".removeprefix("./")
        files = list_files(source, settings, prefix)
        return [source / file.removeprefix(prefix) for file in files if is_image(file)], ()
    decoded = decode_text(read_bytes(source), format_path(source), settings.encoding)
    paths = normalize_paths(decoded.text.splitlines(), str(source.parent))
    for line, path in enumerate(paths, 1):
        if path and not is_image(path):  # the message omits the line's text: `source` could be any file
            raise InputError("expected the path of an image", format_path(source), line)
    return [make_absolute(source.parent / path) for path in paths if path], decoded.notes


def _get_label_path(image: Path) -> Path:
    """Replace the last images/ of the path by labels/, if there is one, and the suffix by .txt."""
    head, separator, tail = image.as_posix().rpartition("/images/")
    path = f"{head}/labels/{tail}" if separator else tail
    return Path(f"{os.path.splitext(path)[0]}.txt")  # noqa: PTH122


def _parse_label_file(
    text: str, description: _Description, row: int, file: str
) -> tuple[str, list[AnnotationIssue]]:
    """Return one image's classes, sorted and joined by "|", and the issues of its objects."""
    classes, issues = set(), []
    for line, fields in enumerate(map(str.split, text.splitlines()), 1):
        if not fields:
            continue
        class_id = strip_zero_fraction(fields[0])
        try:
            box = _compute_bounding_box(list(map(float, fields[1:])), has_keypoints=description.has_keypoints)
        except ValueError as error:
            raise InputError(
                "expected a class id, then a box or the corners of a polygon", file, line
            ) from error
        line_issues = []
        if box_issue := find_box_issue(box, image_width=1, image_height=1, tolerance=_BOX_TOLERANCE):
            line_issues.append((box_issue, format_box(box)))
        if class_id in description.class_by_id:
            classes.add(description.class_by_id[class_id])
        else:
            line_issues.append((AnnotationIssueType.UNKNOWN_CLASS, class_id))
        issues += [
            AnnotationIssue(rows=(row,), kind=kind, detail=detail, file=file, line=line)
            for kind, detail in line_issues
        ]
    return "|".join(sorted(classes)), issues


def _compute_bounding_box(coordinates: Sequence[float], *, has_keypoints: bool) -> Box:
    """Return the box of (center x, center y, width, height), or the bounds of a polygon's x, y pairs.

    Coordinates are fractions of the image size. An odd number at the end is a confidence, and is ignored.
    """
    if len(coordinates) < BOX_COORDINATE_COUNT:
        raise ValueError(f"expected at least {BOX_COORDINATE_COUNT} coordinates, got {len(coordinates)}")
    if has_keypoints or len(coordinates) < _MIN_POLYGON_COORDINATE_COUNT:
        return build_box_from_center(*coordinates[:BOX_COORDINATE_COUNT])
    xs, ys = coordinates[:-1:2], coordinates[1::2]
    return Box(min(xs), min(ys), max(xs), max(ys))
