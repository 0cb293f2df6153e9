"""The content and the size of report.html, checked without a browser."""

import re
import shutil
from pathlib import Path

import pytest

from pytest_datacourt.reports.html_views import MAX_MAP_POINTS, build_map_layers
from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, run_command, write_object_manifest

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def render_report(rows, settings=""):
    Path("datacourt.yaml").write_text(f"profile: leakage\n{settings}\n")
    run_command("audit", write_csv(Path("labels.csv"), rows), "--report=report")
    return Path("report/report.html").read_text(encoding="utf-8")


def find_embedded_jpegs(html):
    return re.findall(r"data:image/jpeg;base64,([^)]+)", html)


def test_image_is_embedded_once_under_a_strict_content_security_policy():
    html = render_report(add_copy(draw_photos(6), 0, "img/copy.png"))
    assert html.count('class="image') == 4  # as a leak, and as a family
    assert len(find_embedded_jpegs(html)) == 1
    assert re.search(r"default-src 'none'; img-src data:; style-src 'sha256-[^']+';", html)


@pytest.mark.parametrize("path_type", ["absolute", "parent", "link"])
def test_external_image_is_embedded_only_if_its_directory_is_allowed(tmp_path, monkeypatch, path_type):
    rows = draw_photos(1)
    Path("project").mkdir()
    monkeypatch.chdir("project")
    path = {"absolute": str(tmp_path / "img/0.png"), "parent": "../img/0.png", "link": "link.png"}[path_type]
    if path_type == "link":
        try:
            Path(path).symlink_to(tmp_path / "img/0.png")
        except OSError:
            pytest.skip("needs symbolic links")
    rows = [{**rows[0], "path": path, "split": split} for split in ("train", "test")]

    html = render_report(rows)

    assert not find_embedded_jpegs(html)
    assert "1 image cannot be shown" in html
    assert len(find_embedded_jpegs(render_report(rows, "show_pictures_from: [../img]"))) == 1


def test_image_root_outside_the_project_is_allowed(monkeypatch):
    rows = add_copy(draw_photos(6), 0, "img/copy.png")
    Path("project").mkdir()
    monkeypatch.chdir("project")
    assert find_embedded_jpegs(render_report(rows, "image_root: .."))


def test_url_is_fetched_only_with_allow_remote():
    fsspec = pytest.importorskip("fsspec")
    rows, url = draw_photos(6), "memory://report-test/0.png"
    fsspec.filesystem("memory").pipe(url, Path(rows[0]["path"]).read_bytes())
    rows = [*rows[1:], *({**rows[0], "path": url, "split": split} for split in ("train", "test"))]
    html = render_report(rows)
    assert url in html
    assert not find_embedded_jpegs(html)
    assert find_embedded_jpegs(render_report(rows, "allow_remote: true"))


def test_redaction_removes_images_paths_and_ids():
    rows = add_copy(draw_photos(), 0, "img/copy.png")
    shutil.move("img", "private")
    rows = [
        {**row, "path": row["path"].replace("img", "private"), "patient_id": f"private-{index % 5}"}
        for index, row in enumerate(rows)
    ]
    assert "private" in render_report(rows)
    html = render_report(rows, "redact: true")
    assert "5 of 5 evaluation images leak" in html
    assert "private" not in html
    assert not find_embedded_jpegs(html)


def test_manifest_profile_embeds_no_image():
    rows = [{**row, "object_id": "o1"} for row in draw_photos(6)]
    run_command("audit", write_csv(Path("labels.csv"), rows), "--profile=manifest", "--report=report")
    assert not find_embedded_jpegs(Path("report/report.html").read_text(encoding="utf-8"))


def test_long_lists_are_truncated_with_new_leaks_first():
    objects = [(f"object-{row // 2}", ("train", "test")[row % 2]) for row in range(4000)]
    write_object_manifest(*objects[:-1], name="base.csv")
    run_command(
        "audit", write_object_manifest(*objects), "--profile=manifest", "--base=base.csv", "--report=report"
    )
    html = Path("report/report.html").read_text(encoding="utf-8")
    first_leak = html.partition('id="leaks"')[2].partition("</article>")[0]
    assert "object-1999" in first_leak
    assert "And 1,800 more leaks" in html
    assert len(html) < 200_000


def test_map_sample_is_unbiased_for_cyclic_class_order():
    layers = build_map_layers([(0.5, 0.5)] * 10 * MAX_MAP_POINTS, ["cat", "dog"] * 5 * MAX_MAP_POINTS)
    point_counts = {layer.name: layer.svg_path.count("M") for layer in layers}
    assert point_counts == pytest.approx({"cat": MAX_MAP_POINTS / 2, "dog": MAX_MAP_POINTS / 2}, rel=0.1)


@pytest.mark.parametrize(
    ("make_cells", "settings", "expected"),
    [
        (lambda index: {}, "", "Leakage is not measurable"),
        (lambda index: {"fold": index % 2, "label": "ab"[index // 3 % 2]}, "", "fold 1"),
        (lambda index: {"split": ("train", "test")[index > 20], "label": index / 8}, "", "3.75"),
        (
            lambda index: {"split": ("train", "test")[index > 20], "label": ("a", "a|b")[index % 2]},
            "",
            "a|b",
        ),
        (
            lambda index: {"split": ("train", "test")[index > 20], "label": "ab"[index % 2]},
            "redact: true",
            "row-31",
        ),
    ],
    ids=["paths alone", "folds", "regression", "multi-label", "redacted"],
)
def test_deep_profile_renders_every_manifest_type(make_cells, settings, expected):
    paths = [row["path"] for row in add_copy(draw_photos(30), 1, "img/copy.png")]
    rows = [{"path": path, **make_cells(index)} for index, path in enumerate(paths)]
    write_csv(Path("base.csv"), rows[:-1])
    Path("datacourt.yaml").write_text(f"profile: deep\nbase: base.csv\n{settings}\n")
    run_command("audit", write_csv(Path("labels.csv"), rows), "--report=report")
    html = Path("report/report.html").read_text(encoding="utf-8")
    assert expected in html
    assert "was added" in html
