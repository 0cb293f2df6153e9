"""`python -m pytest_datacourt` is the `datacourt` command."""

from pytest_datacourt.cli import run_script

raise SystemExit(run_script())
