"""Evaluation of metrics and rules."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from pytest_datacourt.core.audit import Assessment
from pytest_datacourt.core.findings import Cause, NotAssessed, run_guarded
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric
from pytest_datacourt.core.rules import Operator, Outcome, Query, Rule, Scope, Status, Value

_COMPARISONS: Mapping[Operator, Callable[[Any, Any], bool]] = {
    Operator.LESS_EQUAL: operator.le,
    Operator.LESS: operator.lt,
    Operator.GREATER_EQUAL: operator.ge,
    Operator.GREATER: operator.gt,
    Operator.EQUAL: operator.eq,
    Operator.NOT_EQUAL: operator.ne,
    Operator.INCLUDES: operator.ge,  # the superset test
}


def compute_metric_value(metric: Metric, assessment: Assessment) -> Value | NotAssessed:
    """Return the value of `metric` over the whole dataset, with suppressed findings counted."""

    def compute_value() -> Value | NotAssessed:
        aggregate = _compute_aggregate(metric, assessment, Query())
        if aggregate.incomplete and not aggregate.findings:
            return aggregate.incomplete
        return _coerce_value(aggregate.total(aggregate.findings), metric)

    return run_guarded(metric.name, compute_value)


def evaluate_rule(rule: Rule, metric: Metric, assessment: Assessment) -> Outcome:
    """Return the outcome of `rule`. An exception in `metric` makes the rule not measurable."""
    result = run_guarded(metric.name, lambda: _compute_outcome(rule, metric, assessment))
    if isinstance(result, Outcome):
        return result
    is_skipped = rule.if_applicable and result.cause in (Cause.PROFILE, Cause.KIND)
    return Outcome(rule=rule, status=Status.LEFT_OUT if is_skipped else Status.NOT_MEASURABLE, value=result)


def is_satisfied(rule: Rule, metric: Metric, value: Value) -> bool:
    """Return whether `value`, a value of `metric`, meets `rule`."""
    return _COMPARISONS[rule.op](_to_comparable(value, metric), _to_comparable(rule.value, metric))


def _compute_aggregate(metric: Metric, assessment: Assessment, query: Query) -> FindingAggregate:
    """Measure `metric`. A plain value is wrapped in an aggregate that has no findings."""
    result = metric.compute(assessment, query)
    return result if isinstance(result, FindingAggregate) else FindingAggregate((), lambda _: result)


def _compute_outcome(rule: Rule, metric: Metric, assessment: Assessment) -> Outcome | NotAssessed:
    aggregate = _compute_aggregate(metric, assessment, rule.query)
    unwaived_findings = counted_findings = assessment.suppressions.drop_suppressed(
        aggregate.findings, Scope.ALL
    )
    if rule.scope is Scope.NEW:
        counted_findings = assessment.suppressions.drop_suppressed(unwaived_findings, Scope.NEW)
    value = _coerce_value(aggregate.total(counted_findings), metric)
    is_met = is_satisfied(rule, metric, value)
    if aggregate.incomplete and (is_met or not counted_findings):
        return aggregate.incomplete
    violations = counted_findings
    if aggregate.is_extreme:
        violations = [
            finding for finding in violations if not is_satisfied(rule, metric, aggregate.total([finding]))
        ]
    return Outcome(
        rule=rule,
        status=Status.MET if is_met else Status.BROKEN,
        value=value,
        findings=tuple(violations),
        waived=len(aggregate.findings) - len(unwaived_findings),
        inherited=len(unwaived_findings) - len(counted_findings),
    )


def _to_comparable(value: Any, metric: Metric) -> Any:
    match metric.kind:
        case Kind.LEVEL:
            return metric.levels.index(value)
        case Kind.NAMES:
            return {name.casefold() for name in value}
        case Kind.TEXT:
            return value.casefold()
    return value


def _coerce_value(value: Any, metric: Metric) -> Value:
    """Convert `value`, which a plugin may supply, to the type of `metric`. NaN would satisfy `!=`: raise."""
    if metric.kind is Kind.NAMES:
        return tuple(map(str, value))
    if metric.kind in (Kind.LEVEL, Kind.TEXT):
        return str(value)
    if math.isnan(value):
        raise ValueError("the value is not a number")
    if metric.kind is Kind.COUNT and math.isfinite(value) and value == int(value):
        return int(value)
    return float(value)
