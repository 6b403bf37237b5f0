"""Finds the PersistentVolumes whose data is on a node, and would be lost with it.

Storage drivers say so in a volume's node affinity, each under a label key of its own. So besides the keys
that we know, any key counts whose value belongs to just one Node, unless it names a place such as a zone.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from nodeops.kube.objects import Node, Requirement, Volume

_NODE_KEYS = ("name", "node", "nodeid", "node-id", "host")  # As in `topology.topolvm.io/node`.
_PLACE_WORDS = ("zone", "region", "location", "datacenter")

Label = tuple[str, str]


class PinnedVolumes:
    def __init__(self, volumes: Sequence[Volume], nodes: Sequence[Node]) -> None:
        keys = {one.key for volume in volumes for one in _requirements(volume)}
        self._carriers = Counter((key, node.metadata.labels.get(key)) for key in keys for node in nodes)
        self._by_label: dict[Label | None, list[Volume]] = defaultdict(list)  # None: it may be on any Node.
        for volume in volumes:
            labels: Sequence[Label | None] = self._node_labels(volume)
            for label in labels or ([None] if volume.spec.local or volume.spec.host_path else []):
                self._by_label[label].append(volume)

    def lives_on_a_node(self, volume: Volume) -> bool:
        return bool(volume.spec.local or volume.spec.host_path or self._node_labels(volume))

    def to(self, node: Node) -> list[Volume]:
        labels = (*node.metadata.labels.items(), ("metadata.name", node.name), None) if self._by_label else ()
        found = {volume.name: volume for label in labels for volume in self._by_label.get(label, ())}
        return [v for v in found.values() if (where := v.spec.node_affinity.required) and where.matches(node)]

    def _node_labels(self, volume: Volume) -> list[Label]:
        """The labels in its affinity that each name a single Node."""
        return [
            (one.key, value)
            for one in _requirements(volume)
            if not any(word in one.key.lower().rpartition("/")[2] for word in _PLACE_WORDS)
            for value in one.values
            if one.key.lower().endswith(_NODE_KEYS)
            or (self._carriers[one.key, value] == 1 and value != "true")
        ]


def _requirements(volume: Volume) -> list[Requirement]:
    required = volume.spec.node_affinity.required
    terms = required.node_selector_terms if required else ()
    return [
        one for term in terms for one in (*term.match_expressions, *term.match_fields) if one.operator == "In"
    ]
