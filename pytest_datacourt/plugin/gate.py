"""The pytest plugin object that runs one audit per session and reports each rule's outcome from it."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, cast

import pytest
from msgspec import Struct

from pytest_datacourt.config.loading import OutputSettings, find_root
from pytest_datacourt.config.options import PYTEST_OPTION_SPECS, format_flag
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.headline import format_outcome_with_reason
from pytest_datacourt.core.rules import Rule, Status
from pytest_datacourt.core.text import escape_terminal_text
from pytest_datacourt.errors import CrashError, DatacourtError
from pytest_datacourt.pipeline.gate import (
    INTERRUPTED_RUN,
    guard_run,
    invalidate_report,
    run_gate,
    try_invalidate_report,
)
from pytest_datacourt.pipeline.project import Project, open_project
from pytest_datacourt.plugin.items import CollectionPlugin, RuleFailedError, RuleItem
from pytest_datacourt.plugin.startup import get_options, get_output_settings
from pytest_datacourt.reports.failure import format_failure_message
from pytest_datacourt.reports.github import emit_github_annotations, emit_github_error
from pytest_datacourt.reports.redaction import redact_audit
from pytest_datacourt.reports.terminal import NOTHING_EVALUATED, format_summary, show_progress_bar

_RESULT_PATH_KEY = "datacourt_result_path"  # in xdist's `workerinput`
_ERROR_EXIT_CODE = pytest.ExitCode.INTERRUPTED  # 2, as for the command


class RuleResult(Struct, frozen=True):
    """The text that a rule's test item reports. At most one field is set."""

    failure: str = ""
    skip_reason: str = ""
    warning: str = ""


class GateResult(Struct, frozen=True, kw_only=True):
    """A completed audit and all its text, which is rendered at once so that a crash fails the whole run."""

    audit: Audit
    rule_results: Mapping[Rule, RuleResult]
    terminal_lines: tuple[str, ...]


def register_plugins(config: pytest.Config, gate_name: str) -> None:
    """Open the project, and register the plugin objects that collect and evaluate its rules."""
    outputs = get_output_settings(config, config.option, is_worker=hasattr(config, "workerinput"))
    try:
        with guard_run(outputs):
            invalidate_report(outputs)
            project = _open_project(config)
    except CrashError as error:
        pytest.exit(escape_terminal_text(str(error)), returncode=_ERROR_EXIT_CODE)
    except DatacourtError as error:
        raise pytest.UsageError(escape_terminal_text(str(error))) from None
    gate = GatePlugin(config, project, outputs)
    config.pluginmanager.register(gate, gate_name)
    config.pluginmanager.register(CollectionPlugin(config, project, gate.check_rule))


def _open_project(config: pytest.Config) -> Project:
    path_options = ["manifest", *(name for name, spec in PYTEST_OPTION_SPECS.items() if spec.is_path)]
    for name in path_options:
        flag = format_flag(name, prefix="datacourt-")
        if flag in config.invocation_params.args:
            raise DatacourtError(
                f"write {flag}=VALUE, with '='. After a space pytest takes the value for a test path, "
                "and may select another root directory, with other settings and contracts."
            )
    if not config.getoption("datacourt_manifest"):
        raise DatacourtError("--datacourt-manifest is empty")
    # A conftest.py or another pytest plugin may implement datacourt's hooks too.
    hook_modules = [
        plugin
        for plugin in config.pluginmanager.get_plugins()
        if isinstance(plugin, ModuleType) and any(name.startswith("datacourt_") for name in vars(plugin))
    ]
    return open_project(find_root(config.rootpath), get_options(config.option), sorted(hook_modules, key=str))


def _render_result(audit: Audit) -> GateResult:
    redacted_audit = redact_audit(audit)
    rule_results = {
        outcome.rule: RuleResult(
            failure=format_failure_message(redacted_outcome, redacted_audit) if outcome.fails else "",
            skip_reason=format_outcome_with_reason(redacted_outcome)
            if outcome.status is Status.LEFT_OUT
            else "",
            warning=format_outcome_with_reason(redacted_outcome) if outcome.warns else "",
        )
        for outcome, redacted_outcome in zip(audit.outcomes, redacted_audit.outcomes, strict=True)
    }
    terminal_lines = (*format_summary(redacted_audit), *emit_github_annotations(redacted_audit))
    return GateResult(audit=audit, rule_results=rule_results, terminal_lines=terminal_lines)


