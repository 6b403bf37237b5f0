"""Cordon and drain.

A cordon of ours carries an annotation, set in the same write. That is how we undo only our own, also
after a crash and from another machine.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from nodeops.errors import ApiError, Failed, OutcomeUnknown, TimedOut, ignoring
from nodeops.kube.client import Kube, held_by_budget
from nodeops.kube.fit import Layout
from nodeops.kube.objects import Node, Pod
from nodeops.kube.resources import BUDGETS, NODES, PODS, UNFINISHED, VOLUMES
from nodeops.operations import risks
from nodeops.operations.replacements import await_replacements
from nodeops.operations.state import Workload, persist
from nodeops.operations.step import Work
from nodeops.text import count, some, span
from nodeops.waiting import each

CORDONED_BY = "nodeops/cordoned-by"
RIGHTS = (*NODES.rights("get patch"), *PODS.rights("create", sub="eviction"))
FORCE_RIGHTS = PODS.rights("delete")  # only with `allow=budgets`


def _mark(work: Work, group: str) -> str:
    return f"{work.run_id} {group}"


def cordon(work: Work, group: str, name: str) -> None:
    """Anyone else's cordon is left as it is."""
    _change(work.look.kube, name, _mark(work, group), lambda node: not node.spec.unschedulable)


def lift_cordons(work: Work, group: str | None = None) -> None:
    """Those of this run, in one group or in all. It needs no cloud, which may be what has failed."""

    def ours(node: Node) -> bool:
        mark = node.metadata.annotations.get(CORDONED_BY, "")
        return mark == _mark(work, group) if group else mark.startswith(_mark(work, ""))

    kube = work.look.kube
    each(lambda node: _change(kube, node.name, None, ours), filter(ours, kube.list(NODES)))


def _change(kube: Kube, name: str, mark: str | None, due: Callable[[Node], bool]) -> None:
    def attempt() -> None:
        if (node := kube.get(NODES, name)) and due(node):
            metadata = {"resourceVersion": node.metadata.resource_version, "annotations": {CORDONED_BY: mark}}
            kube.patch(NODES, name, {"metadata": metadata, "spec": {"unschedulable": bool(mark) or None}})

    with ignoring(404):
        persist(attempt)


class Drainer:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._kube = work.look.kube
        self._clock = self._kube.transport.clock
        self._workloads = {workload.uid: workload for workload in work.workloads}

    def occupied(self, nodes: Sequence[Node]) -> list[Node]:
        """Those that still run a pod which a drain would move."""
        pods = each(self._remaining, nodes)
        return [node for node, left in zip(nodes, pods, strict=True) if left]

    def drain(self, name: str) -> None:
        """Evict its pods within their budgets, and see their replacements Ready."""
        timeout, moved, said = self._work.terms.drain_timeout, dict[str, Workload](), ""
        for gone in self._clock.polls(timeout):
            node = self._kube.get(NODES, name)
            pods = self._remaining(node) if node else []
            if not pods:
                return await_replacements(self._work, list(moved.values()), timeout - gone, name)
            waiting = risks.to_evict(pods)
            self._refuse_new_risks(name, waiting)
            moved |= {workload.uid: workload for workload in map(self._workload, waiting) if workload}
            refusals = dict.fromkeys(filter(None, each(self._evict, waiting)))
            state = ", ".join([f"{count(len(pods), 'pod')} left", *list(refusals)[:3]])
            if state != said:
                self._work.tell(f"draining: {state}", name)
                said = state
        raise TimedOut(
            f"{name} was not drained within {span(timeout)}: {said} ({some(pod.key for pod in pods)})",
            "See to those pods, or raise `drain_timeout`.",
        )

    @cached_property
    def _rules(self) -> Layout:
        return Layout((), (), self._kube.list(VOLUMES), self._kube.list(BUDGETS))

    def _remaining(self, node: Node) -> list[Pod]:
        pods = self._kube.list(PODS, fields=f"spec.nodeName={node.name},{UNFINISHED}")
        now = self._kube.now()

        def abandoned(pod: Pod) -> bool:
            """A dead kubelet never confirms a deletion, so there the end of the grace period must do."""
            ends = pod.metadata.deletion_timestamp
            return ends is not None and not node.ready and ends < now

        return [pod for pod in pods if not pod.stays_with_node and not abandoned(pod)]

    def _refuse_new_risks(self, node: str, pods: list[Pod]) -> None:
        for pod in pods:
            for risk in risks.own_risks(pod, self._rules):
                if risk not in self._work.terms.allow:
                    problem = f"Pod {pod.key} came to {node} after the plan, and has the risk `{risk}`"
                    raise Failed(problem, f"Move it, or add {risk} to `allow`.")

    def _workload(self, pod: Pod) -> Workload | None:
        if not pod.controller or not risks.replaced_by_controller(pod):
            return None
        uid = pod.controller.uid
        newer_than_the_plan = uid not in self._workloads and "no-room" not in self._work.terms.allow
        if newer_than_the_plan:
            siblings = self._kube.list(PODS, pod.metadata.namespace, risks.sibling_selector(pod))
            self._workloads[uid] = risks.workload(pod, siblings)
        return self._workloads.get(uid)

    def _evict(self, pod: Pod) -> str | None:
        """Why it may not go yet, if so. The next look at the node tells whether it went."""
        budgets = {budget.key for budget in self._rules.budgets_of(pod)}
        held = f"held by disruption budget {some(sorted(budgets))}"
        try:
            if len(budgets) < 2:  # Kubernetes evicts no pod that has two
                self._kube.evict(pod)
                return None
        except OutcomeUnknown as error:
            return error.message
        except ApiError as error:
            if error.status != 429 and "NamespaceTerminating" not in str(error.body):
                raise
            if not (budgets and held_by_budget(error.body)):
                return error.message
        if not budgets <= self._work.breakable:
            return held
        persist(lambda: self._kube.delete(PODS, pod.name, pod.metadata.namespace, pod.metadata.uid))
        self._work.note(f"Deleted {pod.key} against its disruption budget, as allowed.")
        return None
