"""GitHub Actions output: workflow annotations, and the step summary, which is also saved as `summary.md`."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from pytest_datacourt.contracts.load import BUILT_IN_NAME
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import get_result_or_none
from pytest_datacourt.core.headline import format_headline, format_outcome_with_reason
from pytest_datacourt.core.rules import Outcome
from pytest_datacourt.core.text import escape_markdown, escape_terminal_text
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.history.model import (
    format_diff,
    format_loosening_heading,
    format_loosening_items,
    format_unchecked_leaks,
)
from pytest_datacourt.reports.failure import format_failure_messages, list_counted_causes
from pytest_datacourt.reports.terminal import RESULT_NAMES, format_summary_body, get_result_name

# GitHub silently discards a step summary of over 1 MiB.
MAX_SUMMARY_BYTES = 1_000_000
# GitHub shows this many errors for each step, and as many warnings.
MAX_ANNOTATIONS = 10
MAX_LOOSENING_ANNOTATIONS = 7
MAX_TITLE_LENGTH = 200

_ICON_BY_RESULT = dict(zip(RESULT_NAMES, ("❌", "⚠️", "✅", "—"), strict=True))
_ESCAPED_NEWLINE = "%0A"


class _Annotation(NamedTuple):
    file: str  # "" for none
    line: int  # 0 for none
    title: str
    message: str


def render_summary_markdown(audit: Audit) -> str:
    outcomes = sorted(audit.outcomes, key=lambda outcome: RESULT_NAMES.index(get_result_name(outcome)))
    failures = format_failure_messages([outcome for outcome in outcomes if outcome.fails], audit)
    lines = [f"## {'✅' if audit.passed else '❌'} datacourt: {escape_markdown(audit.manifest.name)}", ""]
    for warning in format_unchecked_leaks(audit):
        lines += [f"⚠️ **{escape_markdown(warning)}**", ""]
    lines.append(f"**{format_headline(audit)}**")
    loosening_lines = format_loosening_items(audit.loosened, indent="")
    lines += _format_code_section(format_loosening_heading(audit.loosened), loosening_lines)
    lines += _format_code_section("Failures", "\n\n".join(failures).splitlines())
    if get_result_or_none(audit.comparison):
        lines += _format_code_section("Changes", list(format_diff(audit)))
    lines += ["", "### Rules", "", "| Result | Rule |", "|---|---|"]
    for outcome in outcomes:
        result_name = get_result_name(outcome)
        lines.append(
            f"| {_ICON_BY_RESULT[result_name]} {result_name} "
            f"| {escape_markdown(format_outcome_with_reason(outcome))} |"
        )
    lines += _format_code_section("Summary", format_summary_body(audit))
    return _truncate_summary("\n".join(lines)) + "\n"


def render_error_markdown(message: str) -> str:
    return f"## ❌ datacourt: the run could not be made\n\n{escape_markdown(message)}\n"


def _format_code_section(heading: str, lines: Sequence[str]) -> list[str]:
    """Use an indented code block: it has no fence that the user's text could close."""
    return (
        ["", f"### {heading}", "", *(f"    {escape_terminal_text(line)}" for line in lines)] if lines else []
    )


def _truncate_summary(summary: str) -> str:
    content = summary.encode()
    if len(content) <= MAX_SUMMARY_BYTES:
        return summary
    complete_lines = content[:MAX_SUMMARY_BYTES].rpartition(b"\n")[0].decode()
    return f"{complete_lines}\n\nThe rest is in the report directory."


def emit_github_annotations(audit: Audit) -> list[str]:
    """On GitHub Actions, write the step summary and return the workflow commands to print."""
    if not _is_github_actions():
        return []
    _append_step_summary(render_summary_markdown(audit))
    failed_outcomes = [outcome for outcome in audit.outcomes if outcome.fails]
    warned_outcomes = [outcome for outcome in audit.outcomes if outcome.warns]
    gate_warnings = _format_gate_commands(audit)
    rule_errors = _format_rule_commands("error", failed_outcomes, audit)
    rule_warnings = _format_rule_commands("warning", warned_outcomes, audit)
    return [*gate_warnings, *rule_errors, *rule_warnings[: MAX_ANNOTATIONS - len(gate_warnings)]]


