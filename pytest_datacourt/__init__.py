"""A pytest plugin and CI gate for image datasets.

pytest imports this package on every start, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_datacourt.api.export import export as export
    from pytest_datacourt.api.guard import GuardedSplitter as GuardedSplitter
    from pytest_datacourt.api.guard import LeakFreeKFold as LeakFreeKFold
    from pytest_datacourt.api.guard import check_split as check_split
    from pytest_datacourt.api.review import decide as decide
    from pytest_datacourt.api.review import review_queue as review_queue
    from pytest_datacourt.api.review import review_state as review_state
    from pytest_datacourt.api.review import verify_ledger as verify_ledger
    from pytest_datacourt.api.score import score as score
    from pytest_datacourt.api.score import stamp as stamp
    from pytest_datacourt.api.whatif import what_if as what_if
    from pytest_datacourt.core.audit import Audit as Audit
    from pytest_datacourt.core.findings import NotAssessed as NotAssessed
    from pytest_datacourt.core.findings import need as need
    from pytest_datacourt.core.metrics import Kind as Kind
    from pytest_datacourt.core.metrics import Metric as Metric
    from pytest_datacourt.errors import DatacourtError as DatacourtError
    from pytest_datacourt.errors import LeakageError as LeakageError
    from pytest_datacourt.hookspecs import hookimpl as hookimpl
    from pytest_datacourt.images.model import Measure as Measure
    from pytest_datacourt.pipeline.gate import audit as audit
    from pytest_datacourt.review.model import Proposal as Proposal
    from pytest_datacourt.whatif.model import ChangeSet as ChangeSet

_MODULE_BY_NAME = {
    "audit": "pipeline.gate",
    "Audit": "core.audit",
    "check_split": "api.guard",
    "GuardedSplitter": "api.guard",
    "LeakFreeKFold": "api.guard",
    "stamp": "api.score",
    "score": "api.score",
    "review_queue": "api.review",
    "decide": "api.review",
    "review_state": "api.review",
    "Proposal": "review.model",
    "verify_ledger": "api.review",
    "what_if": "api.whatif",
    "ChangeSet": "whatif.model",
    "export": "api.export",
    "DatacourtError": "errors",
    "LeakageError": "errors",
    "NotAssessed": "core.findings",
    "need": "core.findings",
    "hookimpl": "hookspecs",
    "Kind": "core.metrics",
    "Metric": "core.metrics",
    "Measure": "images.model",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
