"""The OpenShift stand-in behaves as the real controllers and operator do, traps included."""

from nodeops.sandbox.engine import wait_for

MAX = "machine.openshift.io/cluster-api-autoscaler-node-group-max-size"
SCALER = "/apis/autoscaling.openshift.io/v1beta1/namespaces/openshift-machine-api/machineautoscalers/workers"


def test_the_operator_reverts_bounds_and_takes_them_away_with_their_owner(sandbox):
    box = sandbox("openshift", bare=True)
    box.api.patch(box.cloud.path("workers"), {"metadata": {"annotations": {MAX: "3"}}})
    wait_for(lambda: box.cloud.bounds("workers") == (1, 20))
    assert box.api.delete(SCALER)["metadata"]["finalizers"] == ["machinetarget.autoscaling.openshift.io"]
    wait_for(lambda: not box.api.find(SCALER))
    assert (box.cloud.bounds("workers"), box.cloud.size("workers")) == (None, 8)


def test_the_cluster_autoscaler_becomes_flags_and_keeps_its_deployment_running(sandbox):
    box = sandbox("openshift")
    limits = {"spec": {"resourceLimits": {"maxNodesTotal": 14}}}
    box.api.patch("/apis/autoscaling.openshift.io/v1/clusterautoscalers/default", limits)
    wait_for(lambda: "--max-nodes-total=14" in box.cloud.live_flags())
    deployment = "/apis/apps/v1/namespaces/openshift-machine-api/deployments/cluster-autoscaler-default"
    box.api.patch(deployment, {"spec": {"replicas": 0}})
    wait_for(lambda: box.api.get(deployment)["spec"]["replicas"] == 1)


def test_a_failed_machine_still_counts_and_is_replaced_only_when_deleted(sandbox):
    box = sandbox("openshift", bare=True)
    [host] = box.cloud.members("system")
    machine = f"{box.cloud.collection('machines')}/{host.name}"
    box.machines.destroy(host)
    wait_for(lambda: box.api.get(machine)["status"]["phase"] == "Failed")
    assert (box.cloud.latest("system")["status"]["replicas"], box.cloud.members("system")) == (1, [])
    box.api.delete(machine)
    wait_for(lambda: box.cloud.members("system") and not box.api.find(machine))
