"""`junit.xml`, with the files, lines and suite properties that pytest's own JUnit report omits."""

import junit_xml

from pytest_datacourt.contracts.load import BUILT_IN_NAME
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.headline import format_outcome_with_reason
from pytest_datacourt.core.rules import Outcome, Status
from pytest_datacourt.core.text import escape_terminal_text, format_value
from pytest_datacourt.reports.failure import format_failure_message

_SUITE_NAME = "datacourt"
_PROPERTY_METRICS = ("leakage_eval_samples", "duplicate_families", "preflight_status", "manifest_sha256")


def render_junit_report(audit: Audit) -> str:
    properties = {name: format_value(audit.metrics[name]) for name in _PROPERTY_METRICS}
    properties |= {
        "manifest": escape_terminal_text(audit.manifest.name),
        "profile": str(audit.settings.profile),
    }
    counts = {"unchecked_leaks": audit.unchecked_leak_count, "loosened": len(audit.loosened)}
    properties |= {name: str(count) for name, count in counts.items() if count}
    if audit.preflight.override:
        properties["preflight_override"] = escape_terminal_text(audit.preflight.override)
    return _render_suite([_build_test_case(outcome, audit) for outcome in audit.outcomes], properties)


def render_junit_error(message: str) -> str:
    """Return the report of a run that did not complete: one test case with the error `message`."""
    test_case = junit_xml.TestCase("audit", classname=_SUITE_NAME)
    test_case.add_error_info(escape_terminal_text(message), escape_terminal_text(message))
    return _render_suite([test_case], {})


def _build_test_case(outcome: Outcome, audit: Audit) -> junit_xml.TestCase:
    rule = outcome.rule
    file, line = _get_location(outcome, audit)
    # Jenkins treats the text after the last dot as the class name, so the file suffix is removed.
    classname = _SUITE_NAME if rule.file == BUILT_IN_NAME else rule.file.rpartition(".")[0].replace("/", ".")
    test_case = junit_xml.TestCase(
        escape_terminal_text(rule.name),
        classname=escape_terminal_text(classname),
        file=escape_terminal_text(file),
        line=line or None,
    )
    if outcome.fails:
        message = format_failure_message(outcome, audit)
        test_case.add_failure_info(message.partition("\n")[0], message)
    elif outcome.status is Status.LEFT_OUT:
        test_case.add_skipped_info(format_outcome_with_reason(outcome))
    elif outcome.warns:
        test_case.stdout = f"warning: {format_outcome_with_reason(outcome)}"
    return test_case


def _get_location(outcome: Outcome, audit: Audit) -> tuple[str, int]:
    """Return the file and line that viewers annotate: a finding's if the rule fails, or else the rule's."""
    if outcome.fails:
        for finding in outcome.findings:
            if location := finding.get_location(audit.manifest):
                return location
    if outcome.rule.file == BUILT_IN_NAME:
        return audit.manifest.name, 1
    return outcome.rule.file, outcome.rule.line


def _render_suite(test_cases: list[junit_xml.TestCase], properties: dict[str, str]) -> str:
    suite = junit_xml.TestSuite(_SUITE_NAME, test_cases, properties=properties)
    return str(junit_xml.to_xml_report_string([suite], prettyprint=False, encoding="utf-8"))
