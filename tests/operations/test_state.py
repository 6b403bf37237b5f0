"""The state that nodeops keeps in a cluster must open in every later release."""

import json
from pathlib import Path

import msgspec
import pytest

from nodeops.errors import Refused
from nodeops.operations import steps  # noqa: F401  (It imports every kind of step.)
from nodeops.operations.engine.step import Step, flatten, restore
from nodeops.operations.engine.stored_state import Store
from support.changes import connect

VERSION_1 = (Path(__file__).parents[1] / "data/state-v1.json").read_text()


def store(box, text):
    metadata = {"name": "nodeops-state", "namespace": "kube-system"}
    box.api.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"state.json": text}}
    )
    return Store(connect().kube)


def test_version_1_opens_whole_with_every_kind_of_step(sandbox):
    state = store(sandbox(bare=True), VERSION_1).read()
    assert json.loads(msgspec.json.encode(state)) == json.loads(VERSION_1)
    for run in state.open:
        assert json.loads(msgspec.json.encode(restore(run.stages))) == json.loads(json.dumps(run.stages))
    assert {type(step) for run in state.open for step in flatten(restore(run.stages))} == set(
        Step.__subclasses__()
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [('{"version": 2}', "Upgrade nodeops"), ('{"version": 1, "down": 3}', "damaged"), ("{", "damaged")],
)
def test_state_that_cannot_be_read_stops_changes_but_not_reads(sandbox, text, said):
    store(sandbox(bare=True), text)
    assert len(connect().groups()) == 4
    with pytest.raises(Refused, match=said):
        connect().plan.turnup()
