"""Compute the outputs of an export: their paths, the changed cells, the image tree and the logs."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from io import StringIO
from itertools import count
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.text import escape_spreadsheet_cell, format_command, format_count
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex
from pytest_datacourt.manifest.formats.registry import TABLE_SUFFIXES
from pytest_datacourt.manifest.model import IMAGE_SUFFIXES, Manifest, Task
from pytest_datacourt.manifest.paths import is_url
from pytest_datacourt.manifest.write import check_output_format
from pytest_datacourt.review.decisions import ImageRowIndex
from pytest_datacourt.review.model import CopyKey, ExportEvent, ManifestEdits, ReviewHistories

EXPORT_FORMAT_VERSION = 1
CHECKSUMS_FILE = "SHA256SUMS"
_LOG_COLUMNS = ("path", "line", "split", "label", "sha256", "status", "reviewers", "notes", "entries")

_NO_SPLIT_DIRECTORY = "unassigned"
_NO_LABEL_DIRECTORY = "unlabelled"
# Characters that some file system rejects or strips, or that would hide a file or escape the directory.
_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]|^[. ]|[. ]$')
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_MAX_NAME_BYTES = 180


class ExportResult(Struct, frozen=True, kw_only=True):
    """What `export` wrote."""

    manifest: Path
    sha256: str  # of `manifest`
    log_directory: Path
    tree: Path | None
    row_count: int
    edits: ManifestEdits  # by the row indices of the old version
    disputed_count: int  # the images that are unchanged because they have no adjudication
    unreadable_count: int  # the rows that were kept because no decision can be matched to them


def find_next_version_path(manifest: Manifest) -> Path:
    """Return labels.v2.csv for labels.csv. It is in the same directory, so relative paths stay valid."""
    source = Path(manifest.name)
    if source.suffix.lower() not in TABLE_SUFFIXES or not manifest.get_editable_path():
        source = Path("manifest.csv")
    stem, _, version = source.stem.rpartition(".v")
    if not (stem and version.isdecimal()):
        stem, version = source.stem, "1"
    paths = (source.with_name(f"{stem}.v{number}{source.suffix}") for number in count(int(version) + 1))
    return next(path for path in paths if not path.exists() and not get_log_directory(path).exists())


def get_log_directory(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.export")


def check_output_paths(output_path: Path, tree_directory: Path | None, manifest: Manifest) -> None:
    """Raise DatacourtError if an output exists, or would be inside another output or the dataset."""
    paths = [output_path, get_log_directory(output_path)]
    if tree_directory:
        if any(path.is_relative_to(tree_directory) or tree_directory.is_relative_to(path) for path in paths):
            raise DatacourtError(
                f"--output ({format_path(output_path)}) must be outside "
                f"--tree ({format_path(tree_directory)}), which gets its own manifest"
            )
        paths.append(tree_directory)
    source = Path(manifest.name)
    for path in paths:
        if path.exists() or path.is_symlink():
            raise DatacourtError(
                f"{format_path(path)} exists, and an export replaces nothing. Choose another name."
            )
        if source.is_dir() and path.resolve().is_relative_to(source.resolve()):
            raise DatacourtError(
                f"{format_path(path)} would become part of the dataset. "
                f"Choose a path outside {manifest.name}."
            )
    check_output_format(manifest, output_path)


def compute_label_cells(manifest: Manifest, label_by_row: Mapping[int, str]) -> dict[str, dict[int, str]]:
    """Return the new cells by column and row. Each label has its most frequent spelling in `manifest`."""
    if not label_by_row:
        return {}
    columns = manifest.one_hot_columns or (manifest.columns.label or "",)
    spelling_counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for label, *cells in zip(manifest.labels or (), *(manifest.table[name] for name in columns), strict=True):
        spelling_counts[label][tuple(cells)] += 1

    def encode_label(label: str) -> tuple[str, ...]:
        counts = spelling_counts.get(label)
        if counts:
            return min(counts, key=lambda cells: (-counts[cells], cells))
        if not manifest.one_hot_columns:
            return (label,)
        if label not in columns:
            raise DatacourtError(f"{manifest.name} has a 0/1 column for each class. Add one for '{label}'.")
        return tuple("1" if column == label else "0" for column in columns)

    cells_by_label = {label: encode_label(label) for label in set(label_by_row.values())}
    return {
        column: {row: cells_by_label[label][index] for row, label in label_by_row.items()}
        for index, column in enumerate(columns)
    }


def compute_tree_paths(manifest: Manifest, inventory: ImageIndex, edits: ManifestEdits) -> dict[int, str]:
    """Return `split/class/name` for each remaining row. The paths are unique even if case is ignored."""
    if manifest.task not in (Task.CLASSIFICATION, Task.UNLABELLED) or manifest.boxes or manifest.columns.mask:
        raise DatacourtError("--tree requires one class for each image, and no boxes or masks")
    rows = sorted(set(range(len(manifest))) - edits.removed, key=manifest.get_sort_key)
    unreadable_rows = [row for row in rows if inventory.image_by_row[row] == NO_IMAGE]
    if unreadable_rows:
        raise DatacourtError(
            f"{manifest.format_location(unreadable_rows[0])}: this file cannot be read, "
            "so the tree would lack it. Restore it or remove its row."
        )
    levels = []
    if manifest.splits:
        levels.append(_assign_directory_names([manifest.splits[row] or _NO_SPLIT_DIRECTORY for row in rows]))
    if manifest.labels:
        labels = [edits.relabelled.get(row, manifest.labels[row]) or _NO_LABEL_DIRECTORY for row in rows]
        levels.append(_assign_directory_names(labels))
    use_counts: dict[str, int] = {}
    path_by_row = {}
    for row, *directories in zip(rows, *levels, strict=True):
        location = manifest.locations[row]
        source = PurePosixPath(urlsplit(location).path if is_url(location) else location)
        stem, suffix = source.stem, source.suffix
        if suffix.lower() not in IMAGE_SUFFIXES:
            image_format = inventory.pictures[inventory.image_by_row[row]].format
            stem, suffix = source.name, f".{image_format.lower()}"
        path_by_row[row] = _make_unique("/".join([*directories, _escape_name(stem)]), suffix, use_counts)
    return path_by_row


def _assign_directory_names(values: Sequence[str]) -> list[str]:
    """Return a directory name for each value. Values that need no escaping win a name collision."""
    use_counts: dict[str, int] = {}
    distinct_values = sorted(set(values), key=lambda value: (_escape_name(value) != value, value))
    name_by_value = {value: _make_unique(_escape_name(value), "", use_counts) for value in distinct_values}
    return [name_by_value[value] for value in values]


def _escape_name(name: str) -> str:
    """Return a file name for `name` that is valid on Linux, macOS and Windows."""
    truncated = name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    escaped = _UNSAFE_CHARACTERS.sub("_", truncated) or "_"
    return f"_{escaped}" if _WINDOWS_DEVICE_NAME.match(truncated) else escaped


def _make_unique(stem: str, suffix: str, use_counts: dict[str, int]) -> str:
    """Number a name that is in use. `use_counts` is updated, so that repeated names need no search."""
    name = stem + suffix
    requested_key = name.casefold()
    while name.casefold() in use_counts:
        use_counts[requested_key] += 1
        name = f"{stem}-{use_counts[requested_key]}{suffix}"
    use_counts[name.casefold()] = 1
    return name


def build_logs(
    event: ExportEvent,
    index: ImageRowIndex,
    histories: ReviewHistories,
    head_hashes: Sequence[str],
    *,
    edits: ManifestEdits,
    names: Sequence[str],
    copy_keys: Mapping[int, CopyKey],
) -> dict[str, bytes]:
    """Return the content of each log, by file name.

    `names` has the name of every row, and `copy_keys` the split and old label of each row of `edits`. The
    caller redacts these three, if the settings require that.
    """

    def format_row(row: int) -> list[str]:
        history = histories[index.hashes[row]]
        reviews = history.effective_reviews
        return [
            names[row],
            str(index.manifest.lines[row] or ""),
            copy_keys[row].split,
            copy_keys[row].label,
            index.hashes[row],
            history.status,
            "; ".join(review.reviewer for review in reviews),
            "; ".join(review.note for review in reviews if review.note),
            " ".join(review.entry for review in reviews),
        ]

    summary = {
        "format_version": EXPORT_FORMAT_VERSION,
        **msgspec.structs.asdict(event),
        "ledger_heads": head_hashes,
    }
    relabeled_rows = ([*format_row(row), label] for row, label in edits.relabelled.items())
    logs = {
        "removed.csv": _encode_csv([_LOG_COLUMNS, *map(format_row, sorted(edits.removed))]),
        "relabelled.csv": _encode_csv([(*_LOG_COLUMNS, "new_label"), *relabeled_rows]),
        "export.json": msgspec.json.format(msgspec.json.encode(summary), indent=1) + b"\n",
    }
    digests = {name: sha256(content).hexdigest() for name, content in logs.items()}
    digests[f"../{PurePosixPath(event.output).name}"] = event.output_sha256
    return logs | {CHECKSUMS_FILE: encode_checksums(digests)}


def encode_checksums(digest_by_name: Mapping[str, str]) -> bytes:
    """Return a file in the format of `sha256sum --check`."""
    return "".join(f"{digest}  {name}\n" for name, digest in sorted(digest_by_name.items())).encode()


def _encode_csv(rows: Iterable[Sequence[str]]) -> bytes:
    text = StringIO()
    csv.writer(text).writerows(map(escape_spreadsheet_cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def format_export_result(result: ExportResult, options: Sequence[str]) -> list[str]:
    """Return the lines that `datacourt export` prints. `options` are passed on to the suggested audit."""
    manifest_name = format_path(result.manifest)
    lines = [
        f"{manifest_name}: {format_count(result.row_count, 'row')}; {len(result.edits.removed):,} removed, "
        f"{len(result.edits.relabelled):,} relabelled.",
        f"Logs and checksums: {format_path(result.log_directory)}",
    ]
    if result.tree:
        lines.append(f"Directory tree: {format_path(result.tree)}")
    if result.disputed_count:
        lines.append(f"Unchanged until adjudicated: {format_count(result.disputed_count, 'disputed image')}.")
    if result.unreadable_count:
        rows = format_count(result.unreadable_count, "unreadable row")
        lines.append(f"Kept, since no decision can apply to them: {rows}.")
    return [*lines, f"Check it: {format_command('audit', manifest_name, *options)}"]
