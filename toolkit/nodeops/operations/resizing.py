"""The step that sets a target without removing anything, and the wait for new Nodes."""

from collections.abc import Collection

import msgspec

from nodeops.errors import Failed, TimedOut
from nodeops.membership.records import GroupView
from nodeops.operations.look import Look, able, living
from nodeops.operations.step import Moved, Review, Step, Work
from nodeops.providers.base import Resizes, Write
from nodeops.text import count, some, span

REREAD_SECONDS = 20.0  # while no Node changes, a wait asks the cloud only this often


class Resize(Step, frozen=True, kw_only=True):
    """Grow, or give up a part of the target that no instance fills."""

    start: int | None  # the target that we expect to find; None for any below `size`
    size: int
    zones: dict[str, int] = {}
    idle: tuple[str, ...] = ()  # instances that had no Ready Node before, which we do not wait for
    succeeds: tuple[str, ...] = ()  # the instances that the new ones will replace

    def __str__(self) -> str:
        if self.start is not None and self.size < self.start:
            return (
                f"Lower the target of {self.name} from {self.start} to {self.size} by dropping unfilled room"
            )
        start = "" if self.start is None else f" from {self.start}"
        return f"Grow {self.name}{start} to {self.size}, and wait for the new Nodes to be Ready"

    def review(self, look: Look) -> Review:
        group = look.group(self.group).group
        if self.start is not None:  # earlier steps will have brought it there
            group = msgspec.structs.replace(group, target=self.start)
        return Review.of(
            able(look.resolver, group, Resizes, "resize groups").resize(group, self.size, self.zones)
        )

    def run(self, work: Work) -> None:
        step = self
        if self.succeeds:  # one that has been replaced by someone else needs no successor
            alive = {member.instance.id for member in living(work.view(self.group)) if member.instance}
            step = msgspec.structs.replace(self, size=self.size - len(set(self.succeeds) - alive))
        work.converge(lambda: step._write(work))
        if self.start is None or step.size > self.start:
            _await_ready(work, self.group, step.size, self.idle)

    def _write(self, work: Work) -> Write | None:
        view = work.view(self.group)
        group, target = view.group, view.group.target or 0
        if target == self.size or (self.start is None and target > self.size):
            return None
        # Where machines are made one by one, a write of ours that was cut short leaves it part of the way.
        ours = self.start is None or target == self.start or self.start < target < self.size
        if not ours or len(living(view)) > self.size:
            raise moved(view, self.start)
        work.tell(f"setting the target to {self.size}", None)
        provider: Resizes = able(work.look.resolver, group, Resizes, "resize groups")
        return provider.resize(group, self.size, self.zones)


def moved(view: GroupView, expected: int | None) -> Moved:
    problem = f"Someone else changed {view.group.name}: its target is {view.group.target}, not {expected}"
    return Moved(problem, "It was left there. Plan again if you still want the change.")


def idle_instances(view: GroupView) -> tuple[str, ...]:
    return tuple(m.instance.id for m in living(view) if m.instance and not (m.node and m.node.ready))


def _await_ready(work: Work, group_id: str, size: int, idle: Collection[str] = ()) -> None:
    """Watch Nodes, and ask the cloud again only when they change, or now and then for its errors."""
    resolver, timeout = work.look.resolver, work.terms.timeout
    clock = resolver.kube.transport.clock
    last_ready, last_read = None, 0.0
    arrived: set[str] | None = None
    for gone in clock.polls(timeout, slowest=2):
        ready_now = {node.name for node in resolver.nodes() if node.ready}
        if ready_now == last_ready and gone - last_read < min(REREAD_SECONDS, max(1.0, last_read)):
            continue
        last_ready, last_read, view = ready_now, gone, work.view(group_id)
        members = living(view)
        awaited = [m for m in members if m.instance and m.instance.id not in idle]
        ready = {m.name for m in awaited if m.node and m.node.ready}
        for name in sorted(ready - arrived) if arrived is not None else ():
            work.tell("Ready", name)
        arrived, missing = ready, size - (len(members) - len(awaited)) - len(ready)
        if missing <= 0:
            if view.group.target != size:
                work.note(
                    f"Someone else has since moved the target of {view.group.name} to {view.group.target}."
                )
            return
        if (view.group.target or 0) < size:
            raise moved(view, size)
        for member in awaited:
            if member.instance and not member.node and member.instance.state == "failed":
                why = member.instance.problem or view.group.problem or "the cloud gives no reason"
                raise Failed(f"Instance {member.name} of {view.group.name} could not be created: {why}")
    late = [m for m in awaited if m.name not in ready]
    problem = next((m.error for m in late if m.error), view.group.problem)
    states = some(f"{m.name} is {m.state}" for m in late) or "the cloud has not created the instances"
    raise TimedOut(
        f"After {span(timeout)}, {view.group.name} lacks {count(missing, 'Ready node')}: {states}",
        problem or "Look at their boot logs, or run `nodeops why`.",
    )
