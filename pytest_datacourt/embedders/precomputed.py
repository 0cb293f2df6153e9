"""Read embeddings and class probabilities that the user computed, and align them with the manifest."""

import zlib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.errors import InputError, suggest_closest_name
from pytest_datacourt.manifest.formats.delimited import iter_csv_rows
from pytest_datacourt.manifest.model import Manifest

_PROBABILITY_SUM_TOLERANCE = 0.02  # allows for values that were rounded when saved
_NO_ENTRY = -1


class _ArrayFile(Struct, frozen=True):
    """The contents of a .npy, .npz or .csv file. An entry is a row of `values`."""

    path: Path
    values: NDArray[Any]  # (n_entries, n_columns)
    image_paths: Sequence[str] | None = None  # None: the entries are in manifest row order
    column_names: Sequence[str] | None = None
    line_numbers: Sequence[int] | None = None

    def make_error(self, message: str, entry: int | None = None) -> InputError:
        if entry is None:
            return InputError(message, self.path)
        subject = f"row {entry}" if self.image_paths is None else repr(self.image_paths[entry])
        line_number = self.line_numbers[entry] if self.line_numbers else None
        return InputError(f"{subject} {message}", self.path, line_number)

    def check_entries(self, is_valid: NDArray[np.bool_], message: str) -> None:
        """Raise InputError for the first entry where `is_valid` is false."""
        if not is_valid.all():
            raise self.make_error(message, int(is_valid.argmin()))


def read_embeddings(path: str | PathLike[str], manifest: Manifest) -> NDArray[np.float32]:
    """Return embeddings of shape (len(manifest), n_features)."""
    return _align_with_manifest(_read_array_file(Path(path), "embeddings"), manifest)


def read_probabilities(
    path: str | PathLike[str], manifest: Manifest, classes: Sequence[str]
) -> NDArray[np.float32]:
    """Return probabilities of shape (len(manifest), len(classes)), each row normalized to sum to 1.

    Columns without names are assumed to be in the order of `classes`.
    """
    file = _read_array_file(Path(path), "probabilities")
    class_columns = _find_class_columns(file, classes)
    is_nonnegative = (file.values >= 0).all(axis=1)
    sums_to_one = abs(file.values.sum(axis=1) - 1) <= _PROBABILITY_SUM_TOLERANCE
    file.check_entries(
        is_nonnegative & sums_to_one,
        "must have probabilities from 0 to 1 that add up to 1; are these logits?",
    )
    probabilities = _align_with_manifest(file, manifest)[:, class_columns]
    return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))


def _find_class_columns(file: _ArrayFile, classes: Sequence[str]) -> list[int]:
    """Return the column index of each of `classes`."""
    names = classes if file.column_names is None else file.column_names
    if file.values.shape[1] != len(names):
        raise file.make_error(f"has {file.values.shape[1]} columns for {len(names)} classes")
    column_by_name = {name: column for column, name in enumerate(names)}
    if len(column_by_name) < len(names):
        repeated_name = next(name for name in names if names.count(name) > 1)
        raise file.make_error(f"names the class {repeated_name!r} twice")
    if unknown_names := sorted(set(names) - set(classes)):
        hint = suggest_closest_name(unknown_names[0], classes)
        raise file.make_error(f"{unknown_names[0]!r} is not a class of the manifest. {hint}")
    if missing_names := sorted(set(classes) - set(names)):
        raise file.make_error(f"has no column for the class {missing_names[0]!r}")
    return [column_by_name[name] for name in classes]


