"""What a drain would cost: which pods move, and which of them would be lost, stranded or held."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from nodeops.kube.fit import Departure, Layout, not_checked
from nodeops.kube.objects import Budget, Node, Pod, Volume
from nodeops.model import Record
from nodeops.operations.state import Workload
from nodeops.text import count, some

# What blocks a plan unless `allow` names it.
RISKS = {
    "unmanaged": "have no controller, so nothing would replace them",
    "local-data": "keep data on the node, which would be lost",
    "no-room": "would fit on no remaining node",
    "budgets": "are under a disruption budget that cannot hold",
}
HOSTNAME = "kubernetes.io/hostname"
# Labels that come from a template. Others, such as a database's `role`, can differ between siblings.
_SHARED_LABELS = (
    "pod-template-hash",
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app",
    "k8s-app",
)


class Move(Record, frozen=True):
    """A pod that a drain would evict."""

    pod: str
    node: str
    owner: str | None
    risks: tuple[str, ...]


class Assessment(Record, frozen=True):
    moves: tuple[Move, ...] = ()
    budgets: frozenset[str] = frozenset()  # those that cannot hold
    workloads: tuple[Workload, ...] = ()  # those whose replacements we wait for
    notes: tuple[str, ...] = ()

    def findings(self) -> dict[str, str]:
        """A sentence for each risk that is present."""
        found = {}
        for risk, harm in RISKS.items():
            if pods := [move.pod for move in self.moves if risk in move.risks]:
                which = f" ({some(sorted(self.budgets))})" if risk == "budgets" else ""
                found[risk] = f"{risk}: pods that {harm}{which}: {some(pods, 5)}."
        return found


def own_risks(pod: Pod, layout: Layout) -> Iterator[str]:
    """The risks that lie in the pod itself."""
    if not pod.controller:
        yield "unmanaged"
    on_node = any(mount.empty_dir or mount.host_path for mount in pod.spec.volumes)
    if on_node or any(map(_pinned, layout.volumes_of(pod))):
        yield "local-data"


def to_evict(pods: Iterable[Pod]) -> list[Pod]:
    return [p for p in pods if not (p.finished or p.stays_with_node or p.metadata.deletion_timestamp)]


def replaced_by_controller(pod: Pod) -> bool:
    """A Job's pod is replaced too, but it may finish instead of becoming Ready."""
    return pod.controller is not None and pod.controller.kind not in ("Job", "Workflow")


def sibling_selector(pod: Pod) -> str:
    return ",".join(f"{k}={v}" for k, v in pod.metadata.labels.items() if k in _SHARED_LABELS)


def health(owner: str, pods: Iterable[Pod]) -> tuple[int, int]:
    """How many of this controller's pods are Ready, and how many are not."""
    own = [pod.ready for pod in to_evict(pods) if pod.controller and pod.controller.uid == owner]
    return sum(own), len(own) - sum(own)


def workload(pod: Pod, siblings: Iterable[Pod]) -> Workload:
    assert pod.controller
    owner, namespace = pod.controller, pod.metadata.namespace
    return Workload(
        namespace, owner.uid, owner.kind, owner.name, sibling_selector(pod), *health(owner.uid, siblings)
    )


def assess(layout: Layout, leaving: Sequence[Node], replaced: Collection[str]) -> Assessment:
    """`replaced` names the leaving Nodes that get a successor first."""
    pods = to_evict(pod for node in leaving for pod in layout.pods_on(node.name))
    coming_back = [pod for pod in pods if pod.controller]
    departures = [Departure(node, "same-zone" if node.name in replaced else None) for node in leaving]
    homeless = set(layout.place(coming_back, departures).no_room)
    budgets = {pod.key: layout.budgets_of(pod) for pod in pods if pod.status.phase != "Pending"}
    lost = Counter(
        budget.key
        for pod in pods
        if pod.ready and (pod.key in homeless or not pod.controller)
        for budget in budgets.get(pod.key, ())
    )
    moves, broken = [], set()
    for pod in pods:
        covering = budgets.get(pod.key, [])
        # Kubernetes evicts no pod that has two budgets.
        held = {b.key for b in covering if len(covering) > 1 or _cannot_hold(b, pod, lost[b.key])}
        broken |= held
        risks = (*own_risks(pod, layout), *["no-room"] * (pod.key in homeless), *["budgets"] * bool(held))
        owner = f"{pod.controller.kind}/{pod.controller.name}" if pod.controller else None
        moves.append(Move(pod.key, pod.spec.node_name, owner, risks))
    return Assessment(
        tuple(moves), frozenset(broken), _workloads(layout, pods, homeless), _notes(pods, leaving)
    )


def _cannot_hold(budget: Budget, pod: Pod, lost_for_good: int) -> bool:
    status = budget.status
    if not pod.ready and (
        budget.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
        or status.current_healthy >= status.desired_healthy > 0
    ):
        return False
    return status.disruptions_allowed < max(1, lost_for_good)


def _pinned(volume: Volume) -> bool:
    spec = volume.spec
    terms = spec.node_affinity.required.node_selector_terms if spec.node_affinity.required else ()
    # Local storage drivers pin by a key of their own, such as `topology.topolvm.io/node`.
    keys = (need.key.lower() for term in terms for need in (*term.match_expressions, *term.match_fields))
    return bool(spec.local or spec.host_path) or any(key.endswith(("name", "node", "nodeid")) for key in keys)


def _workloads(layout: Layout, pods: list[Pod], homeless: set[str]) -> tuple[Workload, ...]:
    awaited = {pod.controller.uid: pod for pod in pods if pod.controller and replaced_by_controller(pod)}
    for pod in pods:
        if pod.controller and pod.key in homeless:
            awaited.pop(pod.controller.uid, None)
    siblings = defaultdict(list)
    for node in ("", *(node.name for node in layout.nodes)) if awaited else ():
        for pod in layout.pods_on(node):
            if (owner := pod.controller) and owner.uid in awaited:
                siblings[owner.uid].append(pod)
    return tuple(workload(pod, siblings[uid]) for uid, pod in awaited.items())


def _notes(pods: list[Pod], leaving: Sequence[Node]) -> tuple[str, ...]:
    notes = []
    if unchecked := {pod.key: rules for pod in pods if (rules := not_checked(pod))}:
        rules = sorted({rule for rules in unchecked.values() for rule in rules})
        notes.append(
            f"Not checked when looking for room: {', '.join(rules)}, on {count(len(unchecked), 'pod')}."
        )
    prefix = "cluster-autoscaler.kubernetes.io/"
    marked = [p.key for p in pods if p.metadata.annotations.get(f"{prefix}safe-to-evict") == "false"]
    marked += [
        n.name for n in leaving if n.metadata.annotations.get(f"{prefix}scale-down-disabled") == "true"
    ]
    if marked:
        notes.append(f"These ask the autoscaler to leave them alone, and go all the same: {some(marked)}.")
    return tuple(notes)
