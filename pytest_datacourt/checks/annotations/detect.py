"""Finds segmentation masks that are unreadable or contain undeclared values."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL import Image

from pytest_datacourt.config.settings import Settings
from pytest_datacourt.images.decode import open_image, use_decoder_settings
from pytest_datacourt.images.raster import Frame, UnreadableImageError
from pytest_datacourt.images.storage import FileReader, resolve_address
from pytest_datacourt.manifest.model import AnnotationIssue, AnnotationIssueType, Manifest
from pytest_datacourt.manifest.paths import normalize_paths

VERSION = "masks-v2"

_MAX_REPORTED_VALUES = 8
_THREAD_COUNT = 4  # each thread holds one full-size mask in memory
_ALPHA_MODES = ("LA", "PA", "RGBA")


def check_masks(manifest: Manifest, settings: Settings) -> tuple[AnnotationIssue, ...]:
    """Return one issue for each mask that is unreadable or has a value outside `settings.mask_values`."""
    if not settings.mask_values or manifest.columns.mask is None:
        return ()
    rows_by_mask = defaultdict(list)
    for row, location in enumerate(
        normalize_paths(manifest.table[manifest.columns.mask], manifest.image_root)
    ):
        if location:
            rows_by_mask[location].append(row)
    files = FileReader(settings.images, allow_remote=settings.allow_remote)
    check_mask = partial(_check_mask, files, frozenset(settings.mask_values))
    addresses = (resolve_address(manifest.image_root, location) for location in rows_by_mask)
    with use_decoder_settings(), ThreadPoolExecutor(_THREAD_COUNT) as executor:
        results = list(executor.map(check_mask, addresses))
    issues = []
    for (location, rows), result in zip(rows_by_mask.items(), results, strict=True):
        if result:
            issue_type, detail = result
            issues.append(AnnotationIssue(rows=tuple(rows), kind=issue_type, detail=detail, file=location))
    return tuple(issues)


def _check_mask(
    files: FileReader, allowed_values: frozenset[int], address: str
) -> tuple[AnnotationIssueType, str] | None:
    """Return the issue type and its detail text, or None if the mask is valid."""
    try:
        values = _read_mask_values(files.read_bytes(address))
    except UnreadableImageError as error:
        return AnnotationIssueType.MASK_UNREADABLE, str(error)
    invalid_values = sorted(values - allowed_values)
    if not invalid_values:
        return None
    detail = ", ".join(map(str, invalid_values[:_MAX_REPORTED_VALUES]))
    if len(invalid_values) > _MAX_REPORTED_VALUES:
        detail += ", ..."
    return AnnotationIssueType.MASK_VALUE, detail


def _read_mask_values(data: bytes) -> set[float]:
    """Return the stored palette indices or channel values of every frame, without the alpha channel."""
    with open_image(data) as image:
        return set().union(*map(_get_frame_values, image.iter_frames(1)))


def _get_frame_values(frame: Frame) -> set[float]:
    raster = frame.raster
    samples = np.atleast_3d(np.asarray(raster))
    has_alpha = raster.mode in _ALPHA_MODES if isinstance(raster, Image.Image) else frame.tags.has_alpha
    if has_alpha:
        samples = samples[..., :-1]
    if samples.dtype == np.uint8:
        # A histogram avoids the sort in np.unique.
        counts = Image.fromarray(samples.reshape(len(samples), -1)).histogram()
        return {value for value, count in enumerate(counts) if count}
    return set(np.unique(samples).tolist())
