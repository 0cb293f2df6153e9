"""The built-in models. Tests that need the published weights skip if the download fails."""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from safetensors.numpy import save_file

from pytest_datacourt.embedders.registry import MODEL_NAMES, RELEASES, download_weights, load_embedder
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.images.model import EmbeddingSettings
from tests.datasets import draw_photo

ON_CPU = EmbeddingSettings(gpu=False)

# The output of timm and transformers for `draw_rings()`, at evenly spaced indices.
REFERENCE_OUTPUT = {
    "mobilenet": [-0.363, -0.292, -0.361, 0.754, -0.079, -0.291, 0.291, 0.505, -0.0, -0.356],
    "dinov2": [-3.188, -4.52, 0.629, -0.545, -1.908, 4.987, -2.339, -2.404, 0.127, 1.446, -1.693, 4.564],
}
MIN_SIMILARITY = {"mobilenet": 0.9999, "dinov2": 0.97}


def draw_rings():
    y, x = np.mgrid[:240, :320]
    waves = [np.sin(np.hypot(x - 100 * channel, y - 90) / (6 + 5 * channel)) for channel in range(3)]
    return (127 + 120 * np.dstack(waves)).astype(np.uint8)


def compute_cosine(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.fixture(scope="module", params=MODEL_NAMES)
def model_name(request):
    try:
        download_weights(RELEASES[request.param])
    except DatacourtError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    return request.param


def test_output_matches_reference_implementation(model_name):
    [embedding] = load_embedder(model_name, ON_CPU).compute([draw_rings()])
    assert embedding.dtype == np.float16
    step = len(embedding) // len(REFERENCE_OUTPUT[model_name])
    assert compute_cosine(embedding[::step], REFERENCE_OUTPUT[model_name]) > MIN_SIMILARITY[model_name]


def test_output_is_independent_of_batch_thread_and_pickling(model_name):
    extractor = load_embedder(model_name, ON_CPU)
    images = [draw_rings(), np.zeros((1, 1, 3), np.uint8), np.asarray(draw_photo(1, (500, 9)))]
    with ThreadPoolExecutor(3) as pool:
        single_results = list(
            pool.map(pickle.loads(pickle.dumps(extractor)).compute, [[image] for image in images])
        )
    np.testing.assert_array_equal(extractor.compute(images), np.vstack(single_results))


def test_mirrored_image_is_more_similar_than_unrelated_image(model_name):
    mirrored = draw_photo(1).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    original, flipped, unrelated = load_embedder(model_name, ON_CPU).compute(
        [*map(np.asarray, (draw_photo(1), mirrored)), draw_rings()]
    )
    assert compute_cosine(original, flipped) > compute_cosine(original, unrelated) + 0.2


def test_local_copy_of_published_weights_has_same_version(model_name, tmp_path):
    shutil.copy(download_weights(RELEASES[model_name]), tmp_path)
    local_extractor = load_embedder(model_name, replace(ON_CPU, weights=str(tmp_path)))
    assert local_extractor.version == load_embedder(model_name, ON_CPU).version


def test_download_error_suggests_weights_setting(monkeypatch):
    def fail_download(*args, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.setitem(RELEASES, "mobilenet", replace(RELEASES["mobilenet"], sha256="not yet loaded"))
    extractor = load_embedder("mobilenet", ON_CPU)  # a cached run stops here, without network access
    with pytest.raises(DatacourtError, match=r"(?s)cannot download timm/.*no route.*embedding\.weights"):
        extractor.compute([draw_rings()])


def test_download_with_wrong_checksum_raises(monkeypatch, tmp_path):
    (tmp_path / "other").write_bytes(b"other")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, **options: tmp_path / "other")
    with pytest.raises(InputError, match="not the weights that facebook/dinov2-small published"):
        download_weights(RELEASES["dinov2"])


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_invalid_weights_directory_raises(model, tmp_path):
    settings, file = replace(ON_CPU, weights=str(tmp_path)), tmp_path / "model.safetensors"
    with pytest.raises(InputError, match=r"model\.safetensors: cannot be read"):
        load_embedder(model, settings)
    file.write_text("version https://git-lfs")
    with pytest.raises(InputError, match="not a safetensors file"):
        load_embedder(model, settings).compute([draw_rings()])
    save_file({"other": np.ones(3, np.float32)}, file)
    with pytest.raises(InputError, match=r"does not match the layout of .*no tensor"):
        load_embedder(model, settings).compute([draw_rings()])


def test_unknown_model_name_suggests_closest():
    with pytest.raises(DatacourtError, match="Did you mean 'dinov2'"):
        load_embedder("dino2", ON_CPU)


def test_missing_extra_is_named_in_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(DatacourtError, match=r"needs the \[models\] extra"):
        load_embedder("mobilenet", ON_CPU)


def test_runtime_is_imported_without_telemetry_and_environment_is_restored():
    script = """
import os, sys
variable = "ORT_DISABLE_TELEMETRY"
os.environ.pop(variable, None)

class ImportSpy:
    def find_spec(self, name, *rest):
        if name == "onnxruntime.capi":
            assert os.environ.get(variable) == "1"
            print("off")

sys.meta_path.insert(0, ImportSpy())
from pytest_datacourt.embedders.registry import EmbeddingSettings, load_embedder
load_embedder("dinov2", EmbeddingSettings())
print(variable in os.environ, {"onnx", "huggingface_hub", "torch"} & set(sys.modules))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["off", "False", "set()"]
