"""Read objects from S3, web servers and other fsspec file systems, with retries."""

import atexit
import os
import re
import threading
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from http import HTTPStatus
from tempfile import TemporaryFile
from typing import IO, Any

from msgspec import Struct

from pytest_datacourt.errors import DatacourtError, require_extra
from pytest_datacourt.images.raster import IS_DIRECTORY, NOT_FOUND, UnreadableImageError, check_file_size
from pytest_datacourt.manifest.model import IMAGE_SUFFIXES

MAX_CONCURRENT_REQUESTS = 16
_MAX_SPOOL_BYTES = 2 * 2**30
_MIN_OBJECTS_FOR_LISTING = 8  # for fewer objects of one directory, one request per object is used
_WEB_PROTOCOLS = ("http", "https")  # these have no listings, so a URL must match exactly
# Fields that change whenever an object does. Modification times do not: they are coarse and can be set.
_VERSION_FIELDS = ("ETag", "etag", "blob_id")
_RETRY_DELAYS = (0.5, 1, 2, 4)  # seconds
_MAX_RETRY_AFTER = 30  # seconds of a server's Retry-After header that are honored
_SOCKET_TIMEOUT = 20  # seconds to connect to a web server, and between two reads from it
_NOT_FOUND_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
_DENIED_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)


class StorageError(DatacourtError):
    """A store failed. This says nothing about the files in it, so the run stops."""


class DirectoryListing:
    """The names in a remote or local directory, matched in any Unicode form and without an image suffix."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names_by_key: dict[str, list[str]] = {}
        for name in names:
            normalized = unicodedata.normalize("NFC", name)
            stem, dot, suffix = normalized.rpartition(".")
            self._names_by_key.setdefault(normalized, []).append(name)
            if dot + suffix.lower() in IMAGE_SUFFIXES:
                self._names_by_key.setdefault(stem, []).append(name)

    def resolve_name(self, name: str) -> str:
        """Return the stored name that `name` matches. Raise `UnreadableImageError` for none or several."""
        matches = sorted(self._names_by_key.get(unicodedata.normalize("NFC", name), ()))
        if name in matches:
            return name
        if len(matches) > 1:
            raise UnreadableImageError(f"could be {matches[0]} or {matches[1]}")
        if not matches:
            raise UnreadableImageError(NOT_FOUND)
        return matches[0]


class Spool:
    """Keeps downloaded objects in a temporary file until the process exits, to avoid a second download.

    They are not put in the cache, which CI services expose more widely than a private bucket. Once the
    spool or the disk is full, `put` does nothing.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._extents: dict[str, tuple[int, int]] = {}  # offset and length in bytes, by key
        self._lock = threading.Lock()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if self._file is None or key not in self._extents:
                return None
            offset, length = self._extents[key]
            self._file.seek(offset)
            return self._file.read(length)

    def put(self, key: str, data: bytes) -> None:
        with self._lock, suppress(OSError):
            if self._file is None:
                self._file = TemporaryFile(buffering=0)  # noqa: SIM115
                atexit.register(self._file.close)
            offset = self._file.seek(0, os.SEEK_END)
            if offset + len(data) <= _MAX_SPOOL_BYTES and self._file.write(data) == len(data):
                self._extents[key] = offset, len(data)


# Keyed by object version, so the audit, its base and its report share it and never read a stale object.
_spool = Spool()


class _ObjectInfo(Struct, frozen=True, gc=False):
    path: str
    is_directory: bool
    size: int  # bytes
    version: str  # "" if the store reports none


class _RemoteDirectory(Struct, frozen=True):
    objects: dict[str, _ObjectInfo]  # by name
    listing: DirectoryListing


class RemoteFiles:
    """A missing or forbidden object is unreadable. Any other failure raises `StorageError`, after retries."""

    def __init__(self, max_megabytes: int) -> None:
        self._max_megabytes = max_megabytes
        self._filesystems: dict[str, Any] = {}  # by protocol
        self._directories: dict[str, _RemoteDirectory | None] = {}  # by URL; None if it cannot be listed
        self._objects: dict[str, _ObjectInfo] = {}  # by URL
        self._lock = threading.RLock()

    def read_bytes(self, url: str) -> bytes:
        info = self._get_info(url)
        if info.is_directory:
            raise UnreadableImageError(IS_DIRECTORY)
        check_file_size(info.size, self._max_megabytes)
        version_key = self.get_version_key(url)
        spooled = _spool.get(version_key) if version_key else None
        if spooled:
            return spooled
        data: bytes = self._send_request(url, lambda filesystem: _download_object(filesystem, info))
        if version_key:
            _spool.put(version_key, data)
        return data

    def get_version_key(self, url: str) -> str | None:
        """Return a key that changes whenever the object's content does, or None if the store has none."""
        try:
            info = self._get_info(url)
        except UnreadableImageError:
            return None
        # Hashed, since a URL may contain a signature.
        return sha256(repr((url, info)).encode()).hexdigest() if info.version else None

    def fetch_version_keys(self, urls: Sequence[str]) -> dict[str, str]:
        """Return the version key by URL, for those `urls` that have one."""
        for directory_url, object_count in Counter(url.rpartition("/")[0] for url in urls).items():
            if object_count >= _MIN_OBJECTS_FOR_LISTING:
                self._list_directory(directory_url)
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            keys = pool.map(self.get_version_key, urls)
            return {url: key for url, key in zip(urls, keys, strict=True) if key}

    def _get_info(self, url: str) -> _ObjectInfo:
        if url not in self._objects:
            self._objects[url] = self._fetch_info(url)
        return self._objects[url]

    def _fetch_info(self, url: str) -> _ObjectInfo:
        directory_url, _, name = url.rpartition("/")
        directory = self._directories.get(directory_url)
        if directory is None:
            try:
                return _parse_info(url, self._send_request(url, lambda filesystem: filesystem.info(url)))
            except UnreadableImageError:
                directory = self._list_directory(directory_url)
                if directory is None:
                    raise
        return directory.objects[directory.listing.resolve_name(name)]

    def _list_directory(self, url: str) -> _RemoteDirectory | None:
        with self._lock:
            if url not in self._directories:
                self._directories[url] = self._fetch_directory(url)
            return self._directories[url]

    def _fetch_directory(self, url: str) -> _RemoteDirectory | None:
        if _get_protocol(url) in _WEB_PROTOCOLS:
            return None
        try:
            entries = self._send_request(url, lambda filesystem: filesystem.ls(url, detail=True))
        except UnreadableImageError:  # permission to read objects does not imply permission to list them
            return None
        objects = {entry["name"].rpartition("/")[2]: _parse_info(url, entry) for entry in entries}
        return _RemoteDirectory(objects, DirectoryListing(objects))

    def _send_request(self, url: str, request: Callable[[Any], Any]) -> Any:
        """Call `request` with the fsspec file system of `url`."""
        protocol = _get_protocol(url)
        if protocol not in self._filesystems:
            with self._lock:
                if protocol not in self._filesystems:
                    self._filesystems[protocol] = _open_filesystem(protocol)
        return _call_with_retries(url, lambda: request(self._filesystems[protocol]))


