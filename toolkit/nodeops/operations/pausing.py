"""Take groups from the autoscaler, and give them back.

Where a provider stores bounds, one group can be paused. Where they live only in the autoscaler's flags,
the one way is to stop its Deployment, which stays stopped for as long as any group needs that.
"""

from collections.abc import Sequence

import msgspec

from nodeops.autoscaler.reading import DEPLOYMENTS
from nodeops.errors import Failed, Refused
from nodeops.kube.client import Kube
from nodeops.kube.objects import Json
from nodeops.kube.resources import PODS, UNFINISHED, Right
from nodeops.membership.records import GroupView
from nodeops.operations.look import Look, able
from nodeops.operations.plan import Draft
from nodeops.operations.state import State, Stopped, persist
from nodeops.operations.step import Review, Step, Work
from nodeops.providers.base import OwnsBounds, Write
from nodeops.text import some

STOP_SECONDS = 180.0


def deployment_rights(namespace: str | None = None, name: str | None = None) -> tuple[Right, ...]:
    scale = DEPLOYMENTS.rights("patch", namespace, name, sub="scale")
    return (*DEPLOYMENTS.rights("get", namespace, name), *scale)


def _owner(look: Look, view: GroupView) -> OwnsBounds:
    provider: OwnsBounds = able(look.resolver, view.group, OwnsBounds, "pause a single group")
    return provider


class Pause(Step, frozen=True, kw_only=True):
    bounds: tuple[int | None, int | None]  # as the plan found them

    def __str__(self) -> str:
        return f"Save the autoscaling settings of {self.name}, and turn its autoscaling off"

    def review(self, look: Look) -> Review:
        view = look.group(self.group)
        if not view.group.autoscaled:
            return Review()
        write = _owner(look, view).pause(view.group)
        paused = msgspec.structs.replace(view.group, autoscaled=False, min=None, max=None)
        return Review.of(write, Review(_owner(look, view).resume(paused, write.saved or {}).blockers))

    def run(self, work: Work) -> None:
        seen: set[tuple[int | None, int | None]] = set()

        def prepare() -> Write | None:
            view = work.view(self.group)
            if not view.group.autoscaled:
                return None
            write = _owner(work.look, view).pause(view.group)
            # After a pause that was cut short or not answered, what is left is no longer the whole setting.
            bounds = (view.group.min, view.group.max)
            first = work.store.read().paused.get(self.group) if work.resumed or bounds in seen else None
            seen.add(bounds)
            work.store.update(
                lambda state: {"paused": state.paused | {self.group: first or write.saved or {}}}
            )
            return write

        work.converge(prepare)

    def undo(self, work: Work) -> None:
        state = work.store.read()
        if self.group not in state.down:
            view, saved = work.find(self.group), state.paused.get(self.group)
            if view and saved and (view.group.min, view.group.max) == self.bounds:
                # It only looks untouched if a controller has yet to act on our pause.
                unsent = [_owner(work.look, view).resume(view.group, saved)]
                work.converge(lambda: unsent.pop() if unsent else None)
            Resume(group=self.group, name=self.name).run(work)


class Resume(Step, frozen=True, kw_only=True):
    def __str__(self) -> str:
        return f"Restore the saved autoscaling settings of {self.name}"

    def review(self, look: Look) -> Review:
        if (saved := look.state.paused.get(self.group)) is None:
            return Review()
        if not (view := look.find(self.group)):
            return Review(notes=(f"{self.name} cannot be seen with these credentials, so it stays paused.",))
        if view.group.autoscaled:
            return Review(
                notes=(f"{self.name} is autoscaled again already, and keeps the bounds it has now.",)
            )
        return Review.of(_owner(look, view).resume(view.group, saved))

    def run(self, work: Work) -> None:
        saved = work.store.read().paused.get(self.group)

        def prepare() -> Write | None:
            view = work.find(self.group)
            if saved is None or not view or view.group.autoscaled:
                return None
            return _owner(work.look, view).resume(view.group, saved)

        work.converge(prepare)
        if work.look.find(self.group):
            work.store.update(lambda state: {"paused": without(state.paused, self.group)})


class Stop(Step, frozen=True, kw_only=True):
    deployment: Stopped

    def __str__(self) -> str:
        return f"Stop the autoscaler (Deployment {self.deployment.namespace}/{self.deployment.name})"

    def review(self, look: Look) -> Review:
        notes = ["Its bounds live only in the autoscaler's flags, so this stops autoscaling for EVERY group."]
        if look.autoscaler.installation and (managers := look.autoscaler.installation.managers):
            notes.append(f"The autoscaler is managed by {some(managers)}, which may start it again.")
        rights = deployment_rights(self.deployment.namespace, self.deployment.name)
        return Review(
            look.kube.denied((*rights, *PODS.rights("list", self.deployment.namespace))), tuple(notes)
        )

    def run(self, work: Work) -> None:
        def hold(state: State) -> Json:
            saved = state.stopped or self.deployment
            groups = tuple(dict.fromkeys((*saved.groups, *self.deployment.groups)))
            return {"stopped": msgspec.structs.replace(saved, groups=groups)}

        work.store.update(hold)
        kube, target = work.look.kube, self.deployment
        persist(lambda: _set_replicas(kube, target, 0))
        if not (found := kube.get(DEPLOYMENTS, target.name, target.namespace)):
            raise Failed(f"Deployment {target.namespace}/{target.name} is gone")
        if labels := ",".join(f"{key}={value}" for key, value in found.spec.selector.match_labels.items()):
            kube.transport.clock.wait_for(
                lambda: not kube.list(PODS, target.namespace, labels, UNFINISHED),
                "the autoscaler's pod to stop",
                STOP_SECONDS,
            )

    def undo(self, work: Work) -> None:
        down = work.store.read().down
        Start(groups=tuple(group for group in self.deployment.groups if group not in down)).run(work)


