"""The one way out to any API: a deadline on every call, retries, the ledger, and one kind of error.

The cloud SDKs differ in all four, and mostly have no timeout. They all use `requests`, so we mount an
adapter under each. It raises our own errors, which pass through the SDK untouched: the SDK never
sees a failure, and so never adds retries of its own.

Reads are retried. A write is sent again only when the service said that it did not run it.
"""

import contextvars
import io
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from ssl import SSLCertVerificationError
from typing import Any
from urllib.parse import urlsplit

import msgspec
import requests
import tenacity
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.exceptions import ConnectTimeoutError, InvalidHeader

from nodeops.errors import ApiError, OutcomeUnknown
from nodeops.ledger import Call, Ledger, endpoint_of
from nodeops.text import decode, one_line, scrub, span
from nodeops.waiting import Clock, using

CONNECT_SECONDS = 5.0
ATTEMPTS = 5
ATTEMPTS_UNANSWERED = 2  # an operator wants to hear soon that nothing is there

Attempt = Callable[[urllib3.Timeout], urllib3.BaseHTTPResponse]

_guard: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("guard", default=None)


_patient = contextvars.ContextVar("patient", default=False)


def patiently() -> AbstractContextManager[bool]:
    """Retry until the deadline, however many attempts that is. A change under way should outlast a blip."""
    return using(_patient, True)


@contextmanager
def guarded_by(check: Callable[[], None] | None) -> Iterator[None]:
    """Call `check` before every write inside the block. It raises to stop the write."""
    with using(_guard, check):
        yield


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes = field(repr=False)

    @property
    def json(self) -> Any:
        """The parsed body, or None: gateways and overloaded servers answer in plain text."""
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(self.body)
        return None


@dataclass(frozen=True)
class Service:
    """What the transport must know about one API."""

    name: str
    denied: str  # the advice after a 401 or 403
    secrets: tuple[str, ...] = field(default=(), repr=False)  # blanked if a reply echoes them
    is_read: Callable[[str, str], bool] = lambda method, url: method == "GET"
    busy: Callable[[Reply], bool] = lambda reply: reply.status == 429  # not run, and worth sending again
    on_reply: Callable[[Reply], None] = lambda reply: None


class _NoReply(Exception):
    def __init__(self, cause: BaseException) -> None:
        chain = [cause]  # requests wraps urllib3's error, which wraps the socket's
        while len(chain) < 8:
            parts = (getattr(cause, "reason", None), *cause.args, cause.__cause__)
            if not (inner := next((part for part in parts if isinstance(part, BaseException)), None)):
                break
            chain.append(cause := inner)
        self.sent = not any(isinstance(one, ConnectTimeoutError | SSLCertVerificationError) for one in chain)
        self.why = (
            "timed out" if "timed out" in str(cause) else getattr(cause, "strerror", None) or str(cause)
        )


class Transport:
    """One per connected cluster, shared by its Kubernetes and cloud clients."""

    def __init__(self, clock: Clock | None = None, timeout: float = 30.0) -> None:
        self.clock = clock or Clock()
        self.timeout = timeout  # for one attempt; a call with all its retries gets about twice that
        self.ledger = Ledger()

    def mount(self, session: requests.Session, service: Service) -> None:
        """Send all that an SDK's session does through this transport."""
        adapter = _Adapter(self, service)
        session.mount("https://", adapter)
        session.mount("http://", adapter)

    def request(self, service: Service, method: str, url: str, attempt: Attempt) -> Reply:
        """Return a successful reply. Raise ApiError, or OutcomeUnknown for a write that may have landed."""
        read = service.is_read(method, url)
        give_up = self.clock.now() + 2 * self.timeout

        def once() -> Reply | _NoReply:
            if not read and (check := _guard.get()):
                check()
            return self.send_once(service, method, url, attempt)

        def again(result: Reply | _NoReply) -> bool:
            if isinstance(result, _NoReply):
                return read or not result.sent
            return result.status >= 400 and (service.busy(result) or (read and result.status >= 500))

        def enough(state: tenacity.RetryCallState) -> bool:
            most = ATTEMPTS if isinstance(_last(state), Reply) else ATTEMPTS_UNANSWERED
            tired = state.attempt_number >= most and not _patient.get()
            return tired or self.clock.now() + state.upcoming_sleep >= give_up

        result: Reply | _NoReply = tenacity.Retrying(
            retry=tenacity.retry_if_result(again),
            wait=lambda state: _retry_after(_last(state)) or _BACKOFF(state),
            stop=enough,
            sleep=self.clock.sleep,
            retry_error_callback=_last,
        )(once)
        if isinstance(result, Reply) and result.status < 400:
            return result
        raise _error(service, method, url, result, read)

    def send_once(self, service: Service, method: str, url: str, attempt: Attempt) -> "Reply | _NoReply":
        self.ledger.admit()
        started, begun, status = datetime.now(UTC), time.perf_counter(), None
        try:
            response = attempt(urllib3.Timeout(connect=CONNECT_SECONDS, read=self.timeout))
            reply = Reply(response.status, response.headers, _read(response, begun + self.timeout))
            status = reply.status
        except (urllib3.exceptions.HTTPError, OSError) as error:
            return _NoReply(error)
        finally:
            seconds, write = time.perf_counter() - begun, not service.is_read(method, url)
            self.ledger.add(Call(service.name, method, endpoint_of(url), status, started, seconds, write))
        service.on_reply(reply)
        return reply


