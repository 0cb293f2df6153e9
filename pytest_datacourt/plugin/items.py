"""Collection: each contract is a pytest collector, and each rule a test item."""

from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.contracts.load import get_builtin_contract_path, load_contract
from pytest_datacourt.core.rules import Rule
from pytest_datacourt.core.text import escape_terminal_text
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.pipeline.project import Project

_MARKER_NAME = "datacourt"
_BUILT_IN_NODE_ID = "datacourt"


class RuleFailedError(Exception):
    """A rule failed. The message is the complete failure report, and is shown without a traceback."""


class RuleItem(pytest.Item):
    # Identifies the test reports of rules, also under xdist. The marker cannot: any test may have it.
    KEYWORD = "datacourt_rule"

    def __init__(self, *, rule: Rule, check_rule: Callable[["RuleItem"], None], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rule, self._check_rule = rule, check_rule
        self.add_marker(_MARKER_NAME)
        self.keywords[self.KEYWORD] = True
        self.extra_keyword_matches.add(rule.metric)

    def runtest(self) -> None:
        self._check_rule(self)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, RuleFailedError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.rule.line - 1, self.name


class _ContractCollector(pytest.Collector):
    def __init__(self, *, catalog: Catalog, check_rule: Callable[[RuleItem], None], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._catalog, self._check_rule = catalog, check_rule

    def iter_items(self, contract_path: Path | None) -> Iterator[RuleItem]:
        try:
            rules = load_contract(contract_path, self._catalog).rules
        except DatacourtError as error:
            raise self.CollectError(escape_terminal_text(str(error))) from error
        for rule in rules:
            path = contract_path or get_builtin_contract_path()
            yield RuleItem.from_parent(
                self, name=rule.name, path=path, rule=rule, check_rule=self._check_rule
            )


class BuiltInContract(_ContractCollector):
    """Not a `pytest.File`, because its items would then get node ids that `--lf` cannot find again."""

    def collect(self) -> Iterator[RuleItem]:
        return self.iter_items(None)


class ContractFile(_ContractCollector, pytest.File):
    def collect(self) -> Iterator[RuleItem]:
        return self.iter_items(self.path)


class CollectionPlugin:
    """Collects the project's contracts, whichever paths `testpaths` or the command line select."""

    def __init__(
        self, config: pytest.Config, project: Project, check_rule: Callable[[RuleItem], None]
    ) -> None:
        self._catalog, self._check_rule = project.catalog, check_rule
        contract_paths = [path.resolve() for path in project.contracts.paths]
        self._contract_paths = set(contract_paths)
        config.args[:] = _add_contracts_to_arguments(config, contract_paths)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> ContractFile | None:
        if file_path.suffix != ".py" and file_path.resolve() in self._contract_paths:
            return ContractFile.from_parent(
                parent, path=file_path, catalog=self._catalog, check_rule=self._check_rule
            )
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and not self._contract_paths:
            report.result.append(
                BuiltInContract.from_parent(
                    collector,
                    name=_BUILT_IN_NODE_ID,
                    nodeid=_BUILT_IN_NODE_ID,
                    catalog=self._catalog,
                    check_rule=self._check_rule,
                )
            )
        return report


def _add_contracts_to_arguments(config: pytest.Config, contract_paths: Sequence[Path]) -> list[str]:
    """Return pytest's path arguments, extended to cover `contract_paths`."""
    path_by_argument = {
        argument: (config.invocation_params.dir / argument.partition("::")[0]).resolve()
        for argument in config.args
    }
    if config.getoption("datacourt_only"):
        path_by_argument = {
            argument: path for argument, path in path_by_argument.items() if path in contract_paths
        }
    # Before pytest 9, naming a file below a named directory drops the rest of that directory.
    uncovered_paths = [
        path for path in contract_paths if not any(map(path.is_relative_to, path_by_argument.values()))
    ]
    return [*path_by_argument, *map(str, uncovered_paths)]
