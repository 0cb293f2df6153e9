"""The project: its settings, plugins, metrics and contract files, all loaded before any data is read."""

import importlib
import importlib.util
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

import pluggy
from msgspec import Struct

from pytest_datacourt import hookspecs
from pytest_datacourt.config.loading import find_settings_file, load_settings
from pytest_datacourt.config.options import Options, format_leakage_options
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.contracts.catalog import Catalog, build_catalog
from pytest_datacourt.contracts.load import ContractFiles, find_contracts, load_contract
from pytest_datacourt.core.rules import Rule
from pytest_datacourt.errors import DatacourtError


class Project(Struct, frozen=True, kw_only=True):
    root: Path
    code_root: Path  # the directory of the settings file
    settings: Settings
    plugins: pluggy.PluginManager
    catalog: Catalog
    contracts: ContractFiles
    options: tuple[str, ...]  # the command-line arguments that a suggested command must repeat
    overrides: Options  # the run's options, which take precedence over the settings file

    def load_rules(self) -> list[Rule]:
        """Load the rules of all contract files or, if there is none, of the built-in contract."""
        paths: Sequence[Path | None] = self.contracts.paths or [None]
        return [rule for path in paths for rule in load_contract(path, self.catalog).rules]


def open_project(root: Path, options: Options, extra_plugins: Iterable[object] = ()) -> Project:
    """Load the project in `root`. `extra_plugins` join the installed plugins and those of the settings."""
    settings = load_settings(root, options)
    plugins = _load_plugins(settings.plugins, extra_plugins)
    return Project(
        root=root,
        code_root=find_settings_file(root, options).parent,
        settings=settings,
        plugins=plugins,
        catalog=build_catalog(metric for metrics in plugins.hook.datacourt_metrics() for metric in metrics),
        contracts=find_contracts(root, settings.contracts),
        options=format_leakage_options(options),
        overrides=options,
    )


def _load_plugins(plugin_names: Sequence[str], extra_plugins: Iterable[object]) -> pluggy.PluginManager:
    manager = pluggy.PluginManager(hookspecs.PROJECT_NAME)
    manager.add_hookspecs(hookspecs)
    try:
        manager.load_setuptools_entrypoints(hookspecs.PROJECT_NAME)
        for plugin in [*extra_plugins, *map(_import_plugin, plugin_names)]:
            # The settings may name a conftest.py for the command's sake. Under pytest, it must register once.
            name = os.path.normpath(getattr(plugin, "__file__", None) or str(id(plugin)))
            if not manager.is_registered(plugin) and not manager.has_plugin(name):
                manager.register(plugin, name)
        manager.check_pending()
    except Exception as error:
        raise DatacourtError(f"a plugin cannot be loaded: {type(error).__name__}: {error}") from error
    return manager


def _import_plugin(name_or_path: str) -> ModuleType:
    if not name_or_path.endswith(".py"):
        return importlib.import_module(name_or_path)
    spec = importlib.util.spec_from_file_location(Path(name_or_path).stem, name_or_path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
