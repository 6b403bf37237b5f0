"""Run a stored plan's steps, and leave the cluster and its stored state in order however that ends.

A run that fails having changed no group is undone and closed. One that has changed a group stays open,
to be resumed or abandoned.
"""

import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import msgspec

from nodeops.errors import Cancelled, Failed, NodeopsError, OutcomeUnknown
from nodeops.kube.objects import Json
from nodeops.operations.lock import LockLost
from nodeops.operations.look import Look, before, digest
from nodeops.operations.plan import OnProgress, Progress, StepResult
from nodeops.operations.state import Ended, Run, State
from nodeops.operations.step import Moved, Review, Step, StepState, Work, flatten, restore
from nodeops.waiting import check_cancelled, each, uncancelled

ENDED_KEPT = 50


def state_after(error: NodeopsError) -> StepState:
    if isinstance(error, OutcomeUnknown):
        return "unknown"
    return "cancelled" if isinstance(error, Cancelled) else "failed"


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

    def __str__(self) -> str:
        return f"Abandon the unfinished {self.name}: lift its cordons and restore what it set aside"

    def review(self, look: Look) -> Review:
        return Review(notes=("Sizes stay as they are now. What a turndown has saved is kept for `turnup`.",))

    def run(self, work: Work) -> None:
        for run in work.store.read().open:
            if run.id == self.run_id:
                steps = flatten(restore(run.stages))
                for number, step in enumerate(steps):
                    if step.always and number not in run.done:
                        step.run(replace(work, resumed=True))
                for step in reversed(steps):
                    step.undo(work)
                close(work, run, "abandoned")


class Runner:
    def __init__(self, work: Work, run: Run, report: OnProgress) -> None:
        self._work = work
        self._run = run
        self._report = report
        self._stages = restore(run.stages)
        self._steps = flatten(self._stages)
        self._done = set(run.done)
        self._errors: list[NodeopsError] = []
        self.results = [
            StepResult(
                step.name,
                str(step),
                *(("done", None, "by an earlier run") if n in run.done else ("pending",)),
            )
            for n, step in enumerate(self._steps)
        ]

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
                step.run(replace(self._work, tell=tell))
            self._done.add(number)
            with uncancelled():
                self._work.store.update(self._with_done)
        except NodeopsError as error:
            cause = LockLost() if self._work.lock.lost else error
            self._errors.append(cause)
            self._record(number, state_after(cause), time.monotonic() - begun, str(cause))
            return False
        self._record(number, "done", time.monotonic() - begun)
        return True

    def _with_done(self, state: State) -> Json:
        done = tuple(sorted(self._done.copy()))
        return {
            "open": tuple(
                msgspec.structs.replace(r, done=done) if r.id == self._run.id else r for r in state.open
            )
        }

    def _record(
        self, number: int, state: StepState, seconds: float | None = None, detail: str | None = None
    ) -> None:
        step = self._steps[number]
        self.results[number] = StepResult(step.name, str(step), state, seconds, detail)
        self._report(Progress(number, state, step.name, None, state))

    def _finish(self) -> Failed | None:
        errors, closed = self._errors, False
        try:
            if not errors:
                close(self._work, self._run, "done")
                return None
            restored = all(number in self._done for number, step in enumerate(self._steps) if step.always)
            hopeless = all(isinstance(error, Moved) for error in errors)
            if restored and not self._work.in_doubt.is_set() and (hopeless or self._groups_untouched()):
                for step in reversed(self._steps):
                    step.undo(self._work)
                close(self._work, self._run, "failed")
                closed = True
        except NodeopsError as error:
            errors = [*errors, error]
        return _summary(errors, closed)

    def _groups_untouched(self) -> bool:
        now = {group: self._work.find(group) for group in self._run.before}
        return all(view and before(view) == self._run.before[group] for group, view in now.items())


def _summary(errors: list[NodeopsError], closed: bool) -> Failed:
    kind: type[Failed] = Failed
    if any(isinstance(error, OutcomeUnknown) for error in errors):
        kind = OutcomeUnknown
    elif all(isinstance(error, Cancelled) for error in errors):
        kind = Cancelled
    message = " ".join(dict.fromkeys(f"{str(error).rstrip('.')}." for error in errors))
    if not closed:
        return kind(
            message, "The run is unfinished: run it again to resume it, or run `abandon` to give it up."
        )
    if all(isinstance(error, Moved) for error in errors):
        return kind(message, "Our cordons were lifted.")
    return kind(message, "No node was added or removed, and none is left cordoned.")
