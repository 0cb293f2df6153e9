"""Rendering of all report files of a completed audit, including those that plugins add."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from pluggy import PluginManager

from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.errors import CrashError
from pytest_datacourt.reports.csv import render_samples_csv
from pytest_datacourt.reports.directory import AUDIT_FILE, write_report
from pytest_datacourt.reports.github import render_summary_markdown
from pytest_datacourt.reports.html import make_preview_loader, render_html_report
from pytest_datacourt.reports.json import render_audit_json
from pytest_datacourt.reports.junit import render_junit_report
from pytest_datacourt.reports.redaction import redact_audit


def publish_report(audit: Audit, catalog: Catalog, plugins: PluginManager, report_directory: Path) -> None:
    """Render every report file, the plugins' included, and only then write them to `report_directory`."""
    public_audit = redact_audit(audit)
    texts = {
        "report.html": render_html_report(public_audit, catalog, make_preview_loader(audit)),
        "samples.csv": render_samples_csv(public_audit),
        "summary.md": render_summary_markdown(public_audit),
        "junit.xml": render_junit_report(public_audit),
    }
    contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    contents[AUDIT_FILE] = render_audit_json(public_audit)
    if plugins.hook.datacourt_report.get_hookimpls():
        contents = _run_report_hooks(public_audit, plugins, contents)
    write_report(report_directory, contents)


def _run_report_hooks(
    audit: Audit, plugins: PluginManager, contents: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Call `datacourt_report` on a staging directory that holds `contents`, and return its files."""
    with TemporaryDirectory(prefix="datacourt-") as directory_name:
        staging_directory = Path(directory_name)
        for name, content in contents.items():
            (staging_directory / name).write_bytes(content)
        try:
            plugins.hook.datacourt_report(audit=audit, folder=staging_directory)
        except Exception as error:
            raise CrashError.from_exception(error, "a plugin's report") from error
        return {
            path.relative_to(staging_directory).as_posix(): path.read_bytes()
            for path in sorted(staging_directory.rglob("*"))
            if path.is_file()
        }
