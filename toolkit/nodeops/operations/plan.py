"""What an operator reads before a change, while it runs and after it. Looking at these changes nothing."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nodeops.model import Record
from nodeops.operations.risks import Move
from nodeops.operations.step import Step, StepState
from nodeops.text import count, one_line, span, table

MOVES_SHOWN = 20


class Progress(Record, frozen=True):
    step: int | None  # its place in `Plan.steps`
    state: StepState
    group: str
    node: str | None
    message: str

    def __str__(self) -> str:
        number = "" if self.step is None else f"[{self.step + 1}] "
        return one_line(f"{number}{f'{self.node}: ' if self.node else ''}{self.message}")


class StepResult(Record, frozen=True):
    group: str
    step: str
    state: StepState
    seconds: float | None = None
    detail: str | None = None
    check: str | None = None


class Outcome(Record, frozen=True, kw_only=True):
    """`apply` returns it when the outcome is `done`. Otherwise it is the `result` of the error raised."""

    runbook: str
    cluster: str
    outcome: Literal["done", "failed", "unknown", "cancelled", "inconclusive"]
    steps: tuple[StepResult, ...] = ()
    groups: dict[str, StepState] = {}  # each group's own outcome
    checks: dict[str, str] = {}  # a drill's: passed, failed, inconclusive or skipped
    notes: tuple[str, ...] = ()
    error: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.runbook} on {self.cluster}: {self.outcome}"]
        if self.checks:
            lines.append(table(("check", "result"), self.checks.items()))
        if self.steps:
            rows = ((s.state, None if s.seconds is None else span(s.seconds), s.step) for s in self.steps)
            lines.append(table(("state", "took", "step"), rows))
        if len(self.groups) > 1:
            lines.append(one_line("; ".join(f"{group}: {state}" for group, state in self.groups.items())))
        return "\n".join([*lines, *map(one_line, self.notes)])


@dataclass(frozen=True, kw_only=True)
class Draft:
    """What a runbook wants done, before it is reviewed."""

    stages: Sequence[Sequence[Step]] = ()
    notes: Sequence[str] = ()
    from_size: Sequence[int | None] | None = None  # if not simply the sizes of the groups that it changes
    allow: tuple[str, ...] = ()  # risks that the request itself implies
    restarts: bool = False  # see `Run.restarts`


OnProgress = Callable[[Progress], None]
Apply = Callable[[object, OnProgress | None, threading.Event], Outcome]


@dataclass(frozen=True, kw_only=True)
class Plan:
    runbook: str
    cluster: str  # what `confirm` must be
    address: str
    steps: tuple[str, ...]
    nodes: tuple[str, ...]  # those that go
    moves: tuple[Move, ...]
    blockers: tuple[str, ...]
    notes: tuple[str, ...]
    command: str
    applier: Apply = field(repr=False, compare=False)

    def apply(
        self, confirm: str, on_progress: OnProgress | None = None, cancel: threading.Event | None = None
    ) -> Outcome:
        """Do it, once. `confirm` is the cluster's name. Setting `cancel` stops it, as Ctrl-C does.

        Raises Refused if nothing was changed, and otherwise Failed, whose `result` is the Outcome.
        """
        return self.applier(confirm, on_progress, cancel or threading.Event())

    def __str__(self) -> str:
        lines = [f"Plan: {self.runbook} on {self.cluster} ({self.address})"]
        lines += [f"  {number}. {step}" for number, step in enumerate(self.steps, 1)] or ["  Nothing to do."]
        if self.moves:
            rows = ((m.pod, m.node, ", ".join(m.risks) or None) for m in self.moves[:MOVES_SHOWN])
            lines.append(f"This evicts {count(len(self.moves), 'pod')}:")
            lines += [f"  {row}" for row in table(("pod", "node", "risks"), rows).splitlines()]
            lines += [f"  and {len(self.moves) - MOVES_SHOWN:,} more"] * (len(self.moves) > MOVES_SHOWN)
        lines += [f"Note: {note}" for note in self.notes]
        lines += [f"BLOCKED: {blocker}" for blocker in self.blockers]
        if self.steps and self.command and not self.blockers:
            lines += ["To apply it:", f"  {self.command}"]
        return "\n".join(map(one_line, lines))
