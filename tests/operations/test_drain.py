"""Drains as real clusters need them: late budgets, pods that come back, and workloads that change."""

import itertools
import shlex
import threading

import pytest

from nodeops.errors import Cancelled, Failed
from nodeops.sandbox.engine import wait_for
from nodeops.sandbox.workloads import workload
from support.changes import (
    STOPS,
    Throttling,
    before_eviction,
    connect,
    cordoned,
    members,
    once_at,
    registered,
    replica_set,
    run_on,
    set_web_budget,
)

NEVER_READY = {
    "spec": {"template": {"metadata": {"annotations": {"sandbox.nodeops/behaviour": "never-ready"}}}}
}
TOLERATES_ALL = [{"operator": "Exists"}]


@pytest.fixture
def box(sandbox):
    return sandbox()


def deleted(outcome):
    return {eviction.pod for eviction in outcome.evictions if eviction.how == "deleted"}


def close_budget(box, name):
    path = f"/apis/policy/v1/namespaces/default/poddisruptionbudgets/{name}"
    spec = {"selector": {"matchLabels": {"app": name}}, "minAvailable": 1}
    metadata = {"name": name, "namespace": "default"}
    box.api.create(
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}
    )
    wait_for(lambda: box.api.get(path)["status"].get("currentHealthy"), "the budget to be counted")


@pytest.mark.parametrize("allow", ["wait-for-budgets", "budgets"])
def test_a_budget_that_opens_after_the_cordon_costs_no_pod(box, allow):
    set_web_budget(box, 0)
    plan = connect().plan.scale("workers", 7, allow=allow)
    outcome = plan.apply("sandbox", once_at("held by disruption budget", lambda _: set_web_budget(box, 1)))
    assert outcome.evictions and not deleted(outcome)
    assert len(members(box, "workers")) == 7


def test_waiting_for_a_budget_never_deletes(box):
    set_web_budget(box, 0)
    plan = connect(speed=50).plan.scale("workers", 7, allow="wait-for-budgets", drain_timeout=150)
    assert "deletes no pod" in str(plan)
    with pytest.raises(Failed, match="held by disruption budget shop/web") as caught:
        plan.apply("sandbox")
    assert not deleted(caught.value.result) and len(members(box, "workers")) == 8 and not cordoned(box)


def test_a_budget_gets_its_time_once_for_a_whole_turndown(box):
    cluster = connect()
    clock, waits = cluster.kube.transport.clock, []

    def skip_the_wait(update):
        if "held by" in update.message and update.node not in waits:
            waits.append(update.node)
            clock.ahead += 61

    plan = cluster.plan.turndown("workers", allow=["budgets", STOPS])
    assert "shop/web gets 60 s to open, once for the whole run" in str(plan)
    outcome = plan.apply("sandbox", skip_the_wait)
    assert len(waits) == 1
    assert len({one.node for one in outcome.evictions if one.how == "deleted"}) > 1


@pytest.mark.parametrize("through", ["the plan", "its command"])
def test_a_budget_that_closes_after_the_preview_is_not_broken(box, through):
    victim, plan = registered(box, "workers")[0], connect(speed=10).plan
    set_web_budget(box, 0)
    run_on(box, victim, "db")
    preview = plan.remove_nodes(victim, allow="budgets", drain_timeout=40)
    words = shlex.split(preview.command)
    allow = words[words.index("allow") + 1]
    assert allow == "budgets:shop/web"
    close_budget(box, "db")
    applied = preview if through == "the plan" else plan.remove_nodes(victim, allow=allow, drain_timeout=40)
    with pytest.raises(Failed, match="held by disruption budget default/db") as caught:
        applied.apply("sandbox")
    assert all(pod.startswith("shop/web") for pod in deleted(caught.value.result))
    assert victim in members(box, "workers")


def keeps_returning(box, node):
    """A workload that tolerates the cordon, and whose replacements land on the same node."""
    run_on(box, node, "operator", tolerations=TOLERATES_ALL)
    only_there = {"nodeSelector": {"kubernetes.io/hostname": node}}
    box.api.patch(replica_set("operator"), {"spec": {"template": {"spec": only_there}}})


def test_a_pod_that_tolerates_the_cordon_is_evicted_once(box):
    victim = registered(box, "workers")[0]
    keeps_returning(box, victim)
    plan = connect().plan.remove_nodes(victim, drain_timeout=60)
    assert any("tolerate the cordon" in note and "default/operator" in note for note in plan.notes)
    outcome = plan.apply("sandbox")
    assert sum("operator" in eviction.pod for eviction in outcome.evictions) == 1
    assert victim not in members(box, "workers")


def test_a_pod_that_came_back_does_not_go_with_its_node_against_a_budget(box):
    victim, cluster = registered(box, "workers")[0], connect(speed=10)
    keeps_returning(box, victim)
    evict = cluster.kube.evict

    def evict_and_then_close_the_budget(pod):
        evicted = evict(pod)
        if "operator" in pod.name:
            close_budget(box, "operator")
        return evicted

    cluster.kube.evict = evict_and_then_close_the_budget
    with pytest.raises(Failed, match="came back, and disruption budget default/operator"):
        cluster.plan.remove_nodes(victim, drain_timeout=50).apply("sandbox")
    assert victim in members(box, "workers") and not cordoned(box)


def scale_and_wait(box, name, replicas):
    box.api.patch(replica_set(name), {"spec": {"replicas": replicas}})
    wait_for(lambda: box.api.get(replica_set(name))["status"]["readyReplicas"] == replicas, "the new pods")


