"""The one way in which anything is changed.

In order: check the confirmation, read again and compare, take the lock, read and review once more,
store the plan in the cluster, run it, and leave an Event. Up to the lock, a refusal writes nothing at all.
"""

import queue
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from nodeops.errors import Cancelled, NodeopsError, OutcomeUnknown, Refused
from nodeops.kube.objects import Json
from nodeops.kube.resources import EVENTS
from nodeops.membership.resolver import Resolver
from nodeops.operations import state
from nodeops.operations.lock import Lock, refuse_if_held, who
from nodeops.operations.look import Look, before, refusing
from nodeops.operations.plan import OnProgress, Outcome, Progress, StepResult
from nodeops.operations.reviewing import Proposal, basis_of, review
from nodeops.operations.running import Runner, state_after
from nodeops.operations.state import Run, State, Store
from nodeops.operations.step import StepState, Work
from nodeops.transport import guarded_by, patiently
from nodeops.waiting import cancelled_by, check_cancelled, start, uncancelled

PLAN_AGAIN = "Nothing was changed. Make a new plan."
_VERDICTS = {"done": "passed", "failed": "failed", "unknown": "failed", "inconclusive": "inconclusive"}


class Applier:
    def __init__(
        self, resolver: Resolver, proposal: Proposal, cluster: str, blockers: tuple[str, ...]
    ) -> None:
        self._resolver = resolver
        self._proposal = proposal
        self._cluster = cluster
        self._blockers = blockers
        self._unused = threading.Lock()

    def __call__(self, confirm: object, on_progress: OnProgress | None, cancel: threading.Event) -> Outcome:
        if confirm != self._cluster:
            problem = f"`confirm` must be this cluster's name, {self._cluster!r}, and it is {confirm!r}"
            raise Refused(problem, "Nothing was changed. Check that this is the cluster you mean.")
        _refuse_if(self._blockers)
        if not self._unused.acquire(blocking=False):
            raise Refused("This plan has been used", "Make a new one: the cluster may have changed since.")
        if not self._proposal.stages:
            return self._outcome(None, [], list(self._proposal.notes))
        return _supervise(lambda report: self._apply(report, cancel), on_progress, cancel)

    def _apply(self, report: OnProgress, cancel: threading.Event) -> Outcome:
        kube, runbook = self._resolver.kube, self._proposal.request.runbook
        with cancelled_by(cancel):
            with refusing():
                try:
                    self._fresh_look()
                finally:  # if another run is what changed things, who it is matters most
                    refuse_if_held(kube)
            lock = Lock(kube, runbook, cancel)
            with _before_any_change():
                lock.take()
            try:
                with guarded_by(lock.check):
                    return self._under_lock(lock, report)
            finally:
                self._resolver.invalidate()
                with uncancelled():
                    lock.release()

    def _under_lock(self, lock: Lock, report: OnProgress) -> Outcome:
        proposal, store, notes = self._proposal, Store(self._resolver.kube), list[str]()
        with refusing():
            look = self._fresh_look()
            verdict, cost = review(look, proposal.stages, proposal.terms, proposal.resumes)
        _refuse_if(verdict.blockers)
        run = proposal.resumes or Run(
            id=secrets.token_hex(6),
            request=proposal.request,
            who=who(),
            started=look.kube.now(),
            pinned=proposal.pinned,
            allow=proposal.terms.allow,
            stages=msgspec.to_builtins(proposal.stages),
            before=proposal.before,
            restarts=proposal.restarts,
            workloads=cost.workloads,
        )

        def begin(stored: State) -> Json:
            others = (other for other in stored.open if other.id != run.id)
            return {"open": (*others, run), "groups": tuple(dict.fromkeys((*stored.groups, *run.before)))}

        check_cancelled()
        with _before_any_change():
            store.update(begin)

        def note(message: str) -> None:
            notes.append(message)
            report(Progress(None, "running", "", None, message))

        work = Work(
            look=look,
            store=store,
            lock=lock,
            terms=proposal.terms,
            run_id=run.id,
            resumed=proposal.resumes is not None,
            workloads=run.workloads,
            breakable=cost.budgets if "budgets" in proposal.terms.allow else frozenset(),
            tell=lambda message, node: None,
            note=note,
        )
        runner = Runner(work, run, report)
        with patiently():
            error = runner.run()
        with uncancelled():
            notes += self._announce(run, state_after(error) if error else "done")
        outcome = self._outcome(error, runner.results, notes)
        if error:
            error.result = outcome
            raise error
        return outcome

    def _fresh_look(self) -> Look:
        look, proposal = Look(self._resolver), self._proposal
        for group, then in proposal.before.items():
            if not (view := look.find(group)):
                raise Refused(f"{then.name} has been deleted since the plan", PLAN_AGAIN)
            if view.group.target != then.target:
                raise Refused(
                    f"{then.name} has gone from {then.target} to {view.group.target} since the plan",
                    PLAN_AGAIN,
                )
            if before(view) != then and not proposal.resumes:  # a dead run's writes may still be landing
                raise Refused(f"{then.name} has other instances than it had for the plan", PLAN_AGAIN)
        if basis_of(look, proposal.before) != proposal.basis:
            raise Refused("Bounds have changed, or another change has run, since the plan", PLAN_AGAIN)
        return look

    def _announce(self, run: Run, outcome: str) -> list[str]:
        kube, request = self._resolver.kube, run.request
        asked = " ".join(f"{name}={value}" for name, value in request.parameters.items())
        now = f"{kube.now():%Y-%m-%dT%H:%M:%SZ}"
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "nodeops."},
            "involvedObject": {"kind": "ConfigMap", "namespace": state.NAMESPACE, "name": state.NAME},
            "source": {"component": "nodeops"},
            "type": "Normal" if outcome == "done" else "Warning",
            "reason": f"Nodeops{outcome.capitalize()}",
            "message": f"{who()} ran {request.runbook} {asked[:800]}: {outcome}",
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            kube.create(EVENTS, event, state.NAMESPACE)
        except NodeopsError as error:
            return [f"No Event records this run: {error.message}."]
        return []

    def _outcome(self, error: NodeopsError | None, steps: list[StepResult], notes: list[str]) -> Outcome:
        groups: dict[str, StepState] = {}
        for step in steps:
            if step.group and groups.get(step.group, "done") == "done":
                groups[step.group] = step.state
        outcome: Any = state_after(error) if error else "done"
        return Outcome(
            runbook=self._proposal.request.runbook,
            cluster=self._cluster,
            outcome=outcome,
            steps=tuple(steps),
            groups=groups,
            checks={step.check: _VERDICTS.get(step.state, "skipped") for step in steps if step.check},
            notes=tuple(dict.fromkeys(notes)),
            error=str(error) if error else None,
        )


