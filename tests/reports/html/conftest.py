from pathlib import Path

import pytest


@pytest.fixture
def open_report(browser):
    """Return a function that opens a report with all details expanded.

    A console message, a script error or a request for another URL fails the test.
    """
    pages, unexpected_events = [], []

    def open_page(report_directory="report", **options):
        url = Path(report_directory, "report.html").resolve().as_uri()

        def record_request(request):
            if request.url != url:
                unexpected_events.append(request.url)

        page = browser.new_page(**options)
        pages.append(page)
        page.on("console", lambda message: unexpected_events.append(message.text))
        page.on("pageerror", unexpected_events.append)
        page.on("request", record_request)
        page.goto(url)
        page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert unexpected_events == []