_BACKOFF = tenacity.wait_exponential(0.25, max=8) + tenacity.wait_random(0, 0.25)


def _last(state: tenacity.RetryCallState) -> Any:
    return state.outcome.result() if state.outcome else None


def _read(response: urllib3.BaseHTTPResponse, deadline: float) -> bytes:
    """A socket's timeout starts again with each byte, so a reply that trickles needs a deadline too."""
    parts = []
    while part := response.read1(1 << 22, decode_content=True):
        parts.append(part)
        if time.perf_counter() > deadline:
            response.close()
            raise TimeoutError("timed out")
    response.release_conn()
    return b"".join(parts)


def _retry_after(result: Reply | _NoReply) -> float | None:
    if isinstance(result, Reply) and (value := result.headers.get("Retry-After")):
        with suppress(InvalidHeader):
            return urllib3.Retry().parse_retry_after(value)
    return None


def _said(reply: Reply) -> str:
    """The service's own sentence. Only that is quoted, since a whole body may echo what we sent."""
    body = reply.json
    if body is None:
        page = reply.headers.get("Content-Type", "").startswith("text/html")
        return "an HTML page, perhaps from a proxy" if page else decode(reply.body[:2000]).strip()
    while isinstance(body, dict):
        body = next((body[key] for key in ("message", "error", "detail", "title") if body.get(key)), "")
    return body if isinstance(body, str) else ""


def _error(service: Service, method: str, url: str, result: Reply | _NoReply, read: bool) -> Exception:
    parts = urlsplit(url)
    call = f"{method} {parts.path}"
    if isinstance(result, _NoReply):
        address = parts.netloc.rpartition("@")[2]
        message = scrub(f"Cannot reach {service.name} at {address}: {result.why}")
        if read or not result.sent:
            return ApiError(message, "Check the address, your network or VPN, and try again.")
        return OutcomeUnknown(f"{service.name} did not answer {call} ({scrub(result.why)})")
    said = _said(result)
    for secret in filter(None, service.secrets):
        said = said.replace(secret, "[redacted]")
    message = f"{service.name} answered {call} with {result.status}: {one_line(scrub(said))[:400]}"
    advice = ""
    if service.busy(result):
        wait = _retry_after(result)
        advice = f"It is busy or limiting requests: try again {f'in {span(wait)}' if wait else 'shortly'}."
    elif result.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        advice = service.denied
    elif result.status >= 500:
        if not read:
            return OutcomeUnknown(message)
        advice = "The fault is on its side: try again shortly."
    return ApiError(message, advice, result.status, result.json)


class _Adapter(HTTPAdapter):
    def __init__(self, transport: Transport, service: Service) -> None:
        super().__init__(pool_maxsize=16)
        self._transport = transport
        self._service = service

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        def attempt(timeout: urllib3.Timeout) -> urllib3.BaseHTTPResponse:
            raw: urllib3.BaseHTTPResponse
            raw = HTTPAdapter.send(self, request, *args, **{**options, "timeout": timeout}).raw
            return raw

        reply = self._transport.request(self._service, request.method or "", request.url or "", attempt)
        if reply.status < 300 and reply.body.lstrip()[:1] not in (b"", b"{", b"["):
            message = f"{self._service.name} answered with something that is not JSON"
            raise ApiError(message, "Check the endpoint and any proxy in between.", reply.status)
        headers = {k: v for k, v in reply.headers.items() if not k.lower().startswith(_FRAMING)}
        body = urllib3.HTTPResponse(io.BytesIO(reply.body), headers, reply.status, preload_content=False)
        return self.build_response(request, body)


_FRAMING = ("content-encoding", "content-length", "transfer-encoding")  # the body is already decoded
