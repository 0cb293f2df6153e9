"""Read the manifest and export the source code of a base commit."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec.structs import asdict, replace

from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.history.git import Mirror, UnavailableLfsError, read_lfs_digest
from pytest_datacourt.manifest.formats.registry import is_yolo_description
from pytest_datacourt.manifest.model import Columns, Manifest, ManifestSettings
from pytest_datacourt.manifest.paths import UnreadInputError, is_image, is_relative, is_url
from pytest_datacourt.manifest.read import read_manifest

_CODE_SUFFIXES = {".py", ".ipynb"}

# These columns define the rows. The other roles and the group columns only select what is checked.
_ROW_ROLES = ("path", "label", "split", "fold")


class UntrackedRowsError(DatacourtError):
    """The rows come from listing image directories that the base commit does not contain."""


def read_base_manifest(
    mirror: Mirror,
    sources: Sequence[Path],
    current: Manifest,
    settings: ManifestSettings,
    base_settings: ManifestSettings | None,
) -> Manifest | None:
    """Return the base's manifest with its image root in the working tree, or None if the base has none.

    `base_settings` is None if the base has no settings file.
    """
    patterns = [mirror.follow_links(_find_base_name(mirror, source)) for source in sources]
    if not any(_is_match(name, pattern) for pattern in patterns for name in mirror.commit_by_name):
        return None
    variants = _list_settings_variants(settings, base_settings)
    is_yolo = any(map(is_yolo_description, sources))
    if len(sources) == 1 and sources[0].is_file() and not is_yolo:
        # A table's paths are resolved in the working tree, where its absolute paths point too.
        mirror.export_files(mirror.list_files(patterns[0]))
        root = _get_default_image_root(mirror, sources[0], current, settings)
        variants = [replace(variant, image_root=variant.image_root or root) for variant in variants]
        return _read_with_lfs(mirror, partial(_read_first_valid, mirror.directory / patterns[0], variants))

    image_names = mirror.get_names(current.image_root, current.locations)
    if is_yolo and not all(image_names):
        raise UntrackedRowsError
    _export_dataset(mirror, patterns, set(filter(None, image_names)))
    paths = [mirror.directory / pattern for pattern in patterns]
    variants = [_with_mirrored_root(mirror, variant) for variant in variants]

    def read_exported_manifest() -> Manifest:
        manifest = _read_with_lfs(mirror, partial(_read_first_valid, paths, variants))
        locations = [
            location if is_relative(location) else mirror.to_working_tree(location)
            for location in manifest.locations
        ]
        return replace(manifest, image_root=mirror.to_working_tree(manifest.image_root), locations=locations)

    return _read_directory_layout(mirror, read_exported_manifest, image_names)


def export_code(mirror: Mirror, root: Path) -> Path:
    """Export the Python files and notebooks below `root`, and return the mirror's version of `root`."""
    directory = _require_name(mirror, root)
    names = [name for name in mirror.list_files(directory) if PurePosixPath(name).suffix in _CODE_SUFFIXES]
    mirror.export_files(names)
    mirror.fetch_lfs_files(names)
    return mirror.directory / directory


def _read_directory_layout(
    mirror: Mirror, read: Callable[[], Manifest], image_names: Sequence[str | None]
) -> Manifest:
    """Call `read` for a layout that lists image directories. `image_names` are those of the current rows.

    An untracked image may help the reader to locate a table's image directory, but must not add a row to
    the base. Raise UntrackedRowsError if the base can be read only with untracked images.
    """
    untracked = {name for name in image_names if name and name not in mirror.commit_by_name}
    if not untracked:
        return read()
    try:
        manifest = read()
    except UnavailableLfsError:
        raise
    except DatacourtError as error:
        _create_placeholders(mirror, untracked)
        try:
            read()
        except DatacourtError:
            raise error from None
        raise UntrackedRowsError from error
    known_names = untracked.union(mirror.commit_by_name)
    known_directories = {posixpath.dirname(name) for name in known_names}
    base_names = mirror.get_names(manifest.image_root, manifest.locations)
    has_wrong_image_root = known_names.isdisjoint(base_names) or any(
        name and posixpath.dirname(name) not in known_directories for name in base_names
    )
    if has_wrong_image_root:
        _create_placeholders(mirror, untracked)
        with suppress(DatacourtError):
            relocated_manifest = read()
            if len(relocated_manifest) == len(manifest):
                return relocated_manifest
    return manifest


def _export_dataset(mirror: Mirror, patterns: Sequence[str], image_names: set[str]) -> None:
    """Export the smallest directory that contains `patterns` and `image_names`, with empty image files."""
    directories = {posixpath.dirname(name) for name in image_names}
    directories |= {
        name if (mirror.work_tree / name).is_dir() else posixpath.dirname(name) for name in patterns
    }
    names = mirror.list_files(posixpath.commonpath(list(directories)) or ".")
    if any(name in mirror.link_targets and not is_image(name) for name in names):
        names = list(mirror.commit_by_name)  # a link's target may be anywhere in the repository
    placeholders = {name for name in names if name in image_names or is_image(name)}
    files = [name for name in names if name not in placeholders and not _is_external_link(mirror, name)]
    mirror.export_files(files)
    _create_placeholders(mirror, placeholders)
    _rewrite_absolute_paths(mirror, [name for name in files if name not in mirror.link_targets])


def _is_external_link(mirror: Mirror, name: str) -> bool:
    """Return whether `name` resolves outside the mirror, where the reader would find current files."""
    is_absolute_link = mirror.link_targets.get(name, "").startswith("/")
    return is_absolute_link or mirror.follow_links(name).startswith(("/", "../"))


