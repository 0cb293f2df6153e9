"""The metric catalog, which backs validation, `datacourt metrics`, the JSON Schema and the reference page."""

from collections.abc import Iterable, Mapping

from pytest_datacourt.checks.annotations import model as annotations
from pytest_datacourt.checks.capture import model as capture
from pytest_datacourt.checks.code_scan import model as code_scan
from pytest_datacourt.checks.contamination import model as contamination
from pytest_datacourt.checks.coverage import model as coverage
from pytest_datacourt.checks.duplicates import model as duplicates
from pytest_datacourt.checks.groups import model as groups
from pytest_datacourt.checks.labels import model as labels
from pytest_datacourt.checks.leakage import metrics as leakage
from pytest_datacourt.checks.privacy import model as privacy
from pytest_datacourt.checks.quality import model as quality
from pytest_datacourt.checks.shortcuts import model as shortcuts
from pytest_datacourt.checks.statistics import model as statistics
from pytest_datacourt.core.metrics import Metric
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.history import model as history
from pytest_datacourt.images import model as images
from pytest_datacourt.scoring import model as scoring
from pytest_datacourt.triage import model as triage

Catalog = Mapping[str, Metric]

# A new check registers its module here, under a heading of the metric reference.
_MODULES_BY_AREA = {
    "Leakage": (leakage,),
    "Groups": (groups, capture, scoring, code_scan),
    "Duplicates": (duplicates, contamination),
    "Manifest": (statistics, images, annotations),
    "Images and labels": (quality, shortcuts, coverage, privacy, labels),
    "Verdicts": (triage,),
    "Changes": (history,),
}
METRICS_BY_AREA: Mapping[str, list[Metric]] = {
    area: [metric for module in modules for metric in module.METRICS]
    for area, modules in _MODULES_BY_AREA.items()
}
BUILTIN_METRICS: Catalog = {metric.name: metric for metrics in METRICS_BY_AREA.values() for metric in metrics}


def build_catalog(plugin_metrics: Iterable[Metric] = ()) -> Catalog:
    """Return the built-in metrics and `plugin_metrics` by name. Raise DatacourtError for a repeated name."""
    catalog = dict(BUILTIN_METRICS)
    for metric in plugin_metrics:
        if metric.name in catalog:
            raise DatacourtError(f"a plugin adds the metric '{metric.name}', which exists already")
        catalog[metric.name] = metric
    return catalog
