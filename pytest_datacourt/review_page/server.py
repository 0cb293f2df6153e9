"""The HTTP server of the review page, for one reviewer's browser.

It listens on loopback. Other users of the machine lack the secret token in its URL, and requests from other
sites in the same browser are rejected by their Host, Origin and Sec-Fetch-Site headers.
"""

import json
import re
import secrets
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

import msgspec

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.review_page.session import DecisionRequest, Json, ReviewSession, UndoRequest

_LOOPBACK_ADDRESS = "127.0.0.1"
# Any port is accepted, because a forwarded port may differ from the server's.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_ROUTE = re.compile(r"(?P<name>[a-z.]*)(?:/(?P<index>[0-9]{1,9}))?")
_TOKEN_BYTES = 18
_MAX_BODY_BYTES = 100_000
# The file name and the content type, by route.
_ASSETS = {
    "": ("index.html", "text/html; charset=utf-8"),
    "page.css": ("page.css", "text/css; charset=utf-8"),
    "page.js": ("page.js", "text/javascript; charset=utf-8"),
    "view.js": ("view.js", "text/javascript; charset=utf-8"),
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Response(NamedTuple):
    status: HTTPStatus
    content_type: str
    content: bytes


class PageServer(ThreadingTCPServer):
    """Serves `session`. It is not an HTTPServer, which resolves the host name before it starts."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # on Windows it would let two servers share a port
    request_queue_size = 64

    def __init__(self, session: ReviewSession, port: int = 0) -> None:
        self.session = session
        self.prefix = f"/{secrets.token_urlsafe(_TOKEN_BYTES)}/"
        try:
            super().__init__((_LOOPBACK_ADDRESS, port), _RequestHandler)
        except (OSError, OverflowError) as error:
            raise DatacourtError(f"cannot listen on port {port}: {error}. Choose another --port.") from error

    @property
    def address(self) -> str:
        """The URL of the page, with the secret token."""
        return f"http://{_LOOPBACK_ADDRESS}:{self.server_address[1]}{self.prefix}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A browser aborts its image requests when the reviewer opens another case.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _RequestHandler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 30  # seconds

    def do_GET(self) -> None:
        status, content_type, content = self._build_response()
        self.send_response(status)
        headers = {**_SECURITY_HEADERS, "Content-Type": content_type, "Content-Length": str(len(content))}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET  # noqa: N815

    def log_message(self, format: str, *args: Any) -> None:  # noqa: A002
        """Disable the access log, which would interleave with the command's output."""

    def _build_response(self) -> _Response:
        length = self.headers.get("Content-Length", "0")
        if not re.fullmatch(r"[0-9]{1,9}", length) or int(length) > _MAX_BODY_BYTES:
            message = f"Content-Length must be an integer of at most {_MAX_BODY_BYTES}"
            return _create_error_response(HTTPStatus.BAD_REQUEST, message)
        body, prefix = self.rfile.read(int(length)), self.server.prefix
        has_token = secrets.compare_digest(self.path[: len(prefix)].encode(), prefix.encode())
        if not (has_token and self._is_same_origin()):
            message = "open the address that `datacourt review` printed"
            return _create_error_response(HTTPStatus.FORBIDDEN, message)
        try:
            response = self._dispatch_route(self.path.removeprefix(prefix), body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return _create_error_response(HTTPStatus.BAD_REQUEST, str(error))
        except Exception as error:  # noqa: BLE001
            is_crash = not isinstance(error, DatacourtError)
            status = HTTPStatus.INTERNAL_SERVER_ERROR if is_crash else HTTPStatus.CONFLICT
            return _create_error_response(status, self.server.session.format_error(error))
        return response or _create_error_response(HTTPStatus.NOT_FOUND, "not found")

    def _is_same_origin(self) -> bool:
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        return (
            _LOOPBACK_HOST.fullmatch(host) is not None
            and (origin == f"http://{host}" or (origin is None and self.command == "GET"))
            and self.headers.get("Sec-Fetch-Site", "none") in ("same-origin", "none")
        )

    def _dispatch_route(self, path: str, body: bytes) -> _Response | None:
        """Return the response for `path`, which is relative to the token, or None if it does not exist."""
        route = _ROUTE.fullmatch(path)
        if route is None:
            return None
        session, index = self.server.session, int(route["index"]) if route["index"] else None
        match self.command, route["name"], index:
            case "GET", name, None if name in _ASSETS:
                file_name, content_type = _ASSETS[name]
                content = (files(__package__) / "static" / file_name).read_bytes()
                return _Response(HTTPStatus.OK, content_type, content)
            case "GET", "image", int(row):
                jpeg = session.render_preview(row)
                return _Response(HTTPStatus.OK, "image/jpeg", jpeg) if jpeg else None
            case "GET", "queue", None:
                return _create_json_response(session.build_queue_payload())
            case "GET", "case", int(case_index):
                return _create_json_response(session.build_case_payload(case_index))
            case "POST", "case", int(case_index):
                request = msgspec.json.decode(body, type=DecisionRequest)
                return _create_json_response(session.submit_decision(case_index, request))
            case "POST", "undo", None:
                return _create_json_response(session.submit_undo(msgspec.json.decode(body, type=UndoRequest)))
        return None


def _create_json_response(payload: Json | None) -> _Response | None:
    if payload is None:
        return None
    return _Response(HTTPStatus.OK, "application/json", json.dumps(payload).encode())


def _create_error_response(status: HTTPStatus, message: str) -> _Response:
    return _Response(status, "application/json", json.dumps({"error": message}).encode())