def _rewrite_absolute_paths(mirror: Mirror, names: Sequence[str]) -> None:
    """Redirect absolute working tree paths in text files, such as `path` in a data.yaml, to the mirror."""
    working_prefix, mirror_prefix = (
        os.fsencode(path.as_posix()) for path in (mirror.work_tree, mirror.directory)
    )
    for name in names:
        path = mirror.directory / name
        content = path.read_bytes()
        if working_prefix in content and b"\0" not in content:
            pattern = re.escape(working_prefix) + rb"(?![\w.-])"
            path.write_bytes(re.sub(pattern, lambda _: mirror_prefix, content))


def _create_placeholders(mirror: Mirror, names: set[str]) -> None:
    for name in names:
        path = mirror.directory / name
        # The base may have a file where the working tree has a directory.
        with suppress(FileExistsError, NotADirectoryError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def _with_mirrored_root(mirror: Mirror, settings: ManifestSettings) -> ManifestSettings:
    root = settings.image_root
    name = mirror.get_name(root) if root and not is_url(root) else None
    return replace(settings, image_root=str(mirror.directory / name)) if name else settings


def _read_with_lfs(mirror: Mirror, read: Callable[[], Manifest]) -> Manifest:
    """Call `read`, and fetch the LFS files of each suffix for which it fails on a pointer."""
    while True:
        try:
            return read()
        except InputError as error:
            path = Path(error.file).absolute()
            if not path.is_relative_to(mirror.directory) or not read_lfs_digest(path):
                raise
            mirror.fetch_lfs_files(
                name for name in mirror.commit_by_name if name.endswith(path.suffix or path.name)
            )
            if read_lfs_digest(path):
                raise


def _list_settings_variants(
    settings: ManifestSettings, base_settings: ManifestSettings | None
) -> list[ManifestSettings]:
    """Return the settings to read the base with, in order of preference.

    `base_settings` define the base's rows and splits. With the current `settings`, the leaks of a newly
    selected split column would count as old.
    """
    stored = base_settings or ManifestSettings(image_root=settings.image_root)
    original = replace(
        settings,
        columns=replace(settings.columns, **{role: getattr(stored.columns, role) for role in _ROW_ROLES}),
        image_root=stored.image_root,
        splits=stored.splits,
        exclude=stored.exclude,
        encoding=stored.encoding or settings.encoding,
    )
    if original == settings:
        return [settings]
    return [original, settings] if base_settings else [settings, original]


def _read_without_unread_input(source: Path | Sequence[Path], settings: ManifestSettings) -> Manifest:
    """Exclude input that the base neither reads nor excludes, because the change under test may fix that."""
    while True:
        try:
            return read_manifest(source, settings)
        except UnreadInputError as error:
            if set(error.patterns) <= set(settings.exclude):
                raise
            settings = replace(settings, exclude=(*settings.exclude, *error.patterns))


def _read_first_valid(source: Path | Sequence[Path], variants: Sequence[ManifestSettings]) -> Manifest:
    """Read `source` with the first of `variants` that succeeds, or raise the first error."""
    errors = []
    for settings in variants:
        try:
            return _read_without_unread_input(source, settings)
        except DatacourtError as error:
            if isinstance(error, InputError) and read_lfs_digest(Path(error.file)):
                raise
            errors.append(error)
        for reduced_settings in _drop_missing_columns(source, settings):
            with suppress(DatacourtError):
                return _read_without_unread_input(source, reduced_settings)
    raise errors[0]


def _drop_missing_columns(
    source: Path | Sequence[Path], settings: ManifestSettings
) -> Iterator[ManifestSettings]:
    """Yield `settings` without the checked columns that the base lacks, since the change may add them."""
    roles = asdict(settings.columns)
    row_columns = Columns(**{role: roles[role] for role in _ROW_ROLES})
    derive_variants = [settings.derive, {}] if settings.derive else [settings.derive]
    for derive in derive_variants:
        try:
            table = _read_without_unread_input(
                source, replace(settings, columns=row_columns, group=(), derive=derive)
            ).table
        except DatacourtError:
            continue
        column_keys = {"", *map(normalize_name, table)}
        kept_roles = {
            role: names
            for role, names in roles.items()
            if names is not None
            and column_keys.issuperset(map(normalize_name, names if role == "box" else [names]))
        }
        group = tuple(column for column in settings.group if normalize_name(column) in column_keys)
        yield replace(settings, columns=Columns(**kept_roles), group=group, derive=derive)


def _find_base_name(mirror: Mirror, source: Path) -> str:
    """Return the name of `source` in the base, which differs if git detects that the file was renamed."""
    name = _require_name(mirror, source)
    if source.is_file() and mirror.follow_links(name) not in mirror.commit_by_name:
        return mirror.commit.find_rename_source(name) or name
    return name


def _get_default_image_root(
    mirror: Mirror, table: Path, current: Manifest, settings: ManifestSettings
) -> str:
    """Return the image root of the base's version of `table`, for settings that declare none."""
    directory = table.absolute().parent
    if not settings.image_root and Path(current.image_root).resolve() != directory.resolve():
        return current.image_root
    base_directory = posixpath.dirname(_find_base_name(mirror, table))
    if base_directory != posixpath.dirname(_require_name(mirror, table)):
        return str(mirror.work_tree / base_directory)
    return str(directory) if settings.image_root else current.image_root


def _require_name(mirror: Mirror, path: Path) -> str:
    if (name := mirror.get_name(path)) is None:
        raise DatacourtError(f"{path} is outside the git repository, so no commit has a version of it")
    return name


def _is_match(name: str, pattern: str) -> bool:
    return pattern in (".", name) or name.startswith(f"{pattern}/") or fnmatchcase(name, pattern)
