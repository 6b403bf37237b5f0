"""Cluster API's own objects, and a group together with the Cluster that may own it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from nodeops.autoscaler.reading import managers
from nodeops.kube.objects import Fields, Object
from nodeops.kube.resources import Resource
from nodeops.providers.machines.annotations import Bounds
from nodeops.providers.machines.groups import Group
from nodeops.providers.machines.objects import Machine, Marks, Named, Scalable, owner_of

API_GROUP = "cluster.x-k8s.io"
VERSIONS = ("v1beta2", "v1beta1")
DEPLOYMENT, SET, POOL = KINDS = ("MachineDeployment", "MachineSet", "MachinePool")

MACHINE = f"{API_GROUP}/machine"
CLUSTER_NAME = f"{API_GROUP}/cluster-name"
DEPLOYMENT_NAME = f"{API_GROUP}/deployment-name"
PAUSED = f"{API_GROUP}/paused"
MANAGED_BY = f"{API_GROUP}/replicas-managed-by"
TOPOLOGY = f"topology.{API_GROUP}/"


class Entry(Fields, frozen=True):
    """A group in a Cluster's topology."""

    name: str = ""
    class_: str = msgspec.field(default="", name="class")
    replicas: int | None = None
    metadata: Marks | None = None
    template: "Entry | None" = None  # where a v1beta1 ClusterClass keeps the metadata

    @property
    def marks(self) -> Marks:
        return self.template.marks if self.template else self.metadata or Marks()


class Workers(Fields, frozen=True):
    machine_deployments: tuple[Entry, ...] = ()
    machine_pools: tuple[Entry, ...] = ()

    def of(self, kind: str) -> tuple[Entry, ...]:
        return {DEPLOYMENT: self.machine_deployments, POOL: self.machine_pools}.get(kind, ())


class Topology(Fields, frozen=True):
    class_: str = msgspec.field(default="", name="class")
    class_namespace: str = ""
    class_ref: Named = Named()
    workers: Workers = Workers()


class Endpoint(Fields, frozen=True):
    host: str = ""
    port: int = 0


class ClusterSpec(Fields, frozen=True):
    paused: bool = False
    control_plane_endpoint: Endpoint = Endpoint()
    topology: Topology = Topology()


class Cluster(Object, frozen=True):
    spec: ClusterSpec = ClusterSpec()


class ClassSpec(Fields, frozen=True):
    workers: Workers = Workers()


class ClusterClass(Object, frozen=True):
    spec: ClassSpec = ClassSpec()


class Api:
    """The resources of one version."""

    def __init__(self, version: str) -> None:
        self.version = f"{API_GROUP}/{version}"
        self.machines = Resource(self.version, "machines", Machine)
        self.clusters = Resource(self.version, "clusters", Cluster)
        self.classes = Resource(self.version, "clusterclasses", ClusterClass)

    def scalable(self, kind: str) -> Resource[Scalable]:
        return Resource(self.version, f"{kind.lower()}s", Scalable)


def cluster_of(item: Scalable | Machine) -> str:
    return f"{item.metadata.namespace}/{item.spec.cluster_name or item.metadata.labels.get(CLUSTER_NAME)}"


def entry_name(item: Scalable) -> str | None:
    """Its name in the Cluster's topology, if that owns it."""
    labels = item.metadata.labels
    key = {DEPLOYMENT: "deployment-name", POOL: "pool-name"}.get(item.kind)
    return labels.get(f"{TOPOLOGY}{key}") if key and f"{TOPOLOGY}owned" in labels else None


@dataclass(frozen=True)
class ClusterGroup(Group):
    PROVIDER = "clusterapi"
    BOUNDS = Bounds(API_GROUP)
    DELETE_KEYS = (f"{API_GROUP}/delete-machine",)

    sets: Sequence[Scalable] = ()  # a MachineDeployment's
    cluster: Cluster | None = None

    @cached_property
    def entry(self) -> Entry | None:
        entries = self.cluster.spec.topology.workers.of(self.item.kind) if self.cluster else ()
        return next((entry for entry in entries if entry.name == entry_name(self.item)), None)

    @property
    def fixed(self) -> bool:
        """The topology owns `replicas`, and would undo a change made to the group's own."""
        return self.entry is not None and self.entry.replicas is not None

    @property
    def target(self) -> int | None:
        return self.entry.replicas if self.entry and self.fixed else self.item.spec.replicas

    @property
    def aliases(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.item.key, entry_name(self.item))))

    @property
    def controllers(self) -> tuple[str, ...]:
        found = [*managers(self.item)]
        if self.cluster and self.fixed:
            found += [f"the topology of Cluster {self.cluster.key}", *managers(self.cluster)]
        return tuple(dict.fromkeys([*found, *["an external autoscaler"] * self.external]))

    @property
    def external(self) -> bool:
        return self.item.metadata.annotations.get(MANAGED_BY, "false") != "false"

    @property
    def labels(self) -> dict[str, str]:
        given = self.item.spec.template.metadata.labels
        return {key: value for key, value in given.items() if not self.reserved(key)}

    def reserved(self, label: str) -> bool:
        """Whether Cluster API finds the group's Machines by it."""
        return label.startswith((f"{API_GROUP}/", TOPOLOGY)) or label in self.item.spec.selector.match_labels

    @property
    def halted(self) -> tuple[str, str] | None:
        if self.cluster and self.cluster.spec.paused:
            return f"Cluster {self.cluster.key} is paused", "Set its `spec.paused` to false first."
        for item in (self.item, *self._active_sets, *([self.cluster] if self.cluster and self.entry else [])):
            if PAUSED in item.metadata.annotations:
                return f"{item.key} is paused", f"Take the annotation {PAUSED} off it first."
        return None

    @property
    def rolling(self) -> bool:
        return len(self._active_sets) > 1

    @cached_property
    def _active_sets(self) -> list[Scalable]:
        in_use = {owner_of(machine, SET) for machine in self.undeleted}
        return [one for one in self.sets if one.spec.replicas or one.key in in_use]

    def marked(self, machine: Machine) -> bool:
        return self.DELETE_KEYS[0] in machine.metadata.annotations  # even with an empty value
