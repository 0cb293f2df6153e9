"""Decoding on a Dask cluster that the tests start on this machine."""

import socket
import subprocess
import sys

import pytest

from pytest_datacourt.images import dask as cluster
from tests.pipeline.helpers import run_audit, summarize_findings, write_leaky_dataset, write_settings

# The first worker that receives a second batch exits before it returns the result.
WORKER_SCRIPT = """
import asyncio, contextlib, itertools, os, pathlib, sys
from distributed import Worker
from pytest_datacourt.images import dask as cluster

def measure_or_exit(contents, measures, batches=itertools.count(), measure=cluster.measure_contents):
    with contextlib.suppress(FileExistsError):
        if next(batches):
            pathlib.Path("worker-exited").touch(exist_ok=False)
            os._exit(9)
    return measure(contents, measures)

cluster.measure_contents = measure_or_exit

async def main():
    async with Worker(sys.argv[1], host="127.0.0.1", nthreads=1, dashboard_address="127.0.0.1:0") as worker:
        await worker.finished()

asyncio.run(main())
"""


@pytest.fixture
def scheduler():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **options) as local_cluster:
        yield local_cluster


@pytest.fixture
def workers(scheduler):
    command = [sys.executable, "-c", WORKER_SCRIPT, scheduler.scheduler_address]
    processes = [subprocess.Popen(command) for _ in range(2)]
    yield processes
    for process in processes:
        process.kill()
        process.wait()


def test_cluster_that_loses_a_worker_matches_local_findings(scheduler, workers, monkeypatch):
    write_leaky_dataset()
    local_report = run_audit("labels.csv", "--cache=local cache", profile="fast").report
    write_settings(images={"cluster": scheduler.scheduler_address})
    cluster_report = run_audit(profile="fast").report
    assert (summarize_findings(cluster_report), cluster_report["snapshot"]) == (
        summarize_findings(local_report),
        local_report["snapshot"],
    )
    assert sorted(worker.poll() is None for worker in workers) == [False, True]
    assert (cluster_report["images_decoded"], run_audit(profile="fast").report["images_decoded"]) == (14, 0)

    monkeypatch.setattr(cluster, "DECODER", "another release")
    status, text, _ = run_audit("labels.csv", "--cache=empty cache")
    assert status == 2
    assert "Install the same versions" in text


def get_cluster_error(address):
    write_settings(images={"cluster": address})
    status, text, _ = run_audit(write_leaky_dataset())
    assert status == 2
    return text


def test_cluster_without_workers_stops_the_run(scheduler, monkeypatch):
    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 1)
    assert "has no workers" in get_cluster_error(scheduler.scheduler_address)


def test_unreachable_scheduler_stops_the_run(monkeypatch):
    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        assert "cannot reach the Dask scheduler" in get_cluster_error(
            f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        )
