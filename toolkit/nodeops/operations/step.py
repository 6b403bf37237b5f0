"""What a step is, and what it has to work with.

A step is stored in the cluster before it runs, and may be run again after a crash at any point. So it
names the state that it wants, never an amount to add, and it starts by reading whether that holds.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Union

import msgspec

from nodeops.errors import Busy, Cancelled, Failed, NodeopsError, OutcomeUnknown, Refused, TimedOut
from nodeops.kube.objects import Json
from nodeops.kube.resources import NODES
from nodeops.ledger import metered
from nodeops.membership.join import Join
from nodeops.membership.records import CloudRead, GroupView
from nodeops.model import Record
from nodeops.operations.lock import Lock
from nodeops.operations.look import Look, able
from nodeops.operations.state import Store, Workload, until_sent
from nodeops.providers.base import Rereads, Stale, Write

READ_BACK_SECONDS = 30.0
RACES = 6  # how often a write may lose to another writer before we give up

StepState = Literal["pending", "running", "done", "failed", "unknown", "cancelled", "skipped", "inconclusive"]


class Moved(Failed):
    """Someone else changed the group, so the plan no longer makes sense and cannot be resumed."""


class Inconclusive(Failed):
    """Something besides a drill moved a size, so the drill shows nothing either way."""


class Seen(Record, frozen=True):
    """How a step ended, where there is more to say than that it did."""

    state: Literal["done", "skipped"]
    detail: str | None


class Terms(Record, frozen=True):
    """How much risk the operator accepts, and how long they will wait."""

    allow: tuple[str, ...] = ()
    drain_timeout: float = 600  # for each node, with the replacements of its pods
    timeout: float = 900  # for Nodes to become Ready or to go
    capture: str | None = None  # where a drill saves its capture


class Review(Record, frozen=True):
    blockers: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, *parts: "Review | Write") -> "Review":
        blockers = dict.fromkeys(line for part in parts for line in part.blockers)
        return cls(tuple(blockers), tuple(dict.fromkeys(line for part in parts for line in part.notes)))


class Step(Record, frozen=True, kw_only=True, omit_defaults=True, tag_field="step", tag=str.lower):
    """A subclass's name and fields are part of the stored format."""

    group: str = ""  # its ID; empty for the cluster as a whole. One group's steps run in order
    name: str = ""
    always: bool = False  # it restores something, so it runs even after a failure or a cancel
    check: str = ""  # in a drill, the check that this step passes or fails

    def review(self, look: Look) -> Review:
        """Read only. Raise Refused if the step cannot be done at all."""
        return Review()

    def run(self, work: "Work") -> Seen | None:
        raise NotImplementedError

    def undo(self, work: "Work") -> None:
        """Put back what the step set aside, if that still holds what we wrote. Machines do not come back."""


Stages = tuple[tuple[Step, ...], ...]  # one after another; within a stage, groups run in parallel


def flatten(stages: Stages) -> list[Step]:
    return [step for stage in stages for step in stage]


def restore(stored: Iterable[Iterable[Json]]) -> Stages:
    kinds: Any = Union[tuple(Step.__subclasses__())]  # noqa: UP007
    try:
        return tuple(tuple(msgspec.convert(step, kinds) for step in stage) for stage in stored)
    except msgspec.ValidationError as error:
        raise Refused(
            f"The unfinished plan has a step that we do not know ({error})", "Upgrade nodeops."
        ) from None


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a running step may use."""

    look: Look  # as of the start; `view` reads a group again
    store: Store
    lock: Lock
    terms: Terms
    run_id: str
    resumed: bool
    workloads: tuple[Workload, ...]
    breakable: frozenset[str]  # the budgets that the plan said it would break
    tell: Callable[[str, str | None], None]  # progress: a message, and the node that it is about
    note: Callable[[str], None]  # for the record
    heard: set[object] = field(default_factory=set)  # the events that a step has shown
    in_doubt: threading.Event = field(default_factory=threading.Event)  # a write may yet land

    def find(self, group_id: str, relist: bool = False) -> GroupView | None:
        """The group as its provider has it now, or None if it is gone."""
        resolver = self.look.resolver
        if not (known := self.look.find(group_id)):
            return None
        group = known.group
        nodes = resolver.kube.list(NODES) if relist else resolver.nodes()
        cloud = CloudRead(
            group.provider, group.place, able(resolver, group, Rereads, "change groups").reread(group)
        )
        membership = Join([cloud], self.look.autoscaler, resolver.settings).of(nodes, None)
        return next((v for v in membership.groups if v.group.id == group_id and v.source == "cloud"), None)

    def view(self, group_id: str, relist: bool = False) -> GroupView:
        if view := self.find(group_id, relist):
            return view
        raise Moved(f"Group {group_id} no longer exists")

    def converge(self, prepare: Callable[[], Write | None]) -> None:
        """Send the write that is still needed. `prepare` reads afresh, and returns None if there is none."""
        clock = self.look.kube.transport.clock

        def check_and_send() -> None:
            if write := prepare():
                if write.blockers:
                    raise Failed(" ".join(write.blockers))
                self.lock.check(within=0)
                self._send(write)

        for races_left in reversed(range(RACES)):
            try:
                until_sent(clock, check_and_send)
            except Stale as error:
                if not races_left:
                    raise Failed(error.message, "Something else keeps changing it.") from error
                clock.sleep(1)
                continue
            except OutcomeUnknown as error:
                self._read_back(prepare, error)
            return

    def _send(self, write: Write) -> None:
        with metered() as meter:
            try:
                write.send()
            except NodeopsError as error:
                if any(call.may_have_changed for call in meter.calls):
                    if isinstance(error, Cancelled | TimedOut):
                        self.in_doubt.set()
                    elif not isinstance(
                        error, Failed | Stale | Busy
                    ):  # accepted, and then we lost sight of it
                        raise OutcomeUnknown(error.message) from error
                raise
            finally:
                self.look.resolver.invalidate()

    def _read_back(self, prepare: Callable[[], Write | None], cause: OutcomeUnknown) -> None:
        self.tell(f"{cause.message}; reading back", None)
        clock = self.look.kube.transport.clock
        try:
            clock.wait_for(lambda: prepare() is None, "the write to show", READ_BACK_SECONDS)
        except NodeopsError:
            self.in_doubt.set()
            raise OutcomeUnknown(cause.message, "It was not seen to land, and was not sent again.") from cause
