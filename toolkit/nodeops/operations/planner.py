"""`cluster.plan`: one method for each runbook that changes something, with the same parameters.

Each checks its arguments, reads the cluster afresh and returns a Plan. None of them writes. All take
`allow` (risks to accept), `drain_timeout` and `timeout` (seconds). Those that remove nodes also take
`from_size` and `nodes`, which pin what a preview showed.
"""

import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Unpack

import msgspec

from nodeops.errors import InputError
from nodeops.membership.resolver import Resolver
from nodeops.model import GroupSpec
from nodeops.operations import groups as whole
from nodeops.operations import pausing, scaling, turndown
from nodeops.operations.arguments import (
    Names,
    Numbers,
    Options,
    Pins,
    names_in,
    number,
    numbers_in,
    one_name,
    terms_of,
)
from nodeops.operations.drills import plans as drills
from nodeops.operations.plan import Draft, Plan
from nodeops.operations.proposing import Drafter, propose

PAUSE_IMAGE = "registry.k8s.io/pause:3.10"


class Planner:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    def scale(
        self,
        group: Names,
        size: Numbers,
        *,
        nodes: Names = (),
        from_size: Numbers = (),
        **options: Unpack[Options],
    ) -> Plan:
        """Bring each group to a total size."""
        names, sizes, pins = names_in("group", group), numbers_in("size", size), Pins.of(nodes, from_size)
        if len(sizes) not in (1, len(names)) or len(pins.from_size) not in (0, len(names)):
            raise InputError("Give one `size` for all groups or one for each, and one `from_size` for each")
        wanted = dict(zip(names, sizes * len(names), strict=False))
        asked = {"group": names, "size": sizes}
        # Here the pins also choose the victims, so the draft checks them itself.
        return self._plan("scale", asked, options, lambda look, _: scaling.scale(look, wanted, pins), Pins())

    def remove_nodes(self, nodes: Names, *, from_size: Numbers = (), **options: Unpack[Options]) -> Plan:
        """Drain and remove these nodes or instances. Their groups shrink."""
        names = names_in("nodes", nodes)
        draft = partial(scaling.remove_nodes, nodes=names)
        return self._plan("remove-nodes", {"nodes": names}, options, draft, Pins.of((), from_size))

    def replace_nodes(
        self,
        nodes: Names = (),
        *,
        group: str | None = None,
        at_once: int = 1,
        from_size: Numbers = (),
        **options: Unpack[Options],
    ) -> Plan:
        """Swap these nodes, or all of a group's, for new ones: grow first, then drain, a few at a time."""
        names, batch = names_in("nodes", nodes, required=not group), number("at_once", at_once, least=1)
        draft = partial(scaling.replace_nodes, nodes=names, group=group, at_once=batch)
        asked = {"group": group, "at_once": batch, "nodes": names}
        return self._plan("replace-nodes", asked, options, draft, Pins.of((), from_size))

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
        for name, value in numbers.items():
            if value is not None:
                number(name, value, most=65_536)
        whole.check_labels(labels or {})
        if removed := [key for key, value in (labels or {}).items() if value is None]:
            raise InputError(f"A new group has no label {removed[0]} to delete", "Write it as key=value.")
        spec = GroupSpec(
            name=one_name("group", group),
            size=number("size", size),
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
        self, group: str, *, nodes: Names = (), from_size: Numbers = (), **options: Unpack[Options]
    ) -> Plan:
        """Drain a group and delete it."""
        name = one_name("group", group)
        draft = partial(whole.delete, group=name)
        return self._plan("delete-group", {"group": name}, options, draft, Pins.of(nodes, from_size))

    def label(self, group: str, labels: Mapping[str, str | None], **options: Unpack[Options]) -> Plan:
        """Set labels on a group and its Nodes. A value of None deletes the label."""
        if not labels or not isinstance(labels, Mapping):
            raise InputError(
                "`labels` is required", "Give key=value to set one, and key- (or None) to delete it."
            )
        whole.check_labels(labels)
        asked = {"group": one_name("group", group), "labels": labels}
        return self._plan("label-group", asked, options, lambda look, _: whole.label(look, group, labels))

    def set_bounds(self, group: str, min: int, max: int, **options: Unpack[Options]) -> Plan:
        """Set the totals between which the autoscaler may size a group."""
        asked = {"group": one_name("group", group), "min": number("min", min), "max": number("max", max)}
        return self._plan(
            "set-bounds", asked, options, lambda look, _: whole.set_bounds(look, group, min, max)
        )

    def pause(self, groups: Names, **options: Unpack[Options]) -> Plan:
        """Make the autoscaler leave these groups alone."""
        names = names_in("groups", groups)
        return self._plan(
            "pause-autoscaling", {"groups": names}, options, lambda look, _: pausing.pause(look, names)
        )

    def resume(self, groups: Names = (), **options: Unpack[Options]) -> Plan:
        """Give these groups, or all paused ones, back to the autoscaler."""
        names = names_in("groups", groups, required=False)
        return self._plan(
            "resume-autoscaling", {"groups": names}, options, lambda look, _: pausing.resume(look, names)
        )

    def turndown(
        self, groups: Names, *, nodes: Names = (), from_size: Numbers = (), **options: Unpack[Options]
    ) -> Plan:
        """Pause autoscaling, save the sizes in the cluster, and take these groups to zero."""
        names, pins = names_in("groups", groups), Pins.of(nodes, from_size)
        return self._plan(
            "turndown", {"groups": names}, options, lambda look, _: turndown.turndown(look, names), pins
        )

    def turnup(self, groups: Names = (), **options: Unpack[Options]) -> Plan:
        """Restore the sizes and autoscaling of these groups, or of all that are turned down."""
        names = names_in("groups", groups, required=False)
        return self._plan("turnup", {"groups": names}, options, lambda look, _: turndown.turnup(look, names))

    def drill_scale_out(
        self,
        groups: Names = (),
        *,
        namespace: str = "default",
        image: str = PAUSE_IMAGE,
        capture: str | None = None,
        **options: Unpack[Options],
    ) -> Plan:
        """Prove that load grows each group by one, that a cap holds, and that the cluster then returns."""
        names = names_in("groups", groups, required=False)
        draft = partial(drills.scale_out, groups=names)
        return self._drill("drill-scale-out", {"groups": names}, (namespace, image, capture), options, draft)

    def drill_manual_override(
        self,
        group: str,
        *,
        namespace: str = "default",
        image: str = PAUSE_IMAGE,
        capture: str | None = None,
        **options: Unpack[Options],
    ) -> Plan:
        """Prove that a group can be paused and scaled by hand, and that the autoscaler takes over again."""
        draft = partial(drills.manual_override, group=one_name("group", group))
        return self._drill(
            "drill-manual-override", {"group": group}, (namespace, image, capture), options, draft
        )

    def abandon(self, group: str | None = None, **options: Unpack[Options]) -> Plan:
        """Give up the unfinished run on this group, or all unfinished runs."""
        return self._plan("abandon", {"group": group}, options, lambda look, _: turndown.abandon(look, group))

    def _drill(
        self,
        runbook: str,
        asked: dict[str, object],
        where: tuple[str, str, str | None],
        options: Options,
        draft: Callable[..., Draft],
    ) -> Plan:
        namespace, image, capture = where
        path = os.fspath(capture or f"{runbook}-{datetime.now(UTC):%Y%m%d-%H%M%S}.zip")
        terms = msgspec.structs.replace(terms_of(options), capture=path)
        setup = drills.Setup(one_name("namespace", namespace), one_name("image", image), terms.timeout)
        asked |= {"namespace": namespace, "image": None if image == PAUSE_IMAGE else image}
        return propose(self._resolver, runbook, asked, terms, lambda look, _: draft(look, setup=setup))

    def _plan(
        self,
        runbook: str,
        asked: Mapping[str, object],
        options: Options,
        drafter: Drafter,
        pins: Pins | None = None,
    ) -> Plan:
        return propose(self._resolver, runbook, asked, terms_of(options), drafter, pins)
