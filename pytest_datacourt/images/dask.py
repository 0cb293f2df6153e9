"""Decoding and feature extraction on a Dask cluster.

Tasks contain the bytes of each file, so workers need no shared file system, credentials or cache.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager

from pytest_datacourt.errors import DatacourtError, require_extra
from pytest_datacourt.images.decode import DECODER, use_decoder_settings
from pytest_datacourt.images.features import BatchResult, MeasureContents, measure_contents
from pytest_datacourt.images.model import Measure

TIMEOUT_SECONDS = 30  # timeout for connecting to the scheduler, and for it to have a worker
_BATCHES_PER_THREAD = 2  # one being processed and one in transit
_MAX_CONCURRENT_BATCHES = 64  # each stays in this process's memory until its result arrives


@contextmanager
def connect_cluster(address: str) -> Iterator[tuple[MeasureContents, int]]:
    """Yield a remote `measure_contents`, and the number of concurrent calls that saturates the cluster."""
    require_extra("dask", "The images.cluster setting", "distributed")
    import distributed

    def measure_remotely(contents: Mapping[str, bytes], measures: Sequence[Measure]) -> BatchResult:
        # The bytes are part of the task, not scattered, so the scheduler can retry it if a worker dies.
        future = client.submit(_measure_on_worker, _Task(contents, measures), pure=False)
        while True:
            try:
                result: BatchResult = future.result(TIMEOUT_SECONDS)
            except distributed.KilledWorker as error:
                raise DatacourtError(f"one batch of images kept killing the workers of {address}") from error
            except CancelledError as error:
                raise DatacourtError(f"lost the Dask scheduler at {address}") from error
            except TimeoutError:
                wait_for_worker()
            else:
                return result

    def wait_for_worker() -> None:
        try:
            client.wait_for_workers(1, TIMEOUT_SECONDS)
        except TimeoutError:
            raise DatacourtError(f"the Dask cluster at {address} has no workers") from None

    try:
        client = distributed.Client(address, timeout=TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DatacourtError(f"cannot reach the Dask scheduler at {address}: {error}") from error
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        wait_for_worker()
        thread_count = max(1, sum(client.nthreads().values()))
        yield measure_remotely, min(_MAX_CONCURRENT_BATCHES, _BATCHES_PER_THREAD * thread_count)


class _Task:
    """Task arguments as an opaque object. Dask would traverse a list or a dict to look for task keys."""

    def __init__(self, contents: Mapping[str, bytes], measures: Sequence[Measure]) -> None:
        self.contents = contents
        self.measures = measures
        self.decoder_version = DECODER


def _measure_on_worker(task: _Task) -> BatchResult:
    if task.decoder_version != DECODER:
        raise DatacourtError(
            f"a Dask worker decodes with {DECODER} and this run with {task.decoder_version}. "
            "Install the same versions on both, or their findings could differ."
        )
    with use_decoder_settings():
        return measure_contents(task.contents, task.measures)
