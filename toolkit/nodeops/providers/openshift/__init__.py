"""OpenShift's Machine API: MachineSets. A place is their namespace."""

from collections.abc import Collection, Mapping

from nodeops.kube.objects import Node
from nodeops.kube.resources import Right
from nodeops.model import Settings
from nodeops.providers.base import Provider, Site
from nodeops.providers.labels import group_label
from nodeops.providers.machines.groups import serves
from nodeops.providers.openshift.changes import OpenShift
from nodeops.providers.openshift.reading import API_GROUP, LIMITS, MACHINE, MACHINES, SCALERS, SETS

NAME = "openshift"
NAMESPACE = "openshift-machine-api"


def _rights() -> dict[str, tuple[Right, ...]]:
    scale = SETS.rights("patch", NAMESPACE, sub="scale")
    remove = (*scale, *MACHINES.rights("patch", NAMESPACE))
    limits = LIMITS.rights("get")
    bounds = (*SETS.rights("patch", NAMESPACE), *SCALERS.rights("list", NAMESPACE))
    return {
        "read": (*SETS.rights("get list", NAMESPACE), *MACHINES.rights("list", NAMESPACE)),
        "resize": scale,
        "remove": remove,
        "unmark": remove,
        "create": (*SETS.rights("create", NAMESPACE), *SCALERS.rights("list create", NAMESPACE), *limits),
        "delete": (*SETS.rights("delete", NAMESPACE), *SCALERS.rights("list delete", NAMESPACE)),
        "label": (*SETS.rights("patch", NAMESPACE), *MACHINES.rights("patch", NAMESPACE)),
        "set_bounds": (*bounds, *SCALERS.rights("create patch", NAMESPACE), *limits),
        "pause": (*bounds, *SCALERS.rights("delete", NAMESPACE)),
        "resume": (*bounds, *SCALERS.rights("create", NAMESPACE)),
        "install_autoscaler": LIMITS.rights("get create"),
        "uninstall_autoscaler": LIMITS.rights("get delete", name="default"),
    }


RIGHTS: Mapping[str, tuple[Right, ...]] = _rights()


def place_of(node: Node, settings: Settings) -> str | None:
    machine = node.metadata.annotations.get(MACHINE)
    return (machine.rpartition("/")[0] or NAMESPACE) if machine else None


def group_named_by(node: Node) -> str | None:
    return None  # nothing on a Node names its MachineSet


def guess_places(site: Site) -> Collection[str]:
    labelled = any(group_label(node, site.settings) for node in site.nodes())
    likely = not labelled or site.autoscaler().flags.get("namespace") == NAMESPACE
    return [NAMESPACE] if likely and serves(site.kube, API_GROUP) else []


def connect(site: Site, place: str) -> Provider:
    return OpenShift(site, place)