class Start(Step, frozen=True, kw_only=True):
    groups: tuple[str, ...]

    def __str__(self) -> str:
        return "Start the autoscaler again, unless another group still needs it stopped"

    def review(self, look: Look) -> Review:
        if not (stopped := look.state.stopped):
            return Review()
        if others := [group for group in stopped.groups if group not in self.groups]:
            names = (view.group.name if (view := look.find(group)) else group for group in others)
            return Review(
                notes=(f"The autoscaler stays stopped, for every group, because of {some(names)}.",)
            )
        return Review(look.kube.denied(deployment_rights(stopped.namespace, stopped.name)))

    def run(self, work: Work) -> None:
        if not (stopped := work.store.read().stopped):
            return
        others = tuple(g for g in stopped.groups if g not in self.groups and work.look.find(g))
        if not others and not persist(lambda: _set_replicas(work.look.kube, stopped, stopped.replicas)):
            work.note("The autoscaler's Deployment is no longer as we left it, so it was left alone.")
        work.store.update(
            lambda _: {"stopped": msgspec.structs.replace(stopped, groups=others) if others else None}
        )


def _set_replicas(kube: Kube, target: Stopped, replicas: int) -> bool:
    """False if it is gone, or if it should be started and someone else has given it another size."""
    found = kube.get(DEPLOYMENTS, target.name, target.namespace)
    if found and found.spec.replicas != replicas:
        if replicas and found.spec.replicas:
            return False
        kube.scale(DEPLOYMENTS, target.name, target.namespace, replicas, found.metadata.resource_version)
    return found is not None


def without(saved: dict[str, object] | Json, key: str) -> Json:
    return {other: value for other, value in saved.items() if other != key}


def is_paused(state: State, group_id: str) -> bool:
    return group_id in state.paused or (state.stopped is not None and group_id in state.stopped.groups)


def pause_steps(look: Look, views: Sequence[GroupView]) -> list[Step]:
    """What it takes for the autoscaler to leave these groups alone. Nothing, if it already does."""
    steps: list[Step] = []
    by_flags = []
    for view in views:
        if not isinstance(look.resolver.provider(view.group), OwnsBounds):
            by_flags.append(view.group)
        elif view.group.autoscaled:
            steps.append(
                Pause(group=view.group.id, name=view.group.name, bounds=(view.group.min, view.group.max))
            )
    if not by_flags:
        return steps
    look.require_autoscaler()
    found = look.autoscaler.installation
    ids = tuple(
        g.id for g in by_flags if not is_paused(look.state, g.id)
    )  # so that an undo releases no others
    if not found and any(group.autoscaled for group in by_flags):
        problem = "The autoscaler reports on this cluster, but we cannot find its Deployment to stop it"
        raise Refused(problem, "Stop it where it runs. If it is gone, delete its status ConfigMap.")
    if found and (found.replicas or (look.state.stopped and ids)):
        steps.append(Stop(deployment=Stopped(found.namespace, found.name, found.replicas, ids)))
    return steps


def paused_by(steps: Sequence[Step]) -> set[str]:
    return {g for step in steps for g in (step.deployment.groups if isinstance(step, Stop) else [step.group])}


def resume_steps(state: State, groups: dict[str, str], always: bool = False) -> list[Step]:
    """For those of the groups that are paused. `groups` gives the name of each ID."""
    steps: list[Step] = [Resume(group=g, name=groups[g], always=always) for g in groups if g in state.paused]
    if held := tuple(group for group in groups if state.stopped and group in state.stopped.groups):
        steps.append(Start(groups=held, always=always))
    return steps


def pause(look: Look, groups: Sequence[str]) -> Draft:
    views = [look.group(name) for name in groups]
    steps = pause_steps(look, views)
    return Draft(
        stages=[steps], notes=[] if steps else [f"The autoscaler already leaves {some(groups)} alone."]
    )


def resume(look: Look, groups: Sequence[str]) -> Draft:
    """With no groups named, all that were paused."""
    state = look.state
    named = {view.group.id: view.group.name for view in map(look.group, groups)}
    if down := [name for group, name in named.items() if group in state.down and is_paused(state, group)]:
        raise Refused(
            f"{some(down)} is turned down", "`turnup` restores its size and its autoscaling together."
        )
    if not named:  # from the state, since a group that has been deleted may still hold the autoscaler stopped
        held = (*state.paused, *(state.stopped.groups if state.stopped else ()))
        named = {g: view.group.name if (view := look.find(g)) else g for g in held if g not in state.down}
    steps = resume_steps(state, named)
    return Draft(
        stages=[steps], notes=[] if steps else ["There is nothing that nodeops has paused to resume."]
    )
