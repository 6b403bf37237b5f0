"""Seeded random clusters that mix every scheduling rule, as objects that a real API server accepts."""

import copy
from random import Random

import msgspec

from nodeops.kube import objects
from nodeops.kube.fit import Layout
from nodeops.kube.scheduling.extras import Extras

HOST, ZONE, RACK = "kubernetes.io/hostname", "topology.kubernetes.io/zone", "example.com/rack"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
DRIVER, OTHER_DRIVER = "ebs.csi.aws.com", "other.example.com"
ZONES, APPS = ("z1", "z2", "z3"), ("web", "db", "cache", "queue")
NAMESPACES = {"red": {"team": "a"}, "green": {"team": "a"}, "blue": {"team": "b"}}
STORAGE = "storage.k8s.io/v1"


def obj(kind, name, api_version="v1", *, meta=None, **body):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **(meta or {})}, **body}


def within(key, *values, operator="In"):
    return {"key": key, "operator": operator, "values": list(values)}


def volume(namespace, claim, zone=None, source=None):
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteMany"],
        "claimRef": {"namespace": namespace, "name": claim},
        **(source or {"csi": {"driver": DRIVER, "volumeHandle": f"{namespace}-{claim}"}}),
    }
    if zone:
        spec["nodeAffinity"] = {
            "required": {"nodeSelectorTerms": [{"matchExpressions": [within(ZONE, zone)]}]}
        }
    return obj("PersistentVolume", f"{namespace}-{claim}", spec=spec)


def _volumes(namespace):
    in_tree = volume(namespace, "c6", source={"awsElasticBlockStore": {"volumeID": f"vol-{namespace}"}})
    other = volume(namespace, "c7", source={"csi": {"driver": OTHER_DRIVER, "volumeHandle": namespace}})
    other["metadata"]["labels"] = {ZONE: "z1__z2"}
    return [*(volume(namespace, f"c{n}", (*ZONES, None, None, None)[n]) for n in range(6)), in_tree, other]


# What all the clusters share.
VOLUMES = [one for namespace in NAMESPACES for one in _volumes(namespace)]
CLASS = obj(
    "StorageClass",
    "scratch",
    STORAGE,
    provisioner=DRIVER,
    volumeBindingMode="WaitForFirstConsumer",
    allowedTopologies=[{"matchLabelExpressions": [{"key": ZONE, "values": ["z1", "z2"]}]}],
)
CLAIM_SPEC = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
NAMESPACE_OBJECTS = [obj("Namespace", name, meta={"labels": labels}) for name, labels in NAMESPACES.items()]


