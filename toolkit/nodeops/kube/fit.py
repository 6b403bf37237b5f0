"""Would this pod fit on that Node? The one answer behind both `no-room` and `why`.

It checks requests, the node selector, required node affinity, taints and where volumes are. It is no
scheduler: `not_checked` names what else a pod asks for.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from nodeops.kube.objects import HOSTNAME_LABEL, ZONE_LABEL, Budget, Condition, Node, NodeSpec, Pod, Volume
from nodeops.kube.quantities import Amounts, amounts, requests
from nodeops.model import Record


def not_checked(pod: Pod) -> list[str]:
    spec = pod.spec
    asked = {
        "pod affinity": spec.affinity.pod_affinity,
        "pod anti-affinity": spec.affinity.pod_anti_affinity,
        "topology spread": spec.topology_spread_constraints or None,
    }
    return [name for name, value in asked.items() if value is not None]


class Departure(Record, frozen=True):
    """A Node that is to go, and whether one like it comes first."""

    node: Node
    successor: Literal["same-zone", "any-zone"] | None = None


class Placement(Record, frozen=True):
    """The pods that were not shown to have room, by key, each with the reason."""

    no_room: dict[str, str] = {}
    cannot_tell: dict[str, str] = {}


class Layout:
    """What runs where, indexed once so that many questions stay cheap."""

    def __init__(
        self,
        nodes: Sequence[Node],
        pods: Iterable[Pod],
        volumes: Iterable[Volume] = (),
        budgets: Iterable[Budget] = (),
    ) -> None:
        self.nodes = nodes
        self.volumes = list(volumes)
        self._pods: dict[str, list[Pod]] = defaultdict(list)
        for pod in pods:
            if not pod.finished:
                self._pods[pod.spec.node_name].append(pod)
        self._volumes = {(c.namespace, c.name): v for v in self.volumes if (c := v.spec.claim_ref)}
        self._budgets: dict[str, list[Budget]] = defaultdict(list)
        for budget in budgets:
            self._budgets[budget.metadata.namespace].append(budget)
        self._free: dict[str, Amounts] = {}

    def pods_on(self, node: str) -> list[Pod]:
        """Its unfinished pods. Those of the node "" have none yet."""
        return self._pods.get(node, [])

    def budgets_of(self, pod: Pod) -> list[Budget]:
        return [budget for budget in self._budgets.get(pod.metadata.namespace, ()) if budget.covers(pod)]

    def volumes_of(self, pod: Pod) -> Iterator[Volume]:
        for mount in pod.spec.volumes:
            claim = mount.persistent_volume_claim
            if claim and (volume := self._volumes.get((pod.metadata.namespace, claim.claim_name))):
                yield volume

    def free(self, node: Node) -> Amounts:
        if (left := self._free.get(node.name)) is None:
            left = amounts(node.status.allocatable)
            for pod in self.pods_on(node.name):
                left = _minus(left, requests(pod))
            self._free[node.name] = left
        return left

    def misfit(self, pod: Pod, node: Node, free: Amounts | None = None) -> str | None:
        """The first reason why the pod cannot run there, or None. `free` replaces what is free now."""
        return self._excluded(pod, node) or _short(requests(pod), self.free(node) if free is None else free)

    def place(self, pods: Iterable[Pod], departures: Sequence[Departure]) -> Placement:
        """Find room for these pods once those Nodes have gone and their successors have come."""
        arriving = [_successor(one.node) for one in departures if one.successor]
        homeless = self.homeless(pods, {one.node.name for one in departures}, arriving)
        return Placement(no_room={pod.key: "no remaining node has room" for pod in homeless})

    def homeless(
        self, pods: Iterable[Pod], leaving: Collection[str], arriving: Sequence[Node] = ()
    ) -> list[Pod]:
        """The pods that find no room once the Nodes named `leaving` are gone. Largest first, first fit."""
        staying = [
            node
            for node in (*arriving, *self.nodes)
            if node.name not in leaving and node.ready and not node.spec.unschedulable and not node.going
        ]
        taken: dict[str, Amounts] = {}
        # Room only shrinks, so a pod need not try a Node that turned away one of the same shape.
        tried: dict[bytes, int] = defaultdict(int)
        left_over = []
        sized = [(pod, requests(pod)) for pod in pods]
        for pod, asked in sorted(sized, key=lambda p: (-p[1].get("cpu", 0), -p[1].get("memory", 0))):
            spec, volumes = pod.spec, [volume.spec.node_affinity for volume in self.volumes_of(pod)]
            shape = msgspec.json.encode((asked, spec.node_selector, spec.affinity, spec.tolerations, volumes))
            while tried[shape] < len(staying):
                node = staying[tried[shape]]
                if not self._excluded(pod, node):
                    free = taken.get(node.name) or self.free(node)
                    if not _short(asked, free):
                        taken[node.name] = _minus(free, asked)
                        break
                tried[shape] += 1
            else:
                left_over.append(pod)
        return left_over

    def _excluded(self, pod: Pod, node: Node) -> str | None:
        labels = node.metadata.labels
        for key, value in pod.spec.node_selector.items():
            if labels.get(key) != value:
                return f"node selector {key}={value} does not match"
        required = pod.spec.affinity.node_affinity.required
        if required and not required.matches(node):
            return "required node affinity does not match"
        for taint in node.spec.taints:
            if taint.effect != "PreferNoSchedule" and not any(
                t.tolerates(taint) for t in pod.spec.tolerations
            ):
                return f"taint {taint.key} is not tolerated"
        for volume in self.volumes_of(pod):
            where, zones = volume.spec.node_affinity.required, volume.metadata.labels.get(ZONE_LABEL)
            if (where and not where.matches(node)) or (zones and node.zone not in (None, *zones.split("__"))):
                return f"volume {volume.name} is in another zone or on another node"
        return None


def _successor(node: Node) -> Node:
    name = f"successor of {node.name}"
    replace = msgspec.structs.replace
    return Node(
        replace(
            node.metadata,
            name=name,
            labels=node.metadata.labels | {HOSTNAME_LABEL: name},
            deletion_timestamp=None,
        ),
        NodeSpec(taints=tuple(t for t in node.spec.taints if not t.key.startswith("node.kubernetes.io/"))),
        replace(node.status, conditions=(Condition("Ready", "True"),)),
    )


def _short(asked: Amounts, free: Amounts) -> str | None:
    for name, amount in asked.items():
        if amount and amount > free.get(name, 0):
            return f"not enough {name}"
    return None


def _minus(free: Amounts, asked: Amounts) -> Amounts:
    return free | {name: free.get(name, 0) - amount for name, amount in asked.items()}
