"""Who goes when a group shrinks. The same cluster always gives the same answer."""

from collections import Counter, defaultdict

from nodeops.membership.records import GroupView, Member
from nodeops.operations.look import Look, living

_FIRST_TO_GO = ("deleting", "unregistered", "not-ready", "cordoned", "ready")


def spared(look: Look, view: GroupView, member: Member) -> str | None:
    """Why we never pick this member ourselves."""
    if not member.node and view.group.by_label:
        return "has no Node, so only a label ties it to this cluster; `remove-nodes` can name it"
    if member.node and look.runs_us(member):
        return "is the node that nodeops runs on"
    return None


def choose(look: Look, view: GroupView, number: int) -> list[Member]:
    """Up to `number` members, each from the fullest zone, and then the one that costs least to lose."""

    def cost(member: Member) -> tuple[int, int, str]:
        pods = sum(not pod.stays_with_node for pod in look.layout.pods_on(member.name)) if member.node else 0
        return _FIRST_TO_GO.index(member.state), pods, member.name

    members = living(view)
    sizes = Counter(member.zone for member in members)
    queues: dict[str | None, list[Member]] = defaultdict(list)
    for member in sorted(members, key=cost, reverse=True):
        if not spared(look, view, member):
            queues[member.zone].append(member)

    def order(zone: str | None) -> tuple[int, tuple[int, int, str]]:
        # An instance that never came up may not know its zone, and must not be kept for balance.
        size = max(sizes.values()) if zone is None else sizes[zone]
        return -size, cost(queues[zone][-1])

    chosen: list[Member] = []
    while len(chosen) < number and (zones := [zone for zone, queue in queues.items() if queue]):
        zone = min(zones, key=order)
        chosen.append(queues[zone].pop())
        sizes[zone] -= 1
    return chosen
