"""`report.html`: one self-contained file that runs no script and makes no request."""

from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pytest_datacourt.checks.contamination.model import format_contamination_summary
from pytest_datacourt.checks.groups.model import format_group_summaries
from pytest_datacourt.checks.leakage.model import (
    ROUTE_NAMES,
    describe_edge,
    describe_match,
    format_route,
    get_best_partner,
    get_reportable_leakage,
)
from pytest_datacourt.checks.statistics.model import ManifestStatistics
from pytest_datacourt.config.loading import compute_settings_digest, to_portable_dict
from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import NotAssessed, get_result_or_none
from pytest_datacourt.core.headline import format_headline, format_outcome
from pytest_datacourt.core.text import (
    escape_control_characters,
    format_count,
    format_list,
    format_timestamp,
    format_value,
    humanize_name,
)
from pytest_datacourt.history.model import (
    format_comparison,
    format_loosening_heading,
    format_loosening_items,
    format_unchecked_leaks,
)
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.reports.failure import format_all_fix_lines, format_fix_lines, list_counted_causes
from pytest_datacourt.reports.html_views import (
    MAX_MAP_POINTS,
    build_contact_sheets,
    build_map_layers,
    format_partitions,
    get_suppression_state,
    group_not_assessed,
    group_reasons,
    locate_gap_markers,
    select_cases,
    select_diverse_findings,
    select_families,
    select_findings,
    select_leaks,
    sort_by_severity,
    sort_matches,
)
from pytest_datacourt.reports.terminal import format_dataset_summary, get_result_name, is_preflight_partial
from pytest_datacourt.triage.cases import RULES
from pytest_datacourt.triage.model import ADVICE_BY_ACTION, RecommendedAction

# Takes the length in pixels of the long edge, by row. Returns a JPEG for each of those rows, or None
# where the image is unreadable or outside the allowed directories.
PreviewLoader = Callable[[Mapping[int, int]], Sequence[bytes | None]]

_LONG_EDGE_BY_SIZE = {"small": 128, "large": 256}

# What each dimension of debt measures, and the format of its amount.
_DEBT_DIMENSIONS = {
    "label": ("Open label cases, per row", "{:.1%}"),
    "leakage": ("Evaluation rows that leak", "{:.1%}"),
    "quality": ("Rows with a medium or high finding", "{:.1%}"),
    "coverage": ("Points for gaps and imbalance", "{:g}"),
    "shortcut": ("Largest Cramér's V", "{:.2f}"),
    "duplication": ("Copies beyond the first, per row", "{:.1%}"),
    "review": ("Open urgent cases, per row", "{:.1%}"),
    "provenance": ("Rows with no source or license", "{:.1%}"),
}
# The CSS class of each level, verdict and result. Any other value has the default color.
_STATUS_CLASSES = {
    **dict.fromkeys(("failed", "blocked", "critical", "high", "strong", "contaminated"), "error"),
    **dict.fromkeys(("new", "expired", "leakage_action_needed", "disputed"), "error"),
    **dict.fromkeys(("warned", "ready_with_warnings", "moderate", "medium", "minor_overlap"), "warning"),
    **dict.fromkeys(("stale", "possible_relabel", "possible_remove", "strong_review"), "warning"),
    **dict.fromkeys(("met", "ready", "clean", "likely_rare", "decided", "resolved"), "success"),
}


