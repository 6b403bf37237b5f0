"""The Hetzner stand-in, held to the official SDK's own models and to the API's documented behaviour."""

import hcloud
import pytest
import requests
from hcloud.images import Image
from hcloud.locations import Location
from hcloud.networks import Network
from hcloud.server_types import ServerType

from nodeops.sandbox.clouds.hetzner.project import NETWORK
from nodeops.sandbox.engine import wait_for


@pytest.fixture
def box(sandbox):
    return sandbox("hetzner", nodes=60, bare=True)


def client(box, key="admin"):
    env = box.cloud.env(key)
    return hcloud.Client(
        env["HCLOUD_TOKEN"], env["HCLOUD_ENDPOINT"], poll_interval=0.05, poll_max_retries=2000
    )


def get(box, path, **query):
    headers = {"Authorization": f"Bearer {box.env['HCLOUD_TOKEN']}"}
    return requests.get(box.env["HCLOUD_ENDPOINT"] + path, query, headers=headers, timeout=60)


def create(api, name="extra", kind="ccx23", **more):
    place = {"location": Location(name="fsn1"), "networks": [Network(id=NETWORK)]}
    return api.servers.create(name, ServerType(name=kind), Image(name="ubuntu-24.04"), **place, **more)


def code(call):
    with pytest.raises(hcloud.APIException) as raised:
        call()
    return raised.value.code


def test_the_sdk_reads_every_page_into_its_models(box):
    servers = client(box).servers.get_all()
    assert len({server.id for server in servers}) == 64 and box.cloud.calls == {"list_servers": 2}
    last = servers[-1]
    assert (last.status, last.location.name, last.server_type.architecture) == ("running", "fsn1", "x86")
    assert client(box).servers.get_by_id(last.id).name == last.name
    assert len(get(box, "/servers").json()["servers"]) == 25
    assert box.cloud.join_token not in get(box, "/servers", per_page=50).text


@pytest.mark.parametrize(
    ("selector", "found"),
    [
        ("hcloud/node-group", 63),
        ("!hcloud/node-group", 1),
        ("hcloud/node-group==batch", 4),
        ("hcloud/node-group in (batch, system),hcloud/node-group!=batch", 1),
    ],
)
def test_label_selectors(box, selector, found):
    assert len(client(box).servers.get_all(label_selector=selector)) == found


def test_only_a_server_with_the_clusters_cloud_init_joins(box):
    api = client(box)
    made = [create(api, "joins", user_data=box.cloud.cloud_init("workers")), create(api, "idles")]
    for reply in made:
        assert reply.root_password
        for action in (reply.action, *reply.next_actions):
            action.wait_until_finished()
    wait_for(lambda: api.servers.get_by_name("idles").status == "running", "the server to boot")
    wait_for(lambda: box.api.find("/api/v1/nodes/joins"), "the Node")
    assert not box.api.find("/api/v1/nodes/idles")
    api.servers.delete(made[0].server)
    assert api.servers.get_by_name("joins") is None
    wait_for(lambda: not box.api.find("/api/v1/nodes/joins"), "the Node to go")


def test_errors_carry_the_apis_codes(box):
    api = client(box)
    assert code(lambda: create(api, "vpn")) == "uniqueness_error"
    assert code(lambda: create(api, "not_a_host")) == code(lambda: create(api, kind="cx0")) == "invalid_input"
    assert code(lambda: api.servers.get_by_id(1)) == "not_found"
    assert code(lambda: create(client(box, "read-only"))) == "token_readonly"
    assert code(hcloud.Client("wrong", box.env["HCLOUD_ENDPOINT"]).servers.get_all) == "unauthorized"
    assert code(lambda: api.request("GET", "/actions")) == "deprecated_api_endpoint"
    for box.cloud.trouble, expected in (
        ("quota", "resource_limit_exceeded"),
        ("stock-out", "resource_unavailable"),
    ):
        assert code(lambda: create(api)) == expected


def test_the_bucket_empties_and_says_so_without_a_retry_after(box):
    bucket = box.cloud.project.bucket
    bucket.per_second = 0
    bucket.set(1)
    allowed, refused = get(box, "/servers"), get(box, "/servers")
    assert (allowed.status_code, allowed.headers["RateLimit-Remaining"]) == (200, "0")
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert refused.headers["RateLimit-Limit"] == "3600" and "Retry-After" not in refused.headers
