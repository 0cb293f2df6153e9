"""Process-level concerns of a run: progress reporting and garbage collection."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str, int, int | None], None]
"""A callback `(task, completed_count, total_count)`. `total_count` is None if the task has no step count."""


def ignore_progress(task: str, completed_count: int, total_count: int | None) -> None:
    pass


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the cyclic garbage collector in the block, and restore its state afterwards.

    An audit allocates many small records and no reference cycles. With the collector enabled, it takes
    0.3 s of the 2.0 s of CPU time of a manifest-profile audit of 300,000 rows.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
