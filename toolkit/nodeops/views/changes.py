"""A change before, while and after it is made."""

from collections.abc import Sequence

from markupsafe import Markup

from nodeops.operations.plan import Outcome, Plan, Progress
from nodeops.text import count
from nodeops.views.markup import Child, join, tag
from nodeops.views.parts import View, badge, callout, heading, muted, notes, title
from nodeops.views.tables import duration, searchable, table

_ENDINGS = {
    "done": "Done.",
    "failed": "Failed.",
    "cancelled": "Cancelled.",
    "unknown": "The outcome is unknown. Look at the cluster before trying again.",
}


def plan(plan: Plan) -> View:
    parts: list[Child] = [
        title(f"Plan: {plan.runbook}", "on ", tag("strong", plan.cluster), f" at {plan.address}")
    ]
    parts += [callout("blocked", "Blocked.", blocker) for blocker in plan.blockers]
    if not plan.steps:
        parts.append(callout("done", "Nothing to do."))
    elif not plan.blockers:
        cost = f"removes {count(len(plan.nodes), 'node')} and evicts {count(len(plan.moves), 'pod')}"
        harm = cost if plan.nodes or plan.moves else "removes no node and evicts no pod"
        parts.append(callout("preview", f"This plan {harm}.", "Planning changes nothing."))
    parts += [tag("ol.steps", (tag("li", step) for step in plan.steps)), notes(plan.notes)]
    if plan.nodes:
        parts.append(_leaving(plan))
    if plan.moves:
        ordered = sorted(plan.moves, key=lambda move: not move.risks)
        rows = [
            (m.pod, m.owner, m.node, join(badge("blocked", risk) for risk in m.risks) or None)
            for m in ordered
        ]
        parts += [heading("Pods that move"), searchable(("pod", "owner", "from node", "risks"), rows)]
    if plan.command and plan.steps and not plan.blockers:
        parts += [heading("To apply it from a shell"), tag("pre.command", plan.command)]
    return [join(parts)]


def _leaving(plan: Plan) -> Markup:
    return join(heading("Nodes that go"), tag("div.names", (tag("code", node) for node in plan.nodes)))


def progress(steps: Sequence[str], updates: Sequence[Progress]) -> View:
    """`updates` holds the latest word on each step, and on each node within a step."""
    rows = []
    for number, step in enumerate(steps):
        told = [update for update in updates if update.step == number]
        state = next((update.state for update in told if not update.node), "pending")
        details = [
            tag("div", tag("code", update.node) if update.node else None, " ", muted(update.message))
            for update in told
            if update.message not in (step, update.state)
        ]
        rows.append((state, join(step, details)))
    said = [update.message for update in updates if update.step is None]
    return [join(heading("Progress"), table(("state", "step"), rows), notes(said))]


def outcome(outcome: Outcome) -> View:
    rows = [
        (
            step.state,
            step.group or None,
            join(step.step, tag("div.muted", step.detail)),
            duration(step.seconds),
        )
        for step in outcome.steps
    ]
    groups = [badge(state, f"{group}: {state}") for group, state in outcome.groups.items()]
    return [
        join(
            title(f"Outcome: {outcome.runbook}", "on ", tag("strong", outcome.cluster)),
            callout(outcome.outcome, _ENDINGS[outcome.outcome], outcome.error),
            tag("div.tools", groups) if len(groups) > 1 else None,
            table(("state", "group", "step", "took"), rows, "There was nothing to do."),
            notes(outcome.notes),
        )
    ]
