"""Sources of image embeddings: pretrained networks, ONNX files and precomputed arrays."""
