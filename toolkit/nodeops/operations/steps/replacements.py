"""Waits until the pods that replace the evicted ones are Ready.

Each workload is measured just before its pods are evicted from a node, and again as it is afterwards. So a
workload that has grown, shrunk or was already unwell is judged by what it wants now.
"""

from collections.abc import Sequence

from nodeops.errors import TimedOut, ignoring
from nodeops.kube.client import Kube
from nodeops.kube.objects import Fields, Object, Pod
from nodeops.kube.resources import PODS, Resource
from nodeops.operations.engine.context import StepContext
from nodeops.operations.engine.hazards import to_evict, unschedulable
from nodeops.operations.engine.stored_state import Workload, short_id
from nodeops.text import some
from nodeops.waiting import each

SETTLE_SECONDS = 15.0  # By then a controller has made the replacements that it is going to make.
# Labels that come from a template. Others, such as a database's `role`, can differ between siblings.
_SHARED_LABELS = (
    "pod-template-hash",
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app",
    "k8s-app",
)


class Replicas(Fields, frozen=True):
    replicas: int = 1


class Controller(Object, frozen=True):
    spec: Replicas = Replicas()


CONTROLLERS = {
    kind: Resource("apps/v1", f"{kind.lower()}s", Controller) for kind in ("ReplicaSet", "StatefulSet")
}
RIGHTS = tuple(right for resource in CONTROLLERS.values() for right in resource.rights("get"))  # Optional.


def measure(kube: Kube, pod: Pod) -> Workload:
    """How healthy the workload of this pod is now."""
    assert pod.controller
    owner, namespace = pod.controller, pod.metadata.namespace
    selector = ",".join(
        f"{key}={value}" for key, value in pod.metadata.labels.items() if key in _SHARED_LABELS
    )
    unmeasured = Workload(namespace, owner.uid, owner.kind, owner.name, selector, 0, 0)
    wanted, pods = _wanted(kube, unmeasured), _pods_of(kube, unmeasured)
    starting = tuple(short_id(one.metadata.uid) for one in pods if not one.ready)
    ready = len(pods) - len(starting)
    unready = max(wanted or 0, len(pods)) - ready
    return Workload(namespace, owner.uid, owner.kind, owner.name, selector, ready, unready, starting)


def remember(context: StepContext, workloads: Sequence[Workload]) -> None:
    """Store these before their pods are evicted, so that whoever resumes the run waits for them too."""
    context.store.update_run(
        context.run_id, lambda run: {"workloads": tuple(dict.fromkeys((*run.workloads, *workloads)))}
    )


def await_replacements(
    context: StepContext, workloads: Sequence[Workload], timeout: float, node: str | None
) -> None:
    if not (waiting := list(workloads)):
        return
    for poll, gone in enumerate(context.clock.polls(timeout)):
        waiting = _not_recovered(context, waiting, settled=gone >= SETTLE_SECONDS)
        if not waiting:
            context.store.update_run(
                context.run_id,
                lambda run: {"workloads": tuple(w for w in run.workloads if w not in workloads)},
            )
            return
        if poll == 0:
            context.tell("waiting for the replacements to be Ready", node)
    problem = f"The pods that replace those of {some(dict.fromkeys(map(str, waiting)))} are not Ready"
    raise TimedOut(problem, "`nodeops why`, or that controller's events, may say why.")


def _not_recovered(context: StepContext, workloads: list[Workload], settled: bool) -> list[Workload]:
    recovered = each(lambda workload: _has_recovered(context, workload, settled), workloads)
    return [workload for workload, healthy in zip(workloads, recovered, strict=True) if not healthy]


def _has_recovered(context: StepContext, then: Workload, settled: bool) -> bool:
    pods = _pods_of(context.kube, then)
    if context.options.allows("no-room") and any(map(unschedulable, pods)):
        return True
    ready, wanted = [pod for pod in pods if pod.ready], _wanted(context.kube, then)
    # If we cannot see how many it wants, a missing pod is awaited only until its controller has had time.
    guessed = len(pods) if settled else then.ready + then.unready
    size = max(len(pods), guessed) if wanted is None else wanted
    # Pods that were starting anyway are no replacements, so their becoming Ready must not count.
    started = sum(short_id(pod.metadata.uid) in then.starting for pod in ready)
    needed = max(size - (then.unready - started), min(size, then.ready))
    if wanted is None and needed <= len(ready) < then.ready:
        context.note(
            f"{then} has {len(ready)} Ready pods and had {then.ready}. We cannot see how many it wants."
        )
    return len(ready) >= needed


def _pods_of(kube: Kube, workload: Workload) -> list[Pod]:
    listed = kube.list(PODS, workload.namespace, workload.selector or None)
    return [pod for pod in to_evict(listed) if pod.controller and pod.controller.uid == workload.uid]


def _wanted(kube: Kube, workload: Workload) -> int | None:
    if resource := CONTROLLERS.get(workload.kind):
        with ignoring(403):
            found = kube.get(resource, workload.name, workload.namespace)
            return found.spec.replicas if found and found.metadata.uid == workload.uid else 0
    return None
