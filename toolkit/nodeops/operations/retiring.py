"""The step that takes named machines away: cordon all, drain one at a time, and only then remove.

The cloud is told which instances to delete and never a lower number. So a victim that the autoscaler
takes first is simply skipped, and cannot cost a second node.
"""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from nodeops.errors import Failed, NodeopsError, TimedOut
from nodeops.kube.objects import BEING_DELETED, Node
from nodeops.membership.records import GroupView, Member
from nodeops.model import Record
from nodeops.operations import drain
from nodeops.operations.look import Look, able, living
from nodeops.operations.replacements import await_replacements
from nodeops.operations.resizing import moved
from nodeops.operations.step import READ_BACK_SECONDS, Review, Step, Work
from nodeops.providers.base import Removes, Write
from nodeops.text import some, span
from nodeops.waiting import each, uncancelled

HANDOVER_SECONDS = 120  # for which a victim that the autoscaler has begun to delete is left to it
ROUNDS = 4  # of draining: a pod or a Node can turn up between a drain and the removal


class Victim(Record, frozen=True):
    instance: str
    node: str | None = None

    @classmethod
    def of(cls, member: Member) -> "Victim":
        assert member.instance
        return cls(member.instance.id, member.node.name if member.node else None)

    def __str__(self) -> str:
        return self.node or self.instance


class _Undrained(Failed):
    """The last look before the removal found something to drain."""


class Retire(Step, frozen=True, kw_only=True):
    victims: tuple[Victim, ...]
    size: int  # the target once they are gone
    replaced: bool = False  # whether a step before this one brings their successors

    def __str__(self) -> str:
        return f"Drain and remove {some(map(str, self.victims))}, leaving {self.name} at {self.size}"

    def members(self, view: GroupView) -> list[Member]:
        """The victims that are still there to be removed, in the plan's order."""
        found = {m.instance.id: m for m in living(view) if m.instance}
        return [found[victim.instance] for victim in self.victims if victim.instance in found]

    def review(self, look: Look) -> Review:
        view = look.group(self.group)
        if not (members := self.members(view)):
            return Review()
        group = msgspec.structs.replace(view.group, target=self.size + len(members))
        write = able(look.resolver, group, Removes, "remove nodes").remove(
            group, [m.instance for m in members]
        )
        ours = [f"{m.name} is the node that nodeops runs on." for m in members if m.node and look.runs_us(m)]
        return Review.of(write, Review(tuple(ours)))

    def run(self, work: Work) -> None:
        try:
            self._remove(work)
        except NodeopsError:
            if not work.in_doubt.is_set():  # else the removal may yet land, and the nodes must stay empty
                with uncancelled(), suppress(NodeopsError):  # then the run stays open, and says so
                    drain.lift_cordons(work, self.group)
            raise
        self._await_gone(work)

    def _remove(self, work: Work) -> None:
        drainer = drain.Drainer(work)
        for _ in range(ROUNDS):
            members = self._still_due(work)
            names = [member.name for member in members if member.node]
            each(lambda name: drain.cordon(work, self.group, name), names)
            for name in names:
                work.tell("cordoned", name)
            for name in names:
                drainer.drain(name)
                work.tell("drained", name)
            if work.resumed and members:  # the run that died may have evicted pods and not seen them replaced
                await_replacements(work, work.workloads, work.terms.drain_timeout, None)
            try:
                return work.converge(lambda: self._write(work, drainer))
            except _Undrained as error:
                last = error
        raise last

    def _still_due(self, work: Work) -> list[Member]:
        """The victims to remove, provided that their going does not take the group below the plan's size."""
        kube = work.look.kube
        for gone in kube.transport.clock.polls(HANDOVER_SECONDS):
            view = work.view(self.group, relist=True)
            members = self.members(view)
            if gone < HANDOVER_SECONDS and any(_being_taken(m, kube.now().timestamp()) for m in members):
                continue
            if not members or (view.group.target or 0) - len(members) >= self.size:
                return members
            # The target can fall a moment before a removal, ours or the autoscaler's, shows on the instance.
            if gone >= READ_BACK_SECONDS:
                break
        raise moved(view, self.size + len(members))

    def _write(self, work: Work, drainer: drain.Drainer) -> Write | None:
        nodes = [member.node for member in self._still_due(work) if member.node]
        if busy := [node for node in nodes if not node.spec.unschedulable] or drainer.occupied(nodes):
            problem = f"{some(node.name for node in busy)} will not stay empty"
            raise _Undrained(problem, "Something uncordons it, or pods that tolerate a cordon keep coming.")
        view = work.view(self.group)  # last of all, so that as little as possible can change before the write
        if not (members := self.members(view)):
            return None
        unseen = _names(members) - {node.name for node in nodes}
        if unseen or (view.group.target or 0) - len(members) < self.size:
            raise _Undrained(f"{self.name} keeps changing")
        for member in members:
            work.tell("removing", member.name)
        provider: Removes = able(work.look.resolver, view.group, Removes, "remove nodes")
        return provider.remove(view.group, [member.instance for member in members if member.instance])

    def _await_gone(self, work: Work) -> None:
        resolver, timeout = work.look.resolver, work.terms.timeout
        left = {victim.instance: victim for victim in self.victims}
        # A successor can take a Node's name, but not its UID.
        nodes = {node.name: node.metadata.uid for node in self._nodes_before(work)}
        for gone in resolver.kube.transport.clock.polls(timeout):
            present = {node.metadata.uid for node in resolver.nodes()}
            nodeless = [victim for victim in left.values() if nodes.get(victim.node or "") not in present]
            if not nodeless and gone < timeout:
                continue
            view = work.view(self.group)
            instances = {member.instance.id for member in view.members if member.instance}
            for victim in nodeless:
                if victim.instance not in instances:
                    work.tell("gone", str(left.pop(victim.instance)))
            if not left:
                if view.group.target != self.size:
                    work.note(f"Someone else moved the target of {self.name}: it is {view.group.target}.")
                return
        raise TimedOut(
            f"After {span(timeout)}, these are not gone: {some(map(str, left.values()))}",
            "If only their Node objects remain, no cloud controller deletes them: use `kubectl delete node`.",
        )

    def _nodes_before(self, work: Work) -> list[Node]:
        instances = {victim.instance for victim in self.victims}
        names = {victim.node for victim in self.victims}
        return [
            member.node
            for member in work.look.membership.members
            if member.node and member.node.name in names
            if not member.instance or member.instance.id in instances
        ]


def _names(members: Sequence[Member]) -> set[str]:
    return {member.node.name for member in members if member.node}


def _being_taken(member: Member, now: float) -> bool:
    """The autoscaler's taint holds the time at which it began. An old one is left over from a crash."""
    begun = (
        taint.value
        for taint in (member.node.spec.taints if member.node else ())
        if taint.key == BEING_DELETED
    )
    return any(not value.isdecimal() or now - int(value) < HANDOVER_SECONDS for value in begun)
