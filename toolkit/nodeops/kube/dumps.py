"""Objects out of what `kubectl get -o json|yaml` wrote, read through the same allow-list as the API's.

An object says its own kind, or its list does. Only an empty list is told by the name of its file.
"""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import msgspec

from nodeops.kube.decoding import decode_json
from nodeops.kube.objects import Object

MOST_DEPTH = 8  # of lists inside lists

_NAMED = {
    "CSINode": r"csinodes?",
    "CSIDriver": r"csidrivers?",
    "VolumeAttachment": r"(volume)?attachments?",
    "StorageClass": r"storageclass(es)?",
    "PodDisruptionBudget": r"pdbs?|\w*budgets?",
    "PersistentVolume": r"pvs?|(persistent)?volumes?",
    "Event": r"ev|events?",
    "Pod": r"po|pods?",
    "Node": r"nodes?",
}


class _Envelope(msgspec.Struct):
    kind: str = ""
    spec: msgspec.Raw = msgspec.Raw()
    status: msgspec.Raw = msgspec.Raw()
    items: list[msgspec.Raw] | msgspec.UnsetType | None = msgspec.UNSET


_envelope = msgspec.json.Decoder(_Envelope).decode


class Dumps:
    """The objects of some files, each once. Of two copies of an object, the later version is kept."""

    def __init__(self, types: Mapping[str, tuple[type[Object], ...]]) -> None:
        """`types` gives, for each kind that is wanted, the records that its objects are decoded into."""
        self._types = types
        self._found: dict[type[Object], dict[str, Any]] = {}
        self.unread: Counter[tuple[str, str]] = Counter()  # by file and kind
        self.disagree = False  # whether some object came in two versions

    def of(self, record: type[Any]) -> list[Any] | None:
        """None if no file listed that kind, which is not the same as a list with nothing in it."""
        found = self._found.get(record)
        return None if found is None else list(found.values())

    def add_json(self, file: str, text: str | bytes) -> bool:
        """Take in one JSON object without building what is not wanted of it. False if it is not one."""
        try:
            envelope = _envelope(text)
        except (msgspec.DecodeError, UnicodeError):
            return False
        self._add(file, text, envelope, "", 0)
        return True

    def add(self, file: str, document: object) -> None:
        """Take in a parsed document: an object, a list of any kind, or an array of those."""
        for one in document if isinstance(document, list) else [document]:
            try:
                self.add_json(file, msgspec.json.encode(one))
            except TypeError:  # YAML can hold what JSON cannot, and Kubernetes never does
                continue

    def _add(self, file: str, raw: Any, envelope: _Envelope, kind: str, depth: int) -> None:
        kind = envelope.kind or kind
        if envelope.items is msgspec.UNSET:
            # A manifest that lies beside the dumps says what someone wants, and not what the cluster has.
            wished = not depth and envelope.spec and len(envelope.status) <= len("null")
            return None if wished else self._keep(file, raw, kind)
        if depth > MOST_DEPTH:
            raise RecursionError
        listed = kind.removesuffix("List")
        if not envelope.items and not listed:
            listed = _kind_named_by(file)
        for record in self._types.get(listed, ()):
            self._found.setdefault(record, {})
        for item in envelope.items or ():
            try:
                self._add(file, item, _envelope(item), listed, depth + 1)
            except msgspec.ValidationError:
                continue  # not an object of Kubernetes'
        return None

    def _keep(self, file: str, raw: Any, kind: str) -> None:
        for record in self._types.get(kind, ()):
            try:
                item = decode_json(raw, record)
            except msgspec.ValidationError:
                item = None
            if not item or not item.name:
                self.unread[file, kind] += 1
                return
            found = self._found.setdefault(record, {})
            other = found.setdefault(item.key, item)
            if other is not item and _version(other) != _version(item):
                self.disagree = True
                found[item.key] = max(item, other, key=_version)


def _version(item: Object) -> tuple[int, str]:
    return len(item.metadata.resource_version), item.metadata.resource_version


def _kind_named_by(file: str) -> str:
    words = re.findall("[a-z]+", PurePath(file).name.lower())
    named = (kind for kind, name in _NAMED.items() if any(re.fullmatch(name, word) for word in words))
    return next(named, "")
