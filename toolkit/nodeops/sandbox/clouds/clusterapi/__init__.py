"""Cluster API. Its management cluster also manages `staging`, whose group has the name of one of ours."""

import hashlib
import json
import re
from collections.abc import Collection, Sequence

import yaml

from nodeops.errors import InputError
from nodeops.sandbox.clouds._machine_api import MachineApi, annotations_of, changes, name_of, suffix
from nodeops.sandbox.clouds.clusterapi import manifests
from nodeops.sandbox.clouds.clusterapi.manifests import (
    CLASS,
    CLUSTER,
    CLUSTER_LABEL,
    FIELDS,
    GROUP,
    NAME_LABELS,
    NAMESPACE,
    Manifests,
)
from nodeops.sandbox.clouds.clusterapi.topology import Topology, defaulted, entry_name
from nodeops.sandbox.embedded.server import Embedded
from nodeops.sandbox.mirror import Mirror
from nodeops.sandbox.node import Machine
from nodeops.sandbox.objects import Json, controller_of, dig, is_going, owned_by, timestamp
from nodeops.sandbox.world import GroupSpec, World

MANAGEMENT = "management"
PAUSED = f"{GROUP}/paused"
_SYNCED = re.compile(
    "|".join([r"^node-(role|restriction)\.kubernetes\.io/", rf"^node\.{GROUP}/", *manifests.ALSO_SYNCED])
)


