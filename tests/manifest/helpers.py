"""Helpers that write a test dataset and read it as a manifest."""

import msgspec

from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.manifest.read import read_manifest


def read_source(source, **settings):
    return read_manifest(source, msgspec.convert(settings, ManifestSettings))


def write_files(directory, files):
    """Write `files`, a mapping of relative paths to text or bytes, and return `directory`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def read_manifest_text(directory, content, name="labels.csv", **settings):
    return read_source(write_files(directory, {name: content}) / name, **settings)


def read_column(directory, header, cells, **settings):
    """Read a tab-separated manifest with a path column and `header`. `cells[i]` is on line i + 2."""
    rows = "".join(f"{row}.jpg\t{cell}\n" for row, cell in enumerate(cells))
    return read_manifest_text(directory, f"path\t{header}\n{rows}", **settings)


def get_parsed_columns(manifest):
    """Return the locations, labels, splits and group ids, which no file format may change."""
    columns = manifest.locations, manifest.labels, manifest.splits, *manifest.groups.values()
    return [list(column) for column in columns]
