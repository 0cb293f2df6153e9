"""Extract features from a manifest's files. Each file is hashed, and each content decoded at most once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from itertools import islice
from os import scandir
from pathlib import Path
from typing import Any

from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.dask import connect_cluster
from pytest_datacourt.images.decode import use_decoder_settings
from pytest_datacourt.images.features import BatchResult, FeatureStore, MeasureContents, measure_contents
from pytest_datacourt.images.formats import LFS_POINTER
from pytest_datacourt.images.model import (
    NO_IMAGE,
    ImageIndex,
    ImageInfo,
    ImageSettings,
    Measure,
    UnreadableRow,
)
from pytest_datacourt.images.raster import MEBIBYTE, NOT_FOUND, UnreadableImageError
from pytest_datacourt.images.remote import MAX_CONCURRENT_REQUESTS
from pytest_datacourt.images.storage import URL_NOT_ALLOWED, FileReader, LocalFiles, resolve_address
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.manifest.paths import is_relative, is_url

ProgressCallback = Callable[[int, int], None]  # receives the finished and the total file count

_MAX_BATCH_FILES = 32
_MAX_BATCH_BYTES = 8 * MEBIBYTE
_MIN_BATCHES_PER_THREAD = 4  # balances the load on a small dataset
_DIGEST_NAMESPACE = "object digest"  # maps the version key of a remote object to its SHA-256
_ROOT_SAMPLE_SIZE = 5  # missing files that are looked up in each candidate for image_root
_MAX_ROOT_CANDIDATES = 200


class Extraction(Struct, frozen=True, kw_only=True):
    inventory: ImageIndex
    arrays: Mapping[str, NDArray[Any]]  # by measure version
    read_file: Callable[[int], bytes]  # reads the file of an image again, by image index

    def get_features(self, measure: Measure) -> NDArray[Any]:
        """Return the features of `measure`, with one entry per image of `inventory`."""
        return self.arrays[measure.version]


def extract_features(
    manifest: Manifest,
    measures: Sequence[Measure],
    cache: Cache,
    settings: ImageSettings,
    *,
    workers: int,
    allow_remote: bool = False,
    progress: ProgressCallback | None = None,
) -> Extraction:
    """Apply `measures` to every image of `manifest`. `progress` is called in the calling thread."""
    addresses = [resolve_address(manifest.image_root, location) for location in manifest.locations]
    reader = FileReader(settings, allow_remote=allow_remote)
    with use_decoder_settings():
        loader = _DatasetLoader(list(dict.fromkeys(addresses)), reader, measures, cache)
        loader.load_files(settings.cluster, workers, progress or (lambda done, total: None))

    results, digest_by_address = loader.store.results, loader.digest_by_address
    images = tuple(result for _, result in sorted(results.items()) if isinstance(result, ImageInfo))
    index_by_digest = {image.sha256: index for index, image in enumerate(images)}
    image_by_row = tuple(
        index_by_digest.get(digest_by_address.get(address, ""), NO_IMAGE) for address in addresses
    )
    unreadable = tuple(
        UnreadableRow(rows=(row,), reason=loader.get_error(address))
        for row, address in enumerate(addresses)
        if image_by_row[row] == NO_IMAGE
    )
    address_by_digest = {digest: address for address, digest in digest_by_address.items()}

    def read_file(image_index: int) -> bytes:
        digest = images[image_index].sha256
        return _read_unchanged_file(address_by_digest[digest], digest, reader)

    return Extraction(
        inventory=ImageIndex(
            pictures=images,
            image_by_row=image_by_row,
            unreadable=unreadable,
            decoded_count=loader.store.decoded_count,
            diagnosis=_explain_unreadable_files(manifest, unreadable, reader.local),
        ),
        arrays=loader.store.finalize_arrays(list(index_by_digest)),
        read_file=read_file,
    )


class _DatasetLoader:
    """Maps each address to a digest or a read error, and adds each file's content to a `FeatureStore`."""

    def __init__(
        self, addresses: Sequence[str], reader: FileReader, measures: Sequence[Measure], cache: Cache
    ) -> None:
        self._addresses = addresses
        self._reader = reader
        self._cache = cache
        self._read_errors: dict[str, str] = {}
        self._version_keys: dict[str, str] = {}
        if reader.remote:
            self._version_keys = reader.remote.fetch_version_keys(list(filter(is_url, addresses)))
        self.store = FeatureStore(measures, cache, capacity=len(addresses))

        # A remote object that is unchanged, and whose features are all cached, is not downloaded.
        cached_digests = cache.get(_DIGEST_NAMESPACE, self._version_keys.values())
        digest_by_key = {key: digest.hex() for key, digest in cached_digests.items()}
        loaded_digests = self.store.add_cached(set(digest_by_key.values()))
        self.digest_by_address = {
            url: digest_by_key[key]
            for url, key in self._version_keys.items()
            if digest_by_key.get(key) in loaded_digests
        }

    def load_files(self, cluster: str | None, workers: int, progress: ProgressCallback) -> None:
        pending = [address for address in self._addresses if address not in self.digest_by_address]
        with ExitStack() as stack:
            backend = connect_cluster(cluster) if cluster else _use_local_workers(workers)
            measure_batch, thread_count = stack.enter_context(backend)
            if any(map(is_url, pending)):
                thread_count = max(thread_count, MAX_CONCURRENT_REQUESTS)
            pool = ThreadPoolExecutor(thread_count)
            # On Ctrl-C, the running batches finish and are cached, and the others are canceled.
            stack.callback(pool.shutdown, cancel_futures=True)
            batch_size = max(
                1, min(_MAX_BATCH_FILES, len(pending) // (_MIN_BATCHES_PER_THREAD * thread_count))
            )
            batches = [pending[start : start + batch_size] for start in range(0, len(pending), batch_size)]
            finished_count = len(self.digest_by_address)
            progress(finished_count, len(self._addresses))
            for file_count in pool.map(lambda batch: self._load_batch(batch, measure_batch), batches):
                finished_count += file_count
                progress(finished_count, len(self._addresses))

    def get_error(self, address: str) -> str:
        """Return the reason why the file at `address` could not be read or decoded."""
        return self._read_errors.get(address) or str(self.store.results[self.digest_by_address[address]])

    def _load_batch(self, addresses: Sequence[str], measure_batch: MeasureContents) -> int:
        contents: dict[str, bytes] = {}
        digest_by_key = {}
        for address in addresses:
            try:
                data = self._reader.read_bytes(address)
            except UnreadableImageError as error:
                self._read_errors[address] = str(error)
                continue
            digest = sha256(data).hexdigest()
            self.digest_by_address[address] = digest
            contents[digest] = data
            if address in self._version_keys:
                digest_by_key[self._version_keys[address]] = bytes.fromhex(digest)
            if sum(map(len, contents.values())) > _MAX_BATCH_BYTES:
                self.store.add_contents(contents, measure_batch)
                contents = {}
        self.store.add_contents(contents, measure_batch)
        self._cache.put(_DIGEST_NAMESPACE, digest_by_key)
        return len(addresses)


@contextmanager
def _use_local_workers(workers: int) -> Iterator[tuple[MeasureContents, int]]:
    """The in-process counterpart of `connect_cluster`. More threads may download, but `workers` decode."""
    semaphore = threading.Semaphore(workers)

    def measure_locally(contents: Mapping[str, bytes], measures: Sequence[Measure]) -> BatchResult:
        with semaphore:
            return measure_contents(contents, measures)

    yield measure_locally, workers


def _read_unchanged_file(address: str, expected_digest: str, reader: FileReader) -> bytes:
    try:
        data = reader.read_bytes(address)
    except UnreadableImageError:
        data = b""
    if sha256(data).hexdigest() != expected_digest:
        raise DatacourtError(f"{address} changed during the audit. Run it again.")
    return data


def _explain_unreadable_files(
    manifest: Manifest, unreadable: Sequence[UnreadableRow], files: LocalFiles
) -> str | None:
    """Return the common cause of the `unreadable` files and its fix, if there is a known one."""
    counts = Counter(finding.reason for finding in unreadable)
    if pointer_count := counts[LFS_POINTER]:
        return (
            f"{pointer_count:,} of {len(manifest):,} image files are Git LFS pointers. "
            "Run `git lfs pull`; in GitHub Actions, check out with `lfs: true`."
        )
    if url_count := counts[URL_NOT_ALLOWED]:
        return (
            f"{url_count:,} of {len(manifest):,} images are URLs, which were not fetched. "
            "To fetch them, set `allow_remote: true` in the settings file."
        )
    if counts[NOT_FOUND] > len(manifest) / 2:
        missing_rows = (finding.rows[0] for finding in unreadable if finding.reason == NOT_FOUND)
        return _suggest_image_root(manifest, sorted(manifest.locations[row] for row in missing_rows), files)
    return None


def _suggest_image_root(manifest: Manifest, missing_locations: Sequence[str], files: LocalFiles) -> str:
    root, example = manifest.image_root, missing_locations[0]
    problem = (
        f"{len(missing_locations):,} of {len(manifest):,} image files were not found, "
        f"such as {resolve_address(root, example)}."
    )
    if not is_relative(example) and not is_url(example):
        return f"{problem} Paths that are relative to the manifest's directory work on any machine."
    if not is_url(root):
        sample = missing_locations[:: max(1, len(missing_locations) // _ROOT_SAMPLE_SIZE)]
        for directory in islice(_iter_root_candidates(Path(root)), _MAX_ROOT_CANDIDATES):
            if sum(_contains_file(directory, location, files) for location in sample) > len(sample) / 2:
                return f"{problem} They are in {format_path(directory)}: set `image_root` to that directory."
    return f"{problem} Set `image_root` to the directory that the manifest's paths are relative to."


def _iter_root_candidates(root: Path) -> Iterator[Path]:
    """Yield the directories that may be the intended `image_root`, the most likely first."""
    yield from root.parents[:2]
    yield Path.cwd()
    children = _list_subdirectories(root)
    yield from children
    yield from _list_subdirectories(root.parent)
    for child in children:
        yield from _list_subdirectories(child)


def _list_subdirectories(directory: Path) -> list[Path]:
    with suppress(OSError, ValueError), scandir(directory) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    return []


def _contains_file(directory: Path, location: str, files: LocalFiles) -> bool:
    try:
        files.resolve_path(resolve_address(str(directory), location))
    except UnreadableImageError:
        return False
    return True
