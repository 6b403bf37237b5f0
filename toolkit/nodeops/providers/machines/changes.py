"""Resizing and removing, which work alike in both APIs.

There are no operations to wait for, and a write that a controller then undoes still succeeds. So each
write is conditional on the object that was just read, and is read back.

A chosen Machine is removed in two writes: annotate it, then lower replicas. `Group.staying` tells from the
objects alone how far that got, so it can be run again after stopping anywhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from nodeops.autoscaler.reading import managers
from nodeops.errors import ApiError, Failed, NodeopsError, OutcomeUnknown, Refused
from nodeops.kube.client import Kube
from nodeops.kube.objects import Json, Object
from nodeops.kube.resources import Resource, Right
from nodeops.model import GroupSpec, Instance, Inventory, NodeGroup
from nodeops.providers.base import OPERATION_SECONDS, Site, Stale, Write
from nodeops.providers.machines.groups import Group, address, inventory_of, link
from nodeops.providers.machines.objects import Machine, Scalable, selecting
from nodeops.text import count, some
from nodeops.waiting import each, uncancelled

G = TypeVar("G", bound=Group)

OUR_MARK = "nodeops"  # the value of a delete annotation that we wrote
REACT_SECONDS = 120.0  # for a controller to take up a change
ATTEMPTS = 5  # controllers write status all the time, so one conflict means little


class Machines(ABC, Generic[G]):
    NODE_ANNOTATION: str  # by which a Node names its Machine
    reload_seconds = 0.0

    def __init__(self, site: Site, kube: Kube) -> None:
        self._site = site
        self._kube = kube  # the cluster that holds the objects
        self._clock = site.transport.clock

    @property
    @abstractmethod
    def _machines(self) -> Resource[Machine]: ...

    @abstractmethod
    def _find(self, group: NodeGroup) -> G | None:
        """The group's objects now."""

    def _around(self, item: Scalable, labels: dict[str, str]) -> list[Machine]:
        """Machines with these labels, the group's among them. Owners decide that, and not the selector."""
        listing = partial(self._kube.list, self._machines, item.metadata.namespace)
        found = listing(selecting(labels | item.spec.selector.match_labels))
        short = item.spec.selector.match_labels and len(found) < (item.spec.replicas or 0)
        return listing(selecting(labels)) if short else found

    def reread(self, group: NodeGroup) -> Inventory:
        if not (now := self._find(group)):
            return Inventory()
        return inventory_of([now], now.machines, link(now.machines, self._site.nodes(), self.NODE_ANNOTATION))

    def resize(self, group: NodeGroup, size: int, zones: Mapping[str, int]) -> Write:
        def check(now: G) -> G:
            if size < min(len(now.staying), now.target or 0):
                problem = f"{group.name} has {count(len(now.staying), 'machine')}, more than {size}"
                raise Stale(problem, "Plan again, so that those to go are chosen and drained first.")
            return self._scalable(now)

        def send() -> None:
            self._change(group, lambda now: self._set_replicas(check(now), size), sized=True)
            self._read_back(group, size)

        return self._write(send, self._scaling_rights(check(self._read(group))))

    def remove(self, group: NodeGroup, instances: Sequence[Instance]) -> Write:
        wanted = {instance.id for instance in instances}
        now = self._scalable(self._read(group))
        chosen = self._must_mark(now, wanted, group.target or 0)
        marking = self._machines.rights("patch", now.item.metadata.namespace) if chosen else ()
        return self._write(lambda: self._remove(group, wanted), (*self._scaling_rights(now), *marking))

    def _remove(self, group: NodeGroup, wanted: set[str]) -> None:
        def earlier_ones_went(now: G) -> bool:
            return now.target == 0 or all(machine.name in now.staying for machine in now.undeleted)

        # With two annotated Machines and room for one, the controller would choose.
        now = self._until(group, earlier_ones_went, "delete the Machines that are already chosen")
        if not (going := wanted & now.staying.keys()):
            return
        size, lowering = max(0, (group.target or 0) - len(going)), False

        def lower(now: G) -> None:
            nonlocal lowering
            if wanted & now.staying.keys() != going:
                raise Stale(f"The Machines of {group.name} changed meanwhile")
            chosen = self._must_mark(self._scalable(now), going, group.target or 0)
            self._unmark(now, keep=going)
            self._mark(now, [machine for machine in chosen if not now.marked(machine)], OUR_MARK)
            lowering = True
            self._set_replicas(now, size)

        try:
            self._change(group, lower, sized=True, first=now)
        except NodeopsError as error:
            if lowering and isinstance(error, OutcomeUnknown):  # that write may yet land
                raise
            self._withdraw(group)
            if isinstance(error, ApiError | OutcomeUnknown):
                raise Failed(
                    f"Nothing was removed from {group.name}: {error.message}", error.advice
                ) from error
            raise
        self._see_go(group, going, size)

    def _must_mark(self, now: G, wanted: Collection[str], target: int) -> list[Machine]:
        """The Machines to annotate. Refuses unless lowering replicas then takes those and no others."""
        name = now.item.name
        going = [machine for key, machine in now.staying.items() if key in wanted]
        if not going or len(going) == len(now.staying) >= target:
            return []
        others = [machine for key, machine in now.staying.items() if machine and key not in wanted]
        if now.unlisted:
            problem = f"{name} is a MachinePool without Machines, so its cloud would choose which ones go"
            raise Refused(problem, "It can only be grown, or taken to zero.")
        if now.rolling:
            problem = f"{name} is in the middle of a rollout, so another MachineSet might shrink instead"
            raise Refused(problem, "Try again when the rollout is over.")
        if len(now.staying) != target == now.target:  # in a plan, an earlier step may yet set that target
            problem = f"{name} has {count(len(now.staying), 'Machine')} for a target of {target}"
            advice = f"Try again when they agree, or first scale it to {len(now.staying)}."
            raise Refused(f"{problem}, so lowering the target might not take the chosen ones", advice)
        if failed := [machine.name for machine in others if machine.status.failure]:
            problem = f"{name} has failed Machines that might go instead: {some(failed)}"
            raise Refused(problem, "Remove those first, or with these.")
        if marked := [machine.name for machine in others if now.marked(machine) and not _ours(now, machine)]:
            problem = f"Other Machines of {name} are marked for deletion and might go instead: {some(marked)}"
            raise Refused(
                problem, f"Remove those first, or take the annotation {now.DELETE_KEYS[0]} off them."
            )
        return list(filter(None, going))

    def _see_go(self, group: NodeGroup, going: set[str], size: int) -> None:
        def taken(now: G) -> bool:
            left = going.intersection(machine.name for machine in now.undeleted)
            if left and now.target == size and len(now.undeleted) <= size:
                problem = f"{group.name} shrank to {size}, but its controller took others than {some(left)}"
                raise Failed(problem, "See which Machines went with `nodeops nodes`.")
            return not left

        try:
            self._read_back(group, size, taken)
        except Failed:
            self._withdraw(group)
            raise

    def _withdraw(self, group: NodeGroup) -> None:
        """Leave no annotation of ours to pick the next victim. Any that stays, the next removal clears."""
        with suppress(NodeopsError), uncancelled():
            self._unmark(self._read(group))

    def _unmark(self, now: G, keep: Collection[str] = ()) -> None:
        ours = [m for key, m in now.staying.items() if m and key not in keep and _ours(now, m)]
        self._mark(now, ours, None)

    def _mark(self, now: G, machines: Sequence[Machine], value: str | None) -> None:
        self._patch_all(machines, {"metadata": {"annotations": dict.fromkeys(now.DELETE_KEYS, value)}})

    def _patch_all(self, machines: Sequence[Machine], patch: Json) -> None:
        each(lambda one: self._kube.patch(self._machines, one.name, patch, one.metadata.namespace), machines)

    def _set_replicas(self, now: G, size: int) -> None:
        meta = now.item.metadata
        self._kube.scale(now.resource, meta.name, meta.namespace, size, meta.resource_version)

    def _scaling_rights(self, now: G) -> tuple[Right, ...]:
        return self._rights(now, "patch", "scale")

    def _read_back(self, group: NodeGroup, size: int, also: Callable[[G], bool] = lambda now: True) -> None:
        def holds(now: G) -> bool:
            if now.target != size:
                suspects = some(now.controllers) or "the autoscaler"
                problem = f"{group.name} was set to {size}, and something has already set it to {now.target}"
                raise Failed(problem, f"Look at what else controls its size, such as {suspects}.")
            return now.item.spec.replicas == size and also(now)

        self._until(group, holds, f"take up the size {size}")

    def _read(self, group: NodeGroup) -> G:
        if now := self._find(group):
            return now
        raise Stale(f"{group.name} no longer exists")

    def _scalable(self, now: G) -> G:
        if now.item.metadata.deletion_timestamp:
            raise Refused(f"{now.item.name} is being deleted")
        return self._running(now)

    def _running(self, now: G) -> G:
        if now.halted:
            raise Refused(f"A change to {now.item.name} would have no effect: {now.halted[0]}", now.halted[1])
        return now

    def _change(
        self, group: NodeGroup, write: Callable[[G], object], sized: bool = False, first: G | None = None
    ) -> None:
        """Read and write until the write meets no conflict. If `sized`, the target must be the group's."""
        for attempt in range(ATTEMPTS):
            now = first if first and not attempt else self._read(group)
            if sized and now.target != group.target:
                raise Stale(f"{group.name} went from {group.target} to {now.target} meanwhile")
            try:
                write(now)
                return
            except ApiError as error:
                if error.status != 409:
                    raise
            self._clock.sleep(0.1 * attempt)
        raise Stale(f"Something else keeps changing {group.name}", "Try again when it has settled.")

    def _until(self, group: NodeGroup, holds: Callable[[G], bool], what: str) -> G:
        def probe() -> G | None:
            if not (now := self._find(group)):
                raise Failed(f"{group.name} was deleted meanwhile")
            return now if holds(now) else None

        return self._clock.wait_for(probe, f"the controller of {group.name} to {what}", REACT_SECONDS, 2.0)

    def _until_bounded(self, group: NodeGroup, bounds: Mapping[str, str]) -> None:
        self._until(group, lambda now: now.bounds == bounds, "take up the change of bounds")

    def _patch(self, now: G, annotations: Mapping[str, str | None], template: Json | None = None) -> None:
        meta = now.item.metadata
        patch: Json = {"metadata": {"resourceVersion": meta.resource_version, "annotations": annotations}}
        patch |= {"spec": {"template": template}} if template else {}
        self._kube.patch(now.resource, meta.name, patch, meta.namespace)

    def _whole(self, now: G) -> Json:
        """Every field, for making a copy. It may hold secrets, so it goes nowhere but back to the API."""
        meta = now.item.metadata
        whole = self._kube.get(untyped(now.resource), meta.name, meta.namespace)
        if whole is None:
            raise Stale(f"{meta.name} no longer exists")
        return whole

    def _check_new(self, spec: GroupSpec, model: G) -> None:
        """Another cluster's group in the same namespace may have the name."""
        if self._kube.get(model.resource, spec.name, model.item.metadata.namespace):
            raise Refused(f"There is already a group {spec.name}", "Choose another name.")

    def _delete(self, now: G) -> None:
        meta = now.item.metadata
        self._kube.delete(now.resource, meta.name, meta.namespace, meta.uid)

    def _until_gone(self, group: NodeGroup, resource: Resource[Scalable]) -> None:
        _, namespace, name = address(group)
        what = f"{group.name} to be deleted"
        self._clock.wait_for(lambda: not self._kube.get(resource, name, namespace), what, OPERATION_SECONDS)

    def _rights(self, now: G, verbs: str, sub: str | None = None) -> tuple[Right, ...]:
        return now.resource.rights(verbs, now.item.metadata.namespace, now.item.name, sub)

    def _write(
        self,
        send: Callable[[], None],
        rights: Iterable[Right],
        notes: Iterable[str] = (),
        saved: Json | None = None,
    ) -> Write:
        return Write(send, self._kube.denied(rights), tuple(notes), saved)


def undoers(*items: Object | None) -> list[str]:
    return [f"{tool} deploys {one.key}, and may undo this." for one in items if one for tool in managers(one)]


def untyped(resource: Resource[Scalable]) -> Resource[Json]:
    return Resource(resource.api_version, resource.plural, dict)


def _ours(now: Group, machine: Machine) -> bool:
    return machine.metadata.annotations.get(now.DELETE_KEYS[0]) == OUR_MARK
