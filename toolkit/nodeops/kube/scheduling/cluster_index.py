"""The cluster as it is now, indexed for the scheduling rules.

Each index is built when it is first used and is then kept, so a cluster pays only for the rules that its
pods have, and only once however many changes are tried on it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

from nodeops.kube.objects import Node, Pod, Volume
from nodeops.kube.scheduling.extras import Extras
from nodeops.kube.scheduling.hosts import Host
from nodeops.kube.scheduling.needs import Needs, SpreadScope, Term, anti_affinity_of, needs_of
from nodeops.kube.scheduling.pod_sets import Namespaces, PodIndex, SetIndex
from nodeops.kube.scheduling.storage import Storage, VolumeNeeds

_encode = msgspec.msgpack.Encoder().encode


class ClusterIndex:
    def __init__(
        self, nodes: Sequence[Node], pods: Iterable[Pod], volumes: Sequence[Volume], extras: Extras
    ) -> None:
        self._nodes, self._volumes, self._extras = nodes, volumes, extras
        self.pods = [pod for pod in pods if not pod.finished]
        self.pods_on: dict[str, list[Pod]] = defaultdict(list)
        for pod in self.pods:
            self.pods_on[pod.spec.node_name].append(pod)
        self._needs: dict[tuple[bytes, VolumeNeeds], Needs] = {}
        self._domains: dict[tuple[SpreadScope, str], Counter[str]] = {}

    @cached_property
    def hosts(self) -> dict[str, Host]:
        return {node.name: Host(node, self.pods_on.get(node.name, ())) for node in self._nodes}

    def host(self, node: Node) -> Host:
        known = self.hosts.get(node.name)
        return known if known and known.node is node else Host(node, self.pods_on.get(node.name, ()))

    @cached_property
    def in_service(self) -> list[Host]:
        """The scheduler puts a pod that tolerates it on any Node, but only on these would it keep running."""
        return [host for host in self.hosts.values() if host.node.ready and not host.node.going]

    @cached_property
    def nominated(self) -> dict[str, list[Pod]]:
        """By Node, the pending pods for which the scheduler is making room there."""
        found = defaultdict(list)
        for pod in self.pods_on.get("", ()):
            if pod.status.nominated_node_name:
                found[pod.status.nominated_node_name].append(pod)
        return dict(found)

    @cached_property
    def storage(self) -> Storage:
        return Storage(self._volumes, self.pods, self._extras)

    @cached_property
    def labelled(self) -> PodIndex:
        return PodIndex(pod for pod in self.pods if pod.spec.node_name)

    @cached_property
    def namespaces(self) -> Namespaces:
        return Namespaces(self._extras.namespaces, {pod.metadata.namespace for pod in self.pods})

    @cached_property
    def holders(self) -> dict[Term, list[Pod]]:
        """For each anti-affinity term, the pods on Nodes that have it."""
        alike: dict[bytes, list[Pod]] = defaultdict(list)
        for pod in self.pods:
            if (anti := pod.spec.affinity.pod_anti_affinity) and anti.required and pod.spec.node_name:
                alike[_encode((pod.metadata.namespace, pod.metadata.labels, anti))].append(pod)
        found: dict[Term, list[Pod]] = defaultdict(list)
        for pods in alike.values():
            for term in anti_affinity_of(pods[0], self.namespaces):
                found[term] += pods
        return dict(found)

    @cached_property
    def _repelling(self) -> SetIndex[Term]:
        index: SetIndex[Term] = SetIndex()
        for term in self.holders:
            index.add(term.pods, term)
        return index

    def needs(self, pod: Pod) -> Needs:
        """Replicas that have the same labels and volume needs get the very same object."""
        meta, spec, status = pod.metadata, pod.spec, pod.status
        volumes = self.storage.needs(pod)
        resized = [one.allocated_resources for one in status.container_statuses]
        template = msgspec.structs.replace(spec, node_name="", volumes=())
        shape = _encode(
            (meta.namespace, meta.labels, template, resized, status.extended_resource_claim_status)
        )
        if (found := self._needs.get((shape, volumes))) is None:
            repelled_by = tuple(self._repelling.of(pod))
            found = self._needs[shape, volumes] = needs_of(pod, volumes, self.namespaces, repelled_by)
        return found

    def domains(self, scope: SpreadScope, topology_key: str) -> Counter[str]:
        """How many Nodes of the scope each domain has."""
        if (scope, topology_key) not in self._domains:
            values = (host.labels[topology_key] for host in self.hosts.values() if scope.has(host))
            self._domains[scope, topology_key] = Counter(values)
        return self._domains[scope, topology_key]
