"""Why is no node coming for this pod? First whether the autoscaler looks at it, then each group's verdict."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec

from nodeops.capture import snapshot as parts
from nodeops.diagnosis.live.answer import Check
from nodeops.diagnosis.live.faults import GROWTH_FAILURES
from nodeops.diagnosis.live.groups import Group
from nodeops.diagnosis.live.scene import ANNOTATION, RECENT, Scene, condition, duration, lasting
from nodeops.diagnosis.live.templates import Fit, Templates
from nodeops.kube.objects import Event, Pod
from nodeops.kube.quantities import requests
from nodeops.model import Finding
from nodeops.text import count, some

PATIENCE = 120.0  # how long a pod may wait for the scheduler or for a loop before that means something
_UNBOUND = re.compile(
    r"unbound immediate PersistentVolumeClaims|persistentvolumeclaim \S+ (not found|is being deleted)"
)
_HALTS = ("autoscaler-down", "cluster-unhealthy")

# routine: waiting is expected. refused: `causes` say why no node comes. unexplained: none comes all the same.
Standing = Literal["routine", "refused", "unexplained"]
Cause = tuple[str, str | None]  # a kind of finding, and the group that it is about


@dataclass(frozen=True)
class Verdict:
    """One group's answer to one pod."""

    check: Check
    group: Group
    fit: Fit
    kind: str | None = None  # what stops a group that the pod may fit


@dataclass(frozen=True)
class Wait:
    standing: Standing
    reason: str
    causes: tuple[Cause, ...] = ()


def waiting_since(pod: Pod) -> datetime | None:
    return condition(pod, "PodScheduled").last_transition_time or pod.metadata.creation_timestamp


