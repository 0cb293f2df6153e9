"""Every table, list and image directory of a dataset is read, excluded, or named in an error."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.errors import InputError
from tests.helpers import run_command
from tests.manifest.helpers import read_source, write_files

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def make_images(*paths):
    return dict.fromkeys(paths, "")


def make_coco(*names):
    return json.dumps({"images": [{"id": index, "file_name": name} for index, name in enumerate(names)]})


def make_metadata(name, patient):
    return f"file_name,patient_id\n{name},{patient}\n"


TABLES = {
    "train.csv": "path,patient_id\nimages/a.jpg,P1\n",
    "val.csv": "path,patient_id\nimages/b.jpg,P2\n",
    **make_images("images/a.jpg", "images/b.jpg"),
}
ID_TABLES = {"train.csv": "id,label\n1,cat\n", "val.csv": "id,label\n2,cat\n"}
METADATA = {
    "train/metadata.csv": make_metadata("a.jpg", "P1"),
    "val/metadata.csv": make_metadata("b.jpg", "P2"),
    **make_images("train/a.jpg", "val/b.jpg"),
}
TREE = make_images("train/cat/a.jpg", "train/dog/c.jpg", "val/cat/b.jpg", "val/dog/d.jpg")
COCO = {
    "annotations/instances_train2017.json": make_coco("a.jpg"),
    "annotations/instances_val2017.json": make_coco("b.jpg"),
    **make_images("train2017/a.jpg", "val2017/b.jpg"),
}
YOLO_DESCRIPTION = "names: [cat]\ntrain: images/train\nval: images/val\n"
YOLO = {
    "data.yaml": YOLO_DESCRIPTION,
    "labels/train/a.txt": "0 0.5 0.5 0.1 0.1\n",
    **make_images("images/train/a.jpg", "images/val/b.jpg"),
}
LAYOUTS = [TABLES, METADATA, TREE, COCO, YOLO]


def run_audit(source="data", settings=""):
    Path("datacourt.yaml").write_text(settings, encoding="utf-8")
    return run_command("audit", source, "--profile=manifest")


def get_setting(key, run):
    """Return the YAML line for `key` that the run's error message proposes."""
    return re.search(rf'{key}: \[".*?"\]', run.err)[0]


def count_splits(files, **settings):
    return dict(Counter(read_source(write_files(Path("data"), files), **settings).splits))