def emit_github_error(error: DatacourtError) -> list[str]:
    """On GitHub Actions, write `error` to the step summary and return the workflow command to print."""
    if not _is_github_actions():
        return []
    _append_step_summary(render_error_markdown(str(error)))
    file, line = (error.file, error.line or 0) if isinstance(error, InputError) else ("", 0)
    return [_format_workflow_command("error", _Annotation(file, line, "datacourt", str(error)))]


def _is_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _append_step_summary(text: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        # The exit status must not depend on whether this optional output could be written.
        with suppress(OSError), Path(path).open("a", encoding="utf-8") as summary_file:
            summary_file.write(text)


def _format_gate_commands(audit: Audit) -> list[str]:
    """Return a warning for the unchecked leaks, and warnings that together list every loosening.

    Up to `MAX_LOOSENING_ANNOTATIONS` changes get one annotation each. More are listed in batches.
    """
    commands = [
        _format_workflow_command("warning", _Annotation(audit.manifest.name, 0, "Unchecked leaks", warning))
        for warning in format_unchecked_leaks(audit)
    ]
    title = format_loosening_heading(audit.loosened)
    lines = format_loosening_items(audit.loosened, indent="")
    batch_size = max(math.ceil(len(lines) / MAX_LOOSENING_ANNOTATIONS), 1)
    for start in range(0, len(lines), batch_size):
        first_change = audit.loosened[start]
        file = "" if first_change.file == BUILT_IN_NAME else first_change.file
        prefix = _format_workflow_command("warning", _Annotation(file, first_change.line or 0, title, ""))
        batch = lines[start : start + batch_size]
        commands.append(prefix + _ESCAPED_NEWLINE.join(_escape_command_text(line, "%") for line in batch))
    return commands


def _format_rule_commands(level: str, outcomes: Sequence[Outcome], audit: Audit) -> list[str]:
    """Annotate each line once, round-robin over `outcomes`, so that no rule uses up `MAX_ANNOTATIONS`."""
    unique_annotations: dict[tuple[str, int], _Annotation] = {}
    rounds = zip_longest(*(_iter_annotations(outcome, audit) for outcome in outcomes))
    for annotation in filter(None, chain.from_iterable(rounds)):
        key = (annotation.file, annotation.line) if annotation.line else (annotation.message, 0)
        unique_annotations.setdefault(key, annotation)
        if len(unique_annotations) == MAX_ANNOTATIONS:
            break
    return [_format_workflow_command(level, annotation) for annotation in unique_annotations.values()]


def _iter_annotations(outcome: Outcome, audit: Audit) -> Iterator[_Annotation]:
    manifest, title = audit.manifest, format_outcome_with_reason(outcome)
    if not outcome.findings:
        yield _Annotation(manifest.name, 0, outcome.rule.name, f"{title} | {format_headline(audit)}")
    for finding in outcome.findings:
        causes = list_counted_causes(finding, outcome, audit) if finding.get_causes() else [finding]
        for cause in causes:
            file, line = cause.get_location(manifest) or (manifest.name, 0)
            yield _Annotation(file, line, title, cause.format_message(manifest))


def _format_workflow_command(level: str, annotation: _Annotation) -> str:
    properties = {
        "file": _to_workspace_path(annotation.file) if annotation.file else "",
        "line": str(annotation.line or ""),
        "title": annotation.title[:MAX_TITLE_LENGTH],
    }
    properties_text = ",".join(
        f"{key}={_escape_command_text(value, '%:,')}" for key, value in properties.items() if value
    )
    return f"::{level} {properties_text}::{_escape_command_text(annotation.message, '%')}"


def _to_workspace_path(file: str) -> str:
    """GitHub resolves the path of an annotation relative to the root of the repository."""
    path, workspace = Path(file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return path.relative_to(workspace).as_posix() if path.is_relative_to(workspace) else file


def _escape_command_text(text: str, reserved_characters: str) -> str:
    """Escape `text` for a terminal, and percent-encode its `reserved_characters`."""
    return escape_terminal_text(text).translate(
        {code: f"%{code:02X}" for code in map(ord, reserved_characters)}
    )
