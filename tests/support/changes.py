"""Clusters whose time runs fast or whose writes go wrong, and what to look for afterwards."""

import json
import threading
import time

from nodeops.cluster import Cluster
from nodeops.model import Settings
from nodeops.sandbox.engine import wait_for
from nodeops.transport import Transport
from nodeops.waiting import Clock

STATE = "/api/v1/namespaces/kube-system/configmaps/nodeops-state"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/nodeops"
WEB_BUDGET = "/apis/policy/v1/namespaces/shop/poddisruptionbudgets/web"
AUTOSCALER = "/apis/apps/v1/namespaces/kube-system/deployments/cluster-autoscaler"
STOPS = "stops-autoscaler"  # Pausing one group needs this allowed, where bounds live in flags.


class FastClock(Clock):
    """Time that runs `speed` times too fast, and can be made to jump."""

    def __init__(self, speed=1):
        self.speed, self.ahead = speed, 0

    def now(self):
        return time.monotonic() * self.speed + self.ahead

    def sleep(self, seconds):
        super().sleep(seconds / self.speed)


def connect(transport=None, speed=1, **settings):
    return Cluster(Settings(**settings), transport or Transport(FastClock(speed)))


def writes(cluster):
    return [f"{call.method} {call.endpoint}" for call in cluster.kube.transport.ledger.calls() if call.write]


def members(box, group):
    return {machine.name for machine in box.cloud.members(group)}


def cordoned(box):
    nodes = box.api.list("/api/v1/nodes")
    ours = {
        n["metadata"]["name"] for n in nodes if "nodeops/cordoned-by" in n["metadata"].get("annotations", {})
    }
    return ours | {node["metadata"]["name"] for node in nodes if node["spec"].get("unschedulable")}


def stored(box):
    found = box.api.find(STATE)
    return json.loads(found["data"]["state.json"]) if found else {"open": [], "down": {}, "stopped": None}


def set_web_budget(box, unavailable):
    box.api.patch(WEB_BUDGET, {"spec": {"maxUnavailable": unavailable}})

    def counted():
        found = box.api.get(WEB_BUDGET)
        status = found["status"]
        current = status.get("observedGeneration") == found["metadata"]["generation"]
        return current and bool(status["disruptionsAllowed"]) == bool(unavailable)

    wait_for(counted, "the budget to be counted")


def age_the_lock(box):
    """What a minute of silence does to a dead holder's Lease."""
    if box.api.find(LEASE):
        box.api.patch(LEASE, {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})


def once_at(word, action):
    """A progress listener that acts the first time that it hears `word`."""
    heard = []

    def listen(update):
        if word in update.message and not heard:
            heard.append(update)
            action(update)

    return listen


def before_eviction(cluster, action):
    """Do something once, in the middle of a drain. Returns a list that holds its result once it has run."""
    evict, lock, results = cluster.kube.evict, threading.Lock(), []

    def act_then_evict(pod):
        with lock:
            if not results:
                results.append(action())
        return evict(pod)

    cluster.kube.evict = act_then_evict
    return results