@pytest.mark.parametrize(
    ("layout", "extra_files", "expected_name"),
    [
        (TABLES, {"holdout.csv": "path\nimages/a.jpg\n"}, "holdout.csv"),
        (TABLES, {"train_holdout.csv": "path\nimages/a.jpg\n"}, "train_holdout.csv"),
        (TABLES, {"license_plates.tsv": "path\nimages/e.jpg\n"}, "license_plates.tsv"),
        (TABLES, {"site [b].csv": "photo\nimages/e.jpg\n".encode("utf-16")}, "site [[]b].csv"),
        (TABLES, {"more/test.jsonl": '{"path": "e.jpg"}'}, "more/test.jsonl"),
        (TABLES, {"test.txt": "images/e.jpg 3\n"}, "test.txt"),
        (TABLES, {"test.csv.gz": "x"}, "test.csv.gz"),
        (TABLES, {"test.pkl": "x"}, "test.pkl"),
        (ID_TABLES, {"test.pickle": "x"}, "test.pickle"),
        (TABLES, {"test_results.csv": "path\nimages/e.jpg\n"}, "test_results.csv"),
        (TABLES, {"splits.json": '{"test": ["images/a.jpg"]}'}, "splits.json"),
        (TABLES, {"extra.csv": "version https://git-lfs.github.com/spec/v1\n"}, "extra.csv"),
        (TABLES, {"extra.parquet": "damaged"}, "extra.parquet"),
        (ID_TABLES, {"holdout.csv": "id\n1\n"}, "holdout.csv"),
        ({"labels.csv": "path,split\na.jpg,train\nb.jpg,val\n"}, {"test.csv": "path\na.jpg\n"}, "test.csv"),
        (METADATA, make_images("test/a.jpg"), "test"),
        (METADATA, {"test/_classes.csv": "filename,cat\ne.jpg,1\n"}, "test/_classes.csv"),
        (METADATA, make_images("face_mask_holdout/with_mask/e.jpg"), "face_mask_holdout"),
        (TREE, make_images("e.jpg"), "e.jpg"),
        (TREE, {"fixed.csv": "path,label,split\nother/e.jpg,cat,test\n"}, "fixed.csv"),
        (TREE, {"fixed.csv": "path\ntrain/cat/a.jpg\n"}, "fixed.csv"),
        (TREE, make_images("e.jpg", "f.jpg", "g.jpg", "h.jpg"), "*.jpg"),
        (TREE, make_images("cat/e.jpg"), "cat"),
        (TREE, make_images("val/cat/e.jxl", "val/cat/b.dng"), "val/cat/e.jxl"),
        (TREE, make_images("trainval/cat/e.jpg"), "trainval"),
        (TREE, make_images("test/cat/e.nii.gz"), "test"),
        (TREE, {"train/cat/metadata.csv": make_metadata("a.jpg", "P1")}, "train/cat/metadata.csv"),
        (TREE, {"ImageSets/test.txt": "a\n"}, "ImageSets/test.txt"),
        (COCO, make_images("test2017/e.jpg"), "test2017"),
        (
            COCO,
            {"annotations/captions_val2017.json": make_coco("a.jpg")},
            "annotations/captions_val2017.json",
        ),
        (YOLO, make_images("images/test/e.jpg"), "images/test"),
        (YOLO, {"data.yaml": f"{YOLO_DESCRIPTION}test: ../test/images\n"}, "../test/images"),
        (YOLO, {"data.yaml": f"{YOLO_DESCRIPTION}test: /content/ds/test\n"}, "/content/ds/test"),
        (YOLO, {"data.yaml": f"{YOLO_DESCRIPTION}test: ./test/images/\n"}, "test/images"),
        (YOLO, {"data.yaml": f"{YOLO_DESCRIPTION}test: test.txt\n", "test.txt": ""}, "test.txt"),
    ],
)
def test_unread_input_stops_the_run_and_the_printed_setting_excludes_only_it(
    tmp_path, layout, extra_files, expected_name
):
    expected_row_count = len(read_source(write_files(tmp_path / "complete", layout)))
    write_files(Path("data"), layout | extra_files)

    run = run_audit()

    assert run.status == 2
    assert get_setting("exclude", run) == f'exclude: ["{expected_name}"]'
    assert f"{expected_row_count} rows (train" in run_audit(settings=get_setting("exclude", run)).out


@pytest.mark.parametrize(
    ("layout", "extra_files"),
    [
        (TABLES, {"holdout.csv": "path,patient_id\nimages/e.jpg,P1\n"}),
        (METADATA, {"holdout/metadata.csv": make_metadata("e.jpg", "P1"), "holdout/e.jpg": ""}),
        (TREE, make_images("holdout/cat/e.jpg")),
        (
            make_images("train/cat/a.jpg", "train/dog/b.jpg"),
            make_images("holdout/cat/e.jpg", "holdout/dog/f.jpg"),
        ),
        (YOLO, {"data.yaml": f"{YOLO_DESCRIPTION}holdout: images/holdout\n", "images/holdout/e.jpg": ""}),
    ],
)
def test_the_printed_splits_setting_reads_an_unknown_split(layout, extra_files):
    write_files(Path("data"), layout | extra_files)
    assert re.search(r", holdout \d\)", run_audit(settings=get_setting("splits", run_audit())).out)


