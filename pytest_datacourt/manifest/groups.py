"""Detect and read the group columns. Rows that share a group id must be in one partition."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from posixpath import basename

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.core.columns import Column, get_distinct_values
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.manifest.columns import filter_columns, require_column, split_words
from pytest_datacourt.manifest.ids import is_anonymized, normalize_ids
from pytest_datacourt.manifest.model import Columns, Manifest, ManifestSettings
from pytest_datacourt.manifest.table import AMBIGUOUS_PLACEHOLDERS, RawTable, quote_cell

DICOM_COLUMN = "dicom_patient_id"

# The `_NAME` patterns match normalized column names.
_SOURCE_IMAGE_NAME = re.compile(
    "(source|src|original|orig|parent)(image|img|photo)(id|name|path|file|filename)?"
)
_GROUP_NAME = re.compile(
    "(group|object)(id)?"
    "|(anon|source|src|original|orig|parent)?("
    "(patient|subject|participant|case|video)(id|uid|uuid|no|nr|nbr|num|number|#|code|key|identifier)?"
    "|(lesion|study|exam|slide|specimen|donor|animal|person|individual)(id|uid|uuid)"
    "|patientname|video(name|path|file|filename)|(study|series)instanceuid|mrn)"
)
# These columns may hold the class itself, as in face identification.
_POSSIBLE_LABEL_NAME = re.compile("group|object|subject|case|participant|(animal|person|individual)id")
# With fewer rows per class, one object per class is as likely as a second label column.
_MIN_ROWS_PER_DUPLICATED_LABEL = 3
_BOOLEAN_VALUE_SETS = (frozenset({"", "true", "false"}), frozenset({"", "yes", "no"}))

_ID_WORD = re.compile(
    r"id|uid|uuid|guid|patient|subject|participant|person|identity|individual|lesion|specimen|slide|study"
    r"|series|case|video|clip|sequence|track|burst|scene|session|site|location|camera|photographer|serial"
)
_ALPHANUMERIC_CODE = re.compile(r"[^\W\d_]+[-_]?\d[\w-]*")  # such as K-17
_MIN_CODE_COUNT = 3


class ParsedGroups(Struct, frozen=True):
    ids_by_column: Mapping[str, Sequence[str]]
    notes: tuple[str, ...]


def is_column_listed(column: str, names: Iterable[str]) -> bool:
    """Return whether `column` matches any of `names`, ignoring case, spaces, `_` and `-`."""
    return bool(filter_columns([column], names))


def is_source_image_column(column: str) -> bool:
    """Return whether `column` names the image that each row was cropped or augmented from."""
    return _SOURCE_IMAGE_NAME.fullmatch(normalize_name(column)) is not None


def format_column_setting(setting: str, columns: Iterable[str]) -> str:
    """Return the YAML line that sets `setting` to `columns`."""
    names = (name if name.isidentifier() else json.dumps(name, ensure_ascii=False) for name in columns)
    return f"{setting}: [{', '.join(names)}]"


def format_exclude_groups(column: str, settings: ManifestSettings) -> str:
    """Return the YAML line that adds `column` to the `exclude_groups` setting."""
    return format_column_setting("exclude_groups", [*settings.exclude_groups, column])


def find_group_columns(raw_table: RawTable, columns: Columns, settings: ManifestSettings) -> list[str]:
    """Return the declared group columns, and then the automatic ones that are not excluded."""
    for name in settings.group:
        if is_column_listed(name, settings.exclude_groups):
            raise DatacourtError(f"'{name}' is in both `group` and `exclude_groups`. Remove it from one.")
    # DICOM_COLUMN may be declared although it is only added once the images are read.
    declared_columns = [
        require_column(raw_table, name, "a group")
        for name in settings.group
        if not is_column_listed(name, [DICOM_COLUMN]) or is_column_listed(name, raw_table.table)
    ]
    automatic_columns = [
        column
        for column in raw_table.table
        if (_GROUP_NAME.fullmatch(normalize_name(column)) or is_source_image_column(column))
        and column not in (columns.path, columns.label, columns.split)
        and not is_column_listed(column, settings.exclude_groups)
    ]
    return list(dict.fromkeys([*declared_columns, *sorted(automatic_columns)]))


def read_groups(
    raw_table: RawTable,
    columns: Sequence[str],
    locations: Sequence[str],
    labels: Sequence[str] | None,
    settings: ManifestSettings,
) -> ParsedGroups:
    """Return the canonical ids of `columns`. An automatic column that holds no ids is omitted with a note."""
    ids_by_column, notes = {}, []
    for column in columns:
        cells = raw_table.table[column]
        ids = normalize_ids(cells, exact=settings.exact_ids)
        is_declared = is_column_listed(column, settings.group)
        skip_note = None if is_declared else _explain_non_group_column(column, cells, ids, labels)
        if skip_note:
            notes.append(skip_note)
            continue
        ids_by_column[column] = (
            _fill_missing_sources(ids, locations) if is_source_image_column(column) else ids
        )
        for id_ in _find_ambiguous_placeholders(ids):
            row_count = ids.count(id_)
            if row_count > 1:
                notes.append(
                    f"{column} {quote_cell(id_)} is taken as a real id, which links its {row_count:,} rows. "
                    "Leave those cells blank if it means unknown."
                )
    return ParsedGroups(ids_by_column, tuple(notes))


def _explain_non_group_column(
    column: str, cells: Sequence[str], ids: Sequence[str], labels: Sequence[str] | None
) -> str | None:
    """Return a note on why the values of an automatic group column are not ids, or None if they are."""
    unique_ids = get_distinct_values(ids)
    if unique_ids == {""}:
        if is_anonymized(cells):
            return f"Column {quote_cell(column)} is anonymized in every row, so it is not used as a group."
        return None
    if any(all(id_.casefold() in values for id_ in unique_ids) for values in _BOOLEAN_VALUE_SETS):
        return f"Column {quote_cell(column)} holds only boolean values, so it is not used as a group."
    if (
        labels
        and _POSSIBLE_LABEL_NAME.fullmatch(normalize_name(column))
        and _is_duplicate_of_labels(ids, labels)
    ):
        return (
            f"Column {quote_cell(column)} only mirrors the label, so it is not used as a group. "
            "Declare it as one if it does name objects."
        )
    return None


def _is_duplicate_of_labels(ids: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether `ids` and `labels` correspond one-to-one, in a way that is unlikely to be chance."""
    label_by_id: dict[str, str] = {}
    id_by_label: dict[str, str] = {}
    for id_, label in zip(ids, labels, strict=True):
        if not id_ or not label:
            continue
        if label_by_id.setdefault(id_, label) != label or id_by_label.setdefault(label, id_) != id_:
            return False
    if not label_by_id or len(label_by_id) != len(set(ids) - {""}):
        return False
    has_equal_names = all(normalize_name(id_) == normalize_name(label) for id_, label in label_by_id.items())
    return has_equal_names or 1 < len(label_by_id) <= len(ids) / _MIN_ROWS_PER_DUPLICATED_LABEL


