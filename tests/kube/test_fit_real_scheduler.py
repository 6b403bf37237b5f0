"""The fit function beside the real kube-scheduler, on seeded random clusters.

`FIT_PLACEMENTS=2000 pytest -s tests/kube/test_fit_real_scheduler.py` runs more of them and prints the counts.
`FIT_SEED` is the first cluster's seed.
"""

import copy
import itertools
import os
import time
from collections import Counter

import msgspec
import pytest

import nodeops
from nodeops.kube.fit import Departure
from nodeops.kube.objects import Pod
from nodeops.kube.read_layout import read_layout
from nodeops.kube.resources import NODES
from nodeops.sandbox.engine import wait_for
from support import random_clusters as clusters
from support.random_clusters import CLAIM_SPEC, CORDON, HOST, RandomCluster, obj

PLACEMENTS = int(os.environ.get("FIT_PLACEMENTS", "300"))
FIRST_SEED = int(os.environ.get("FIT_SEED", "0"))
CATCH_UP = 0.15  # seconds for the scheduler's caches, which nothing outside it can observe


def path(pod, plural="pods", name=None):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/{plural}/{name or pod['metadata']['name']}"


def has_ephemeral(pod):
    return any("ephemeral" in mount for mount in pod["spec"].get("volumes", ()))


def workload(pod):
    return pod["metadata"]["ownerReferences"][0]["name"]


