"""Finds the images of a dataset that also occur in reference sets, such as a benchmark."""

from collections.abc import Sequence

from pytest_datacourt.checks.contamination.model import Contamination, ContaminationSettings, Overlap
from pytest_datacourt.checks.duplicates.model import DuplicateCluster
from pytest_datacourt.checks.leakage.relations import label_exact_copies
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex
from pytest_datacourt.images.storage import resolve_address
from pytest_datacourt.manifest.model import Columns, Manifest, Task

VERSION = "contamination-v2"


def concatenate_manifests(manifest: Manifest, references: Sequence[Manifest]) -> Manifest:
    """Return one manifest of the files of `manifest` and then `references`, for a duplicate search."""
    addresses = [
        resolve_address(source.image_root, location)
        for source in (manifest, *references)
        for location in source.locations
    ]
    return Manifest(
        name=manifest.name,
        sha256="",
        image_root=manifest.image_root,
        files=[manifest.name] * len(addresses),
        lines=[0] * len(addresses),
        table={},
        columns=Columns(),
        paths=addresses,
        locations=addresses,
        ids=addresses,
        task=Task.UNLABELLED,
    )


def find_overlaps(
    manifest: Manifest,
    references: Sequence[Manifest],
    inventory: ImageIndex,
    duplicate_clusters: Sequence[DuplicateCluster],
    settings: ContaminationSettings,
) -> Contamination | NotAssessed:
    """Report the rows of `manifest` that are in a duplicate cluster with a row of `references`.

    `inventory` and `duplicate_clusters` describe the output of `concatenate_manifests`. Return NotAssessed
    if there is no overlap but some file is unreadable, because that file may be an overlap.
    """
    row_count = len(manifest)
    reference_files = [(reference.name, path) for reference in references for path in reference.paths]
    # Exact duplicates have equal codes.
    exact_codes = label_exact_copies(range(len(inventory.image_by_row)), duplicate_clusters).tolist()
    overlaps = []
    for cluster in duplicate_clusters:
        reference_row_by_code = {exact_codes[row]: row for row in cluster.rows if row >= row_count}
        if not reference_row_by_code:
            continue
        default_reference_row = next(iter(reference_row_by_code.values()))
        for row in cluster.rows:
            if row >= row_count:
                continue
            reference_row = reference_row_by_code.get(exact_codes[row], default_reference_row)
            name, path = reference_files[reference_row - row_count]
            is_exact = exact_codes[row] in reference_row_by_code
            overlaps.append(Overlap(rows=(row,), reference=name, reference_path=path, is_exact=is_exact))
    if not overlaps and inventory.unreadable:
        return NotAssessed(Cause.DATA, _describe_unreadable_files([manifest, *references], inventory))
    return Contamination(
        references=tuple(reference.name for reference in references),
        reference_rows=len(reference_files),
        unreadable=inventory.image_by_row[row_count:].count(NO_IMAGE),
        rows=row_count,
        overlaps=tuple(sorted(overlaps, key=lambda overlap: overlap.rows)),
        minor_share=settings.minor_share,
    )


def _describe_unreadable_files(manifests: Sequence[Manifest], inventory: ImageIndex) -> str:
    sentences, start = [], 0
    for manifest in manifests:
        unreadable_count = inventory.image_by_row[start : start + len(manifest)].count(NO_IMAGE)
        start += len(manifest)
        if unreadable_count == len(manifest):
            sentences.append(f"no image of {manifest.name} could be read")
        elif unreadable_count:
            sentences.append(
                f"{unreadable_count:,} of {len(manifest):,} images of {manifest.name} could not be read"
            )
    return (
        f"{', and '.join(sentences)}, so an overlap cannot be ruled out. "
        "Repair or remove those rows; `datacourt audit` on that manifest lists them."
    )
