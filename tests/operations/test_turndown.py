"""Pausing, turndown and turnup. Each step uses a new client, as another machine would."""

import pytest

from nodeops.errors import Failed, Refused
from nodeops.sandbox.node import Machine, node_of
from support.changes import AUTOSCALER, STOPS, before_eviction, connect, cordoned, members, stored


@pytest.fixture
def box(sandbox):
    return sandbox(real=True, nodes=8)


def replicas(box):
    return box.api.get(AUTOSCALER)["spec"]["replicas"]


def test_where_bounds_are_flags_pausing_stops_the_autoscaler_until_no_group_needs_that(box):
    plan = connect().plan.pause("workers", allow=STOPS)
    assert "EVERY group" in str(plan)
    plan.apply("sandbox")
    connect().plan.pause("batch", allow=STOPS).apply("sandbox")
    assert connect().plan.scale("workers", 21).steps  # paused, so the bounds do not apply
    plan = connect().plan.resume("workers")
    assert "stays stopped" in str(plan)
    plan.apply("sandbox")
    assert replicas(box) == 0
    connect().plan.resume().apply("sandbox")
    assert (replicas(box), stored(box)["stopped"]) == (1, None)


def test_turnup_restores_what_turndown_saved_however_often_that_ran(box):
    size = box.cloud.size("batch")
    connect().plan.turndown("batch", allow=STOPS).apply("sandbox")
    assert (members(box, "batch"), replicas(box)) == (set(), 0)
    assert not connect().plan.turndown("batch", allow=STOPS).steps
    with pytest.raises(Refused, match="turned down"):
        connect().plan.resume("batch")
    connect().plan.scale("batch", 1).apply("sandbox")
    connect().plan.turndown("batch", allow=STOPS).apply("sandbox")
    connect().plan.turnup().apply("sandbox")
    assert (len(members(box, "batch")), replicas(box), stored(box)["down"]) == (size, 1, {})
    assert not connect().plan.turnup().steps


def test_a_budget_that_cannot_hold_blocks_a_turndown(box):
    (blocker,) = connect().plan.turndown("workers", allow=STOPS).blockers
    assert blocker.startswith("budgets") and "shop/web" in blocker


def test_every_node_can_go_and_come_back_whatever_happens_overnight(box, monkeypatch):
    sizes = {group: box.cloud.size(group) for group in box.cloud.groups()}
    connect().plan.turndown(list(sizes), allow="budgets", drain_timeout=20).apply("sandbox")
    assert box.api.list("/api/v1/nodes") == []
    with monkeypatch.context() as wrong:
        for name, value in box.cloud.env("other-account").items():
            wrong.setenv(name, value)
        with pytest.raises(Refused, match="another account"):
            connect().plan.turnup()
    box.api.create(node_of(Machine("left-over", "exoscale://00000000-0000-4000-8000-000000000000")))
    connect().plan.turnup().apply("sandbox")
    assert {group: len(members(box, group)) for group in sizes} == sizes


def test_turndown_keeps_the_node_that_it_runs_on(box, monkeypatch):
    own = next(machine.name for machine in box.cloud.members("batch") if machine.registered)
    monkeypatch.setenv("NODEOPS_NODE", own)
    assert "runs on" in connect().plan.remove_nodes(own).blockers[0]
    connect().plan.turndown("batch", allow=STOPS).apply("sandbox")
    assert members(box, "batch") == {own}


def test_a_turndown_that_removed_nothing_puts_everything_back(box):
    cluster = connect()
    cluster.kube.evict = lambda pod: None
    with pytest.raises(Failed, match="not drained"):
        cluster.plan.turndown("batch", allow=STOPS, drain_timeout=1).apply("sandbox")
    state = stored(box)
    assert (replicas(box), cordoned(box), state["down"], state["stopped"], state["open"]) == (
        1,
        set(),
        {},
        None,
        [],
    )


def test_a_failed_turndown_leaves_an_earlier_pause_in_place(sandbox):
    box = sandbox()
    connect().plan.pause("system", allow=STOPS).apply("sandbox")
    cluster = connect()
    cluster.kube.evict = lambda pod: None
    with pytest.raises(Failed, match="not drained"):
        cluster.plan.turndown("batch", allow=STOPS, drain_timeout=1).apply("sandbox")
    assert (replicas(box), len(stored(box)["stopped"]["groups"])) == (0, 1)


def test_a_turndown_s_command_is_pinned(sandbox):
    box = sandbox()
    plan = connect().plan.turndown("batch", allow=STOPS)
    assert f"-p from_size 4 -p nodes {','.join(plan.nodes)}" in plan.command
    box.cloud.resize("batch", 5)
    for pin in ({"from_size": 4}, {"nodes": plan.nodes}):
        with pytest.raises(Refused, match="preview"):
            connect().plan.turndown("batch", allow=STOPS, **pin)


def test_a_node_that_arrives_during_a_turndown_does_not_cost_the_saved_size(sandbox):
    box, cluster = sandbox(), connect()
    before_eviction(cluster, lambda: box.cloud.resize("batch", 5))
    with pytest.raises(Failed, match="batch is at 1 and not at 0"):
        cluster.plan.turndown("batch", allow=STOPS).apply("sandbox")
    connect().plan.turnup().apply("sandbox")
    assert box.cloud.size("batch") == 4


def test_turnup_takes_over_from_a_turndown_that_got_stuck(sandbox):
    box, cluster = sandbox(), connect()
    evict = cluster.kube.evict
    cluster.kube.evict = lambda pod: "checkout" in pod.name or evict(pod)
    with pytest.raises(Failed, match="unfinished"):
        cluster.plan.turndown("batch,workers", allow=["budgets", STOPS], drain_timeout=10).apply("sandbox")
    connect().plan.turnup().apply("sandbox")
    assert (box.cloud.size("batch"), box.cloud.size("workers"), replicas(box)) == (4, 8, 1)
    assert not stored(box)["open"] and not stored(box)["down"]


def test_deleting_a_group_that_is_down_releases_the_autoscaler(sandbox):
    box = sandbox()
    connect().plan.turndown("batch", allow=STOPS).apply("sandbox")
    connect().plan.delete("batch").apply("sandbox")
    assert (replicas(box), stored(box)["down"]) == (1, {})


def test_turnup_restores_the_autoscaler_even_when_growing_fails(box):
    size = box.cloud.size("batch")
    connect().plan.turndown("batch", allow=STOPS).apply("sandbox")
    box.cloud.trouble = "quota"
    with pytest.raises(Failed, match="exceeded"):
        connect().plan.turnup("batch").apply("sandbox")
    assert replicas(box) == 1 and stored(box)["down"]
    box.cloud.trouble = None
    connect().plan.turnup("batch").apply("sandbox")
    assert len(members(box, "batch")) == size


def test_turnup_leaves_and_reports_what_someone_else_has_changed(box):
    connect().plan.turndown("batch", allow=STOPS).apply("sandbox")
    box.cloud.resize("batch", 1)
    box.api.patch(AUTOSCALER, {"spec": {"replicas": 2}})
    plan = connect().plan.turnup()
    assert "Someone else has set batch to 1" in str(plan)
    assert "left alone" in str(plan.apply("sandbox"))
    assert (box.cloud.size("batch"), replicas(box)) == (1, 2)
