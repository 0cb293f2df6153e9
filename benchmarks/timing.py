"""Time whole processes, interleaved so that a load spike affects all jobs equally."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from tempfile import TemporaryFile
from typing import NamedTuple

# Without bytecode, imports would be most of what is measured.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
RSS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


class Job(NamedTuple):
    command: Sequence[object]
    prepare: Callable[[], object] = lambda: None  # called before each run, and not timed
    expected_statuses: Sequence[int] = (0, 1)  # an audit whose rules fail has also run completely


class Measurement(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory of the largest process


def run_job(job: Job) -> Measurement:
    job.prepare()
    with TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, job.command)), stdout=output, stderr=output, env=ENVIRONMENT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read().decode(errors="replace")
    if process.returncode not in job.expected_statuses or "Traceback" in text:
        raise SystemExit(f"{job.command} failed:\n{text[-2000:]}")
    return Measurement(seconds, usage.ru_maxrss / RSS_PER_MEGABYTE)


def compare_jobs(title: str, jobs: Mapping[str, Job], repeats: int) -> None:
    """Print a Markdown table of each job's median time, its ratio to the first job's, and peak memory."""
    rounds = [[run_job(job) for job in jobs.values()] for _ in range(repeats)]
    measurements = [
        Measurement(median(run.seconds for run in runs), max(run.megabytes for run in runs))
        for runs in zip(*rounds, strict=True)
    ]
    print(f"\n| {title} | Seconds | Ratio | Peak MB |\n|---|---|---|---|")
    for name, measurement in zip(jobs, measurements, strict=True):
        ratio = measurement.seconds / measurements[0].seconds
        print(
            f"| {name} | {measurement.seconds:.3f} | {ratio:.2f} | {measurement.megabytes:.0f} |", flush=True
        )
