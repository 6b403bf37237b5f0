"""The panels, driven by the messages that a page would send."""

import contextlib
import os
import threading

import pytest
import yaml

import nodeops
from nodeops import widgets
from nodeops.errors import InputError
from nodeops.sandbox.engine import wait_for
from nodeops.views.widgets import panel as panels
from support.browser_text import Parsed
from support.incidents import klog, lookups

WORKERS = {"group": "workers", "size": "9", "nodes": ""}
FORM = {"paths": "", "since": "", "until": ""}
SLOW = {"pasted": klog(lookups(12, 0.3, 0.8)).encode()}


@pytest.fixture
def opened(monkeypatch):
    monkeypatch.setattr(panels, "FOLLOW_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:

        def begin(panel):
            stack.callback(panel.close)
            panel.begin()
            return panel

        yield begin


@pytest.fixture
def box(sandbox):
    return sandbox()


@pytest.fixture
def cluster(box):
    with nodeops.connect() as cluster:
        yield cluster


def text(panel, slot):
    return Parsed(panel.views.get(slot, [])).text


def sees(panel, slot, words):
    wait_for(lambda: words in text(panel, slot), f"{words!r} in {slot}")


def confirmation(panel, typed="sandbox"):
    sees(panel, "confirm", "to apply this plan")
    serial = next(
        box["value"] for box in Parsed(panel.views["confirm"]).all("input") if box["name"] == "plan"
    )
    return {"confirm": typed, "plan": serial}


def test_membership_follows_the_cluster_until_it_is_closed(box, cluster, opened):
    panel = opened(widgets.membership(cluster))
    sees(panel, "cluster", "1 unregistered")
    box.machines.set_ready(box.cloud.members("workers")[0].name, False)
    sees(panel, "cluster", "1 not-ready")
    panel.close()
    wait_for(lambda: not panel.busy("reading"), "it to stop")


def test_a_panel_that_no_browser_shows_stops_reading(opened, monkeypatch):
    panel, draws, pauses = opened(widgets.postmortem()), [], []
    monkeypatch.setattr(panels, "UNSEEN_SECONDS", 0)
    sleep = panels.Clock.sleep
    monkeypatch.setattr(panels.Clock, "sleep", lambda self, seconds: (pauses.append(1), sleep(self, seconds)))
    panel.follow("result", lambda: draws.append(1))
    wait_for(lambda: len(pauses) > 2, "a few rounds")
    assert not draws
    monkeypatch.setattr(panels, "UNSEEN_SECONDS", 1000)
    wait_for(lambda: draws, "it to read again")


def test_a_job_that_was_replaced_cannot_draw(opened):
    panel, release, ended = opened(widgets.postmortem()), threading.Event(), threading.Event()

    def late(_):
        release.wait()
        panel.put("result", ["old"])
        ended.set()
        return ["old"]

    panel.run("result", "First", late)
    panel.run("result", "Second", lambda _: ["new"])
    sees(panel, "result", "new")
    release.set()
    ended.wait()
    assert text(panel, "result") == "new"


def test_a_context_that_cannot_be_opened_leaves_nothing_of_the_last_one(cluster, opened):
    panel = opened(widgets.membership(cluster))
    sees(panel, "cluster", "workers")
    panel.receive("choose", {"context": "gone", "colour": "state"})
    sees(panel, "reading", "no context 'gone'")
    assert not text(panel, "cluster")
    panel.receive("choose", {"context": "sandbox", "colour": "load"})
    sees(panel, "cluster", "whichever is fuller")


def test_choosing_a_context_shows_that_cluster(sandbox, box, opened, tmp_path):
    other = yaml.safe_load(box.kubeconfig.read_text().replace("sandbox", "other"))
    small = sandbox(nodes=7)
    (tmp_path / "other").write_text(yaml.safe_dump(other))
    with nodeops.connect(kubeconfig=f"{small.kubeconfig}{os.pathsep}{tmp_path / 'other'}") as cluster:
        panel = opened(widgets.membership(cluster))
        sees(panel, "cluster", "of 7 registered")
        panel.receive("choose", {"context": "other", "colour": "state"})
        sees(panel, "cluster", "of 12 registered")
        assert text(panel, "cluster").startswith("other")
        chosen = [one["value"] for one in Parsed(panel.views["controls"]).all("option") if "selected" in one]
        assert chosen == ["other", "state"]


def test_without_the_right_to_list_pods_load_is_missing_and_not_zero(box, cluster, opened):
    box.plane.traffic.fail("list pods", status=403, times=1000)
    panel = opened(widgets.membership(cluster))
    panel.receive("choose", {"colour": "load"})
    sees(panel, "cluster", "Missing: pods")
    assert "0%" not in text(panel, "cluster")


def test_any_member_of_a_capture_can_be_picked(cluster, opened, tmp_path):
    saved = nodeops.load(cluster.capture(tmp_path / "now.zip").path)
    panel = opened(widgets.membership(saved))
    for state, words in (("ready", "kube-system/log-agent"), ("unregistered", "Close")):
        member = next(member for member in saved.membership().members if member.state == state)
        panel.receive("pick", {"value": member.name})
        sees(panel, "node", words)
        assert member.name in text(panel, "node")


def test_the_per_node_way_waits_to_be_asked_for_and_keeps_its_budget(box, cluster, opened):
    panel = opened(widgets.lookup_latency(cluster))
    sees(panel, "result", "Warm cache")
    assert "Per node" not in text(panel, "result")
    panel.receive("measure", {"sample": "", "budget": "9"})
    assert "sample must be a whole number" in text(panel, "error")
    panel.receive("measure", {"sample": "10", "budget": "9", "per_node": "on"})
    sees(panel, "result", "stopped at its budget of 9 calls")
    assert not text(panel, "error")


def test_a_string_is_not_taken_for_true(cluster):
    with pytest.raises(InputError, match="True or False"):
        widgets.lookup_latency(cluster, per_node="false")


def test_a_wrong_name_changes_nothing_and_is_not_shown(box, cluster, opened):
    panel = opened(widgets.scale(cluster, "workers", 9))
    panel.receive("apply", confirmation(panel, "hunter2"))
    assert "not this cluster's name" in text(panel, "error")
    assert "hunter2" not in str(panel.views) and not panel.busy("apply") and not box.cloud.writes


def test_a_plan_is_applied_once_however_often_it_is_sent(box, cluster, opened):
    panel = opened(widgets.scale(cluster, "workers", 9))
    confirmed = confirmation(panel)
    for _ in range(3):
        panel.receive("apply", confirmed)
    sees(panel, "apply", "Done.")
    panel.receive("apply", confirmed)
    assert "Done." in text(panel, "apply")
    assert (box.cloud.size("workers"), len(box.cloud.writes)) == (9, 1)


def test_an_edit_or_a_newer_plan_voids_a_confirmation(box, cluster, opened):
    panel = opened(widgets.scale(cluster, "workers", 9))
    first = confirmation(panel)
    panel.receive("edit", WORKERS | {"size": "1"})
    panel.receive("apply", first)
    panel.receive("plan", WORKERS | {"size": "10"})
    assert confirmation(panel) != first
    panel.receive("apply", first)
    assert not panel.busy("apply") and not box.cloud.writes


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"size": "1"}, "Blocked."),
        ({"size": "8"}, "Nothing to do."),
        ({"size": "2.5"}, "whole number"),
        ({"size": "-1"}, "whole number from 0"),
        ({"group": ""}, "Choose a group"),
        ({"size": "", "nodes": "nowhere"}, "no node 'nowhere'"),
    ],
)
def test_what_cannot_be_applied_says_why_and_offers_no_apply(cluster, opened, asked, words):
    panel = opened(widgets.scale(cluster))
    panel.receive("plan", WORKERS | asked)
    sees(panel, "plan", words)
    assert not text(panel, "confirm")


