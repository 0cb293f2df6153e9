"""Read and write Parquet files. The registry checks that pyarrow is installed."""

import io
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.formats.files import check_byte_count, read_bytes
from pytest_datacourt.manifest.formats.tabular import (
    build_raw_table,
    check_row_count,
    check_shape,
    format_cell,
    get_column_names,
)
from pytest_datacourt.manifest.model import Manifest, ManifestSettings, SourceTable, TableEdits
from pytest_datacourt.manifest.table import RawTable

_BATCH_ROW_COUNT = 256
# The compression names in a file's metadata that the writer spells differently.
_CODEC_BY_COMPRESSION = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}


def read_parquet(path: Path, settings: ManifestSettings) -> RawTable:
    import pyarrow
    from pyarrow import parquet

    name, content = format_path(path), read_bytes(path)
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        check_row_count(file.metadata.num_rows, name, settings)
        check_shape(file.metadata.num_rows, file.metadata.num_columns, name)
        # The decoded size is measured: dictionary encoding makes the sizes in the metadata far smaller.
        batches, byte_count = [], 0
        for batch in file.iter_batches(_BATCH_ROW_COUNT, use_threads=False):
            batches.append(batch)
            byte_count += batch.nbytes
            check_byte_count(byte_count, name)
        table = pyarrow.Table.from_batches(batches, file.schema_arrow)
        columns = list(zip(table.column_names, (column.to_pylist() for column in table.columns), strict=True))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"cannot be read as Parquet: {error}", name) from error
    if any(isinstance(values[0], dict) and values[0].get("bytes") for _, values in columns if values):
        raise InputError("holds the images themselves. Save them as files, and list their paths.", name)
    lines, header = range(1, table.num_rows + 1), get_column_names(table.column_names)
    raw_table = build_raw_table(
        columns, lines, name=name, base_directory=path.parent, content=content, settings=settings
    )
    style = replace(
        raw_table.style,
        source_tables=(SourceTable(path=str(path), sha256=raw_table.sha256, lines=lines, header=header),),
        declared_encoding=settings.encoding,
        arrow_types=dict(zip(header, table.schema.types, strict=True)),
    )
    return replace(raw_table, style=style)


def serialize_parquet(columns: Mapping[str, Sequence[object]], manifest: Manifest) -> bytes:
    import pyarrow

    arrow_types = manifest.style.arrow_types
    arrays = {name: _build_array(values, arrow_types.get(name)) for name, values in columns.items()}
    return _serialize_table(pyarrow.table(arrays))


def edit_parquet(content: bytes, manifest: Manifest, edits: TableEdits) -> bytes:
    """Return the file with the edited columns replaced. Types, metadata and compression are kept."""
    import pyarrow
    from pyarrow import parquet

    file = parquet.ParquetFile(pyarrow.BufferReader(content))
    table, header = file.read(use_threads=False), manifest.style.source_tables[0].header
    options = _get_writer_options(file.metadata)
    if options["use_deprecated_int96_timestamps"]:
        table = _reread_overflowing_timestamps(table, content)
    retyped_names = set()
    for name, values in edits.cells.items():
        if name not in header:
            table = table.append_column(name, _build_array(list(map(values.get, range(len(table)))), None))
            continue
        index = header.index(name)
        field, array = table.field(index), _edit_column(table.column(index), values)
        if array.type != field.type:
            retyped_names.add(field.name)
        field = field.with_type(array.type).with_nullable(field.nullable or array.null_count > 0)
        table = table.set_column(index, field, array)
    # Slices, because `filter` is not implemented for every type.
    boundaries = pairwise([-1, *sorted(edits.dropped_rows), len(table)])
    table = pyarrow.concat_tables(table.slice(before + 1, end - before - 1) for before, end in boundaries)
    metadata = {**(file.metadata.metadata or {}), **(file.schema_arrow.metadata or {})}
    metadata.pop(b"ARROW:schema", None)
    if retyped_names and b"pandas" in metadata:
        metadata[b"pandas"] = _remove_pandas_dtypes(metadata[b"pandas"], retyped_names)
    table = table.combine_chunks().replace_schema_metadata(metadata or None)
    return _serialize_table(table, **options)


