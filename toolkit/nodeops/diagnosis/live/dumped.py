"""For a postmortem: what the objects in dumps or a capture show. It reads the rest itself."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from nodeops.capture.assembling import assemble, collector, is_capture
from nodeops.diagnosis.live.scene import Scene
from nodeops.diagnosis.live.survey import Survey
from nodeops.errors import InputError
from nodeops.kube.objects import Json
from nodeops.model import Finding


def dumped_findings(objects: Mapping[str, Sequence[Json]]) -> Sequence[Finding]:
    """`objects` are by file name, and each has its `kind`."""
    dumps = collector()
    for file, items in objects.items():
        dumps.add(file, list(items))
    # An empty list leaves no object to pass on, and a capture has every list.
    for kind in (
        ("Node", "Pod", "PodDisruptionBudget", "PersistentVolume", "Event") if is_capture(dumps) else ()
    ):
        dumps.add("", {"kind": f"{kind}List", "items": []})
    try:
        survey = Survey(Scene(assemble("the dumps", dumps, {}, [])))
    except InputError:
        return ()
    findings = []
    for finding in survey.everything():
        from_status = (
            any(proof.file == "status" for proof in finding.evidence) or finding.basis == "autoscaler"
        )
        if finding.role == "cause" and not from_status:
            group = survey.group_named(finding.subject)
            told = group.statuses[0].name if group and group.statuses else finding.subject
            findings.append(replace(finding, subject=told))
    return findings
