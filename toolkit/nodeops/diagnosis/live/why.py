"""The four answers of `why`: about the cluster, a pod, a node and a group."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from nodeops.capture import snapshot as parts
from nodeops.capture.comparing import owner_of
from nodeops.capture.snapshot import Snapshot
from nodeops.diagnosis.live.answer import About, Check, Why
from nodeops.diagnosis.live.faults import node_faults
from nodeops.diagnosis.live.groups import Group
from nodeops.diagnosis.live.naming import resolve
from nodeops.diagnosis.live.pending import size_of, waiting_since
from nodeops.diagnosis.live.removal import Removal, blocked_nodes, outcome
from nodeops.diagnosis.live.scene import Scene, condition, lasting
from nodeops.diagnosis.live.survey import Survey
from nodeops.diagnosis.live.templates import Templates, quantity
from nodeops.diagnosis.live.waiters import Waiters, waiters_of
from nodeops.diagnosis.report import Verdict
from nodeops.kube.fit import not_checked
from nodeops.kube.objects import Pod
from nodeops.kube.quantities import requests
from nodeops.membership.records import Member
from nodeops.model import Finding
from nodeops.text import count, some

# Kinds that stop or slow the whole autoscaler, and so bear on anything that is asked about.
_HALTING = ("autoscaler-down", "cluster-unhealthy")
_GENERAL = (
    *_HALTING,
    "panic",
    "start-failed",
    "leader-election-lost",
    "loop-aborted",
    "rbac-forbidden",
    "slow-loop",
)
_OF_THE_CLOUD = ("cloud-permission-denied", "rate-limit", "provider-id-mismatch")


def why(snapshot: Snapshot, name: str | None = None) -> Why:
    survey = Survey(Scene(snapshot))
    if not (name := (name or "").strip()):
        return _cluster(survey)
    named = resolve(survey, name)
    if isinstance(named, Group):
        return _group(survey, named)
    return _pod(survey, named) if isinstance(named, Pod) else _node(survey, named)


def _answer(
    survey: Survey,
    about: About,
    subject: str,
    headline: str,
    findings: Iterable[Finding] = (),
    unchecked: Iterable[str] = (),
    **more: Any,
) -> Why:
    scene, findings = survey.scene, tuple(findings)
    verdict: Verdict = "nothing-wrong"
    if any(finding.role != "note" for finding in findings):
        verdict = "cause-found"
    elif scene.gaps or any(check.outcome == "unknown" for check in more.get("checks", ()) if about != "pod"):
        verdict = "cannot-tell"
    paired = [group.name for group in survey.groups if group.paired]
    guessed = (
        [f"which Nodes belong to {some(paired, 3)}; that is inferred from their number"] if paired else []
    )
    return Why(
        about=about,
        subject=subject,
        as_of=scene.now,
        verdict=verdict,
        headline=headline,
        findings=findings,
        not_checked=(*unchecked, *guessed),
        missing=scene.gaps,
        **more,
    )


def _is_general(finding: Finding) -> bool:
    general = finding.kind in _GENERAL or (finding.kind in _OF_THE_CLOUD and not finding.subject)
    return general and finding.role != "note"


def _assumed(scene: Scene) -> list[str]:
    return [] if scene.no_autoscaler else scene.assumptions()


def _cluster(survey: Survey) -> Why:
    scene, findings = survey.scene, survey.everything()
    faults = [finding for finding in findings if finding.role != "note"]
    if faults:
        first = faults[0]
        where = f" on {first.subject}" if first.subject else ""
        tally = " and ".join(count(number, role) for role, number in Counter(f.role for f in faults).items())
        headline = (
            f"Found {tally}. Start with {first.kind}{where}."
            if faults[1:]
            else f"Found {tally}: {first.kind}{where}."
        )
    elif scene.gaps:
        lacking = some(dict.fromkeys(gap.source for gap in scene.gaps), 5)
        headline = f"Cannot tell. No fault shows in what could be read, but that leaves out: {lacking}."
    else:
        headline = "Nothing is wrong."
    counts = scene.snapshot.counts() | {"group": len(survey.groups)}
    sizes = ", ".join(count(counts[noun], noun) for noun in ("group", "node", "pod") if noun in counts)
    waiting = sum(len(one.pods) for one in survey.waiters)
    facts = {
        "Holds": sizes + (f" ({waiting:,} pending)" if waiting else ""),
        "Autoscaler": _autoscaler(scene),
    }
    pending = tuple(one.record() for one in survey.waiters)
    return _answer(
        survey,
        "cluster",
        scene.snapshot.cluster,
        headline,
        findings,
        _assumed(scene),
        facts=facts,
        pending=pending,
    )


def _autoscaler(scene: Scene) -> str:
    if scene.no_autoscaler:
        return "none found"
    installation, status = scene.autoscaler.installation, scene.autoscaler.status
    age = scene.age(status.time) if status else None
    words = (
        ".".join(map(str, scene.stated_release or ())),
        installation and f"{installation.ready} of {count(installation.replicas, 'replica')} ready",
        age is not None and f"status written {lasting(age)} ago",
    )
    return ", ".join(word for word in words if word) or "unknown"


def _pod(survey: Survey, pod: Pod) -> Why:
    scene = survey.scene
    asked = ", ".join(
        f"{name} {quantity(name, amount)}" for name, amount in requests(pod).items() if name != "pods"
    )
    facts = {"Owner": owner_of(pod) if pod.controller else "none", "Requests": asked or "nothing"}
    if pod.spec.node_name or pod.finished:
        return _answer(survey, "pod", pod.key, _placed(pod), facts=facts)
    waiters = waiters_of([pod], survey.judge)
    wait, verdicts, refusal = waiters[0].wait, survey.judge.verdicts(pod), survey.judge.refusal(pod)
    facts |= {
        "Scheduler": condition(pod, "PodScheduled").message,
        "Autoscaler": refusal.message if refusal else "",
    }
    fitting = {verdict.group.name for verdict in verdicts if verdict.fit.outcome != "no"}
    findings = [
        finding
        for finding in survey.findings(waiters)
        if finding.role != "note"
        and (
            finding.subject == pod.key
            or (finding.kind, finding.subject) in wait.causes
            or _is_general(finding)
            or (wait.standing != "routine" and (finding.subject in fitting or finding.kind in _CAPS))
        )
    ]
    opening = "No node is coming for it" if wait.standing == "refused" else "It is pending"
    headline = f"{opening}: {wait.reason}."
    facts["Pending"] = scene.since(waiting_since(pod)).strip()
    unchecked = [
        ", ".join([*not_checked(pod), "host ports", "the autoscaler's limits on cores and memory"]),
        *_assumed(scene),
    ]
    order = ("yes", "unknown", "no")
    verdicts = sorted(verdicts, key=lambda verdict: (order.index(verdict.check.outcome), not verdict.kind))
    checks = tuple(verdict.check for verdict in verdicts)
    return _answer(survey, "pod", pod.key, headline, findings, unchecked, facts=facts, checks=checks)


_CAPS = ("max-nodes-total", "resource-limit")


def _placed(pod: Pod) -> str:
    if pod.finished:
        return f"It has finished ({pod.status.phase}), and waits for nothing."
    waits = {status.state.waiting.reason for status in pod.status.container_statuses if status.state.waiting}
    stuck = f" Its containers wait for another reason: {some(sorted(waits))}." if waits else ""
    return f"It does not wait for a node: it is on {pod.spec.node_name}.{stuck}"


def _node(survey: Survey, member: Member) -> Why:
    scene, node, instance = survey.scene, member.node, member.instance
    group = next((group for group in survey.groups if any(one is member for one in group.view.members)), None)
    facts = {
        "State": member.state,
        "Group": group.name if group else "",
        "Instance": instance.id if instance else "",
    }
    if not node:
        findings = [f for f in survey.findings(()) if group and f.subject == group.name and f.role != "note"]
        problem = f" The cloud says: {instance.problem}" if instance and instance.problem else ""
        age = scene.since(instance.created if instance else None)
        headline = f"This instance has had no Node{age}; its state is {instance and instance.state}.{problem}"
        return _answer(survey, "node", member.name, headline, findings, facts=facts)
    removal = Removal(scene, node, group)
    checks = [*_cluster_checks(survey, member, group), *removal.settings(), *_pod_checks(scene, removal)]
    obstacles = [check for check in checks if check.outcome == "no"]
    own = list(node_faults(scene, (member,)))
    if (
        obstacles
        and all(check.name in ("pod", "room") for check in obstacles)
        and (held := removal.blockers())
    ):
        own += [removal.finding(held, removal.utilisation())] if removal.room().outcome == "yes" else []
    checks += [] if obstacles or member.state == "deleting" else removal.timers()
    findings = [f for f in survey.findings((), own) if f.subject == node.name or _is_general(f)]
    unchecked = ["whether the pods' owners still exist, and the cluster's minimum cores and memory"]
    if rules := sorted({rule for pod in removal.movers() for rule in not_checked(pod)}):
        unchecked.append(f"{', '.join(rules)}, when looking for room")
    headline = _node_headline(member, obstacles, checks)
    unchecked += _assumed(scene)
    return _answer(
        survey, "node", node.name, headline, findings, unchecked, facts=facts, checks=tuple(checks)
    )


def _cluster_checks(survey: Survey, member: Member, group: Group | None) -> Iterable[Check]:
    for fault in survey.faults:
        if fault.kind in _HALTING and fault.role != "note":
            yield Check("autoscaler", "no", f"the autoscaler is not scaling ({fault.kind})", fault.basis)
    if not group:
        unplaced = member.source == "unknown" or any(
            not g.view.members and g.view.registered for g in survey.groups
        )
        reason = "it is not known which group holds it" if unplaced else "it is in no group"
        yield Check("group", "unknown" if unplaced else "no", reason)


def _pod_checks(scene: Scene, removal: Removal) -> Iterable[Check]:
    if scene.snapshot.lacks(parts.PODS):
        yield Check("pods", "unknown", "the pods could not be read")
        return
    yield removal.utilisation()
    blockers = removal.blockers()
    yield from (Check("pod", "no", f"{blocker.pod} {blocker.reason}") for blocker in blockers)
    if scene.snapshot.lacks(parts.BUDGETS) and removal.movers():
        yield Check("budgets", "unknown", "the disruption budgets could not be read")
    elif not blockers:
        yield Check("pods", "yes", "no pod holds it")
    yield removal.room()


def _node_headline(member: Member, obstacles: Sequence[Check], checks: Sequence[Check]) -> str:
    if member.state == "deleting":
        return "It is being removed."
    if member.state == "orphaned":
        return "Its instance is gone, and only the Node object is left."
    if obstacles:
        others = f", and for {count(len(obstacles) - 1, 'more reason')}" if obstacles[1:] else ""
        return f"It stays because {obstacles[0].reason}{others}."
    if unknown := next((check for check in checks if check.outcome == "unknown"), None):
        return f"Cannot tell whether it may go: {unknown.reason}."
    if timer := next((check for check in checks if check.outcome == "no"), None):
        return f"Nothing that we check holds it, but {timer.reason}."
    return "Nothing that we check holds it, so it should go with one of the next loops."


def _group(survey: Survey, group: Group) -> Why:
    scene, view = survey.scene, group.view
    waiters = [one for one in survey.waiters if _may_fit(survey, one, group)]
    own = [*node_faults(scene, view.members), *blocked_nodes(scene, [group])]
    subjects = {group.name, *(member.name for member in view.members)}
    unnamed = {(one.kind, one.summary) for one in own} | {(kind, None) for kind in _CAPS}
    findings = [
        finding
        for finding in survey.findings(waiters, own)
        if finding.subject in subjects
        or _is_general(finding)
        or unnamed & {(finding.kind, finding.summary), (finding.kind, None)}
    ]
    states = Counter(member.state for member in view.members)
    facts = {
        "Also named": some(name for name in dict.fromkeys(group.spec.names) if name != group.name),
        "Size": size_of(group) + (f" (from the {group.spec.bounds_from})" if group.spec.bounds_from else ""),
        "Nodes": ", ".join(f"{number:,} {state}" for state, number in states.most_common()),
        "Autoscaler": some(
            dict.fromkeys(
                f"{s.health}, scale-up {s.scale_up}, scale-down {s.scale_down}" for s in group.statuses
            )
        ),
        "Sized by": some(group.spec.controllers),
    }
    grow, shrink = _growth(survey, group), _shrinkage(group)
    verbs = {"yes": "can", "no": "cannot", "unknown": "may or may not"}
    headline = f"The autoscaler {verbs[grow.outcome]} grow it: {grow.reason}."
    if first := next((finding for finding in findings if finding.role == "cause"), None):
        headline += (
            f" Look at {first.kind}." if first.kind not in grow.reason and grow.outcome != "no" else ""
        )
    pending = tuple(one.record() for one in waiters)
    return _answer(
        survey,
        "group",
        group.name,
        headline,
        findings,
        _assumed(scene),
        facts=facts,
        checks=(grow, shrink),
        pending=pending,
    )


def _may_fit(survey: Survey, waiters: Waiters, group: Group) -> bool:
    return any(v.group is group and v.fit.outcome != "no" for v in survey.judge.verdicts(waiters.pods[0]))


def _growth(survey: Survey, group: Group) -> Check:
    question = "can it grow"
    if halt := next((f for f in survey.faults if f.kind in _HALTING and f.role != "note"), None):
        return Check(question, "no", f"the autoscaler is not scaling ({halt.kind})", halt.basis)
    if Templates(group).cannot_start:
        return Check(
            question,
            "no",
            f"it is empty, and on {group.spec.provider} the autoscaler cannot grow a group from zero",
        )
    if not group.autoscaled:
        return Check(question, outcome(group.autoscaled), group.unmanaged())
    if obstacle := survey.judge.obstacle(group):
        return Check(question, "no", obstacle[1].reason, obstacle[1].basis)
    coming = f", with {count(group.upcoming, 'node')} on the way" if group.upcoming else ""
    return Check(question, outcome(not group.at_max), size_of(group) + coming)


def _shrinkage(group: Group) -> Check:
    question, scene = "can it shrink", group.scene
    if not group.autoscaled:
        return Check(question, outcome(group.autoscaled), group.unmanaged())
    removals = [Removal(scene, member.node, group) for member in group.view.members if member.node]
    if group.spec.target is not None and group.spec.min is not None and group.spec.target <= group.spec.min:
        return Check(question, "no", f"at its minimum of {group.spec.min}")
    if scene.snapshot.lacks(parts.PODS) or (group.view.registered and not removals):
        return Check(question, "unknown", "its Nodes or their pods could not be read")
    light = [one for one in removals if one.utilisation().outcome == "yes"]
    free = [
        one for one in light if not one.blockers() and all(check.outcome != "no" for check in one.settings())
    ]
    if free:
        return Check(question, "yes", f"underused and not held: {some((one.node.name for one in free), 3)}")
    return Check(
        question,
        "no",
        f"its {count(len(light), 'underused node')} cannot go" if light else "no node is underused",
    )
