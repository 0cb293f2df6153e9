"""Find and read the settings file, and apply the options of a run to it."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.config.options import OPTION_SPECS, Options
from pytest_datacourt.config.settings import FORMAT_VERSION, Profile, Settings
from pytest_datacourt.core import yaml as yamlfile
from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import DatacourtError, InputError, suggest_closest_name

SETTINGS_FILE = "datacourt.yaml"
_SETTINGS_FILE_NAMES = (SETTINGS_FILE, "datacourt.yml")

_PATH_KEYS = (
    "manifest",
    "image_root",
    "contracts",
    "references",
    "show_pictures_from",
    "report",
    "cache",
    "waivers",
    "ledger",
    "stamped",
)
_EMBEDDING_PATH_KEYS = ("weights", "embeddings", "probabilities")
# These select file locations or the thread count, and change no finding.
_KEYS_NOT_IN_DIGEST = {
    "manifest",
    "image_root",
    "contracts",
    "report",
    "cache",
    "waivers",
    "ledger",
    "workers",
}
_OUTPUT_SETTING_LINE = re.compile(r"""^["']?(report|base|redact)["']?[ \t]*:(.*)$""", re.MULTILINE)


class OutputSettings(Struct, frozen=True, kw_only=True):
    """The settings that control a run's outputs. They are available even if the settings file is invalid."""

    report: str | None
    base: str | None
    redact: bool
    # Files and directories that the command line or the settings name. Redacted errors may show them.
    named_paths: tuple[str, ...]


def find_root(top_directory: Path | None = None) -> Path:
    """Return the nearest directory with a settings file, searching upward from the working directory.

    The search ends at `top_directory` or at the top of the git repository. If it finds no settings file,
    the result is `top_directory`, or the working directory if that is None.
    """
    working_directory = Path.cwd()
    for directory in (working_directory, *working_directory.parents):
        if _list_settings_files(directory):
            return directory
        if directory == top_directory or (directory / ".git").exists():
            break
    return top_directory or working_directory


def find_settings_file(root: Path, options: Options) -> Path:
    """Return the `config` option's file, or else the one in `root`, which need not exist."""
    config_path = options.get("config")
    if config_path is not None:
        return Path(_make_absolute(Path.cwd(), os.fspath(config_path)))
    path, *other_paths = _list_settings_files(root) or [root / SETTINGS_FILE]
    if other_paths:
        raise InputError(
            f"{other_paths[0].name} is a settings file too. Merge the two into one.", format_path(path)
        )
    return path


def load_settings(root: Path, options: Options) -> Settings:
    """Return the settings of the project in `root`, with `options` applied and every path absolute."""
    if unknown_names := sorted(options.keys() - OPTION_SPECS.keys()):
        name = unknown_names[0]
        raise DatacourtError(f"unknown option '{name}'. {suggest_closest_name(name, OPTION_SPECS)}")
    path = find_settings_file(root, options)
    settings = read_settings(path) if path.exists() or options.get("config") else Settings()
    settings = resolve_paths(settings, path.parent)
    if settings.base and (path.parent / settings.base).exists():  # otherwise it is a git ref
        settings = replace(settings, base=_make_absolute(path.parent, settings.base))
    return resolve_paths(_apply_options(settings, options), Path.cwd())


def read_settings(path: Path) -> Settings:
    """Parse and validate a settings file. Its paths are returned as they are written."""
    document = yamlfile.compose_file(path)
    if document is None:
        return Settings()
    if version_node := yamlfile.read_mapping(document).get("format_version"):
        yamlfile.check_version(version_node, FORMAT_VERSION)
    settings: Settings = yamlfile.read_value(document, Settings)
    return settings


def read_output_settings(
    options: Options, input_paths: Iterable[object] = (), top_directory: Path | None = None
) -> OutputSettings:
    """Resolve the output settings without loading plugins, contracts or data.

    Items of `input_paths` that are not paths, such as a DataFrame, are ignored.
    `top_directory` bounds the search for the settings file, as in `find_root`.
    """
    settings = Settings()
    # `open_project` raises the same errors later, when they can be written to the report directory.
    with suppress(Exception):
        root = find_root(top_directory)
        try:
            settings = load_settings(root, options)
        except (DatacourtError, TypeError, AttributeError):
            settings = _recover_output_settings(find_settings_file(root, options))
    report, base = options.get("report") or settings.report, options.get("base") or settings.base
    named_paths = (*input_paths, settings.manifest, *settings.references, base, report, settings.ledger)
    return OutputSettings(
        report=os.fspath(report) if report else None,
        base=os.fspath(base) if base else None,
        redact=settings.redact,
        named_paths=tuple(os.fspath(path) for path in named_paths if isinstance(path, str | os.PathLike)),
    )


def resolve_paths(settings: Settings, directory: Path) -> Settings:
    """Return `settings` with every relative path made absolute against `directory`."""
    return _map_paths(settings, partial(_make_absolute, directory))


def to_portable_dict(settings: Settings, root: str) -> dict[str, Any]:
    """Return `settings` as built-in types, with paths relative to `root`: the same in every checkout."""

    def make_relative(path: str) -> str:
        return Path(path).relative_to(root).as_posix() if Path(path).is_relative_to(root) else path

    return dict(msgspec.to_builtins(_map_paths(settings, make_relative)))


def compute_settings_digest(portable_settings: dict[str, Any]) -> str:
    """Return the SHA-256 of those entries of `portable_settings` that can change a finding."""
    entries = {key: value for key, value in portable_settings.items() if key not in _KEYS_NOT_IN_DIGEST}
    return sha256(msgspec.json.encode(entries, order="sorted")).hexdigest()


def _list_settings_files(directory: Path) -> list[Path]:
    """List the settings files in `directory`. Case is ignored, so that all file systems agree."""
    candidates = directory.glob("[Dd]*.[Yy]*")
    return sorted(path for path in candidates if path.name.lower() in _SETTINGS_FILE_NAMES and path.is_file())


def _apply_options(settings: Settings, options: Options) -> Settings:
    overrides: dict[str, Any] = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value not in (None, "") and name != "config"
    }
    group_columns = overrides.get("group", ())
    if isinstance(group_columns, str):
        group_columns = [group_columns]
    overrides["group"] = tuple(dict.fromkeys([*settings.group, *group_columns]))
    profile_name = overrides.get("profile", settings.profile).casefold()
    if profile_name not in list(Profile):
        raise DatacourtError(
            f"unknown profile '{profile_name}'. {suggest_closest_name(profile_name, Profile)}"
        )
    overrides["profile"] = Profile(profile_name)
    if overrides.get("workers", 1) < 1:
        raise DatacourtError(f"workers must be at least 1, not {overrides['workers']}")
    return replace(settings, **overrides)