_TEMPLATE_GLOBALS: Mapping[str, object] = {
    "ADVICE_BY_VERDICT": ADVICE_BY_ACTION,
    "DEBT_DIMENSIONS": _DEBT_DIMENSIONS,
    "MAX_MAP_POINTS": MAX_MAP_POINTS,
    "ROUTE_NAMES": ROUTE_NAMES,
    "STATUS_CLASSES": _STATUS_CLASSES,
    "TRIAGE_RULE_DESCRIPTIONS": [rule.description for rule in RULES],
    "VERDICTS": tuple(RecommendedAction),
    "Counter": Counter,
    "build_contact_sheets": build_contact_sheets,
    "build_map_layers": build_map_layers,
    "compute_settings_digest": lambda audit: compute_settings_digest(
        to_portable_dict(audit.settings, audit.root)
    ),
    "format_all_fix_lines": format_all_fix_lines,
    "format_comparison": format_comparison,
    "format_contamination": format_contamination_summary,
    "format_count": format_count,
    "format_dataset_summary": format_dataset_summary,
    "format_fix_lines": format_fix_lines,
    "format_group_summary": format_group_summaries,
    "format_headline": format_headline,
    "format_link": describe_edge,
    "format_list": format_list,
    "format_location": Manifest.format_location,
    "format_loosening_heading": format_loosening_heading,
    "format_loosening_items": format_loosening_items,
    "format_match": describe_match,
    "format_outcome": format_outcome,
    "format_partitions": format_partitions,
    "format_route": format_route,
    "format_timestamp": format_timestamp,
    "format_unchecked_leaks": format_unchecked_leaks,
    "format_value": format_value,
    "get_best_partner": get_best_partner,
    "get_class_sizes": ManifestStatistics.get_class_sizes,
    "get_reportable_leakage": get_reportable_leakage,
    "get_result_name": get_result_name,
    "get_suppression_state": get_suppression_state,
    "group_reasons": group_reasons,
    "humanize_name": humanize_name,
    "is_preflight_partial": is_preflight_partial,
    "list_counted_causes": list_counted_causes,
    "locate_gap_markers": locate_gap_markers,
    "select_cases": select_cases,
    "select_diverse_findings": select_diverse_findings,
    "select_families": select_families,
    "select_findings": select_findings,
    "select_leaks": select_leaks,
    "sort_by_severity": sort_by_severity,
    "sort_matches": sort_matches,
}


class _Section(NamedTuple):
    """A section that the macro `render_<id>(result)` of `template` renders, unless `result` is None."""

    id: str
    title: str
    template: str
    result: object


