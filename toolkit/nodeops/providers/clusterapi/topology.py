"""Editing a Cluster's topology, which undoes any change made directly to the groups that it owns.

A merge patch would replace the whole list of groups, so these are JSON patches on one entry. v1beta2 rejects
an empty list or object, so whatever becomes empty is removed.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from nodeops.errors import ApiError
from nodeops.kube.client import Kube
from nodeops.kube.objects import Json
from nodeops.kube.resources import Resource, Right
from nodeops.providers.base import Stale
from nodeops.providers.clusterapi.objects import DEPLOYMENT, Api, Cluster, Entry

WORKERS = "/spec/topology/workers"


@dataclass(frozen=True)
class Slot:
    """One entry of one Cluster, as it was read. Each write is conditional on that reading."""

    kube: Kube
    api: Api
    cluster: Cluster
    kind: str
    entry: Entry

    @property
    def rights(self) -> tuple[Right, ...]:
        return self.api.clusters.rights("patch", self.cluster.metadata.namespace, self.cluster.name)

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.cluster.spec.topology.workers.of(self.kind)

    @property
    def _field(self) -> str:
        return "machineDeployments" if self.kind == DEPLOYMENT else "machinePools"

    @property
    def _path(self) -> str:
        return f"{WORKERS}/{self._field}/{self.entries.index(self.entry)}"

    def set_replicas(self, size: int) -> None:
        self._send([{"op": "replace", "path": f"{self._path}/replicas", "value": size}])

    def edit(
        self, annotations: Mapping[str, str | None], labels: Mapping[str, str | None], release: bool = False
    ) -> None:
        """Change its metadata. `release` gives up `replicas` in the same write, as the webhook demands."""
        marks = self.entry.marks
        metadata = pruned(
            {"annotations": {**marks.annotations, **annotations}, "labels": {**marks.labels, **labels}}
        )
        steps: list[Json] = [{"op": "remove", "path": f"{self._path}/replicas"}] if release else []
        if metadata:
            steps.append({"op": "add", "path": f"{self._path}/metadata", "value": metadata})
        elif self.entry.metadata is not None:
            steps.append({"op": "remove", "path": f"{self._path}/metadata"})
        self._send(steps)

    def copy(self, name: str, changes: Json) -> None:
        """Append an entry with this one's class, variables and so on."""
        meta = self.cluster.metadata
        whole = self.kube.get(Resource(self.api.version, "clusters", dict), meta.name, meta.namespace) or {}
        entries = whole.get("spec", {}).get("topology", {}).get("workers", {}).get(self._field, ())
        if not (model := next((one for one in entries if one["name"] == self.entry.name), None)):
            raise Stale(f"{self.entry.name} has left the topology of Cluster {self.cluster.key}")
        entry = {k: v for k, v in model.items() if k not in ("replicas", "metadata")} | pruned(changes)
        self._send([{"op": "add", "path": f"{WORKERS}/{self._field}/-", "value": entry | {"name": name}}])

    def remove(self) -> None:
        workers = self.cluster.spec.topology.workers
        if len(self.entries) > 1:
            path = self._path
        else:
            path = (
                f"{WORKERS}/{self._field}"
                if workers.machine_deployments and workers.machine_pools
                else WORKERS
            )
        self._send([{"op": "remove", "path": path}])

    def class_annotations(self) -> Mapping[str, str]:
        """What the entry inherits from its ClusterClass."""
        topology = self.cluster.spec.topology
        namespace = (
            topology.class_ref.namespace or topology.class_namespace or self.cluster.metadata.namespace
        )
        found = self.kube.get(self.api.classes, topology.class_ref.name or topology.class_, namespace)
        classes = found.spec.workers.of(self.kind) if found else ()
        return next((one.marks.annotations for one in classes if one.class_ == self.entry.class_), {})

    def _send(self, steps: list[Json]) -> None:
        meta = self.cluster.metadata
        guards = [
            {"op": "test", "path": f"{self._path}/name", "value": self.entry.name},
            {"op": "replace", "path": "/metadata/resourceVersion", "value": meta.resource_version},
        ]
        try:
            self.kube.patch(self.api.clusters, meta.name, [*guards, *steps], meta.namespace)
        except ApiError as error:
            # A patch that no longer fits is rejected before its version is looked at.
            now = self.kube.get(self.api.clusters, meta.name, meta.namespace) if error.status == 422 else None
            if now and now.metadata.resource_version != meta.resource_version:
                raise ApiError(f"Cluster {self.cluster.key} changed meanwhile", status=409) from None
            raise


def pruned(fields: Json) -> Json:
    """Without None and empty objects, at any depth."""
    inner = {key: pruned(value) if isinstance(value, dict) else value for key, value in fields.items()}
    return {key: value for key, value in inner.items() if value is not None and value != {}}
