"""Judge steps against a reading of the cluster. A preview and `apply` both do, so they cannot disagree."""

from collections.abc import Collection
from dataclasses import dataclass

from nodeops.kube.resources import EVENTS
from nodeops.operations import drain, lock, state
from nodeops.operations.look import Look, digest
from nodeops.operations.retiring import Retire
from nodeops.operations.risks import Assessment, assess
from nodeops.operations.state import Before, Request, Run
from nodeops.operations.step import Review, Stages, Step, Terms, flatten
from nodeops.text import some
from nodeops.waiting import each, start

# What every change needs.
RIGHTS = (*lock.RIGHTS, *state.RIGHTS, *EVENTS.rights("create", state.NAMESPACE))


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """All that `apply` needs to know of a plan."""

    request: Request
    pinned: Request
    stages: Stages
    terms: Terms
    before: dict[str, Before]
    basis: str  # see `basis_of`
    resumes: Run | None
    restarts: bool
    notes: tuple[str, ...]


def basis_of(look: Look, groups: Collection[str]) -> str:
    """A digest of what a plan rests on, besides sizes and members: bounds, and our own stored state."""
    bounds = [(v.group.id, v.group.min, v.group.max) for v in look.membership.groups if v.group.id in groups]
    stored = look.state
    return digest((bounds, stored.paused, stored.stopped, stored.down, [(r.id, r.done) for r in stored.open]))


def review(look: Look, stages: Stages, terms: Terms, resumes: Run | None) -> tuple[Review, Assessment]:
    steps = [step for number, step in enumerate(flatten(stages)) if not resumes or number not in resumes.done]
    if not steps:
        return Review(), Assessment()
    leaving = [
        (member.node, step.replaced)
        for step in steps
        if isinstance(step, Retire)
        for member in step.members(look.group(step.group))
        if member.node
    ]
    rights = (*RIGHTS, *drain.RIGHTS * bool(leaving), *drain.FORCE_RIGHTS * ("budgets" in terms.allow))
    denied = start(lambda: look.kube.denied(rights))
    cost = Assessment()
    if leaving:
        cost = assess(
            look.layout, [node for node, _ in leaving], {node.name for node, kept in leaving if kept}
        )
    parts = each(lambda step: step.review(look), _distinct(steps))
    controlled = [
        f"The size of {view.group.name} is also set by {some(view.group.controllers)}, which may undo this."
        for view in look.membership.groups
        if view.group.controllers and any(step.group == view.group.id for step in steps)
    ]
    own = Review(denied.result(), (*cost.notes, *controlled))
    return Review.of(*parts, _of_risks(cost, terms, resumed=bool(resumes)), own), cost


def _distinct(steps: list[Step]) -> list[Step]:
    """Replacing a group a node at a time repeats one growth many times."""
    return list({digest(step): step for step in steps}.values())


def _of_risks(cost: Assessment, terms: Terms, resumed: bool) -> Review:
    blockers, notes = [], []
    for risk, finding in cost.findings().items():
        if risk in terms.allow:
            notes.append(f"Allowed {finding}" + " They are deleted if it refuses." * (risk == "budgets"))
        elif risk == "budgets" and resumed:  # probably still spent by our own evictions; the drain honours it
            notes.append(f"The drain will wait on {finding}")
        else:
            blockers.append(f"{finding} To accept that, add {risk} to `allow`.")
    return Review(tuple(blockers), tuple(notes))
