"""The `datacourt` commands that messages offer as fixes, with the options of the current audit."""

from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from pytest_datacourt.core.text import format_command, format_count
from pytest_datacourt.images.model import DEFAULT_EMBEDDER

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit


def format_split_command(audit: "Audit", *options: str) -> str:
    """Return a `datacourt split` command that writes beside the manifest, to keep relative paths valid."""
    manifest = audit.manifest
    if manifest.get_editable_path() is None:
        output_path = PurePosixPath("fixed.csv")
    else:
        source_path = PurePosixPath(manifest.name)
        output_path = source_path.with_suffix(f".fixed{source_path.suffix}")
    return format_command("split", manifest.name, *options, *audit.options, f"--output={output_path}")


def format_repair_command(audit: "Audit", *options: str) -> str:
    """Return `datacourt split --repair`, with the number of rows that it moves if there are no `options`."""
    repair_command = format_split_command(audit, "--repair", *options)
    if options or not audit.rows_to_move:
        return repair_command
    return f"{repair_command}     (moves {format_count(audit.rows_to_move, 'row')})"


def format_review_command(name: str, audit: "Audit", *options: str) -> str:
    """Return the command `name` for the cases of `audit`, which also depend on the embedder."""
    embedder = audit.settings.embedder
    embedder_options = [] if embedder == DEFAULT_EMBEDDER else [f"--embedder={embedder}"]
    return format_command(name, audit.manifest.name, *options, *audit.options, *embedder_options)