class Cloud(MachineApi):
    """Groups are MachineDeployments, except those named in `sets` and `pools`.

    The Cluster's topology owns those named in `topology`, and fixes the size of any that has no bounds.
    `pool_machines` gives pools Machines. `sparse` Nodes name only their Machine. With `management`, the
    objects are in a second cluster, under the context of that name.
    """

    api_groups = (GROUP,)
    namespace = NAMESPACE
    delete_annotation = f"{GROUP}/delete-machine"
    no_drain_annotation = f"machine.{GROUP}/exclude-node-draining"
    finalizer = f"machine.{GROUP}"

    def __init__(
        self,
        world: World,
        version: str = "v1beta2",
        *,
        sets: Collection[str] = (),
        pools: Collection[str] = (),
        topology: Collection[str] = (),
        pool_machines: bool = False,
        sparse: bool = False,
        management: bool = False,
        definitions: Sequence[Json] = (),
    ) -> None:
        if version not in ("v1beta1", "v1beta2"):
            raise InputError(f"Cluster API has no version {version!r}", "Choose v1beta1 or v1beta2.")
        super().__init__(world, definitions)
        self.api_version, self._manifests = f"{GROUP}/{version}", Manifests(version)
        self._kinds = dict.fromkeys(sets, "MachineSet") | dict.fromkeys(pools, "MachinePool")
        self._in_topology, self._pool_machines, self._sparse = topology, pool_machines, sparse
        self._management, self._started = management, timestamp()
        self._pooled: dict[str, list[Machine]] = {}  # the members of pools that have no Machines, by UID

    def start(self) -> None:
        definitions = self.chosen(*self._manifests.definitions())
        if self._management:
            self._move_out()
            self.api.each(self.api.create, definitions)
        else:
            self.world.install(*definitions)
        for namespace in (NAMESPACE, "staging", "capi-system"):
            self.api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
        self.api.each(self.api.create, [manifests.manager(), *self._staging(), *self._ours()])
        self.kinds = {kind: self._mirror(f"{kind.lower()}s") for kind in NAME_LABELS}
        self.machines, self._clusters, self._classes = map(
            self._mirror, ("machines", "clusters", "clusterclasses")
        )
        self.topology = Topology(self._manifests, self.kinds, self.bound_keys)
        self.run(*self.kinds.values(), self._clusters, self._classes)

    def autoscaler_flags(self) -> list[str]:
        return [
            "--cloud-provider=clusterapi",
            f"--node-group-auto-discovery=clusterapi:namespace={NAMESPACE},clusterName={CLUSTER}",
            *["--cloud-config=/management/kubeconfig"] * self._management,
        ]

    def objects(self) -> dict[str, tuple[Mirror, Json]]:
        every = ((mirror, obj) for mirror in self.kinds.values() for obj in mirror)
        return {entry_name(obj) or name_of(obj): (m, obj) for m, obj in every if not controller_of(obj)}

    def holders(self, obj: Json) -> list[Json]:
        if obj["kind"] != "MachineDeployment":
            return [obj]
        return [
            one for one in self.kinds["MachineSet"] if controller_of(one).get("uid") == obj["metadata"]["uid"]
        ]

    def members(self, group: str) -> list[Machine]:
        return [*super().members(group), *self._pooled.get(self.objects()[group][1]["metadata"]["uid"], ())]

    def reconcile(self) -> None:
        cluster = self._clusters.items.get(f"{NAMESPACE}/{CLUSTER}")
        if not cluster or dig(cluster, "spec.paused"):
            return
        seeds = {name: spec.size for name, spec in self.world.groups.items() if self.world.machines.seeding}
        self.topology.reconcile(cluster, self._classes.items.get(f"{NAMESPACE}/{CLASS}"), seeds)
        deployments, sets, pools = self.kinds.values()
        for mirror, tend in ((deployments, self._roll), (sets, self._tend_set), (pools, self._tend_pool)):
            for obj in mirror:
                if not is_going(obj) and PAUSED not in annotations_of(obj):
                    tend(self._with_defaults(mirror, obj))
        self.collect(sets, deployments)
        self.collect(self.machines, sets, pools)
        for uid in self._pooled.keys() - {pool["metadata"]["uid"] for pool in pools}:
            for host in self._pooled.pop(uid):
                self.stop(host)
        self.tend_machines()

    def rank(self, machine: Json) -> int:
        unwell = not dig(machine, "status.nodeRef") or dig(machine, "status.phase") == "Failed"
        return [is_going(machine), self.delete_annotation in annotations_of(machine), unwell, True].index(
            True
        )

    def new_host(self, machine: Json, seed: int) -> Machine:
        name, owner = name_of(machine), controller_of(machine)
        # Taints and devices come with the templates, each of which was made for a starting group.
        spec = self.world.groups.get(dig(machine, "spec.infrastructureRef.name")) or GroupSpec("", 0)
        host = spec.machine(name, f"docker:////{name}", name, seed)
        host.labels = {
            "node.kubernetes.io/instance-type": "gpu" if spec.gpus else "large"
        } | self.node_labels(machine)
        notes = {"machine": name} if machine.get("kind") else {}
        if not self._sparse:
            notes |= {"cluster-name": CLUSTER, "cluster-namespace": NAMESPACE}
            notes |= {f"owner-{part}": owner[part] for part in ("kind", "name") if owner}
        host.annotations = {f"{GROUP}/{key}": value for key, value in notes.items()}
        return host

    def node_labels(self, machine: Json) -> dict[str, str]:
        return {k: v for k, v in dig(machine, "metadata.labels", {}).items() if _SYNCED.search(k)}

    def relabelling(self, host: Machine, machine: Json) -> dict[str, str | None]:
        return changes(self.node_labels({"metadata": {"labels": host.labels}}), self.node_labels(machine))

    def status_of(self, host: Machine | None, linked: bool, error: str | None) -> Json:
        old = self._manifests.version == "v1beta1"
        if error and old:
            return {"phase": "Failed", "failureReason": "CreateError", "failureMessage": error}
        status: Json = {"phase": "Provisioning" if not host or host.state == "booting" else "Provisioned"}
        if linked and host:
            status = {"phase": "Running", "nodeRef": ({"kind": "Node"} if old else {}) | {"name": host.name}}
        condition = {"type": "InfrastructureReady", "lastTransitionTime": self._started}
        condition |= {"status": "False", "reason": "InstanceProvisionFailed", "message": error or ""}
        return status | {"conditions": [condition] if error else None}

    def _with_defaults(self, mirror: Mirror, obj: Json) -> Json:
        if "replicas" in obj["spec"] and CLUSTER_LABEL in obj["metadata"].get("labels", {}):
            return obj
        replicas = obj["spec"].get("replicas", defaulted(annotations_of(obj), self.bound_keys, None))
        labels = {CLUSTER_LABEL: obj["spec"]["clusterName"]}
        return mirror.patch(obj, {"metadata": {"labels": labels}, "spec": {"replicas": replicas}})

    def _roll(self, deployment: Json) -> None:
        """Keep one MachineSet for the present template, and move to it one Machine at a time."""
        sets, spec = self.kinds["MachineSet"], deployment["spec"]
        revision = hashlib.sha256(json.dumps(spec["template"]["spec"], sort_keys=True).encode()).hexdigest()[
            :8
        ]
        own = {"machine-template-hash": revision, NAME_LABELS["MachineDeployment"]: name_of(deployment)}
        labels = dig(spec, "template.metadata.labels", {}) | own
        held = self.holders(deployment)
        new = next((one for one in held if own.items() <= one["metadata"]["labels"].items()), None)
        if not new:
            fields = {
                "clusterName": spec["clusterName"],
                "replicas": 0,
                "selector": {"matchLabels": spec["selector"]["matchLabels"] | own},
                "template": {"metadata": {"labels": labels}, "spec": spec["template"]["spec"]},
            }
            owner = owned_by(deployment, self.api_version, "MachineDeployment")
            name = f"{name_of(deployment)}-{suffix()}"
            new = sets.create(
                self._manifests.object("MachineSet", name, fields, labels=labels, ownerReferences=owner)
            )
        if change := changes(new["spec"]["template"]["metadata"]["labels"], labels):
            sets.patch(new, {"spec": {"template": {"metadata": {"labels": change}}}})
        old = [one for one in held if name_of(one) != name_of(new) and one["spec"]["replicas"]]
        wanted, size, left = (
            spec["replicas"],
            new["spec"]["replicas"],
            sum(one["spec"]["replicas"] for one in old),
        )
        room = min(wanted, wanted + 1 - left)
        if size > wanted or size < room:
            sets.patch(new, {"spec": {"replicas": min(wanted, max(size, room))}})
        elif old and (size + left > wanted + 1 or dig(new, "status.readyReplicas", 0) >= size):
            sets.patch(old[0], {"spec": {"replicas": old[0]["spec"]["replicas"] - 1}})
        members = [name_of(machine) for one in held for machine in self.owned(one)]
        self.report(self.kinds["MachineDeployment"], deployment, members)

    def _tend_set(self, holder: Json) -> None:
        own = {CLUSTER_LABEL: CLUSTER, NAME_LABELS[holder["kind"]]: name_of(holder)}
        self.keep_count(self.kinds[holder["kind"]], holder, own)
        labels = dig(holder, "spec.template.metadata.labels", {}) | own
        for machine in self.owned(holder):
            if not is_going(machine) and (change := changes(machine["metadata"]["labels"], labels)):
                self.machines.patch(machine, {"metadata": {"labels": change}})

    def _tend_pool(self, pool: Json) -> None:
        if self._pool_machines:
            self._tend_set(pool)
            ids = [one for machine in self.owned(pool) if (one := machine["spec"].get("providerID"))]
        else:
            hosts, wanted = self._pooled.setdefault(pool["metadata"]["uid"], []), pool["spec"]["replicas"]
            while len(hosts) > wanted:  # the cloud chooses
                self.stop(hosts.pop(0))
            while len(hosts) < wanted and not self.trouble:
                meta = {
                    "name": f"{name_of(pool)}-{suffix()}",
                    "ownerReferences": owned_by(pool, "", "MachinePool"),
                }
                template = pool["spec"]["template"]
                member = template | {"metadata": template["metadata"] | meta}
                host = self.boot(self.new_host(member, len(hosts) if self.world.machines.seeding else -1))
                host.instance = host.provider_id
                hosts.append(host)
            ids = [host.provider_id for host in hosts]
            self.report(self.kinds["MachinePool"], pool, [host.name for host in hosts])
        if ids != pool["spec"].get("providerIDList", []):
            self.kinds["MachinePool"].patch(pool, {"spec": {"providerIDList": ids or None}})

    def _ours(self) -> list[Json]:
        make, objects = self._manifests, []
        workers: Json = {}
        for name, spec in self.world.groups.items():
            kind, marks = (
                self._kinds.get(name, "MachineDeployment"),
                manifests.marks_of(spec, self.bound_keys),
            )
            objects.append(make.template(name))
            if name in self._in_topology:
                entry = {"class": name, "name": name, "metadata": marks}
                workers.setdefault(FIELDS[kind], []).append(
                    entry | ({} if spec.bounds else {"replicas": spec.size})
                )
            else:
                objects.append(make.group(kind, name, name, spec.size, marks))
        classes = [make.cluster_class(workers)] if workers else []
        return [*objects, *classes, make.cluster(self.world.plane.server, workers)]

    def _staging(self) -> list[Json]:
        make = Manifests(self._manifests.version, "staging", "staging")
        machine = make.machine_spec("workers") | {"providerID": "docker:////staging-control-plane"}
        return [
            make.cluster("https://staging.example.com:6443", {}),
            make.group("MachineDeployment", "workers", "workers", 0, {}),
            make.object("Machine", "staging-control-plane", machine, labels={CLUSTER_LABEL: "staging"}),
        ]

    def _mirror(self, plural: str) -> Mirror:
        mirror = Mirror(self.api, self.world.engine, self.collection(plural))
        self.world.engine.closers.insert(0, mirror.close)
        return mirror

    def _move_out(self) -> None:
        """Start the management cluster, and add it to the kubeconfig."""
        plane, path = Embedded(), self.world.home / "kubeconfig"
        plane.group_traffic[GROUP] = self.traffic
        self.api = plane.connect()
        self.world.engine.closers += [self.api.wire.close, plane.close]
        config = yaml.safe_load(path.read_text())
        other = yaml.safe_load(plane.write_kubeconfig(self.world.home / MANAGEMENT).read_text())
        other["contexts"][0]["context"] = {"cluster": MANAGEMENT, "user": MANAGEMENT}
        for part in ("clusters", "users", "contexts"):
            config[part].append(other[part][0] | {"name": MANAGEMENT})
        path.write_text(yaml.safe_dump(config))