def _align_with_manifest(file: _ArrayFile, manifest: Manifest) -> NDArray[np.float32]:
    # A file in manifest order is matched by position, so a repeated path may have different values.
    if file.image_paths is None or list(file.image_paths) == list(manifest.paths):
        if len(file.values) != len(manifest):
            raise file.make_error(f"has {len(file.values)} rows, but {manifest.name} has {len(manifest)}")
        return file.values
    entry_by_path: dict[str, int] = {}
    for entry, path in enumerate(file.image_paths):
        first_entry = entry_by_path.setdefault(path, entry)
        if first_entry != entry and not np.array_equal(file.values[first_entry], file.values[entry]):
            raise file.make_error("is listed twice, with different values", entry)
    entry_by_row = [
        entry_by_path.get(path, entry_by_path.get(location, _NO_ENTRY))
        for path, location in zip(manifest.paths, manifest.locations, strict=True)
    ]
    if _NO_ENTRY in entry_by_row:
        row = entry_by_row.index(_NO_ENTRY)
        raise file.make_error(
            f"lacks {entry_by_row.count(_NO_ENTRY)} of the manifest's rows; "
            f"the first is {manifest.paths[row]!r} ({manifest.format_location(row)})"
        )
    return file.values[entry_by_row]


def _read_array_file(path: Path, array_name: str) -> _ArrayFile:
    """Read a nonempty 2D array of finite float32 values. `array_name` is its key in a .npz file."""
    suffix = path.suffix.casefold()
    if suffix not in (".csv", ".npy", ".npz"):
        raise InputError(f"{array_name} must be in a .npz, .npy or .csv file", path)
    try:
        with np.errstate(over="ignore"):  # a float32 overflow gives infinity, which is rejected below
            file = _read_csv(path) if suffix == ".csv" else _read_numpy(path, array_name)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", path) from error
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(f"cannot be read as {suffix}: {error}", path) from error
    values = file.values
    if values.ndim != 2 or not values.size:
        raise file.make_error(f"must hold a row of numbers for each image, but its shape is {values.shape}")
    if file.image_paths is not None and len(file.image_paths) != len(values):
        raise file.make_error(f"has {len(file.image_paths)} paths for {len(values)} rows of {array_name}")
    file.check_entries(np.isfinite(values).all(axis=1), "has a value that is NaN or infinite")
    return file


def _read_numpy(path: Path, array_name: str) -> _ArrayFile:
    with path.open("rb") as stream:
        try:
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return _ArrayFile(path, _to_float32(loaded))
            if not {"paths", array_name} <= set(loaded):
                message = f"must hold arrays named 'paths' and '{array_name}', not {list(loaded)}"
                raise InputError(message, path)
            classes = _to_strings(loaded["classes"]) if "classes" in loaded else None
            return _ArrayFile(path, _to_float32(loaded[array_name]), _to_strings(loaded["paths"]), classes)
        except ValueError as error:
            if "pickle" not in str(error):
                raise
            # Replace NumPy's message, which advises allow_pickle=True.
            message = "holds something other than plain arrays; save text as np.array(paths, dtype=str)"
            raise InputError(message, path) from error


def _to_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype.kind not in "biuf":  # bool, signed, unsigned, float
        raise ValueError(f"its values are {array.dtype}, not real numbers")
    return array.astype(np.float32, copy=False)


def _to_strings(array: NDArray[Any]) -> list[str]:
    return list(map(str, array.astype(str).ravel()))


def _read_csv(path: Path) -> _ArrayFile:
    """Read a CSV file with a header. Its first column is the image path, and the others are numeric."""
    entries, image_paths, line_numbers = [], [], []
    rows = iter_csv_rows(path)
    _, header = next(rows)
    for line_number, cells in rows:
        if len(cells) != len(header):
            raise InputError(f"has {len(cells)} cells, but the header has {len(header)}", path, line_number)
        try:
            entries.append(np.array(cells[1:], np.float32))
        except ValueError as error:
            message = f"every column after the path must hold numbers: {error}"
            raise InputError(message, path, line_number) from error
        image_paths.append(cells[0])
        line_numbers.append(line_number)
    column_names = [name.strip() for name in header[1:]]
    return _ArrayFile(path, np.array(entries, np.float32), image_paths, column_names, line_numbers)
