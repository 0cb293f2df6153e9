"""Per-image quality checks: blur, exposure, contrast, resolution and aspect ratio."""
