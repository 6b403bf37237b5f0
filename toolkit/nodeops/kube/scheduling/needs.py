"""All that a pod asks of a Node, in a form that is quick to try on many.

Pods with equal `Needs` get the same answer from every Node, so callers can use them as a key.
"""

from functools import reduce
from operator import and_
from typing import NamedTuple

import msgspec

from nodeops.kube.objects import DEFAULT_SCHEDULER, Pod, PodAffinity, PodTerm, SpreadConstraint
from nodeops.kube.quantities import requests
from nodeops.kube.resources import NAMESPACES
from nodeops.kube.scheduling.extras import not_read
from nodeops.kube.scheduling.hosts import Host, HostPort, host_ports
from nodeops.kube.scheduling.node_rules import NodeRules
from nodeops.kube.scheduling.pod_sets import NO_PODS, Namespaces, PodSet, spread_over
from nodeops.kube.scheduling.storage import VolumeNeeds

NOT_RECORDED = "is not recorded in a capture of format 1"
NAMESPACES_UNKNOWN = f"a pod affinity term selects namespaces by label, and {not_read(NAMESPACES)}"

# GKE's optimize-utilization profile puts the last name on every pod. It only ranks Nodes differently.
_KUBE_SCHEDULERS = ("", DEFAULT_SCHEDULER, "gke.io/optimize-utilization-scheduler")


class Term(NamedTuple):
    """Some pods, and the Node label whose values are the domains in which they are counted."""

    pods: PodSet
    topology_key: str


class SpreadScope(msgspec.Struct, frozen=True, cache_hash=True):
    """The Nodes that count for a spread constraint."""

    keys: frozenset[str]  # a Node must have the topology key of each of the pod's constraints
    selected_by: NodeRules | None
    tolerated_by: NodeRules | None

    def has(self, host: Host) -> bool | None:
        """None if that depends on a label whose value is not known."""
        if not self.keys <= host.labels.keys() or (self.tolerated_by and self.tolerated_by.untolerated(host)):
            return False
        if self.selected_by and (misfit := self.selected_by.unselected(host)):
            return False if misfit.certain else None
        return True


class Spread(NamedTuple):
    term: Term
    scope: SpreadScope
    most_ahead: int  # by how many pods a domain may lead the emptiest one before this pod comes
    min_domains: int


class Needs(NamedTuple):
    node_rules: NodeRules
    asked: tuple[tuple[str, int], ...]
    ports: tuple[HostPort, ...]
    volumes: VolumeNeeds
    affinity: tuple[Term, ...]  # all have the same pods, since one pod must match every term
    self_affine: bool
    anti_affinity: tuple[Term, ...]
    repelled_by: tuple[Term, ...]  # the anti-affinity terms of other pods that select this one
    spread: tuple[Spread, ...]
    priority: int
    doubt: str  # why no Node is sure to take it
    other_rules: bool  # whether it is placed by rules that are not ours, so that no refusal is sure either


def required(affinity: PodAffinity | None) -> tuple[PodTerm, ...]:
    return affinity.required if affinity else ()


def anti_affinity_of(pod: Pod, namespaces: Namespaces) -> tuple[Term, ...]:
    """A term that was not recorded may select any pod of its namespace."""
    own = PodSet(frozenset((pod.metadata.namespace,)))
    return tuple(
        Term(namespaces.selected_by(term, pod) if term.topology_key else own, term.topology_key)
        for term in required(pod.spec.affinity.pod_anti_affinity)
    )


def needs_of(pod: Pod, volumes: VolumeNeeds, namespaces: Namespaces, repelled_by: tuple[Term, ...]) -> Needs:
    spec = pod.spec
    selector, node_affinity = tuple(spec.node_selector.items()), spec.affinity.node_affinity.required
    wanted = required(spec.affinity.pod_affinity)
    partners = reduce(and_, (namespaces.selected_by(term, pod) for term in wanted)) if wanted else NO_PODS
    constraints = [c for c in spec.topology_spread_constraints if c.when_unsatisfiable == "DoNotSchedule"]
    keys = frozenset(constraint.topology_key for constraint in constraints)
    other_rules = _other_rules(pod)
    doubts = (
        other_rules,
        spec.resource_claims and "it claims devices through DRA, which is not evaluated",
        spec.scheduling_gates and "it has a scheduling gate",
        (spec.scheduling_group or spec.workload_ref) and "it is scheduled together with a group of pods",
        volumes.doubt,
        "" in keys and f"its topology spread {NOT_RECORDED}",
        any(not term.topology_key for term in wanted) and f"its pod affinity {NOT_RECORDED}",
        any(not t.topology_key for t in required(spec.affinity.pod_anti_affinity))
        and f"its pod anti-affinity {NOT_RECORDED}",
        any(not t.topology_key for t in repelled_by) and f"other pods' anti-affinity {NOT_RECORDED}",
        not partners.exact and NAMESPACES_UNKNOWN,
    )
    return Needs(
        node_rules=NodeRules(selector, node_affinity, spec.tolerations, volumes.places),
        asked=tuple(item for item in requests(pod).items() if item[1]),
        ports=host_ports(pod),
        volumes=volumes,
        affinity=tuple(Term(partners, t.topology_key) for t in wanted if t.topology_key and partners.exact),
        self_affine=partners.has(pod),
        anti_affinity=tuple(term for term in anti_affinity_of(pod, namespaces) if term.topology_key),
        repelled_by=tuple(term for term in repelled_by if term.topology_key),
        spread=tuple(_spread(one, pod, keys) for one in constraints if one.topology_key),
        priority=spec.priority,
        doubt=next((reason for reason in doubts if isinstance(reason, str) and reason), ""),
        other_rules=bool(other_rules),
    )


def _other_rules(pod: Pod) -> str:
    if pod.spec.scheduler_name not in _KUBE_SCHEDULERS:
        return f"it is placed by another scheduler, {pod.spec.scheduler_name}"
    if pod.status.extended_resource_claim_status:
        return "it gets an extended resource through DRA, which is not evaluated"
    return ""


def _spread(constraint: SpreadConstraint, pod: Pod, keys: frozenset[str]) -> Spread:
    spec, pods = pod.spec, spread_over(constraint, pod)
    selecting = NodeRules(tuple(spec.node_selector.items()), spec.affinity.node_affinity.required)
    scope = SpreadScope(
        keys,
        selecting if constraint.node_affinity_policy == "Honor" and selecting != NodeRules() else None,
        NodeRules(tolerations=spec.tolerations) if constraint.node_taints_policy == "Honor" else None,
    )
    # The scheduler counts no other pod for an empty selector, although it matches all of them.
    term = Term(pods if pods.requirements else NO_PODS, constraint.topology_key)
    return Spread(term, scope, constraint.max_skew - pods.has(pod), constraint.min_domains)
