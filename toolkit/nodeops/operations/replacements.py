"""Wait until each workload that a drain disturbed is as healthy as it was."""

from collections.abc import Sequence

from nodeops.errors import TimedOut, ignoring
from nodeops.kube.client import Kube
from nodeops.kube.objects import Fields, Object
from nodeops.kube.resources import PODS, Resource
from nodeops.operations.risks import health
from nodeops.operations.state import Workload
from nodeops.operations.step import Work
from nodeops.text import some
from nodeops.waiting import each

SETTLE_SECONDS = 15.0  # by then a controller has made the replacements that it is going to make


class Replicas(Fields, frozen=True):
    replicas: int = 1


class Controller(Object, frozen=True):
    spec: Replicas = Replicas()


CONTROLLERS = {
    kind: Resource("apps/v1", f"{kind.lower()}s", Controller) for kind in ("ReplicaSet", "StatefulSet")
}
RIGHTS = tuple(right for resource in CONTROLLERS.values() for right in resource.rights("get"))  # not required


def await_replacements(work: Work, workloads: Sequence[Workload], timeout: float, node: str | None) -> None:
    kube = work.look.kube
    for poll, gone in enumerate(kube.transport.clock.polls(timeout)):
        settled = gone >= SETTLE_SECONDS
        whole = each(lambda workload: _whole(work, workload, settled), workloads)  # noqa: B023
        workloads = [workload for workload, recovered in zip(workloads, whole, strict=True) if not recovered]
        if not workloads:
            return
        if poll == 0:
            work.tell("waiting for the replacements to be Ready", node)
    problem = f"The pods that replace those of {some(map(str, workloads))} are not Ready"
    raise TimedOut(problem, "`nodeops why`, or that controller's events, may say why.")


def _whole(work: Work, workload: Workload, settled: bool) -> bool:
    kube = work.look.kube
    ready, unready = health(workload.uid, kube.list(PODS, workload.namespace, workload.selector or None))
    if ready >= workload.ready or unready > workload.unready:
        return ready >= workload.ready
    # Pods are missing. Either it has been scaled down or rolled meanwhile, or they cannot be created.
    if (wanted := _wanted(kube, workload)) is not None:
        return ready + unready >= wanted
    if settled:
        work.note(
            f"{workload} has {ready} Ready pods and had {workload.ready}. We cannot see how many it wants."
        )
    return settled


def _wanted(kube: Kube, workload: Workload) -> int | None:
    if resource := CONTROLLERS.get(workload.kind):
        with ignoring(403):
            found = kube.get(resource, workload.name, workload.namespace)
            return found.spec.replicas if found and found.metadata.uid == workload.uid else 0
    return None
