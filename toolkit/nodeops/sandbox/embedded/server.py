"""The embedded API server's two faces: HTTPS for clients, and direct calls for the sandbox's own parts."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Iterator

import msgspec

from nodeops.errors import ApiError
from nodeops.sandbox.api import JSON, Api
from nodeops.sandbox.embedded.rest import Call, Rest, status_of
from nodeops.sandbox.embedded.store import Watch
from nodeops.sandbox.embedded.tables import as_table
from nodeops.sandbox.engine import Engine
from nodeops.sandbox.plane import Plane
from nodeops.sandbox.web import Rejected, Reply, Request, Service, Traffic, serve


class Embedded(Plane, Service):
    bookmark_seconds = 60.0

    def __init__(self) -> None:
        Plane.__init__(self)
        Service.__init__(self, Traffic())
        self.group_traffic: dict[str, Traffic] = {}  # API groups that count as a cloud's
        self._rest = Rest(self.logs)
        self._watches: set[Watch] = set()
        self.engine = Engine()
        self.server = serve(self.engine, self, self.tls())
        for name in ("default", "kube-system", "kube-public", "kube-node-lease"):
            self.connect().post("/api/v1/namespaces", {"metadata": {"name": name}})

    def connect(self) -> Api:
        return Api(_Direct(self._rest))

    def close(self) -> None:
        self.engine.close()

    def drop_watches(self) -> None:
        """End every client's watch, as a restarting server would."""
        for watch in list(self._watches):
            self._rest.end(watch)

    def compact(self) -> None:
        """Forget the history, so that resuming a watch or a paged list gives 410."""
        self._rest.compact()

    def authenticate(self, request: Request, endpoint: str) -> None:
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            raise Rejected(401, "Unauthorized")

    def problem(self, error: Rejected) -> object:
        if error.status == 429 and not error.details:  # overload, as against a disruption budget
            return Reply(b"Too many requests, please try again later.\n", 429, {"Content-Type": "text/plain"})
        return status_of(error)

    def is_write(self, request: Request, endpoint: str) -> bool:
        return request.method != "GET" and "selfsubject" not in endpoint and "dryRun" not in request.arguments

    def traffic_of(self, request: Request) -> Traffic:
        call = Call.parse("GET", request.path)
        return self.group_traffic.get(call.api_version.partition("/")[0], self.traffic)

    def route(self, request: Request) -> tuple[str, Callable[[], object]]:
        call = Call.parse(request.method or "", request.uri or "")
        return (
            call.endpoint,
            lambda: self._watch(call) if call.verb == "watch" else self._answer(call, request),
        )

    def _answer(self, call: Call, request: Request) -> Reply:
        content_type = request.headers.get("Content-Type", JSON).partition(";")[0]
        status, data = self._rest.answer(call, request.body, content_type)
        if "as=Table" in request.headers.get("Accept", ""):
            return Reply(as_table(call.plural, data), status)
        return Reply(data, status, {"Content-Type": "text/plain"} if call.part == "log" else {})

    def _watch(self, call: Call) -> Reply:
        lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        seconds = call.number("timeoutSeconds")
        watch = self._rest.watch(call, lambda line: self.engine.post(lines.put_nowait, line))
        self._watches.add(watch)

        def bookmark() -> None:
            if watch in self._watches:
                self._rest.bookmark(watch)
                self.engine.later(self.bookmark_seconds, bookmark)

        if call.query.get("allowWatchBookmarks", "").lower() == "true":
            self.engine.later(self.bookmark_seconds, bookmark)
        if seconds:
            self.engine.later(seconds, self._rest.end, watch)
        return Reply(self._stream(watch, lines))

    async def _stream(self, watch: Watch, lines: asyncio.Queue[bytes | None]) -> AsyncGenerator[bytes]:
        try:
            yield b""  # sends the headers
            while line := await lines.get():
                yield line
        finally:
            self._watches.discard(watch)
            self._rest.end(watch)


class _Direct:
    """The same requests without the socket, which is what lets thousands of Nodes register in a second."""

    lanes = 1

    def __init__(self, rest: Rest) -> None:
        self._rest = rest
        self._watches: set[Watch] = set()
        self._closed = False

    def send(self, method: str, url: str, body: bytes, content_type: str) -> tuple[int, bytes]:
        try:
            return self._rest.answer(Call.parse(method, url), body, content_type)
        except Rejected as error:
            return error.status, msgspec.json.encode(status_of(error))

    def stream(self, url: str) -> Iterator[bytes]:
        lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        try:
            watch = self._rest.watch(Call.parse("GET", url), lines.put)
        except Rejected as error:
            raise ApiError(error.message, status=error.status) from error
        self._watches.add(watch)
        try:
            while not self._closed and (line := lines.get()):
                yield line
        finally:
            self._watches.discard(watch)
            self._rest.end(watch)

    def close(self) -> None:
        self._closed = True
        for watch in list(self._watches):
            self._rest.end(watch)
