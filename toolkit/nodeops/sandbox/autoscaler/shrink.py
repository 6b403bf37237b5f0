"""Scaling down: a Node that stays unneeded is tainted, drained and removed.

The Nodes that the sandbox started with are never candidates, so that a cluster left alone stays as it is.
"""

import contextlib
import math
import time
from dataclasses import dataclass

from nodeops.errors import ApiError
from nodeops.sandbox.autoscaler.status import Reporter
from nodeops.sandbox.autoscaler.turn import CANDIDATE, DOOMED, Turn, is_daemon, other_taints
from nodeops.sandbox.objects import (
    BUDGETS,
    PODS,
    Json,
    controller_of,
    dig,
    is_finished,
    is_going,
    path_of,
    selects,
)
from nodeops.sandbox.room import place
from nodeops.sandbox.standin import StandIn
from nodeops.sandbox.web import Rejected

ANNOTATION = "cluster-autoscaler.kubernetes.io/"


@dataclass
class Removal:
    group: str
    empty: bool
    deadline: float


class Shrinker:
    def __init__(self, cloud: StandIn, reporter: Reporter) -> None:
        self._cloud, self._say, self._machines = cloud, reporter, cloud.world.machines
        self._budgets = cloud.world.mirror(BUDGETS)
        self._starting = set(self._machines.nodes.items)
        self._removals: dict[str, Removal] = {}
        self._last_removal = -math.inf

    def run(self, turn: Turn, last_growth: float) -> None:
        for name, removal in list(self._removals.items()):
            self._advance(turn, name, removal)
        now, since = time.monotonic(), self._say.unneeded
        unneeded = self._unneeded(turn) if turn.flags.get("scale-down-enabled") != "false" else {}
        for name in since.keys() ^ unneeded.keys():
            if name not in self._removals:
                self._taint(name, CANDIDATE if name in unneeded else None)
            self._say.refresh()
        since = self._say.unneeded = {name: since.get(name, now) for name in unneeded}
        rested = max(
            last_growth + turn.seconds("scale-down-delay-after-add"),
            self._last_removal + turn.seconds("scale-down-delay-after-delete"),
        )
        for name, group in unneeded.items():
            if now >= max(rested, since[name] + turn.seconds("scale-down-unneeded-time")):
                self._begin(turn, name, group)

    def _unneeded(self, turn: Turn) -> dict[str, str]:
        """Nodes that could all go together, emptiest first, with their groups."""
        newer = self._machines.nodes.items.keys() - self._starting - self._removals.keys()
        if not newer:
            return {}
        members = {
            machine.name: group
            for group in turn.groups
            for machine in self._cloud.members(group)
            if machine.name in newer and machine.state == "running"
        }
        spare = {group: self._cloud.size(group) - least for group, (least, _) in turn.groups.items()}
        for removal in self._removals.values():
            spare[removal.group] -= 1
        # Pods that are about to be scheduled need their room too.
        rooms = {name: room.copy() for name, room in turn.rooms.items()} if members else {}
        for pod in self._machines.pods_on(""):
            place(pod, rooms.values())
        found = {}
        for name in sorted(members, key=lambda name: (rooms[name].utilisation, name)):
            room, group = rooms[name], members[name]
            disabled = (
                room.node["metadata"].get("annotations", {}).get(f"{ANNOTATION}scale-down-disabled") == "true"
            )
            if (
                disabled
                or spare[group] < 1
                or room.utilisation > turn.number("scale-down-utilization-threshold")
            ):
                continue
            pods = [pod for pod in room.pods if turn.matters(pod) and not is_going(pod)]
            rest = {other: one.copy() if pods else one for other, one in rooms.items() if other != name}
            if not any(map(self._blocks, pods)) and all(place(pod, rest.values()) for pod in pods):
                found[name], rooms = group, rest
                spare[group] -= 1
        return found

    def _blocks(self, pod: Json) -> bool:
        meta = pod["metadata"]
        allowed = [
            dig(budget, "status.disruptionsAllowed", 0)
            for budget in self._budgets
            if budget["metadata"]["namespace"] == meta["namespace"]
            and selects(budget["spec"].get("selector"), meta.get("labels", {}))
        ]
        local = any(
            "hostPath" in volume or volume.get("emptyDir", {"medium": "Memory"}).get("medium") != "Memory"
            for volume in pod["spec"].get("volumes", ())
        )
        risky = local or not controller_of(pod) or (meta["namespace"] == "kube-system" and not allowed)
        safe = meta.get("annotations", {}).get(f"{ANNOTATION}safe-to-evict")
        return not all(allowed) or safe == "false" or (risky and safe != "true")

    def _tenants(self, name: str) -> list[Json]:
        return [pod for pod in self._machines.pods_on(name) if not is_daemon(pod) and not is_finished(pod)]

    def _begin(self, turn: Turn, name: str, group: str) -> None:
        pods = self._tenants(name)
        if pods and not all(removal.empty for removal in self._removals.values()):
            return  # one drain at a time
        self._taint(name, DOOMED)
        self._removals[name] = Removal(
            group, not pods, time.monotonic() + turn.seconds("max-pod-eviction-time")
        )
        room = turn.rooms[name]
        self._say.event("ScaleDown", "marked the node as toBeDeleted/unschedulable", room.node, always=True)
        reason, message = "ScaleDownEmpty", f'Scale-down: removing empty node "{name}"'
        if pods:
            moving, used = ",".join(pod["metadata"]["name"] for pod in pods), f"{room.utilisation:.3g}"
            reason = "ScaleDown"
            load = f"utilization: {{{used} 0 0 cpu {used}}}"
            message = f"Scale-down: removing node {name}, {load}, pods to reschedule: {moving}"
        self._say.log(message, "actuator.go:175")
        self._say.event(reason, message, always=True)

    def _advance(self, turn: Turn, name: str, removal: Removal) -> None:
        node, pods = self._machines.nodes.items.get(name), self._tenants(name)
        if not node or removal.group not in turn.groups:
            self._taint(name, None)
        elif not pods:
            self._remove(node, removal)
        elif time.monotonic() > removal.deadline:
            self._give_up(node, "pods remaining after timeout")
        else:
            for pod in pods:
                self._evict(pod)
            return
        del self._removals[name]

    def _evict(self, pod: Json) -> None:
        if not is_going(pod):
            self._say.event("ScaleDown", "deleting pod for node scale down", pod)
            eviction = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": pod["metadata"]["name"]},
            }
            with contextlib.suppress(ApiError):  # a budget said no, so the next turn asks again
                self._cloud.world.api.post(f"{path_of(PODS, pod)}/eviction", eviction)

    def _remove(self, node: Json, removal: Removal) -> None:
        name = node["metadata"]["name"]
        try:
            self._cloud.remove(removal.group, name)
        except Rejected as error:
            self._give_up(node, error.message)
            return
        self._last_removal = time.monotonic()
        if removal.empty:
            self._say.event("ScaleDownEmpty", f"Scale-down: empty node {name} removed", always=True)
        else:
            self._say.event("ScaleDown", f"Scale-down: node {name} removed with drain", always=True)

    def _give_up(self, node: Json, why: str) -> None:
        self._say.event("ScaleDownFailed", f"failed to drain and delete node: {why}", node, warning=True)
        self._taint(node["metadata"]["name"], None)

    def _taint(self, name: str, key: str | None) -> None:
        if node := self._machines.nodes.items.get(name):
            effect = "NoSchedule" if key == DOOMED else "PreferNoSchedule"
            ours = [{"key": key, "value": str(int(time.time())), "effect": effect}] if key else []
            unchanged = {"resourceVersion": node["metadata"]["resourceVersion"]}
            self._machines.nodes.patch(
                node, {"metadata": unchanged, "spec": {"taints": other_taints(node) + ours or None}}
            )
