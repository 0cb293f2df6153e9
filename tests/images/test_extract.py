"""Feature extraction from local files: caching, unreadable files, path resolution and previews."""

import os
import random
import threading
import tracemalloc
import unicodedata
import warnings
from hashlib import sha256
from io import BytesIO

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images.decode import decode_image, use_decoder_settings
from pytest_datacourt.images.model import NO_IMAGE, ImageSettings, Measure
from pytest_datacourt.images.storage import render_preview
from tests.datasets import draw_photo
from tests.images.samples import (
    CORNER,
    SUMMARY,
    SUMMARY_DTYPE,
    encode_image,
    get_comparable_results,
    get_unreadable_reasons,
    make_jpeg,
    make_jpegs,
    run_extraction,
    write_dataset,
    write_manifest,
)

LFS_POINTER_FILE = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
FILES = make_jpegs(40)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs FIFOs and links")


def test_unreadable_rows_are_reported_and_other_rows_are_measured(tmp_path):
    files = {**make_jpegs(7), "cut.jpg": make_jpeg(9)[:-300], "empty.jpg": b""}
    extraction = run_extraction(write_dataset(tmp_path, files, [*files, "gone.jpg"]))
    assert get_unreadable_reasons(extraction) == {7: "truncated file", 8: "empty file", 9: "file not found"}
    assert extraction.inventory.image_by_row[7:] == (NO_IMAGE,) * 3
    assert len(extraction.get_features(SUMMARY)) == 7
    assert extraction.inventory.diagnosis is None


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    write_dataset(directory, {**FILES, "copy.jpg": FILES["0.jpg"], "bad.jpg": b"text"})
    return directory


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([*FILES, "copy.jpg", "bad.jpg", "gone.jpg"]), min_size=1, max_size=80),
    st.integers(1, 4),
    st.booleans(),
)
def test_row_features_are_independent_of_order_workers_and_cache(directory, paths, workers, cached):
    cache = directory / "cache" if cached else None
    extraction = run_extraction(write_manifest(directory, paths), cache, [SUMMARY, CORNER], workers=workers)
    digests = [image.sha256 for image in extraction.inventory.pictures]
    assert digests == sorted(set(digests))
    for path, index in zip(paths, extraction.inventory.image_by_row, strict=True):
        assert (index == NO_IMAGE) == (path in ("bad.jpg", "gone.jpg"))
        if index != NO_IMAGE:
            data = (directory / path).read_bytes()
            assert (extraction.read_file(index), digests[index]) == (data, sha256(data).hexdigest())
            for measure in (SUMMARY, CORNER):
                assert np.all(
                    extraction.get_features(measure)[index] == measure.compute([decode_image(data).pixels])[0]
                )


def test_each_content_is_decoded_once_and_a_warm_run_decodes_nothing(tmp_path):
    manifest = write_dataset(
        tmp_path, {**make_jpegs(7), **{f"copy{n}.png": make_jpeg(0) for n in range(4)}, "bad": b"text"}
    )
    cold = run_extraction(manifest, tmp_path / "cache")
    warm = run_extraction(manifest, tmp_path / "cache", [Measure(SUMMARY.version, None)])
    assert (cold.inventory.decoded_count, warm.inventory.decoded_count) == (8, 0)
    assert get_comparable_results(warm) == get_comparable_results(cold)


