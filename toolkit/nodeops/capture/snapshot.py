"""All that is known of a cluster at one moment. `why`, `capture` and `diff` need nothing else."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec.structs import force_setattr

from nodeops.capture.records import moment
from nodeops.kube.objects import Budget, Event, Object, Pod, Volume
from nodeops.membership.records import Membership
from nodeops.model import Gap, Settings
from nodeops.text import count, scrub

# The names of the parts, as a Gap gives them.
NODES, PODS, BUDGETS, VOLUMES = "nodes", "pods", "disruption budgets", "volumes"
EVENTS, LOG, FLAGS, STATUS = "events", "autoscaler log", "autoscaler flags", "autoscaler status"


@dataclass(frozen=True, kw_only=True, repr=False)
class Snapshot:
    """A part that could not be read is empty, and has a Gap: ask `lacks` before trusting an empty one."""

    cluster: str  # its context or address; of dumps, their path
    as_of: datetime | None
    membership: Membership
    settings: Settings = field(default_factory=Settings)  # only those that decide the join
    pods: Sequence[Pod] = ()  # the unfinished ones, at least
    budgets: Sequence[Budget] = ()
    volumes: Sequence[Volume] = ()
    events: Sequence[Event] = ()  # the autoscaler's, and the scheduler's refusals
    logs: Mapping[str, str] = field(default_factory=dict)  # already scrubbed
    unread: tuple[Gap, ...] = ()

    def __post_init__(self) -> None:
        """The allow-list keeps a few fields of free text. No snapshot exists with a secret left in those."""
        _scrub_objects((*self.membership.nodes, *self.pods, *self.budgets, *self.volumes, *self.events))
        _scrub_field(self.events, "message")
        for cloud in self.membership.clouds:
            if cloud.inventory:
                _scrub_field((*cloud.inventory.groups, *cloud.inventory.instances), "problem")
        _scrub_field((view.group for view in self.membership.groups), "problem")

    @property
    def gaps(self) -> tuple[Gap, ...]:
        return tuple(dict.fromkeys((*self.membership.gaps, *self.unread)))

    def lacks(self, part: str) -> bool:
        return any(gap.source == part for gap in self.gaps)

    def counts(self) -> dict[str, int]:
        """How much there is of each part that was read."""
        parts = {
            "group": (NODES, len(self.membership.groups)),
            "node": (NODES, len(self.membership.nodes)),
            "pod": (PODS, len(self.pods)),
            "budget": (BUDGETS, len(self.budgets)),
            "volume": (VOLUMES, len(self.volumes)),
            "event": (EVENTS, len(self.events)),
            "log line": (LOG, sum(log.count("\n") for log in self.logs.values())),
        }
        return {noun: number for noun, (part, number) in parts.items() if number or not self.lacks(part)}

    def __repr__(self) -> str:
        held = ", ".join(count(number, noun) for noun, number in self.counts().items())
        return f"Snapshot of {self.cluster} as of {moment(self.as_of)}: {held}"


_scrubbed = functools.lru_cache(maxsize=1024)(scrub)  # thousands of objects say the same few things


def _scrub_objects(objects: Iterable[Object]) -> None:
    for item in objects:
        notes = item.metadata.annotations
        for key, value in notes.items():
            pair = _scrubbed(f"{key}={value}")  # its key may be what shows that a value is secret
            notes[key] = pair.partition("=")[2]
        if status := getattr(item, "status", None):
            _scrub_field(getattr(status, "conditions", ()), "message")


def _scrub_field(records: Iterable[Any], name: str) -> None:
    for record in records:
        if (text := getattr(record, name)) and (safe := _scrubbed(text)) != text:
            force_setattr(record, name, safe)