class GatePlugin:
    """Runs the audit once, and sets the outcome of each rule item and the exit status from it.

    Under xdist the controller audits before it distributes any test, and workers read its result from a file.
    """

    def __init__(self, config: pytest.Config, project: Project, outputs: OutputSettings) -> None:
        self._config, self._project, self._outputs = config, project, outputs
        self._is_worker = hasattr(config, "workerinput")
        self._result_path: Path | None = None  # set only under xdist
        if self._is_worker:
            self._result_path = Path(cast(Any, config).workerinput[_RESULT_PATH_KEY])
        self._result: GateResult | DatacourtError | None = None
        self._has_evaluated_rule = False
        self._collection_error = ""
        self._was_interrupted = False

    def get_result(self) -> GateResult | DatacourtError:
        if self._result is None:
            self._result = self._read_result_file() if self._is_worker else self._run_audit()
        return self._result

    def get_audit(self) -> Audit:
        """Return the audit, or fail the current test with the error that prevented it."""
        result = self.get_result()
        if isinstance(result, DatacourtError):
            pytest.fail(escape_terminal_text(str(result)), pytrace=False)
        return result.audit

    def check_rule(self, item: RuleItem) -> None:
        """Fail, skip or pass `item`. An error of the whole run fails the first item and skips the others."""
        result = self.get_result()
        if isinstance(result, DatacourtError):
            first_item = next(other for other in item.session.items if isinstance(other, RuleItem))
            if item is not first_item:
                pytest.skip(f"not evaluated: see {first_item.name}")
            raise RuleFailedError(escape_terminal_text(str(result)))
        rule_result = result.rule_results[item.rule]
        if rule_result.failure:
            raise RuleFailedError(rule_result.failure)
        if rule_result.skip_reason:
            pytest.skip(rule_result.skip_reason)
        if rule_result.warning:
            item.user_properties.append(("datacourt_warning", rule_result.warning))

    def _run_audit(self) -> GateResult | DatacourtError:
        try:
            with guard_run(self._outputs), show_progress_bar() as progress:
                source = self._config.getoption("datacourt_manifest")
                result = _render_result(run_gate(self._project, source, progress))
                self._write_result_file(result)
        except DatacourtError as error:
            with suppress(OSError):  # workers then report that the result is missing
                self._write_result_file(DatacourtError(str(error)))
            return error
        return result

    def _write_result_file(self, result: GateResult | DatacourtError) -> None:
        if self._result_path:
            self._result_path.write_bytes(pickle.dumps(result))

    def _read_result_file(self) -> GateResult | DatacourtError:
        assert self._result_path is not None
        try:
            # The controller of this run wrote the file, in a private directory. It is not a cache.
            return cast(GateResult | DatacourtError, pickle.loads(self._result_path.read_bytes()))
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            return DatacourtError(f"the xdist worker cannot read the result of the audit: {error}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self._result_path is None:
            directory = TemporaryDirectory(prefix="datacourt-")
            self._config.add_cleanup(directory.cleanup)
            self._result_path = Path(directory.name, "audit")
        node.workerinput[_RESULT_PATH_KEY] = str(self._result_path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """Run the audit here, where neither output capture nor a per-test timeout applies."""
        if self._is_worker or self._config.option.collectonly or session.testsfailed:
            return
        if self._result_path or any(isinstance(item, RuleItem) for item in session.items):
            self.get_result()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and not self._collection_error:
            # A traceback of a test module may quote any value.
            self._collection_error = "collection failed" if self._outputs.redact else report.longreprtext

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and not report.skipped and RuleItem.KEYWORD in report.keywords:
            self._has_evaluated_rule = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_worker or self._config.option.collectonly:
            return
        result = self._result
        if self._was_interrupted:
            try_invalidate_report(self._outputs, INTERRUPTED_RUN)
        elif result is None:
            try_invalidate_report(self._outputs, self._collection_error or NOTHING_EVALUATED)
        if isinstance(result, DatacourtError) or (result and result.audit.has_crashed):
            session.exitstatus = _ERROR_EXIT_CODE
        elif not self._has_evaluated_rule and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest also calls this for its own subclasses, which it raises for collection errors and `-x`.
        self._was_interrupted = excinfo.type is KeyboardInterrupt

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._is_worker or self._config.option.collectonly:
            return
        result = self._result
        if isinstance(result, DatacourtError):
            for line in emit_github_error(result):
                terminalreporter.line(line)
            return
        terminalreporter.section("datacourt")
        if result:
            for line in result.terminal_lines:
                terminalreporter.line(line)
        if not self._has_evaluated_rule:
            if result is None or result.audit.has_evaluated_rule:  # otherwise the summary has this line
                terminalreporter.line(NOTHING_EVALUATED, red=True)
        elif result and not self._project.contracts.paths:
            failed_rules = [outcome.rule for outcome in result.audit.outcomes if outcome.fails]
            if failed_rules:
                terminalreporter.line(f"To rerun one rule, add: -k {failed_rules[0].metric}")