@pytest.mark.parametrize(
    ("image", "expected_settings"),
    [
        ("docs/plot.png", ["exclude", "splits"]),
        ("holdout/e.jpg", ["splits", "exclude"]),
        ("site_b/cat/e.jpg", ["splits", "exclude"]),
    ],
)
def test_splits_is_the_first_remedy_only_for_a_likely_split(image, expected_settings):
    write_files(Path("data"), TREE | make_images(image))
    assert re.findall(r"(exclude|splits): \[", run_audit().err) == expected_settings


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_without_samples_do_not_stop_the_run(layout):
    expected = count_splits(layout)
    extra_files = {
        "README.md": "See a.jpg",
        "README.dataset.txt": "a.jpg",
        "LICENSE.txt": "a.jpg CC-BY\n",
        "SHA256SUMS.txt": "00ff  a.jpg\n",
        "notes.txt": "Collected in May.\nThe image a.jpg is blurred.\nAsk the owner.\n",
        "classes.txt": "cat\ndog\n",
        "classes.csv": "id,label\n0,cat\n",
        "patients.csv": "id,age\n1,40\n",
        "dataset_info.json": '{"logo": "logo.png", "splits": {"test": {"rows": 0}}}',
        "sample_submission.csv": "path,label\ne.jpg,cat\n",
        "val_predictions.csv": "path,label\nb.jpg,cat\n",
        "resnet.csv": "path,prediction\nb.jpg,cat\n",
        "eval_results.json": '{"accuracy": 0.5}',
        "train_log.csv": "epoch,loss\n1,0.5\n",
        "train.zip": "x",
        "test_model.py": "",
        "labels/train/orphan.txt": "0 0.5 0.5 0.1 0.1\n",
        **make_images("masks/a.png", "eval_results/a.png", "runs/detect/val_batch0.jpg", ".thumbnails/a.jpg"),
    }
    assert count_splits(extra_files) == expected


def test_reports_ledgers_and_repairs_inside_the_dataset_are_not_input():
    write_files(Path(), {"labels.csv": "path,split,patient_id\na.jpg,train,P1\nb.jpg,test,P2\n"})
    Path("datacourt.yaml").write_text("profile: manifest\n")
    assert run_command("audit", ".", "--report=out").status == 0
    assert run_command("split", "labels.csv", "--repair", "--output=labels.fixed.csv").status == 0
    Path("baseline.json").write_bytes(Path("out/audit.json").read_bytes())
    write_files(Path("history"), {"000001-00.jsonl": '{"path": "a.jpg"}', "heads/000001-00": ""})
    assert run_command("audit", ".").status == 0


def test_output_of_the_printed_repair_command_is_not_unread_input():
    write_files(Path(), make_images("train/cat/p1_a.jpg", "train/dog/p2.jpg", "test/cat/p1_b.jpg"))
    write_files(Path(), make_images("test/cat/p3.jpg", "test/dog/p4.jpg"))
    settings = "derive: {patient_id: '(p\\d)'}\nprofile: manifest\n"
    fix_arguments = re.search(r"Fix: datacourt (.*?)  ", run_audit(".", settings).out)[1].split()
    assert run_command(*fix_arguments).status == 0
    assert Path("fixed.csv").exists()
    Path("test/cat/p1_b.jpg").unlink()
    assert run_audit(".", settings).status == 0


def test_an_explicit_table_or_pattern_is_the_whole_dataset():
    write_files(Path("data"), TABLES | {"holdout.csv": "path\nimages/a.jpg\n", "other/e.jpg": ""})
    assert run_audit("data/[tv]*.csv").status == 0
    assert run_audit("data/*.csv", "exclude: [holdout.csv]").status == 0


@pytest.mark.parametrize(
    ("path_template", "settings"),
    [("{}", {}), ("{}.jpg", {"image_root": "data/photos"}), ("/server/upload/{}.jpg", {})],
)
def test_images_referenced_by_stem_or_foreign_path_are_not_unread(path_template, settings):
    tables = {f"{split}.csv": f"path\n{path_template.format(split)}\n" for split in ("train", "test")}
    images = make_images("photos/train.jpg", "photos/test.jpg", "photos/unlisted.jpg")
    assert count_splits(tables | images, **settings) == {"train": 1, "test": 1}


def test_equal_file_names_outside_image_root_are_unread():
    tables = {"train.csv": "path\n0.jpg\n", "val.csv": "path\n1.jpg\n"}
    write_files(Path("data"), tables | make_images("photos/0.jpg", "photos/1.jpg", "field/0.jpg"))
    assert get_setting("exclude", run_audit(settings="image_root: data/photos")) == 'exclude: ["field"]'


