"""Exoscale's credentials and its plain pools. The conformance suite covers the rest."""

import sys

import pytest

from nodeops.errors import Busy, InputError, Refused
from nodeops.providers.base import OPERATION_SECONDS, NoCredentials, Stale
from nodeops.providers.exoscale.credentials import find_account
from nodeops.sandbox.engine import wait_for
from support.changes import connect, members

CONFIG = f"""defaultaccount = "prod"
[[accounts]]
name = "prod"
key = "EXOprod"
secret = "planted"
defaultZone = "de-fra-1"
endpoint = "https://api.exoscale.com/v1"
[[accounts]]
name = "vault"
key = "EXOvault"
secretCommand = ["{sys.executable}", "-c", "print('from-vault')"]
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "exoscale").mkdir()
    return tmp_path / "exoscale/exoscale.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_exo_command_s_file_is_read(saved, encoding):
    saved.write_text(CONFIG, encoding, newline="\r\n")
    account = find_account("")
    assert (account.key, account.secret, account.url) == (
        "EXOprod",
        "planted",
        "https://api-de-fra-1.exoscale.com/v2",
    )
    assert "planted" not in repr(account)


def test_the_environment_chooses_the_account_and_beats_the_file(saved, monkeypatch):
    saved.write_text(CONFIG)
    monkeypatch.setenv("EXOSCALE_ACCOUNT", "vault")
    assert find_account("ch-dk-2").secret == "from-vault"
    monkeypatch.setenv("EXOSCALE_API_KEY", "EXOenv\n")
    monkeypatch.setenv("EXOSCALE_API_SECRET", "s")
    assert find_account("ch-dk-2").key == "EXOenv"


def test_a_file_in_the_working_directory_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "exoscale.toml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NoCredentials):
        find_account("ch-dk-2")


def test_a_node_s_label_cannot_choose_the_host(saved):
    saved.write_text(CONFIG)
    with pytest.raises(InputError, match="not an Exoscale zone"):
        find_account("x.example/")


def test_a_damaged_file_is_not_quoted(saved):
    saved.write_text(CONFIG.replace('"planted"', "planted"))
    with pytest.raises(InputError, match="exo config") as caught:
        find_account("")
    assert "planted" not in str(caught.value)


def test_a_plain_pool_stays_ours_at_zero_and_comes_back(sandbox):
    box, cluster = sandbox(plain=["batch"], bare=True), connect()
    with pytest.raises(Refused, match="do not reach its Nodes"):
        cluster.plan.label("batch", {"a": "b"})
    cluster.plan.scale("batch", 0).apply("sandbox")
    assert not members(box, "batch")
    connect().plan.scale("batch", 2).apply("sandbox")
    assert len(members(box, "batch")) == 2


def provider_and_group(name="workers"):
    cluster = connect()
    group = cluster.membership().group(name).group
    return cluster.resolver.provider(group), group


@pytest.mark.parametrize(("key", "lists"), [("admin", 0), ("autoscaler", 2)])
def test_one_nodepool_is_read_by_itself_unless_the_key_may_only_list(sandbox, monkeypatch, key, lists):
    box = sandbox(bare=True)
    for name, value in box.cloud.env(key).items():
        monkeypatch.setenv(name, value)
    provider, group = provider_and_group()
    box.cloud.calls.clear()
    fresh = provider.reread(group)
    assert (fresh.groups[0].ref, fresh.groups[0].labels, len(fresh.instances)) == (group.ref, group.labels, 8)
    provider.resize(group, 9, {}).send()
    assert (box.cloud.calls["list-sks-clusters"], box.cloud.calls["get-sks-nodepool"]) == (
        lists,
        1 if lists else 2,
    )


def test_a_pool_that_is_still_changing_is_busy(sandbox):
    box = sandbox(bare=True)
    provider, group = provider_and_group()
    box.cloud.pool("workers").activity = "scaling-up"
    with pytest.raises(Busy, match="scaling") as raised:
        provider.resize(group, 9, {}).send()
    assert (raised.value.patience, box.cloud.writes) == (OPERATION_SECONDS, [])


@pytest.mark.parametrize("plain", [[], ["workers"]])
def test_going_to_zero_spares_an_instance_that_took_a_victim_s_place(sandbox, plain):
    box = sandbox(bare=True, nodes=3, plain=plain)
    provider, group = provider_and_group()
    write = provider.remove(group, provider.reread(group).instances)
    box.cloud.resize("workers", 3)
    box.cloud.resize("workers", 2)
    wait_for(lambda: box.cloud.pool("workers").activity == "running")
    with pytest.raises(Stale):
        write.send()
    assert box.cloud.writes == []


def test_the_autoscaler_s_own_key_can_scale_both_ways(sandbox, monkeypatch):
    box = sandbox()
    for name, value in box.cloud.env("autoscaler").items():
        monkeypatch.setenv(name, value)
    for size in (9, 7):
        connect().plan.scale("workers", size).apply("sandbox")
        assert len(members(box, "workers")) == size
