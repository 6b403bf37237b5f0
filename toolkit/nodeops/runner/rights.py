"""The least Kubernetes rights that a runbook needs, as RBAC objects.

The rights themselves are the constants that stand beside the code that uses them. A runbook says which
apply under `nodeops.needs` in its metadata: the words below, and the methods of providers' capabilities.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from nodeops.autoscaler import reading as autoscaler
from nodeops.capture import reading as snapshot
from nodeops.kube.objects import Json
from nodeops.kube.read_layout import LAYOUT_RIGHTS
from nodeops.kube.resources import NODES, PODS, Right
from nodeops.operations.engine import controllers, cordons, jobs, preflight, propose, stored_state
from nodeops.operations.steps import autoscaling, drill_checks, drill_load, group
from nodeops.providers.registry import MODULES

RBAC = "rbac.authorization.k8s.io"


def needed(
    needs: Collection[str], providers: Collection[str], values: Mapping[str, Any], deployment: tuple[str, str]
) -> set[Right]:
    """`values` are the run's parameters, and `deployment` is the autoscaler's namespace and name."""
    claims = (right for right in stored_state.RIGHTS if right.verb == "get")
    # A provider that stores no bounds has no `pause`, and pausing then stops the autoscaler.
    by_flags = not providers or any("pause" not in MODULES[name].RIGHTS for name in providers)
    stopping = autoscaling.deployment_rights(*deployment) * by_flags
    may_delete = any(word.partition(":")[0] == "budgets" for word in values.get("allow", ()))
    forced = preflight.BREAK_BUDGET_RIGHTS if may_delete else ()
    own = {
        "read": (*NODES.rights("list watch"), *autoscaler.RIGHTS, *claims),
        "snapshot": snapshot.RIGHTS,
        "change": (*preflight.CHANGE_RIGHTS, *propose.NAME_RIGHTS),
        "remove": (*preflight.DRAIN_RIGHTS, *jobs.RIGHTS, *LAYOUT_RIGHTS, *controllers.RIGHTS, *forced),
        "uncordon": cordons.RIGHTS,
        "label": group.LABEL_RIGHTS,
        "pause": (*stopping, *PODS.rights("list", deployment[0]) * by_flags),
        "resume": stopping,
        "load": (*drill_load.rights(values.get("namespace")), *drill_checks.RIGHTS),
    }
    tables: list[Mapping[str, Iterable[Right]]] = [own, *(MODULES[name].RIGHTS for name in providers)]
    return {right for table in tables for need in needs for right in table.get(need, ())}


def granting(rights: Collection[Right], namespace: str, account: str, labels: Json) -> list[Json]:
    """A ClusterRole, a Role for each namespace that the rights name, and their bindings to the account."""
    scopes: defaultdict[str, list[Right]] = defaultdict(list)
    for right in rights:
        if not any(other != right and _covers(other, right) for other in rights):
            scopes[right.namespace or ""].append(right)
    name = f"{namespace}:{account}"  # outside its namespace, the account's name alone could be another's
    subject = {"kind": "ServiceAccount", "name": account, "namespace": namespace}
    objects: list[Json] = []
    for scope, within in sorted(scopes.items()):
        kind = "Role" if scope else "ClusterRole"
        metadata = {"name": name, **({"namespace": scope} if scope else {}), "labels": labels}
        head = {"apiVersion": f"{RBAC}/v1", "kind": kind, "metadata": metadata}
        bound = {"roleRef": {"apiGroup": RBAC, "kind": kind, "name": name}, "subjects": [subject]}
        objects += [head | {"rules": _rules(within)}, head | {"kind": f"{kind}Binding"} | bound]
    return objects


def _covers(wide: Right, right: Right) -> bool:
    same = (wide.verb, wide.group, wide.resource) == (right.verb, right.group, right.resource)
    return same and wide.namespace in (None, right.namespace) and wide.name in (None, right.name)


def _rules(rights: Iterable[Right]) -> list[Json]:
    verbs: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for right in rights:
        verbs[right.group, right.resource, right.name or ""].append(right.verb)
    return [
        {"apiGroups": [group], "resources": [resource]}
        | ({"resourceNames": [name]} if name else {})
        | {"verbs": sorted(allowed)}
        for (group, resource, name), allowed in sorted(verbs.items())
    ]
