"""Create a stamp, and find the stamps in text documents that no longer match it."""

import codecs
import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from pytest_datacourt.checks.leakage.model import Route, get_reportable_leakage
from pytest_datacourt.core.audit import StageResults
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import Cause, NotAssessedError, need
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.formats.join import compute_equivalent_digests
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.scoring.model import StaleStamp, Stamp

# The start of a text or JSON stamp, whether or not the rest is well formed.
_STAMP_START = re.compile(r'datacourt stamp v\d|\{(?=[^{}]{0,2000}"datacourt_stamp"\s*:)')
# Any whitespace is accepted between words, since editors wrap lines.
_TEXT_STAMP = re.compile(
    r"datacourt stamp v(\d{1,4}): (\d{1,12}) of (\d{1,12}) evaluation images leak \(checked: ([a-z,\s]+)\); "
    r"([\w%./~-]+) sha256 ([0-9a-f]{16})".replace(" ", r"\s+")
)
_FLAT_JSON_OBJECT = re.compile(r"\{[^{}]*\}")


def make_stamp(results: StageResults, root: Path) -> Stamp:
    """Return the stamp of `results`. Raises NotAssessedError if the leakage was not measured."""
    leakage = need(get_reportable_leakage(results.leakage))
    path = Path(results.manifest.name).absolute()
    is_project_file = path.is_relative_to(root) and path.exists()
    name = path.relative_to(root).as_posix() if is_project_file else path.name
    return Stamp(
        leaked=leakage.leaked,
        evaluated=leakage.evaluated,
        routes=tuple(route.value for route in leakage.routes_checked),
        manifest=quote(name, errors="surrogateescape"),
        manifest_sha256=compute_equivalent_digests(results.manifest)[0],
    )


def find_documents(patterns: Iterable[str]) -> list[Path]:
    """Expand paths and glob `patterns` to distinct files. Raises InputError if one matches no file."""
    paths = []
    for pattern in patterns:
        matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        files = [path for path in map(Path, matches) if path.is_file()]
        if not files:
            raise InputError("names no file, so no stamp was checked", format_path(Path(pattern)))
        paths += files
    return list(dict.fromkeys(paths))


def find_stale_stamps(
    patterns: Iterable[str], current: Stamp, root: Path, manifest: Manifest
) -> tuple[StaleStamp, ...]:
    """Return the stamps that differ from `current`, and an entry for each document that has none.

    A stamp may carry the hash that `manifest` has in a checkout with other line endings.
    """
    digests = compute_equivalent_digests(manifest)
    return tuple(
        stale
        for path in find_documents(patterns)
        for stale in _iter_stale_stamps(path, current, root, digests)
    )


def _iter_stale_stamps(
    path: Path, current: Stamp, root: Path, digests: Sequence[str]
) -> Iterator[StaleStamp]:
    text = _read_document(path)
    stamps = [
        (offset, stamp)
        for offset, stamp in _iter_stamps(text)
        if stamp is None or not _is_for_other_manifest(stamp, current, root)
    ]
    if not stamps:
        yield StaleStamp(file=format_path(path), line=0, found=None, current=current)
    for offset, stamp in stamps:
        expected = current if stamp is None else _match_digest(current, stamp, digests)
        if stamp is not None and expected.manifest_sha256.startswith(stamp.manifest_sha256):
            if Route.COPY in stamp.routes and Route.COPY not in current.routes:
                reason = "the stamps count copies, and this run compared no images"
                raise NotAssessedError(Cause.PROFILE, reason)
            if str(stamp) == str(expected):
                continue
        yield StaleStamp(
            file=format_path(path), line=text.count("\n", 0, offset) + 1, found=stamp, current=expected
        )


def _is_for_other_manifest(stamp: Stamp, current: Stamp, root: Path) -> bool:
    """One document may cover several manifests. The stamp of a manifest that no longer exists is stale."""
    return stamp.manifest != current.manifest and (root / unquote(stamp.manifest)).exists()


def _match_digest(current: Stamp, stamp: Stamp, digests: Sequence[str]) -> Stamp:
    """Return `current` with the one of the equivalent `digests` that `stamp` carries, if it carries one."""
    for digest in digests:
        if digest.startswith(stamp.manifest_sha256):
            return msgspec.structs.replace(current, manifest_sha256=digest)
    return current


def _read_document(path: Path) -> str:
    """A stamp is ASCII, so Latin-1 finds it in any ASCII-compatible encoding. PowerShell writes UTF-16."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", format_path(path)) from error
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "latin-1", "replace")


def _iter_stamps(text: str) -> Iterator[tuple[int, Stamp | None]]:
    """Yield the offset of each stamp in `text`, with the stamp, or with None if it is malformed."""
    for match in _STAMP_START.finditer(text):
        parse_stamp = _parse_json_stamp if match[0] == "{" else _parse_text_stamp
        yield match.start(), parse_stamp(text, match.start())


def _parse_json_stamp(text: str, offset: int) -> Stamp | None:
    match = _FLAT_JSON_OBJECT.match(text, offset)
    if match is None:
        return None
    try:
        return msgspec.json.decode(match[0].encode(errors="replace"), type=Stamp)
    except msgspec.DecodeError:
        return None


def _parse_text_stamp(text: str, offset: int) -> Stamp | None:
    match = _TEXT_STAMP.match(text, offset)
    if match is None:
        return None
    version, leaked, evaluated, routes, manifest, digest = match.groups()
    return Stamp(
        format_version=int(version),
        leaked=int(leaked),
        evaluated=int(evaluated),
        routes=tuple(route for route in re.findall("[a-z]+", routes) if route != "none"),
        manifest=manifest,
        manifest_sha256=digest,
    )
