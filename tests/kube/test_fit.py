import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeops.errors import InputError
from nodeops.kube.decoding import decode_json
from nodeops.kube.fit import Departure, Layout
from nodeops.kube.objects import Pod, Volume
from nodeops.kube.quantities import milli, requests
from support.objects import node, pod

ZONE = "topology.kubernetes.io/zone"


@pytest.mark.parametrize(
    ("quantity", "thousandths"),
    [
        ("250m", 250),
        ("1.5Gi", 1536 * 2**20 * 1000),
        ("1E", 10**21),
        ("1E3", 10**6),
        (".5", 500),
        ("1n", 1),
        (2, 2000),
    ],
)
def test_quantities(quantity, thousandths):
    assert milli(quantity) == thousandths


@pytest.mark.parametrize("quantity", ["1K", "1 Gi", "1MiB", ""])
def test_what_is_not_a_quantity_is_refused(quantity):
    with pytest.raises(InputError):
        milli(quantity)


def test_requests_count_sidecars_init_containers_and_overhead():
    def container(cpu, **more):
        return {"resources": {"requests": {"cpu": cpu}}, **more}

    sidecar = container("200m", restartPolicy="Always")
    assert requests(pod("a", cpu="1", initContainers=[container("1100m"), sidecar]))["cpu"] == 1200
    assert requests(pod("a", cpu="1", initContainers=[sidecar, container("1100m")]))["cpu"] == 1300
    assert (
        requests(pod("a", cpu="1", resources={"requests": {"cpu": "3"}}, overhead={"cpu": "5m"}))["cpu"]
        == 3005
    )


def test_a_container_that_is_being_resized_counts_with_the_larger_amounts():
    resized = {
        "spec": {"containers": [{"name": "a", "resources": {"requests": {"cpu": "1", "memory": "2"}}}]},
        "status": {
            "containerStatuses": [{"name": "a", "allocatedResources": {"cpu": "1500m", "memory": "1"}}]
        },
    }
    assert requests(msgspec.convert(resized, Pod)) == {"pods": 1000, "cpu": 1500, "memory": 2000}


def terms(key, operator, *values):
    return {
        "nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": operator, "values": values}]}]
    }


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({}, None),
        ({"cpu": "5"}, "not enough cpu"),
        ({"nodeSelector": {ZONE: "b"}}, "node selector"),
        ({"tolerations": []}, "taint gpu"),
        ({"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}, "volume pv"),
        (
            {
                "affinity": {
                    "nodeAffinity": {
                        "requiredDuringSchedulingIgnoredDuringExecution": terms(ZONE, "NotIn", "a")
                    }
                }
            },
            "affinity",
        ),
    ],
)
def test_each_reason_not_to_fit(spec, reason):
    host = node("n", labels={ZONE: "a"}, taints=[{"key": "gpu", "effect": "NoSchedule"}])
    where = {
        "claimRef": {"namespace": "shop", "name": "data"},
        "nodeAffinity": {"required": terms(ZONE, "In", "b")},
    }
    layout = Layout([host], [], [msgspec.convert({"metadata": {"name": "pv"}, "spec": where}, Volume)])
    tried = pod("p", **{"tolerations": [{"operator": "Exists"}], **spec})
    found = layout.misfit(tried, layout.host(host))
    assert found is None if reason is None else reason in found.reason
    assert layout.place([tried], []).no_room == ({"shop/p": found.reason} if found else {})


@given(st.lists(st.integers(1, 4000), max_size=30), st.integers(0, 4))
def test_room_is_never_promised_twice_nor_withheld(sizes, staying):
    nodes = [node(f"n{number}") for number in range(staying + 1)]
    pods = [pod(f"p{number}", "n0", cpu=f"{size}m") for number, size in enumerate(sizes)]
    no_room = Layout(nodes, pods).place(pods, [Departure(nodes[0])]).no_room
    left = [requests(one)["cpu"] for one in pods if one.key in no_room]
    placed = sum(sizes) - sum(left)
    assert placed <= 4000 * staying
    assert not left or placed > (4000 - min(left)) * staying - 1


def test_a_null_is_an_absent_field():
    found = decode_json(b'{"metadata": {"name": "a", "labels": null}, "spec": {"containers": null}}', Pod)
    assert (found.name, found.metadata.labels, found.spec.containers) == ("a", {}, ())


def test_fields_outside_the_allow_list_are_never_kept():
    sent = {
        "metadata": {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": "planted"}},
        "spec": {"containers": [{"env": [{"name": "KEY", "value": "planted"}], "args": ["planted"]}]},
    }
    assert b"planted" not in msgspec.json.encode(msgspec.json.decode(msgspec.json.encode(sent), type=Pod))