class Scheduler:
    """Puts clusters before the real scheduler, and plays the storage driver for it."""

    def __init__(self, api):
        self.api = api
        api.each(api.create, [*clusters.NAMESPACE_OBJECTS, clusters.CLASS, *clusters.VOLUMES])
        time.sleep(CATCH_UP)
        for volume in clusters.VOLUMES:
            claim = volume["spec"]["claimRef"]
            spec = CLAIM_SPEC | {"volumeName": volume["metadata"]["name"]}
            api.create(obj("PersistentVolumeClaim", claim["name"], meta=claim, spec=spec))
        claims = "/api/v1/persistentvolumeclaims"
        wait_for(lambda: all(c["status"]["phase"] == "Bound" for c in api.list(claims)), "claims", timeout=90)

    def load(self, cluster):
        api = self.api
        for namespace in clusters.NAMESPACES:
            api.delete(f"/api/v1/namespaces/{namespace}/pods", gracePeriodSeconds=0)
        for collection in (
            "/api/v1/nodes",
            *(f"/apis/{clusters.STORAGE}/{p}" for p in ("csinodes", "volumeattachments")),
        ):
            api.delete(collection)
        api.each(api.create, [*cluster.nodes, *cluster.csi_nodes, *cluster.attachments])
        api.each(api.create, cluster.pods)
        for pod in filter(has_ephemeral, cluster.pods):
            self._provision(pod)
        for pod in cluster.terminating:
            api.delete(path(pod), gracePeriodSeconds=3600)
        time.sleep(CATCH_UP)

    def remove(self, pod):
        self.api.delete(path(pod), gracePeriodSeconds=0)

    def places(self, pod):
        """Whether the pod gets a Node. It stays there if it does, and is removed if not."""
        claim = None
        if has_ephemeral(pod):
            claim = self._create_with_claim(pod)
        else:
            self.api.create(pod)
        deadline = time.monotonic() + 60
        while not (seen := self.api.get(path(pod)))["spec"].get("nodeName"):
            if any(c.get("reason") == "Unschedulable" for c in seen["status"].get("conditions", ())):
                self.remove(pod)
                return False
            if claim and "selected-node" in str(self.api.get(claim)["metadata"].get("annotations")):
                claim = self._provision(pod)
            assert time.monotonic() < deadline, seen["status"]
            time.sleep(0.004)
        return True

    def _create_with_claim(self, pod):
        gated = self.api.create(pod | {"spec": pod["spec"] | {"schedulingGates": [{"name": "claim"}]}})[
            "metadata"
        ]
        owner = {
            "apiVersion": "v1",
            "kind": "Pod",
            "name": gated["name"],
            "uid": gated["uid"],
            "controller": True,
        }
        name, meta = f"{gated['name']}-scratch", {"namespace": gated["namespace"], "ownerReferences": [owner]}
        self.api.create(
            obj("PersistentVolumeClaim", name, meta=meta, spec=CLAIM_SPEC | {"storageClassName": "scratch"})
        )
        time.sleep(CATCH_UP)
        self.api.patch(path(pod), {"spec": {"schedulingGates": None}})
        return path(pod, "persistentvolumeclaims", name)

    def _provision(self, pod):
        """Give the pod's ephemeral claim a volume, and make the claim if there is none yet."""
        namespace, name = pod["metadata"]["namespace"], f"{pod['metadata']['name']}-scratch"
        volume = clusters.volume(namespace, name)
        volume["spec"]["storageClassName"] = "scratch"
        where = path(pod, "persistentvolumeclaims", name)
        if claim := self.api.find(where):
            volume["spec"]["claimRef"]["uid"] = claim["metadata"]["uid"]
            self.api.create(volume)
        else:
            self.api.create(volume)
            time.sleep(CATCH_UP)
            uid = self.api.get(path(pod))["metadata"]["uid"]
            owner = {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"], "uid": uid}
            meta = {"namespace": namespace, "ownerReferences": [owner | {"controller": True}]}
            spec = CLAIM_SPEC | {"storageClassName": "scratch", "volumeName": volume["metadata"]["name"]}
            self.api.create(obj("PersistentVolumeClaim", name, meta=meta, spec=spec))
        wait_for(lambda: self.api.get(where)["status"]["phase"] == "Bound", "the claim", timeout=60)


class Comparison:
    def __init__(self, scheduler, kube):
        self.scheduler, self.kube = scheduler, kube
        self.counts = Counter()  # by the kind of question, our answer, and whether the scheduler placed it
        self.wrong = []
        self.asked_again = 0

    def note(self, question, answer, placed, what):
        self.counts[question, answer, placed] += 1
        # In a drain, a pod can have no room in our best trial although a better arrangement exists.
        if (answer, placed) == ("fits", False) or (
            (answer, placed) == ("no room", True) and question != "drain"
        ):
            self.wrong.append((question, answer, what))

    def run(self, seed):
        cluster = RandomCluster(seed)
        self.scheduler.load(cluster)
        layout = read_layout(self.kube, self.kube.list(NODES))
        for _ in range(3):
            template = cluster.template()
            if cluster.random.random() < 0.4:
                template = cluster.random.choice(
                    [pod for pod in cluster.pods if not has_ephemeral(pod)] or [template]
                )
            pod = msgspec.convert(cluster.pod(template), Pod)
            self.single("any node", answer_for(pod.key, layout.place([pod], [])), cluster, template, seed)
            for node in cluster.random.sample(layout.nodes, 2):
                misfit = layout.misfit(pod, layout.host(node))
                answer = "fits" if not misfit else "no room" if misfit.certain else "cannot tell"
                pinned = copy.deepcopy(template)  # Node affinity would change which Nodes count for spread.
                pinned["spec"]["containers"][0]["resources"]["limits"] = {f"example.com/{node.name}": "1"}
                self.single("one node", answer, cluster, pinned, seed)
        self.drain(cluster, layout, seed)

    def single(self, question, answer, cluster, template, seed):
        for last in (False, True):
            placed = self.scheduler.places(pod := cluster.pod(template))
            self.scheduler.remove(pod)
            if last or answer == "cannot tell" or placed == (answer == "fits"):
                break
            self.asked_again += 1  # The scheduler may not have seen the last change yet.
            time.sleep(2)
        self.note(question, answer, placed, (seed, pod))

    def drain(self, cluster, layout, seed):
        random, api = cluster.random, self.scheduler.api
        nodes = random.sample(layout.nodes, random.choice((1, 1, 2)))
        departures = [Departure(node) for node in nodes]
        if random.random() < 0.4:
            departures[0] = Departure(nodes[0], "same-zone")
            self.add_successor(cluster, nodes[0])
        on_them = [pod for node in nodes for pod in layout.pods_on(node.name) if not pod.stays_with_node]
        moving = [pod for pod in on_them if not pod.metadata.deletion_timestamp]
        placement = layout.place(moving, departures)
        for node in nodes:
            taints = [t for t in msgspec.to_builtins(node.spec.taints) if t["key"] != CORDON["key"]]
            api.patch(
                f"/api/v1/nodes/{node.name}", {"spec": {"unschedulable": True, "taints": [*taints, CORDON]}}
            )
        written = {pod["metadata"]["name"]: pod for pod in cluster.pods}
        api.each(self.scheduler.remove, [written[pod.name] for pod in on_them if pod not in moving])
        left = []
        for batch in random.choice(([nodes], [[node] for node in nodes])):  # all at once, or in turn
            evicted = [pod for pod in moving if any(pod.spec.node_name == node.name for node in batch)]
            api.each(self.scheduler.remove, [written[pod.name] for pod in evicted])
            time.sleep(CATCH_UP)
            waiting = [written[pod.name] for pod in evicted]
            random.shuffle(waiting)
            while (
                still := [old for old in waiting if not self.scheduler.places(cluster.pod(old))]
            ) != waiting:
                waiting = still
            left += waiting
        # Replicas stand for each other, so a refusal is set against the worst answer for its workload.
        refused = Counter(map(workload, left))
        answers = [(answer_for(pod.key, placement), pod.controller.name) for pod in moving]
        for answer, owner in sorted(
            answers, key=lambda one: ("no room", "cannot tell", "fits").index(one[0])
        ):
            self.note("drain", answer, refused[owner] <= 0, (seed, owner))
            refused[owner] -= 1

    def add_successor(self, cluster, old):
        name = f"{old.name}-next"
        node, *csi_node = (
            copy.deepcopy(o)
            for o in (*cluster.nodes, *cluster.csi_nodes)
            if o["metadata"]["name"] == old.name
        )
        node["metadata"]["labels"][HOST] = name
        node["spec"] = {"taints": [taint for taint in node["spec"]["taints"] if taint != CORDON]}
        for one in (node, *csi_node):
            self.scheduler.api.create(one | {"metadata": one["metadata"] | {"name": name}})
        for pod in cluster.pods:
            if (
                pod["spec"]["nodeName"] == old.name
                and pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet"
            ):
                self.scheduler.api.create(cluster.pod(pod, name))


def answer_for(key, placement):
    return (
        "no room" if key in placement.no_room else "cannot tell" if key in placement.cannot_tell else "fits"
    )


@pytest.mark.long
@pytest.mark.timeout(max(600, PLACEMENTS))
def test_it_never_says_fits_where_the_scheduler_refuses_and_decides_nearly_always(real_plane, tmp_path):
    plane = real_plane.fresh()
    with nodeops.connect(kubeconfig=plane.write_kubeconfig(tmp_path / "kubeconfig")) as connected:
        comparison = Comparison(Scheduler(plane.api), connected.kube)
        for seed in itertools.takewhile(
            lambda _: comparison.counts.total() < PLACEMENTS, itertools.count(FIRST_SEED)
        ):
            comparison.run(seed)
    answers = Counter()
    for (question, answer, placed), number in sorted(comparison.counts.items()):
        print(
            f"{question:9} we say {answer:12} the scheduler {'places' if placed else 'refuses':8}{number:6}"
        )
        answers[answer] += number
    print(f"{answers.total()} placements, of which {comparison.asked_again} were asked twice")
    assert not comparison.wrong
    assert answers["cannot tell"] <= 0.05 * answers.total()
    assert min(answers["fits"], answers["no room"]) >= 0.2 * answers.total()