def test_only_new_and_replaced_files_are_decoded(tmp_path):
    bitmaps = {f"{seed}.bmp": encode_image(draw_photo(seed, (32, 32)), "BMP") for seed in range(12)}
    replacement, added = bitmaps.pop("10.bmp"), bitmaps.pop("11.bmp")
    run_extraction(write_dataset(tmp_path, bitmaps), tmp_path / "cache")
    before = (tmp_path / "3.bmp").stat()
    (tmp_path / "3.bmp").write_bytes(replacement)  # the same size, inode and times
    os.utime(tmp_path / "3.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    manifest = write_dataset(tmp_path, {"new.bmp": added}, [*bitmaps, "new.bmp"])
    second = run_extraction(manifest, tmp_path / "cache")
    assert second.inventory.decoded_count == 2
    assert get_comparable_results(second) == get_comparable_results(run_extraction(manifest))


def test_new_measure_does_not_recompute_cached_ones(tmp_path):
    manifest = write_dataset(tmp_path, make_jpegs(3))
    first = run_extraction(manifest, tmp_path / "cache")
    second = run_extraction(manifest, tmp_path / "cache", [Measure(SUMMARY.version, None), CORNER])
    assert get_comparable_results(second) == get_comparable_results(first)
    assert np.array_equal(
        second.get_features(CORNER), run_extraction(manifest, None, [CORNER]).get_features(CORNER)
    )


def test_no_images_give_empty_arrays_with_the_measure_dtype_and_shape(tmp_path):
    extraction = run_extraction(write_manifest(tmp_path, ["gone.jpg"]), None, [SUMMARY, CORNER])
    assert (extraction.get_features(SUMMARY).dtype, extraction.get_features(CORNER).shape) == (
        SUMMARY_DTYPE,
        (0, 1, 1, 3),
    )


def test_measure_with_varying_shape_raises(tmp_path):
    ragged = Measure("ragged-v1", lambda batch: np.array([pixels[:, 0] for pixels in batch]))
    with pytest.raises(DatacourtError, match="ragged-v1 returned dtype"):
        run_extraction(write_dataset(tmp_path, make_jpegs(1)), None, [ragged])


def test_peak_memory_is_one_copy_of_the_features(tmp_path):
    tiny = {f"{shade}.png": encode_image(Image.new("L", (1, 1), shade)) for shade in range(256)}
    wide = Measure("wide-v1", lambda batch: np.ones((len(batch), 250_000), np.uint8))
    manifest = write_dataset(tmp_path, tiny)
    tracemalloc.start()
    try:
        size = run_extraction(manifest, None, [wide], workers=1).get_features(wide).nbytes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.6 * size


def test_progress_reaches_the_total_in_the_calling_thread(directory):
    calls = []
    run_extraction(
        write_manifest(directory, FILES),
        progress=lambda *counts: calls.append((*counts, threading.get_ident())),
    )
    assert calls == sorted(calls)
    assert calls[-1] == (40, 40, threading.get_ident())
    assert len({thread for _, _, thread in calls}) == 1


def test_keyboard_interrupt_caches_finished_batches_and_leaves_no_thread(tmp_path, directory):
    def raise_interrupt(done, total):
        if done >= 10:
            raise KeyboardInterrupt

    manifest, threads = write_manifest(directory, FILES), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        run_extraction(manifest, tmp_path, progress=raise_interrupt)
    assert set(threading.enumerate()) <= threads
    resumed = run_extraction(manifest, tmp_path)
    assert resumed.inventory.decoded_count <= 30
    assert get_comparable_results(resumed) == get_comparable_results(run_extraction(manifest))


def test_corrupt_cache_entry_is_recomputed(tmp_path, directory):
    manifest = write_manifest(directory, FILES)
    cold = run_extraction(manifest, tmp_path)
    (database,) = tmp_path.glob("*.sqlite")
    entry = random.Random(0).choice(cold.get_features(SUMMARY)).tobytes()
    database.write_bytes(database.read_bytes().replace(entry, bytes(len(entry))))
    second = run_extraction(manifest, tmp_path)
    assert (get_comparable_results(second), second.inventory.decoded_count) == (
        get_comparable_results(cold),
        1,
    )
    assert run_extraction(manifest, tmp_path).inventory.decoded_count == 0


def test_host_pillow_settings_are_overridden_and_restored(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    before = cv2.getNumThreads(), list(warnings.filters)
    with use_decoder_settings():
        extraction = run_extraction(
            write_dataset(tmp_path, {"whole.jpg": make_jpeg(1), "cut.jpg": make_jpeg(2)[:-300]})
        )
        assert not ImageFile.LOAD_TRUNCATED_IMAGES
    assert get_unreadable_reasons(extraction) == {1: "truncated file"}
    assert (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS) == (True, 10)
    assert (cv2.getNumThreads(), warnings.filters) == before


def test_file_modified_during_the_audit_raises(tmp_path):
    extraction = run_extraction(write_dataset(tmp_path, make_jpegs(1)))
    (tmp_path / "0.jpg").write_bytes(make_jpeg(1))
    with pytest.raises(DatacourtError, match="changed during the audit"):
        extraction.read_file(0)


def test_paths_match_without_suffix_and_in_either_unicode_form(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café/thé.jpg")
    names = ["a.JPG", "a.txt", "1.5.png", "two.jpg", "two.png", decomposed]
    paths = ["a", "1.5", "café/thé.jpg", "café/thé", "two"]
    extraction = run_extraction(write_dataset(tmp_path, dict.fromkeys(names, make_jpeg(0)), paths))
    assert get_unreadable_reasons(extraction) == {4: "could be two.jpg or two.png"}


@posix_only
def test_non_regular_files_are_unreadable(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "directory.jpg").mkdir()
    (tmp_path / "link.jpg").symlink_to("nowhere")
    paths = ["pipe.jpg", "directory.jpg", "link.jpg", "labels.csv/a.jpg", "x" * 5000]
    assert list(get_unreadable_reasons(run_extraction(write_manifest(tmp_path, paths))).values()) == [
        "not a regular file",
        "a directory, not a file",
        "a broken link",
        "file not found",
        "file not found",
    ]


def test_max_file_megabytes_rejection_is_not_cached(tmp_path):
    manifest = write_dataset(tmp_path, {"big.jpg": make_jpeg(0) + bytes(1 << 20)})
    rejected = run_extraction(manifest, tmp_path / "cache", settings=ImageSettings(max_file_megabytes=1))
    assert get_unreadable_reasons(rejected) == {0: "over the limit of 1 MB (images.max_file_megabytes)"}
    assert not get_unreadable_reasons(run_extraction(manifest, tmp_path / "cache"))


def test_lfs_pointers_get_one_diagnosis(tmp_path):
    inventory = run_extraction(
        write_dataset(tmp_path, dict.fromkeys(make_jpegs(3), LFS_POINTER_FILE))
    ).inventory
    assert len(inventory.unreadable) == 3
    assert "3 of 3 image files are Git LFS pointers. Run `git lfs pull`" in inventory.diagnosis


@pytest.mark.parametrize(
    "image_directory", ["data/meta/images", "data/meta/raw/train", "data/images", "data"]
)
def test_diagnosis_suggests_the_correct_image_root(tmp_path, monkeypatch, image_directory):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path, {f"{image_directory}/{name}": data for name, data in make_jpegs(3).items()})
    (tmp_path / "data/meta").mkdir(exist_ok=True)
    diagnosis = run_extraction(
        write_manifest(tmp_path / "data/meta", ["0.jpg", "1", "2.jpg"])
    ).inventory.diagnosis
    assert f"3 of 3 image files were not found, such as {tmp_path / 'data/meta'}/0.jpg" in diagnosis
    assert f"They are in {image_directory}: set `image_root`" in diagnosis


def test_diagnosis_without_a_candidate_names_image_root(tmp_path):
    assert (
        "Set `image_root` to"
        in run_extraction(write_manifest(tmp_path, ["unheard-of.jpg"])).inventory.diagnosis
    )


@posix_only
def test_previews_are_limited_to_allowed_roots(tmp_path):
    root = tmp_path / "data"
    write_dataset(
        tmp_path, {"data/in.jpg": make_jpeg(0), "data/bad.jpg": b"text", "data-private/out.jpg": make_jpeg(1)}
    )
    (root / "link.jpg").symlink_to("../data-private/out.jpg")
    outside = ["link.jpg", "link", "../data-private/out.jpg", str(tmp_path / "data-private/out.jpg")]
    manifest = write_manifest(root, ["in", "bad.jpg", "gone.jpg", *outside])

    def render_previews(allowed_root):
        return [
            render_preview(manifest, row, 32, allowed_roots=[allowed_root], allow_remote=False)
            for row in range(7)
        ]

    first, *others = render_previews(root)
    with Image.open(BytesIO(first)) as image:
        assert (image.format, image.size) == ("JPEG", (32, 24))
    assert others == [None] * 6
    assert all(render_previews(tmp_path)[3:])
