"""What the real autoscaler left behind, read offline."""

import re

import pytest

import nodeops
from support.snapshots import DUMPS, RECORDINGS, unpack


def causes(answer):
    return {finding.kind for finding in answer.findings if finding.role == "cause"}


@pytest.mark.parametrize(
    ("recording", "expected"),
    [
        ("exoscale-healthy", set()),
        ("clusterapi-manual-override", set()),
        ("openshift-max-nodes", set()),  # its load was gone when the dumps were taken
        ("exoscale-quota", {"quota"}),
        ("exoscale-max-size-json", {"max-size"}),
        ("exoscale-scale-down-blocked", {"scale-down-blocked"}),
    ],
)
def test_the_dumps_alone_and_the_whole_recording_agree(recording, expected, tmp_path):
    for path in (unpack(recording, tmp_path, DUMPS), RECORDINGS / f"{recording}.zip"):
        answer = nodeops.load(path).why()
        assert causes(answer) == expected
        assert answer.verdict == ("cause-found" if expected else "cannot-tell")


def test_the_dumps_alone_name_the_pods_that_the_log_names(tmp_path):
    log = unpack("exoscale-scale-down-blocked", tmp_path) / "autoscaler.log"
    said = dict(re.findall(r"node (\S+) cannot be removed: (.*)", log.read_text()))
    for file in tmp_path.iterdir():
        if file.name not in DUMPS:
            file.unlink()
    cluster = nodeops.load(tmp_path)
    findings = cluster.why().findings
    assert len(said) == 5
    assert {finding.subject for finding in findings} == said.keys()
    for finding in findings:
        (proof,) = finding.evidence
        pod = proof.file.rpartition("/")[2]
        assert pod in said[finding.subject]
        assert finding.basis == "inferred"
        assert pod in cluster.why(finding.subject).headline


def test_a_cap_that_no_longer_holds_anyone_back_is_told_as_over():
    (note,) = nodeops.load(RECORDINGS / "openshift-max-nodes.zip").why().findings
    assert (note.kind, note.role) == ("max-nodes-total", "note")
