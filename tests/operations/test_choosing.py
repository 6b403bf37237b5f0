"""Victims and risks, which need no cluster."""

from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nodeops.operations.risks import assess
from nodeops.operations.victims import choose

from nodeops.kube.fit import Layout
from nodeops.kube.objects import Volume
from nodeops.membership.join import state_of
from nodeops.membership.records import Member
from nodeops.model import Instance, NodeGroup
from support.objects import budget, node, pod

WEB = {"app": "web"}


def member(name, zone="a", registered=True, **fields):
    host, instance = node(name, **fields) if registered else None, Instance(id=name, zone=zone)
    return Member(host, instance, None, state_of(host, instance), "cloud", None)


def chosen(members, number, pods=(), by_label=False, own=None):
    look = SimpleNamespace(layout=Layout([], pods), runs_us=lambda one: one.name == own)
    view = SimpleNamespace(
        members=members, group=NodeGroup(name="g", id="g", provider="p", by_label=by_label)
    )
    return [one.name for one in choose(look, view, number)]


def test_the_order_of_victims():
    members = [
        member("a-busy"),
        member("c-idle"),
        member("b-idle"),
        member("cordoned", unschedulable=True),
        member("sick", ready=False),
        member("unborn", registered=False),
    ]
    pods = [pod("web", "a-busy"), pod("agent", "b-idle", owner="DaemonSet")]
    assert chosen(members, 6, pods) == ["unborn", "sick", "cordoned", "b-idle", "c-idle", "a-busy"]
    assert chosen(members, 2, pods, by_label=True, own="sick") == ["cordoned", "b-idle"]


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=12), st.integers(0, 12), st.randoms()
)
def test_zones_stay_balanced_whatever_the_order_of_the_list(shapes, number, random):
    members = [member(f"n{index}", zone, ready=ready) for index, (zone, ready) in enumerate(shapes)]
    victims = chosen(members, number)
    assert chosen(random.sample(members, len(members)), number) == victims
    left = Counter(one.zone for one in members if one.name not in victims)
    assert all(left[one.zone] >= max(left.values(), default=0) - 1 for one in members if one.name in victims)


LOCAL = msgspec.convert({"spec": {"claimRef": {"namespace": "shop", "name": "data"}, "local": {}}}, Volume)


@pytest.mark.parametrize(
    ("pods", "budgets", "risks"),
    [
        ([pod("p", "old")], [], set()),
        ([pod("p", "old", owner=None)], [], {"unmanaged"}),
        ([pod("p", "old", volumes=[{"emptyDir": {}}])], [], {"local-data"}),
        ([pod("p", "old", volumes=[{"hostPath": {}}])], [], {"local-data"}),
        ([pod("p", "old", volumes=[{"persistentVolumeClaim": {"claimName": "data"}}])], [], {"local-data"}),
        ([pod("p", "old", owner="DaemonSet", cpu="9", volumes=[{"hostPath": {}}])], [], set()),
        ([pod("p", "old", cpu="3"), pod("q", "old", cpu="3")], [], {"no-room"}),
        ([pod("p", "old", labels=WEB)], [budget("b", WEB, 0)], {"budgets"}),
        ([pod("p", "old", labels=WEB), pod("q", "old", labels=WEB)], [budget("b", WEB, 1)], set()),
        ([pod("p", "old", labels=WEB, ready=False)], [budget("b", WEB, 0, healthy=1)], set()),
        ([pod("p", "old", labels=WEB)], [budget("b", WEB, 1), budget("c", {}, 1)], {"budgets"}),
        (
            [pod(name, "old", labels=WEB, cpu="5") for name in "pq"],
            [budget("b", WEB, 1)],
            {"no-room", "budgets"},
        ),
    ],
)
def test_risks(pods, budgets, risks):
    old = node("old")
    assert set(assess(Layout([old, node("other")], pods, [LOCAL], budgets), [old], ()).findings()) == risks


def test_a_successor_counts_as_room():
    old = node("old", unschedulable=True)
    layout = Layout([old], [pod("p", "old")])
    assert set(assess(layout, [old], ()).findings()) == {"no-room"}
    assert not assess(layout, [old], {"old"}).findings()