class RandomCluster:
    def __init__(self, seed, most_nodes=8):
        self.random = random = Random(seed)
        self._pods_made = 0
        self.nodes = [self._node(f"node-{seed}-{n}") for n in range(random.randint(3, most_nodes))]
        self.csi_nodes = [self._csi_node(node) for node in self.nodes if self._chance(0.8)]
        self.attachments = [self._attachment(node) for node in self.nodes if self._chance(0.15)]
        self.pods = []
        for _ in range(random.randint(len(self.nodes) // 2, len(self.nodes) + 1)):
            template = self.template(ephemeral=self._chance(0.02))
            for node in random.sample(self.nodes, random.randint(1, 3)):
                self.pods.append(self.pod(template, node["metadata"]["name"]))
        if self._chance(0.5):
            daemon = self.template(kind="DaemonSet")
            daemon["spec"].pop("volumes", None)
            self.pods += [self.pod(daemon, n["metadata"]["name"]) for n in self.nodes if self._chance(0.8)]
        self.terminating = [pod for pod in self.pods if self._chance(0.04)]

    def layout(self):
        def read(kind, items):
            return [msgspec.convert(item, kind) for item in items]

        going = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
        pods = [p | {"metadata": p["metadata"] | going} if p in self.terminating else p for p in self.pods]
        extras = Extras(
            read(objects.Namespace, NAMESPACE_OBJECTS),
            read(objects.CsiNode, self.csi_nodes),
            read(objects.VolumeAttachment, self.attachments),
            read(objects.StorageClass, [CLASS]),
            [],
        )
        nodes, volumes = read(objects.Node, self.nodes), read(objects.Volume, VOLUMES)
        return Layout(nodes, read(objects.Pod, pods), volumes, (), extras)

    def pod(self, template, node=None):
        """A new pod like this one."""
        self._pods_made += 1
        pod = copy.deepcopy(template)
        pod["metadata"]["name"] = f"{pod['metadata']['ownerReferences'][0]['name']}-{self._pods_made}"
        pod["spec"]["nodeName"] = node or ""
        return pod

    def template(self, kind="Workload", ephemeral=False):
        random, chance = self.random, self._chance
        name = f"w{random.getrandbits(32):x}"
        labels = {"app": random.choice(APPS), "tier": random.choice("xy"), "hash": random.choice("12")}
        asked = {
            "cpu": f"{random.choice((50, 100, 250, 500, 1200))}m",
            "memory": f"{random.choice((1, 1, 3))}Gi",
        }
        spec = {"containers": [{"name": "main", "image": "none", "resources": {"requests": asked}}]}
        affinity = spec["affinity"] = {}
        if chance(0.12):
            spec["nodeSelector"] = {"disk": "ssd"}
        if chance(0.15):
            need = within(ZONE, *random.sample(ZONES, 2), operator=random.choice(("In", "In", "NotIn")))
            affinity["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [need]}]}}
        if chance(0.3):
            spec["tolerations"] = [{"key": "special", "operator": "Exists"}]
        for rule, often in (("podAffinity", 0.18), ("podAntiAffinity", 0.25)):
            if chance(often):
                affinity[rule] = {REQUIRED: [self._term(labels) for _ in range(1 + chance(0.2))]}
        if chance(0.35):
            keys = random.sample((HOST, ZONE, RACK), 1 + chance(0.3))
            spec["topologySpreadConstraints"] = [self._spread(key, labels) for key in keys]
        if chance(0.25):
            self._add_port(spec)
        if ephemeral:
            claim = {"spec": CLAIM_SPEC | {"storageClassName": "scratch"}}
            spec["volumes"] = [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": claim}}]
        elif chance(0.3):
            claims = [f"c{n}" for n in random.sample(range(8), 1 + chance(0.4))]
            spec["volumes"] = [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims]
        # No controller knows this API group, so the pods are neither replaced nor collected.
        owner = {"apiVersion": "example.com/v1", "kind": kind, "name": name, "uid": name, "controller": True}
        namespace = random.choice(("red", "red", "red", "green", "blue"))
        return obj(
            "Pod",
            name,
            meta={"namespace": namespace, "labels": labels, "ownerReferences": [owner]},
            spec=spec,
        )

    def _chance(self, share):
        return self.random.random() < share

    def _node(self, name):
        random, chance = self.random, self._chance
        labels = {HOST: name, "disk": random.choice(("ssd", "ssd", "hdd"))}
        labels |= {ZONE: random.choice(ZONES)} if chance(0.95) else {}
        labels |= {RACK: random.choice(("r1", "r2", "r3", "r4"))} if chance(0.85) else {}
        effect = random.choice(("NoSchedule", "NoExecute", "PreferNoSchedule"))
        spec = {"taints": [{"key": "special", "effect": effect}] if chance(0.2) else []}
        if chance(0.06):
            spec = {"unschedulable": True, "taints": [*spec["taints"], CORDON]}
        room = {"cpu": random.choice("248"), "memory": "16Gi", "pods": random.choice(("6", "110", "110"))}
        room[f"example.com/{name}"] = "1"  # A pod that asks for this can go nowhere else.
        status = {"allocatable": room, "capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}
        return obj("Node", name, meta={"labels": labels}, spec=spec, status=status)

    def _csi_node(self, node):
        name = node["metadata"]["name"]
        drivers = [
            {"name": DRIVER, "nodeID": name, "allocatable": {"count": self.random.randint(1, 3)}},
            {"name": OTHER_DRIVER, "nodeID": name},
        ]
        migrated = {"annotations": {"storage.alpha.kubernetes.io/migrated-plugins": "kubernetes.io/aws-ebs"}}
        return obj("CSINode", name, STORAGE, meta=migrated, spec={"drivers": drivers})

    def _attachment(self, node):
        name, source = node["metadata"]["name"], {"persistentVolumeName": f"red-c{self.random.randrange(6)}"}
        return obj(
            "VolumeAttachment", name, STORAGE, spec={"attacher": DRIVER, "nodeName": name, "source": source}
        )

    def _selector(self, labels):
        others = self.random.sample(APPS, 2)
        return self.random.choice(
            [
                *[{"matchLabels": {"app": labels["app"]}}] * 8,
                *[{"matchLabels": {"app": others[0]}}] * 2,
                {"matchLabels": {"app": labels["app"], "tier": labels["tier"]}},
                {"matchExpressions": [within("app", *others)]},
                {"matchExpressions": [within("app", *others, operator="NotIn")]},
                {"matchExpressions": [{"key": "tier", "operator": "Exists"}]},
                {},
                None,
            ]
        )

    def _term(self, labels):
        random = self.random
        term = {
            "topologyKey": random.choice((HOST, HOST, ZONE, RACK)),
            "labelSelector": self._selector(labels),
        }
        if self._chance(0.2):
            term["namespaces"] = random.sample(sorted(NAMESPACES), random.randint(1, 2))
        if self._chance(0.25):
            by_name = {"matchLabels": {"kubernetes.io/metadata.name": "red"}}
            term["namespaceSelector"] = random.choice(
                ({}, by_name, {"matchLabels": {"team": random.choice("ab")}})
            )
        if term["labelSelector"] is not None and self._chance(0.3):
            term[random.choice(("matchLabelKeys", "mismatchLabelKeys"))] = [random.choice(("hash", "absent"))]
        return term

    def _spread(self, key, labels):
        random = self.random
        hard = self._chance(0.9)
        constraint = {
            "topologyKey": key,
            "maxSkew": random.choice((1, 1, 2)),
            "whenUnsatisfiable": "DoNotSchedule" if hard else "ScheduleAnyway",
            "labelSelector": self._selector(labels),
        }
        if hard and self._chance(0.25):
            constraint["minDomains"] = random.randint(2, 5)
        for policy in ("nodeAffinityPolicy", "nodeTaintsPolicy"):
            if self._chance(0.5):
                constraint[policy] = random.choice(("Honor", "Ignore"))
        if constraint["labelSelector"] is not None and self._chance(0.25):
            constraint["matchLabelKeys"] = [random.choice(("hash", "absent"))]
        return constraint

    def _add_port(self, spec):
        random = self.random
        number = random.choice((80, 80, 443))
        port = {"containerPort": number, "protocol": random.choice(("TCP", "TCP", "UDP"))}
        if self._chance(0.4):
            port["hostIP"] = random.choice(("0.0.0.0", "127.0.0.1", "127.0.0.2"))
        if self._chance(0.25):
            spec["hostNetwork"] = True
        elif self._chance(0.9):
            port["hostPort"] = number
        if self._chance(0.7):
            spec["containers"][0]["ports"] = [port]
        else:
            sidecar = {"restartPolicy": "Always"} if self._chance(0.6) else {}
            spec["initContainers"] = [{"name": "init", "image": "none", "ports": [port], **sidecar}]
