"""The Nodes that pass a pod's node rules, arranged so that a search can pass over many at once.

They are cut into blocks that each lie in one zone. A rule that turns down a zone then costs one try for each
block, and a block that no search reaches is never looked at.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest

from nodeops.kube.objects import ZONE_LABEL
from nodeops.kube.scheduling.hosts import UNKNOWN, Host
from nodeops.kube.scheduling.misfit import Misfit
from nodeops.kube.scheduling.node_rules import NodeRules

BLOCK = 64  # Nodes. A guess: near the square root of the largest clusters' size.


class Block:
    def __init__(self, rules: NodeRules, hosts: Sequence[Host]) -> None:
        self._rules, self._all = rules, hosts
        self._shares: dict[str, bool] = {}

    @cached_property
    def hosts(self) -> list[tuple[Host, Misfit | None]]:
        """Those that the node rules do not turn down, each with their doubt."""
        tried = ((host, self._rules.misfit(host)) for host in self._all)
        return [(host, misfit) for host, misfit in tried if not (misfit and misfit.certain)]

    def shares(self, key: str) -> bool:
        """Whether all its Nodes are in one domain."""
        if key not in self._shares:
            self._shares[key] = len({host.labels.get(key) for host, _ in self.hosts}) == 1
        return self._shares[key]


class Pools:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self.hosts = hosts
        self._by_label: dict[str | None, dict[str | None, list[Host]]] = {}
        self._chunks: dict[tuple[tuple[str | None, str], ...] | None, list[Sequence[Host]]] = {}
        self._pools: dict[NodeRules, list[Block]] = {}

    def by_label(self, key: str | None) -> dict[str | None, list[Host]]:
        """The Nodes by their value of this label. The key None is the Node's name."""
        if key not in self._by_label:
            found = defaultdict(list)
            for host in self.hosts:
                found[host.name if key is None else host.labels.get(key)].append(host)
            self._by_label[key] = dict(found)
        return self._by_label[key]

    def pool(self, rules: NodeRules) -> list[Block]:
        if (found := self._pools.get(rules)) is None:
            labels = min(rules.shortlists(), key=lambda one: sum(map(len, self._having(one))), default=None)
            if labels not in self._chunks:
                having = [self.hosts] if labels is None else self._having(labels)
                self._chunks[labels] = _chunks(list(dict.fromkeys(h for some in having for h in some)))
            found = self._pools[rules] = [Block(rules, chunk) for chunk in self._chunks[labels]]
        return found

    def _having(self, labels: Sequence[tuple[str | None, str]]) -> list[Sequence[Host]]:
        maybe = dict.fromkeys((key, UNKNOWN) for key, _ in labels)
        return [self.by_label(key).get(value, ()) for key, value in (*labels, *maybe)]


def _chunks(hosts: Sequence[Host]) -> list[Sequence[Host]]:
    """The zones take turns."""
    if len(hosts) <= BLOCK:
        return [hosts]
    zones = defaultdict(list)
    for host in hosts:
        zones[host.labels.get(ZONE_LABEL)].append(host)
    cut = ([some[at : at + BLOCK] for at in range(0, len(some), BLOCK)] for some in zones.values())
    return [chunk for turn in zip_longest(*cut) for chunk in turn if chunk]
