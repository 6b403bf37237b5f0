"""Reads all that the search for room needs to know of a live cluster."""

from collections.abc import Sequence

from nodeops.kube.client import Kube
from nodeops.kube.fit import Layout
from nodeops.kube.objects import Node
from nodeops.kube.resources import BUDGETS, PODS, UNFINISHED, VOLUMES
from nodeops.waiting import start

LAYOUT_RIGHTS = (*PODS.rights("list"), *BUDGETS.rights("list"), *VOLUMES.rights("list"))


def read_layout(kube: Kube, nodes: Sequence[Node]) -> Layout:
    volumes, budgets = start(lambda: kube.list(VOLUMES)), start(lambda: kube.list(BUDGETS))
    pods = kube.list(PODS, fields=UNFINISHED)
    return Layout(nodes, pods, volumes.result(), budgets.result())
