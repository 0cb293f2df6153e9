"""Files, manifests and measures for the tests of decoding and extraction."""

from io import BytesIO

import numpy as np
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage

from pytest_datacourt.images.cache import open_cache
from pytest_datacourt.images.extract import extract_features
from pytest_datacourt.images.model import ImageSettings, Measure
from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.manifest.read import read_manifest
from tests.datasets import draw_photo, write_csv

SUMMARY_DTYPE = np.dtype([("size", np.uint16, 2), ("mean", np.float32)])
SUMMARY = Measure(
    "summary-v1",
    lambda batch: np.array([(pixels.shape[:2], pixels.mean()) for pixels in batch], SUMMARY_DTYPE),
)
CORNER = Measure("corner-v1", lambda batch: np.array([pixels[:1, :1] for pixels in batch]))


def encode_image(image, image_format="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_dicom_dataset(samples, interpretation, bits):
    dicom = Dataset()
    dicom.SOPClassUID = SecondaryCaptureImageStorage
    dicom.PatientID = "007"
    dicom.set_pixel_data(samples, interpretation, bits)
    return dicom


def encode_dicom(dicom):
    buffer = BytesIO()
    dicom.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def make_jpeg(seed):
    return encode_image(draw_photo(seed, (64, 48)), "JPEG")


def make_jpegs(count):
    return {f"{seed}.jpg": make_jpeg(seed) for seed in range(count)}


def write_manifest(directory, paths, **settings):
    file = write_csv(directory / "labels.csv", [{"path": path, "split": "train"} for path in paths])
    return read_manifest(file, ManifestSettings(**settings))


def write_dataset(directory, files, paths=None):
    """Write `files`, and return a manifest of `paths`, which default to their names."""
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return write_manifest(directory, paths or files)


def run_extraction(
    manifest, cache_directory=None, measures=(SUMMARY,), *, workers=2, settings=None, **options
):
    with open_cache(cache_directory) as cache:
        return extract_features(
            manifest, measures, cache, settings or ImageSettings(), workers=workers, **options
        )


def get_unreadable_reasons(extraction):
    return {finding.rows[0]: finding.reason for finding in extraction.inventory.unreadable}


def get_comparable_results(extraction):
    """Return everything that must be equal between two runs over the same rows."""
    inventory = extraction.inventory
    return (
        inventory.pictures,
        inventory.image_by_row,
        get_unreadable_reasons(extraction),
        extraction.get_features(SUMMARY).tobytes(),
    )
