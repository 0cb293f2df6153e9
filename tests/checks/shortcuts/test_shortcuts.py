from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from pytest_datacourt.checks.labels.baseline import fit_baseline
from pytest_datacourt.checks.labels.examples import select_examples
from pytest_datacourt.checks.labels.model import LearningSettings
from pytest_datacourt.checks.shortcuts.detect import (
    find_shortcuts,
    make_masked_embedder,
    run_masking_test,
    select_rows_to_mask,
)
from pytest_datacourt.checks.shortcuts.model import ShortcutSettings
from pytest_datacourt.core.findings import Cause
from pytest_datacourt.images.descriptors import CLASS_DESCRIPTOR
from pytest_datacourt.images.model import Measure
from tests.checks.datasets import create_dataset, load_dataset
from tests.datasets import draw_photo


@cache
def get_base_image(seed):
    return draw_photo(seed, (128, 96))


def add_border(image, color="red"):
    image = image.copy()
    ImageDraw.Draw(image).rectangle((0, 0, image.width - 1, image.height - 1), outline=color, width=6)
    return image


def add_corner_patch(image):
    image = image.copy()
    ImageDraw.Draw(image).rectangle((0, 0, 9, 9), fill="yellow")
    return image


def add_timestamp(image):
    image = image.copy()
    corner = image.width - 2, image.height - 2
    ImageDraw.Draw(image).text(corner, "12:30:55", "white", anchor="rb", stroke_width=1, stroke_fill="black")
    return image


def create_class_dataset(
    directory,
    class_count=3,
    size=20,
    transform=add_border,
    should_transform=lambda label, index: label == 0,
    **column_functions,
):
    """Create `class_count` classes of `size` images, of which the last quarter is the test split.

    `should_transform` and each of `column_functions` take the class index and the index within the class.
    """
    keys = [(label, index) for label in range(class_count) for index in range(size)]
    images = [
        transform(get_base_image(row)) if should_transform(*key) else get_base_image(row)
        for row, key in enumerate(keys)
    ]
    column_functions = {
        "label": lambda label, index: f"c{label}",
        "split": lambda label, index: "train" if index < size * 0.75 else "test",
        **column_functions,
    }
    columns = {name: [get_cell(*key) for key in keys] for name, get_cell in column_functions.items()}
    return create_dataset(directory, images, **columns)


def run_shortcut_check(dataset):
    return find_shortcuts(dataset.manifest, dataset.inventory, dataset.attributes, ShortcutSettings())


def get_strong_shortcuts(shortcuts):
    return {
        (finding.cue, finding.value, finding.label)
        for finding in shortcuts.findings
        if finding.strength == "strong"
    }


@pytest.mark.parametrize("class_count", [2, 5, 10])
def test_border_in_one_class_is_a_strong_shortcut(tmp_path, class_count):
    shortcuts = run_shortcut_check(create_class_dataset(tmp_path, class_count))
    assert {("border_colour", "red", "c0"), ("frame", "present", "c0")} <= get_strong_shortcuts(shortcuts)
    assert shortcuts.max_cramers_v > 0.9
    assert shortcuts.cue_accuracy > shortcuts.chance == 1 / class_count


@pytest.mark.parametrize("class_count", [2, 10])
def test_file_format_in_one_class_is_a_strong_shortcut(tmp_path, class_count):
    def get_path(label, index):
        return f"{label}-{index}.{'jpg' if label else 'png'}"

    shortcuts = run_shortcut_check(
        create_class_dataset(
            tmp_path, class_count, should_transform=lambda label, index: False, path=get_path
        )
    )
    (finding,) = (finding for finding in shortcuts.findings if finding.value == "PNG")
    assert (finding.cue, finding.label, finding.strength) == ("file_format", "c0", "strong")
    assert sorted(finding.rows) == list(range(15))
    assert (finding.class_share, finding.other_share, finding.lift) == (1, 0, pytest.approx(class_count))
    assert finding.holds_in_evaluation
    assert shortcuts.cues[0].evaluation_v > 0.9


