"""What a group's next Node would look like, and whether a pod would fit it.

Like the autoscaler, we copy a live Node if there is one, and else go by what the provider says. That is
only part of the picture, so it can rule a pod out more often than in.
"""

import re
from dataclasses import dataclass

import msgspec

from nodeops.diagnosis.live.answer import Outcome
from nodeops.diagnosis.live.groups import Group
from nodeops.kube.fit import Layout
from nodeops.kube.objects import BEING_DELETED, TYPE_LABEL, Meta, Node, NodeSpec, Pod
from nodeops.kube.quantities import Amounts, amounts, requests

_NAME = "a new node"
_PASSING_TAINTS = (
    BEING_DELETED,
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    *(f"{kind}-taint.cluster-autoscaler.kubernetes.io/" for kind in ("startup", "ignore", "status")),
)
# Labels that a kubelet, a cloud controller or a storage driver adds, which a provider need not list.
_ADDED_LATER = re.compile(r"(kubernetes\.io|k8s\.io|google\.com|gke\.io|hetzner\.cloud|exoscale\.\w+)/")
_TAKEN_FOR_GRANTED = ("kubernetes.io/os", "kubernetes.io/arch")


@dataclass(frozen=True)
class Fit:
    outcome: Outcome
    reason: str = ""


class Templates:
    def __init__(self, group: Group) -> None:
        self._group, self._layout = group, group.scene.layout
        flags = group.scene.flags.given
        passing = (
            *_PASSING_TAINTS,
            *(key for k in ("startup", "ignore", "status") for key in flags.get(f"{k}-taint", ())),
        )
        nodes = [m.node for m in group.view.members if m.node and m.state != "orphaned"]
        # The best comes last, and so wins its zone: one in service, and then the newest.
        nodes.sort(
            key=lambda n: (n.ready, not (n.spec.unschedulable or n.going), str(n.metadata.creation_timestamp))
        )
        self._live = [self._copy(node, passing) for node in {node.zone: node for node in nodes}.values()]

    def _copy(self, node: Node, passing: tuple[str, ...]) -> tuple[Node, Amounts]:
        daemons = [pod for pod in self._layout.pods_on(node.name) if pod.stays_with_node]
        labels = node.metadata.labels | {"kubernetes.io/hostname": _NAME}
        taints = tuple(taint for taint in node.spec.taints if not taint.key.startswith(passing))
        return Node(Meta(_NAME, labels=labels), NodeSpec(taints=taints)), Layout([], daemons).free(node)

    def fit(self, pod: Pod) -> Fit:
        if not self._live:
            return self._described(pod)
        reasons = [self._misfit(pod, node, free) for node, free in self._live]
        return Fit("no", reasons[0] or "") if all(reasons) else Fit("yes")

    def _described(self, pod: Pod) -> Fit:
        spec = self._group.spec
        if self._group.view.registered:
            return Fit("unknown", "it is not known which Nodes are its own")
        if not (spec.labels or spec.taints or spec.capacity):
            return Fit("unknown", "it has no Node to copy, and the provider does not describe one")
        labels = ({TYPE_LABEL: spec.machine_type} if spec.machine_type else {}) | spec.labels
        assumed = {
            k: v for k, v in pod.spec.node_selector.items() if k not in labels and _ADDED_LATER.search(k)
        }
        node = Node(Meta(_NAME, labels=labels | assumed), NodeSpec(taints=spec.taints))
        asked, known = requests(pod), amounts({**spec.capacity})
        free = {name: known.get(name, amount) for name, amount in asked.items()}
        # Affinity and volumes turn on labels that are not listed, so without them a refusal is certain.
        plain = msgspec.structs.replace(pod.spec, affinity=type(pod.spec.affinity)(), volumes=())
        if reason := self._misfit(msgspec.structs.replace(pod, spec=plain), node, free):
            return Fit("no", reason)
        doubts = [key for key in assumed if key not in _TAKEN_FOR_GRANTED]
        doubts += [name for name, amount in asked.items() if amount and name not in known and name != "pods"]
        doubts += ["zone and labels"] if self._layout.misfit(pod, node, free) else []
        if doubts:
            return Fit(
                "unknown", f"it has no Node to copy, and the provider does not give its {' or '.join(doubts)}"
            )
        return Fit("yes", "by the provider's description, before DaemonSet pods")

    def _misfit(self, pod: Pod, node: Node, free: Amounts) -> str | None:
        reason = self._layout.misfit(pod, node, free)
        if reason and (name := reason.removeprefix("not enough ")) != reason:
            asked, left = (quantity(name, max(0, some.get(name, 0))) for some in (requests(pod), free))
            return f"{reason}: the pod asks for {asked} and a new node has {left}"
        return reason


def quantity(name: str, thousandths: int) -> str:
    if name in ("memory", "ephemeral-storage") or name.startswith("hugepages-"):
        mebibytes = thousandths / 1000 / 2**20
        return f"{mebibytes / 1024:.1f}Gi" if mebibytes >= 1024 else f"{mebibytes:.0f}Mi"
    return f"{thousandths / 1000:g}"
