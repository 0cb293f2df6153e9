"""The metric catalog, for the terminal and for the reference page.

The JSON Schema that gives editors completion for contracts.
"""

from collections.abc import Sequence
from typing import Any

from pytest_datacourt.contracts.catalog import METRICS_BY_AREA, Catalog
from pytest_datacourt.contracts.load import FILTER_KEYS, FORMAT_VERSION, OPERATORS, REQUIRED_KEYS
from pytest_datacourt.core.metrics import Kind, Metric
from pytest_datacourt.core.rules import Operator, Scope, Severity


def catalog_text(catalog: Catalog) -> str:
    lines = []
    for area, metrics in _areas(catalog).items():
        lines += ["", area]
        for metric in metrics:
            takes = f"; takes {', '.join(metric.accepts)}" if metric.accepts else ""
            lines += [
                f"  {metric.name} ({_kind(metric)}; {metric.evidence}{takes})",
                f"      {metric.description}",
            ]
    return "\n".join(lines[1:])


def catalog_markdown(catalog: Catalog) -> str:
    lines = [
        "# Metrics",
        "",
        "Made by `datacourt metrics --format markdown`. [Contracts](contracts.md) says how to use them.",
    ]
    for area, metrics in _areas(catalog).items():
        lines += [
            "",
            f"## {area}",
            "",
            "| Metric | Value | Evidence | Takes | Meaning |",
            "|---|---|---|---|---|",
        ]
        for metric in metrics:
            takes = ", ".join(f"`{key}`" for key in metric.accepts)
            lines.append(
                f"| `{metric.name}` | {_kind(metric)} | {metric.evidence} | {takes} | {metric.description} |"
            )
    return "\n".join(lines)


def _areas(catalog: Catalog) -> dict[str, Sequence[Metric]]:
    built_in = {metric.name for metrics in METRICS_BY_AREA.values() for metric in metrics}
    added = [metric for name, metric in catalog.items() if name not in built_in]
    return {**METRICS_BY_AREA, **({"From plugins": added} if added else {})}


def _kind(metric: Metric) -> str:
    return ", ".join(metric.levels) or metric.kind


_TEXT = {"type": "string"}
_NAMES = {"type": ["array", "string"], "items": _TEXT, "minItems": 1}
_VALUES: dict[Kind, Any] = {
    Kind.COUNT: {"type": "integer", "minimum": 0},
    Kind.FRACTION: {"type": ["number", "string"], "minimum": 0, "maximum": 1, "pattern": "%$"},
    Kind.NUMBER: {"type": "number"},
    Kind.NAMES: _NAMES,
    Kind.TEXT: _TEXT,
}


def contract_schema(catalog: Catalog) -> dict[str, Any]:
    rule = _mapping(
        REQUIRED_KEYS,
        metric={
            "oneOf": [{"const": each.name, "description": each.description} for each in catalog.values()]
        },
        op={"enum": list(Operator)},
        value={},
        name=_TEXT,
        severity={"enum": list(Severity)},
        column=_TEXT,
        splits=_NAMES,
        scope={"enum": list(Scope)},
        if_applicable={"type": "boolean"},
    ) | {"allOf": [_constraints(metric) for metric in catalog.values()]}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pytest-datacourt contract",
    } | _mapping(
        ("datacourt", "rules"),
        datacourt={"const": FORMAT_VERSION},
        name=_TEXT,
        description=_TEXT,
        rules={"type": "array", "minItems": 1, "items": rule},
    )


def _mapping(required: tuple[str, ...], **properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "required": list(required),
        "additionalProperties": False,
        "properties": properties,
    }


def _constraints(metric: Metric) -> dict[str, Any]:
    allowed = {
        "op": {"enum": list(OPERATORS[metric.kind])},
        "value": _VALUES.get(metric.kind, {"enum": list(metric.levels)}),
    }
    refused = {key: False for key in FILTER_KEYS if key not in metric.accepts}
    return {
        "if": {"properties": {"metric": {"const": metric.name}}},
        "then": {"properties": allowed | refused},
    }
