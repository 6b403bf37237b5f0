"""The two drills, as plans."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec

from nodeops.errors import Refused
from nodeops.membership.records import GroupView
from nodeops.model import NodeGroup, Record
from nodeops.operations.drills.checks import Expect, unschedulable
from nodeops.operations.drills.load import Load, Unload, Weight
from nodeops.operations.drills.staging import Install, PutBack, SaveCapture, Shield, Unbound, Uninstall
from nodeops.operations.groups import Bound
from nodeops.operations.look import Look, living
from nodeops.operations.pausing import Resume, Start, Stop, is_paused, pause_steps
from nodeops.operations.plan import Draft
from nodeops.operations.resizing import Resize
from nodeops.operations.risks import to_evict
from nodeops.operations.step import Step
from nodeops.providers.base import InstallsAutoscaler, OwnsBounds
from nodeops.text import go_seconds, some

HELD_LOOPS = 3  # scan intervals for which the cap must hold


class Setup(Record, frozen=True):
    namespace: str
    image: str
    timeout: float


def scale_out(look: Look, groups: Sequence[str], setup: Setup) -> Draft:
    _require_calm(look)
    named = [look.group(name) for name in groups]
    views, notes = [], []
    for view in named or [view for view in look.membership.groups if view.source == "cloud"]:
        if not (why := _unfit(look, view, 1)):
            views.append(view)
        elif named:
            raise Refused(f"{view.group.name} {why}")
        else:
            notes.append(f"{view.group.name} is left out: it {why}.")
    if not views:
        raise Refused("No group can grow by one", " ".join(notes))
    weights, views = _weights(look, views, notes)
    fixed = [view for view in views if not view.group.autoscaled and _owns_bounds(look, view)]
    bounds = [(v.group.id, v.group.name, v.group.target or 0) for v in fixed]
    nodes = len(look.membership.nodes)
    one_short = nodes + len(weights) - 1 if len(weights) > 1 else None
    bring, take = _own_autoscaler(look, views[0].group, one_short)
    cap = one_short if bring else int(look.autoscaler.flags.number("max-nodes-total") or 0)
    skip = "a cap one short needs two groups" if bring else "the autoscaler's cap is not ours to set"
    extra = min(len(weights), cap - nodes) if cap else len(weights)
    if extra < 1:
        raise Refused(f"The cluster is at the autoscaler's cap of {cap} nodes", "Raise `--max-nodes-total`.")
    expect = partial(Expect, extra=extra, **_sizes(look, views))
    hold = HELD_LOOPS * (look.autoscaler.flags.seconds("scan-interval") or 10)
    load = _load(look, weights, setup, 2 * setup.timeout + hold)
    drill = [
        *bring,
        load,
        expect(check="scale-up", until="asked"),
        expect(check="nodes-ready", until="ready"),
        expect(check="cap-holds", until="held", seconds=hold, skip=None if extra < len(weights) else skip),
        Unload(namespace=setup.namespace),
        _returns(look, views, expect(check="scale-down", until="returned", extra=0), quick=bool(bring)),
    ]
    stages: list[Sequence[Step]] = [
        [Bound(group=group, name=name, min=size, max=size + 1) for group, name, size in bounds],
        drill,
        [*_tidy(setup), *take],
        [
            Unbound(group=group, name=name, min=size, max=size + 1, always=True)
            for group, name, size in bounds
        ],
        [_put_back(look, view, 1, load) for view in views],
    ]
    return Draft(stages=stages, notes=notes, restarts=True)


def manual_override(look: Look, group: str, setup: Setup) -> Draft:
    _require_calm(look)
    view = look.group(group)
    of, size = view.group, view.group.target or 0
    if why := _unfit(look, view, 2) or (not of.autoscaled and "is not autoscaled"):
        raise Refused(
            f"{of.name} {why}", "This drill needs an autoscaled group with room for two more nodes."
        )
    weights, reached = _weights(look, [view], [])
    if len(reached) > 1:
        twins = some(other.group.name for other in reached if other is not view)
        raise Refused(
            f"No label tells {of.name} from {twins}, so load cannot pick it",
            "Give it one with `label-group`.",
        )
    expect = partial(Expect, extra=1, **_sizes(look, [view]))
    pausing = pause_steps(look, [view])
    returns = _returns(look, [view], expect(check="scale-down", until="returned", most=2), quick=False)
    load = _load(look, weights, setup, 4 * setup.timeout + returns.seconds)
    forced = [
        load,
        expect(check="scale-up", until="asked"),
        expect(check="nodes-ready", until="ready"),
    ]
    by_hand = Resize(group=of.id, name=of.name, start=size + 1, size=size + 2, check="manual-scale")
    stages: list[Sequence[Step]] = [forced, pausing, [by_hand], _resuming(pausing), [returns], _tidy(setup)]
    return Draft(
        stages=[*stages, _resuming(pausing, always=True), [_put_back(look, view, 2, load)]], restarts=True
    )


def _require_calm(look: Look) -> None:
    """The drill must be the only reason for a size to move."""
    look.require_clouds()
    look.require_autoscaler()
    if pending := [pod.key for pod in to_evict(look.layout.pods_on("")) if unschedulable(pod)]:
        raise Refused(f"Pods are pending: {some(pending)}", "`nodeops why` says why. Drill when none are.")
    for view in look.membership.groups:
        going = any(member.state == "deleting" for member in view.members)
        if going or _arriving(look, view) or (view.source == "cloud" and view.instances != view.group.target):
            raise Refused(f"A scale is under way in {view.group.name}", "Drill when it is over.")


def _arriving(look: Look, view: GroupView) -> bool:
    """An instance that the autoscaler, or the clock, has given up on is a fault and not a scale."""
    since = look.kube.now() - timedelta(seconds=look.autoscaler.flags.seconds("max-node-provision-time") or 0)
    waiting = [m.instance for m in view.members if m.instance and m.state == "unregistered"]
    given_up = sum(status.long_unregistered or 0 for status in view.statuses)
    return len(waiting) > given_up and any(not one.created or one.created > since for one in waiting)


def _owns_bounds(look: Look, view: GroupView) -> bool:
    return isinstance(look.resolver.provider(view.group), OwnsBounds)


def _unfit(look: Look, view: GroupView, room: int) -> str | None:
    group, size = view.group, view.group.target or 0
    if not any(member.state == "ready" for member in view.members):
        return "has no Ready node to size the load from"
    if view.ready != size:
        return "has members that are not Ready"
    if is_paused(look.state, group.id):
        return "is paused"
    if not group.autoscaled and not _owns_bounds(look, view):
        return "is not autoscaled"
    if group.autoscaled and group.max is not None and size + room > group.max:
        return f"is too near its maximum of {group.max}"
    return None


def _weights(look: Look, views: list[GroupView], notes: list[str]) -> tuple[list[Weight], list[GroupView]]:
    """The pods, and the groups that they may grow. No group that could grow by two is within reach of two."""
    free = [
        v for v in look.membership.groups if v.group.autoscaled and (v.group.max or 0) > (v.group.target or 0)
    ]
    weights: list[Weight] = []
    reached: dict[str, GroupView] = {}
    for view in views:
        weight = Weight.of(look, view)
        reach = {other.group.id: other for other in (view, *free) if other is view or weight.reaches(other)}
        roomy = {v.group.id for v in free if (v.group.max or 0) > (v.group.target or 0) + 1}
        if shared := roomy & reach.keys() & reached.keys():
            notes.append(
                f"{view.group.name} gets no load: no label tells it from {reached[min(shared)].group.name}."
            )
        else:
            weights.append(weight)
            reached |= reach
    return weights, list(reached.values())


def _own_autoscaler(look: Look, beside: NodeGroup, cap: int | None) -> tuple[list[Step], list[Step]]:
    """The steps that bring the drill's own autoscaler and take it away; none where it cannot."""
    provider = look.resolver.provider(beside)
    if not isinstance(provider, InstallsAutoscaler) or not provider.install_autoscaler(cap):
        return [], []
    bring: list[Step] = [Install(beside=beside.id, cap=cap)]
    take: list[Step] = [Uninstall(beside=beside.id, always=True)]
    groups = (view.group for view in look.membership.groups)
    if exposed := tuple(g.id for g in groups if g.max is not None and (g.min or 0) < (g.target or 0)):
        return [Shield(groups=exposed), *bring], [*take, Shield(groups=(), always=True)]
    return bring, take


