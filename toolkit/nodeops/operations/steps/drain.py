"""Empties cordoned nodes one at a time, and proves that they are still empty just before they are removed.

Whatever is on a node is judged again before it is evicted, because pods arrive and annotations change after
a plan is made. A pod that tolerates the cordon is evicted once: its replacement may come straight back.
"""

from collections import Counter
from collections.abc import Sequence

from nodeops.errors import Busy, Failed, TimedOut
from nodeops.freshness import fresh_checks
from nodeops.kube.fit import Layout
from nodeops.kube.objects import Node, Pod
from nodeops.kube.resources import NODES, PODS, UNFINISHED
from nodeops.operations.engine.context import StepContext
from nodeops.operations.engine.hazards import HazardFinder, to_evict, tolerates_cordon
from nodeops.operations.engine.jobs import Jobs, runs_once
from nodeops.operations.engine.risks import RISKS
from nodeops.operations.engine.stored_state import Workload
from nodeops.operations.steps import replacements
from nodeops.operations.steps.evict import budgets_of, evict_all, may_break
from nodeops.text import count, some, span
from nodeops.waiting import each

MANY_NODES = 200  # Above this, one list of all pods costs less than a list for each node.


class Drainer:
    """One removal's drains."""

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._kube = context.kube
        self._volumes = Layout((), ())
        self._first_seen: set[str] | None = None  # The UIDs of the pods that were there after the cordon.
        self._disturbed: set[str] = set()  # The UIDs of the controllers that have had a pod evicted.

    def read_volumes(self) -> None:
        self._volumes = Layout((), (), self._context.volumes.submit(None))

    def drain(self, nodes: Sequence[Node]) -> None:
        """Evict their pods within their budgets, and see the replacements Ready."""
        self.read_volumes()
        pods = self._pods_on(nodes)
        self._refuse_new_risks(nodes, pods)  # Before anything is evicted for nothing.
        if self._first_seen is None:
            self._first_seen = {pod.metadata.uid for pod in pods}
        for node in nodes:
            self._drain_node(node.name)
            self._context.tell("drained", node.name)

    def objection(self, nodes: Sequence[Node]) -> str | None:
        """Why these Nodes cannot be removed at this moment. Raises if they have gained a risk."""
        if uncordoned := [node.name for node in nodes if not node.spec.unschedulable]:
            return f"something uncordons {some(uncordoned)}"
        pods = self._pods_on(nodes)
        self._refuse_new_risks(nodes, pods)
        if left := self._to_move(pods):
            return f"pods keep arriving: {some(pod.key for pod in left)}"
        return None

    def await_budgets_of_returned_pods(self, nodes: Sequence[Node]) -> None:
        """Pods that came back stop with their node, with no eviction, so we must keep their budgets."""
        if not self._disturbed:
            return
        for _ in self._context.clock.polls(self._context.options.drain_timeout):
            returned = [pod for pod in to_evict(self._pods_on(nodes)) if self._has_returned(pod)]
            covering = budgets_of(self._kube, [pod for pod in returned if pod.ready])
            losses = Counter(budget.key for budgets in covering.values() for budget in budgets)
            allowed = {
                one.key: one.status.disruptions_allowed for each_ in covering.values() for one in each_
            }
            closed = [budget for budget, lost in losses.items() if lost > allowed[budget]]
            if not closed or may_break(self._context, closed):
                for pod in returned:
                    self._context.note(f"{pod.key} came back to {pod.spec.node_name}, and stops with it.")
                return
        raise TimedOut(
            f"Pods that tolerate the cordon came back, and disruption budget {some(closed)} needs them",
            "Keep them off these nodes with an affinity, or loosen the budget.",
        )

    def _drain_node(self, name: str) -> None:
        context, timeout = self._context, self._context.options.drain_timeout
        workloads: dict[str, Workload] = {}
        left: list[Pod] = []
        said = ""
        for gone in context.clock.polls(timeout):
            try:
                with fresh_checks():
                    node = self._kube.get(NODES, name)
                    pods = self._pods_on([node]) if node else []
                    if not node or not (left := self._to_move(pods)):
                        break
                    self._refuse_new_risks([node], pods)
                    refusals = self._evict(to_evict(left), workloads)
            except Busy as error:
                refusals = [error.message]
                context.clock.sleep(min(error.wait or 0, max(0, timeout - gone)))
            if (state := ", ".join([f"{count(len(left), 'pod')} left", *refusals[:3]])) != said:
                context.tell(f"draining: {state}", name)
                said = state
        else:
            raise TimedOut(
                f"{name} was not drained within {span(timeout)}: {said} ({some(pod.key for pod in left)})",
                "See to those pods, or raise `drain_timeout`.",
            )
        context.journal.confirm_evictions(name)
        replacements.await_replacements(context, list(workloads.values()), timeout - gone, name)

    def _evict(self, pods: list[Pod], workloads: dict[str, Workload]) -> list[str]:
        """Evict these, having added to `workloads` those of theirs that it does not hold yet."""
        context = self._context
        unmeasured = {
            owner.uid: pod
            for pod in pods
            if (owner := pod.controller) and owner.uid not in workloads and not runs_once(pod)
            if owner.uid not in context.stranded
        }
        if measured := each(lambda pod: replacements.measure(self._kube, pod), unmeasured.values()):
            replacements.remember(context, measured)
            workloads.update({workload.uid: workload for workload in measured})
        try:
            return evict_all(context, pods)
        finally:
            sent = (pod for pod in pods if pod.metadata.uid in context.journal.evictions)
            self._disturbed |= {
                pod.controller.uid for pod in sent if pod.controller and tolerates_cordon(pod)
            }

    def _pods_on(self, nodes: Sequence[Node]) -> list[Pod]:
        ready = {node.name: node.ready for node in nodes}
        selections = [f"spec.nodeName={name},{UNFINISHED}" for name in ready]
        lists = each(
            lambda fields: self._kube.list(PODS, fields=fields),
            selections if len(selections) <= MANY_NODES else [UNFINISHED],
        )
        now = self._kube.now()

        def holds_node(pod: Pod) -> bool:
            """A dead kubelet never confirms a deletion, so there the end of the grace period must do."""
            node, ends = pod.spec.node_name, pod.metadata.deletion_timestamp
            return node in ready and (ready[node] or ends is None or ends >= now)

        return [pod for pods in lists for pod in pods if holds_node(pod)]

    def _to_move(self, pods: Sequence[Pod]) -> list[Pod]:
        return [pod for pod in pods if not pod.stays_with_node and not self._has_returned(pod)]

    def _has_returned(self, pod: Pod) -> bool:
        uid, owner = pod.metadata.uid, pod.controller
        is_new = uid not in (self._first_seen or ()) and uid not in self._context.journal.evictions
        return is_new and owner is not None and owner.uid in self._disturbed and tolerates_cordon(pod)

    def _refuse_new_risks(self, nodes: Sequence[Node], pods: Sequence[Pod]) -> None:
        for hazard in HazardFinder(self._volumes, Jobs(self._kube)).on_nodes(nodes, pods):
            if not self._context.options.allows(hazard.risk):
                risk = RISKS[hazard.risk]
                raise Failed(
                    f"{hazard.node} has gained the risk `{hazard.risk}` since the plan. "
                    f"{risk.found}: {hazard.subject}",
                    f"{risk.way_out} To accept that {risk.cost}, add {hazard.risk} to `allow`.",
                )
