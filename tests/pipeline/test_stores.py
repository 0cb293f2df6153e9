"""Images in object stores: an in-memory file system and a loopback S3 server."""

import threading
from collections import Counter
from pathlib import Path
from uuid import uuid4

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pytest_datacourt.images import remote
from tests.datasets import write_csv
from tests.manifest.helpers import write_files
from tests.pipeline.helpers import FILES, ROWS, encode_jpeg, run_audit, summarize_findings, write_settings

MANIFEST_ROWS = [*ROWS, ROWS[0] | {"path": "gone.jpg"}]


@pytest.fixture
def memory(monkeypatch):
    """Yield an in-memory file system, a root URL in it, and the download count of each object."""
    downloads, fetch = Counter(), MemoryFileSystem.cat_file

    def count_download(store, path):
        downloads[path.rpartition("/")[2]] += 1
        return fetch(store, path)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", count_download)
    store, root = fsspec.filesystem("memory"), f"memory://{uuid4().hex}"
    yield store, root, downloads
    store.rm(root, recursive=True)


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """Like `memory`, for a bucket on a loopback moto server."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    downloads, application = Counter(), DomainDispatcherApplication(create_backend_app)

    def count_request(environ, start_response):
        if environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].endswith(".jpg"):
            downloads[environ["PATH_INFO"].rpartition("/")[2]] += 1
        return application(environ, start_response)

    server = make_server("127.0.0.1", 0, count_request, threaded=True)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        store = fsspec.filesystem("s3", skip_instance_cache=True)
        store.mkdir("photos")
        yield store, "s3://photos/set", downloads
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("kind", ["memory", "s3"])
def test_store_matches_local_findings_and_unchanged_objects_are_downloaded_once(kind, request, monkeypatch):
    store, root, downloads = request.getfixturevalue(kind)

    def run_remotely():
        downloads.clear()
        monkeypatch.setattr(remote, "_spool", remote.Spool())  # as in a new process
        return summarize_findings(
            run_audit("urls.csv", "--cache=remote cache").report, lambda url: url.removeprefix(f"{root}/")
        )

    def run_locally(files):
        write_files(Path(), files)
        store.pipe({f"{root}/{name}": content for name, content in files.items()})
        return summarize_findings(run_audit(write_csv(Path("labels.csv"), MANIFEST_ROWS)).report)

    expected = run_locally(FILES)
    write_csv(Path("urls.csv"), [row | {"path": f"{root}/{row['path']}"} for row in MANIFEST_ROWS])
    status, text, _ = run_audit("urls.csv")
    assert (status, downloads) == (1, {})
    assert "allow_remote: true" in text

    write_settings(allow_remote=True)
    assert (run_remotely(), downloads) == (expected, dict.fromkeys(FILES, 1))
    assert expected["unreadable"]["gone.jpg"] == "file not found"
    assert (run_remotely(), downloads) == (expected, {})

    expected = run_locally({"5.jpg": encode_jpeg(99)})
    assert (run_remotely(), downloads) == (expected, {"5.jpg": 1})