class Judge:
    def __init__(self, scene: Scene, groups: Sequence[Group], faults: Sequence[Finding]) -> None:
        """`faults` are what is already known to be wrong now."""
        self._scene, self._groups = scene, groups
        self._faults = [fault for fault in faults if fault.role != "note"]
        self._templates: dict[Group, Templates] = {}
        self._verdicts: dict[bytes, list[Verdict]] = {}

    def verdicts(self, pod: Pod) -> list[Verdict]:
        spec, volumes = pod.spec, list(self._scene.layout.volumes_of(pod))
        places = [(volume.spec.node_affinity, volume.metadata.labels) for volume in volumes]
        shape = msgspec.json.encode(
            (requests(pod), spec.node_selector, spec.affinity, spec.tolerations, places)
        )
        if shape not in self._verdicts:
            self._verdicts[shape] = [self._verdict(pod, group) for group in self._groups]
        return self._verdicts[shape]

    def refusal(self, pod: Pod) -> Event | None:
        """The autoscaler's own word that it will add no node, if that is recent and its last."""
        refused, granted = (self._scene.last_event(r, pod) for r in ("NotTriggerScaleUp", "TriggeredScaleUp"))
        if not refused or not (time := refused.last_timestamp) or not self._scene.within(RECENT, time):
            return None
        later = (granted and granted.last_timestamp, pod.metadata.creation_timestamp)
        return None if any(other and other > time for other in later) else refused

    def wait(self, pod: Pod) -> Wait:
        if overlooked := self._overlooked(pod):
            return overlooked
        verdicts = self.verdicts(pod)
        able = [v for v in verdicts if v.check.outcome == "yes"]
        doubtful = [v for v in verdicts if v.check.outcome == "unknown"]
        halt = next((fault for fault in self._faults if fault.kind in _HALTS), None)
        if halt and (able or doubtful):
            return Wait(
                "refused", f"the autoscaler is not scaling ({halt.kind})", ((halt.kind, halt.subject),)
            )
        if able or doubtful:
            return self._unserved(pod, able, doubtful)
        return self._refused(verdicts)

    def _overlooked(self, pod: Pod) -> Wait | None:
        """The pods that the autoscaler does not consider."""
        scene, scheduled, owner = self._scene, condition(pod, "PodScheduled"), pod.controller
        notes, cutoff = pod.metadata.annotations, scene.flags.number("expendable-pods-priority-cutoff")
        delay = max(
            duration(notes.get(f"{ANNOTATION}pod-scale-up-delay")),
            scene.flags.seconds("new-pod-scale-up-delay") or 0,
        )
        routine = {
            "it is being deleted": pod.metadata.deletion_timestamp,
            "a scheduling gate holds it, so no node is added for it yet": pod.spec.scheduling_gates,
            "it waits for other pods to be preempted": pod.status.nominated_node_name,
            f"its priority is below the cutoff of {cutoff or 0:g}, so no node is added for it": (
                cutoff is not None and pod.spec.priority < cutoff
            ),
            f"the autoscaler waits until it is {lasting(delay)} old": scene.within(
                delay, pod.metadata.creation_timestamp
            ),
        }
        if reason := next((reason for reason, holds in routine.items() if holds), None):
            return Wait("routine", reason)
        if owner and owner.kind == "DaemonSet":
            reason = "its own node has no room for it, and no node is added for a DaemonSet's pod"
        elif scheduled.reason != "Unschedulable":
            reason = "no scheduler has marked it unschedulable, so the autoscaler does not see it"
        elif _UNBOUND.search(scheduled.message):
            reason = "its volume claim is not bound, which no new node would change"
        else:
            return None
        return Wait("routine" if scene.within(PATIENCE, waiting_since(pod)) else "unexplained", reason)

    def _unserved(self, pod: Pod, able: list[Verdict], doubtful: list[Verdict]) -> Wait:
        """Some group can take it, or may."""
        scene, since = self._scene, waiting_since(pod)
        for verdict in (*able, *doubtful):
            group = verdict.group
            in_time = scene.within(group.provision_seconds + PATIENCE, since)
            if group.upcoming and in_time and (verdict.check.outcome == "yes" or not self.refusal(pod)):
                return Wait("routine", f"{group.name} has {count(group.upcoming, 'node')} on the way")
        if refusal := self.refusal(pod):
            said = refusal.message.partition(":")[2].strip() or "no reason given"
            return Wait("unexplained", f"the autoscaler added no node and says: {said}")
        names = some((verdict.group.name for verdict in able or doubtful), 3)
        if scene.within(PATIENCE, since):
            return Wait("routine", f"it is new, and {names} {'can' if able else 'may'} grow for it")
        if not able:
            return Wait("unexplained", f"cannot tell whether {names} can take it")
        if any(verdict.group.upcoming for verdict in able):
            return Wait("unexplained", f"it has waited past the provision time, though {names} is growing")
        return Wait("unexplained", f"{names} could grow for it by our check, but has not")

    def _refused(self, verdicts: list[Verdict]) -> Wait:
        scene = self._scene
        if stopped := [verdict for verdict in verdicts if verdict.kind]:
            causes = ((v.kind or "", None if v.kind == "max-nodes-total" else v.group.name) for v in stopped)
            reasons = some((f"{v.group.name}: {v.check.reason}" for v in stopped), 2)
            return Wait("refused", reasons, tuple(dict.fromkeys(causes)))
        if not any(verdict.group.autoscaled for verdict in verdicts):
            if not (scene.status or scene.no_autoscaler):
                return Wait("unexplained", "cannot tell which groups are autoscaled")
            reason = "no cluster-autoscaler was found" if scene.no_autoscaler else "no group is autoscaled"
            return Wait("refused", reason, (("no-node-groups", None),))
        if any(cloud.error and not cloud.inventory for cloud in scene.membership.clouds) and not scene.status:
            return Wait("unexplained", "it fits no group that has Nodes, and empty groups could not be read")
        misfits = Counter(v.fit.reason for v in verdicts if v.fit.outcome == "no" and v.group.autoscaled)
        if any(reason.startswith("volume ") for reason in misfits):
            reason = "its volume is where no group that it fits can add a node"
            return Wait("refused", reason, (("volume-zone-conflict", None),))
        # What got furthest through the checks says most: a selector rules out most groups on purpose.
        telling = sorted(
            misfits, key=lambda reason: (not reason.startswith("not enough"), "selector" in reason)
        )
        return Wait("refused", f"it fits no group ({'; '.join(telling[:2])})", (("pod-fits-no-group", None),))

    def _verdict(self, pod: Pod, group: Group) -> Verdict:
        if group not in self._templates:
            self._templates[group] = Templates(group)
        templates = self._templates[group]
        fit = templates.fit(pod)
        claims = any(mount.persistent_volume_claim for mount in pod.spec.volumes)
        if fit.outcome == "yes" and claims and self._scene.snapshot.lacks(parts.VOLUMES):
            fit = Fit("unknown", "the pod fits, but where its volume is could not be read")
        if fit.outcome == "no":
            return Verdict(Check(group.name, "no", fit.reason), group, fit)
        if templates.cannot_start:
            reason = f"it is empty, and on {group.spec.provider} the autoscaler cannot grow a group from zero"
            return Verdict(Check(group.name, "no", reason), group, fit, "not-autoscaled")
        if group.autoscaled is None:
            return Verdict(Check(group.name, "unknown", group.unmanaged()), group, fit)
        if not group.autoscaled:
            named = fit.outcome == "yes" and any(other.autoscaled for other in self._groups)
            check = Check(group.name, "no", group.unmanaged())
            return Verdict(check, group, fit, "not-autoscaled" if named else None)
        if obstacle := self.obstacle(group):
            return Verdict(obstacle[1], group, fit, obstacle[0])
        room = f"{count(group.upcoming, 'node')} on the way" if group.upcoming else size_of(group)
        reason = (
            fit.reason if fit.outcome == "unknown" else f"the pod fits {fit.reason or 'a new node'}; {room}"
        )
        return Verdict(Check(group.name, fit.outcome, reason), group, fit)

    def obstacle(self, group: Group) -> tuple[str, Check] | None:
        """What keeps an autoscaled group from giving any pod a new node, and the kind of that."""
        kinds = (*GROWTH_FAILURES, *(["never-registered"] if group.held or group.at_max else []))
        failure = next((f for f in self._faults if f.subject == group.name and f.kind in kinds), None)
        if held := group.held:
            state = "backoff" if held.scale_up == "Backoff" else "group-unhealthy"
            reason = (
                "in backoff after a failed scale-up" if state == "backoff" else "too many nodes not ready"
            )
            reason += f" ({failure.kind})" if failure else ""
            return failure.kind if failure else state, Check(group.name, "no", reason, "autoscaler")
        if failure:
            return failure.kind, Check(group.name, "no", f"new nodes fail ({failure.kind})", failure.basis)
        if group.upcoming:
            return None
        if group.at_max:
            return "max-size", Check(group.name, "no", f"at its maximum of {group.spec.max}")
        cap = int(self._scene.flags.number("max-nodes-total") or 0)
        if 0 < cap <= len(self._scene.membership.nodes) + sum(other.upcoming for other in self._groups):
            return "max-nodes-total", Check(group.name, "no", f"the cluster is at --max-nodes-total={cap}")
        return None


def size_of(group: Group) -> str:
    spec = group.spec
    target = "target unknown" if spec.target is None else f"target {spec.target}"
    return target if spec.max is None else f"{target}, bounds {spec.min}..{spec.max}"
