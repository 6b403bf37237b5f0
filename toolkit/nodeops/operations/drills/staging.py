"""What a drill sets up beside its load, and how it puts everything back."""

from dataclasses import replace
from datetime import datetime

from nodeops.capture import archive
from nodeops.capture.reading import read_snapshot
from nodeops.errors import NodeopsError
from nodeops.kube.resources import NODES
from nodeops.membership.records import Member
from nodeops.operations import drain
from nodeops.operations.drills.load import MARK
from nodeops.operations.groups import patch_node
from nodeops.operations.look import Look, able, living
from nodeops.operations.risks import assess
from nodeops.operations.scaling import shrink
from nodeops.operations.step import Review, Seen, Step, Work
from nodeops.operations.victims import choose
from nodeops.providers.base import InstallsAutoscaler, OwnsBounds, Write
from nodeops.text import some
from nodeops.waiting import each

KEEP = "cluster-autoscaler.kubernetes.io/scale-down-disabled"


def _installer(look: Look, group: str) -> InstallsAutoscaler:
    provider: InstallsAutoscaler = able(look.resolver, look.group(group).group, InstallsAutoscaler, "do that")
    return provider


class Install(Step, frozen=True, kw_only=True):
    beside: str  # the ID of any group of the provider
    cap: int | None

    def __str__(self) -> str:
        return "Start an autoscaler" + (f" that caps the cluster at {self.cap} nodes" if self.cap else "")

    def review(self, look: Look) -> Review:
        write = _installer(look, self.beside).install_autoscaler(self.cap)
        return Review.of(write) if write else Review()

    def run(self, work: Work) -> None:
        work.converge(lambda: _installer(work.look, self.beside).install_autoscaler(self.cap))


class Uninstall(Step, frozen=True, kw_only=True):
    beside: str

    def __str__(self) -> str:
        return "Delete the drill's autoscaler"

    def run(self, work: Work) -> None:
        work.converge(_installer(work.look, self.beside).uninstall_autoscaler)


class Shield(Step, frozen=True, kw_only=True):
    """The drill's autoscaler would also obey bounds that lay idle before, and so might remove real nodes."""

    groups: tuple[str, ...]  # with none, the shield is lifted

    def __str__(self) -> str:
        return (
            "Keep the autoscaler from removing the present Nodes" if self.groups else "Stop shielding Nodes"
        )

    def review(self, look: Look) -> Review:
        return Review(look.kube.denied(NODES.rights("patch")))

    def run(self, work: Work) -> None:
        kube, value = work.look.kube, "true" if self.groups else None
        nodes = [node for node in kube.list(NODES) if MARK in node.metadata.annotations]
        if self.groups:
            members = (member for group in self.groups for member in work.view(group, relist=True).members)
            nodes = [m.node for m in members if m.node and KEEP not in m.node.metadata.annotations]
        each(lambda node: patch_node(kube, node.name, {"annotations": {KEEP: value, MARK: value}}), nodes)


class Unbound(Step, frozen=True, kw_only=True):
    min: int
    max: int

    def __str__(self) -> str:
        return f"Turn autoscaling off again for {self.name}"

    def run(self, work: Work) -> None:
        def prepare() -> Write | None:
            view = work.find(self.group)
            if not view or not view.group.autoscaled:
                return None
            if (view.group.min, view.group.max) != (self.min, self.max):
                work.note(f"Someone else has changed the bounds of {self.name}, so they were left.")
                return None
            provider: OwnsBounds = able(work.look.resolver, view.group, OwnsBounds, "pause a single group")
            return provider.pause(view.group)

        work.converge(prepare)


class PutBack(Step, frozen=True, kw_only=True):
    """Remove what the drill added and the autoscaler has not taken back, unless other work needs it."""

    size: int
    added: int  # the most that can be the drill's doing
    old: tuple[str, ...]  # the instances that it began with
    until: datetime  # when its load ends at the latest. What comes later is not its doing

    def __str__(self) -> str:
        return f"Drain and remove what the drill added to {self.name} above {self.size}, if any is left"

    def review(self, look: Look) -> Review:
        return Review(look.kube.denied(drain.RIGHTS))

    def run(self, work: Work) -> Seen | None:
        view = work.find(self.group, relist=True)
        if not view or (view.group.target or 0) <= self.size:
            return None
        look = Look(work.look.resolver)
        view = look.group(self.group)
        target = view.group.target or 0
        new = [member for member in choose(look, view, len(view.members)) if self._added(look, member)]
        victims = new[: max(0, len(living(view)) - self.size)]
        cost = assess(look.layout, [member.node for member in victims if member.node], ())
        if target > self.size + self.added or cost.findings() or len(living(view)) - len(victims) > self.size:
            why = some(cost.findings().values()) or "not all of its growth is the drill's to remove."
            work.note(f"{self.name} was left at {target}: {why}")
            return Seen("skipped", why)
        for step in shrink(view, victims, self.size):
            step.run(replace(work, look=look, workloads=cost.workloads, resumed=False))
        return None

    def _added(self, look: Look, member: Member) -> bool:
        if not member.instance or member.instance.id in self.old:
            return False
        born = member.instance.created or (member.node and member.node.metadata.creation_timestamp)
        return (born or look.kube.now()) <= self.until


class SaveCapture(Step, frozen=True, kw_only=True):
    """The path comes from this run's terms, and never from a plan stored in the cluster."""

    def __str__(self) -> str:
        return "Save a capture"

    def run(self, work: Work) -> Seen:
        if not work.terms.capture:
            return Seen("skipped", None)
        try:
            archive.save(read_snapshot(work.look.resolver), archive.target(work.terms.capture))
        except NodeopsError as error:  # cleaning up matters more
            work.note(f"No capture was saved. {error}")
            return Seen("skipped", str(error))
        work.note(f"Capture: {work.terms.capture}")
        return Seen("done", work.terms.capture)
