"""Extraction and previews from fsspec stores and web servers."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images import remote
from pytest_datacourt.images.storage import render_preview
from tests.images.samples import (
    CORNER,
    SUMMARY,
    get_comparable_results,
    get_unreadable_reasons,
    make_jpeg,
    make_jpegs,
    run_extraction,
    write_dataset,
    write_manifest,
)

FILES = {**make_jpegs(10), "bad.jpg": b"text"}
PATHS = [*FILES, "gone.jpg", "3"]


@pytest.fixture
def root():
    url = f"memory://{uuid4().hex}"
    fsspec.filesystem("memory").pipe({f"{url}/{name}": data for name, data in FILES.items()})
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def downloaded_names(monkeypatch):
    names, cat_file = [], MemoryFileSystem.cat_file

    def record_download(filesystem, path):
        names.append(path.rpartition("/")[2])
        return cat_file(filesystem, path)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", record_download)
    return names


@pytest.mark.parametrize("paths", [PATHS, PATHS[-4:]], ids=["listed", "one request per object"])
def test_remote_results_equal_local_ones_and_unchanged_objects_are_not_downloaded(
    tmp_path, root, downloaded_names, monkeypatch, paths
):
    local = run_extraction(write_dataset(tmp_path, FILES, paths))
    manifest = write_manifest(tmp_path, [f"{root}/{path}" for path in paths])
    cold = run_extraction(manifest, tmp_path / "cache", allow_remote=True)
    assert get_comparable_results(cold) == get_comparable_results(local)
    assert get_unreadable_reasons(cold)[paths.index("gone.jpg")] == "file not found"

    downloaded_names.clear()
    monkeypatch.setattr(remote, "_spool", remote.Spool())  # as in a new process
    assert get_comparable_results(
        run_extraction(manifest, tmp_path / "cache", allow_remote=True)
    ) == get_comparable_results(local)
    assert downloaded_names == []

    fsspec.filesystem("memory").pipe(f"{root}/9.jpg", make_jpeg(99))
    changed = run_extraction(manifest, tmp_path / "cache", allow_remote=True)
    assert downloaded_names == ["9.jpg"]
    assert get_comparable_results(changed) == get_comparable_results(
        run_extraction(write_dataset(tmp_path, {"9.jpg": make_jpeg(99)}, paths))
    )


def test_new_measure_downloads_cached_objects(tmp_path, root):
    manifest = write_manifest(tmp_path, FILES, image_root=root, allow_remote=True)
    run_extraction(manifest, tmp_path / "cache", allow_remote=True)
    second = run_extraction(manifest, tmp_path / "cache", [SUMMARY, CORNER], allow_remote=True)
    assert (
        second.get_features(CORNER)
        == run_extraction(write_dataset(tmp_path, FILES), None, [CORNER]).get_features(CORNER)
    ).all()


@pytest.mark.parametrize(("spool_capacity", "expected_downloads"), [(remote._MAX_SPOOL_BYTES, 1), (10, 3)])
def test_spool_avoids_repeated_downloads_up_to_its_capacity(
    tmp_path, root, downloaded_names, monkeypatch, spool_capacity, expected_downloads
):
    monkeypatch.setattr(remote, "_MAX_SPOOL_BYTES", spool_capacity)
    manifest = write_manifest(tmp_path, [f"{root}/0.jpg"])
    assert run_extraction(manifest, allow_remote=True).read_file(0) == make_jpeg(0)
    options = {"allowed_roots": [], "allow_remote": True, "cache": tmp_path / "cache"}
    assert (
        render_preview(manifest, 0, 32, **options) == render_preview(manifest, 0, 32, **options) is not None
    )
    assert len(downloaded_names) == expected_downloads


def test_no_request_is_sent_without_allow_remote(tmp_path, root, downloaded_names):
    manifest = write_manifest(tmp_path, [f"{root}/0.jpg"])
    extraction = run_extraction(manifest)
    assert list(get_unreadable_reasons(extraction)) == [0]
    assert "allow_remote: true" in extraction.inventory.diagnosis
    assert render_preview(manifest, 0, 32, allowed_roots=[tmp_path], allow_remote=False) is None
    assert downloaded_names == []
    assert render_preview(manifest, 0, 32, allowed_roots=[], allow_remote=True)


def test_file_url_does_not_bypass_allowed_roots(tmp_path):
    write_dataset(tmp_path, make_jpegs(1))
    manifest = write_manifest(tmp_path, [f"{scheme}://{tmp_path}/0.jpg" for scheme in ("file", "local")])
    assert not any(render_preview(manifest, row, 32, allowed_roots=[], allow_remote=True) for row in range(2))


def test_store_failure_raises(tmp_path, root, monkeypatch):
    def raise_connection_error(filesystem, path):
        raise ConnectionError("no route")

    monkeypatch.setattr(MemoryFileSystem, "cat_file", raise_connection_error)
    monkeypatch.setattr(remote, "_RETRY_DELAYS", (0,))
    with pytest.raises(DatacourtError, match=r"cannot read memory://.*no route"):
        run_extraction(write_manifest(tmp_path, [f"{root}/0.jpg"]), allow_remote=True)


def test_http_results_equal_local_ones(tmp_path):
    local = run_extraction(write_dataset(tmp_path, FILES, PATHS[:-1]))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            urls = [f"http://127.0.0.1:{server.server_port}/{path}?token=1" for path in PATHS[:-1]]
            assert get_comparable_results(
                run_extraction(write_manifest(tmp_path, urls), allow_remote=True)
            ) == get_comparable_results(local)
        finally:
            server.shutdown()
