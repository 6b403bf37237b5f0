"""Runs that release 0.1.0 left unfinished are finished or undone. Each is written here in its stored form."""

import json

import pytest

from nodeops.sandbox.engine import wait_for
from support.changes import AUTOSCALER, connect, cordoned, members, registered, stored


@pytest.fixture
def box(sandbox):
    return sandbox()


def store(box, view, runbook, parameters, stages, done, **state):
    request, group = {"runbook": runbook, "parameters": parameters}, view.group
    run = {
        "id": "0a1b2c3d4e5f",
        "request": request,
        "who": "operator@laptop",
        "started": "2027-01-02T03:04:05Z",
        "pinned": request,
        "allow": [],
        "stages": stages,
        "before": {group.id: {"name": group.name, "target": group.target, "instances": "5f0c1d2e3a4b6978"}},
        "restarts": False,
        "workloads": [],
        "done": done,
    }
    data = {"state.json": json.dumps({"version": 1, "groups": [group.id], "open": [run], **state})}
    metadata = {"name": "nodeops-state", "namespace": "kube-system"}
    box.api.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})


def victim(member):
    return {"instance": member.instance.id, "node": member.node and member.name}


@pytest.mark.parametrize(("grown", "done"), [(False, []), (True, []), (True, [0])])
def test_a_replacement_is_finished_with_one_successor_for_each_node(box, grown, done):
    view = connect().membership().group("workers")
    old, of = (
        sorted(view.members, key=lambda member: member.name, reverse=True)[:2],
        {"group": view.group.id, "name": "workers"},
    )
    steps = [
        step
        for member in old
        for step in (
            {"step": "resize", **of, "start": 8, "size": 9, "succeeds": [member.instance.id]},
            {"step": "retire", **of, "victims": [victim(member)], "size": 8, "replaced": True},
        )
    ]
    names = [member.name for member in old]
    store(box, view, "replace-nodes", {"at_once": "1", "nodes": ",".join(names)}, [steps], done)
    if grown:
        box.cloud.resize("workers", 9)
        wait_for(lambda: len(registered(box, "workers")) == 9, "the successor")
    connect().plan.replace_nodes(names).apply("sandbox")
    assert box.cloud.size("workers") == 8 and not members(box, "workers") & set(names)
    assert not stored(box)["open"]


@pytest.mark.parametrize("finish_first", [True, False])
def test_a_turndown_with_the_autoscaler_stopped_is_finished_or_undone(box, finish_first):
    view = connect().membership().group("batch")
    group, of = view.group, {"group": view.group.id, "name": "batch"}
    stopped = {"namespace": "kube-system", "name": "cluster-autoscaler", "replicas": 1, "groups": [group.id]}
    down = {
        "name": "batch",
        "place": ["exoscale", group.place],
        "size": 4,
        "zones": {},
        "resume": True,
        "left_at": None,
    }
    stages = [
        [{"step": "stop", "deployment": stopped}],
        [{"step": "remember", **of, "down": down, "first": True}],
        [
            {"step": "retire", **of, "victims": list(map(victim, view.members)), "size": 0},
            {"step": "remember", **of, "down": down | {"left_at": 0}},
        ],
    ]
    store(box, view, "turndown", {"groups": "batch"}, stages, [0, 1], stopped=stopped, down={group.id: down})
    box.api.patch(AUTOSCALER, {"spec": {"replicas": 0}})
    mark = {"annotations": {"nodeops/cordoned-by": f"0a1b2c3d4e5f {group.id}"}}
    box.api.patch(
        f"/api/v1/nodes/{registered(box, 'batch')[0]}", {"metadata": mark, "spec": {"unschedulable": True}}
    )
    if finish_first:
        connect().plan.turndown("batch").apply("sandbox")
        assert box.cloud.size("batch") == 0
    connect().plan.turnup().apply("sandbox")
    assert (box.cloud.size("batch"), box.api.get(AUTOSCALER)["spec"]["replicas"], cordoned(box)) == (
        4,
        1,
        set(),
    )
    assert (stored(box)["open"], stored(box)["down"], stored(box)["stopped"]) == ([], {}, None)
