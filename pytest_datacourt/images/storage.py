"""Read the files that a manifest refers to, from the local file system or a remote store.

An *address* is an absolute path or a URL. Paths are strings, since pathlib would cost more time than
reading a small file.
"""

# ruff: noqa: PTH114, PTH116, PTH118, PTH123, PTH208

import os
import stat
import threading
from collections.abc import Iterable
from functools import lru_cache
from io import BytesIO
from pathlib import Path

from PIL import Image

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images.cache import open_cache
from pytest_datacourt.images.decode import DECODER, decode_rgb, use_decoder_settings
from pytest_datacourt.images.features import is_cacheable
from pytest_datacourt.images.model import ImageSettings
from pytest_datacourt.images.raster import IS_DIRECTORY, NOT_FOUND, UnreadableImageError, check_file_size
from pytest_datacourt.images.remote import DirectoryListing, RemoteFiles
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.manifest.paths import is_relative, is_url

URL_NOT_ALLOWED = "a URL, and allow_remote is off"
_PREVIEW_JPEG_QUALITY = 80


def resolve_address(root: str, location: str) -> str:
    """Return the absolute path or URL of a manifest `location`, which may be relative to `root`."""
    return f"{root.removesuffix('/')}/{location}" if is_relative(location) else location


class LocalFiles:
    """Reads local files. A directory is listed at most once, and only if a name has no exact match in it."""

    def __init__(self, max_megabytes: int) -> None:
        self._max_megabytes = max_megabytes
        self._listings: dict[str, DirectoryListing] = {}
        self._lock = threading.Lock()

    def resolve_path(self, path: str) -> str:
        """Return `path` with each component as the file system stores it. See `DirectoryListing`."""
        existing_path, unresolved_names = path, []
        while not os.path.lexists(existing_path):
            existing_path, name = os.path.split(existing_path)
            if not name:
                raise UnreadableImageError(NOT_FOUND)
            unresolved_names.append(name)
        for name in reversed(unresolved_names):
            stored_name = self._list_directory(existing_path).resolve_name(name)
            existing_path = os.path.join(existing_path, stored_name)
        return existing_path

    def read_bytes(self, path: str) -> bytes:
        try:
            path = self.resolve_path(path)
            # Check the file type first: opening a FIFO blocks, and reading a device may never end.
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                raise UnreadableImageError(IS_DIRECTORY)
            if not stat.S_ISREG(status.st_mode):
                raise UnreadableImageError("not a regular file")
            check_file_size(status.st_size, self._max_megabytes)
            with open(path, "rb", buffering=0) as file:
                return file.readall() if status.st_size else b""
        except FileNotFoundError:
            raise UnreadableImageError("a broken link" if os.path.islink(path) else NOT_FOUND) from None
        except OSError as error:
            raise UnreadableImageError(str(error.strerror).lower()) from None

    def _list_directory(self, directory: str) -> DirectoryListing:
        with self._lock:
            if directory not in self._listings:
                try:
                    self._listings[directory] = DirectoryListing(os.listdir(directory))
                except (FileNotFoundError, NotADirectoryError):
                    raise UnreadableImageError(NOT_FOUND) from None
                except OSError as error:
                    raise UnreadableImageError(str(error.strerror).lower()) from None
            return self._listings[directory]


class FileReader:
    """Reads files by address, from any thread. No request is sent unless `allow_remote` is true."""

    def __init__(self, settings: ImageSettings, *, allow_remote: bool) -> None:
        self.local = LocalFiles(settings.max_file_megabytes)
        self.remote = RemoteFiles(settings.max_file_megabytes) if allow_remote else None

    def read_bytes(self, address: str) -> bytes:
        if not is_url(address):
            return self.local.read_bytes(address)
        if self.remote is None:
            raise UnreadableImageError(URL_NOT_ALLOWED)
        return self.remote.read_bytes(address)


def render_preview(
    manifest: Manifest,
    row: int,
    long_edge: int,
    *,
    allowed_roots: Iterable[Path | str],
    allow_remote: bool,
    cache: Path | None = None,
) -> bytes | None:
    """Return the image of `row` as a JPEG without metadata, at most `long_edge` pixels long.

    Return None if the file is unreadable, or is outside `allowed_roots` once symbolic links are resolved.
    The previews of remote objects are cached in the directory `cache`.
    """
    reader = _get_preview_reader(manifest.sha256, manifest.image_root, allow_remote)
    address = resolve_address(manifest.image_root, manifest.locations[row])
    try:
        if is_url(address):
            return _render_remote_preview(reader, address, long_edge, cache)
        real_path = Path(os.path.realpath(reader.local.resolve_path(address)))
        if not any(real_path.is_relative_to(os.path.realpath(root)) for root in allowed_roots):
            return None
        return _encode_preview(reader.read_bytes(str(real_path)), long_edge)
    except (UnreadableImageError, DatacourtError):
        return None


def _render_remote_preview(
    reader: FileReader, url: str, long_edge: int, cache_directory: Path | None
) -> bytes | None:
    version_key = reader.remote.get_version_key(url) if reader.remote else None
    if version_key is None:
        return _encode_preview(reader.read_bytes(url), long_edge)
    namespace = f"preview {long_edge} {DECODER}"
    with open_cache(cache_directory) as cache:
        jpeg = cache.get(namespace, [version_key]).get(version_key)
        if jpeg is None:
            data = reader.read_bytes(url)
            try:
                jpeg = _encode_preview(data, long_edge)
            except UnreadableImageError as error:
                if not is_cacheable(str(error)):
                    raise
                jpeg = b""  # records that the object is unreadable
            cache.put(namespace, {version_key: jpeg})
    return jpeg or None


def _encode_preview(data: bytes, long_edge: int) -> bytes:
    with use_decoder_settings():
        pixels = decode_rgb(data, long_edge)
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=_PREVIEW_JPEG_QUALITY)
    return buffer.getvalue()


@lru_cache(maxsize=2)
def _get_preview_reader(manifest_sha256: str, image_root: str, allow_remote: bool) -> FileReader:
    """Return one reader per manifest, so that the previews of a report reuse listings and connections."""
    return FileReader(ImageSettings(), allow_remote=allow_remote)
