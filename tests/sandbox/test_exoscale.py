"""The Exoscale stand-in, as the official SDK sees it."""

import json
from importlib.resources import files

import jsonschema
import pytest
import requests
from exoscale.api.exceptions import ExoscaleAPIAuthException, ExoscaleAPIException
from exoscale.api.v2 import Client

from nodeops.sandbox.clouds.exoscale.api import signature
from nodeops.sandbox.engine import wait_for
from nodeops.sandbox.objects import NODES


def client(box, key="admin", secret=None):
    env = box.cloud.env(key)
    return Client(
        env["EXOSCALE_API_KEY"], secret or env["EXOSCALE_API_SECRET"], url=env["EXOSCALE_API_ENDPOINT"]
    )


def workers(box):
    pool = box.cloud.pool("workers")
    return {"id": pool.cluster.id, "sks_nodepool_id": pool.nodepool_id}


def outcome(exo, operation):
    return wait_for(lambda: (now := exo.get_operation(id=operation["id"]))["state"] != "pending" and now)


def status(call, **arguments):
    with pytest.raises(ExoscaleAPIException) as caught:
        call(**arguments)
    return caught.value.response.status_code


def test_signatures_match_vectors_taken_from_the_sdk():
    path, query = (
        "/v2/sks-cluster/c1/nodepool/n1:scale",
        {"manager-type": "instance-pool", "manager-id": "p1"},
    )
    assert (
        signature("secret", "PUT", path, b'{"size": 3}', {}, "1700000600")
        == "4Tvw00eVw7r/kCMPoIipo2en5Egq7oFjmlNhYj/H9Bk="
    )
    assert (
        signature("secret", "GET", "/v2/instance", b"", query, "1700000600")
        == "IatQc5ROWtR3/aBZpdnKMLQkKsgj1Ii1KyO/MLDshyw="
    )


def test_each_key_has_its_own_rights_and_account(sandbox):
    box = sandbox(bare=True)
    with pytest.raises(ExoscaleAPIAuthException, match="Invalid request signature"):
        client(box, secret="wrong").list_instances()
    assert requests.get(f"{box.cloud.endpoint}/instance", timeout=60).status_code == 403
    assert status(client(box, "autoscaler").list_instances) == 403
    assert status(client(box, "read-only").scale_sks_nodepool, **workers(box), size=1) == 403
    assert status(client(box, "other-account").get_sks_nodepool, **workers(box)) == 404
    clusters = client(box, "autoscaler").list_sks_clusters()["sks-clusters"]
    assert [cluster["endpoint"] == box.plane.server for cluster in clusters] == [False, True]
    assert all(cluster["nodepools"][0]["name"] == "workers" for cluster in clusters)


def test_every_endpoint_answers_as_the_openapi_document_says(sandbox):
    spec = json.loads(
        files("exoscale").joinpath("openapi.json").read_text(), object_hook=_without_exclusive_bounds
    )
    schemas = {
        operation["operationId"]: operation["responses"]["200"]["content"]["application/json"]["schema"]
        for path in spec["paths"].values()
        for operation in path.values()
        if "application/json" in operation["responses"].get("200", {}).get("content", ())
    }
    box = sandbox(bare=True, plain=["batch"])
    exo, ours, plain = client(box), workers(box), {"id": box.cloud.pool("batch").id}

    def call(name, /, **arguments):
        reply = getattr(exo, name.replace("-", "_"))(**arguments)
        jsonschema.Draft4Validator(schemas[name] | {"components": spec["components"]}).validate(reply)
        return reply

    for name in ("list-sks-clusters", "list-instance-pools", "list-quotas", "list-zones"):
        call(name)
    call("get-quota", entity="instance")
    call("get-sks-cluster", id=ours["id"])
    kind = call("get-instance-type", id=call("list-instance-types")["instance-types"][0]["id"])
    template = call("get-instance", id=call("list-instances")["instances"][0]["id"])["template"]
    new = {"name": "new", "size": 1, "disk_size": 20, "instance_type": {"id": kind["id"]}}
    call("create-sks-nodepool", id=ours["id"], **new)
    call("get-operation", id=call("create-instance-pool", template=template, **new)["id"])
    for noun, ids, group in (("sks-nodepool", ours, "workers"), ("instance-pool", plain, "batch")):
        call(f"update-{noun}", **ids, labels={"a": "b"})
        call(f"scale-{noun}", **ids, size=9)
        call(f"evict-{noun}-members", **ids, instances=[box.cloud.members(group)[0].instance])
        pool = call(f"get-{noun}", **ids)
        assert (pool["size"], pool["labels"]) == (8, {"a": "b"})
        call(f"delete-{noun}", **ids)
    assert set(box.cloud.calls) == {name for _, _, name, _ in box.cloud._api.routes}
    wait_for(lambda: box.cloud.groups() == ["system", "gpu", "new"] and len(box.api.list(NODES)) == 2)


def _without_exclusive_bounds(schema):
    """The document demands that a pool's size be over 0, though the service scales to 0."""
    return {key: value for key, value in schema.items() if key != "exclusiveMinimum"}


def test_scaling_down_takes_the_oldest_and_eviction_the_named(sandbox):
    box = sandbox(bare=True)
    exo, members = client(box), box.cloud.members("workers")
    exo.scale_sks_nodepool(**workers(box), size=7)
    exo.evict_sks_nodepool_members(**workers(box), instances=[members[-1].instance])
    wait_for(lambda: exo.get_sks_nodepool(**workers(box))["state"] == "running")
    assert box.cloud.members("workers") == members[1:-1]
    assert box.cloud.size("workers") == 6
    assert len(box.api.list(NODES)) == 10
    assert status(exo.evict_sks_nodepool_members, **workers(box), instances=[members[0].instance]) == 404
    assert status(exo.scale_instance_pool, id=box.cloud.pool("workers").id, size=1) == 403
    assert status(exo.scale_sks_nodepool, **workers(box), size=-1) == 400


def test_trouble_stops_growth(sandbox):
    box = sandbox(bare=True)
    exo = client(box)
    box.cloud.trouble = "quota"
    assert status(exo.scale_sks_nodepool, **workers(box), size=9) == 400
    for box.cloud.trouble, reason in (("stock-out", "unavailable"), ("operation-fails", "fault")):
        assert outcome(exo, exo.scale_sks_nodepool(**workers(box), size=9))["reason"] == reason
    assert box.cloud.size("workers") == 8


def test_faults_strike_before_or_after_the_write_and_only_as_often_as_asked(sandbox):
    box = sandbox(bare=True)
    exo = client(box)
    box.cloud.fail("write", status=503)
    box.cloud.fail("scale", after_write=True)
    assert (status(exo.scale_sks_nodepool, **workers(box), size=9), box.cloud.size("workers")) == (503, 8)
    assert (status(exo.scale_sks_nodepool, **workers(box), size=9), box.cloud.size("workers")) == (500, 9)
    assert (box.cloud.calls, box.cloud.writes) == ({"scale-sks-nodepool": 2}, ["scale-sks-nodepool"])

    def read(timeout=60):
        return exo.http_client.get(f"{box.cloud.endpoint}/quota", timeout=timeout)

    box.cloud.fail("read", status=429, retry_after=2)
    assert read().headers["Retry-After"] == "2"
    box.cloud.fail("GET /v2/quota", status=0)
    with pytest.raises(requests.ConnectionError):
        read()
    box.cloud.fail(hang=True)
    with pytest.raises(requests.Timeout):
        read(timeout=0.2)
    wait_for(lambda: box.cloud.calls["list-quotas"] == 3)
    assert read().ok
