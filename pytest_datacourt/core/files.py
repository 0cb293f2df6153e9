"""Path formatting, atomic writes and locked updates."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from pytest_datacourt.errors import DatacourtError

_LOCK_TIMEOUT_SECONDS = 600
_UPDATE_ATTEMPTS = 5


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Return the normalized absolute path. `~` is expanded, and symbolic links are not resolved."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def format_path(path: Path) -> str:
    """Format `path` for a message: with forward slashes, and relative if it is in the working directory."""
    path, working_directory = Path(os.path.normpath(path.absolute())), Path.cwd()
    if path.is_relative_to(working_directory):
        path = path.relative_to(working_directory)
    return path.as_posix()


def write_atomic(path: Path, content: str | bytes, *, durable: bool = False) -> None:
    """Replace the file atomically, and keep its permissions. On any failure the old content stays.

    With `durable`, the content has reached the disk on return.
    """
    with _write_temporary_file(path, content, durable=durable) as (temporary_path, target_path):
        temporary_path.replace(target_path)


def update_file(path: Path, transform: Callable[[bytes | None], str | bytes]) -> bool:
    """Replace the file's content with `transform(content)`, under a lock. Return whether it changed.

    `content` is None if the file does not exist. Other programs do not take the lock, so the file is
    compared again just before it is replaced, and `transform` is called again if it differs.
    """
    with lock_path(path):
        for _ in range(_UPDATE_ATTEMPTS):
            old_content = _read_if_exists(path)
            new_content = _encode_content(transform(old_content))
            if new_content == old_content:
                return False
            with _write_temporary_file(path, new_content, durable=True) as (temporary_path, target_path):
                if _read_if_exists(path) == old_content:
                    temporary_path.replace(target_path)
                    return True
    raise DatacourtError(f"cannot write {path}: another process keeps modifying it")


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an inter-process lock for `path`. It is not reentrant, and a killed process releases it."""
    from filelock import FileLock, Timeout  # imports asyncio, which a read-only run does not need

    # The lock file is in the temporary directory, so that none is left in the user's tree. Its name
    # depends on the user, who may have no permission to open another user's lock file.
    key = os.fsencode(os.path.normcase(f"{os.path.expanduser('~')}:{path.resolve()}"))  # noqa: PTH111
    lock = FileLock(Path(tempfile.gettempdir(), f"datacourt-{sha256(key).hexdigest()[:32]}.lock"))
    try:
        lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except Timeout as error:
        raise DatacourtError(
            f"cannot write {path}: another process has held its lock for {_LOCK_TIMEOUT_SECONDS} seconds"
        ) from error
    except OSError as error:
        raise DatacourtError(f"cannot create the lock file {lock.lock_file}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def _encode_content(content: str | bytes) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def _read_if_exists(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DatacourtError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def _write_temporary_file(path: Path, content: str | bytes, *, durable: bool) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary file that holds `content`, and the resolved `path` that it is to replace."""
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{target_path.name}.{os.urandom(4).hex()}.partial")
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                _copy_permissions(target_path, temporary_path)
                file.write(_encode_content(content))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            yield temporary_path, target_path
            if durable:
                _sync_directory(target_path.parent)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise DatacourtError(f"cannot write {path}: {error.strerror}") from error


def _copy_permissions(source_path: Path, destination_path: Path) -> None:
    """Copy the group, owner, mode and access control list, as far as the process and file system allow."""
    if not source_path.is_file():
        return
    if sys.platform != "win32":
        with suppress(OSError):
            status = source_path.stat()
            os.chown(destination_path, -1, status.st_gid)
            os.chown(destination_path, status.st_uid, -1)
    with suppress(OSError):
        shutil.copystat(source_path, destination_path)
        os.utime(destination_path)


def _sync_directory(directory: Path) -> None:
    # Windows and some network file systems cannot sync a directory. The rename has already succeeded.
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
