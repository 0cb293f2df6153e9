"""The manifest, the settings that control how it is read, and its annotation findings."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.core.files import make_absolute
from pytest_datacourt.core.findings import Finding, FindingKey, Stage
from pytest_datacourt.core.redaction import MappingRedaction, Redaction

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

TRAIN, VALIDATION, TEST = "train", "validation", "test"
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".dcm", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpeg", ".jpg"}
    | {".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
_MAX_LISTED_LINES = 3

# The explicit `min_length` makes the YAML reader accept "".
ColumnName = Annotated[str, Meta(min_length=0)]


class Task(StrEnum):
    CLASSIFICATION = "classification"
    MULTILABEL = "multilabel"
    REGRESSION = "regression"
    DETECTION = "detection"
    UNLABELLED = "unlabelled"


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


class Columns(Struct, frozen=True, kw_only=True):
    """The name of the column that has each role.

    In the settings, an omitted role is detected by its default names, and "" means that no column has it.
    """

    path: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of image paths or URLs."""
    id: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of sample ids. Without one, a row's id is its path."""
    label: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of class names or regression targets."""
    split: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of split names, such as train, validation and test."""
    fold: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of cross-validation folds. A blank or -1 is in no fold."""
    time: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of capture times. If it is declared here, plain numbers are read as seconds."""
    latitude: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of latitudes, in degrees."""
    longitude: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of longitudes, in degrees."""
    frame: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column that names the source image that each row was cropped from."""
    box: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """The four columns of each row's bounding box in pixels, or one column that has four numbers."""
    mask: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of segmentation mask paths."""
    source: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column that names where each image came from."""
    licence: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of each image's license."""
    annotator: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column that names who labeled each image."""
    annotation_version: Annotated[ColumnName | None, Redaction.KEEP] = None
    """The column of each label's annotation version."""


