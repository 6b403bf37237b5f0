"""Plans for a group as a whole: create it, delete it, label it and set its bounds."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import msgspec

from nodeops.errors import Failed, InputError, NodeopsError, Refused, ignoring
from nodeops.kube.client import Kube
from nodeops.kube.objects import Json
from nodeops.kube.resources import NODES
from nodeops.membership.records import GroupView
from nodeops.model import GroupSpec, NodeGroup
from nodeops.operations.look import Look, able, living
from nodeops.operations.pausing import Start, is_paused, pause_steps, resume_steps, without
from nodeops.operations.plan import Draft
from nodeops.operations.resizing import Resize
from nodeops.operations.scaling import require_settled, shrink
from nodeops.operations.state import Before, Request, persist
from nodeops.operations.step import Review, Step, Work
from nodeops.providers.base import Creates, Deletes, Labels, OwnsBounds, Write
from nodeops.waiting import each, uncancelled

LABEL_RIGHTS = NODES.rights("patch")
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = re.compile(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_WORD}", re.ASCII)
_LABEL_VALUE = re.compile(rf"({_WORD})?", re.ASCII)
_GROUP_NAME = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")


class Create(Step, frozen=True, kw_only=True):
    spec: GroupSpec
    beside: str  # the ID of the group that `spec.like` names, or of any other in the same place

    def __str__(self) -> str:
        facts = {
            k: v for k, v in msgspec.structs.asdict(self.spec).items() if v not in (None, {}) and k != "name"
        }
        told = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in facts.items())
        return f"Create {self.name} ({told}), and wait for its Nodes to be Ready"

    def review(self, look: Look) -> Review:
        return Review() if self._made(look) else Review.of(self._write(look))

    def run(self, work: Work) -> None:
        def look() -> Look:  # a new group has no ID to ask for, so this one wait reads the inventory
            return Look(work.look.resolver)

        try:
            work.converge(lambda: None if self._made(fresh := look()) else self._write(fresh))
        except Failed:
            with uncancelled(), suppress(NodeopsError):
                if made := self._made(look()):  # a failed create can leave a part of the group
                    self._claim(work, made)
            raise
        clock = work.look.kube.transport.clock
        made = clock.wait_for(lambda: self._made(look()), f"{self.name} to appear", work.terms.timeout, 30)
        self._claim(work, made)
        # A provider may need a second write to reach the size, and we may have died before it.
        Resize(group=made.id, name=self.name, start=None, size=self.spec.size).run(replace(work, look=look()))

    def _claim(self, work: Work, made: NodeGroup) -> None:
        """From here on the run has changed a group, and so stays open until it is finished or abandoned."""
        work.store.update(lambda state: {"groups": tuple(dict.fromkeys((*state.groups, made.id)))})
        work.store.update_run(work.run_id, before={made.id: Before(made.name, None, "")})

    def _made(self, look: Look) -> NodeGroup | None:
        look.require_clouds()
        return next((v.group for v in look.membership.groups if self.spec.name in v.group.names), None)

    def _write(self, look: Look) -> Write:
        like = look.group(self.beside).group
        provider: Creates = able(look.resolver, like, Creates, "create groups")
        return provider.create(msgspec.structs.replace(self.spec, like=self.spec.like and like.id), like)


class Delete(Step, frozen=True, kw_only=True):
    def __str__(self) -> str:
        return f"Delete the group {self.name}"

    def review(self, look: Look) -> Review:
        view = look.find(self.group)
        return Review.of(self._write(look, view)) if view else Review()

    def run(self, work: Work) -> None:
        def prepare() -> Write | None:
            view = work.find(self.group, relist=True)
            if view and living(view):
                raise Refused(f"{self.name} has new instances, which were not drained, so it was not deleted")
            return self._write(work.look, view) if view else None

        work.converge(prepare)
        clock = work.look.kube.transport.clock
        clock.wait_for(lambda: not work.find(self.group), f"{self.name} to go", work.terms.timeout)
        work.store.update(
            lambda state: {
                "groups": tuple(group for group in state.groups if group != self.group),
                "paused": without(state.paused, self.group),
                "down": without(state.down, self.group),
            }
        )

    def _write(self, look: Look, view: GroupView) -> Write:
        provider: Deletes = able(look.resolver, view.group, Deletes, "delete groups")
        return provider.delete(view.group)


class Label(Step, frozen=True, kw_only=True):
    """Most providers label only new Nodes, so the present ones are patched too."""

    labels: dict[str, str | None]

    def __str__(self) -> str:
        changes = (f"delete {k}" if v is None else f"set {k}={v}" for k, v in self.labels.items())
        return f"On {self.name} and its Nodes: {', '.join(changes)}"

    def holds(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(key) == value for key, value in self.labels.items())

    def review(self, look: Look) -> Review:
        return Review.of(
            self._write(look, look.group(self.group).group), Review(look.kube.denied(LABEL_RIGHTS))
        )

    def run(self, work: Work) -> None:
        def prepare() -> Write | None:
            group = work.view(self.group).group
            return None if self.holds(group.labels) else self._write(work.look, group)

        work.converge(prepare)
        members = work.view(self.group, relist=True).members
        behind = [m.name for m in members if m.node and not self.holds(m.node.metadata.labels)]
        each(lambda name: patch_node(work.look.kube, name, {"labels": self.labels}), behind)

    def _write(self, look: Look, group: NodeGroup) -> Write:
        provider: Labels = able(look.resolver, group, Labels, "label groups")
        return provider.label(group, self.labels)


class Bound(Step, frozen=True, kw_only=True):
    min: int
    max: int

    def __str__(self) -> str:
        return f"Let the autoscaler size {self.name} from {self.min} to {self.max}"

    def holds(self, group: NodeGroup) -> bool:
        return bool(group.autoscaled) and (group.min, group.max) == (self.min, self.max)

    def review(self, look: Look) -> Review:
        return Review.of(self._write(look, look.group(self.group).group))

    def run(self, work: Work) -> None:
        def prepare() -> Write | None:
            group = work.view(self.group).group
            return None if self.holds(group) else self._write(work.look, group)

        work.converge(prepare)
        clock = work.look.kube.transport.clock
        clock.wait_for(
            lambda: self.holds(work.view(self.group).group), "the bounds to show", work.terms.timeout
        )

    def _write(self, look: Look, group: NodeGroup) -> Write:
        provider = look.resolver.provider(group)
        if not isinstance(provider, OwnsBounds):
            advice = f"Edit the autoscaler's `--nodes` flag for {group.name}."
            raise Refused(f"On {group.provider}, bounds live only in the autoscaler's flags", advice)
        return provider.set_bounds(group, self.min, self.max)


def patch_node(kube: Kube, name: str, metadata: Json) -> None:
    """A Node that has gone meanwhile needs no patch."""
    with ignoring(404):
        persist(lambda: kube.patch(NODES, name, {"metadata": metadata}))


def check_labels(labels: Mapping[str, str | None]) -> None:
    for key, value in labels.items():
        if not (isinstance(key, str) and _LABEL_KEY.fullmatch(key)):
            raise InputError(
                f"{key!r} is not a valid label key", "Write it like `team` or `example.com/team`."
            )
        if value is not None and not (isinstance(value, str) and _LABEL_VALUE.fullmatch(value)):
            advice = "Use up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end."
            raise InputError(f"{value!r} is not a valid value for label {key}", advice)


def create(look: Look, request: Request, spec: GroupSpec) -> Draft:
    if not _GROUP_NAME.fullmatch(spec.name):
        raise InputError(f"{spec.name!r} cannot name a group", "Use lower-case letters, digits and `-`.")
    if (spec.min is None) != (spec.max is None):
        raise InputError("`min` and `max` go together", "Give both for an autoscaled group, or neither.")
    if spec.min is not None and spec.max is not None and not spec.min <= spec.size <= spec.max:
        raise InputError(f"The size {spec.size} is not within {spec.min} to {spec.max}")
    look.require_clouds()
    if any(spec.name in view.group.names for view in look.membership.groups):
        if (last := look.ended(request)) and last.outcome == "done":
            return Draft(notes=[f"{spec.name} was already created."])
        raise Refused(f"There is already a group {spec.name}", "Scale it, or choose another name.")
    candidates = [view for view in look.membership.groups if view.source == "cloud"]
    if spec.like:
        candidates = [look.group(spec.like)]
    refusals = []
    for view in sorted(candidates, key=lambda view: -len(view.members)):
        step = Create(name=spec.name, spec=spec, beside=view.group.id)
        try:
            step.review(look)
            return Draft(stages=[[step]])
        except Refused as refusal:
            refusals.append(refusal)
    raise next(
        iter(refusals), Refused("nodeops cannot create groups in this cluster", "Use the provider's tools.")
    )


def delete(look: Look, request: Request, group: str) -> Draft:
    if look.ended(request) and not any(group in view.group.names for view in look.membership.groups):
        look.require_clouds()
        return Draft(notes=[f"{group} is already deleted."])
    view = look.group(group)
    require_settled(view)
    members = living(view)
    # Stopping the whole autoscaler for this would be out of proportion. `Delete` refuses if it adds a node.
    pausing = pause_steps(look, [view]) if isinstance(look.resolver.provider(view.group), OwnsBounds) else []
    steps = [*pausing, *shrink(view, members, 0), Delete(group=view.group.id, name=view.group.name)]
    flagged = view.group.bounds_from == "flags"
    notes = [f"Take {group} out of the autoscaler's `--nodes` afterwards."] if flagged else []
    # An autoscaler that was stopped for this group's sake must not stay stopped for want of it.
    held = [step for step in resume_steps(look.state, {view.group.id: group}) if isinstance(step, Start)]
    return Draft(stages=[steps, held], notes=notes)


def label(look: Look, group: str, labels: Mapping[str, str | None]) -> Draft:
    view = look.group(group)
    step = Label(group=view.group.id, name=view.group.name, labels=dict(labels))
    step.review(look)
    if step.holds(view.group.labels) and all(
        step.holds(m.node.metadata.labels) for m in view.members if m.node
    ):
        return Draft(notes=[f"{group} already has those labels."])
    return Draft(stages=[[step]])


def set_bounds(look: Look, group: str, low: int, high: int) -> Draft:
    if low > high:
        raise InputError(f"`min` ({low}) is above `max` ({high})")
    found = look.group(group).group
    step = Bound(group=found.id, name=found.name, min=low, max=high)
    if is_paused(look.state, found.id) and found.bounds_from != "flags":
        raise Refused(f"{group} is paused", "Run `resume-autoscaling` or `turnup` first.")
    if step.holds(found):
        return Draft(notes=[f"{group} already has those bounds."])
    notes = [] if found.autoscaled else [f"This turns autoscaling on for {group}."]
    if not low <= (found.target or 0) <= high:
        notes.append(
            f"{group} is at {found.target}, outside these bounds. nodeops does not resize it for that."
        )
    return Draft(stages=[[step]], notes=notes)
