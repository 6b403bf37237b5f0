"""Take groups to zero, and later back to exactly what they were, from any machine."""

from collections.abc import Sequence

import msgspec

from nodeops.errors import Refused
from nodeops.kube.objects import Json
from nodeops.membership.records import GroupView
from nodeops.operations.look import Look, able, living
from nodeops.operations.pausing import pause_steps, paused_by, resume_steps, without
from nodeops.operations.plan import Draft
from nodeops.operations.resizing import Resize, idle_instances
from nodeops.operations.running import Abandon
from nodeops.operations.scaling import require_settled, shrink
from nodeops.operations.state import Down, State
from nodeops.operations.step import Review, Step, Work
from nodeops.operations.victims import choose, spared
from nodeops.providers.base import Resizes
from nodeops.text import some


class Remember(Step, frozen=True, kw_only=True):
    """Store what turnup needs for a group, or with None drop it."""

    down: Down | None
    first: bool = False  # there was nothing stored before

    def __str__(self) -> str:
        if not self.down:
            return f"Drop the saved size of {self.name}"
        if self.first:
            return f"Save the size of {self.name}, {self.down.size}, in the cluster"
        state = "is changing" if self.down.left_at is None else "is down"
        return f"Record that {self.name} {state}, and keep its saved size of {self.down.size}"

    def review(self, look: Look) -> Review:
        """A group that could not be brought back is not taken down."""
        if not (self.first and self.down and self.down.size):
            return Review()
        empty = msgspec.structs.replace(look.group(self.group).group, target=0)
        provider: Resizes = able(look.resolver, empty, Resizes, "grow groups again")
        blockers = provider.resize(empty, self.down.size, self.down.zones).blockers
        return Review(tuple(f"Turnup could not follow: {blocker}" for blocker in blockers))

    def run(self, work: Work) -> None:
        down = self.down
        if down and down.left_at is not None:  # what we see, which is more if it grew during the drain
            down = msgspec.structs.replace(down, left_at=work.view(self.group).group.target)
        work.store.update(lambda state: self._with(state, down))

    def undo(self, work: Work) -> None:
        view = work.find(self.group) if self.first else None
        if view and self.down and view.group.target == self.down.size:
            work.store.update(lambda state: self._with(state, None))

    def _with(self, state: State, down: Down | None) -> Json:
        return {"down": state.down | {self.group: down} if down else without(state.down, self.group)}


def turndown(look: Look, groups: Sequence[str]) -> Draft:
    views = list({view.group.id: view for view in map(look.group, groups)}.values())
    pausing = pause_steps(look, views)
    paused = paused_by(pausing)
    saving: list[Step] = []
    removing: list[Step] = []
    notes = []
    for view in views:
        require_settled(view)
        group, earlier = view.group, look.state.down.get(view.group.id)
        victims = choose(look, view, len(view.members))
        left = len(living(view)) - len(victims)
        notes += [f"{m.name} stays: it {why}." for m in living(view) if (why := spared(look, view, m))]
        steps = shrink(view, victims, left)
        if earlier:
            notes.append(f"{group.name} is already turned down. Its saved size stays {earlier.size}.")
            if not steps and group.id not in paused:
                continue
        now = Down(
            name=group.name,
            place=(group.provider, group.place),
            size=group.target or 0,
            zones=group.zones,
            resume=False,
        )
        down = msgspec.structs.replace(
            earlier or now, resume=(earlier or now).resume or group.id in paused, left_at=None
        )
        saving.append(Remember(group=group.id, name=group.name, down=down, first=not earlier))
        finished = msgspec.structs.replace(down, left_at=left)
        removing += [*steps, Remember(group=group.id, name=group.name, down=finished)]
    # Sizes are saved last of the two, and so are dropped first when a turndown that did nothing is undone.
    return Draft(stages=[pausing, saving, removing], notes=notes, allow=("no-room",))


def turnup(look: Look, groups: Sequence[str]) -> Draft:
    """With no groups named, all that are turned down."""
    saved = look.state.down
    named = {view.group.id: view.group.name for view in map(look.group, groups)}
    notes = [f"{name} is not turned down." for group, name in named.items() if group not in saved]
    views = {group: look.find(group) for group in saved if group in named or not named}
    found = [view for view in views.values() if view]
    if unseen := some(saved[group].name for group, view in views.items() if not view):
        problem = f"These credentials show no group {unseen}, so its saved size is kept"
        advice = "They may be another account's. If it was deleted, `abandon` with its name forgets it."
        if not found:
            raise Refused(problem, advice)
        notes.append(f"{problem}. {advice}")
    # The morning's turnup must not wait for someone to give up last night's turndown.
    stuck = [
        run for run in look.state.open if run.request.runbook == "turndown" and run.before.keys() & views
    ]
    resuming = {view.group.id: view.group.name for view in found if saved[view.group.id].resume}
    stages: list[Sequence[Step]] = [
        [Abandon.of(run) for run in stuck],
        [step for view in found for step in _grow_back(view, saved[view.group.id], notes)],
        resume_steps(look.state, resuming, always=True),
        [Remember(group=view.group.id, name=view.group.name, down=None) for view in found],
    ]
    return Draft(stages=stages, notes=notes if saved or named else ["No group is turned down."])


def _grow_back(view: GroupView, down: Down, notes: list[str]) -> list[Step]:
    group, name, target = view.group.id, view.group.name, view.group.target or 0
    if down.left_at not in (None, target):
        notes.append(f"Someone else has set {name} to {target}, so it is not put back to {down.size}.")
    elif down.size > target or down.left_at is None:
        changing = Remember(group=group, name=name, down=msgspec.structs.replace(down, left_at=None))
        idle = idle_instances(view)
        return [
            changing,
            Resize(group=group, name=name, start=None, size=down.size, zones=down.zones, idle=idle),
        ]
    return []


def abandon(look: Look, group: str | None) -> Draft:
    """Give up unfinished runs, or what a turndown saved for a group that no longer exists."""
    state = look.state
    names = {g: then.name for run in state.open for g, then in run.before.items()}
    names |= {g: down.name for g, down in state.down.items()}
    # By the stored names first, so that this works even when the cloud cannot be read.
    wanted = {g for g, name in names.items() if group in (g, name)}
    if group and not wanted:
        wanted = {look.membership.group(group).group.id}
    steps: list[Step] = [Abandon.of(run) for run in state.open if not group or wanted & run.before.keys()]
    if not steps and (lost := {g: names[g] for g in wanted if g in state.down and not look.find(g)}):
        steps = [
            *(Remember(name=name, group=g, down=None) for g, name in lost.items()),
            *resume_steps(state, lost),
        ]
    return Draft(stages=[steps], notes=[] if steps else ["No run is unfinished."])