class _ImageRegistry:
    """Collects the images that the templates display.

    Each image becomes a CSS class, so that it is embedded once however often it is displayed.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._locations = manifest.locations
        self._row_by_location: dict[str, int] = {}
        self._long_edge_by_row: dict[int, int] = {}

    def register_image(self, row: int, size: str) -> str:
        """Return the CSS class that displays the image of `row`. `size` is "small" or "large"."""
        row = self._row_by_location.setdefault(self._locations[row], row)
        self._long_edge_by_row[row] = max(self._long_edge_by_row.get(row, 0), _LONG_EDGE_BY_SIZE[size])
        return f"i{row}"

    def render_css(self, load_previews: PreviewLoader) -> tuple[str, int]:
        """Return the CSS rules of the registered images, and the number of images that have no preview."""
        selectors_by_jpeg: dict[bytes | None, list[str]] = defaultdict(list)
        for row, jpeg in zip(self._long_edge_by_row, load_previews(self._long_edge_by_row), strict=True):
            selectors_by_jpeg[jpeg].append(f".i{row}")
        css_rules = []
        for jpeg, selectors in selectors_by_jpeg.items():
            if jpeg:
                data_url = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
                css_rules.append(f"{','.join(selectors)}{{background-image:url({data_url})}}\n")
        return "".join(css_rules), len(selectors_by_jpeg.get(None, ()))


def make_preview_loader(audit: Audit) -> PreviewLoader | None:
    """Return the preview loader of the unredacted `audit`, or None if its settings allow no images."""
    settings = audit.settings
    return partial(_load_previews, audit) if settings.profile.opens_images and not settings.redact else None


def _load_previews(audit: Audit, long_edge_by_row: Mapping[int, int]) -> list[bytes | None]:
    from pytest_datacourt.images.decode import use_decoder_settings
    from pytest_datacourt.images.storage import render_preview

    manifest, settings = audit.manifest, audit.settings
    # Reports are published, so a manifest must not be able to embed an arbitrary local file.
    allowed_roots = [
        manifest.image_search_root or manifest.image_root,
        audit.root,
        *settings.show_pictures_from,
    ]
    load_preview = partial(
        render_preview,
        manifest,
        allowed_roots=allowed_roots,
        allow_remote=settings.allow_remote,
        cache=Path(settings.cache),
    )
    with use_decoder_settings(), ThreadPoolExecutor(settings.worker_count) as pool:
        return list(pool.map(load_preview, long_edge_by_row.keys(), long_edge_by_row.values()))


def render_html_report(audit: Audit, catalog: Catalog, load_previews: PreviewLoader | None) -> str:
    """Render the report. Without `load_previews`, it has no images."""
    environment = _create_environment()
    images = _ImageRegistry(audit.manifest) if load_previews else None
    context = {"audit": audit, "manifest": audit.manifest, "catalog": catalog, "images": images}
    sections = []
    for section in _list_sections(audit):
        if section.result is not None:
            macros = environment.get_template(section.template).make_module(context)
            sections.append((section, getattr(macros, f"render_{section.id}")(section.result)))
    # The style sheet comes last, because rendering the sections registers the images.
    image_css, missing_image_count = images.render_css(load_previews) if images and load_previews else ("", 0)
    style = files(__package__).joinpath("templates/report.css").read_text(encoding="utf-8") + image_css
    return environment.get_template("page.html").render(
        context,
        sections=sections,
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
        missing_image_count=missing_image_count,
    )


def _list_sections(audit: Audit) -> list[_Section]:
    waivers, holdout = audit.waivers, get_result_or_none(audit.holdout)
    has_waivers = waivers.applied or waivers.stale or waivers.expired
    has_holdout = holdout and (holdout.columns or holdout.undeclared)
    return [
        _Section("rules", "Rules", "gate.html", audit.outcomes),
        _Section("leaks", "Leaks", "leakage.html", audit.leakage),
        _Section("changes", "Changes", "gate.html", get_result_or_none(audit.comparison)),
        _Section("suspects", "Suspects", "leakage.html", get_result_or_none(audit.suspects)),
        _Section("families", "Duplicates", "leakage.html", get_result_or_none(audit.duplicates)),
        _Section("groups", "Groups", "leakage.html", get_result_or_none(audit.groups)),
        _Section("holdout", "Holdout", "leakage.html", holdout if has_holdout else None),
        _Section("contamination", "Contamination", "leakage.html", get_result_or_none(audit.contamination)),
        _Section("cases", "Cases", "content.html", get_result_or_none(audit.cases)),
        _Section("baseline", "Baseline", "content.html", get_result_or_none(audit.baseline)),
        _Section("coverage", "Coverage", "content.html", get_result_or_none(audit.coverage)),
        _Section("shortcuts", "Shortcuts", "content.html", get_result_or_none(audit.shortcuts)),
        _Section("quality", "Quality", "content.html", get_result_or_none(audit.quality)),
        _Section("privacy", "Privacy", "content.html", get_result_or_none(audit.privacy)),
        _Section("debt", "Debt", "gate.html", get_result_or_none(audit.debt)),
        _Section("waivers", "Waivers", "gate.html", waivers if has_waivers else None),
        _Section("dataset", "Dataset", "run.html", audit.census),
        _Section("unassessed", "Not assessed", "run.html", group_not_assessed(audit)),
        _Section("run", "This run", "run.html", audit.timings),
    ]


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("pytest_datacourt.reports"),
        autoescape=True,
        finalize=_escape_output,
        undefined=StrictUndefined,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(_TEMPLATE_GLOBALS)
    environment.tests["assessed"] = lambda result: not isinstance(result, NotAssessed)
    environment.filters["thousands"] = "{:,}".format
    environment.filters["percent"] = lambda fraction: f"{fraction:.1%}".replace(".0%", "%")
    environment.filters["decimal"] = lambda value: "-" if value is None else f"{value:.2f}"
    return environment


def _escape_output(value: object) -> object:
    """Escape control characters, so that a newline or a right-to-left mark cannot disguise a name."""
    return (
        escape_control_characters(value)
        if isinstance(value, str) and not isinstance(value, Markup)
        else value
    )
