"""List the changes since a base that may loosen the gate.

The base's settings, rules and waivers come from a git commit or a saved audit.json. A change is listed
unless it is known to tighten the gate.
"""

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from pytest_datacourt.config.loading import SETTINGS_FILE, find_settings_file, read_settings, resolve_paths
from pytest_datacourt.config.options import Options
from pytest_datacourt.config.settings import Profile, Settings
from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.contracts.load import find_contracts, load_contract
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.core.rules import Rule
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.history.git import Mirror
from pytest_datacourt.history.model import Loosening, LooseningKind, Waiver, Waivers
from pytest_datacourt.history.waivers import read_waivers

Loaded = TypeVar("Loaded")


class Configuration(msgspec.Struct, frozen=True, kw_only=True):
    """The settings, rules and waivers of a base.

    A field is None if its file is outside the repository or cannot be loaded. `errors` lists the latter.
    """

    settings: Settings | None = None
    has_settings_file: bool = False
    rules: tuple[Rule, ...] = ()
    waivers: tuple[Waiver, ...] | None = None
    errors: tuple[Loosening, ...] = ()
    # A saved audit's settings include its run's options, and its paths are relative to its project.
    is_saved_audit: bool = False
    # The audit.json of release 0.1.0 omits the waivers of stages that did not run.
    omits_unchecked_waivers: bool = False


class _SavedAudit(msgspec.Struct):
    settings: Settings
    rules: tuple[Rule, ...]
    waivers: dict[str, Any]


def list_waivers(waivers: Waivers) -> tuple[Waiver, ...]:
    return (*waivers.applied, *waivers.stale, *waivers.expired, *waivers.unchecked)


def read_saved_configuration(path: Path) -> Configuration:
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=_SavedAudit)
        waivers = msgspec.convert(saved.waivers, Waivers)
    except (OSError, msgspec.DecodeError) as error:
        name = format_path(path)
        return Configuration(
            errors=(Loosening(kind=LooseningKind.NOT_COMPARED, subject=name, before=str(error), file=name),)
        )
    return Configuration(
        settings=saved.settings,
        rules=saved.rules,
        waivers=list_waivers(waivers),
        is_saved_audit=True,
        omits_unchecked_waivers="unchecked" not in saved.waivers,
    )


def load_git_configuration(
    mirror: Mirror, root: Path, overrides: Options, current: Settings, catalog: Catalog
) -> Configuration:
    """Load what a run with the same `overrides` would have loaded at the base. No plugin is imported.

    A file that cannot be loaded does not stop the run, because the change may be the one that repairs it.
    """
    errors = []

    def try_load(file: str | Path, load: Callable[[], Loaded]) -> Loaded | None:
        try:
            return load()
        except DatacourtError as error:
            reason = "the reason is hidden" if current.redact else _get_problem(error, mirror)
            name = format_path(Path(mirror.to_working_tree(str(file))))
            errors.append(Loosening(kind=LooseningKind.NOT_COMPARED, subject=name, before=reason, file=name))
            return None

    def export_path(path: str | Path) -> Path | None:
        """Export a file or directory. Return its path in the mirror, or None if it is outside."""
        name = mirror.get_name(path)
        if name is None:
            return None
        name = mirror.follow_links(name)
        mirror.export_files(mirror.list_files(name))
        return None if name.startswith(("/", "../")) else mirror.directory / name

    file = find_settings_file(root, overrides)
    if not overrides.get("config"):
        file = try_load(file, partial(_find_settings_file, mirror, root)) or file
    base_root = root if overrides.get("config") else file.parent
    exported_file = export_path(file)
    settings = None
    if exported_file:
        settings = try_load(file, lambda: load_stored_settings(exported_file, file.parent))
    path_settings = settings or current

    contracts = current.contracts if overrides.get("contracts") else path_settings.contracts
    exported_contracts = export_path(contracts or base_root / "contracts")
    paths: tuple[Path | None, ...] = ()
    if exported_contracts and not exported_contracts.exists():
        paths = (None,)  # the built-in contract
    elif exported_contracts:
        declared_path = str(exported_contracts) if contracts else None
        files = try_load(exported_contracts, lambda: find_contracts(exported_contracts.parent, declared_path))
        if files:
            paths = files.paths or (None,)
    base_contracts = [try_load(path or "", partial(load_contract, path, catalog)) for path in paths]

    waivers_file = export_path(path_settings.waivers)
    waivers = try_load(waivers_file, partial(read_waivers, waivers_file)) if waivers_file else None
    return Configuration(
        settings=settings,
        has_settings_file=bool(settings and exported_file and exported_file.exists()),
        rules=tuple(
            replace(rule, file=_format_rule_file(mirror, rule.file))
            for contract in filter(None, base_contracts)
            for rule in contract.rules
        ),
        waivers=waivers,
        errors=tuple(errors),
    )


