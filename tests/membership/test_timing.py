import pytest

from nodeops.errors import InputError
from nodeops.sandbox.engine import wait_for
from support.changes import connect


def test_three_ways_resolve_the_same_nodes_with_real_calls(sandbox):
    box, cluster = sandbox(nodes=50), connect()
    cluster.nodes()
    box.cloud.calls.clear()
    timing = cluster.time_lookups(sample=4)
    per_node, cold, warm = timing.ways
    assert len({tuple(lookup.node for lookup in way.lookups) for way in timing.ways}) == 1
    assert (timing.loop_lookups, cold.loop_calls, warm.loop_calls, len(warm.calls)) == (300, 3, 0, 0)
    assert box.cloud.calls.total() == per_node.cloud_calls + 3
    assert per_node.endpoints["Exoscale GET /v2/instance/{id}"] == 4
    assert [way.projected for way in timing.ways] == [True, False, False]
    assert "projected" in str(timing)


def test_the_projection_matches_the_calls_of_the_real_autoscaler(sandbox):
    """Release 1.30.0 made 1,255 calls in a loop over one pool of 50 nodes."""
    box = sandbox()
    for group in ("batch", "system"):
        box.cloud.resize(group, 0)
    cluster = connect()
    wait_for(lambda: set(cluster.nodes()["group"]) == {"workers"} or not cluster.refresh(), "one pool")
    at_50 = next(one for one in cluster.time_lookups().projections if one.nodes == 50)
    assert at_50.per_node_calls == pytest.approx(1255, rel=0.01)


@pytest.mark.parametrize("budget", [1, 15])
def test_the_per_node_way_never_exceeds_its_budget(sandbox, budget):
    box, cluster = sandbox(), connect()
    cluster.nodes()
    box.cloud.calls.clear()
    timing = cluster.time_lookups(budget=budget)
    assert box.cloud.calls.total() == budget + 3
    assert "stopped at its budget" in str(timing)


def test_the_per_node_way_is_made_only_when_asked_for(sandbox):
    box = sandbox()
    assert [way.name for way in connect().time_lookups(per_node=False).ways] == ["cold", "warm"]
    assert not box.cloud.calls["get-instance"]
    with pytest.raises(InputError, match="sample"):
        connect().time_lookups(sample=0)
