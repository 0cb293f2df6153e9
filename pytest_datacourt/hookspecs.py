"""The hooks that plugins can implement. Mark an implementation with `@pytest_datacourt.hookimpl`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit
    from pytest_datacourt.core.metrics import Metric
    from pytest_datacourt.images.model import Measure
    from pytest_datacourt.triage.model import ReviewItem

PROJECT_NAME = "datacourt"

hookspec = pluggy.HookspecMarker(PROJECT_NAME)
hookimpl = pluggy.HookimplMarker(PROJECT_NAME)
"""The decorator that marks a function as the implementation of the hook of the same name."""


@hookspec
def datacourt_metrics() -> Iterable[Metric] | None:
    """Return additional metrics for rules to use. Their names must differ from those of all other metrics."""


@hookspec(firstresult=True)
def datacourt_embedder(name: str) -> Measure | None:
    """Return the embedder called `name`, or None if this plugin does not provide it."""


@hookspec
def datacourt_report(audit: Audit, folder: Path) -> None:
    """Write additional report files for `audit` to the directory `folder`, after the built-in files."""


@hookspec(firstresult=True)
def datacourt_reword(case: ReviewItem, explanation: str) -> str | None:
    """Return a rewording of the `explanation` of `case`, or None to keep it.

    The report flags every number in the rewording that `explanation` does not contain.
    """