@pytest.mark.parametrize("moment", ["after the plan", "just before its eviction"])
def test_a_workload_that_has_grown_does_not_hide_a_replacement_that_is_not_ready(box, moment):
    victim, cluster = registered(box, "workers")[0], connect(speed=10)
    run_on(box, victim, "api")
    plan = cluster.plan.remove_nodes(victim, drain_timeout=40)

    def grow_and_break():
        box.api.patch(
            replica_set("api"), {"spec": {"template": {"spec": {"nodeSelector": {"workload": "batch"}}}}}
        )
        scale_and_wait(box, "api", 5)
        box.api.patch(replica_set("api"), NEVER_READY)

    grow_and_break() if moment == "after the plan" else before_eviction(cluster, grow_and_break)
    with pytest.raises(Failed, match="default/api are not Ready"):
        plan.apply("sandbox")
    assert victim in members(box, "workers")


def test_a_workload_that_was_unwell_or_has_shrunk_does_not_hold_the_drain(box):
    victim, cluster = registered(box, "workers")[0], connect()
    run_on(box, victim, "shrinking")
    run_on(box, victim, "crashing", annotations={"sandbox.nodeops/behaviour": "never-ready"})
    before_eviction(cluster, lambda: scale_and_wait(box, "shrinking", 0))
    cluster.plan.remove_nodes(victim, drain_timeout=60).apply("sandbox")
    assert victim not in members(box, "workers")


def test_a_cancelled_run_lists_every_eviction_also_of_a_pod_that_came_after_the_plan(box):
    cluster, cancel = connect(), threading.Event()
    first, second = registered(box, "workers")[:2]
    plan = cluster.plan.remove_nodes([first, second])
    late = run_on(box, first, "late")
    evict = cluster.kube.evict
    cluster.kube.evict = lambda pod: evict(pod) if pod.spec.node_name == first else cancel.set()
    with pytest.raises(Cancelled) as caught:
        plan.apply("sandbox", cancel=cancel)
    outcome = caught.value.result
    assert {one.pod for one in outcome.evictions} == {
        late,
        *(move.pod for move in plan.moves if move.node == first),
    }
    assert late in str(outcome) and outcome.size_changes == ()


def test_the_outcome_lists_each_change_of_size(box):
    victim = registered(box, "workers")[0]
    outcome = connect().plan.replace_nodes(victim).apply("sandbox")
    assert [str(change) for change in outcome.size_changes] == [
        "workers went from 8 to 9.",
        f"workers went from 9 to 8, by removing {victim}.",
    ]


def test_a_workload_in_two_groups_loses_one_node_at_a_time(box):
    victims = [registered(box, group)[0] for group in ("workers", "batch")]
    run_on(box, victims[0], "api")
    box.api.patch(
        replica_set("api"), {"spec": {"replicas": 2, "template": {"spec": {"nodeName": victims[1]}}}}
    )
    wait_for(lambda: box.api.get(replica_set("api"))["status"].get("readyReplicas") == 2, "the second pod")
    for change in ({"spec": {"template": {"spec": {"nodeName": None}}}}, NEVER_READY):
        box.api.patch(replica_set("api"), change)
    cluster, cancel = connect(), threading.Event()
    waits = once_at("waiting for another node's drain", lambda _: threading.Timer(1, cancel.set).start())
    with pytest.raises(Cancelled) as caught:
        cluster.plan.remove_nodes(victims, drain_timeout=30).apply("sandbox", waits, cancel)
    assert sum("default/api" in eviction.pod for eviction in caught.value.result.evictions) == 1


def test_the_budget_of_a_pod_that_came_back_is_checked_again_after_a_wait(box):
    victim = registered(box, "workers")[0]
    keeps_returning(box, victim)
    throttling = Throttling(lambda call: call.url.endswith(":evict"), lambda: close_budget(box, "operator"))
    with pytest.raises(Failed, match="disruption budget default/operator"):
        connect(throttling).plan.remove_nodes(victim, drain_timeout=25).apply("sandbox")
    assert throttling.struck and victim in members(box, "workers")


def test_groups_whose_pods_tolerate_the_cordon_are_removed_one_after_the_other(box):
    victims, heard = [registered(box, group)[0] for group in ("workers", "batch")], []
    for number, victim in enumerate(victims):
        run_on(box, victim, f"edge{number}", tolerations=TOLERATES_ALL)
    connect().plan.remove_nodes(victims).apply("sandbox", heard.append)
    work = [update.node for update in heard if update.message.startswith(("drain", "removing"))]
    assert len(list(itertools.groupby(work))) == len(victims)


def test_a_pending_sibling_may_take_the_place_that_the_eviction_frees(sandbox):
    box = sandbox("gke", real=True, nodes=8, autoscaler="off")
    term = {"topologyKey": "topology.kubernetes.io/zone", "labelSelector": {"matchLabels": {"app": "api"}}}
    one_per_zone = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    box.api.create(workload("ReplicaSet", "default", "api", 4, affinity=one_per_zone))

    def pods():
        return box.api.list("/api/v1/namespaces/default/pods", labelSelector="app=api")

    def settled():
        ready = box.api.get(replica_set("api"))["status"].get("readyReplicas")
        return ready == 3 and "Unschedulable" in str(pods())

    wait_for(settled, "three pods to run")
    victim = next(node for pod in pods() if (node := pod["spec"].get("nodeName")) in members(box, "workers"))
    connect().plan.replace_nodes(victim, drain_timeout=60).apply("sandbox")
    assert victim not in members(box, "workers")
