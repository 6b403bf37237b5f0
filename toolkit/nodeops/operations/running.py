"""Run a stored plan's steps, and leave the cluster and its stored state in order however that ends.

A run that fails having changed no group is undone and closed. One that has changed a group stays open,
to be resumed or abandoned.
"""

import threading
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import msgspec

from nodeops.errors import Cancelled, Failed, NodeopsError, OutcomeUnknown
from nodeops.kube.objects import Json
from nodeops.operations.drain import lift_cordons
from nodeops.operations.lock import LockLost
from nodeops.operations.look import Look, before, digest
from nodeops.operations.plan import OnProgress, Progress, StepResult
from nodeops.operations.state import Ended, Run, State
from nodeops.operations.step import Inconclusive, Moved, Review, Seen, Step, StepState, Work, flatten, restore
from nodeops.text import some
from nodeops.waiting import check_cancelled, each, uncancelled

ENDED_KEPT = 50
UNFINISHED = "The run is unfinished: run it again to resume it, or run `abandon` to give it up."


# The first kind that any error has is the kind of the whole run's failure.
_STATES: dict[type[Failed], StepState] = {
    OutcomeUnknown: "unknown",
    Cancelled: "cancelled",
    Inconclusive: "inconclusive",
}


def state_after(error: NodeopsError) -> StepState:
    return next((state for kind, state in _STATES.items() if isinstance(error, kind)), "failed")


def close(work: Work, run: Run, outcome: str) -> None:
    ended = Ended(digest(run.request), outcome, work.look.kube.now())

    def change(state: State) -> Json:
        still_open = tuple(other for other in state.open if other.id != run.id)
        if still_open == state.open:
            return {}
        return {"open": still_open, "ended": (*state.ended, ended)[-ENDED_KEPT:]}

    work.store.update(change)


class Abandon(Step, frozen=True, kw_only=True):
    """Give up another run: lift its cordons, restore what it set aside, and free its groups."""

    run_id: str

    @classmethod
    def of(cls, run: Run) -> "Abandon":
        return cls(name=run.request.runbook, run_id=run.id)

    def __str__(self) -> str:
        return f"Abandon the unfinished {self.name}: lift its cordons and restore what it set aside"

    def review(self, look: Look) -> Review:
        owed = [step for run in look.state.open if run.id == self.run_id for step in _owed(run)]
        kept = "It restores no size. What a turndown saved is kept for `turnup`."
        return Review(notes=(*(f"It will also: {step}." for step in owed), kept))

    def run(self, work: Work) -> None:
        """It always ends the run: one that could not be ended would block its groups for good."""
        for run in work.store.read().open:
            if run.id == self.run_id:
                theirs, left = replace(work, run_id=run.id, resumed=True), []
                undoing = (step.undo for step in reversed(flatten(restore(run.stages))))
                for action in (*(step.run for step in _owed(run)), lift_cordons, *undoing):
                    try:
                        action(theirs)
                    except NodeopsError as error:
                        check_cancelled()
                        left.append(error.message)
                close(work, run, "abandoned")
                if left:
                    why = some(dict.fromkeys(left), 3)
                    raise Failed(f"The {self.name} is abandoned, but not all was put back: {why}")


def _owed(run: Run) -> list[Step]:
    """Its clean-up steps that have not run."""
    return [step for n, step in enumerate(flatten(restore(run.stages))) if step.always and n not in run.done]


class Runner:
    def __init__(self, work: Work, run: Run, report: OnProgress) -> None:
        self._work = work
        self._run = run
        self._report = report
        self._stages = restore(run.stages)
        self._steps = flatten(self._stages)
        self._done = set(run.done)
        self._doubts = [threading.Event() for _ in self._steps]
        self._errors: list[NodeopsError] = []
        self.results = [
            StepResult(step.name, str(step), "pending", check=step.check or None) for step in self._steps
        ]
        for number in run.done:
            self.results[number] = msgspec.structs.replace(
                self.results[number], state="done", detail="earlier"
            )

    def run(self) -> Failed | None:
        """Returns what went wrong, with the next step, or None."""
        first = 0
        for stage in self._stages:
            tracks = defaultdict(list)
            for number, step in enumerate(stage, first):
                tracks[step.group].append(number)
            first += len(stage)
            halted = bool(self._errors)
            each(lambda track: self._track(track, halted), list(tracks.values()), at_once=32)  # noqa: B023
        with uncancelled():
            return self._finish()

    def _track(self, numbers: list[int], halted: bool) -> None:
        for number in numbers:
            step = self._steps[number]
            if number in self._done:
                continue
            if halted and not step.always:
                self._record(number, "skipped")
            else:
                halted |= not self._step(number, step)

    def _step(self, number: int, step: Step) -> bool:
        def tell(message: str, node: str | None) -> None:
            self._report(Progress(number, "running", step.name, node, message))

        begun = time.monotonic()
        try:
            with uncancelled() if step.always else nullcontext():
                check_cancelled()
                tell(str(step), None)
                seen = step.run(replace(self._work, tell=tell, in_doubt=self._doubts[number])) or Seen(
                    "done", None
                )
            self._done.add(number)
            with uncancelled():
                self._work.store.update_run(self._run.id, done=tuple(sorted(self._done.copy())))
        except NodeopsError as error:
            cause = LockLost() if self._work.lock.lost else error
            self._errors.append(cause)
            self._record(number, state_after(cause), time.monotonic() - begun, str(cause))
            return False
        self._record(number, seen.state, time.monotonic() - begun, seen.detail)
        return True

    def _record(
        self, number: int, state: StepState, seconds: float | None = None, detail: str | None = None
    ) -> None:
        step = self._steps[number]
        self.results[number] = StepResult(step.name, str(step), state, seconds, detail, step.check or None)
        self._report(Progress(number, state, step.name, None, state))

    def _finish(self) -> Failed | None:
        errors, advice = self._errors, UNFINISHED
        try:
            if not errors:
                close(self._work, self._run, "done")
                return None
            if left := self._nothing_to_resume():
                lift_cordons(self._work)
                for step in reversed(self._steps):
                    step.undo(self._work)
                close(self._work, self._run, "failed")
                advice = left
        except NodeopsError as error:
            errors = [*errors, error]
        kind = next((kind for kind in _STATES if any(isinstance(error, kind) for error in errors)), Failed)
        return kind(" ".join(dict.fromkeys(f"{str(error).rstrip('.')}." for error in errors)), advice)

    def _nothing_to_resume(self) -> str | None:
        """If a failed run can be closed, a sentence on what it leaves."""
        restored = all(number in self._done for number, step in enumerate(self._steps) if step.always)
        if not restored or any(doubt.is_set() for doubt in self._doubts):
            return None
        if self._run.restarts:
            return "The drill has cleaned up after itself."
        if all(isinstance(step, Abandon) for step in self._steps):
            return "Its groups are free again."
        if all(isinstance(error, Moved) for error in self._errors):
            return "None of our cordons is left."
        stored = next((run for run in self._work.store.read().open if run.id == self._run.id), self._run)
        for group, then in stored.before.items():
            if not (view := self._work.find(group)) or before(view) != then:
                return None
        return "No node was removed, no size was changed, and none of our cordons is left."
