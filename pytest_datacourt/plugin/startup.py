"""The part of the plugin that runs before `conftest.py`: reading the options and invalidating the report."""

import os
from argparse import Namespace
from typing import cast

import pytest
from msgspec.structs import replace

from pytest_datacourt.config.loading import OutputSettings, read_output_settings
from pytest_datacourt.config.options import PYTEST_OPTION_SPECS, Options
from pytest_datacourt.pipeline.gate import INCOMPLETE_RUN, try_invalidate_report

# With one of these options pytest runs no test, so the previous report stays valid.
_LISTING_OPTIONS = (
    "collectonly",
    "help",
    "version",
    "markers",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)


def get_options(arguments: Namespace) -> Options:
    return cast(Options, {name: getattr(arguments, f"datacourt_{name}") for name in PYTEST_OPTION_SPECS})


def get_output_settings(config: pytest.Config, arguments: Namespace, *, is_worker: bool) -> OutputSettings:
    """Return the output settings. `report` is None in a process that must not write the report."""
    outputs = read_output_settings(get_options(arguments), [arguments.datacourt_manifest], config.rootpath)
    is_listing = any(getattr(arguments, name, None) for name in _LISTING_OPTIONS)
    return replace(outputs, report=None) if is_worker or is_listing else outputs


def invalidate_report_early(config: pytest.Config) -> None:
    """Invalidate the report before `conftest.py` is imported, which can be slow and can fail.

    `config.workerinput` is not set yet. A write error is raised later, by `register_plugins`.
    """
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    try_invalidate_report(
        get_output_settings(config, config.known_args_namespace, is_worker=is_worker), INCOMPLETE_RUN
    )
