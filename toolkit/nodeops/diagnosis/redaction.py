"""Replacing names and IDs before a report is shared. Each name gets one stand-in, the same everywhere.

Log text names things in ways that no table foresees, so quoted text is treated the other way round: a word
with the shape of a name is replaced unless it is one of the autoscaler's own.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from nodeops.autoscaler.evidence.table import CAUSES, MESSAGES
from nodeops.diagnosis.history import History, workload
from nodeops.diagnosis.kinds import NEXT_STEPS
from nodeops.diagnosis.report import Postmortem

_WORD = r"\w(?:[\w.@-]*\w)?"
# Places where even a plain word is a name.
_NAMING = (
    r"\b[a-z][a-z0-9]*://[^\s\"',)\]]*[\w/]",
    r"\barn:[^\s\"',)]*\w",
    r"/subscriptions/[^\s\"',)]*\w|\bprojects/[^\s\"',)]*\w",
    r"(?<=system:serviceaccount:)[\w:.-]+",
    r"(?<=Namespace:\")[^\"]+|(?<=Name:\")[^\"]+|(?<=namespace \")[^\"]+|(?<=User \")(?!system:)[^\"]+",
    r"(?<=taint \{)[^}]+|(?<=project ')[^']+|(?<=client ')[^']+|\S+(?= became leader)",
    r"\b(?:[0-9a-f]{1,4}:){3,7}[0-9a-f]{1,4}\b|\b(?:[0-9a-f]{1,4}:)+:[0-9a-f:]*[0-9a-f]",
)
_TOKEN = re.compile(
    "|".join(f"(?P<place{n}>{place})" for n, place in enumerate(_NAMING)) + rf"|{_WORD}(?:/{_WORD})*"
)
_SHAPE = re.compile(r"[-./@]|\d.*[a-z]|[a-z].*\d|\d{7}|[a-z]_[a-z]", re.IGNORECASE)
_HARMLESS = re.compile(
    r"[IWEF]\d{4}|\w+\.go|v?\d+\.\d+(\.\d+)?|(\d+(\.\d+)?(h|m|s|ms|µs|ns|[KMGT]i))+|\d{4}-\d\d-\d\d(T\d\d)?"
    r"|[\d.]+Z?(?<!\d{7})(?<!\d\.\d\.\d)|\d+-|\d+/\d+|(no\.)?scale\.(up|down)\.[a-z.]+|v1(\.\w+)?|cluster_autoscaler_\w+"
)
_ADDRESS = re.compile(r"\d+\.\d+\.\d+\.\d+|\d{7,}")
_OWN = " ".join(text for table in (MESSAGES, CAUSES) for rows in table.values() for text in rows)
_VOCABULARY = frozenset(
    re.findall(rf"{_WORD}(?:/{_WORD})*", f"{_OWN} {' '.join([*NEXT_STEPS, *NEXT_STEPS.values()])}".lower())
) | {
    *(
        "kube-system",
        "cluster-autoscaler",
        "cluster-autoscaler-status",
        "exoscale-provider",
        "affinity/selector",
    ),
    *("non-daemonset", "non-mirrored", "non-pdb-assigned", "node-to-group", "clean-up", "cluster-wide"),
    *("anti-affinity", "tobedeleted/unschedulable", "autoscaler.log", "events.json", "events.txt"),
    *("status.yaml", "metrics.txt", "nodes.json", "pods.json", "pdbs.json"),
}
_PLAIN_FILES = ("pasted", "stdin")


def redacted(report: Postmortem, history: History) -> Postmortem:
    sorts = {name: sort for m in history.messages for sort, name in _names(m.group, m.node, m.pod) if name}
    for stream in report.streams:
        sorts |= {stream.name: "pod"} if stream.name else {}
    for found in report.findings:
        if found.subject and found.kind != "rbac-forbidden":
            sorts.setdefault(found.subject, "name")
    stand_ins: dict[str, str] = {}
    counts: Counter[str] = Counter()

    def stand_in(name: str, sort: str) -> str:
        if name not in stand_ins:
            counts[sort] += 1
            stand_ins[name] = f"{sort}-{counts[sort]}"
        return stand_ins[name]

    def replace(match: re.Match[str]) -> str:
        word = match[0]
        if word in ("kube-system", "cluster-autoscaler", "cluster-autoscaler-status", *_PLAIN_FILES):
            return word
        bare = word.rpartition("/")[2]
        if sorts.get(bare) == "pod":  # with or without its namespace, it is one pod
            return stand_in(bare, "pod")
        if word in sorts or match.lastgroup or _is_name(word):
            return stand_in(word, sorts.get(word, "name"))
        return word

    data = _each_text(report.to_json(), lambda text: _TOKEN.sub(replace, text))
    return msgspec.convert(data, Postmortem)


def _names(group: str | None, node: str | None, pod: str | None) -> list[tuple[str, str | None]]:
    space, _, name = (pod or "").rpartition("/")
    return [
        ("namespace", space),
        ("workload", workload(pod)),
        ("pod", name),
        ("node", node),
        ("group", group),
    ]


def _is_name(word: str) -> bool:
    if word.lower() in _VOCABULARY or not _SHAPE.search(word):
        return False
    return bool(_ADDRESS.fullmatch(word)) or not _HARMLESS.fullmatch(word)


def _each_text(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """Change the text that came from the evidence. Times, kinds and advice are ours."""
    if isinstance(value, dict):
        return {name: _each_text(item, change, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(item, change, key) for item in value]
    quoted = ("headline", "subject", "summary", "text", "file", "name", "source", "reason", "assumptions")
    return change(value) if isinstance(value, str) and key in quoted else value
