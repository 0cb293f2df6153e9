"""Write a new version of a manifest, with the effective review decisions applied."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from pytest_datacourt.api.review import (
    format_ledger_path,
    get_reviewer_name,
    load_ledger,
    with_review_settings,
)
from pytest_datacourt.config.loading import find_root, read_output_settings
from pytest_datacourt.config.options import Options, PathLike
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.files import format_path, lock_path, make_absolute, write_atomic
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images.extract import Extraction
from pytest_datacourt.images.model import ImageIndex
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.manifest.read import ManifestSource
from pytest_datacourt.manifest.write import serialize_manifest
from pytest_datacourt.pipeline.audit import load_manifest, open_session
from pytest_datacourt.pipeline.gate import redact_errors
from pytest_datacourt.pipeline.images import read_images
from pytest_datacourt.pipeline.project import Project, open_project
from pytest_datacourt.reports.redaction import list_row_names, redact_record
from pytest_datacourt.review.decisions import ImageRowIndex, compute_review_state
from pytest_datacourt.review.export import (
    CHECKSUMS_FILE,
    ExportResult,
    build_logs,
    check_output_paths,
    compute_label_cells,
    compute_tree_paths,
    encode_checksums,
    find_next_version_path,
    get_log_directory,
)
from pytest_datacourt.review.ledger import append_events
from pytest_datacourt.review.model import ExportEvent, Ledger, ManifestEdits, ReviewState
from pytest_datacourt.triage.model import ReviewStatus

_TREE_MANIFEST_FILE = "manifest.csv"


def export(
    manifest: "ManifestSource | None" = None,
    *,
    output: PathLike | None = None,
    tree: PathLike | None = None,
    reviewer: str | None = None,
    **options: Unpack[Options],
) -> ExportResult:
    """Write a new version of a manifest, without the removed rows and with the new labels.

    Only adjudications and undisputed decisions are applied. The logs and checksums are written to the
    directory `OUTPUT.export`, and the export is recorded in the ledger. No existing file is replaced.

    Args:
        manifest: The manifest to export. By default, the one that the settings name.
        output: The path of the new manifest. By default, `labels.v2.csv` for `labels.csv`.
        tree: A new directory into which the images are also copied, as `split/class/name`.
        reviewer: The author of the ledger entry. By default `DATACOURT_REVIEWER`, git's `user.name` or
            the login name.
        **options: The options of `audit`.

    Returns:
        The result, with the path of the new manifest in `manifest`, its `sha256`, the `log_directory`,
        the `tree`, its `row_count` and the applied `edits`.

    Raises:
        DatacourtError: If an output exists or cannot be written, the ledger is broken, no image is
            readable, or the decisions remove every row.
    """
    with redact_errors(read_output_settings(options, [manifest])):
        project = open_project(find_root(), options)
        return run_export(project, manifest, output, tree, get_reviewer_name(project, reviewer))


def run_export(
    project: Project,
    source: "ManifestSource | None",
    output: PathLike | None,
    tree: PathLike | None,
    author: str,
    progress: Progress | None = None,
) -> ExportResult:
    """Write the outputs under hidden names and rename them last, so an interrupted export leaves none."""
    ledger = load_ledger(project)
    with open_session(with_review_settings(project)) as cache, ExitStack() as stack:
        manifest = load_manifest(project, source)
        output_path = make_absolute(output or find_next_version_path(manifest))
        log_directory = get_log_directory(output_path)
        tree_directory = make_absolute(tree) if tree else None
        check_output_paths(output_path, tree_directory, manifest)
        paths = filter(None, (tree_directory, log_directory, output_path))
        staging_paths = {path: stack.enter_context(_reserve_staging_path(path)) for path in paths}

        extraction = read_images(manifest, (), project.settings, cache, progress)
        index = ImageRowIndex(manifest, extraction.inventory)
        state = compute_review_state(ledger, index)
        edits = state.amendments
        _check_is_exportable(manifest, extraction.inventory, edits)

        if tree_directory:
            _write_tree(staging_paths[tree_directory], manifest, extraction, edits)
        cells = compute_label_cells(manifest, edits.relabelled)
        content = serialize_manifest(manifest, output_path, changes=cells, dropped=edits.removed)
        write_atomic(staging_paths[output_path], content)
        event = ExportEvent(
            manifest=format_ledger_path(manifest.name, project),
            manifest_sha256=manifest.sha256,
            output=format_ledger_path(str(output_path), project),
            output_sha256=sha256(content).hexdigest(),
            removed=len(edits.removed),
            relabelled=len(edits.relabelled),
        )
        _write_logs(staging_paths[log_directory], event, index, state, ledger, project.settings)
        check_output_paths(output_path, tree_directory, manifest)  # another process may have created one
        append_events(ledger, [event], author)
        _rename_outputs(staging_paths)
    return ExportResult(
        manifest=output_path,
        sha256=event.output_sha256,
        log_directory=log_directory,
        tree=tree_directory,
        row_count=len(manifest) - event.removed,
        edits=edits,
        disputed_count=sum(history.status is ReviewStatus.DISPUTED for history in state.dockets.values()),
        unreadable_count=len(extraction.inventory.unreadable),
    )


def _check_is_exportable(manifest: Manifest, inventory: ImageIndex, edits: ManifestEdits) -> None:
    if not inventory.pictures:
        raise DatacourtError(
            f"no image can be read, so no decision applies. {inventory.diagnosis or ''}".strip()
        )
    if len(edits.removed) == len(manifest):
        raise DatacourtError("the decisions remove every row, so there is nothing to export")


def _write_logs(
    directory: Path,
    event: ExportEvent,
    index: ImageRowIndex,
    state: ReviewState,
    ledger: Ledger,
    settings: Settings,
) -> None:
    edits = state.amendments
    copy_keys = {row: index.get_copy_key(row) for row in {*edits.removed, *edits.relabelled}}
    copy_keys, edits = redact_record((copy_keys, edits), settings, index.manifest)
    logs = build_logs(
        event,
        index,
        state.dockets,
        [head.hash for head in ledger.heads],
        edits=edits,
        names=list_row_names(index.manifest, redact=settings.redact),
        copy_keys=copy_keys,
    )
    for name, content in logs.items():
        write_atomic(directory / name, content)


def _write_tree(directory: Path, manifest: Manifest, extraction: Extraction, edits: ManifestEdits) -> None:
    """Write the images, their checksums, and a manifest that preserves the group columns.

    The images are copies, not links, so that editing one cannot change an original.
    """
    inventory = extraction.inventory
    path_by_row = compute_tree_paths(manifest, inventory, edits)
    digests = {}
    for row, path in path_by_row.items():
        image_index = inventory.image_by_row[row]
        write_atomic(directory / path, extraction.read_file(image_index))
        digests[path] = inventory.pictures[image_index].sha256
    # Derived columns are written out, because the new paths no longer match their patterns.
    cells: dict[str, dict[int, str]] = {column: {} for column in manifest.derived}
    cells |= compute_label_cells(manifest, edits.relabelled)
    cells[manifest.columns.path or ""] = path_by_row
    manifest_path = directory / _TREE_MANIFEST_FILE
    content = serialize_manifest(
        replace(manifest, is_root_declared=False), manifest_path, changes=cells, dropped=edits.removed
    )
    write_atomic(manifest_path, content)
    digests[_TREE_MANIFEST_FILE] = sha256(content).hexdigest()
    write_atomic(directory / CHECKSUMS_FILE, encode_checksums(digests))


@contextmanager
def _reserve_staging_path(path: Path) -> Iterator[Path]:
    """Lock `path`, and yield a hidden sibling of it. What a killed export left there is removed."""
    staging_path = path.with_name(f".{path.name}.datacourt-partial")
    with lock_path(path):
        _remove_path(staging_path)
        try:
            yield staging_path
        finally:
            _remove_path(staging_path)


def _rename_outputs(staging_paths: Mapping[Path, Path]) -> None:
    """Rename each staging path to its key. If one rename fails, remove the outputs of the earlier ones."""
    with ExitStack() as on_failure:
        for path, staging_path in staging_paths.items():
            try:
                staging_path.rename(path)
            except OSError as error:
                raise DatacourtError(f"cannot write {format_path(path)}: {error.strerror}") from error
            on_failure.callback(_remove_path, path)
        on_failure.pop_all()


def _remove_path(path: Path) -> None:
    """Remove a file or a directory. A failure is ignored, so that it cannot hide an earlier error."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
