import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from skimage.data import astronaut

from pytest_datacourt.checks.privacy.detect import make_privacy_extractor, scan_privacy
from pytest_datacourt.checks.privacy.model import PrivacySettings
from pytest_datacourt.images.decode import decode_image, use_decoder_settings
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex, ImageInfo
from pytest_datacourt.manifest.model import Position
from tests.datasets import draw_photo

DEFAULT_SETTINGS = PrivacySettings()


def count_faces_and_text(*images, settings=DEFAULT_SETTINGS):
    """Return [face count, text line count] for each image."""
    return make_privacy_extractor(settings).compute([np.asarray(image) for image in images]).tolist()


def draw_text(*lines, size=18, text_color="black", background="white"):
    image = Image.new("RGB", (400, 300), background)
    ImageDraw.Draw(image).text(
        (15, 30), "\n".join(lines), text_color, ImageFont.load_default(size), spacing=size
    )
    return image


def draw_faces(*face_sizes):
    image, head = draw_photo(0, (480, 320)), Image.fromarray(astronaut()[30:220, 130:320])
    for index, size in enumerate(face_sizes):
        image.paste(head.resize((size, size)), (20 + 230 * index, 40))
    return image


def make_image_index(image_by_row, *positions):
    images = tuple(
        ImageInfo(sha256=str(index), width=9, height=9, format="JPEG", file_size=1, position=position)
        for index, position in enumerate(positions)
    )
    return ImageIndex(pictures=images, image_by_row=image_by_row, unreadable=(), decoded_count=0)


def test_face_is_counted_once():
    counts = count_faces_and_text(draw_faces(), draw_faces(120), draw_faces(120, 200))
    assert [face_count for face_count, _ in counts] == [0, 1, 2]


def test_face_below_min_face_share_is_ignored():
    assert count_faces_and_text(draw_faces(120), settings=PrivacySettings(min_face_share=0.5))[0][0] == 0


@pytest.mark.parametrize("size", [12, 18, 36])
@pytest.mark.parametrize(
    ("text_color", "background"), [("black", "white"), ("white", "navy"), ("#d8d8d8", "white")]
)
def test_text_line_is_counted_once(size, text_color, background):
    assert count_faces_and_text(
        draw_text("PATIENT 004512", "KX57 PLM 2024", size=size, text_color=text_color, background=background)
    ) == [[0, 2]]


def test_run_below_min_characters_is_not_a_line():
    assert count_faces_and_text(draw_text("AB12")) == [[0, 0]]
    assert count_faces_and_text(draw_text("AB12"), settings=PrivacySettings(min_characters=4)) == [[0, 1]]


def test_images_without_faces_or_text_have_zero_counts():
    assert count_faces_and_text(*map(draw_photo, range(12))) == [[0, 0]] * 12


@given(height=st.integers(1, 40), width=st.integers(1, 40), level_count=st.sampled_from([1, 256]))
def test_tiny_flat_and_noisy_images_have_no_face(height, width, level_count):
    pixels = np.random.default_rng(0).integers(0, level_count, (height, width, 3), np.uint8)
    assert count_faces_and_text(pixels)[0][0] == 0


def test_extractor_is_picklable():
    extractor = pickle.loads(pickle.dumps(make_privacy_extractor(DEFAULT_SETTINGS)))
    assert extractor.compute([np.asarray(draw_text("PATIENT 004512"))]).tolist() == [[0, 1]]


def test_one_finding_per_row_and_kind():
    image_index = make_image_index((1, NO_IMAGE, 0, 1, 2), None, Position(0.0, 0.0), None)
    privacy = scan_privacy(image_index, np.array([[2, 1], [0, 3], [0, 0]]), PrivacySettings(min_text_lines=2))
    assert [(*finding.rows, finding.kind, finding.count) for finding in privacy.findings] == [
        (0, "text", 3),
        (0, "gps", 1),
        (2, "face", 2),
        (3, "text", 3),
        (3, "gps", 1),
    ]
    assert privacy.faces_not_assessed is None
    assert len({key for finding in privacy.findings for key in finding.iter_keys("abcde")}) == 5


def test_missing_extra_skips_only_face_detection(monkeypatch):
    face_extractor = make_privacy_extractor(DEFAULT_SETTINGS)
    monkeypatch.setitem(sys.modules, "skimage", None)
    extractor = make_privacy_extractor(DEFAULT_SETTINGS)
    counts = extractor.compute([np.asarray(draw_text("PATIENT 004512"))])
    privacy = scan_privacy(make_image_index((0,), Position(1.0, 2.0)), counts, DEFAULT_SETTINGS)
    assert [finding.kind for finding in privacy.findings] == ["text", "gps"]
    assert "[privacy] extra" in privacy.faces_not_assessed
    assert extractor.version != face_extractor.version  # so the cache never reuses the zero face counts


@pytest.mark.parametrize(
    ("dataset_name", "min_fraction", "max_fraction"), [("receipts", 0.95, 1), ("flowers", 0, 0.1)]
)
def test_fraction_of_real_images_with_text_and_faces(real_data, dataset_name, min_fraction, max_fraction):
    with use_decoder_settings():
        paths = sorted((real_data / dataset_name).rglob("*.jpg"))[:60]
        images = [decode_image(path.read_bytes()).pixels for path in paths]
    face_fraction, text_fraction = (np.array(count_faces_and_text(*images)) > 0).mean(axis=0)
    assert min_fraction <= text_fraction <= max_fraction
    assert face_fraction <= 0.05
