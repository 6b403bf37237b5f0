"""Cordon and drain.

A cordon of ours carries an annotation, set in the same write. That is how we undo only our own, also
after a crash and from another machine.
"""

from collections.abc import Sequence
from functools import cached_property

from nodeops.errors import ApiError, Failed, OutcomeUnknown, TimedOut
from nodeops.kube.client import Kube
from nodeops.kube.fit import Layout
from nodeops.kube.objects import Node, Pod
from nodeops.kube.resources import BUDGETS, NODES, PODS, UNFINISHED, VOLUMES
from nodeops.operations import risks
from nodeops.operations.state import Workload, persist
from nodeops.operations.step import Work
from nodeops.text import count, some, span
from nodeops.waiting import each

CORDONED_BY = "nodeops/cordoned-by"
RIGHTS = (*NODES.rights("get patch"), *PODS.rights("create", sub="eviction"))
FORCE_RIGHTS = PODS.rights("delete")  # only with `allow=budgets`
SETTLE_SECONDS = 15.0  # by then a controller has made the replacements that it is going to make


def set_cordon(kube: Kube, name: str, run_id: str | None) -> None:
    """Cordon for this run, or with None lift a cordon of ours. Anyone else's is left as it is."""

    def attempt() -> None:
        node = kube.get(NODES, name)
        if not node or (node.spec.unschedulable if run_id else CORDONED_BY not in node.metadata.annotations):
            return
        metadata = {"resourceVersion": node.metadata.resource_version, "annotations": {CORDONED_BY: run_id}}
        keep = bool(run_id) or node.going  # new pods must not land on one that the autoscaler is deleting
        kube.patch(NODES, name, {"metadata": metadata, "spec": {"unschedulable": keep or None}})

    try:
        persist(attempt)
    except ApiError as error:
        if error.status != 404:
            raise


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
                return self.await_replacements(list(moved.values()), timeout - gone, name)
            waiting = risks.to_evict(pods)
            self._refuse_new_risks(name, waiting)
            moved |= {workload.uid: workload for workload in map(self._workload, waiting) if workload}
            held = [pod for pod, begun in zip(waiting, each(self._evict, waiting), strict=True) if not begun]
            budgets = some(dict.fromkeys(b.key for pod in held for b in self._rules.budgets_of(pod)))
            state = f"{count(len(pods), 'pod')} left" + (
                f", held by disruption budget {budgets}" if budgets else ""
            )
            if state != said:
                self._work.tell(f"draining: {state}", name)
                said = state
        raise TimedOut(
            f"{name} was not drained within {span(timeout)}: {said} ({some(pod.key for pod in pods)})",
            "See to those pods, or raise `drain_timeout`.",
        )

    def await_replacements(self, workloads: Sequence[Workload], timeout: float, node: str | None) -> None:
        for gone in self._clock.polls(timeout):
            now = each(
                lambda w: risks.health(w.uid, self._kube.list(PODS, w.namespace, w.selector)), workloads
            )
            workloads = [
                workload
                for workload, (ready, unready) in zip(workloads, now, strict=True)
                # One that has been scaled down or rolled meanwhile never gets back to its old count.
                if ready < workload.ready
                and (unready > workload.unready or gone < min(SETTLE_SECONDS, timeout))
            ]
            if not workloads:
                return
            if not gone > 0.05:
                self._work.tell("waiting for the replacements to be Ready", node)
        names = some(workload.name for workload in workloads)
        raise TimedOut(f"The pods that replace those of {names} are not Ready", "`nodeops why` may say why.")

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
        if (
            uid not in self._workloads and "no-room" not in self._work.terms.allow
        ):  # it is newer than the plan
            siblings = self._kube.list(PODS, pod.metadata.namespace, risks.sibling_selector(pod))
            self._workloads[uid] = risks.workload(pod, siblings)
        return self._workloads.get(uid)

    def _evict(self, pod: Pod) -> bool:
        budgets = {budget.key for budget in self._rules.budgets_of(pod)}
        force = bool(budgets) and budgets <= self._work.breakable
        try:
            if not (force and len(budgets) > 1) and self._kube.evict(pod):
                return True
            if force:
                self._kube.delete(PODS, pod.name, pod.metadata.namespace, pod.metadata.uid)
                self._work.note(f"Deleted {pod.key} against its disruption budget, as allowed.")
        except OutcomeUnknown as error:  # the next look at the node tells whether it went
            if len(budgets) > 1 and not force:
                raise Failed(error.message, "Leave it one disruption budget.") from error
            return False
        return force