class ManifestSettings(Struct, frozen=True, kw_only=True):
    """How a manifest is read. These keys are at the top level of the settings file."""

    image_root: Annotated[str | None, Redaction.HIDE] = None
    """The directory or URL that image paths are relative to. By default, the manifest's directory."""
    columns: Columns = Columns()
    """The column for each role, where the default names do not apply."""
    encoding: Annotated[str | None, Redaction.KEEP] = None
    """The Python codec name of the manifest's text files. By default, UTF-8, UTF-16 or Windows-1252."""
    exclude: Annotated[tuple[str, ...], Redaction.HIDE] = ()
    """Shell patterns for the tables, lists, worksheets and image directories that are not part of the
    dataset.
    """
    group: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Group columns besides the automatic ones. Rows that share a value must be in one split."""
    exclude_groups: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Columns that are not group columns, although their names suggest it."""
    exact_ids: bool = False
    """Compare group ids as written, so that case, spacing, leading zeros and number format distinguish them.
    """
    task: Task | None = None
    """classification, multilabel, regression, detection or unlabelled. By default, it is inferred from the
    labels.
    """
    splits: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Every split name, earliest first. By default, train, validation and test."""
    derive: Annotated[dict[str, str], MappingRedaction(Redaction.KEEP, Redaction.HIDE)] = {}
    """New columns, by name. Each value is a regular expression whose first group is taken from each row's
    path.
    """
    date_order: DateOrder | None = None
    """day-first or month-first, for dates such as 01/02/2024. By default, it is inferred from the column."""
    allow_remote: bool = False
    """Allow images to be read from URLs."""
    mask_values: tuple[int, ...] = ()
    """The pixel values that a mask may have. If empty, masks are not opened."""
    max_rows: Annotated[int, Meta(ge=1)] = 5_000_000
    """The maximum number of rows. A longer manifest stops the run."""
    max_cell_length: Annotated[int, Meta(ge=100, le=2**30)] = 1_000_000
    """The maximum length of a cell, in characters. A longer cell stops the run."""


class Box(Struct, frozen=True, gc=False):
    """A bounding box, in pixels or in fractions of the image size."""

    left: float
    top: float
    right: float
    bottom: float


class Position(Struct, frozen=True, gc=False):
    """A GPS position, in degrees."""

    latitude: float
    longitude: float


class AnnotationIssueType(StrEnum):
    LABEL_SPELLING = "label_spelling"  # labels that differ only by case or spaces
    UNKNOWN_CLASS = "unknown_class"
    BOX_OUTSIDE = "box_outside"
    BOX_DEGENERATE = "box_degenerate"
    MASK_VALUE = "mask_value"
    MASK_UNREADABLE = "mask_unreadable"


_MESSAGE_BY_ISSUE_TYPE = {
    AnnotationIssueType.LABEL_SPELLING: "labels differ only by case or spaces",
    AnnotationIssueType.UNKNOWN_CLASS: "a class id is not declared",
    AnnotationIssueType.BOX_OUTSIDE: "a box lies outside its image",
    AnnotationIssueType.BOX_DEGENERATE: "a box has no area",
    AnnotationIssueType.MASK_VALUE: "a mask holds undeclared values",
    AnnotationIssueType.MASK_UNREADABLE: "a mask cannot be read",
}


class AnnotationIssue(Finding, frozen=True, kw_only=True):
    """An annotation that is invalid, or inconsistent with the rest of its dataset."""

    key_kinds = ("annotation",)
    stages = (Stage.INVENTORY, Stage.ANNOTATIONS)

    kind: AnnotationIssueType
    detail: Annotated[str, Redaction.HIDE]
    """The offending values: the spellings, the class id, the box or the mask values."""
    file: Annotated[str, Redaction.FILE]
    line: Annotated[int | None, Redaction.LINE] = None

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        for row in self.rows:
            yield "annotation", self.kind, self.detail, row_keys[row]

    def format_message(self, manifest: "Manifest") -> str:
        return f"{_MESSAGE_BY_ISSUE_TYPE[self.kind]}: {self.detail}"

    def format_fix(self, audit: "Audit") -> str | None:
        return "correct the annotations at these locations"

    def get_location(self, manifest: "Manifest") -> tuple[str, int]:
        return self.file, self.line or 0


class SourceTable(Struct, frozen=True, kw_only=True):
    """A file or worksheet that holds consecutive rows of a manifest."""

    path: Annotated[str, Redaction.FILE]
    """The absolute path of the file."""
    sha256: Annotated[str, Redaction.KEEP]
    """The hash of the file when it was read."""
    lines: Sequence[int]
    """The line number of each row."""
    codec: Annotated[str | None, Redaction.KEEP] = None
    """The text encoding, or None for a binary format."""
    split: Annotated[str | None, Redaction.PARTITION] = None
    """The split that its name indicates, if several tables were joined."""
    is_editable: bool = True
    """False if the manifest's rows or columns are not the file's own."""
    worksheet: Annotated[str | None, Redaction.HIDE] = None
    header_line: int = 0
    header: Annotated[tuple[str, ...], Redaction.CLEAR] = ()
    """The column names by index, in a format that has a header."""


class SourceFormat(Struct, frozen=True, kw_only=True):
    """How a manifest was serialized, so that an edited version can differ from it only in the edits."""

    source_tables: tuple[SourceTable, ...] = ()
    """In row order."""
    declared_encoding: Annotated[str | None, Redaction.KEEP] = None
    separator: Annotated[str, Redaction.KEEP] = ","
    line_ending: Annotated[str, Redaction.KEEP] = "\n"
    byte_order_mark: bool = False
    escapes_formulas: bool = True
    """False for delimited text in which no formula is escaped with an apostrophe."""
    typed_columns: Annotated[Mapping[str, Sequence[object]], Redaction.CLEAR] = {}
    """The original values of each column that is not all strings."""
    arrow_types: Annotated[Mapping[str, object], Redaction.CLEAR] = {}
    """The type of each column of a Parquet file."""
    worksheet_titles: Annotated[tuple[str, ...], Redaction.CLEAR] = ()
    """All titles of the workbook, including those that were not read."""
    equivalent_sha256s: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """The manifest's hash with LF and with CRLF line endings, for a layout that has no source table."""


class TableEdits(Struct, frozen=True, kw_only=True):
    """Changes to a manifest. A column that its file lacks is appended."""

    cells: Mapping[str, Mapping[int, object]]  # new values, by column name and row index
    dropped_rows: frozenset[int]


