"""From a request to a Plan: resume an unfinished run or draft anew, review it, and word its command."""

import shlex
from collections.abc import Callable, Mapping

import msgspec

from nodeops.errors import InputError, Refused
from nodeops.kube.client import Kube
from nodeops.kube.resources import NAMESPACES
from nodeops.membership.resolver import Resolver
from nodeops.operations.applying import Applier
from nodeops.operations.lock import refuse_if_held
from nodeops.operations.look import Look, before, refusing
from nodeops.operations.plan import Draft, Plan
from nodeops.operations.retiring import Retire
from nodeops.operations.reviewing import Proposal, basis_of, review
from nodeops.operations.running import Abandon
from nodeops.operations.state import Request, Run
from nodeops.operations.step import Terms, flatten, restore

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
    resolver: Resolver, runbook: str, asked: Mapping[str, object], terms: Terms, drafter: Drafter
) -> Plan:
    request = Request(runbook, _written(asked))
    with refusing():
        look, name = Look(resolver), cluster_name(resolver.kube)
        earlier = next((run for run in look.state.open if request in (run.request, run.pinned)), None)
        draft = _again(earlier) if earlier else drafter(look, request)
        resumes = None if draft.restarts else earlier
        stages = tuple(tuple(stage) for stage in draft.stages if stage)
        steps = flatten(stages)
        views = [
            view for group in dict.fromkeys(s.group for s in steps if s.group) if (view := look.find(group))
        ]
        found = {view.group.id: before(view) for view in views}
        if not earlier:
            _refuse_if_busy(look, found)
        allowed = msgspec.structs.replace(terms, allow=tuple(dict.fromkeys((*terms.allow, *draft.allow))))
        verdict, cost = review(look, stages, allowed, resumes)
    settings = msgspec.structs.asdict(resolver.settings) | {"context": resolver.kube.context}
    changed = {k: v for k in _REPEATED if (v := getattr(terms, k)) != getattr(Terms(), k)}
    command = _command(runbook, _written({**asked, **draft.pins, **changed, **settings, "confirm": name}))
    proposal = Proposal(
        request=resumes.request if resumes else request,
        pinned=Request(runbook, _written({key: draft.pins.get(key, value) for key, value in asked.items()})),
        command=command,
        stages=stages,
        terms=allowed,
        before=found,
        basis=basis_of(look, found),
        resumes=resumes,
        restarts=draft.restarts,
        notes=tuple(draft.notes),
    )
    done = resumes.done if resumes else ()
    return Plan(
        runbook=runbook,
        cluster=name,
        address=resolver.kube.address,
        steps=tuple(f"{step}{' (done)' * (number in done)}" for number, step in enumerate(steps)),
        nodes=tuple(str(victim) for step in steps if isinstance(step, Retire) for victim in step.victims),
        moves=cost.moves,
        blockers=verdict.blockers,
        notes=tuple(dict.fromkeys((*draft.notes, *verdict.notes))),
        command=command,
        applier=Applier(resolver, proposal, name, verdict.blockers),
    )


def _again(run: Run) -> Draft:
    which = f"the run that {run.who} began at {run.started:%Y-%m-%d %H:%M} UTC"
    stages = restore(run.stages)
    if not run.restarts:
        return Draft(stages=stages, notes=[f"This resumes {which}."], allow=run.allow)
    own = [stage for stage in stages if not isinstance(stage[0], Abandon)]
    clear = [Abandon(name=run.request.runbook, run_id=run.id)]
    return Draft(stages=[clear, *own], notes=[f"This first clears what is left of {which}."], restarts=True)


def _refuse_if_busy(look: Look, groups: Mapping[str, object]) -> None:
    for run in look.state.open:
        if shared := [then.name for group, then in run.before.items() if group in groups]:
            refuse_if_held(look.kube)  # if it is still running, that is the thing to say
            begun = f"begun by {run.who} at {run.started:%H:%M} UTC"
            abandon = _command("abandon", {"group": shared[0]})
            advice = f"Finish it with `{run.command}`, or give it up with `{abandon}`."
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


def _command(runbook: str, parameters: Mapping[str, str]) -> str:
    return shlex.join(
        ["nodeops", "run", runbook, *(word for pair in parameters.items() for word in ("-p", *pair))]
    )
