"""The features of each distinct file content, loaded from the cache or computed from one decode."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.decode import DECODER, decode_image
from pytest_datacourt.images.model import ImageInfo, Measure
from pytest_datacourt.images.raster import UNDECODABLE, UnreadableImageError

DecodeResult = ImageInfo | str  # the metadata of an image, or the reason why the content is unreadable
# The results by digest, and for each measure an array with one entry per readable image, in the same order.
# The list is empty if no image is readable.
BatchResult = tuple[dict[str, DecodeResult], list[NDArray[Any]]]
MeasureContents = Callable[[Mapping[str, bytes], Sequence[Measure]], BatchResult]
_EntriesByVersion = dict[str, dict[str, bytes]]  # by measure version, then by digest

_RESULT_NAMESPACE = f"outcome {DECODER}"
_TEMPLATE_NAMESPACE = "array template"
_LOAD_BATCH_SIZE = 256

_deserialize_result: Callable[[bytes], DecodeResult] = msgpack.Decoder(DecodeResult).decode


def measure_contents(contents: Mapping[str, bytes], measures: Sequence[Measure]) -> BatchResult:
    """Decode `contents`, which maps SHA-256 digests to file contents, and apply `measures` to the batch."""
    results: dict[str, DecodeResult] = {}
    images = []
    for digest, data in contents.items():
        try:
            decoded = decode_image(data, digest)
        except UnreadableImageError as error:
            results[digest] = str(error)
        else:
            results[digest] = decoded.info
            images.append(decoded.pixels)
    if not images:
        return results, []
    return results, [measure.compute(images) for measure in measures]


def is_cacheable(result: DecodeResult) -> bool:
    """Return False for a decoder failure, which installing a codec or plugin may remove."""
    return isinstance(result, ImageInfo) or not result.startswith(UNDECODABLE)


class FeatureStore:
    """Collects features from several threads into one preallocated array per measure.

    Call `add_cached` first, then `add_contents` from any thread, then `finalize_arrays` once.
    `capacity` is an upper bound on the number of images.
    """

    def __init__(self, measures: Sequence[Measure], cache: Cache, capacity: int) -> None:
        self.results: dict[str, DecodeResult] = {}
        self.decoded_count = 0
        self._measures = {measure.version: measure for measure in measures}
        self._cache = cache
        self._lock = threading.Lock()
        self._claimed_digests: set[str] = set()
        # The arrays are filled from index 0 in order of arrival. Pages never written use no memory.
        self._index_by_digest: dict[str, int] = {}
        self._arrays: dict[str, NDArray[Any]] = {}
        for version, measure in self._measures.items():
            template = _load_array_template(measure, cache)
            self._arrays[version] = np.empty((capacity, *template.shape[1:]), template.dtype)

    def add_cached(self, digests: Collection[str]) -> set[str]:
        """Add the contents whose features are all cached, and return their digests."""
        sorted_digests = sorted(digests)
        for start in range(0, len(sorted_digests), _LOAD_BATCH_SIZE):
            self._load_cached(sorted_digests[start : start + _LOAD_BATCH_SIZE])
        self._claimed_digests.update(self.results)
        return set(self.results)

    def add_contents(self, contents: Mapping[str, bytes], measure_batch: MeasureContents) -> None:
        """Add file `contents`, keyed by digest, except those that another call has claimed."""
        with self._lock:
            new_digests = [digest for digest in contents if digest not in self._claimed_digests]
            self._claimed_digests.update(new_digests)
        uncached, entries = self._load_cached(new_digests)
        if not uncached:
            return
        measures = [
            measure for version, measure in self._measures.items() if uncached - entries[version].keys()
        ]
        uncached_contents = {digest: contents[digest] for digest in new_digests if digest in uncached}
        results, arrays = measure_batch(uncached_contents, measures)
        if readable := _select_readable_digests(results):
            for measure, features in zip(measures, arrays, strict=True):
                entries[measure.version] = self._serialize_features(measure.version, readable, features)
                self._cache.put(_format_namespace(measure.version), entries[measure.version])
        self._cache.put(
            _RESULT_NAMESPACE,
            {digest: msgpack.encode(result) for digest, result in results.items() if is_cacheable(result)},
        )
        self._append_entries(results, entries)
        with self._lock:
            self.decoded_count += len(results)

    def finalize_arrays(self, digests: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Sort the arrays in place by `digests`, which lists every image, and return them by version."""
        source_indices = [self._index_by_digest[digest] for digest in digests]
        for array in self._arrays.values():
            _permute_rows(_as_byte_rows(array), source_indices)
        return {version: array[: len(digests)] for version, array in self._arrays.items()}

    def _load_cached(self, digests: Sequence[str]) -> tuple[set[str], _EntriesByVersion]:
        """Append the fully cached contents. Return the other digests, and all cached entries."""
        serialized_results = self._cache.get(_RESULT_NAMESPACE, digests)
        results = {digest: _deserialize_result(value) for digest, value in serialized_results.items()}
        readable = _select_readable_digests(results)
        entries = {
            version: self._cache.get(_format_namespace(version), readable) for version in self._measures
        }
        for version, entry_by_digest in entries.items():
            entry_size = self._arrays[version][:1].nbytes
            for digest in readable:
                if len(entry_by_digest.get(digest, b"")) != entry_size:
                    entry_by_digest.pop(digest, None)
                    results.pop(digest, None)
        self._append_entries(results, entries)
        return set(digests) - results.keys(), entries

    def _append_entries(self, results: Mapping[str, DecodeResult], entries: _EntriesByVersion) -> None:
        readable = _select_readable_digests(results)
        with self._lock:
            self.results.update(results)
            start = len(self._index_by_digest)
            self._index_by_digest.update({digest: index for index, digest in enumerate(readable, start)})
        for version, array in self._arrays.items():
            rows = _as_byte_rows(array[start : start + len(readable)])
            data = b"".join(entries[version][digest] for digest in readable)
            rows[:] = np.frombuffer(data, np.uint8).reshape(rows.shape)

    def _serialize_features(
        self, version: str, digests: Sequence[str], features: NDArray[Any]
    ) -> dict[str, bytes]:
        array = self._arrays[version]
        expected_shape = (len(digests), *array.shape[1:])
        if (features.shape, features.dtype) != (expected_shape, array.dtype):
            raise DatacourtError(
                f"measure {version} returned dtype {features.dtype} and shape {features.shape}, expected "
                f"{array.dtype} and {expected_shape}. `compute` must return the same dtype and shape for "
                "every image, and `version` must change when they do."
            )
        rows = _as_byte_rows(np.ascontiguousarray(features))
        return {digest: row.tobytes() for digest, row in zip(digests, rows, strict=True)}