def _refuse_if(blockers: tuple[str, ...]) -> None:
    if blockers:
        raise Refused(f"Nothing was changed, because the plan is blocked. {' '.join(blockers)}")


@contextmanager
def _before_any_change() -> Iterator[None]:
    """The lock and the stored plan are only bookkeeping, so failing to write them is a refusal."""
    try:
        yield
    except (Refused, Cancelled):
        raise
    except NodeopsError as error:
        advice = "Try again." if isinstance(error, OutcomeUnknown) else error.advice
        raise Refused(f"Nothing was changed. {error.message}", advice) from error


def _supervise(
    apply: Callable[[OnProgress], Outcome], show: OnProgress | None, cancel: threading.Event
) -> Outcome:
    """Work in another thread, so that Ctrl-C or SIGTERM asks it to stop instead of cutting a write in two.

    Progress is shown from this thread, because a notebook loses what other threads print.
    """
    updates: queue.SimpleQueue[Progress | None] = queue.SimpleQueue()
    with _sigterm_interrupts():
        job = start(lambda: apply(updates.put))
        job.add_done_callback(lambda _: updates.put(None))
        while not (job.done() and updates.empty()):
            try:
                with suppress(queue.Empty):
                    if (update := updates.get(timeout=0.5)) and show:
                        show(update)
            except KeyboardInterrupt:
                cancel.set()
                updates.put(Progress(None, "running", "", None, "Stopping, and cleaning up"))
            except Exception:  # a broken display, such as a closed pipe, is no reason to stop half-way
                show = None
    return job.result()


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if ours:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