def _find_settings_file(mirror: Mirror, root: Path) -> Path:
    """Return the working tree path of the base's nearest settings file, from `root` upwards."""
    stem = PurePosixPath(SETTINGS_FILE).stem
    mirror.export_files(
        name for name in mirror.commit_by_name if name.rpartition("/")[2].lower().startswith(f"{stem}.")
    )
    for directory in (root, *root.parents):
        name = mirror.get_name(directory)
        if name is None:
            break
        file = find_settings_file(mirror.directory / name, {})
        if file.exists():
            return directory / file.name
    return root / SETTINGS_FILE


def load_stored_settings(file: Path, working_directory: Path) -> Settings:
    """Load `file` without any run options, with its relative paths resolved against `working_directory`."""
    return resolve_paths(read_settings(file) if file.exists() else Settings(), working_directory)


def _format_rule_file(mirror: Mirror, file: str) -> str:
    path = Path(file).absolute()
    return (
        format_path(Path(mirror.to_working_tree(str(path))))
        if path.is_relative_to(mirror.directory)
        else file
    )


def _get_problem(error: DatacourtError, mirror: Mirror) -> str:
    return mirror.to_working_tree(error.problem if isinstance(error, InputError) else str(error))


# These keys and sections affect no finding. Contracts and waivers are compared by content, not by path.
_NEUTRAL_SETTINGS = frozenset(
    {"format_version", "contracts", "waivers", "report", "cache", "workers", "redact", "show_pictures_from"}
    | {"max_rows", "max_cell_length", "review", "whatif", "images.cluster", "embedding.gpu"}
    | {"coverage.map_samples", "coverage.deep_map_samples"}
)


def _is_subset(before: Sequence[str], after: Sequence[str]) -> bool:
    return set(after) <= set(before)


def _is_superset(before: Sequence[str], after: Sequence[str]) -> bool:
    return set(after) >= set(before)


def _has_more_columns(before: Sequence[str], after: Sequence[str]) -> bool:
    return set(map(normalize_name, after)) >= set(map(normalize_name, before))


def _has_wider_gap(before: float | None, after: float | None) -> bool:
    """A gap of None is not checked, so it is narrower than any other."""
    return before is None or (after is not None and after >= before)


# Each predicate takes the base's value and the current one, and tells whether the gate is at least as strict.
# A change of any other setting is listed, so a new setting needs no entry here to be safe.
_KEYS_BY_PREDICATE: dict[Callable[[Any, Any], bool], str] = {
    # A lower value is stricter.
    operator.ge: """
        exact_ids contamination.minor_share group_audit.max_missing_fraction holdout.max_missing_fraction
        duplicates.least_likeness duplicates.least_overlap duplicates.least_texture duplicates.least_match
        duplicates.smooth_match duplicates.plain_match duplicates.word_match
        preflight.max_unreadable preflight.max_urgent_cases preflight.max_imbalance
        preflight.max_unknown_provenance suspects.strict_margin suspects.min_pictures
        privacy.min_face_share privacy.face_stride privacy.min_face_votes privacy.min_characters
        privacy.min_text_lines shortcuts.moderate_v shortcuts.strong_v shortcuts.min_z shortcuts.min_support
        shortcuts.min_class_share shortcuts.min_lift labels.review labels.low_priority_review
        coverage.medium_priority coverage.high_priority quality.min_images quality.blur_z quality.exposure_z
        quality.contrast_z quality.aspect_z quality.bright_brightness quality.bright_shadow
        """,
    # A higher value is stricter.
    operator.le: """
        privacy.scan allow_remote images.max_file_megabytes duplicates.candidates duplicates.most_conflict
        holdout.burst_seconds preflight.block_exact_leaks preflight.min_class_size suspects.relaxation
        coverage.class_size coverage.class_median_share quality.blur_focus quality.blur_sharpness
        quality.dark_brightness quality.dark_highlight quality.low_contrast quality.empty_contrast
        quality.empty_entropy quality.empty_edge_density quality.tiny_side quality.small_side
        """,
    _is_subset: "exclude code.exclude holdout.optional_gaps",
    _is_superset: "references stamped code.include",
    _has_more_columns: "group holdout.columns",
    _has_wider_gap: "holdout.gap_seconds holdout.gap_metres",
    lambda before, after: _has_more_columns(after, before): "exclude_groups",
    lambda before, after: set(before) == set(after): "plugins group_audit.collections",
    lambda before, after: list(Profile).index(after) >= list(Profile).index(before): "profile",
    lambda before, after: not before or (bool(after) and _is_subset(before, after)): "mask_values",
    lambda before, after: before is not None or after is None: "preflight.override",
    lambda before, after: all(map(operator.ge, before, after)): "debt",
}
_PREDICATES = {key: predicate for predicate, keys in _KEYS_BY_PREDICATE.items() for key in keys.split()}


