"""Resolve the `embedder` setting to a feature extractor that runs on ONNX Runtime.

Importing this module needs nothing from the [models] extra.
"""

import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from hashlib import file_digest, sha256
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from pytest_datacourt.errors import DatacourtError, InputError, require_extra, suggest_closest_name
from pytest_datacourt.images.model import IMAGENET_MEAN, IMAGENET_STD, EmbeddingSettings, Measure, Pixels

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


EMBEDDER_VERSION = "onnx-embedder-v1"
CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"

_DISABLE_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
_LOG_SEVERITY_FATAL = 4  # at lower levels, ONNX Runtime prints every error that it also raises
_RGB_CHANNELS = 3

_session_lock = threading.Lock()

GRAPH_VERSION = "graph-v1"
WEIGHTS_FILENAME = "model.safetensors"


class ModelSource(Hashable, Protocol):
    """A hashable, picklable reference to a model. Equal sources load the same model."""

    @property
    def name(self) -> str: ...

    def load_model(self, provider: str) -> bytes | Path:
        """Return the serialized model for the execution `provider`, or the path of its file."""


class OnnxFile(Struct, frozen=True):
    """The `ModelSource` of a user's .onnx file."""

    name: str
    path: Path
    sha256: str  # part of the session cache key, so that a rewritten file gets a new session

    def load_model(self, provider: str) -> Path:
        return self.path


class OnnxEmbedder(Struct, frozen=True, kw_only=True):
    """A model with its preprocessing. It holds no session, so it can be pickled."""

    source: ModelSource
    provider: str
    default_size: int  # in pixels, for an input height or width that the model leaves dynamic
    mean: tuple[float, ...]  # per channel, for pixel values in [0, 1]
    std: tuple[float, ...]

    def to_extractor(self, model_id: str) -> Measure:
        """Return a feature extractor. `model_id` enters its cache key, so it must change with the model."""
        version = f"{model_id} {self.default_size}px {self.provider} {EMBEDDER_VERSION}"
        return Measure(version, self.embed_images)

    def embed_images(self, images: Sequence[Pixels]) -> NDArray[np.float16]:
        """Return embeddings of shape (n_images, n_features) for RGB `images` of any size."""
        with _session_lock:
            session = _create_session(self.source, self.provider)
        # Batch size 1: batching gains little on a CPU, and could make a result depend on its batch.
        embeddings = np.stack([self._embed_image(session, pixels) for pixels in images])
        if not (np.abs(embeddings) <= np.finfo(np.float16).max).all():
            raise InputError("the model returned NaN or a value beyond 65,504 (float16)", self.source.name)
        return embeddings.astype(np.float16)

    def _embed_image(self, session: "InferenceSession", pixels: Pixels) -> NDArray[np.float32]:
        model_input = session.get_inputs()[0]
        is_channels_first = model_input.shape[3] != _RGB_CHANNELS
        spatial_shape = model_input.shape[2:] if is_channels_first else model_input.shape[1:3]
        height, width = (size if isinstance(size, int) else self.default_size for size in spatial_shape)
        # Resize without cropping, since a crop could remove the labeled object.
        resized = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
        channels = resized.transpose(2, 0, 1).astype(np.float32, order="C")
        mean, std = np.array([self.mean, self.std], np.float32)[..., None, None]
        batch = ((channels / 255 - mean) / std)[None]
        if not is_channels_first:
            batch = batch.transpose(0, 2, 3, 1)
        with convert_to_input_error(self.source.name, "the model cannot be run"):
            output = np.array(session.run(None, {model_input.name: batch})[0][0], np.float32, ndmin=1)
        # Global average pooling, for an output that is a feature map or a token sequence.
        if output.ndim == 3 and is_channels_first:
            output = output.transpose(1, 2, 0)
        return np.asarray(output.reshape(-1, output.shape[-1]).mean(axis=0))


def load_onnx_embedder(path: Path, settings: EmbeddingSettings) -> Measure:
    """Return a feature extractor for the user's ONNX model at `path`."""
    digest = _compute_model_sha256(path)
    embedder = OnnxEmbedder(
        source=OnnxFile(str(path), path.absolute(), digest),
        provider=select_provider(settings.gpu),
        default_size=settings.size,
        mean=tuple(settings.mean),
        std=tuple(settings.std),
    )
    return embedder.to_extractor(f"onnx sha256-{digest[:16]} mean{embedder.mean} std{embedder.std}")


def select_provider(use_gpu: bool) -> str:
    # Imported here even without `use_gpu`, so that the environment changes before worker threads start.
    onnxruntime = _import_onnxruntime()
    if use_gpu and CUDA_PROVIDER in onnxruntime.get_available_providers():
        return CUDA_PROVIDER
    return CPU_PROVIDER


def compute_file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", path) from error


