"""report.html, rendered in a browser."""

import re
from base64 import b64decode
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, read_saved_audit, run_command, write_contract

EXAMPLES = Path(__file__).parents[3] / "examples"
NO_NEW_LEAK = 'metric: leakage_eval_samples, op: "==", value: 0, scope: new'

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(scope="module")
def pottery_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pottery")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_command("audit", EXAMPLES / "pottery/leaky.csv", "--report=report")
    return directory / "report"


def audit_rows(rows, *options):
    return run_command("audit", write_csv(Path("labels.csv"), rows), "--report=report", *options)


def get_texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def make_thumbnail(image):
    return np.asarray(image.convert("RGB").resize((16, 16)), float)


def test_verdict_and_leakage_count_come_first(pottery_report, open_report):
    page, audit_json = open_report(pottery_report), read_saved_audit(pottery_report)
    assert page.inner_text("body").startswith("GATE FAILED")
    assert get_texts(page, "h1") == [audit_json["headline"].partition(" | ")[0]]
    assert sorted(get_texts(page, ".rule summary .badge")) == sorted(
        rule["result"] for rule in audit_json["rules"]
    )
    for link in page.locator("a").all():
        assert page.locator(link.get_attribute("href")).count() == 1


def test_each_leak_shows_its_image_beside_a_partner(pottery_report, open_report):
    page, leaks = (
        open_report(pottery_report),
        {leak["path"]: leak["with"] for leak in read_saved_audit(pottery_report)["leaks"]},
    )
    cards = page.locator("#leaks article").all()
    assert len(cards) == len(leaks) == 3
    for card in cards:
        left, right = images = card.locator(".image").all()
        assert right.get_attribute("aria-label") in leaks[left.get_attribute("aria-label")]
        assert left.bounding_box()["y"] == right.bounding_box()["y"]
        for element in images:
            style = element.evaluate("element => getComputedStyle(element).backgroundImage")
            embedded = Image.open(BytesIO(b64decode(re.search(r'base64,(.*)"', style)[1])))
            with Image.open(EXAMPLES / "pottery" / element.get_attribute("aria-label")) as original:
                assert np.abs(make_thumbnail(embedded) - make_thumbnail(original)).mean() < 3


def test_sections_agree_with_audit_json(pottery_report, open_report):
    page, audit_json = open_report(pottery_report), read_saved_audit(pottery_report)
    assert any("a mirrored crop of #1" in text for text in get_texts(page, "#families em"))
    assert get_texts(page, "#groups article header")[0] == "pot-01 3 rows crosses a split"
    assert "leaks from an earlier split" in get_texts(page, "#cases .prosecution")[0]
    assert get_texts(page, "#cases .prosecution .evidence")[0] == "measured"
    assert get_texts(page, "#cases .trace")[0].startswith("Decided by rule 1 (a leak).")
    assert sorted(get_texts(page, "#baseline td:first-child")) == ["bowl", "jar", "vase"]
    point_counts = [
        path.get_attribute("d").count("M") for path in page.locator(".map:first-child path").all()
    ]
    assert sum(point_counts) == audit_json["metrics"]["samples"]
    assert page.locator("#debt tr").count() == 1 + len(audit_json["stages"]["debt"]["dimensions"])
    assert all(
        result["reason"] in page.inner_text("#unassessed") for result in audit_json["not_assessed"].values()
    )
    run_metadata = [
        audit_json["manifest_sha256"],
        audit_json["settings_sha256"],
        *audit_json["algorithms"].values(),
    ]
    assert all(value in page.inner_text("#run") for value in run_metadata)


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_page_follows_the_color_scheme_and_fits_a_narrow_viewport(
    pottery_report, open_report, scheme, is_dark
):
    page = open_report(pottery_report, color_scheme=scheme, viewport={"width": 380, "height": 700})
    background_level, text_level = (
        int(re.search(r"\d+", page.evaluate(f"getComputedStyle(document.body).{css_property}"))[0])
        for css_property in ("backgroundColor", "color")
    )
    assert (text_level - background_level if is_dark else background_level - text_level) > 150
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_holdout_table_lists_the_interleaved_values(open_report):
    config = EXAMPLES / "drone/leak-3.yaml"
    run_command("audit", f"--config={config}", "--profile=manifest", "--report=report")
    assert get_texts(open_report(), "#holdout article:first-of-type td:first-child") == ["DJI", "yard"]


