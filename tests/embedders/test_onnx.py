import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from pytest_datacourt.embedders.registry import load_embedder
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.images.model import EmbeddingSettings

IDENTITY_NORMALIZATION = EmbeddingSettings(gpu=False, mean=(0, 0, 0), std=(1, 1, 1))
ORANGE_IMAGE = np.full((30, 50, 3), (255, 102, 0), np.uint8)


def parse_model(graph):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> custom {graph}')


@pytest.fixture
def embed_with_model(tmp_path):
    """A function that embeds two orange images with a model in ONNX text syntax."""

    def compute_embeddings(graph, settings=IDENTITY_NORMALIZATION):
        onnx.save(parse_model(graph), tmp_path / "custom.onnx")
        return load_embedder(str(tmp_path / "custom.onnx"), settings).compute([ORANGE_IMAGE, ORANGE_IMAGE])

    return compute_embeddings


@pytest.mark.parametrize("shape", ["1,3,8,12", "n,3,h,w", "1,8,12,3", "n,h,w,3"])
def test_feature_map_is_average_pooled_in_both_layouts(embed_with_model, shape):
    embeddings = embed_with_model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}")
    np.testing.assert_allclose(embeddings, [[1, 0.4, 0]] * 2, atol=1e-3)


def test_input_is_normalized_with_mean_and_std_settings(embed_with_model):
    settings = EmbeddingSettings(gpu=False, mean=(0.5, 0.2, 1), std=(0.25, 0.1, 2))
    embeddings = embed_with_model("(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Identity(x) }", settings)
    np.testing.assert_allclose(embeddings[0], [2, 2, -0.5], atol=1e-3)


@pytest.mark.parametrize(("shape", "feature_count"), [("1,3,8,12", 3 * 8 * 12), ("n,3,h,w", 3 * 16 * 16)])
def test_input_size_comes_from_model_or_size_setting(embed_with_model, shape, feature_count):
    graph = f"(float[{shape}] x) => (float[n,d] y) {{ y = Flatten(x) }}"
    assert embed_with_model(graph, EmbeddingSettings(gpu=False, size=16)).shape == (2, feature_count)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[1,5] x) => (float[1,5] y) { y = Identity(x) }", "one float32 batch of RGB images"),
        ("(uint8[1,3,8,8] x) => (uint8[1,d] y) { y = Flatten(x) }", "one float32 batch of RGB images"),
        ("(float[1,1,8,8] x) => (float[1,d] y) { y = Flatten(x) }", "cannot be run"),
        ("(float[1,3,8,8] x) => (float[1,d] y) { y = Unheard(x) }", "cannot load"),
        ("(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Div(x, x) }", "NaN"),
    ],
)
def test_invalid_model_raises_input_error(embed_with_model, graph, message):
    with pytest.raises(InputError, match=rf"custom\.onnx: .*{message}"):
        embed_with_model(graph)


def test_missing_or_non_onnx_file_raises_input_error(tmp_path):
    path = tmp_path / "custom.onnx"
    with pytest.raises(InputError, match="cannot be read"):
        load_embedder(str(path), IDENTITY_NORMALIZATION)
    path.write_text("version https://git-lfs")
    with pytest.raises(InputError, match="not an ONNX model"):
        load_embedder(str(path), IDENTITY_NORMALIZATION)


def test_changed_external_data_changes_extractor_version(tmp_path):
    model = parse_model("(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Mul(x, gain) }")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((3, 8, 8), np.float32), "gain"))
    path = tmp_path / "custom.onnx"
    onnx.save(model, path, save_as_external_data=True, location="custom.data", size_threshold=0)
    before = load_embedder(str(path), IDENTITY_NORMALIZATION)
    (tmp_path / "custom.data").write_bytes(np.full((3, 8, 8), 2, np.float32).tobytes())
    after = load_embedder(str(path), IDENTITY_NORMALIZATION)
    assert after.version != before.version
    assert after.compute([ORANGE_IMAGE])[0, 0] == 2


def test_cuda_provider_that_fails_to_start_raises(embed_with_model, monkeypatch):
    class SessionOnCpu:
        def __init__(self, *args, **options): ...

        def get_providers(self):
            return ["CPUExecutionProvider"]

    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("onnxruntime.InferenceSession", SessionOnCpu)
    with pytest.raises(DatacourtError, match=r"could not start its CUDA.*embedding\.gpu"):
        embed_with_model("(float[1,3,8,8] x) => (float[1,d] y) { y = Flatten(x) }", EmbeddingSettings())
