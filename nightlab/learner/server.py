"""The page of `serve`. The model can quote its owner's files, so only the link that was printed can make it write."""

import contextlib
import json
import secrets
import threading
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from nightlab.errors import LabError
from nightlab.learner.learner import Learner
from nightlab.learner.writing import write

PAGE = Path(__file__).with_name("page")
FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
)
MAX_REQUEST, MAX_WRITERS = 2**20, 4  # bytes; at a time


class Order(BaseModel):
    prompt: str = ""
    length: int = Field(400, ge=1, le=20_000)
    temperature: float = Field(0, ge=0, le=100, allow_inf_nan=False)
    guard: bool = True


class Server(ThreadingHTTPServer):
    def __init__(self, learner: Learner, port: int) -> None:
        self.learner, self.key = learner, secrets.token_urlsafe(18)
        self.model_lock, self.writers = threading.Lock(), threading.Semaphore(MAX_WRITERS)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise LabError(f"Port {port} can't be used: {error.strerror}. Choose another with --port.") from None
        # A browser keeps what follows the # to itself, so the key reaches no log and no other site.
        self.link = f"http://127.0.0.1:{self.server_port}/#{self.key}"

    def __exit__(self, *details: object) -> None:
        self.model_lock.acquire()  # torch aborts if Python ends while a thread is inside it
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        if not self._is_ours():
            self._refuse(HTTPStatus.FORBIDDEN, "This page answers only to its own address.")
        elif self.path not in FILES:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")
        else:
            name, kind = FILES[self.path]
            self._begin(HTTPStatus.OK, kind)
            self.wfile.write((PAGE / name).read_bytes())

    def do_POST(self) -> None:
        key, size = (
            self.headers.get("Authorization", "").removeprefix("Bearer "),
            self.headers.get("Content-Length", ""),
        )
        if not (self._is_ours() and secrets.compare_digest(key.encode(), self.server.key.encode())):
            return self._refuse(HTTPStatus.FORBIDDEN, "Open the whole link that `nightlab learner serve` printed.")
        if self.path != "/write":
            return self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")
        if not (size.isdecimal() and len(size) < 10 and int(size) <= MAX_REQUEST):
            return self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"A request takes at most {MAX_REQUEST:,} bytes.")
        try:
            order = Order.model_validate_json(self.rfile.read(int(size)))
        except ValidationError as error:
            problem = error.errors()[0]
            return self._refuse(HTTPStatus.BAD_REQUEST, ": ".join([*map(str, problem["loc"]), problem["msg"]]))
        if not self.server.writers.acquire(blocking=False):
            return self._refuse(HTTPStatus.TOO_MANY_REQUESTS, f"It is writing {MAX_WRITERS} texts already.")
        try:
            with contextlib.suppress(OSError):  # the reader has left
                self._stream(order)
        finally:
            self.server.writers.release()

    def log_message(self, *_: object, **__: object) -> None:
        """A request's text has no place in the terminal."""

    def _stream(self, order: Order) -> None:
        learner = self.server.learner
        written = write(learner, order.prompt.encode(), order.temperature, order.guard, secrets.randbits(32))
        self._begin(HTTPStatus.OK, "application/x-ndjson")
        self._send({"max_depth": learner.state.recipe.max_depth, "top_k": learner.state.recipe.top_k})
        try:
            for _ in range(order.length):
                with self.server.model_lock:
                    each = next(written)
                self._send(asdict(each))
        except LabError as error:
            self._send({"error": str(error)})

    def _is_ours(self) -> bool:
        """Another site can point a name of its own at this machine. Any port will do, for the sake of tunnels."""
        host = self.headers.get("Host", "")
        is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")
        return is_local and self.headers.get("Origin") in (None, f"http://{host}")

    def _send(self, message: dict[str, object]) -> None:
        self.wfile.write(json.dumps(message).encode() + b"\n")

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._begin(status, "text/plain")
        self.wfile.write(reason.encode())

    def _begin(self, status: HTTPStatus, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Security-Policy", POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