@contextmanager
def convert_to_input_error(path: object, message: str) -> Iterator[None]:
    """Reraise any exception as an InputError about `path`. The model libraries share no narrower base."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{message}: {' '.join(str(error).split())}", path) from error


def _compute_model_sha256(path: Path) -> str:
    """Hash the model and its external data files, since retraining may change only those."""
    import onnx
    from onnx.external_data_helper import ExternalDataInfo, uses_external_data

    digests = [compute_file_sha256(path)]
    with convert_to_input_error(path, "not an ONNX model"):
        tensors = onnx.load(path, load_external_data=False).graph.initializer
        data_files = {ExternalDataInfo(tensor).location for tensor in tensors if uses_external_data(tensor)}
    digests += [compute_file_sha256(path.parent / name) for name in sorted(data_files)]
    return sha256("".join(digests).encode()).hexdigest()


@cache
def _import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime, which sends telemetry to Microsoft unless the variable is set during import."""
    if _DISABLE_TELEMETRY_VARIABLE in os.environ:
        return import_module("onnxruntime")
    os.environ[_DISABLE_TELEMETRY_VARIABLE] = "1"
    try:
        return import_module("onnxruntime")
    finally:
        del os.environ[_DISABLE_TELEMETRY_VARIABLE]


@lru_cache(maxsize=1)
def _create_session(source: ModelSource, provider: str) -> "InferenceSession":
    onnxruntime = _import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the callers already run one thread per core
    options.log_severity_level = _LOG_SEVERITY_FATAL
    model = source.load_model(provider)
    with convert_to_input_error(source.name, "ONNX Runtime cannot load the model"):
        session = onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)
    if provider not in session.get_providers():
        raise DatacourtError(
            f"ONNX Runtime could not start its {provider}. Set embedding.gpu to false to use the CPU."
        )
    inputs = [(model_input.type, model_input.shape) for model_input in session.get_inputs()]
    if [(dtype, len(shape)) for dtype, shape in inputs] != [("tensor(float)", 4)]:
        raise InputError(f"the model must take one float32 batch of RGB images, not {inputs}", source.name)
    return session


class Release(Struct, frozen=True, kw_only=True):
    """A pinned revision of a model on the Hugging Face Hub."""

    repository: str
    revision: str
    sha256: str  # of the weights file
    image_size: int  # edge length of the square input, in pixels


RELEASES = {
    "mobilenet": Release(
        repository="timm/mobilenetv3_large_100.ra_in1k",
        revision="96f46a1c52932f27492dff66c72378eb99b443a7",
        sha256="f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
        image_size=224,
    ),
    "dinov2": Release(
        repository="facebook/dinov2-small",
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        # Half the cost of 224. At 112, DINOv2 is worse than MobileNet on small images.
        image_size=168,
    ),
}
MODEL_NAMES = tuple(RELEASES)


class PretrainedModel(Struct, frozen=True):
    """The `ModelSource` of a built-in model."""

    name: str  # a key of RELEASES
    weights_path: Path | None  # None downloads the release
    sha256: str

    def load_model(self, provider: str) -> bytes:
        # Imported late: a run that is served by the cache needs neither safetensors nor onnx.
        from safetensors.numpy import load_file

        from pytest_datacourt.embedders.networks import build_dinov2, build_mobilenet

        release = RELEASES[self.name]
        path = self.weights_path or download_weights(release)
        with convert_to_input_error(path, "not a safetensors file"):
            weights = {key: tensor.astype(np.float32, copy=False) for key, tensor in load_file(path).items()}
        try:
            if self.name == "mobilenet":
                return build_mobilenet(weights, release.image_size)
            return build_dinov2(weights, release.image_size, quantized=provider == CPU_PROVIDER)
        except (KeyError, ValueError) as error:
            reason = f"it has no tensor {error}" if isinstance(error, KeyError) else error
            raise InputError(f"does not match the layout of {release.repository}: {reason}", path) from error


def load_embedder(name: str, settings: EmbeddingSettings) -> Measure:
    """Return a feature extractor with float16 output. `name` is in MODEL_NAMES or is an .onnx path.

    Nothing is downloaded or built until the extractor receives its first image.
    """
    if name not in MODEL_NAMES and not name.endswith(".onnx"):
        hint = suggest_closest_name(name, MODEL_NAMES)
        raise DatacourtError(f"embedder '{name}' is neither a model name nor an .onnx file. {hint}")
    require_extra("models", f"The embedder {name}", "onnx", "onnxruntime", "safetensors", "huggingface_hub")
    if name in MODEL_NAMES:
        return _load_pretrained_embedder(name, settings)
    return load_onnx_embedder(Path(name), settings)


def _load_pretrained_embedder(name: str, settings: EmbeddingSettings) -> Measure:
    release = RELEASES[name]
    if settings.weights is None:
        weights_path, digest = None, release.sha256
    else:
        weights_path = Path(settings.weights, WEIGHTS_FILENAME).absolute()
        digest = compute_file_sha256(weights_path)
    embedder = OnnxEmbedder(
        source=PretrainedModel(name, weights_path, digest),
        provider=select_provider(settings.gpu),
        default_size=release.image_size,
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
    )
    return embedder.to_extractor(f"{name} sha256-{digest[:16]} {GRAPH_VERSION}")


def download_weights(release: Release) -> Path:
    """Return the path of the verified weights. No request is made once the hub client has cached them."""
    from huggingface_hub import hf_hub_download

    try:
        path = Path(hf_hub_download(release.repository, WEIGHTS_FILENAME, revision=release.revision))
    except Exception as error:  # the client propagates the exceptions of its HTTP library
        raise DatacourtError(
            f"cannot download {release.repository} from the model hub: {' '.join(str(error).split())}\n"
            f"To work offline, set embedding.weights to a directory that contains its {WEIGHTS_FILENAME}."
        ) from error
    if compute_file_sha256(path) != release.sha256:
        raise InputError(f"not the weights that {release.repository} published; delete it and retry", path)
    return path
