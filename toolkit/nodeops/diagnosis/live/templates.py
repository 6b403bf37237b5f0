"""What a group's next Node would look like, and whether a pod would fit it.

Like the autoscaler, we copy a live Node if there is one, and else go by what the provider says. That is
only part of the picture, so it can rule a pod out more often than in.
"""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from nodeops.diagnosis.live.answer import Outcome
from nodeops.diagnosis.live.groups import Group
from nodeops.kube.objects import (
    HOSTNAME_LABEL,
    TYPE_LABEL,
    ZONE_LABEL,
    Affinity,
    Meta,
    Node,
    NodeSpec,
    NodeStatus,
    Pod,
)
from nodeops.kube.quantities import amounts, requests
from nodeops.kube.scheduling.hosts import UNKNOWN, Host
from nodeops.kube.scheduling.misfit import Rule

_NAME = "a new node"
# Labels that a kubelet, a cloud controller or a storage driver adds, which a provider need not list.
_ADDED_LATER = re.compile(r"(kubernetes\.io|k8s\.io|google\.com|gke\.io|hetzner\.cloud|exoscale\.\w+)/")
_TAKEN_FOR_GRANTED = ("kubernetes.io/os", "kubernetes.io/arch")


@dataclass(frozen=True)
class Fit:
    outcome: Outcome
    reason: str = ""
    rule: Rule | None = None  # the one that says no


class Templates:
    def __init__(self, group: Group) -> None:
        self._group, self._layout = group, group.scene.layout
        flags = group.scene.flags.given
        passing = [key for kind in ("startup", "ignore", "status") for key in flags.get(f"{kind}-taint", ())]
        nodes = [m.node for m in group.view.members if m.node and m.state != "orphaned"]
        # The best comes last, and so wins its zone: one in service, and then the newest.
        nodes.sort(
            key=lambda n: (n.ready, not (n.spec.unschedulable or n.going), str(n.metadata.creation_timestamp))
        )
        best = {node.zone: node for node in nodes}.values()
        self._live = [self._layout.host(node).successor(passing_taints=passing) for node in best]

    def fit(self, pod: Pod) -> Fit:
        if not self._live:
            return self._described(pod)
        fits = [self._fit(pod, host) for host in self._live]
        return min(fits, key=lambda fit: ("yes", "unknown", "no").index(fit.outcome))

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
        asked, known = requests(pod), amounts({**spec.capacity})
        node = Node(
            Meta(_NAME, labels={HOSTNAME_LABEL: _NAME, ZONE_LABEL: UNKNOWN} | labels | assumed),
            NodeSpec(taints=spec.taints),
            NodeStatus({name: f"{known.get(name, amount)}m" for name, amount in asked.items()}),
        )
        # The other rules turn on labels that are not listed, so only without them is a refusal certain.
        plain = replace(pod.spec, affinity=Affinity(), volumes=(), topology_spread_constraints=())
        if (fit := self._fit(replace(pod, spec=plain), Host(node))).outcome == "no":
            return fit
        doubts = [key for key in assumed if key not in _TAKEN_FOR_GRANTED]
        doubts += [name for name, amount in asked.items() if amount and name not in known and name != "pods"]
        whole = self._layout.misfit(pod, Host(node))
        doubts += ["zone and labels"] if whole and (whole.certain or whole.topology_key) else []
        doubts += ["attach limit"] if self._layout.needs(pod).volumes.disks else []
        if doubts:
            return Fit(
                "unknown", f"it has no Node to copy, and the provider does not give its {' or '.join(doubts)}"
            )
        if whole:
            return Fit("unknown", whole.reason)
        return Fit("yes", "by the provider's description, before DaemonSet pods")

    def _fit(self, pod: Pod, host: Host) -> Fit:
        if not (misfit := self._layout.misfit(pod, host)):
            return Fit("yes")
        if not misfit.certain:
            return Fit("unknown", misfit.reason)
        if name := misfit.resource:
            asked, left = (quantity(name, max(0, some.get(name, 0))) for some in (requests(pod), host.free))
            return Fit(
                "no", f"{misfit.reason}: the pod asks for {asked} and a new node has {left}", misfit.rule
            )
        return Fit("no", misfit.reason, misfit.rule)


def quantity(name: str, thousandths: int) -> str:
    if name in ("memory", "ephemeral-storage") or name.startswith("hugepages-"):
        mebibytes = thousandths / 1000 / 2**20
        return f"{mebibytes / 1024:.1f}Gi" if mebibytes >= 1024 else f"{mebibytes:.0f}Mi"
    return f"{thousandths / 1000:g}"