def _get_protocol(url: str) -> str:
    return url.partition("://")[0].lower()


def _open_filesystem(protocol: str) -> Any:
    if protocol in ("s3", "s3a"):
        require_extra("s3", "Reading images from S3", "s3fs")
    require_extra("remote", "Reading images from URLs", "fsspec")
    import fsspec

    try:
        options = {}
        if protocol in _WEB_PROTOCOLS:
            from aiohttp import ClientTimeout

            options["timeout"] = ClientTimeout(sock_connect=_SOCKET_TIMEOUT, sock_read=_SOCKET_TIMEOUT)
        # A new instance, since one that the host process has used may have cached stale listings.
        filesystem = fsspec.filesystem(protocol, skip_instance_cache=True, **options)
    except Exception as error:  # each store's client has its own error types
        raise StorageError(f"cannot read {protocol}://: {error}") from error
    if getattr(filesystem, "local_file", False):
        raise UnreadableImageError("a URL of a local file; give its path instead")
    return filesystem


def _parse_info(url: str, entry: dict[str, Any]) -> _ObjectInfo:
    """Convert an `entry` from fsspec's `info` or `ls`."""
    version = next((str(entry[field]) for field in _VERSION_FIELDS if entry.get(field)), "")
    created = entry.get("created")
    if _get_protocol(url) == "memory" and created:  # each write creates a new object
        version = str(created if isinstance(created, float) else created.timestamp())
    return _ObjectInfo(entry["name"], entry["type"] == "directory", entry.get("size") or 0, version)


def _download_object(filesystem: Any, info: _ObjectInfo) -> bytes:
    data: bytes = filesystem.cat_file(info.path)
    if len(data) < info.size:  # a response without Content-Length ends wherever its connection does
        raise ConnectionError(f"received {len(data):,} of {info.size:,} bytes")
    return data


def _call_with_retries(url: str, request: Callable[[], Any]) -> Any:
    delays = iter(_RETRY_DELAYS)
    while True:
        try:
            return request()
        except Exception as error:  # each store's client has its own error types
            # fsspec's HTTP store reports every failed lookup as FileNotFoundError, with the cause attached.
            is_wrapped = isinstance(error, FileNotFoundError) and _get_protocol(url) in _WEB_PROTOCOLS
            cause = (error.__cause__ or error) if is_wrapped else error
            status = getattr(cause, "status", None)
            if isinstance(cause, FileNotFoundError) or status in _NOT_FOUND_STATUSES:
                raise UnreadableImageError(NOT_FOUND) from None
            if isinstance(cause, PermissionError) or status in _DENIED_STATUSES:
                raise UnreadableImageError("permission denied") from None
            if not _is_transient(cause, status):
                raise StorageError(_describe_failure(url, cause, status)) from error
            delay = next(delays, None)
            if delay is None:
                raise StorageError(
                    f"{_describe_failure(url, cause, status)}, after {len(_RETRY_DELAYS) + 1} attempts. "
                    "Run again when the store responds."
                ) from error
            time.sleep(max(delay, _parse_retry_after(cause)))


def _parse_retry_after(error: BaseException) -> int:
    """Return the seconds in the response's Retry-After header, up to `_MAX_RETRY_AFTER`, or 0."""
    headers = getattr(error, "headers", None) or {}
    retry_after = headers.get("Retry-After", "")
    return min(int(retry_after), _MAX_RETRY_AFTER) if retry_after.isdecimal() else 0


def _is_transient(error: BaseException, status: object) -> bool:
    if isinstance(status, int) and status >= HTTPStatus.BAD_REQUEST:
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT_CLIENT_STATUSES
    return not isinstance(error, ValueError | MemoryError)  # ValueError: an invalid URL or certificate


def _describe_failure(url: str, error: BaseException, status: object) -> str:
    """Return an error message without query strings, which may contain a signature."""
    message = re.sub(r"\?\S+", "", str(error)) or type(error).__name__
    detail = f"HTTP {status}" if status else message
    return f"cannot read {url.partition('?')[0]}: {detail}"
