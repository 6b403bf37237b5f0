"""Exoscale's credentials and its plain pools. The conformance suite covers the rest."""

import sys

import pytest

from nodeops.errors import InputError, Refused
from nodeops.providers.base import NoCredentials
from nodeops.providers.exoscale.credentials import find_account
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


def test_the_autoscaler_s_own_key_can_scale_both_ways(sandbox, monkeypatch):
    box = sandbox()
    for name, value in box.cloud.env("autoscaler").items():
        monkeypatch.setenv(name, value)
    for size in (9, 7):
        connect().plan.scale("workers", size).apply("sandbox")
        assert len(members(box, "workers")) == size
