"""The GKE stand-in over plain HTTP, where it must be as unkind as the real one."""

import ssl

import pytest
import requests
import urllib3

from nodeops.sandbox.engine import wait_for

CLUSTER = "/v1/projects/sandbox-project/locations/europe-west1/clusters/sandbox"
POOL = f"{CLUSTER}/nodePools/workers"


@pytest.fixture
def sb(sandbox):
    return sandbox("gke", bare=True)


def call(sb, method, path, body=None, key="admin"):
    headers = {"Authorization": f"Bearer {sb.cloud.env(key)['CLOUDSDK_AUTH_ACCESS_TOKEN']}"}
    return requests.request(method, sb.cloud.endpoint + path, json=body, headers=headers, timeout=60)


def test_a_size_is_per_zone_and_an_empty_body_means_zero(sb):
    call(sb, "POST", f"{POOL}:setSize", {"nodeCount": 2})
    assert sb.cloud.size("workers") == 6
    wait_for(lambda: call(sb, "POST", f"{POOL}:setSize", {}).ok)
    assert sb.cloud.size("workers") == 0


def test_one_pool_takes_one_operation_at_a_time_and_others_go_on(sb):
    sb.machines.boot_seconds = 600
    assert call(sb, "POST", f"{POOL}:setSize", {"nodeCount": 4}).json()["status"] == "RUNNING"
    error = call(sb, "DELETE", POOL).json()["error"]
    assert (error["code"], error["status"]) == (400, "FAILED_PRECONDITION")
    assert error["details"][0]["reason"] == "CLUSTER_ALREADY_HAS_OPERATION"
    assert call(sb, "DELETE", f"{CLUSTER}/nodePools/gpu").ok


def test_labels_are_replaced_whole_and_a_stale_etag_aborts(sb):
    body = {"labels": {"labels": {"team": "a"}}}
    assert call(sb, "PUT", POOL, body | {"etag": "old"}).json()["error"]["status"] == "ABORTED"
    call(sb, "PUT", POOL, body)
    assert call(sb, "GET", CLUSTER).json()["nodePools"][0]["config"]["labels"] == {"team": "a"}


def test_the_two_forms_of_bounds_exclude_each_other(sb):
    both = {"enabled": True, "minNodeCount": 1, "totalMaxNodeCount": 5}
    assert call(sb, "POST", f"{POOL}:setAutoscaling", {"autoscaling": both}).status_code == 400
    assert [sb.cloud.bounds(mig.name) for mig in sb.cloud.migs("workers")] == [(1, 7), (0, 7), (0, 6)]


def test_deleting_a_stranger_is_refused_unless_it_may_be_skipped(sb):
    mig = sb.cloud.migs("workers")[0]
    path = mig.url().removeprefix("https://www.googleapis.com") + "/deleteInstances"
    body = {
        "instances": [f"zones/{mig.zone}/instances/{name}" for name in ("stranger", next(iter(mig.members)))]
    }
    assert call(sb, "POST", path, body).status_code == 400
    assert call(sb, "POST", path, body | {"skipInstancesOnValidationError": True}).ok
    assert sb.cloud.zones("workers") == [2, 3, 2]


def test_tokens_and_their_rights_are_checked(sb):
    assert requests.get(sb.cloud.endpoint + CLUSTER, timeout=60).status_code == 401
    assert call(sb, "GET", CLUSTER, key="other-account").status_code == 403
    assert call(sb, "GET", CLUSTER, key="read-only").ok
    assert "container.clusters.update" in call(sb, "DELETE", POOL, key="read-only").text


def test_the_control_plane_restarts_when_the_last_pool_stops_autoscaling(sb):
    sb.cloud.interrupt_api_on_restart(600)
    for pool, status in (("batch", "RUNNING"), ("workers", "RECONCILING")):
        assert call(sb, "POST", f"{CLUSTER}/nodePools/{pool}:setAutoscaling", {"autoscaling": {}}).ok
        assert call(sb, "GET", f"{CLUSTER}?fields=status").json() == {"status": status}
    assert call(sb, "DELETE", f"{CLUSTER}/nodePools/gpu").status_code == 400
    tls = ssl.create_default_context(cadata=sb.plane.authority)
    with urllib3.PoolManager(ssl_context=tls, retries=False) as http:
        headers = {"Authorization": f"Bearer {sb.plane.token}"}
        assert http.request("GET", f"{sb.plane.server}/api/v1/nodes", headers=headers).status == 503