def _map_paths(settings: Settings, convert: Callable[[str], str]) -> Settings:
    """Return `settings` with `convert` applied to every path."""

    def convert_fields(section: Struct, keys: Iterable[str]) -> dict[str, Any]:
        values = {key: getattr(section, key) for key in keys}
        return {
            key: convert(value) if isinstance(value, str) else tuple(map(convert, value))
            for key, value in values.items()
            if value
        }

    def convert_if_file(name: str, suffix: str) -> str:
        return convert(name) if name.endswith(suffix) else name

    return replace(
        settings,
        **convert_fields(settings, _PATH_KEYS),
        embedder=convert_if_file(settings.embedder, ".onnx"),
        plugins=tuple(convert_if_file(plugin, ".py") for plugin in settings.plugins),
        embedding=replace(settings.embedding, **convert_fields(settings.embedding, _EMBEDDING_PATH_KEYS)),
    )


def _make_absolute(directory: Path, path: str) -> str:
    """Resolve `path` against `directory`, without following symbolic links. A URL is returned unchanged."""
    if "://" in path:
        return path
    return os.path.normpath(directory / os.path.expanduser(path))  # noqa: PTH111


def _recover_output_settings(settings_path: Path) -> Settings:
    """Read `report`, `base` and `redact` line by line, so that an error on another line has no effect."""
    values: dict[str, object] = {}
    for key, text in _OUTPUT_SETTING_LINE.findall(settings_path.read_text("utf-8-sig", errors="replace")):
        values[key] = None
        with suppress(yaml.YAMLError):
            values[key] = yaml.load(text, yaml.BaseLoader)
    paths = {
        key: str(settings_path.parent / Path(value).expanduser())
        for key, value in values.items()
        if value and isinstance(value, str) and value not in ("null", "~")
    }
    return Settings(
        report=paths.get("report"), base=paths.get("base"), redact=values.get("redact", "false") != "false"
    )
