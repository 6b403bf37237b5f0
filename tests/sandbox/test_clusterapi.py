"""The Cluster API stand-in behaves as the real controllers do, traps included."""

import pytest

from nodeops.sandbox.engine import wait_for

MIN, MAX = (f"cluster.x-k8s.io/cluster-api-autoscaler-node-group-{end}-size" for end in ("min", "max"))
ENTRY = "/spec/topology/workers/machineDeployments/0"


def names(box, group):
    return {machine.name for machine in box.cloud.members(group) if machine.state == "running"}


def edit_entry(box, *steps):
    patch = [
        dict(zip(("op", "path", "value"), (op, ENTRY + path, *rest), strict=False))
        for op, path, *rest in steps
    ]
    box.api.patch(f"{box.cloud.collection('clusters')}/sandbox", patch)


def test_a_node_names_its_machine_set_and_never_its_deployment(sandbox):
    box = sandbox("clusterapi", bare=True)
    [name] = names(box, "system")
    meta = box.api.get(f"/api/v1/nodes/{name}")["metadata"]
    assert meta["annotations"]["cluster.x-k8s.io/owner-kind"] == "MachineSet"
    owner = box.api.get(
        f"{box.cloud.collection('machinesets')}/{meta['annotations']['cluster.x-k8s.io/owner-name']}"
    )
    assert owner["metadata"]["ownerReferences"][0]["name"] == "system"
    assert not [label for label in meta["labels"] if "cluster.x-k8s.io" in label]


def test_annotated_machines_go_first_and_then_those_without_a_node(sandbox):
    box = sandbox("clusterapi")
    chosen, *rest = sorted(machine.name for machine in box.cloud.members("batch") if machine.registered)
    box.cloud.remove("batch", chosen)
    wait_for(lambda: len(box.cloud.members("batch")) == 3)
    assert chosen not in names(box, "batch")
    box.cloud.resize("batch", 2)
    wait_for(lambda: names(box, "batch") == set(rest))


def test_a_deleted_machine_is_drained_within_its_budgets_and_replaced(sandbox):
    box = sandbox("clusterapi")
    budget = "/apis/policy/v1/namespaces/shop/poddisruptionbudgets/web"
    box.api.patch(budget, {"spec": {"maxUnavailable": 0}})
    pods = box.api.list("/api/v1/namespaces/shop/pods", labelSelector="app=web")
    name = pods[0]["spec"]["nodeName"]
    box.api.delete(f"{box.cloud.collection('machines')}/{name}")
    wait_for(lambda: box.api.get(f"/api/v1/nodes/{name}")["spec"].get("unschedulable"))
    assert name in names(box, "workers")
    box.api.patch(budget, {"spec": {"maxUnavailable": 4}})
    wait_for(lambda: len(now := names(box, "workers")) == 8 and name not in now)


def test_a_new_template_replaces_every_machine(sandbox):
    box = sandbox("clusterapi", nodes=2, bare=True)
    old = names(box, "workers")
    box.api.patch(box.cloud.path("workers"), {"spec": {"template": {"spec": {"version": "v1.35.0"}}}})
    wait_for(lambda: len(now := names(box, "workers")) == 2 and not now & old)


@pytest.mark.parametrize(("bounds", "size"), [({}, 1), ({MIN: "0", MAX: "2"}, 2)])
def test_the_topology_reverts_a_scale_and_giving_up_replicas_defaults_them(sandbox, bounds, size):
    box = sandbox("clusterapi", bare=True, topology=["gpu"])
    edit_entry(box, ("replace", "/replicas", 3))
    wait_for(lambda: box.cloud.size("gpu") == 3)
    box.api.patch(box.cloud.path("gpu") + "/scale", {"spec": {"replicas": 5}})
    wait_for(lambda: box.cloud.size("gpu") == 3)
    edit_entry(box, ("remove", "/replicas"), ("replace", "/metadata/annotations", bounds))
    wait_for(lambda: box.cloud.size("gpu") == size)


def test_replicas_beside_bounds_in_an_entry_are_not_acted_on(sandbox):
    box = sandbox("clusterapi", bare=True, topology=["workers"])
    edit_entry(box, ("add", "/replicas", 2))
    wait_for(lambda: box.cloud.topology.denials)
    assert box.cloud.size("workers") == 8


def revisions(box):
    """The replicas of each MachineSet of `workers`, by its revision."""
    selector = "cluster.x-k8s.io/deployment-name=workers"
    sets = box.api.list(box.cloud.collection("machinesets"), labelSelector=selector)
    key = "machinedeployment.clusters.x-k8s.io/revision"
    return {one["metadata"]["annotations"][key]: one["spec"]["replicas"] for one in sets}


def test_a_stuck_rollout_keeps_its_surge_and_grows_in_the_newest_revision(sandbox):
    box = sandbox("clusterapi", nodes=2, bare=True)
    assert revisions(box) == {"1": 2}
    box.machines.never_register = True
    box.api.patch(box.cloud.path("workers"), {"spec": {"template": {"spec": {"version": "v1.35.0"}}}})
    wait_for(lambda: revisions(box) == {"1": 2, "2": 1})
    box.cloud.resize("workers", 3)
    wait_for(lambda: revisions(box) == {"1": 2, "2": 2})
    box.api.patch(box.cloud.path("workers"), {"spec": {"template": {"spec": {"version": None}}}})
    wait_for(lambda: revisions(box).keys() == {"2", "3"})  # The first set is now the newest again.


def test_with_on_delete_growth_goes_to_the_new_set_and_the_old_one_shrinks(sandbox):
    box = sandbox("clusterapi", nodes=2, bare=True)
    old = names(box, "workers")
    change = {"rollout": {"strategy": {"type": "OnDelete"}}, "template": {"spec": {"version": "v1.35.0"}}}
    box.api.patch(box.cloud.path("workers"), {"spec": change})
    wait_for(lambda: revisions(box) == {"1": 2, "2": 0})
    box.api.delete(f"{box.cloud.collection('machines')}/{min(old)}")
    wait_for(lambda: revisions(box) == {"1": 1, "2": 1})
    box.cloud.resize("workers", 3)
    wait_for(lambda: revisions(box) == {"1": 1, "2": 2})
    box.cloud.resize("workers", 2)
    wait_for(lambda: revisions(box) == {"1": 0, "2": 2})


def test_a_machines_labels_overwrite_what_was_patched_on_its_node(sandbox):
    box = sandbox("clusterapi", nodes=1, bare=True)
    path = f"/api/v1/nodes/{min(names(box, 'workers'))}"
    box.api.patch(path, {"metadata": {"labels": {"workload": "other"}}})
    wait_for(lambda: box.api.get(path)["metadata"]["labels"]["workload"] == "general")