@pytest.mark.parametrize(
    ("transform", "cue", "value"),
    [
        (ImageOps.grayscale, "greyscale", "greyscale"),
        (add_corner_patch, "top_left_colour", "yellow"),
        (add_timestamp, "overlay", "bottom right"),
        (lambda image: image.resize((120, 90)), "image_size", "120x90"),
        (lambda image: image.resize((96, 96)), "aspect_ratio", "square"),
    ],
)
def test_image_cue_in_one_class_is_a_strong_shortcut(tmp_path, transform, cue, value):
    assert (cue, value, "c0") in get_strong_shortcuts(
        run_shortcut_check(create_class_dataset(tmp_path, transform=transform))
    )


@pytest.mark.parametrize("class_count", [2, 5])
def test_uniformly_distributed_cues_are_not_shortcuts(tmp_path, class_count):
    def get_path(label, index):
        return f"{label}-{index}.{'jpg' if index % 3 else 'png'}"

    shortcuts = run_shortcut_check(
        create_class_dataset(
            tmp_path, class_count, should_transform=lambda label, index: index % 2, path=get_path
        )
    )
    assert shortcuts.findings == ()
    assert shortcuts.max_cramers_v == 0
    assert shortcuts.cue_accuracy < shortcuts.chance + 0.2


def test_training_only_shortcut_does_not_hold_in_evaluation(tmp_path):
    shortcuts = run_shortcut_check(
        create_class_dataset(tmp_path, should_transform=lambda label, index: label == 0 and index < 15)
    )
    assert {finding.holds_in_evaluation for finding in shortcuts.findings if finding.cue == "frame"} == {
        False
    }


def test_all_rows_are_training_rows_without_splits(tmp_path):
    images = [add_border(get_base_image(row)) if row < 10 else get_base_image(row) for row in range(20)]
    shortcuts = run_shortcut_check(create_dataset(tmp_path, images, label=["a"] * 10 + ["b"] * 10))
    assert shortcuts.training_rows == 20
    assert {finding.holds_in_evaluation for finding in shortcuts.findings} == {None}


def test_columns_are_cues_unless_they_are_ids_or_label_equivalents(tmp_path):
    dataset = create_class_dataset(
        tmp_path,
        class_count=4,
        should_transform=lambda label, index: False,
        SiteID=lambda label, index: f"s{label}",
        weather=lambda label, index: "rain" if label == 1 or index == 0 else "sun",
        species=lambda label, index: f"latin{label}",
        genus=lambda label, index: f"g{label // 2}",
        breed=lambda label, index: f"b{label}-{index % 2}",
        second_reader=lambda label, index: f"c{label if index else (label + 1) % 4}",
        patient_id=lambda label, index: f"p{label if index else 0}",
    )
    shortcuts = run_shortcut_check(dataset)
    assert {cue.name for cue in shortcuts.cues if ":" in cue.name} == {"column:SiteID", "column:weather"}
    assert {("column:SiteID", "s2", "c2"), ("column:weather", "rain", "c1")} <= get_strong_shortcuts(
        shortcuts
    )


def test_class_below_min_support_is_skipped(tmp_path):
    dataset = create_class_dataset(
        tmp_path, label=lambda label, index: f"c{label}" if label or index else "lone"
    )
    assert run_shortcut_check(dataset).skipped_classes == ("lone",)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"label": ["a"] * 20}, Cause.DATA),
        ({"label": [f"c{index}" for index in range(20)]}, Cause.DATA),
        ({}, Cause.KIND),
        ({"label": [index + 0.5 for index in range(20)]}, Cause.KIND),
    ],
    ids=["one class", "classes of one", "no labels", "numeric target"],
)
def test_unsuitable_labels_are_not_assessed(tmp_path, columns, cause):
    dataset = create_dataset(tmp_path, [get_base_image(row) for row in range(20)], **columns)
    result = run_shortcut_check(dataset)
    assert result.cause is cause
    assert ("too small" in result.reason) == (cause is Cause.DATA)
    assert select_rows_to_mask(dataset.manifest, dataset.inventory, ShortcutSettings()) == ()


