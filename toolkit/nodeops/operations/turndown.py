"""Take groups to zero, and later back to exactly what they were, from any machine."""

from collections.abc import Sequence

import msgspec

from nodeops.kube.objects import Json
from nodeops.operations.look import Look, able, living
from nodeops.operations.pausing import Stop, is_paused, pause_steps, resume_steps, without
from nodeops.operations.plan import Draft
from nodeops.operations.resizing import Resize, idle_instances
from nodeops.operations.scaling import require_settled, shrink
from nodeops.operations.state import Down, State
from nodeops.operations.step import Review, Step, Work
from nodeops.operations.victims import choose, spared
from nodeops.providers.base import Resizes


class Remember(Step, frozen=True, kw_only=True):
    """Store what turnup needs for a group, or with None drop it."""

    down: Down | None
    first: bool = False  # there was nothing stored before

    def __str__(self) -> str:
        if not self.down:
            return f"Drop the saved size of {self.name}"
        if self.first:
            return f"Save the size of {self.name}, {self.down.size}, in the cluster"
        state = "is changing" if self.down.left_at is None else f"was left at {self.down.left_at}"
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
        work.store.update(lambda state: self._with(state, self.down))

    def undo(self, work: Work) -> None:
        view = work.find(self.group)
        if self.first and self.down and (not view or view.group.target == self.down.size):
            work.store.update(lambda state: self._with(state, None))

    def _with(self, state: State, down: Down | None) -> Json:
        return {"down": state.down | {self.group: down} if down else without(state.down, self.group)}


def turndown(look: Look, groups: Sequence[str]) -> Draft:
    views = list({view.group.id: view for view in map(look.group, groups)}.values())
    pausing = pause_steps(look, views)
    paused = {
        g for step in pausing for g in (step.deployment.groups if isinstance(step, Stop) else [step.group])
    }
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
        down = earlier or Down(name=group.name, size=group.target or 0, zones=group.zones, resume=False)
        resume = down.resume or (group.id in paused and not is_paused(look.state, group.id))
        down = msgspec.structs.replace(down, resume=resume, left_at=None)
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
    growing: list[Step] = []
    dropping: list[Step] = []
    resuming = {}
    for group_id, down in saved.items():
        if named and group_id not in named:
            continue
        view, name = look.find(group_id), down.name
        if not view:
            notes.append(f"{name} no longer exists.")
        elif down.left_at not in (None, view.group.target):
            notes.append(
                f"Someone else has set {name} to {view.group.target}, so it is not put back to {down.size}."
            )
        elif down.size > (view.group.target or 0) or down.left_at is None:
            changing = msgspec.structs.replace(down, left_at=None)
            growing.append(Remember(group=group_id, name=name, down=changing))
            growing.append(
                Resize(
                    group=group_id,
                    name=name,
                    start=None,
                    size=down.size,
                    zones=down.zones,
                    idle=idle_instances(view),
                )
            )
        if down.resume:
            resuming[group_id] = name
        dropping.append(Remember(group=group_id, name=name, down=None))
    if not saved and not named:
        notes.append("No group is turned down.")
    return Draft(stages=[growing, resume_steps(look, resuming, always=True), dropping], notes=notes)
