"""Compare the assembled graphs with timm and transformers on real images.

    python benchmarks/check_embedders.py IMAGE [IMAGE ...]

Needs the [models] extra, torch, timm and transformers. Exits with 1 if a graph disagrees.
"""

import sys

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.numpy import load_file
from transformers import AutoModel

from pytest_datacourt.embedders.networks import build_dinov2
from pytest_datacourt.embedders.registry import (
    CPU_PROVIDER,
    RELEASES,
    OnnxEmbedder,
    Release,
    download_weights,
    load_embedder,
)
from pytest_datacourt.images.model import IMAGENET_MEAN, IMAGENET_STD, EmbeddingSettings

MIN_FLOAT_COSINE, MIN_INTEGER_COSINE = 0.9999, 0.95


class FloatDinov2:
    """The floating-point graph that is used on a GPU, run here on the CPU."""

    name = "dinov2"

    def load_model(self, provider: str) -> bytes:
        release = RELEASES[self.name]
        return build_dinov2(load_file(download_weights(release)), release.image_size, quantized=False)


def as_batch(images: list[Image.Image], size: int) -> torch.Tensor:
    pixels = np.stack([image.resize((size, size), Image.Resampling.BICUBIC) for image in images])
    return torch.tensor((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)


def embed_with_timm(release: Release, images: list[Image.Image]) -> np.ndarray:
    model = timm.create_model(f"hf_hub:{release.repository}@{release.revision}", pretrained=True).eval()
    return model.forward_head(
        model.forward_features(as_batch(images, release.image_size)), pre_logits=True
    ).numpy()


def embed_with_transformers(release: Release, images: list[Image.Image]) -> np.ndarray:
    model = AutoModel.from_pretrained(release.repository, revision=release.revision).eval()
    tokens = model(pixel_values=as_batch(images, release.image_size)).last_hidden_state
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1).numpy()


def check_agreement(title: str, actual: np.ndarray, reference: np.ndarray, min_cosine: float) -> bool:
    cosines = torch.cosine_similarity(torch.tensor(actual).double(), torch.tensor(reference).double())
    print(f"{title:16} cosine: mean {cosines.mean():.6f}, worst {cosines.min():.6f}, required {min_cosine}")
    return bool(cosines.min() >= min_cosine)


def main(paths: list[str]) -> int:
    images = [Image.open(path).convert("RGB") for path in paths]
    pixels = [np.asarray(image) for image in images]
    with torch.inference_mode():
        mobilenet_reference = embed_with_timm(RELEASES["mobilenet"], images)
        dinov2_reference = embed_with_transformers(RELEASES["dinov2"], images)
    cpu_settings = EmbeddingSettings(gpu=False)
    float_network = OnnxEmbedder(
        source=FloatDinov2(),
        provider=CPU_PROVIDER,
        default_size=RELEASES["dinov2"].image_size,
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
    )
    results = [
        check_agreement(
            "mobilenet",
            load_embedder("mobilenet", cpu_settings).compute(pixels),
            mobilenet_reference,
            MIN_FLOAT_COSINE,
        ),
        check_agreement(
            "dinov2, float", float_network.embed_images(pixels), dinov2_reference, MIN_FLOAT_COSINE
        ),
        check_agreement(
            "dinov2, integer",
            load_embedder("dinov2", cpu_settings).compute(pixels),
            dinov2_reference,
            MIN_INTEGER_COSINE,
        ),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