def test_masks_are_complementary_and_do_not_modify_the_input():
    white = np.full((16, 32, 3), 255, np.uint8)
    border, content = (
        make_masked_embedder(Measure("copy", np.stack), keep) for keep in ("border", "content")
    )
    is_kept = content.compute([white])[0] == 255
    assert is_kept[2:14, 4:28].all()
    assert is_kept.sum() == 12 * 24 * 3
    assert ((border.compute([white])[0] == 255) == ~is_kept).all()
    assert (white == 255).all()
    assert border.version != content.version


def test_masking_reveals_that_the_baseline_uses_the_border(tmp_path):
    labels = [row % 2 for row in range(100)]
    images = [add_border(get_base_image(row), ("red", "blue")[label]) for row, label in enumerate(labels)]
    manifest, inventory, _, embeddings = create_dataset(
        tmp_path, images, label=labels, split=["train"] * 60 + ["test"] * 40
    )
    rows = select_rows_to_mask(manifest, inventory, ShortcutSettings(perturbed_images=30))
    assert sorted(labels[row] for row in rows if row >= 60) == [0] * 15 + [1] * 15

    pixels = [np.asarray(Image.open(tmp_path / manifest.paths[row])) for row in rows]
    masked_embeddings = (
        make_masked_embedder(CLASS_DESCRIPTOR, keep).compute(pixels) for keep in ("border", "content")
    )
    examples = select_examples(manifest, inventory, embeddings, (), LearningSettings())
    head = fit_baseline(examples, LearningSettings(), deep=False).head
    result = run_masking_test(examples, head, rows, *masked_embeddings)
    assert (result.images, result.chance) == (30, 0.5)
    assert min(result.whole, result.border_only) > 0.9
    assert result.content_only < 0.75


def test_real_flowers_have_no_shortcut(real_data):
    shortcuts = run_shortcut_check(load_dataset(real_data / "flowers/manifest.csv"))
    assert shortcuts.findings == ()
    assert shortcuts.max_cramers_v < 0.3


@pytest.mark.parametrize("is_uniform", [False, True])
def test_border_in_real_photos_is_a_shortcut_unless_uniform(real_data, tmp_path, is_uniform):
    paths = sorted((real_data / "flowers").glob("*/*.jpg"))[::4]
    labels = [path.parent.name for path in paths]
    images = [Image.open(path).convert("RGB") for path in paths]
    cue_flags = [row % 5 == 0 if is_uniform else label == "roses" for row, label in enumerate(labels)]
    images = [
        add_border(image, "black") if has_cue else image
        for image, has_cue in zip(images, cue_flags, strict=True)
    ]
    strong_shortcuts = get_strong_shortcuts(
        run_shortcut_check(create_dataset(tmp_path, images, label=labels))
    )
    if is_uniform:
        assert strong_shortcuts == set()
    else:
        assert ("frame", "present", "roses") in strong_shortcuts


@pytest.mark.parametrize("is_uniform", [False, True])
def test_file_format_of_real_photos_is_a_shortcut_unless_uniform(real_data, tmp_path, is_uniform):
    paths = sorted((real_data / "flowers").glob("*/*.jpg"))[::4]
    labels = [path.parent.name for path in paths]
    cue_flags = [row % 5 == 0 if is_uniform else label == "roses" for row, label in enumerate(labels)]
    names = [f"{row}.{'png' if has_cue else 'jpg'}" for row, has_cue in enumerate(cue_flags)]
    images = [Image.open(path).convert("RGB") for path in paths]
    shortcuts = run_shortcut_check(create_dataset(tmp_path, images, path=names, label=labels))
    if is_uniform:
        assert shortcuts.findings == ()
    else:
        assert ("file_format", "PNG", "roses") in get_strong_shortcuts(shortcuts)
