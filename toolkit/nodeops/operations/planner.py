"""`cluster.plan`: one method for each runbook that changes something, with the same parameters.

Each checks its arguments, reads the cluster afresh and returns a Plan. None of them writes. All take
`allow` (risks to accept), `drain_timeout` and `timeout` (seconds).
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypedDict, TypeVar, Unpack

from nodeops.errors import InputError, Refused
from nodeops.membership.resolver import Resolver
from nodeops.model import GroupSpec
from nodeops.operations import groups as whole
from nodeops.operations import pausing, scaling, turndown
from nodeops.operations.look import Look
from nodeops.operations.plan import Draft, Plan
from nodeops.operations.proposing import Drafter, propose
from nodeops.operations.risks import RISKS
from nodeops.operations.running import Abandon
from nodeops.operations.state import Request
from nodeops.operations.step import Terms
from nodeops.text import some, suggest

T = TypeVar("T")

MOST_NODES = 15_000  # in one group: the most that any provider allows in a whole cluster
Names = str | Sequence[str]


class Options(TypedDict, total=False):
    allow: Names
    drain_timeout: float
    timeout: float


class Planner:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    def scale(
        self,
        group: Names,
        size: int | Sequence[int],
        *,
        nodes: Names = (),
        from_size: int | Sequence[int] = (),
        **options: Unpack[Options],
    ) -> Plan:
        """Bring each group to a total size. `nodes` and `from_size` pin what a preview showed."""
        names, sizes, starts = _names("group", group), _wholes("size", size), _wholes("from_size", from_size)
        if len(sizes) not in (1, len(names)) or len(starts) not in (0, len(names)):
            raise InputError("Give one `size` for all groups or one for each, and one `from_size` for each")
        wanted = dict(zip(names, sizes * len(names), strict=False))
        named = _names("nodes", nodes, required=False)
        asked = {"group": names, "size": sizes}
        return self._plan("scale", asked, options, lambda look, _: scaling.scale(look, wanted, named, starts))

    def remove_nodes(self, nodes: Names, **options: Unpack[Options]) -> Plan:
        """Drain and remove these nodes or instances. Their groups shrink."""
        names = _names("nodes", nodes)
        return self._plan(
            "remove-nodes", {"nodes": names}, options, partial(scaling.remove_nodes, nodes=names)
        )

    def replace_nodes(
        self, nodes: Names = (), *, group: str | None = None, at_once: int = 1, **options: Unpack[Options]
    ) -> Plan:
        """Swap these nodes, or all of a group's, for new ones: grow first, then drain, a few at a time."""
        names, batch = _names("nodes", nodes, required=not group), _whole("at_once", at_once, least=1)

        def draft(look: Look, request: Request) -> Draft:
            return scaling.replace_nodes(look, request, names, group, batch)

        return self._plan("replace-nodes", {"group": group, "at_once": batch, "nodes": names}, options, draft)

    def create(
        self,
        group: str,
        size: int,
        *,
        machine_type: str | None = None,
        min: int | None = None,
        max: int | None = None,
        disk_gb: int | None = None,
        labels: Mapping[str, str] | None = None,
        like: str | None = None,
        **options: Unpack[Options],
    ) -> Plan:
        """Add a group, autoscaled if it has bounds. `like` names a group to copy the other settings from."""
        numbers = {"min": min, "max": max, "disk_gb": disk_gb}
        for name, number in numbers.items():
            if number is not None:
                _whole(name, number, most=65_536)
        whole.check_labels(labels or {})
        if removed := [key for key, value in (labels or {}).items() if value is None]:
            raise InputError(f"A new group has no label {removed[0]} to delete", "Write it as key=value.")
        spec = GroupSpec(
            name=_name("group", group),
            size=_whole("size", size),
            machine_type=machine_type or None,
            min=min,
            max=max,
            disk_gb=disk_gb,
            labels=dict(labels or {}),
            like=like or None,
        )
        asked = {
            "group": group,
            "size": size,
            "machine_type": machine_type,
            **numbers,
            "labels": labels,
            "like": like,
        }
        return self._plan("create-group", asked, options, partial(whole.create, spec=spec))

    def delete(
        self, group: str, *, nodes: Names = (), from_size: int | None = None, **options: Unpack[Options]
    ) -> Plan:
        """Drain a group and delete it. `nodes` and `from_size` pin what a preview showed."""
        name, named = _name("group", group), sorted(_names("nodes", nodes, required=False))

        def draft(look: Look, request: Request) -> Draft:
            made = whole.delete(look, request, name)
            if made.stages and (
                from_size not in (None, made.pins["from_size"]) or named not in ([], made.pins["nodes"])
            ):
                raise Refused(
                    f"{name} has changed since the preview", "Leave out `from_size` and `nodes` to see how."
                )
            return made

        return self._plan("delete-group", {"group": name}, options, draft)

    def label(self, group: str, labels: Mapping[str, str | None], **options: Unpack[Options]) -> Plan:
        """Set labels on a group and its Nodes. A value of None deletes the label."""
        if not labels or not isinstance(labels, Mapping):
            raise InputError(
                "`labels` is required", "Give key=value to set one, and key- (or None) to delete it."
            )
        whole.check_labels(labels)
        asked = {"group": _name("group", group), "labels": labels}
        return self._plan("label-group", asked, options, lambda look, _: whole.label(look, group, labels))

    def set_bounds(self, group: str, min: int, max: int, **options: Unpack[Options]) -> Plan:
        """Set the totals between which the autoscaler may size a group."""
        asked = {"group": _name("group", group), "min": _whole("min", min), "max": _whole("max", max)}
        return self._plan(
            "set-bounds", asked, options, lambda look, _: whole.set_bounds(look, group, min, max)
        )

    def pause(self, groups: Names, **options: Unpack[Options]) -> Plan:
        """Make the autoscaler leave these groups alone."""
        names = _names("groups", groups)
        return self._plan(
            "pause-autoscaling", {"groups": names}, options, lambda look, _: pausing.pause(look, names)
        )

    def resume(self, groups: Names = (), **options: Unpack[Options]) -> Plan:
        """Give these groups, or all paused ones, back to the autoscaler."""
        names = _names("groups", groups, required=False)
        return self._plan(
            "resume-autoscaling", {"groups": names}, options, lambda look, _: pausing.resume(look, names)
        )

    def turndown(self, groups: Names, **options: Unpack[Options]) -> Plan:
        """Pause autoscaling, save the sizes in the cluster, and take these groups to zero."""
        names = _names("groups", groups)
        return self._plan(
            "turndown", {"groups": names}, options, lambda look, _: turndown.turndown(look, names)
        )

    def turnup(self, groups: Names = (), **options: Unpack[Options]) -> Plan:
        """Restore the sizes and autoscaling of these groups, or of all that are turned down."""
        names = _names("groups", groups, required=False)
        return self._plan("turnup", {"groups": names}, options, lambda look, _: turndown.turnup(look, names))

    def abandon(self, group: str | None = None, **options: Unpack[Options]) -> Plan:
        """Give up the unfinished run on this group, or all unfinished runs."""

        def draft(look: Look, _: Request) -> Draft:
            wanted = look.membership.group(group).group.id if group else None
            runs = [run for run in look.state.open if not wanted or wanted in run.before]
            steps = [Abandon(name=run.request.runbook, run_id=run.id) for run in runs]
            return Draft(stages=[steps], notes=[] if steps else ["No run is unfinished."])

        return self._plan("abandon", {"group": group}, options, draft)

    def _plan(self, runbook: str, asked: Mapping[str, object], options: Options, drafter: Drafter) -> Plan:
        return propose(self._resolver, runbook, asked, _terms(options), drafter)