def _sizes(look: Look, views: Sequence[GroupView]) -> dict[str, Any]:
    sizes = {view.group.id: view.group.target or 0 for view in views}
    others = {v.group.id: v.group.target or 0 for v in look.membership.groups if v.source == "cloud"}
    return {"sizes": sizes, "others": {group: size for group, size in others.items() if group not in sizes}}


def _load(look: Look, weights: list[Weight], setup: Setup, deadline: float) -> Load:
    # Below the autoscaler's cutoff a pod would cause no scale-up.
    priority = max(-1, int(look.autoscaler.flags.number("expendable-pods-priority-cutoff") or 0))
    seconds = int(deadline) + 300
    return Load(
        namespace=setup.namespace,
        image=setup.image,
        priority=priority,
        deadline=seconds,
        weights=tuple(weights),
    )


def _returns(look: Look, views: Sequence[GroupView], check: Expect, quick: bool) -> Expect:
    """Give the autoscaler the time that it is set to take. One of the drill's own takes next to none."""
    flags = look.autoscaler.flags
    if quick:
        return msgspec.structs.replace(check, seconds=HELD_LOOPS * 10)
    if not flags.on("scale-down-enabled"):
        return msgspec.structs.replace(check, skip="the autoscaler is set never to scale down")
    name = "scale-down-unneeded-time"
    unneeded = max(go_seconds(view.group.options.get(name) or flags.get(name) or "") or 0 for view in views)
    return msgspec.structs.replace(
        check, seconds=unneeded + (flags.seconds("scale-down-delay-after-add") or 0)
    )


def _tidy(setup: Setup) -> list[Step]:
    return [SaveCapture(always=True), Unload(namespace=setup.namespace, always=True)]


def _resuming(pausing: Sequence[Step], always: bool = False) -> list[Step]:
    return [
        Start(groups=step.deployment.groups, always=always)
        if isinstance(step, Stop)
        else Resume(group=step.group, name=step.name, always=always)
        for step in pausing
    ]


def _put_back(look: Look, view: GroupView, added: int, load: Load) -> PutBack:
    return PutBack(
        group=view.group.id,
        name=view.group.name,
        size=view.group.target or 0,
        added=added,
        old=tuple(member.instance.id for member in living(view) if member.instance),
        until=look.kube.now() + timedelta(seconds=load.deadline),
        always=True,
    )
