"""The pytest entry point. Without `--datacourt-manifest` it declares its options and loads nothing else."""

import sys
from collections.abc import Generator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from pytest_datacourt.config.options import PYTEST_OPTION_SPECS, format_flag

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit


GATE_PLUGIN_NAME = "datacourt-gate"
_ENABLE_HINT = "add --datacourt-manifest=PATH"


class _NoRewriteFinder:
    """Imports this package's modules with the standard loader, ahead of pytest's assertion rewriter.

    The rewriter ignores the bytecode that pip compiled, and recompiles every module of an installed plugin.
    On a fresh installation, as in CI, a minimal run takes 1.2 s of CPU time with this finder and 2.0 s
    without it. PYTEST_DONT_REWRITE in every module also gives 2.0 s, because it still recompiles.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path, target) if name.startswith("pytest_datacourt.") else None


def _disable_assertion_rewriting(config: pytest.Config) -> None:
    """Install a `_NoRewriteFinder` until the pytest run of `config` ends."""
    finder = _NoRewriteFinder()
    sys.meta_path.insert(0, finder)
    config.add_cleanup(lambda: sys.meta_path.remove(finder))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("datacourt", "dataset contracts (write each option with '=')")
    group.addoption(
        "--datacourt-manifest",
        metavar="PATH",
        help="audit this manifest, and add the contracts' rules as tests",
    )
    group.addoption(
        "--datacourt-only", action="store_true", help="collect only the contracts, and no other test"
    )
    for name, spec in PYTEST_OPTION_SPECS.items():
        group.addoption(format_flag(name, prefix="datacourt-"), **spec.get_argparse_keywords())


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.datacourt_manifest is not None:
        _disable_assertion_rewriting(early_config)
        from pytest_datacourt.plugin.startup import invalidate_report_early

        invalidate_report_early(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "datacourt: a rule of a dataset contract")
    if config.getoption("datacourt_manifest") is not None:
        _disable_assertion_rewriting(config)
        from pytest_datacourt.plugin.gate import register_plugins

        register_plugins(config, GATE_PLUGIN_NAME)
    elif config.getoption("datacourt_only"):
        raise pytest.UsageError(f"--datacourt-only has nothing to audit: {_ENABLE_HINT}")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    """Add a hint to pytest's usage error if a contract is named as a test path while the gate is off."""
    try:
        return (yield)
    except pytest.UsageError as error:
        message = " ".join(map(str, error.args)).lower()
        names_yaml_file = ".yaml" in message or ".yml" in message
        if names_yaml_file and not session.config.pluginmanager.has_plugin(GATE_PLUGIN_NAME):
            raise pytest.UsageError(*error.args, f"To run a dataset contract, {_ENABLE_HINT}") from error
        raise


@pytest.fixture(scope="session")
def datacourt(pytestconfig: pytest.Config) -> "Audit":
    """The audit of this run's manifest. Without `--datacourt-manifest`, the test is skipped."""
    gate = pytestconfig.pluginmanager.get_plugin(GATE_PLUGIN_NAME)
    if gate is None:
        pytest.skip(f"there is no audit: {_ENABLE_HINT}")
    audit: Audit = gate.get_audit()
    return audit