def test_paths_and_labels_are_escaped(open_report):
    markup = "</style></title><script>alert(1)</script>\"' onload=x {{ 7*7 }}\n\u202e##[error]"
    escaped_markup = markup.replace("\n", "\\n").replace("\u202e", "\\u202e")
    rows = add_copy(draw_photos(24), 0, "img/a'b&amp;.png")
    rows = [{**row, "label": row["label"] + markup, markup: f"{markup}{row['label']}"} for row in rows]
    audit_rows([*rows, {**rows[0], "path": f"{markup}|.png", "split": "test"}], f"--group={markup}")

    page = open_report()

    assert page.locator("script, img, [onload]").count() == 0
    assert page.locator("style").count() == 1
    assert {f"{escaped_markup}|.png", "img/a'b&amp;.png"} <= set(get_texts(page, "#leaks figcaption code"))
    assert f"test cat{escaped_markup}" in get_texts(page, "#leaks figcaption span")
    assert f"Contact sheets of {escaped_markup}" in get_texts(page, "#groups h3")


def test_new_leaks_come_first_and_suppressed_leaks_are_marked(open_report):
    write_contract(NO_NEW_LEAK)
    Path("datacourt.yaml").write_text("profile: leakage\npreflight: {override: Only a <b>demo</b> model}\n")
    rows = add_copy(draw_photos(), 0, "img/waived.png")
    audit_rows(rows)
    run_command("waive", "labels.csv", "--reason=Reshoot planned", "--owner=data team")
    rows = add_copy(rows, 1, "img/old.png")
    write_csv(Path("base.csv"), rows)
    run_command("audit", "base.csv", "--report=base")
    audit_rows(add_copy(rows, 2, "img/new.png"), "--base=base")

    page = open_report()

    badges = get_texts(page, "#leaks header .badge")
    assert badges[0] == "new"
    assert dict(zip(badges, get_texts(page, "#leaks figure:first-child code"), strict=True)) == {
        badge: f"img/{badge}.png" for badge in ("new", "old", "waived")
    }
    assert "img/new.png was added to test" in page.inner_text("#changes")
    assert "Reshoot planned" in page.inner_text("#waivers")
    assert get_texts(page, "#override") == ["Preflight is overridden: Only a <b>demo</b> model"]


def test_contamination_names_the_reference_file(open_report):
    rows = draw_photos(6)
    write_csv(Path("benchmark.csv"), add_copy(rows, 0, "img/theirs.png")[-1:])
    Path("datacourt.yaml").write_text("profile: leakage\nreferences: [benchmark.csv]\n")
    audit_rows(rows)
    assert get_texts(open_report(), "#contamination em") == ["exact copy of img/theirs.png"]


def test_unverified_number_in_a_plugin_rewording_is_flagged(open_report):
    Path("reword.py").write_text(
        "import pluggy\n\n"
        "@pluggy.HookimplMarker('datacourt')\n"
        "def datacourt_reword(explanation):\n"
        "    return '<i>I am 98.6% sure</i>'\n"
    )
    Path("datacourt.yaml").write_text("plugins: [reword.py]\n")
    audit_rows(add_copy(draw_photos(6), 0, "img/copy.png"))
    assert (
        get_texts(open_report(), "blockquote")[0]
        == "<i>I am 98.6% sure</i> LLM explanation not in the evidence: 98.6"
    )


def test_unmeasurable_leakage_is_not_shown_as_zero(open_report):
    audit_rows([{"path": "a.jpg"}, {"path": "b.jpg"}], "--profile=manifest")
    page = open_report()
    assert get_texts(page, "h1") == ["Leakage is not measurable"]
    assert get_texts(page, "#verdict dd")[2:4] == ["Not checked", "Not checked"]