def _terms(options: Options) -> Terms:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise InputError(f"There is no option `{unknown[0]}`", suggest(unknown[0], Options.__annotations__))
    allow = _names("allow", options.get("allow", ()), required=False)
    for risk in allow:
        if risk not in RISKS:
            raise InputError(f"{risk!r} is not a risk that can be allowed", f"Choose from: {some(RISKS)}.")
    usual = Terms()
    waits = options.get("drain_timeout", usual.drain_timeout), options.get("timeout", usual.timeout)
    for wait in waits:
        if type(wait) not in (int, float) or not 0 < wait < math.inf:
            raise InputError(f"A timeout must be a number of seconds above 0, not {wait!r}")
    return Terms(tuple(allow), *waits)


def _listed(value: T | Sequence[T] | None) -> list[T]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _names(parameter: str, value: Names | None, required: bool = True) -> list[str]:
    given: list[str] = _listed(value)
    if not all(isinstance(name, str) for name in given):
        raise InputError(f"`{parameter}` must be a name or a list of names, not {value!r}")
    names = [name.strip() for text in given for name in text.split(",") if name.strip()]
    if required and not names:
        raise InputError(f"`{parameter}` is required", "`nodeops groups` and `nodeops nodes` list the names.")
    if parameter == "group" and len(set(names)) < len(names):
        raise InputError(f"`group` names a group twice: {some(names)}")
    return list(dict.fromkeys(names))


def _name(parameter: str, value: str) -> str:
    first, *more = _names(parameter, value)
    if more:
        raise InputError(f"`{parameter}` takes one name here, not {value!r}")
    return first


def _whole(parameter: str, value: object, least: int = 0, most: int = MOST_NODES) -> int:
    if value is None:
        raise InputError(f"`{parameter}` is required")
    if type(value) is not int or not least <= value <= most:
        advice = "Sizes are totals, not amounts to add or take away." if "size" in parameter else ""
        raise InputError(
            f"`{parameter}` must be a whole number from {least} to {most:,}, not {value!r}", advice
        )
    return value


def _wholes(parameter: str, value: int | Sequence[int]) -> list[int]:
    given: list[int] = _listed(value)
    if parameter == "size" and not given:
        raise InputError("`size` is required", "It is the total number of nodes that the group should have.")
    return [_whole(parameter, number) for number in given]
