"""The table formats. Every list of table suffixes in the package is derived from `TABLE_FORMATS`.

To add a format, write a module with its read, edit and serialize functions, and add an entry here.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.errors import require_extra
from pytest_datacourt.manifest.formats import delimited, json_records, parquet, workbook
from pytest_datacourt.manifest.model import Manifest, ManifestSettings, TableEdits
from pytest_datacourt.manifest.table import RawTable


class TableFormat(Struct, frozen=True, kw_only=True):
    """A file format that holds one manifest row per record. Its module imports its library lazily."""

    name: str  # as messages show it
    # Lowercase suffixes that identify a table. Files with these are discovered in a dataset directory.
    suffixes: tuple[str, ...] = ()
    # Suffixes that other kinds of file have too. A file with one is a table if it is given as the manifest.
    generic_suffixes: tuple[str, ...] = ()
    read: Callable[[Path, ManifestSettings], RawTable]
    # Applies edits to the content of the file that the manifest was read from, and keeps everything else.
    edit: Callable[[bytes, Manifest, TableEdits], bytes]
    # Builds a new file from typed columns. None if only an existing file can be edited.
    serialize: Callable[[Mapping[str, Sequence[object]], Manifest], bytes] | None
    is_binary: bool = False
    extra: str | None = None  # the extra of this package that installs `required_modules`
    required_modules: tuple[str, ...] = ()

    def check_installed(self, action: str) -> None:
        """Raise DatacourtError if the extra is missing. `action` is "Reading" or "Writing"."""
        if self.extra:
            require_extra(self.extra, f"{action} {self.name}", *self.required_modules)


_CSV = TableFormat(
    name="CSV",
    suffixes=(".csv",),
    generic_suffixes=(".txt",),
    read=delimited.read_delimited,
    edit=delimited.edit_delimited,
    serialize=delimited.serialize_csv,
)
_XLSX = TableFormat(
    name="xlsx",
    suffixes=(".xlsx",),
    read=workbook.read_workbook,
    edit=workbook.edit_workbook,
    serialize=workbook.serialize_workbook,
    is_binary=True,
    extra="tables",
    required_modules=("openpyxl",),
)
TABLE_FORMATS = (
    _CSV,
    TableFormat(
        name="TSV",
        suffixes=(".tsv",),
        read=delimited.read_delimited,
        edit=delimited.edit_delimited,
        serialize=delimited.serialize_tsv,
    ),
    TableFormat(
        name="JSON Lines",
        suffixes=(".jsonl", ".ndjson"),
        read=json_records.read_json_lines,
        edit=json_records.edit_json_lines,
        serialize=json_records.serialize_json_lines,
    ),
    TableFormat(
        name="JSON",
        generic_suffixes=(".json",),
        read=json_records.read_json,
        edit=json_records.edit_json_array,
        serialize=json_records.serialize_json_array,
    ),
    TableFormat(
        name="Parquet",
        suffixes=(".parquet",),
        read=parquet.read_parquet,
        edit=parquet.edit_parquet,
        serialize=parquet.serialize_parquet,
        is_binary=True,
        extra="tables",
        required_modules=("pyarrow",),
    ),
    _XLSX,
    replace(_XLSX, suffixes=(".xlsm",), serialize=None),
)

_FORMAT_BY_SUFFIX = {
    suffix: table_format
    for table_format in TABLE_FORMATS
    for suffix in (*table_format.suffixes, *table_format.generic_suffixes)
}
TABLE_SUFFIXES = tuple(_FORMAT_BY_SUFFIX)
DISCOVERABLE_SUFFIXES = tuple(suffix for table_format in TABLE_FORMATS for suffix in table_format.suffixes)
# One suffix for each format that any manifest can be converted to.
OUTPUT_SUFFIXES = tuple(
    (*table_format.suffixes, *table_format.generic_suffixes)[0]
    for table_format in TABLE_FORMATS
    if table_format.serialize
)


def get_table_format(path: Path) -> TableFormat:
    """Return the format for the suffix of `path`. An unknown suffix means delimited text."""
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower(), _CSV)


def is_yolo_description(path: Path) -> bool:
    """Return whether `path` has the suffix of a YOLO dataset file, such as data.yaml."""
    return path.suffix.lower() in (".yaml", ".yml")


def read_file(path: Path, settings: ManifestSettings) -> RawTable:
    """Read a table or a YOLO dataset file, according to the suffix of `path`."""
    if is_yolo_description(path):
        from pytest_datacourt.manifest.formats.yolo import read_yolo  # no other layout needs PyYAML

        return read_yolo(path, settings)
    table_format = get_table_format(path)
    table_format.check_installed("Reading")
    return table_format.read(path, settings)
