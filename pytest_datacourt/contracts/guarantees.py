"""What a set of rules guarantees: whether it implies an earlier set, and which leaks it checks."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.contracts.evaluate import is_satisfied
from pytest_datacourt.core.audit import Assessment
from pytest_datacourt.core.findings import FindingKey, NotAssessed, get_result_or_none, run_guarded
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.core.rules import Operator, Outcome, Rule, Scope, Severity, Value
from pytest_datacourt.history.model import Loosening, LooseningKind
from pytest_datacourt.manifest.model import TEST
from pytest_datacourt.triage.model import PreflightStatus

# The metrics that count every leak.
_TOTAL_LEAKAGE_METRICS = ("leakage_eval_samples", "leakage_eval_fraction")
# Differs from every name and text in a rule, because the YAML reader rejects NUL.
_UNUSED_NAME = "\0"


def compare_rules(
    old_rules: Sequence[Rule], new_rules: Sequence[Rule], catalog: Catalog, group_columns: Collection[str]
) -> Iterator[Loosening]:
    """Yield a change for each of `old_rules` that `new_rules` do not imply.

    A rule's name, position and file do not matter.
    """
    old_texts = set(map(_format_rule, old_rules))
    for old_rule in old_rules:
        candidates = [rule for rule in new_rules if rule.metric == old_rule.metric]
        if candidates and _is_implied(old_rule, candidates, catalog[old_rule.metric], group_columns):
            continue
        successor = max(
            (rule for rule in candidates if _format_rule(rule) not in old_texts),
            key=lambda rule: (rule.name == old_rule.name, rule.query == old_rule.query),
            default=None,
        )
        yield Loosening(
            kind=LooseningKind.RULE_WEAKENED if successor else LooseningKind.RULE_REMOVED,
            subject=old_rule.name,
            before=_format_rule(old_rule),
            after=_format_rule(successor) if successor else "",
            file=(successor or old_rule).file,
            line=successor.line if successor else None,
        )


def _format_rule(rule: Rule) -> str:
    value = f"[{', '.join(rule.value)}]" if isinstance(rule.value, tuple) else rule.value
    parts = [f"{rule.metric} {rule.op} {value}"]
    if rule.query.column:
        parts.append(f"column: {rule.query.column}")
    if rule.query.splits:
        parts.append(f"splits: [{', '.join(rule.query.splits)}]")
    if rule.scope is Scope.NEW:
        parts.append("scope: new")
    if rule.severity is Severity.WARN:
        parts.append("severity: warn")
    if rule.if_applicable:
        parts.append("if_applicable: true")
    return "{" + ", ".join(parts) + "}"


def _is_implied(
    old_rule: Rule, candidates: Sequence[Rule], metric: Metric, group_columns: Collection[str]
) -> bool:
    """Return whether every value that meets all applicable `candidates` also meets `old_rule`."""
    narrowed_rules = (
        _narrow_to_query(rule, old_rule, metric, group_columns)
        for rule in candidates
        if _is_enforced_as_strictly(rule, old_rule)
    )
    bounds = [rule for rule in narrowed_rules if rule]
    return bool(bounds) and all(
        is_satisfied(old_rule, metric, value)
        for value in _list_boundary_values(old_rule, bounds, metric)
        if all(is_satisfied(bound, metric, value) for bound in bounds)
    )


def _is_enforced_as_strictly(rule: Rule, old_rule: Rule) -> bool:
    return (
        rule.severity in (Severity.ERROR, old_rule.severity)
        and rule.scope in (Scope.ALL, old_rule.scope)
        and (old_rule.if_applicable or not rule.if_applicable)
    )


def _narrow_to_query(
    rule: Rule, old_rule: Rule, metric: Metric, group_columns: Collection[str]
) -> Rule | None:
    """Return the bound that `rule` puts on the value for `old_rule.query`, or None if it puts none."""
    # Without `splits`, this metric covers the test split, and every other metric covers all splits.
    default_splits = (TEST,) if metric.name == "test_set_changes" else ()
    splits, column = set(rule.query.splits or default_splits), normalize_name(rule.query.column or "")
    old_splits, old_column = (
        set(old_rule.query.splits or default_splits),
        normalize_name(old_rule.query.column or ""),
    )
    if (splits, column) == (old_splits, old_column):
        return rule
    # A single split stands for its comparison with all earlier splits, which a superset does not include.
    is_comparable = len(old_splits) > 1 or (len(old_splits) == 1 and not metric.compares_splits)
    covers_splits = splits == old_splits or not splits or (is_comparable and splits > old_splits)
    # Without `column`, a metric covers all group columns, but this one covers the holdout columns instead.
    covers_group_columns = not column and metric.name != "interleaved_holdout_values"
    covers_column = column == old_column or (
        covers_group_columns and old_column in map(normalize_name, group_columns)
    )
    if not (covers_splits and covers_column):
        return None
    # A part of the dataset has no smaller minimum, and no larger count or level, than the whole.
    if metric.is_minimum:
        return rule if rule.op in (Operator.GREATER_EQUAL, Operator.GREATER) else None
    is_monotonic = metric.kind is Kind.COUNT or rule.value in (0, *metric.levels[:1])
    if is_monotonic and rule.op in (Operator.LESS_EQUAL, Operator.LESS, Operator.EQUAL):
        return replace(rule, op=Operator.LESS_EQUAL) if rule.op is Operator.EQUAL else rule
    return None


def _list_boundary_values(old_rule: Rule, bounds: Sequence[Rule], metric: Metric) -> Sequence[Value]:
    """Return a value from each region in which `old_rule` and all `bounds` have a constant result."""
    rule_values = [rule.value for rule in (old_rule, *bounds)]
    if metric.kind is Kind.LEVEL:
        return metric.levels
    if metric.kind is Kind.TEXT:
        return [*rule_values, _UNUSED_NAME]
    if metric.kind is Kind.NAMES:
        names = tuple(name for rule in bounds if isinstance(rule.value, tuple) for name in rule.value)
        return [names, (*names, _UNUSED_NAME)]
    limits = [value for value in rule_values if isinstance(value, int | float)]
    if metric.kind is Kind.COUNT:
        return [limit + step for limit in limits for step in (-1, 0, 1) if limit + step >= 0]
    values = [math.nextafter(limit, toward) for limit in limits for toward in (-math.inf, limit, math.inf)]
    return [value for value in values if metric.kind is not Kind.FRACTION or 0 <= value <= 1]


def count_unchecked_leaks(assessment: Assessment, outcomes: Sequence[Outcome], catalog: Catalog) -> int:
    """Count the leaking evaluation rows that cannot make any error rule fail, suppressions aside."""
    leakage = get_result_or_none(assessment.leakage)
    if not leakage or not leakage.leaks:
        return 0
    rules = [
        outcome.rule
        for outcome in outcomes
        if outcome.rule.severity is Severity.ERROR
        and not isinstance(outcome.value, NotAssessed)
        and _can_fail(outcome.rule, catalog[outcome.rule.metric], assessment)
    ]
    if any(rule.metric in _TOTAL_LEAKAGE_METRICS and not rule.query.splits for rule in rules):
        return 0
    row_keys = list(map(str, range(len(assessment.manifest))))
    checked_keys: set[FindingKey] = set()
    for rule in rules:
        aggregate = run_guarded(rule.metric, partial(catalog[rule.metric].compute, assessment, rule.query))
        if isinstance(aggregate, FindingAggregate):
            checked_keys.update(key for finding in aggregate.findings for key in finding.iter_keys(row_keys))
    return len({leak.rows[0] for leak in leakage.leaks if checked_keys.isdisjoint(leak.iter_keys(row_keys))})


def _can_fail(rule: Rule, metric: Metric, assessment: Assessment) -> bool:
    """Return whether `rule` rejects the worst value that `metric` can take."""
    if metric.kind in (Kind.NAMES, Kind.TEXT):
        return False
    worst_value: Value
    if metric.name == "preflight_status" and assessment.preflight.override:
        worst_value = PreflightStatus.READY_WITH_WARNINGS
    elif metric.kind is Kind.LEVEL:
        worst_value = metric.levels[-1]
    elif metric.is_minimum:
        worst_value = 0
    else:
        worst_value = 1 if metric.kind is Kind.FRACTION else math.inf
    return not is_satisfied(rule, metric, worst_value)
