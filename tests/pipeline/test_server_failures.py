"""A failing server is retried and then stops the run. Every server is a loopback server of the test's own."""

import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest

from pytest_datacourt.images import remote
from tests.datasets import write_csv
from tests.helpers import run_command
from tests.pipeline.helpers import build_rows, encode_photos, write_dataset, write_rules, write_settings

FILES = encode_photos(3)
FAILURES = [503, 500, 429, "reset", "timeout", "truncated", "truncated without length"]


@pytest.fixture(autouse=True)
def _shorten_delays(monkeypatch):
    monkeypatch.setattr(remote, "_RETRY_DELAYS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextmanager
def serve_files(failure, failure_count=1000):
    """Yield the root URL and the GET counts. The first `failure_count` GET requests for 0.jpg fail."""
    get_counts, is_closing = Counter(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            is_get = self.command == "GET"
            get_counts[name] += is_get
            mode = failure if name == "0.jpg" and get_counts[name] <= failure_count else None
            if isinstance(mode, int) or name not in FILES:
                self.send_error(mode or 404)
            elif mode == "timeout":
                is_closing.wait()
            elif mode != "reset":
                self.send_response(200)
                if not (is_get and mode == "truncated without length"):
                    self.send_header("Content-Length", str(len(FILES[name])))
                self.end_headers()
                self.wfile.write(FILES[name][: 500 if mode else None] if is_get else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", get_counts
        finally:
            is_closing.set()
            server.shutdown()


def write_remote_manifest(root, name="labels.csv", query="?signature=secret"):
    urls = [f"{root}/{file}{query}" for file in FILES]
    write_csv(Path(name), build_rows(urls[:2], urls[2:]))
    write_settings(allow_remote=True)


def audit_with_tolerance(tolerance):
    write_rules(("unreadable_fraction", "<=", tolerance))
    return run_command("audit", "labels.csv", "--profile=leakage")


@pytest.mark.parametrize("failure", FAILURES)
def test_persistent_failure_is_retried_and_stops_the_run(failure, monkeypatch):
    if failure == "timeout":
        monkeypatch.setattr(remote, "_SOCKET_TIMEOUT", 0.2)
    with serve_files(failure) as (root, get_counts):
        write_remote_manifest(root)
        result = audit_with_tolerance(1)
    assert result.status == 2
    assert f"cannot read {root}/0.jpg: " in result.err
    assert "after 3 attempts" in result.err
    assert "secret" not in result.err
    assert get_counts["0.jpg"] >= 3


@pytest.mark.parametrize("failure", [failure for failure in FAILURES if failure != "timeout"])
def test_transient_failure_leaves_no_row_unreadable(failure):
    with serve_files(failure, failure_count=2) as (root, _):
        write_remote_manifest(root)
        assert audit_with_tolerance(0).status == 0


@pytest.mark.parametrize(("status", "reason"), [(404, "file not found"), (403, "permission denied")])
def test_missing_or_forbidden_object_is_an_unreadable_row(status, reason):
    with serve_files(status) as (root, _):
        write_remote_manifest(root)
        result = audit_with_tolerance(0)
    assert result.status == 1
    assert reason in result.out


def test_dead_server_stops_the_run():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # bound and not listening, so connections are refused
        write_remote_manifest(f"http://127.0.0.1:{reserved.getsockname()[1]}")
        result = audit_with_tolerance(1)
    assert result.status == 2
    assert "after 3 attempts" in result.err


def test_failing_reference_server_stops_the_run():
    write_dataset(encode_photos(2, first_seed=10), encode_photos(1, first_seed=12))
    with serve_files(503) as (root, _):
        write_remote_manifest(root, "benchmark.csv")
        write_settings(allow_remote=True, references=["benchmark.csv"])
        result = audit_with_tolerance(1)
    assert result.status == 2
    assert "HTTP 503" in result.out + result.err


def test_failing_s3_server_stops_the_run(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serve_files(503) as (root, _):
        options = {"endpoint_url": root, "anon": True, "config_kwargs": {"retries": {"max_attempts": 0}}}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        write_remote_manifest("s3://photos", query="")
        result = audit_with_tolerance(1)
    assert result.status == 2
    assert "cannot read s3://photos/0.jpg" in result.err
    assert "after 3 attempts" in result.err