def _reread_overflowing_timestamps(table: Any, content: bytes) -> Any:
    """Return `table`, or the file `content` read in microseconds if nanoseconds overflowed.

    INT96 timestamps are read as nanoseconds by default, which wrap around for a date such as 9999-12-31.
    """
    import pyarrow
    from pyarrow import parquet

    file = parquet.ParquetFile(pyarrow.BufferReader(content), coerce_int96_timestamp_unit="us")
    microsecond_table = file.read()
    try:
        microsecond_table.cast(table.schema)
    except pyarrow.ArrowInvalid:
        return microsecond_table
    return table


def _edit_column(column: Any, new_values: Mapping[int, object]) -> Any:
    """Return the Arrow `column` with `new_values`, by row index, in its own type if that can hold them."""
    import pyarrow

    values = [new_values.get(row, value) for row, value in enumerate(column.to_pylist())]
    if not pyarrow.types.is_dictionary(column.type):
        return _build_array(values, column.type)
    # The categories keep their order, since their indices are the codes.
    old_categories = [value for chunk in column.chunks for value in chunk.dictionary.to_pylist()]
    categories = [value for value in dict.fromkeys([*old_categories, *values]) if value is not None]
    code_by_value = {value: code for code, value in enumerate(categories)}
    return pyarrow.DictionaryArray.from_arrays(
        _build_array(list(map(code_by_value.get, values)), column.type.index_type),
        _build_array(categories, column.type.value_type),
        ordered=column.type.ordered,
    )


def _build_array(values: Sequence[object], arrow_type: object) -> Any:
    """Return `values` as the first type that holds them: `arrow_type`, an inferred type, or string."""
    import pyarrow

    for candidate_type in (arrow_type, None):
        with suppress(pyarrow.ArrowException, OverflowError, TypeError, ValueError):
            array = pyarrow.array(values, candidate_type)
            if candidate_type is None:
                return array
            # Conversion to an explicit type truncates fractions and drops struct fields without an error.
            if list(map(format_cell, array.to_pylist())) == list(map(format_cell, values)):
                return array
    texts = [
        None if value is None else format_cell(value).encode(errors="backslashreplace") for value in values
    ]
    return pyarrow.array(texts, pyarrow.string())


def _remove_pandas_dtypes(pandas_metadata: bytes, column_names: Collection[str]) -> bytes:
    """Reset the recorded dtype of `column_names`, so that pandas does not cast them back to it."""
    document = json.loads(pandas_metadata)
    for column in document.get("columns", ()):
        if column.get("field_name") in column_names:
            column.update(pandas_type="object", numpy_type="object", metadata=None)
    return json.dumps(document).encode()


def _get_writer_options(metadata: Any) -> dict[str, object]:
    """Return the `write_table` options that reproduce the storage of the file with this `metadata`."""
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    columns = [row_groups[0].column(index) for index in range(metadata.num_columns)]
    return {
        "compression": _CODEC_BY_COMPRESSION.get(columns[0].compression, columns[0].compression),
        "row_group_size": max(row_group.num_rows for row_group in row_groups),
        "use_deprecated_int96_timestamps": any(column.physical_type == "INT96" for column in columns),
    }


def _serialize_table(table: Any, **options: object) -> bytes:
    import pyarrow
    from pyarrow import parquet

    buffer = io.BytesIO()
    try:
        parquet.write_table(table, buffer, **options)
    except pyarrow.ArrowException as error:
        raise DatacourtError(f"Parquet cannot hold this manifest ({error}). Write .jsonl instead.") from error
    return buffer.getvalue()
