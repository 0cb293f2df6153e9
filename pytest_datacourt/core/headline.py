"""The one-line summaries of an audit and of a rule outcome, which all outputs share."""

from typing import TYPE_CHECKING

from pytest_datacourt.checks.leakage.model import Leakage, get_reportable_leakage
from pytest_datacourt.core.findings import NotAssessed
from pytest_datacourt.core.rules import Operator, Outcome, Status, list_filters
from pytest_datacourt.core.text import escape_terminal_text, format_count, format_value

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit


def format_headline(audit: "Audit") -> str:
    """Return "3 of 40 evaluation images leak | 2 duplicate families | preflight BLOCKED"."""
    leakage = get_reportable_leakage(audit.leakage)
    leakage_text = (
        "leakage not measurable" if isinstance(leakage, NotAssessed) else format_leak_count(leakage)
    )
    if isinstance(audit.duplicates, NotAssessed):
        duplicates_text = "duplicate families not checked"
    else:
        duplicates_text = format_count(
            len(audit.duplicates.families), "duplicate family", "duplicate families"
        )
    return f"{leakage_text} | {duplicates_text} | preflight {audit.preflight.status}"


def format_leak_count(leakage: Leakage) -> str:
    return f"{leakage.leaked:,} of {leakage.evaluated:,} evaluation images leak"


def format_outcome(outcome: Outcome) -> str:
    """Return "leakage_eval_samples is 38, must be == 0", prefixed with the rule's custom name, if any."""
    rule = outcome.rule
    filters = ", ".join(list_filters(rule.query, rule.scope))
    subject = f"{rule.metric} ({filters})" if filters else rule.metric
    if not rule.name.startswith(rule.metric):
        subject = f"{rule.name}: {subject}"
    if outcome.status is Status.LEFT_OUT:
        return f"{subject} is left out"
    actual = outcome.status if isinstance(outcome.value, NotAssessed) else format_value(outcome.value)
    requirement = "must include" if rule.op is Operator.INCLUDES else f"must be {rule.op}"
    return f"{subject} is {actual}, {requirement} {format_value(rule.value)}"


def format_outcome_with_reason(outcome: Outcome) -> str:
    """Return `format_outcome(outcome)`, escaped for a terminal, with the reason if there is no value."""
    if isinstance(outcome.value, NotAssessed):
        return escape_terminal_text(f"{format_outcome(outcome)}: {outcome.value.reason}")
    return escape_terminal_text(format_outcome(outcome))