def _fill_missing_sources(sources: Sequence[str], locations: Sequence[str]) -> Sequence[str]:
    """Give each row without a source its own file as the id, if `sources` name files of the manifest.

    An augmented image then shares its id with its original.
    """
    if "" not in get_distinct_values(sources):
        return sources
    locations_by_name = defaultdict(set)
    for source, location in zip(sources, locations, strict=True):
        if not source:
            file_name = basename(location)
            for name in (location, file_name, file_name.rpartition(".")[0]):
                locations_by_name[name].add(location)
    source_by_location = {}
    for source in sorted(get_distinct_values(sources) - {""}):
        matching_locations = locations_by_name.get(source, set())
        if len(matching_locations) == 1:
            source_by_location[next(iter(matching_locations))] = source
    if not source_by_location:
        return sources
    return Column(
        source or source_by_location.get(location, location)
        for source, location in zip(sources, locations, strict=True)
    )


def _find_ambiguous_placeholders(ids: Sequence[str]) -> list[str]:
    spellings = {
        spelling for text in AMBIGUOUS_PLACEHOLDERS for spelling in (text, text.upper(), text.title())
    }
    return sorted(get_distinct_values(ids) & spellings)


def get_column_ids(manifest: Manifest, column: str, settings: ManifestSettings) -> Sequence[str]:
    """Return the canonical id of each row in any `column`, as if it were a group column."""
    if column in manifest.groups:
        return manifest.groups[column]
    return normalize_ids(manifest.table[column], exact=settings.exact_ids)


def add_dicom_column(
    manifest: Manifest, patients: Sequence[tuple[str, str]], settings: ManifestSettings
) -> Manifest:
    """Return `manifest` with DICOM_COLUMN, if a file has a PatientID or the settings declare the column.

    `patients` has the (PatientID, IssuerOfPatientID) of each row, with "" for a missing value. It may be
    empty if no row has a PatientID.
    """
    is_declared = is_column_listed(DICOM_COLUMN, settings.group)
    if any(patient_id for patient_id, _ in patients):
        cells = _qualify_patient_ids(patients, exact=settings.exact_ids)
    elif is_declared and not is_column_listed(DICOM_COLUMN, manifest.table):
        cells = Column([""] * len(manifest))
    else:
        return manifest
    manifest = replace(
        manifest, table={**manifest.table, DICOM_COLUMN: cells}, derived=(*manifest.derived, DICOM_COLUMN)
    )
    if is_column_listed(DICOM_COLUMN, settings.exclude_groups):
        return manifest
    ids = normalize_ids(cells, exact=settings.exact_ids)
    if not is_declared and not any(ids):
        note = "Every DICOM PatientID is a placeholder, so the files have no patient group."
        return replace(manifest, notes=(*manifest.notes, note))
    notes = [f"The group column {DICOM_COLUMN} was read from the DICOM files."] if any(ids) else []
    return replace(manifest, groups={**manifest.groups, DICOM_COLUMN: ids}, notes=(*manifest.notes, *notes))


def _qualify_patient_ids(patients: Sequence[tuple[str, str]], *, exact: bool) -> Column:
    """Return each row's PatientID. An id that several issuers use becomes "id@issuer"."""
    cells = [patient_id for patient_id, _ in patients]
    ids = normalize_ids(cells, exact=exact)
    issuers = normalize_ids([issuer for _, issuer in patients], exact=exact)
    issuer_counts = Counter(id_ for id_, issuer in set(zip(ids, issuers, strict=True)) if id_ and issuer)
    return Column(
        f"{id_}@{issuer}" if issuer and issuer_counts[id_] > 1 else cell
        for cell, id_, issuer in zip(cells, ids, issuers, strict=True)
    )


def find_id_like_columns(raw_table: RawTable, columns: Collection[str]) -> tuple[str, ...]:
    """Return the `columns` that have repeated values, and the name or the value format of an id."""
    return tuple(sorted(column for column in columns if _is_id_like(column, raw_table.table[column])))


def _is_id_like(column: str, cells: Sequence[str]) -> bool:
    values = get_distinct_values(cells) - {""}
    if not values or len(values) == len(cells) - cells.count(""):
        return False
    words = split_words(column)
    if words and _ID_WORD.fullmatch(words[-1].lower()):
        return True
    return len(values) >= _MIN_CODE_COUNT and all(
        _ALPHANUMERIC_CODE.fullmatch(value.strip()) for value in values
    )
