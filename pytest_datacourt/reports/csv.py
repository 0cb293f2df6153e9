"""`samples.csv`: the results of all stages, with one record for each manifest row."""

import csv
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import StringIO
from typing import Any, TypeVar

from pytest_datacourt.checks.leakage.model import Leak
from pytest_datacourt.core.audit import Audit, get_row_hashes
from pytest_datacourt.core.findings import Finding, get_result_or_none
from pytest_datacourt.core.text import escape_spreadsheet_cell

FindingType = TypeVar("FindingType", bound=Finding)
RowResult = TypeVar("RowResult")
Column = Sequence[Any] | Mapping[int, Any]  # dense, or sparse by row index

_DECIMAL_DIGITS = 6


def render_samples_csv(audit: Audit) -> str:
    columns = {
        **_build_manifest_columns(audit),
        **_build_case_columns(audit),
        **_build_finding_columns(audit),
        **_build_model_columns(audit),
    }
    row_count = len(audit.manifest)
    output = StringIO()
    writer = csv.writer(output, lineterminator="\r\n")
    writer.writerow(columns)
    writer.writerows(zip(*(_format_column(column, row_count) for column in columns.values()), strict=True))
    return output.getvalue()


def _format_column(column: Column, row_count: int) -> Iterable[Any]:
    """Return a cell for each row. For speed, each distinct value of a dense column is formatted once."""
    if isinstance(column, range):
        return column
    if isinstance(column, Mapping):
        cell_by_row = {row: _format_cell(value) for row, value in column.items()}
        return map(cell_by_row.get, range(row_count))
    values_and_cells = ((value, _format_cell(value)) for value in set(column))
    changed_cells = {value: cell for value, cell in values_and_cells if cell is not value}
    # `get(value, value)` leaves the other values as they are.
    return map(changed_cells.get, column, column) if changed_cells else column


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, _DECIMAL_DIGITS)
    return escape_spreadsheet_cell(value) if value and isinstance(value, str) else value


def _build_manifest_columns(audit: Audit) -> dict[str, Column]:
    manifest, duplicates = audit.manifest, get_result_or_none(audit.duplicates)
    families = duplicates.families if duplicates else ()
    return {
        "path": manifest.paths,
        "line": manifest.lines,
        "label": manifest.labels or manifest.targets or {},
        "split": manifest.splits or {},
        "fold": manifest.folds or {},
        "sha256": get_row_hashes(audit),
        "family": {row: family.id for family in families for row in family.rows},
    }


def _build_case_columns(audit: Audit) -> dict[str, Column]:
    cases = {case.rows[0]: case for case in get_result_or_none(audit.cases) or ()}
    return {
        "verdict": {row: case.verdict for row, case in cases.items()},
        "priority": {row: case.priority for row, case in cases.items()},
        "reasons": {row: " ".join(reason.code for reason in case.reasons) for row, case in cases.items()},
        "uncertainty": {row: case.uncertainty for row, case in cases.items()},
        "review": {row: case.status for row, case in cases.items()},
        "suggested_label": {row: case.suggested_label for row, case in cases.items()},
    }


def _build_finding_columns(audit: Audit) -> dict[str, Column]:
    leakage, suspects = get_result_or_none(audit.leakage), get_result_or_none(audit.suspects)
    inventory, quality, privacy = (
        get_result_or_none(audit.inventory),
        get_result_or_none(audit.quality),
        get_result_or_none(audit.privacy),
    )
    return {
        "leak": _join_by_row(leakage.leaks if leakage else (), _list_routes),
        "suspect": _join_by_row(suspects.rows if suspects else (), _list_routes),
        "unreadable": _join_by_row(inventory.unreadable if inventory else (), lambda file: [file.reason]),
        "quality": _join_by_row(quality.findings if quality else (), lambda finding: [finding.issue]),
        "privacy": _join_by_row(privacy.findings if privacy else (), lambda finding: [finding.kind]),
    }


def _list_routes(leak: Leak) -> list[str]:
    return [match.route for match in leak.ties]


def _join_by_row(findings: Iterable[FindingType], get_terms: Callable[[FindingType], list[str]]) -> Column:
    """Map the first row of each finding to the distinct terms of its findings, separated by spaces."""
    terms_by_row: dict[int, list[str]] = {}
    for finding in findings:
        terms_by_row.setdefault(finding.rows[0], []).extend(get_terms(finding))
    return {row: " ".join(dict.fromkeys(terms)) for row, terms in terms_by_row.items()}


def _build_model_columns(audit: Audit) -> dict[str, Column]:
    labels, dynamics, influence = (
        get_result_or_none(audit.labels),
        get_result_or_none(audit.dynamics),
        get_result_or_none(audit.influence),
    )
    label_rows = labels.rows if labels else ()
    dynamics_rows = dynamics.rows if dynamics else ()
    influence_rows = influence.rows if influence else ()
    coverage = get_result_or_none(audit.coverage)
    return {
        "label_suspicion": _extract_column(label_rows, lambda row: row.error_score),
        "predicted": _extract_column(label_rows, lambda row: row.predicted),
        "given_probability": _extract_column(label_rows, lambda row: row.given_probability),
        "hypothesis": _extract_column(
            label_rows, lambda row: row.diagnosis.winner if row.diagnosis else None
        ),
        "dynamics": _extract_column(dynamics_rows, lambda row: row.category),
        "self_influence": _extract_column(influence_rows, lambda row: row.self_influence),
        "harmed_failures": _extract_column(influence_rows, lambda row: row.influenced_error_count),
        "region": coverage.region_of_row if coverage else {},
    }


def _extract_column(row_results: Sequence[RowResult | None], get_value: Callable[[RowResult], Any]) -> Column:
    """`row_results` has None for each row that the stage skipped, and is empty if the stage did not run."""
    if not row_results:
        return {}
    return [None if result is None else get_value(result) for result in row_results]
