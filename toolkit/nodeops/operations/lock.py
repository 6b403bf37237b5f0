"""One writer at a time: a Lease in kube-system.

The server enforces nothing about a Lease, so it is checked before each write, and a holder that cannot
renew it stops well before anyone else may take it. Its times are the API server's, not a laptop's.
"""

import getpass
import secrets
import socket
import threading
import time
from contextlib import suppress
from datetime import datetime, timedelta

from nodeops.errors import ApiError, Failed, NodeopsError, Refused
from nodeops.freshness import follow_up
from nodeops.kube.client import Kube
from nodeops.kube.objects import Fields, Json, Object
from nodeops.kube.resources import Resource
from nodeops.ledger import metered
from nodeops.operations.state import NAMESPACE, persist
from nodeops.text import one_line, span
from nodeops.transport import guarded_by

NAME = "nodeops"
SECONDS = 30
RENEW_SECONDS = 5.0
TRUSTED_SECONDS = 20.0  # after a renewal; less than SECONDS, to leave a write time to arrive


class LeaseSpec(Fields, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = SECONDS
    acquire_time: datetime | None = None
    renew_time: datetime | None = None


class Lease(Object, frozen=True):
    spec: LeaseSpec = LeaseSpec()


LEASES = Resource("coordination.k8s.io/v1", "leases", Lease)
RIGHTS = (*LEASES.rights("get patch", NAMESPACE, NAME), *LEASES.rights("create", NAMESPACE))


class LockLost(Failed):
    def __init__(self) -> None:
        super().__init__("The lock was lost, so nothing more was written")


def who() -> str:
    user = "unknown"
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}"


def _held(kube: Kube, lease: Lease | None, me: str | None) -> None:
    if not lease or lease.spec.holder_identity in ("", me) or not lease.spec.renew_time:
        return
    spec = lease.spec
    left = lease.spec.renew_time + timedelta(seconds=spec.lease_duration_seconds) - kube.now()
    if left > timedelta():
        since = f" since {spec.acquire_time:%H:%M:%S} UTC" if spec.acquire_time else ""
        raise Refused(
            one_line(f"Another change is under way: {spec.holder_identity} holds the lock{since}"),
            f"Wait for it. If it has died, the lock expires in {span(left.total_seconds())}.",
        )


def refuse_if_held(kube: Kube) -> None:
    _held(kube, kube.get(LEASES, NAME, NAMESPACE), None)


class Lock:
    def __init__(self, kube: Kube, purpose: str, on_lost: threading.Event) -> None:
        self.lost = False
        self._kube = kube
        self._on_lost = on_lost
        self._me = f"{who()} ({purpose} {secrets.token_hex(3)})"
        self._renewed = 0.0  # wall time, which unlike monotonic time goes on while a laptop sleeps
        self._released = threading.Event()
        self._renewing = threading.Lock()

    def take(self) -> None:
        persist(self._take)
        threading.Thread(target=self._keep, name="nodeops-lock", daemon=True).start()

    def release(self) -> None:
        with self._renewing:
            self._released.set()
        if not self.lost:
            with suppress(NodeopsError):  # then it expires by itself
                self._set({"holderIdentity": ""})

    def check(self, within: float = 1.0) -> None:
        """Raise unless we hold the lock. A renewal in the last `within` seconds is proof enough."""
        with self._renewing:
            now = time.time()
            if not self.lost and not self._released.is_set() and now - self._renewed >= within:
                try:
                    self._set({"renewTime": self._now()})
                    self._renewed = now
                except NodeopsError as error:
                    self.lost = isinstance(error, ApiError) and error.status in (404, 409, 422)
                    # Unless it has been taken, a later renewal can still prove that it is ours.
                    if not self.lost and time.time() - self._renewed > TRUSTED_SECONDS:
                        raise Failed(f"The lock could not be renewed: {error.message}") from error
        if self.lost:
            self._on_lost.set()
            raise LockLost

    def _take(self) -> None:
        lease = self._kube.get(LEASES, NAME, NAMESPACE)
        _held(self._kube, lease, self._me)
        self._renewed, now = time.time(), self._now()
        spec = {
            "holderIdentity": self._me,
            "leaseDurationSeconds": SECONDS,
            "acquireTime": now,
            "renewTime": now,
        }
        if lease:
            version = {"resourceVersion": lease.metadata.resource_version}
            self._kube.patch(LEASES, NAME, {"metadata": version, "spec": spec}, NAMESPACE)
        else:
            body = {
                "apiVersion": LEASES.api_version,
                "kind": "Lease",
                "metadata": {"name": NAME},
                "spec": spec,
            }
            self._kube.create(LEASES, body, NAMESPACE)

    def _keep(self) -> None:
        while not self.lost and not self._released.wait(RENEW_SECONDS):
            with suppress(Failed):
                self.check()

    def _set(self, fields: Json) -> None:
        patch = [{"op": "test", "path": "/spec/holderIdentity", "value": self._me}]
        patch += [{"op": "replace", "path": f"/spec/{key}", "value": value} for key, value in fields.items()]
        with (
            guarded_by(None),
            follow_up(),
            metered(),
        ):  # and not counted as a write of the step that it guards
            self._kube.patch(LEASES, NAME, patch, NAMESPACE)

    def _now(self) -> str:
        return f"{self._kube.now():%Y-%m-%dT%H:%M:%S.%f}Z"  # the API wants exactly six digits
