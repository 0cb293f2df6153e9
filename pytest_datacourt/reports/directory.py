"""The report directory: its files, their atomic replacement, and the base that is preserved among them.

The directory holds either the complete report of the last run or an error report. A run replaces the
previous report with an error report before it reads any data, so that even SIGKILL leaves no passing report.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import DatacourtError

AUDIT_FILE = "audit.json"
REPORT_FILES = ("report.html", "samples.csv", "summary.md", "junit.xml", AUDIT_FILE)
# The base of runs that write to the directory that holds it, until one of them passes.
PRESERVED_BASE_FILE = "datacourt-base.json"
# A JSON list of the files that plugins added, so that the next run can remove them.
PLUGIN_INDEX_FILE = ".datacourt-plugin-files"


class _ErrorReport(msgspec.Struct):
    error: str


def resolve_path(path: str) -> Path:
    return Path(path).expanduser().resolve()


def is_base_in_directory(base: str | None, report_directory: Path) -> bool:
    """Return whether `base` names `report_directory` or a saved audit that the directory manages."""
    return base is not None and resolve_path(base) in (
        report_directory,
        report_directory / AUDIT_FILE,
        report_directory / PRESERVED_BASE_FILE,
    )


def find_preserved_base(base: str) -> Path | None:
    """Return the file that supersedes the `audit.json` that `base` names, if there is one."""
    base_path = Path(base).expanduser()
    preserved_path = (base_path.parent if base_path.name == AUDIT_FILE else base_path) / PRESERVED_BASE_FILE
    return preserved_path if preserved_path.is_file() else None


def check_inputs_not_overwritten(report_directory: Path, input_paths: Iterable[str]) -> None:
    """Refuse a manifest that has the path of `samples.csv`, the only report file that is a valid manifest."""
    samples_path = report_directory / "samples.csv"
    if samples_path in map(resolve_path, input_paths):
        raise DatacourtError(
            f"{format_path(samples_path)} is an input of this run, and the report would overwrite it. "
            "Pass another directory to --report."
        )


def remove_report(report_directory: Path, base: str | None) -> None:
    """Remove the report files. If `base` is this report, keep its `audit.json` as the preserved base.

    No step needs free disk space.
    """
    audit_path, preserved_path = report_directory / AUDIT_FILE, report_directory / PRESERVED_BASE_FILE
    try:
        is_base = is_base_in_directory(base, report_directory) and not preserved_path.exists()
        if is_base and audit_path.is_file() and not _is_error_report(audit_path):
            audit_path.replace(preserved_path)
        for name in (*reversed(REPORT_FILES), *_read_plugin_index(report_directory), PLUGIN_INDEX_FILE):
            (report_directory / name).unlink(missing_ok=True)
            _get_partial_path(report_directory / name).unlink(missing_ok=True)
    except OSError as error:
        raise DatacourtError(f"cannot write {error.filename}: {error.strerror}") from error


def write_report(report_directory: Path, contents: Mapping[str, bytes]) -> None:
    """Replace the report files with `contents`, whose keys are paths relative to `report_directory`.

    Every file is written under a temporary name first, so that a full disk publishes none of them.
    """
    if plugin_files := sorted(contents.keys() - REPORT_FILES):
        contents = {PLUGIN_INDEX_FILE: json.dumps(plugin_files).encode(), **contents}
    paths = [report_directory / name for name in contents]
    try:
        for path, content in zip(paths, contents.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            _get_partial_path(path).write_bytes(content)
        for name in REPORT_FILES:
            (report_directory / name).unlink(missing_ok=True)
        for path in paths:
            _get_partial_path(path).replace(path)
    except OSError as error:
        raise DatacourtError(f"cannot write {path}: {error.strerror}") from error
    finally:
        for path in paths:
            with suppress(OSError):
                _get_partial_path(path).unlink()


def _get_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _is_error_report(audit_path: Path) -> bool:
    try:
        msgspec.json.decode(audit_path.read_bytes(), type=_ErrorReport)
    except msgspec.DecodeError:
        return False
    return True


def _read_plugin_index(report_directory: Path) -> list[str]:
    try:
        names = msgspec.json.decode((report_directory / PLUGIN_INDEX_FILE).read_bytes(), type=list[str])
    except (FileNotFoundError, msgspec.DecodeError):
        return []
    return [name for name in names if (report_directory / name).resolve().is_relative_to(report_directory)]
