"""Read a COCO annotation file as one row per image, labeled with the classes of its objects."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.formats.tabular import build_raw_table, format_cell, transpose_records
from pytest_datacourt.manifest.geometry import (
    BOX_COORDINATE_COUNT,
    BOX_TOLERANCE_PIXELS,
    build_box_from_corner,
    find_box_issue,
    format_box,
)
from pytest_datacourt.manifest.model import AnnotationIssueType, ManifestSettings, Task
from pytest_datacourt.manifest.table import RawTable

# These keys of an image record do not describe its content. All other keys become columns.
_IGNORED_IMAGE_KEYS = frozenset({"id", "coco_url", "flickr_url", "date_captured", "extra", "path"})
_PROBED_IMAGE_COUNT = 20


class _NamedRecord(Struct, frozen=True):
    id: int | str
    name: str = ""


class _Image(Struct, frozen=True, gc=False):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(Struct, frozen=True, gc=False):
    image_id: int | str
    category_id: int | str | None = None
    bbox: tuple[float, ...] | None = None


class _CocoDocument(Struct, frozen=True):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_NamedRecord] = []
    licenses: list[_NamedRecord] | None = None


def read_coco(document: dict[str, Any], path: Path, content: bytes, settings: ManifestSettings) -> RawTable:
    """Convert the `document` that was parsed from `content`, the bytes of the file at `path`."""
    name = format_path(path)
    try:
        coco = msgspec.convert(document, _CocoDocument, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"is neither a list of rows nor a COCO file: {error}", name) from error
    row_by_image_id = _index_images(coco.images, name)

    class_by_id = {str(category.id): category.name or str(category.id) for category in coco.categories}
    classes_by_row: list[set[str]] = [set() for _ in coco.images]
    issues, orphan_count = [], 0
    for annotation in coco.annotations:
        row = row_by_image_id.get(str(annotation.image_id))
        if row is None:
            orphan_count += 1
            continue
        if class_name := class_by_id.get(str(annotation.category_id)):
            classes_by_row[row].add(class_name)
        elif annotation.category_id is not None:
            issues.append((AnnotationIssueType.UNKNOWN_CLASS, str(annotation.category_id), [row]))
        if annotation.bbox and len(annotation.bbox) == BOX_COORDINATE_COUNT:
            box, image = build_box_from_corner(*annotation.bbox), coco.images[row]
            if kind := find_box_issue(box, image.width, image.height, BOX_TOLERANCE_PIXELS):
                issues.append((kind, format_box(box), [row]))

    image_columns = transpose_records(document["images"], name)
    columns = {key: values for key, values in image_columns if key not in _IGNORED_IMAGE_KEYS}
    columns["label"] = ["|".join(sorted(classes)) for classes in classes_by_row]
    if "license" in columns:
        license_by_id = {str(record.id): record.name for record in coco.licenses or ()}
        columns["license"] = [license_by_id.get(format_cell(id_), "") for id_ in columns["license"]]
    raw_table = build_raw_table(
        columns.items(),
        [0] * len(coco.images),
        name=name,
        base_directory=_find_image_directory(path, coco.images),
        content=content,
        settings=settings,
    )
    notes = (f"Annotations in {name} that name no listed image: {orphan_count:,}.",) if orphan_count else ()
    return replace(
        raw_table,
        search_root=_list_search_roots(path)[-1],
        task=Task.DETECTION,
        annotation_issues=tuple(raw_table.build_annotation_issue(*issue) for issue in issues),
        notes=notes,
    )


def _index_images(images: Sequence[_Image], name: str) -> dict[str, int]:
    """Return the row index of each image id. Raise InputError for a duplicate id."""
    row_by_id = {str(image.id): row for row, image in enumerate(images)}
    if len(row_by_id) < len(images):
        duplicate_id = next(image.id for row, image in enumerate(images) if row_by_id[str(image.id)] != row)
        raise InputError(f"two images have the id {duplicate_id}, so their annotations are ambiguous", name)
    return row_by_id


def _list_search_roots(path: Path) -> list[Path]:
    return [path.parent, path.parent.parent] if path.parent.name.lower() == "annotations" else [path.parent]


def _find_image_directory(path: Path, images: Sequence[_Image]) -> Path:
    """Return the first conventional directory that has one of `images`: COCO does not record it."""
    subset = path.stem.rpartition("_")[2]  # instances_val2017.json describes val2017/
    roots = _list_search_roots(path)
    subdirectories = (subset, f"images/{subset}", f"{subset}/images", "", "images", "data")
    file_names = [image.file_name for image in images[:_PROBED_IMAGE_COUNT]]
    for directory in (root / subdirectory for root in roots for subdirectory in subdirectories):
        if any(os.path.isfile(directory / file_name) for file_name in file_names):  # noqa: PTH113
            return directory
    # Without the images, each subset gets its own directory, so that equal names remain different files.
    return roots[-1] / subset if len(roots) > 1 else path.parent
