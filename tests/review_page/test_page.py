"""The review page in a real browser, and its server."""

import json
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path
from threading import Thread

import pytest
from PIL import Image

from pytest_datacourt.api.review import load_queue
from pytest_datacourt.pipeline.project import open_project
from pytest_datacourt.review.model import Budget
from pytest_datacourt.review_page.server import PageServer
from pytest_datacourt.review_page.session import ReviewSession
from tests.datasets import draw_photo, write_csv
from tests.helpers import run_command
from tests.review.projects import (
    CROPPED,
    EXACT,
    LABELS,
    LEAKY,
    SAME_POT,
    append_settings,
    read_csv,
    read_events,
    run_expecting_error,
    run_review,
    run_successfully,
)

KEEP = json.dumps({"choice": "keep"})


@contextmanager
def serve_in_thread(manifest=LABELS, stack="open"):
    project = open_project(Path.cwd(), {})
    context = load_queue(project, manifest, "ana", "balanced", stack, Budget())
    with PageServer(ReviewSession(project, context, "ana")) as server:
        thread = Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def serve_in_subprocess(manifest):
    """Run the command in a subprocess and yield its URL. It is killed, so it cannot save anything on exit."""
    command = [sys.executable, "-m", "pytest_datacourt", "review", manifest, "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("Reviewing at")).split()[-1]
        finally:
            process.kill()


def send_request(server, route, body=None, *, prefix=None, **headers):
    default_headers = {"Origin": server.address.removesuffix(server.prefix)} if body else {}
    request_headers = {
        name.replace("_", "-"): value for name, value in (default_headers | headers).items() if value
    }
    with closing(HTTPConnection(*server.server_address)) as connection:
        connection.request(
            "POST" if body else "GET", (prefix or server.prefix) + route, body, request_headers
        )
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture
def page(browser):
    with closing(browser.new_context()) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(60_000)
        yield page
        assert errors == []


def wait_until_idle(page):
    page.wait_for_selector('body[aria-busy="false"]')


def open_page(page, address):
    page.goto(address)
    wait_until_idle(page)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_until_idle(page)


def select_case(page, path):
    page.locator("#queue button", has_text=Path(path).name).click()
    wait_until_idle(page)
    assert path in page.inner_text("#case-image")


def test_review_and_export_make_a_failing_gate_pass(pottery, page):
    mislabeled_path = "images/pot-07a.jpg"
    write_csv(
        Path(LEAKY),
        [row | {"label": "bowl"} if row["path"] == mislabeled_path else row for row in read_csv(LEAKY)],
    )
    assert run_command("audit", LEAKY).status == 1

    with serve_in_subprocess(LEAKY) as address:
        open_page(page, address)
        assert "is an exact copy of images/pot-05a.jpg" in page.inner_text("#notices")
        assert "images/pot-05a.jpg" in page.inner_text("#compared-image")
        assert "its copies have different labels" in page.text_content("#prosecution")
        assert page.locator("#case-image img").evaluate("image => image.naturalWidth") == 224
        for leak in (EXACT, CROPPED, SAME_POT):
            select_case(page, leak)
            press_keys(page, "x")
        select_case(page, mislabeled_path)
        assert "neighbor" in page.inner_text("#compared-image")
        press_keys(page, "r", "v", "Enter")

    assert run_command("audit", LEAKY).status == 1
    assert "1 relabelled, 3 dropped from evaluation" in run_successfully("whatif", LEAKY, "--apply-decisions")
    assert "leaky.v2.csv: 107 rows; 3 removed, 1 relabelled" in run_successfully("export", LEAKY)
    assert "0 of 36 evaluation images leak" in run_successfully("audit", "leaky.v2.csv")
    assert read_csv("leaky.v2.csv") == [row for row in read_csv(LABELS) if row["path"] != SAME_POT]
    assert [event.kind for event in read_events()] == ["decision"] * 4 + ["whatif", "export"]


def test_keyboard_shortcuts_record_notes_undo_and_adjudication(pottery, page):
    with serve_in_thread(LEAKY) as server:
        open_page(page, server.address)
        press_keys(page, "Control+k", "n")
        page.keyboard.type("keep or exclude?")
        assert read_events() == []
        press_keys(page, "Enter", "e")
        assert (read_events()[0].ruling.choice, read_events()[0].note) == ("escalate", "keep or exclude?")
        assert (page.inner_text("#position")[:6], page.input_value("#note")) == ("Case 2", "")

        compared = page.inner_text("#compared-image")
        press_keys(page, "c")
        assert page.inner_text("#compared-image") != compared
        press_keys(page, "u", "z")
        assert (page.inner_text("#position")[:6], page.inner_text("#progress-text")[:4]) == ("Case 2", "1 of")

        page.keyboard.down("k")
        wait_until_idle(page)
        page.keyboard.down("k")  # auto-repeat
        page.keyboard.up("k")
        press_keys(page, "ArrowLeft", "ArrowLeft")
        assert page.inner_text("#status") == "disputed"
        press_keys(page, "a", "u", "r", "v", "a", "Enter")
    assert [event.kind for event in read_events()] == [
        "decision",
        "decision",
        "undo",
        "decision",
        "adjudication",
    ]
    assert read_events()[-1].ruling.label == "vase"


def test_a_failed_request_shows_an_error_and_keeps_the_case_open(photos, page):
    with serve_in_thread() as server:
        open_page(page, server.address)
        Path("datacourt-ledger").write_text("not a directory")
        press_keys(page, "k")
        assert "cannot be read" in page.inner_text("#message")
        Path("datacourt-ledger").unlink()
        press_keys(page, "d")
        assert page.is_visible("#finished")
    press_keys(page, "z")
    assert "does not respond" in page.inner_text("#message")
    assert [event.ruling.sparing for event in read_events()] == [None]


def test_user_text_is_escaped_and_both_color_schemes_apply(photos, page):
    markup = "<img src=x onerror=alert(1)><b>"
    write_csv(Path(LABELS), [row | {"label": markup} if row["label"] == "cat" else row for row in photos])
    run_review("--unsure", "img/0.png", "--note", markup, by=markup)
    with serve_in_thread() as server:
        open_page(page, server.address)
        assert markup in page.inner_text("#case-image")
        assert page.inner_text("#reviews").count(markup) == 2
        assert page.locator("b").count() == 0
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
        assert len(backgrounds) == 2


def test_a_second_opinion_hides_other_reviews_until_decided(photos):
    run_review("--remove", "img/5.png", by="bob")
    with serve_in_thread(stack="second-opinion") as server:
        assert b"bob" not in send_request(server, "queue")[1]
        (case,) = json.loads(send_request(server, "case/0", KEEP)[1])["cases"]
    assert (case["status"], [entry["reviewer"] for entry in case["reviews"]]) == ("disputed", ["bob", "ana"])


def test_requests_without_the_token_or_from_other_origins_are_rejected(photos):
    with serve_in_thread() as server:
        assert server.server_address[0] == "127.0.0.1"
        responses = [
            send_request(server, "queue", prefix="/"),
            send_request(server, "image/0", prefix=server.prefix[:-2] + "_/x"),
            send_request(server, "queue", Host=f"example.test:{server.server_address[1]}"),
            send_request(server, "queue", Host="localhost.example.test"),
            send_request(server, "queue", Origin="http://example.test"),
            send_request(server, "image/0", Sec_Fetch_Site="cross-site"),
            send_request(server, "image/0", Sec_Fetch_Site="same-site"),
            *(
                send_request(server, "case/0", KEEP, Origin=origin)
                for origin in ("http://127.0.0.1:1", "null", None)
            ),
        ]
        assert ({status for status, _ in responses}, read_events()) == ({403}, [])
        assert send_request(server, "case/0", KEEP)[0] == 200
        assert "Choose another --port" in run_expecting_error(
            "review", LABELS, "--serve", "--stack=all", "--port", server.server_address[1]
        )


def test_invalid_requests_get_an_error_status_and_change_nothing(photos):
    with serve_in_thread() as server:
        bodies = ["{", "[]", '{"choice": 1}', '{"choice": "keep", "by": "bob"}', b'{"choice": "\xff"}']
        assert {send_request(server, "case/0", body)[0] for body in bodies} == {400}
        assert send_request(server, "case/0", '{"choice": "relabel", "label": "fox"}')[0] == 409
        assert send_request(server, "undo", '{"entry": ""}')[0] == 409
        assert send_request(server, "case/7", KEEP)[0] == send_request(server, "case/7")[0] == 404
    assert read_events() == []


def test_only_images_of_the_manifest_are_served(photos, tmp_path_factory):
    outside_directory = tmp_path_factory.mktemp("elsewhere")
    draw_photo(50).save(outside_directory / "private.png")
    draw_photo(51).save("img/unlisted.png")
    write_csv(
        Path(LABELS),
        [
            *photos,
            *(photos[0] | {"path": path} for path in (outside_directory / "private.png", "datacourt.yaml")),
        ],
    )
    with serve_in_thread() as server:
        status, jpeg = send_request(server, "image/3")
        assert (status, Image.open(BytesIO(jpeg)).size) == (200, (160, 120))
        routes = [
            "image/13",
            "image/14",
            "image/15",
            "image/-1",
            "img/unlisted.png",
            "../labels.csv",
            "server.py",
        ]
        assert {send_request(server, route)[0] for route in routes} == {404}
    append_settings(f"show_pictures_from: [{outside_directory.as_posix()}]")
    with serve_in_thread() as server:
        assert send_request(server, "image/13")[0] == 200


def test_redact_hides_file_names_and_images(pottery):
    append_settings("redact: true")
    with serve_in_thread(LEAKY) as server:
        responses = [send_request(server, route) for route in ("queue", "case/0", "case/1", "case/2")] + [
            send_request(server, "case/0", KEEP)
        ]
        assert [status for status, body in responses if b"pot-" not in body and b"find-" not in body] == [
            200
        ] * 5
        assert send_request(server, "image/0")[0] == 404
        status, body = send_request(server, "case/1", json.dumps({"choice": "relabel", "label": "pot-1"}))
        assert (status, b"no row has the label" in body, b"pot-" in body) == (409, True, False)
