"""The step that takes named machines away: cordon all, drain one at a time, and only then remove.

The cloud is told which instances to delete and never a lower number. So a victim that the autoscaler
takes first is simply skipped, and cannot cost a second node.
"""

from collections.abc import Sequence

import msgspec

from nodeops.errors import Failed, NodeopsError, TimedOut
from nodeops.kube.objects import Node
from nodeops.membership.records import GroupView, Member
from nodeops.model import Record
from nodeops.operations import drain
from nodeops.operations.look import Look, able, living
from nodeops.operations.resizing import moved
from nodeops.operations.step import READ_BACK_SECONDS, Review, Step, Work
from nodeops.providers.base import Removes, Write
from nodeops.text import some, span
from nodeops.waiting import each, uncancelled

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
        found = {m.instance.id: m for m in living(view) if m.instance and m.state != "deleting"}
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
                with uncancelled():
                    self.undo(work)
            raise
        self._await_gone(work)

    def undo(self, work: Work) -> None:
        view = work.look.find(self.group)
        instances = {victim.instance for victim in self.victims}
        ids = {
            m.instance.provider_id
            for m in (view.members if view else ())
            if m.instance and m.instance.id in instances
        }
        late = {node.name for node in work.look.resolver.nodes() if node.spec.provider_id in ids}
        names = late | {victim.node for victim in self.victims if victim.node}
        each(lambda name: drain.set_cordon(work.look.kube, name, None), sorted(names))

    def _remove(self, work: Work) -> None:
        drainer = drain.Drainer(work)
        for _ in range(ROUNDS):
            members = self._still_due(work)
            names = [member.name for member in members if member.node]
            each(lambda name: drain.set_cordon(work.look.kube, name, work.run_id), names)
            for name in names:
                work.tell("cordoned", name)
            for name in names:
                drainer.drain(name)
                work.tell("drained", name)
            if work.resumed and members:  # the run that died may have evicted pods and not seen them replaced
                drainer.await_replacements(work.workloads, work.terms.drain_timeout, None)
            try:
                return work.converge(lambda: self._write(work, drainer))
            except _Undrained as error:
                last = error
        raise last

    def _still_due(self, work: Work) -> list[Member]:
        """The victims to remove, provided that their going does not take the group below the plan's size."""
        for _ in work.look.kube.transport.clock.polls(READ_BACK_SECONDS):
            view = work.view(self.group, relist=True)
            members = self.members(view)
            # The target can fall a moment before a removal, ours or the autoscaler's, shows on the instance.
            if not members or (view.group.target or 0) - len(members) >= self.size:
                return members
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