class Manifest(Struct, frozen=True, kw_only=True):
    """A validated manifest, stored by column. Every per-row sequence has `len(manifest)` entries."""

    name: Annotated[str, Redaction.KEEP]
    """The path, as messages show it."""
    sha256: Annotated[str, Redaction.KEEP]
    image_root: Annotated[str, Redaction.HIDE]
    """An absolute directory or a URL."""
    is_root_declared: bool = False
    """Whether the `image_root` setting is set. If not, paths are relative to the manifest's directory."""
    image_search_root: Annotated[str | None, Redaction.CLEAR] = None
    """Where the search for `image_root` began, if there was one. Its result may be a link to any directory.
    """

    files: Sequence[str]
    """The file that holds each row, as messages show it."""
    lines: Sequence[int]
    """The line number of each row, from 1; 0 if the layout has no lines."""
    table: Mapping[str, Sequence[str]]
    """The cells of every column as written, followed by the derived columns."""
    columns: Columns
    """The column that was found for each role."""
    derived: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """The columns that come from the `derive` setting or from the image files."""
    style: SourceFormat = SourceFormat()

    paths: Sequence[str]
    """The image paths as written."""
    locations: Sequence[str]
    """The normalized paths, one spelling per file: relative to `image_root`, absolute or a URL."""
    ids: Sequence[str]
    """The cells of the id column, or else the locations."""

    task: Task
    labels: Annotated[Sequence[str] | None, Redaction.LABEL] = None
    """Blank for an unlabeled row. Several classes are sorted and joined by "|"."""
    classes: Annotated[Sequence[tuple[str, ...]] | None, Redaction.LABEL] = None
    """The classes of each row, for multi-label and detection tasks."""
    one_hot_columns: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """The 0/1 columns that the labels come from, if there is no label column."""
    targets: Sequence[float | None] | None = None
    """The value of each row, for a regression task."""

    splits: Annotated[Sequence[str] | None, Redaction.PARTITION] = None
    """Common spellings are normalized to TRAIN, VALIDATION and TEST. Blank for a row in no split."""
    split_order: Annotated[tuple[str, ...], Redaction.PARTITION] = ()
    """The splits that have rows, earliest first."""
    folds: Annotated[Sequence[str] | None, Redaction.PARTITION] = None
    """Blank for a row in no fold."""
    groups: Annotated[Mapping[str, Sequence[str]], MappingRedaction(Redaction.KEEP, Redaction.ID)] = {}
    """The canonical group ids, by column. Blank for a missing id."""

    times: Annotated[Sequence[float | None] | None, Redaction.CLEAR] = None
    """Unix times in seconds. A time with no time zone is read as UTC."""
    positions: Annotated[Sequence[Position | None] | None, Redaction.CLEAR] = None
    boxes: Sequence[Box | None] | None = None

    annotation_issues: tuple[AnnotationIssue, ...] = ()
    id_like_columns: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Columns that resemble group ids, but are not used as such."""
    notes: tuple[str, ...] = ()
    """Sentences on what was inferred or left out, which every run prints."""

    def __len__(self) -> int:
        return len(self.paths)

    def get_sort_key(self, row: int) -> tuple[int, str, str]:
        """Return a sort key for `row` that is independent of the row order: split, label and location."""
        split_index = (*self.split_order, "").index(self.splits[row]) if self.splits else 0
        return split_index, self.labels[row] if self.labels else "", self.locations[row]

    def format_location(self, row: int) -> str:
        """Return "file:line" for `row`, or only the file if the format has no lines."""
        line = self.lines[row]
        return f"{self.files[row]}:{line}" if line else self.files[row]

    def format_lines(self, rows: Sequence[int], total_count: int = 0) -> str:
        """Return "lines 4, 9, 13, ...", or the paths if the format has no lines.

        `total_count` is the number of rows, if `rows` holds only the first of them.
        """
        listed_rows = rows[:_MAX_LISTED_LINES]
        ellipsis = ", ..." if max(total_count, len(rows)) > len(listed_rows) else ""
        if all(self.lines[row] and self.files[row] == self.name for row in listed_rows):
            noun = "line" if len(listed_rows) == 1 and not ellipsis else "lines"
            return f"{noun} {', '.join(str(self.lines[row]) for row in listed_rows)}{ellipsis}"
        locations = (self.format_location(row) if self.lines[row] else self.paths[row] for row in listed_rows)
        return ", ".join(locations) + ellipsis

    def format_row(self, row: int) -> str:
        """Return the row's image path, followed by its line if the format has lines."""
        return f"{self.paths[row]} ({self.format_lines([row])})" if self.lines[row] else self.paths[row]

    def get_editable_path(self) -> Path | None:
        """Return the one file whose rows and columns are the manifest's, if there is one."""
        sources, path = self.style.source_tables, make_absolute(self.name)
        is_editable = all(source.is_editable and Path(source.path) == path for source in sources)
        return path if is_editable and sum(len(source.lines) for source in sources) == len(self) else None
