"""The message of a failed rule: what was found, where it is, and how to fix it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from pytest_datacourt.checks.leakage.model import (
    CrossSplitGroup,
    Leak,
    LeakageMatch,
    Suspect,
    describe_match,
    format_route,
)
from pytest_datacourt.contracts.catalog import BUILTIN_METRICS
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import Finding, NotAssessed, get_result_or_none
from pytest_datacourt.core.headline import format_headline, format_outcome
from pytest_datacourt.core.rules import Outcome, Scope, Status
from pytest_datacourt.core.text import escape_terminal_text, format_capped_lines, format_count
from pytest_datacourt.history.model import MatchKey, get_match_key
from pytest_datacourt.images.model import UnreadableRow
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.triage.model import PreflightIssue, format_blockers

MAX_FINDINGS = 10
MAX_EXAMPLES = 5  # of each route, of each blocker, and of the duplicate families
# If all unreadable files have one cause, the fix names it and a long list adds nothing.
MAX_DIAGNOSED_UNREADABLE_FILES = 2

Section = tuple[str, ...]  # consecutive lines of a message


def format_failure_message(outcome: Outcome, audit: Audit) -> str:
    """Return a self-contained message, because a JUnit viewer shows one failure at a time."""
    return format_failure_messages([outcome], audit)[0]


def format_failure_messages(outcomes: Iterable[Outcome], audit: Audit) -> list[str]:
    """Return a message for each of `outcomes`, without the sections that an earlier message has."""
    messages, seen_sections = [], set[Section]()
    for outcome in outcomes:
        sections = [section for section in _build_sections(outcome, audit) if section not in seen_sections]
        seen_sections.update(sections)
        title = f"{escape_terminal_text(format_outcome(outcome))} | {format_headline(audit)}"
        body = [escape_terminal_text(line) for section in sections for line in section]
        messages.append("\n".join([title, "", *body]) if body else title)
    return messages


def format_fix_lines(outcome: Outcome, audit: Audit) -> list[str]:
    """Return one "Fix:" line for each distinct fix of `outcome`."""
    metric = BUILTIN_METRICS.get(outcome.rule.metric)
    if metric and metric.format_fix and outcome.status is Status.BROKEN:
        return [f"Fix: {metric.format_fix(audit)}"]
    finding_by_fix_key = {finding.get_fix_key(): finding for finding in outcome.findings}
    fixes = dict.fromkeys(finding.format_fix(audit) for finding in finding_by_fix_key.values())
    return [f"Fix: {fix}" for fix in fixes if fix]


def format_all_fix_lines(audit: Audit) -> list[str]:
    """Return the distinct "Fix:" lines of all failed rules. One repair often fixes several rules."""
    failed_outcomes = (outcome for outcome in audit.outcomes if outcome.fails)
    return list(
        dict.fromkeys(line for outcome in failed_outcomes for line in format_fix_lines(outcome, audit))
    )


def list_counted_causes(finding: Finding, outcome: Outcome, audit: Audit) -> Sequence[Finding]:
    """Return the causes of an aggregate `finding` that are not suppressed for the rule of `outcome`."""
    return audit.suppressions.drop_suppressed(finding.get_causes(), outcome.rule.scope)


def format_leaks_by_route(leaks: Sequence[Leak], manifest: Manifest) -> list[str]:
    """Return a heading and a few examples for each route and group column, the most frequent first."""
    matches_by_route: dict[tuple[str, str], dict[int, LeakageMatch]] = defaultdict(dict)
    for leak in leaks:
        for match in leak.ties:
            matches_by_route[match.route, match.column].setdefault(leak.rows[0], match)
    matches_by_heading = {
        format_route(next(iter(match_by_row.values()))): match_by_row
        for match_by_row in matches_by_route.values()
    }
    lines = []
    for heading in sorted(matches_by_heading, key=lambda name: (-len(matches_by_heading[name]), name)):
        match_by_row = matches_by_heading[heading]
        lines.append(f"  {heading}: {format_count(len(match_by_row), 'row')}")
        example_rows = _select_example_rows(match_by_row)
        for row in example_rows:
            location = f"{manifest.format_location(row)} " if manifest.lines[row] else ""
            lines.append(
                f"    {location}{manifest.paths[row]} {describe_match(manifest, row, match_by_row[row])}"
            )
        if len(match_by_row) > len(example_rows):
            lines.append(f"    ... and {len(match_by_row) - len(example_rows):,} more")
    return lines


def _select_example_rows(match_by_row: Mapping[int, LeakageMatch]) -> list[int]:
    """Return up to `MAX_EXAMPLES` rows. If there are more, take at most one row of each group or family."""
    if len(match_by_row) <= MAX_EXAMPLES:
        return list(match_by_row)
    first_row_by_id: dict[str | int, int] = {}
    for row, match in match_by_row.items():
        first_row_by_id.setdefault(match.value or row, row)
        if len(first_row_by_id) == MAX_EXAMPLES:
            break
    return list(first_row_by_id.values())


def _build_sections(outcome: Outcome, audit: Audit) -> list[Section]:
    sections: list[Section] = []
    if isinstance(outcome.value, NotAssessed):
        sections.append((f"Not measurable: {outcome.value.reason}",))
    lists_blockers = any(isinstance(finding, PreflightIssue) for finding in outcome.findings)
    if lists_blockers:
        sections.append(_format_blockers(outcome, audit))
    elif outcome.findings:
        sections += [_format_findings(outcome.findings, audit), _format_families(outcome.findings, audit)]
    sections += [_format_new_partners(outcome, audit), _format_suppressed_counts(outcome)]
    if audit.preflight.blockers and not lists_blockers:
        sections.append((f"Preflight {audit.preflight.status}", *format_blockers(audit.preflight)))
    sections.append(tuple(format_fix_lines(outcome, audit)))
    return sections


def _format_findings(findings: Sequence[Finding], audit: Audit) -> Section:
    if isinstance(findings[0], Leak):
        heading = "Suspects by route" if isinstance(findings[0], Suspect) else "Leaks by route"
        leaks = [finding for finding in findings if isinstance(finding, Leak)]
        return heading, *format_leaks_by_route(leaks, audit.manifest)
    inventory = get_result_or_none(audit.inventory)
    is_diagnosed = isinstance(findings[0], UnreadableRow) and inventory and inventory.diagnosis
    max_count = MAX_DIAGNOSED_UNREADABLE_FILES if is_diagnosed else MAX_FINDINGS
    lines = ["Findings"]
    for finding in findings[:max_count]:
        lines.append(f"  {finding.format_with_location(audit.manifest)}")
        lines += [f"    {line}" for line in finding.format_details(audit.manifest)]
    if len(findings) > max_count:
        lines.append(f"  ... and {len(findings) - max_count:,} more")
    return tuple(lines)


def _format_families(findings: Sequence[Finding], audit: Audit) -> Section:
    """List the duplicate families that `findings` involve, those with conflicting labels first."""
    duplicates = get_result_or_none(audit.duplicates)
    if not duplicates:
        return ()
    family_ids = set()
    for finding in findings:
        if isinstance(finding, CrossSplitGroup) and not finding.column:
            family_ids.add(finding.value)
        elif isinstance(finding, Leak):
            family_ids.update(match.value for match in finding.ties if not match.column)
    families = [family for family in duplicates.families if family.id in family_ids]
    families.sort(key=lambda family: not family.conflicting_labels)
    lines = format_capped_lines(families, MAX_EXAMPLES, lambda family: family.format_message(audit.manifest))
    return ("Duplicate families", *lines) if lines else ()


def _format_blockers(outcome: Outcome, audit: Audit) -> Section:
    lines = ["Blockers"]
    for blocker in outcome.findings:
        lines.append(f"  - {blocker.format_message(audit.manifest)}")
        lines += format_capped_lines(
            list_counted_causes(blocker, outcome, audit),
            MAX_EXAMPLES,
            lambda cause: cause.format_with_location(audit.manifest),
            indent="      ",
        )
    return tuple(lines)


def _format_new_partners(outcome: Outcome, audit: Audit) -> Section:
    """Explain why leaks that a waiver or the base has still count against the rule."""
    suppressions, manifest = audit.suppressions, audit.manifest
    is_new_scope = outcome.rule.scope is Scope.NEW
    partners_by_match = suppressions.new_partners if is_new_scope else suppressions.unwaived_partners
    if not partners_by_match:
        return ()
    match_keys = dict.fromkeys(
        get_match_key(leak, match) for finding in outcome.findings for leak, match in finding.iter_matches()
    )

    def format_match(key: MatchKey) -> str:
        row, _, partner_partition, *_ = key
        subject, partner_rows = manifest.format_row(row), partners_by_match[key]
        if not partner_rows:
            return f"{subject} has more or closer partners in {partner_partition} than its waiver describes"
        partners = format_count(len(partner_rows), "new partner")
        return f"{subject} has {partners} in {partner_partition} ({manifest.format_lines(partner_rows)})"

    lines = format_capped_lines(
        [key for key in match_keys if key in partners_by_match], MAX_EXAMPLES, format_match
    )
    return ("Known leaks that have grown, and count as new", *lines) if lines else ()


def _format_suppressed_counts(outcome: Outcome) -> Section:
    parts = []
    if outcome.inherited:
        parts.append(f"{format_count(outcome.inherited, 'finding')} that the base has too")
    if outcome.waived:
        parts.append(f"{format_count(outcome.waived, 'finding')} with a waiver")
    return (f"Not counted: {' and '.join(parts)}.",) if parts else ()
