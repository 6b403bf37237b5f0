"""Plans that change how many nodes a group has, or which: scale, remove and replace."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from nodeops.errors import InputError, ReadFailed, Refused
from nodeops.membership.records import GroupView, Member
from nodeops.operations.arguments import Pins
from nodeops.operations.look import Look, living
from nodeops.operations.plan import Draft
from nodeops.operations.resizing import Resize, idle_instances
from nodeops.operations.retiring import Retire, Victim
from nodeops.operations.state import Request
from nodeops.operations.step import Step
from nodeops.operations.victims import choose, spared
from nodeops.text import count, some

JUST_REPLACED = timedelta(hours=1)  # within this, replacing a whole group again is taken for a re-run


def shrink(view: GroupView, victims: Sequence[Member], size: int) -> list[Step]:
    """Unfilled room goes first, or the cloud would fill it while we drain."""
    group, filled = view.group, size + len(victims)
    steps: list[Step] = []
    if filled < (group.target or 0):
        steps.append(Resize(group=group.id, name=group.name, start=group.target, size=filled))
    if victims:
        steps.append(
            Retire(group=group.id, name=group.name, victims=tuple(map(Victim.of, victims)), size=size)
        )
    return steps


def require_settled(view: GroupView) -> None:
    if len(living(view)) > (view.group.target or 0):
        problem = f"{view.group.name} has more instances than its target of {view.group.target}"
        raise Refused(problem, "It is shrinking or being rolled. Plan again when that is over.")


def scale(look: Look, sizes: dict[str, int], pins: Pins) -> Draft:
    views = [look.group(name) for name in sizes]
    if len({view.group.id for view in views}) < len(views):
        raise InputError(f"Two of {some(sizes)} are the same group", "Name each group once.")
    steps: list[Step] = []
    notes: list[str] = []
    going: list[Member] = []
    named, starts = pins.nodes, [view.group.target for view in views]
    for view, size in zip(views, sizes.values(), strict=True):
        group, start = view.group, view.group.target or 0
        if size == start:
            notes.append(_already(view))
            continue
        pins.require_sizes(starts)
        notes += _within_bounds(look, view, size)
        if size > start:
            steps.append(
                Resize(group=group.id, name=group.name, start=start, size=size, idle=idle_instances(view))
            )
        else:
            victims = _victims(look, view, size, named)
            going += victims
            steps += shrink(view, victims, size)
    if steps and len(named) > len(going):
        raise _not_as_previewed(named, f"this plan removes {count(len(going), 'node')}")
    return Draft(stages=[steps], notes=notes, from_size=starts)


def remove_nodes(look: Look, request: Request, nodes: Sequence[str]) -> Draft:
    steps: list[Step] = []
    groups, notes = _by_group(look, request, nodes)
    for view, members in groups:
        size = (view.group.target or 0) - len(members)
        notes += _within_bounds(look, view, size)
        steps += shrink(view, members, size)
    return Draft(stages=[steps], notes=notes)


def replace_nodes(
    look: Look, request: Request, nodes: Sequence[str], group: str | None, at_once: int
) -> Draft:
    if not nodes:
        view, last = look.group(group or ""), look.ended(request)
        if last and last.outcome == "done" and look.kube.now() - last.at < JUST_REPLACED:
            return Draft(
                notes=[f"{group} was replaced at {last.at:%H:%M} UTC. Name the nodes to do it again."]
            )
        nodes = [member.name for member in choose(look, view, len(view.members))]
    steps: list[Step] = []
    groups, notes = _by_group(look, request, nodes)
    for view, members in groups:
        if group and view.group.id != look.group(group).group.id:
            raise InputError(f"{members[0].name} is in {view.group.name}, not in {group}")
        of, size, idle = view.group, view.group.target or 0, idle_instances(view)
        if of.autoscaled and of.max is not None and size + min(at_once, len(members)) > of.max:
            notes.append(f"{of.name} will be above its maximum of {of.max} while each successor comes up.")
        for first in range(0, len(members), at_once):
            batch = tuple(map(Victim.of, members[first : first + at_once]))
            steps.append(
                Resize(
                    group=of.id,
                    name=of.name,
                    start=size,
                    size=size + len(batch),
                    idle=idle,
                    succeeds=tuple(v.instance for v in batch),
                )
            )
            steps.append(Retire(group=of.id, name=of.name, victims=batch, size=size, replaced=True))
    return Draft(stages=[steps], notes=notes)


def _already(view: GroupView) -> str:
    short = "" if view.ready == view.group.target else f", with {view.ready} Ready"
    return f"{view.group.name} is already at {view.group.target}{short}."


def _victims(look: Look, view: GroupView, size: int, named: Sequence[str]) -> list[Member]:
    require_settled(view)
    number = max(0, len(living(view)) - size)
    if named:
        found = (look.membership.index.get(name) for name in named)
        alive = {member.name for member in living(view)}
        victims = {m.name: m for m in found if isinstance(m, Member) and m.name in alive}
        if len(victims) != number:
            raise _not_as_previewed(named, f"{view.group.name} must lose {number}, and holds {len(victims)}")
        return list(victims.values())
    chosen = choose(look, view, number)
    if len(chosen) < number:
        kept = (f"{m.name} {why}" for m in living(view) if (why := spared(look, view, m)))
        raise Refused(f"{view.group.name} cannot go down to {size}", f"{'. '.join(kept)}.")
    return chosen


def _not_as_previewed(named: Sequence[str], why: str) -> Refused:
    return Refused(f"`nodes` names {some(named)}, but {why}", "Leave `nodes` out for a new plan.")


def _by_group(
    look: Look, request: Request, nodes: Sequence[str]
) -> tuple[list[tuple[GroupView, list[Member]]], list[str]]:
    groups: dict[str, dict[str, Member]] = defaultdict(dict)
    notes = []
    for name in nodes:
        if name not in look.membership.index and look.ended(request):
            look.require_clouds()
            notes.append(f"{name} is already gone.")
            continue
        member = look.membership.member(name)
        if member.source == "unknown":
            raise ReadFailed(member.error or f"Could not find out which group holds {name}")
        if member.state == "deleting" and not (member.instance and member.instance.state != "deleting"):
            notes.append(f"{name} is already going.")
        elif member.state == "orphaned":
            raise Refused(
                f"The instance of {name} is already gone", "Remove the Node with `kubectl delete node`."
            )
        elif not member.group:
            raise Refused(f"{name} is in no group", "Remove it with the tool that made it.")
        else:
            groups[member.group.id][member.name] = member
    found = [(look.group(group), list(members.values())) for group, members in groups.items()]
    for view, _ in found:
        require_settled(view)
    return found, notes


def _within_bounds(look: Look, view: GroupView, size: int) -> list[str]:
    """Refuse a size outside the bounds, and say what the autoscaler will make of one inside them."""
    group, start = view.group, view.group.target or 0
    if group.autoscaled is not False and group.bounds_from in (None, "status"):
        look.require_autoscaler()
    if not group.autoscaled or group.min is None or group.max is None:
        return []
    if not group.min <= size <= group.max:
        stored = (
            "Change them with `set-bounds`"
            if group.bounds_from == "provider"
            else "Change its `--nodes` flag"
        )
        raise Refused(
            f"{size} is outside the autoscaler's bounds for {group.name}, {group.min} to {group.max}",
            f"{stored}, or run `pause-autoscaling` first. `turndown` takes a group to zero.",
        )
    flags = look.autoscaler.flags
    if size < start:
        return [f"The autoscaler will grow {group.name} again, up to {group.max}, if pods go Pending."]
    if size == group.min or not flags.on("scale-down-enabled"):
        return []
    wait = group.options.get("scale-down-unneeded-time") or flags.get("scale-down-unneeded-time")
    return [f"The autoscaler will undo this if the new nodes of {group.name} stay unneeded for {wait}."]