def compare_settings(
    before: Mapping[str, Any], after: Mapping[str, Any], file: str, *, redact: bool
) -> Iterator[Loosening]:
    """Yield each changed setting that is not known to tighten the gate.

    `before` and `after` are settings as plain data, with paths relative to one directory.
    """
    old_values, new_values = _flatten_settings(before), _flatten_settings(after)
    group_column_keys = {normalize_name(column) for column in after["group"]}
    for key in old_values | new_values:
        old, new = old_values.get(key), new_values.get(key)
        section, _, name = key.partition(".")
        if old == new or key in _NEUTRAL_SETTINGS or section in _NEUTRAL_SETTINGS:
            continue
        if key == "holdout.optional_gaps":  # an optional gap is stricter than none
            new = [unit for unit in new_values[key] if old_values[f"holdout.gap_{unit}"] is not None]
        is_at_least_as_strict = _PREDICATES.get(key) or _PREDICATES.get(section)
        adds_group = section == "derive" and old is None and normalize_name(name) in group_column_keys
        if not adds_group and not (is_at_least_as_strict and is_at_least_as_strict(old, new)):
            hide_text = redact and section not in ("profile", "group", "exclude_groups", "columns")
            yield Loosening(
                kind=LooseningKind.SETTING_CHANGED,
                subject=key,
                before=_format_setting(old, hide_text=hide_text),
                after=_format_setting(new, hide_text=hide_text),
                file=file,
            )


def _flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each setting by its dotted key."""
    values: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            values |= {f"{key}.{name}": nested_value for name, nested_value in value.items()}
        else:
            values[key] = value
    return values


def _format_setting(value: object, *, hide_text: bool) -> str:
    if value is None:
        return "unset"
    if hide_text and value and not isinstance(value, int | float):
        return "(hidden)"
    return json.dumps(value, ensure_ascii=False)


def compare_waivers(
    before: Sequence[Waiver], after: Sequence[Waiver], file: str, today: date, *, redact: bool
) -> Iterator[Loosening]:
    """Yield a change for each unexpired waiver of `after` that covers more than `before` does."""
    base_waivers_by_fingerprint = defaultdict(list)
    for waiver in before:
        base_waivers_by_fingerprint[waiver.finding].append(waiver)
    for waiver in after:
        if _get_expiry(waiver) < today:
            continue
        base_waivers = base_waivers_by_fingerprint[waiver.finding]
        outlasting_waivers = [old for old in base_waivers if _get_expiry(old) >= _get_expiry(waiver)]
        if _is_covered(waiver, outlasting_waivers):
            continue
        create_change = partial(Loosening, subject=waiver.finding, file=file)
        expiry = _format_expiry(waiver)
        if not base_waivers:
            about = "" if redact else f"{waiver.about} [{waiver.owner}: {waiver.reason}], ".lstrip()
            yield create_change(kind=LooseningKind.WAIVER_ADDED, after=about + expiry)
            continue
        is_widened = not _is_covered(waiver, base_waivers)
        if is_widened:
            old_extent, new_extent = _format_extent(base_waivers), _format_extent([waiver])
            yield create_change(kind=LooseningKind.WAIVER_WIDENED, before=old_extent, after=new_extent)
        if not outlasting_waivers or not is_widened:
            old_expiry = _format_expiry(min(base_waivers, key=_get_expiry))
            yield create_change(kind=LooseningKind.WAIVER_EXTENDED, before=old_expiry, after=expiry)


def _get_expiry(waiver: Waiver) -> date:
    return waiver.expires or date.max


def _is_covered(waiver: Waiver, base_waivers: Sequence[Waiver]) -> bool:
    """Return whether `base_waivers`, which have the fingerprint of `waiver`, together cover it."""
    candidates = [
        old
        for old in base_waivers
        if waiver.by_path in (None, old.by_path) and old.manifest in (None, waiver.manifest)
    ]
    if any(old.row is None and _is_same_entry(old, waiver) for old in candidates):
        return True
    waivers_of_row = [old for old in candidates if old.row and old.row == waiver.row]
    covered_partners = {partner for old in waivers_of_row for partner in old.partners}
    return bool(waivers_of_row) and covered_partners.issuperset(waiver.partners)


def _is_same_entry(old: Waiver, new: Waiver) -> bool:
    """Return whether `new` is `old`, which records no partners, or the result of its migration."""
    if "-leak-" not in old.finding:
        return True
    # The `about` of such a waiver is the only record of its leak's partners.
    return old.about == new.about and (new.row is None or (old.owner, old.reason) == (new.owner, new.reason))


def _format_expiry(waiver: Waiver) -> str:
    return f"expiry {waiver.expires}" if waiver.expires else "no expiry"


def _format_extent(waivers: Sequence[Waiver]) -> str:
    partners = {partner for waiver in waivers for partner in waiver.partners}
    fields = [f"{len(partners):,} partner(s)" if partners else "no recorded partners"]
    fields += sorted({f"by_path {waiver.by_path}" for waiver in waivers if waiver.by_path})
    return ", ".join(fields)
