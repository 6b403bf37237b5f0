"""What nodeops keeps in the cluster, so that anyone can finish or undo a change from another machine.

It is one JSON document in one ConfigMap. It is written only under the lock, and conditionally even so.
Users keep it across releases: add fields with defaults, or raise VERSION and migrate.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

import msgspec

from nodeops.errors import ApiError, Busy, Failed, NodeopsError, OutcomeUnknown, Refused
from nodeops.freshness import fresh_checks
from nodeops.kube.client import Kube
from nodeops.kube.objects import ConfigMap, Json
from nodeops.kube.resources import CONFIG_MAPS
from nodeops.model import Record
from nodeops.waiting import Clock

T = TypeVar("T")

NAMESPACE = "kube-system"
NAME = "nodeops-state"
KEY = "state.json"
VERSION = 1
MOST_BYTES = 1_000_000  # Kubernetes allows a ConfigMap 1 MiB
RIGHTS = (*CONFIG_MAPS.rights("get patch", NAMESPACE, NAME), *CONFIG_MAPS.rights("create", NAMESPACE))


class Request(Record, frozen=True):
    """What was asked for. Asking for the same again resumes it."""

    runbook: str
    parameters: dict[str, str]


class Workload(Record, frozen=True):
    """A controller whose pods will move, and how healthy it was before."""

    namespace: str
    uid: str
    kind: str
    name: str
    selector: str
    ready: int
    unready: int

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


class Before(Record, frozen=True):
    """A group as the plan found it."""

    name: str
    target: int | None
    instances: str  # a digest of their IDs


class Run(Record, frozen=True, kw_only=True):
    """A plan that has begun and is not finished."""

    id: str
    request: Request
    who: str
    started: datetime
    pinned: Request  # as its preview's command words it, with the nodes named
    allow: tuple[str, ...] = ()
    stages: tuple[tuple[Json, ...], ...]
    before: dict[str, Before]
    restarts: bool = False  # a drill is not resumed: it is cleared away and begun again
    workloads: tuple[Workload, ...] = ()
    done: tuple[int, ...] = ()  # steps are numbered through all stages


class Ended(Record, frozen=True):
    request: str  # a digest
    outcome: str
    at: datetime


class Down(Record, frozen=True, kw_only=True):
    """What turnup restores."""

    name: str
    place: tuple[str, str]  # its provider and where that has it, since no Node may be left to say
    size: int
    zones: dict[str, int] = {}
    resume: bool  # whether it was turndown that paused autoscaling
    left_at: int | None = None  # the size that a finished turndown left; any other is someone else's doing


class Stopped(Record, frozen=True):
    """The autoscaler's Deployment, which we took to zero for the sake of these groups."""

    namespace: str
    name: str
    replicas: int
    groups: tuple[str, ...]


class State(Record, frozen=True, kw_only=True):
    """Groups go by their IDs."""

    version: int = VERSION
    groups: tuple[str, ...] = ()  # those we have changed: an emptied one has nothing else to tie it to us
    open: tuple[Run, ...] = ()
    ended: tuple[Ended, ...] = ()
    paused: dict[str, Json] = {}
    stopped: Stopped | None = None
    down: dict[str, Down] = {}


def until_sent(clock: Clock, check_and_write: Callable[[], T]) -> T:
    """Start again from the checks for as long as the write is not carried out."""
    began, pause = clock.now(), 0.25
    while True:
        try:
            with fresh_checks():
                return check_and_write()
        except Busy as error:
            wait = max(error.wait or 0, pause)
            if clock.now() + wait > began + error.patience:
                raise
        clock.sleep(wait)
        pause = min(pause * 1.5, 15)


def persist(read_and_write: Callable[[], T], attempts: int = 5) -> T:
    """Repeat a conditional write that starts by reading, when it loses a race or goes unanswered."""
    for _ in range(attempts - 1):
        try:
            return until_sent(Clock(), read_and_write)
        except OutcomeUnknown:
            pass
        except ApiError as error:
            if error.status != 409:
                raise
    return read_and_write()


def claimed_groups(kube: Kube) -> dict[str, tuple[str, str] | None]:
    """The groups that we have changed, with the place of those that are turned down.

    It is only a hint for reads, so a reader who may not see the state goes without.
    """
    with suppress(NodeopsError):
        state = Store(kube).read()
        return dict.fromkeys(state.groups) | {group: down.place for group, down in state.down.items()}
    return {}


class Store:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._lock = threading.Lock()

    def read(self) -> State:
        return _parse(self._kube.get(CONFIG_MAPS, NAME, NAMESPACE))

    def update_run(self, run_id: str, **fields: object) -> None:
        replace = msgspec.structs.replace
        self.update(
            lambda state: {"open": tuple(replace(r, **fields) if r.id == run_id else r for r in state.open)}
        )

    def update(self, change: Callable[[State], Json]) -> None:
        """Set the fields that `change` returns. It must give the same state when applied twice."""

        def attempt() -> None:
            stored = self._kube.get(CONFIG_MAPS, NAME, NAMESPACE)
            old = _parse(stored)
            if (new := msgspec.structs.replace(old, **change(old))) == old:
                return
            data = {KEY: msgspec.json.encode(new).decode()}
            if len(data[KEY]) > MOST_BYTES:
                raise Failed("The plan is too large to store in the cluster", "Split it into smaller ones.")
            if stored:
                version = {"resourceVersion": stored.metadata.resource_version}
                self._kube.patch(CONFIG_MAPS, NAME, {"metadata": version, "data": data}, NAMESPACE)
            else:
                body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}, "data": data}
                self._kube.create(CONFIG_MAPS, body, NAMESPACE)

        with self._lock:
            persist(attempt)


def _parse(stored: ConfigMap | None) -> State:
    if not stored:
        return State()
    where = f"ConfigMap {NAMESPACE}/{NAME}"
    try:
        document = msgspec.json.decode(stored.data.get(KEY, ""), type=Json)
        if document.get("version") != VERSION:
            problem = (
                f"{where} has format version {document.get('version')}, and this nodeops reads {VERSION}"
            )
            raise Refused(problem, "Upgrade nodeops.")
        return msgspec.convert(document, State)
    except msgspec.DecodeError as error:
        advice = "Mend it, or save a copy and delete it. It may hold the sizes that turnup restores."
        raise Refused(f"{where} is damaged ({error})", advice) from None
