import numpy as np
import pytest
from PIL import Image

from pytest_datacourt.checks.annotations.detect import check_masks
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.model import AnnotationIssueType
from pytest_datacourt.manifest.read import read_manifest
from tests.manifest.helpers import read_manifest_text, write_files

SETTINGS = Settings(mask_values=(0, 1, 255))


def test_undeclared_values_and_unreadable_masks_are_reported(tmp_path):
    write_files(tmp_path, {f"images/{name}.jpg": "" for name in "abcdef"} | {"masks/e.png": "text"})
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([9, 9, 9, 128, 0, 0])
    masks = {
        "a": palette,
        "b": Image.fromarray(np.uint8([[0, 7, 255]])),
        "c": Image.fromarray(np.uint16([[1, 300]])),
        "d": Image.new("RGBA", (2, 2), (255, 255, 255, 40)),
    }
    for name, mask in masks.items():
        mask.save(tmp_path / f"masks/{name}.png")
    manifest = read_manifest(tmp_path, SETTINGS)
    issues = check_masks(manifest, SETTINGS)
    assert len(manifest) == 6
    assert [(issue.kind, issue.rows, issue.file) for issue in issues] == [
        (AnnotationIssueType.MASK_VALUE, (1,), "masks/b.png"),
        (AnnotationIssueType.MASK_VALUE, (2,), "masks/c.png"),
        (AnnotationIssueType.MASK_UNREADABLE, (4,), "masks/e.png"),
    ]
    assert [issue.detail for issue in issues[:2]] == ["7", "300"]


def test_mask_values_without_mask_column_raises(tmp_path):
    with pytest.raises(InputError, match="no mask column"):
        read_manifest_text(tmp_path, "path\na.jpg\n", mask_values=[0])
