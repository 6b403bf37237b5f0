"""Hetzner Cloud. One token covers every location of one project, so there is only one place."""

from collections.abc import Collection, Mapping

from nodeops.kube.objects import Node
from nodeops.kube.resources import CONFIG_MAPS, Right
from nodeops.model import Settings
from nodeops.providers.base import Provider, Site
from nodeops.providers.hetzner.changes import Hetzner
from nodeops.providers.hetzner.credentials import find_project
from nodeops.providers.hetzner.servers import GROUP_LABEL, is_cloud_server

NAME = "hetzner"
# Growing may also need one Secret. Only the user can name it, and a right to all would be a cluster admin's.
RIGHTS: Mapping[str, tuple[Right, ...]] = {"resize": CONFIG_MAPS.rights("get", "kube-system")}


def place_of(node: Node, settings: Settings) -> str | None:
    return "" if is_cloud_server(node) else None


def group_named_by(node: Node) -> str | None:
    return node.metadata.labels.get(GROUP_LABEL)


def guess_places(site: Site) -> Collection[str]:
    return [""] if site.autoscaler().flags.get("cloud-provider") == NAME else []


def connect(site: Site, place: str) -> Provider:
    return Hetzner(site, find_project())
