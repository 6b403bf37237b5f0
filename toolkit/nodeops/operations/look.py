"""One fresh, complete reading of the cluster: what a plan is made from, and is checked against again."""

import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec

from nodeops.errors import ApiError, ReadFailed, Refused
from nodeops.kube.fit import Layout
from nodeops.kube.read_layout import read_layout
from nodeops.membership.records import GroupView, Member
from nodeops.membership.resolver import Resolver
from nodeops.model import NodeGroup
from nodeops.operations.state import Before, Ended, Request, Store
from nodeops.providers.base import Rereads
from nodeops.waiting import start


@contextmanager
def refusing() -> Iterator[None]:
    """No change is made on a partial picture, so here a failed read is a refusal."""
    try:
        yield
    except (ApiError, ReadFailed) as error:
        raise Refused(f"Nothing was changed, because a read failed: {error.message}", error.advice) from error


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def living(view: GroupView) -> list[Member]:
    """The members that count towards the target."""
    return [member for member in view.members if member.instance and member.instance.state != "deleting"]


def before(view: GroupView) -> Before:
    ids = sorted(member.instance.id for member in living(view) if member.instance)
    return Before(view.group.name, view.group.target, digest(ids))


def able(resolver: Resolver, group: NodeGroup, capability: type, to: str) -> Any:
    """The group's provider, if it has this capability."""
    provider = resolver.provider(group)
    if not isinstance(provider, Rereads) or not isinstance(provider, capability):
        raise Refused(f"nodeops cannot {to} on {group.provider}", "Use the provider's own tools.")
    return provider


class Look:
    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.kube = resolver.kube
        state = start(Store(self.kube).read)
        self.membership = resolver.refresh()
        self.state = state.result()
        self.autoscaler = self.membership.autoscaler

    def group(self, name: str) -> GroupView:
        """A group that may be changed: one that the cloud has told us about just now."""
        view = self.membership.group(name)
        if view.error and view.source != "unknown":
            raise ReadFailed(view.error)
        if view.source != "cloud":
            problem = f"{view.group.name} is known only from labels or the autoscaler, so it is read-only"
            raise Refused(problem, f"Change it with {view.group.provider}'s own tools.")
        if view.group.target is None:
            raise ReadFailed(f"The provider did not give the size of {view.group.name}")
        return view

    def find(self, group_id: str) -> GroupView | None:
        """The group with this ID, or None if it is certain that there is none."""
        if any(view.group.id == group_id for view in self.membership.groups):
            return self.group(group_id)
        self.require_clouds()
        return None

    def require_clouds(self) -> None:
        if error := next((cloud.error for cloud in self.membership.clouds if cloud.error), None):
            raise ReadFailed(error)

    def require_autoscaler(self) -> None:
        """Bounds that we could not read are not the same as none."""
        if self.autoscaler.gaps:
            raise ReadFailed(str(self.autoscaler.gaps[0]))

    def ended(self, request: Request) -> Ended | None:
        """How the same request last ended, if it was one of the latest."""
        return next((run for run in reversed(self.state.ended) if run.request == digest(request)), None)

    @cached_property
    def layout(self) -> Layout:
        return read_layout(self.kube, self.membership.nodes)

    def runs_us(self, member: Member) -> bool:
        """Whether this very process runs on that Node."""
        host = socket.gethostname()
        if member.name in (os.environ.get("NODEOPS_NODE"), host):
            return True
        in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        return in_a_pod and any(pod.name == host for pod in self.layout.pods_on(member.name))