def test_coco_image_info_is_the_test_split_and_other_listings_of_a_split_add_nothing():
    extra_files = {
        "annotations/image_info_test2017.json": make_coco("e.jpg", "f.jpg"),
        "annotations/image_info_test-dev2017.json": make_coco("e.jpg"),
        "annotations/person_keypoints_val2017.json": make_coco("b.jpg"),
        **make_images("test2017/e.jpg", "test2017/f.jpg"),
    }
    assert count_splits(COCO | extra_files) == {"train": 1, "validation": 1, "test": 2}


def test_metadata_tables_one_level_down_are_read():
    write_files(Path("data/data"), METADATA | {"val/metadata.csv": make_metadata("b.jpg", "P1")})
    run = run_audit()
    assert (run.status, "same patient_id" in run.out) == (1, True)


def test_eval_is_the_test_split_if_there_is_no_other():
    write_files(
        Path("data"), METADATA | {"eval/metadata.csv": make_metadata("e.jpg", "P1"), "eval/e.jpg": ""}
    )
    run = run_audit()
    assert (run.status, "(train 1, validation 1, test 1)" in run.out) == (1, True)
    assert "validation 1, eval 1)" in run_audit(settings="splits: [train, validation, eval]").out


def test_eval_and_test_are_compared_with_each_other():
    write_files(Path("data"), {"labels.csv": "path,split,patient_id\na,train,P1\nb,Eval,P2\nc,test,P2\n"})
    run = run_audit()
    assert (run.status, "(train 1, eval 1, test 1)" in run.out) == (1, True)


@pytest.mark.parametrize(
    ("extra_files", "expected_name"),
    [
        (make_images("images/extra/e.jpg"), "images/extra"),
        ({"data.yaml": f"{YOLO_DESCRIPTION}field: site_b\n", "site_b/e.jpg": ""}, "site_b"),
        (
            {
                "data.yaml": "names: [cat]\ntrain: train.txt\nval: images/val\n",
                "train.txt": "./images/train/a.jpg\n",
                "field.txt": "./images/train/a.jpg\n",
            },
            "field.txt",
        ),
    ],
)
def test_yolo_file_is_checked_against_siblings_of_its_splits_only(extra_files, expected_name):
    write_files(Path("data"), YOLO | extra_files | make_images("docs/images/logo.png"))
    assert get_setting("exclude", run_audit("data/data.yaml")) == f'exclude: ["{expected_name}"]'


@pytest.mark.parametrize("source", ["data", "data/data.yaml"])
def test_yolo_tries_the_parent_directory_first_as_ultralytics_does(source):
    description = "names: [cat]\ntrain: ../images/train\nval: ../images/val\n"
    write_files(Path("data"), YOLO | {"data.yaml": description})
    assert list(read_source(source).paths) == ["images/train/a.jpg", "images/val/b.jpg"]
    write_files(Path(), make_images("images/train/e.jpg", "images/val/f.jpg"))
    assert list(read_source(source).paths) == ["../images/train/e.jpg", "../images/val/f.jpg"]


DIRECTORY_NAMES = st.sampled_from(["train", "val", "test", "eval", "holdout", "images", "cat", "dog", "v[2]"])


@given(st.sampled_from(LAYOUTS), st.lists(st.lists(DIRECTORY_NAMES, max_size=3), min_size=1, max_size=3))
def test_every_added_image_directory_is_read_or_named(tmp_path_factory, layout, directories):
    listed_directories = {str(Path(file).parent) for file in layout if file.endswith(".jpg")}
    added_images = [
        "/".join([*parts, f"added{index}.jpg"])
        for index, parts in enumerate(directories)
        if "/".join(parts) not in listed_directories
    ]
    root = write_files(tmp_path_factory.mktemp("dataset"), layout | make_images(*added_images))
    try:
        exclude, manifest = [], read_source(root)
    except InputError as error:
        exclude = json.loads(re.search(r'exclude: (\[".*?"\])', str(error))[1])
        manifest = read_source(root, exclude=exclude)
    excluded = [match for pattern in exclude for match in root.glob(pattern)]
    read_names = {Path(path).name for path in manifest.paths}
    assert read_names >= {"a.jpg", "b.jpg"}
    for file in added_images:
        assert (Path(file).name in read_names) != any(map((root / file).is_relative_to, excluded))
