"""From a request to a Plan: resume an unfinished run or draft anew, review it, and word its command."""

import shlex
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import msgspec

from nodeops.errors import Failed, InputError, Refused
from nodeops.kube.client import Kube
from nodeops.kube.resources import NAMESPACES
from nodeops.membership.resolver import Resolver
from nodeops.operations.applying import Applier
from nodeops.operations.arguments import Pins
from nodeops.operations.lock import refuse_if_held
from nodeops.operations.look import Look, before, refusing
from nodeops.operations.plan import Apply, Draft, OnProgress, Outcome, Plan, Progress
from nodeops.operations.retiring import Retire
from nodeops.operations.reviewing import Proposal, basis_of, review
from nodeops.operations.running import Abandon
from nodeops.operations.state import Request, Run
from nodeops.operations.step import Step, Terms, flatten, restore

# Names that many clusters share, and that so confirm nothing.
STOCK_CONTEXTS = (None, "default", "admin", "kubernetes", "local", "context", "kubernetes-admin@kubernetes")
_REPEATED = ("allow", "drain_timeout", "timeout")  # the terms that the command repeats
NAME_RIGHTS = NAMESPACES.rights("get", name="kube-system")

Drafter = Callable[[Look, Request], Draft]


def cluster_name(kube: Kube) -> str:
    """What `confirm` must be."""
    if kube.context and kube.context not in STOCK_CONTEXTS:
        return kube.context
    if not (namespace := kube.get(NAMESPACES, "kube-system")):
        raise InputError(
            f"{kube.address} has no namespace kube-system", "Check the context's server address."
        )
    return f"cluster-{namespace.metadata.uid[:8]}"


def propose(
    resolver: Resolver,
    runbook: str,
    asked: Mapping[str, object],
    terms: Terms,
    drafter: Drafter,
    pins: Pins | None = None,
) -> Plan:
    """`pins` is None for a runbook that takes none."""
    request = Request(runbook, _written(asked))
    with refusing():
        look, name = Look(resolver), cluster_name(resolver.kube)
        here = msgspec.structs.asdict(resolver.settings) | {"context": resolver.kube.context, "confirm": name}
        earlier = next((run for run in look.state.open if request in (run.request, run.pinned)), None)
        draft = _again(earlier) if earlier else drafter(look, request)
        resumes = earlier if earlier and not earlier.restarts else None
        stages = tuple(tuple(stage) for stage in draft.stages if stage)
        steps = flatten(stages)
        groups = dict.fromkeys(step.group for step in steps if step.group)
        found = {group: before(view) for group in groups if (view := look.find(group))}
        nodes = tuple(str(victim) for step in steps if isinstance(step, Retire) for victim in step.victims)
        sizes = draft.from_size or [then.target for then in found.values()]
        if not earlier and steps:
            _refuse_if_busy(look, found, steps, here)
            (pins or Pins()).require_sizes(sizes)
            (pins or Pins()).require_nodes(nodes)
        allowed = msgspec.structs.replace(terms, allow=tuple(dict.fromkeys((*terms.allow, *draft.allow))))
        verdict, cost = review(look, stages, allowed, resumes)
    pinned = {"from_size": sizes, "nodes": asked.get("nodes") or nodes} if pins and not earlier else {}
    changed = {k: v for k in _REPEATED if (v := getattr(terms, k)) != getattr(Terms(), k)}
    proposal = Proposal(
        request=resumes.request if resumes else request,
        pinned=Request(runbook, _written({key: pinned.get(key, value) for key, value in asked.items()})),
        stages=stages,
        terms=allowed,
        before=found,
        basis=basis_of(look, found),
        resumes=resumes,
        restarts=draft.restarts,
        notes=tuple(draft.notes),
    )
    applier: Apply = Applier(resolver, proposal, name, verdict.blockers)
    if earlier and not resumes:
        clearing = msgspec.structs.replace(request, runbook="abandon")
        applier = Applier(
            resolver, replace(proposal, request=clearing, pinned=clearing), name, verdict.blockers
        )
        applier = _then(applier, lambda: propose(resolver, runbook, asked, terms, drafter))
    done = resumes.done if resumes else ()
    return Plan(
        runbook=runbook,
        cluster=name,
        address=resolver.kube.address,
        steps=tuple(f"{step}{' (done)' * (number in done)}" for number, step in enumerate(steps)),
        nodes=nodes,
        moves=cost.moves,
        blockers=verdict.blockers,
        notes=tuple(dict.fromkeys((*draft.notes, *verdict.notes))),
        command=_command(runbook, {**asked, **pinned, **changed, **here}),
        applier=applier,
    )


def _again(run: Run) -> Draft:
    which = f"the run that {run.who} began at {run.started:%Y-%m-%d %H:%M} UTC"
    if run.restarts:
        return Draft(
            stages=[[Abandon.of(run)]], notes=[f"This first clears {which}, and then drills afresh."]
        )
    return Draft(stages=restore(run.stages), notes=[f"This resumes {which}."], allow=run.allow)


def _then(clear: Apply, next_plan: Callable[[], Plan]) -> Apply:
    """A drill can be planned only once the last one's load and nodes are gone."""

    def apply(confirm: object, on_progress: OnProgress | None, cancel: threading.Event) -> Outcome:
        def unnumbered(update: Progress) -> None:  # its steps are not those of the plan that was shown
            if on_progress:
                on_progress(msgspec.structs.replace(update, step=None))

        clear(confirm, on_progress, cancel)
        try:
            return next_plan().applier(confirm, unnumbered, cancel)
        except Refused as error:
            raise Failed(
                f"The last drill is cleared, but no new one began: {error.message}", error.advice
            ) from error

    return apply


def _refuse_if_busy(
    look: Look, groups: Collection[str], steps: list[Step], here: Mapping[str, object]
) -> None:
    given_up = {step.run_id for step in steps if isinstance(step, Abandon)}
    for run in look.state.open:
        shared = [then.name for group, then in run.before.items() if group in groups]
        if shared and run.id not in given_up:
            refuse_if_held(look.kube)  # if it is still running, that is the thing to say
            begun = f"begun by {run.who} at {run.started:%H:%M} UTC"
            finish = _command(run.request.runbook, {**run.request.parameters, **here})
            abandon = _command("abandon", {"group": shared[0], **here})
            advice = f"Finish it with `{finish}`, or give it up with `{abandon}`."
            raise Refused(f"{shared[0]} has an unfinished {run.request.runbook}, {begun}", advice)


def _written(parameters: Mapping[str, object]) -> dict[str, str]:
    """As a runbook takes them from a shell. Those without a value are left out."""

    def write(value: object) -> str:
        if isinstance(value, Mapping):
            return ",".join(f"{k}-" if v is None else f"{k}={v}" for k, v in value.items())
        if isinstance(value, list | tuple):
            return ",".join(map(write, value))
        return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)

    return {name: text for name, value in parameters.items() if (text := write(value))}


def _command(runbook: str, parameters: Mapping[str, object]) -> str:
    pairs = (word for pair in _written(parameters).items() for word in ("-p", *pair))
    return shlex.join(["nodeops", "run", runbook, *pairs])