def _select_readable_digests(results: Mapping[str, DecodeResult]) -> list[str]:
    return [digest for digest, result in results.items() if isinstance(result, ImageInfo)]


def _format_namespace(measure_version: str) -> str:
    return f"{measure_version} {DECODER}"


def _load_array_template(measure: Measure, cache: Cache) -> NDArray[Any]:
    """Return an array of length 0 with the dtype and entry shape of `measure`.

    It is cached, so that a warm run does not call `measure.compute`, which may load a model.
    """
    template: NDArray[Any]
    if cached := cache.get(_TEMPLATE_NAMESPACE, [measure.version]):
        template = np.load(BytesIO(cached[measure.version]), allow_pickle=False)
    else:
        gray_image = np.full((64, 64, 3), 128, np.uint8)
        template = measure.compute([gray_image])[:0]
        buffer = BytesIO()
        np.save(buffer, template, allow_pickle=False)
        cache.put(_TEMPLATE_NAMESPACE, {measure.version: buffer.getvalue()})
    return template


def _as_byte_rows(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Return a view of `array` with shape (entry_count, bytes_per_entry)."""
    return array.reshape(-1).view(np.uint8).reshape(len(array), array[:1].nbytes)


def _permute_rows(rows: NDArray[np.uint8], source_indices: Sequence[int]) -> None:
    """Compute `rows[:] = rows[source_indices]` in place, by following the cycles of the permutation."""
    is_visited = bytearray(len(source_indices))
    for start in range(len(source_indices)):
        if is_visited[start]:
            continue
        first_row = rows[start].copy()
        target, source = start, source_indices[start]
        while source != start:
            rows[target] = rows[source]
            is_visited[source] = True
            target, source = source, source_indices[source]
        rows[target] = first_row
