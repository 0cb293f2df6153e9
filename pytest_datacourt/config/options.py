"""The options of a run: one table for pytest, the command and the Python API.

pytest imports this module on every start, so it imports only the standard library.
"""

import os
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypedDict

PathLike = str | os.PathLike[str]


class OptionSpec(NamedTuple):
    """How an option is declared on the command line."""

    metavar: str
    help: str
    value_type: type = str
    is_repeatable: bool = False
    is_path: bool = False  # pytest would take a value after a space for a test path
    affects_leakage: bool = False  # a command that a message suggests must repeat the option
    is_pytest_option: bool = True

    def get_argparse_keywords(self) -> dict[str, Any]:
        action = "append" if self.is_repeatable else "store"
        return {"action": action, "type": self.value_type, "metavar": self.metavar, "help": self.help}


class Options(TypedDict, total=False):
    """The options of one run. They take precedence over the settings file, and `group` adds to it."""

    contracts: Annotated[
        PathLike | None,
        OptionSpec(
            "PATH",
            "a contract, or a directory of contracts (default: contracts/, or else the built-in contract)",
            is_path=True,
            affects_leakage=True,
        ),
    ]
    profile: Annotated[
        str | None,
        OptionSpec(
            "NAME", "manifest (opens no image), leakage, fast (default) or deep", affects_leakage=True
        ),
    ]
    group: Annotated[
        str | Sequence[str] | None,
        OptionSpec(
            "COLUMN",
            "a column whose values must stay in one split; repeatable",
            is_repeatable=True,
            affects_leakage=True,
        ),
    ]
    embedder: Annotated[
        str | None, OptionSpec("NAME", "descriptor (default), mobilenet, dinov2, an .onnx file or a plugin's")
    ]
    base: Annotated[
        PathLike | None,
        OptionSpec("REF", "a git ref, another manifest or a saved audit.json to compare with", is_path=True),
    ]
    report: Annotated[PathLike | None, OptionSpec("DIR", "write the report to this directory", is_path=True)]
    cache: Annotated[
        PathLike | None,
        OptionSpec("DIR", "the cache of per-image results (default: .datacourt_cache)", is_path=True),
    ]
    config: Annotated[
        PathLike | None,
        OptionSpec("PATH", "the settings file (default: datacourt.yaml)", is_path=True, affects_leakage=True),
    ]
    image_root: Annotated[
        PathLike | None,
        OptionSpec(
            "DIR",
            "the directory that image paths are relative to (default: the manifest's)",
            is_path=True,
            affects_leakage=True,
        ),
    ]
    workers: Annotated[
        int | None,
        OptionSpec(
            "N",
            "the number of threads (default: one per core, up to 8)",
            value_type=int,
            is_pytest_option=False,
        ),
    ]


OPTION_SPECS: dict[str, OptionSpec] = {
    name: annotation.__metadata__[0] for name, annotation in Options.__annotations__.items()
}
PYTEST_OPTION_SPECS = {name: spec for name, spec in OPTION_SPECS.items() if spec.is_pytest_option}


def format_flag(name: str, prefix: str = "") -> str:
    """Return the command-line flag of the option `name`, such as `--image-root` for "image_root"."""
    return f"--{prefix}{name.replace('_', '-')}"


def format_leakage_options(options: Options) -> tuple[str, ...]:
    """Return the `options` that affect which rows leak, as command-line arguments."""
    arguments = []
    for name, value in options.items():
        if value and OPTION_SPECS[name].affects_leakage:
            values = value if isinstance(value, list | tuple) else [value]
            arguments += [f"{format_flag(name)}={item}" for item in values]
    return tuple(arguments)
