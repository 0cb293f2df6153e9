"""Decoding of DICOM files."""

import numpy as np
import pytest
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder
from pydicom.uid import JPEGLSLossless

from pytest_datacourt import errors
from pytest_datacourt.images.decode import decode_image, hash_pixels
from tests.datasets import draw_photo
from tests.images.samples import (
    encode_dicom,
    encode_image,
    get_unreadable_reasons,
    make_dicom_dataset,
    run_extraction,
    write_dataset,
)

PHOTO = draw_photo(1, (96, 64))
GRAY = np.asarray(PHOTO.convert("L"))


@pytest.mark.parametrize(
    ("samples", "interpretation"),
    [
        (GRAY * np.uint16(16), "MONOCHROME2"),
        (4095 - GRAY * np.uint16(16), "MONOCHROME1"),
        (np.stack([GRAY, 255 - GRAY]) * np.uint16(16), "MONOCHROME2"),
    ],
)
def test_dicom_gives_its_first_frame_and_patient_id(samples, interpretation):
    decoded = decode_image(encode_dicom(make_dicom_dataset(samples, interpretation, 12)))
    assert np.abs(decoded.pixels[..., 0].astype(int) - GRAY).max() <= 1
    assert (decoded.info.format, decoded.info.patient) == ("DICOM", "007")


def test_rgb_dicom_and_its_png_export_have_equal_pixel_hashes():
    assert hash_pixels(encode_dicom(make_dicom_dataset(np.asarray(PHOTO), "RGB", 8))) == hash_pixels(
        encode_image(PHOTO)
    )


def test_truncated_dicom_is_unreadable(tmp_path):
    data = encode_dicom(make_dicom_dataset(GRAY, "MONOCHROME2", 8))
    assert list(
        get_unreadable_reasons(run_extraction(write_dataset(tmp_path, {"a.dcm": data, "b.dcm": data[:-900]})))
    ) == [1]


def test_missing_extra_raises_and_is_not_cached(tmp_path, monkeypatch):
    manifest = write_dataset(tmp_path, {"a.dcm": encode_dicom(make_dicom_dataset(GRAY, "MONOCHROME2", 8))})
    with monkeypatch.context() as patch:
        patch.setattr(errors, "find_spec", lambda name: None)
        with pytest.raises(errors.DatacourtError, match=r"\[dicom\]"):
            run_extraction(manifest, tmp_path / "cache")
    assert not get_unreadable_reasons(run_extraction(manifest, tmp_path / "cache"))


@pytest.mark.skipif(get_decoder(JPEGLSLossless).is_available, reason="a JPEG-LS plugin is installed")
def test_missing_codec_is_named_in_the_error():
    dicom = make_dicom_dataset(GRAY, "MONOCHROME2", 8)
    dicom.file_meta.TransferSyntaxUID = JPEGLSLossless
    dicom.PixelData = encapsulate([b"\xff\xd8"])
    with pytest.raises(errors.DatacourtError, match=r"JPEG-LS.*pyjpegls"):
        decode_image(encode_dicom(dicom))
