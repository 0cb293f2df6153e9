"""Formatting helpers for messages, and the escaping of user-supplied text for each output format."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pytest_datacourt.core.rules import Value

Item = TypeVar("Item")

MAX_LINE_LENGTH = 1000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# From this magnitude, four significant digits would need an exponent.
_MIN_FIXED_POINT_VALUE = 10_000

# GitHub Actions executes `::` at the start of a line and `##[` anywhere. Azure Pipelines executes `##vso[`.
_LEADING_COMMAND_PATTERN = re.compile(r"^(\s*):(?=:)")
_INLINE_COMMAND_PATTERN = re.compile(r"#(?=#(vso)?\[)")
# Markup characters, and the characters that start an autolink, a mention or an emoji code.
_MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*_\[\]<>|&#~!$@]|:(?=[/\w+-])|(?<=www)\.")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-]?\d*\.?\d+")


def escape_control_characters(text: str) -> str:
    """Truncate `text` to `MAX_LINE_LENGTH`, and replace unprintable characters by escape sequences."""
    if len(text) > MAX_LINE_LENGTH:
        text = f"{text[:MAX_LINE_LENGTH]}..."
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_terminal_text(text: str) -> str:
    """Return `text` as one line that no terminal or CI runner interprets as a command."""
    text = _INLINE_COMMAND_PATTERN.sub("# ", escape_control_characters(text))
    return _LEADING_COMMAND_PATTERN.sub(r"\1: ", text)


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax as HTML entities. A backslash would prevent neither mentions nor autolinks."""
    return _MARKDOWN_SYNTAX_PATTERN.sub(lambda match: f"&#{ord(match[0])};", escape_terminal_text(text))


def escape_spreadsheet_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not _SIGNED_NUMBER_PATTERN.fullmatch(text) else text


def format_command(name: str, manifest_name: str, *options: str) -> str:
    """Return the command line `datacourt NAME MANIFEST OPTIONS...`, quoted for a POSIX shell."""
    if manifest_name.startswith("-"):
        manifest_name = f"./{manifest_name}"  # otherwise it is parsed as an option
    return shlex.join(["datacourt", *name.split(), manifest_name, *options])


def format_count(count: float, noun: str, plural: str = "") -> str:
    """Return "1 row" or "1,200 rows". `plural` defaults to `noun` followed by "s"."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,.0f} {noun}"


def format_list(names: Iterable[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` and count the others: "a, b and 3 more"."""
    all_names = list(names)
    suffix = f" and {len(all_names) - max_count:,} more" if len(all_names) > max_count else ""
    return ", ".join(all_names[:max_count]) + suffix


def format_capped_lines(
    items: Sequence[Item], max_count: int, format_item: Callable[[Item], str], indent: str = "  "
) -> list[str]:
    """Return one line for each of the first `max_count` of `items`, and one that counts the others."""
    lines = [indent + format_item(item) for item in items[:max_count]]
    if len(items) > max_count:
        lines.append(f"{indent}... and {len(items) - max_count:,} more")
    return lines


def format_value(value: "Value | None") -> str:
    """Format the value of a metric or of a rule. None is "not measurable"."""
    if value is None:
        return "not measurable"
    if isinstance(value, tuple):
        return f"[{', '.join(value)}]"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= _MIN_FIXED_POINT_VALUE else f"{value:.4g}"
    return str(value)


def format_timestamp(seconds: float) -> str:
    """Format `seconds` since the Unix epoch as "YYYY-MM-DD HH:MM:SS" in UTC."""
    return f"{_EPOCH + timedelta(seconds=seconds):%Y-%m-%d %H:%M:%S}"


def humanize_name(name: str) -> str:
    """Convert an identifier to lowercase words: "LOW_CONTRAST" becomes "low contrast"."""
    return name.replace("_", " ").lower()