def test_picking_nodes_plans_to_remove_exactly_those(box, cluster, opened):
    panel = opened(widgets.scale(cluster))
    kept, going = (machine.name for machine in box.cloud.members("workers")[:2])
    for name in (kept, going, kept):
        panel.receive("pick", {"value": name})
    [listed] = (
        field["value"] for field in Parsed(panel.views["form"]).all("input") if field["name"] == "nodes"
    )
    panel.receive("plan", {"group": "", "size": "", "nodes": listed})
    sees(panel, "plan", f"Drain and remove {going}, leaving workers at 7")


def test_a_report_is_saved_without_replacing_another(opened, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panel = opened(widgets.postmortem())
    panel.receive("read", FORM, SLOW)
    sees(panel, "result", "slow-loop")
    for kind in ("md", "md", "html"):
        panel.receive("save", {"value": kind})
    assert ["slow-loop" in path.read_text() for path in tmp_path.iterdir()] == [True] * 3


def test_asking_to_replace_names_withdraws_a_report_that_has_them(opened):
    panel = opened(widgets.postmortem())
    panel.receive("read", FORM, SLOW)
    sees(panel, "save", "Save as HTML")
    panel.receive("edit", FORM | {"redact": "on"})
    assert "Save" not in text(panel, "save")
    panel.receive("read", FORM | {"redact": "on"}, SLOW)
    sees(panel, "save", "Save as HTML")


def test_evidence_that_cannot_be_read_takes_the_last_report_away(opened):
    panel = opened(widgets.postmortem())
    panel.receive("read", FORM, SLOW)
    sees(panel, "result", "slow-loop")
    panel.receive("read", FORM | {"paths": "no-such.log"})
    sees(panel, "result", "no-such.log")
    assert panel.report is None and not text(panel, "save")
