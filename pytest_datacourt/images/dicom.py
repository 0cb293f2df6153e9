"""Read DICOM files with pydicom. This module is imported on the first DICOM file."""

from collections.abc import Iterator
from io import BytesIO

import pydicom
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import iter_pixels

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images.exif import Tags
from pytest_datacourt.images.raster import (
    UNDECODABLE,
    Frame,
    ImageHeader,
    Raster,
    Samples,
    UnreadableImageError,
    as_raster,
)


def open_dicom(data: bytes) -> ImageHeader:
    dataset = pydicom.dcmread(BytesIO(data))
    if "Rows" not in dataset:
        raise UnreadableImageError("a DICOM file with no image")
    device = (dataset.get("Manufacturer"), dataset.get("ManufacturerModelName"))
    tags = Tags(
        camera=" ".join(str(part) for part in device if part),
        patient=str(dataset.get("PatientID") or "").strip(),
        patient_issuer=str(dataset.get("IssuerOfPatientID") or "").strip(),
    )
    return ImageHeader(
        format="DICOM",
        width=dataset.Columns,
        height=dataset.Rows,
        frame_count=int(dataset.get("NumberOfFrames") or 1),
        iter_frames=lambda _: (
            Frame(_to_raster(samples, dataset), tags) for samples in _iter_samples(dataset)
        ),
    )


def _iter_samples(dataset: pydicom.Dataset) -> Iterator[Samples]:
    decoder = get_decoder(dataset.file_meta.TransferSyntaxUID)
    if not decoder.is_available:
        raise DatacourtError(
            f"Reading DICOM files stored as '{decoder.UID.name}' needs one of pydicom's plugins: "
            + "; ".join(decoder.missing_dependencies)
        )
    try:
        yield from iter_pixels(dataset)
    except RuntimeError as error:  # every installed plugin failed, as Pillow does on 12-bit JPEG
        if not decoder.missing_dependencies:
            raise
        plugins = ", ".join(entry.partition(" ")[0] for entry in decoder.missing_dependencies)
        raise UnreadableImageError(
            f"{UNDECODABLE} by the installed pydicom plugins; not installed: {plugins}"
        ) from error


def _to_raster(samples: Samples, dataset: pydicom.Dataset) -> Raster:
    """Return the stored values, brighter where larger. The window tags are ignored: viewers edit them."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        samples = apply_color_lut(samples, dataset)
    elif dataset.PhotometricInterpretation == "MONOCHROME1":
        # Reflect the range of the samples. For signed ones, the minimum plus the maximum is -1.
        range_sum = 2**dataset.BitsStored - 1 if samples.dtype.kind == "u" else -1
        samples = range_sum - samples
    return as_raster(samples)
