"""Input past each stated limit, at the real limits, in a process that may not have much memory."""

import gzip
import resource
import zipfile

import pytest
import zstandard

from support.command import nodeops, the_error

pytestmark = pytest.mark.long
CAP = 2 << 30
MEGABYTE = 1 << 20


def endless_line(path):
    with zstandard.open(path, "wb") as file:
        for _ in range(3000):
            file.write(b"x" * MEGABYTE)


def blank_lines(path):
    path.write_bytes(gzip.compress(b"\n" * 10 * MEGABYTE) * 300)


def endless_document(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("pods.json", "w") as file:
        file.write(b'{"kind": "PodList", "items": [')
        for _ in range(600):
            file.write(b"{}, " * (MEGABYTE // 4))


def deep_json(path):
    path.write_text('{"kind": "List", "items": [' * 200_000)


def deep_yaml(path):
    path.write_text("kind: List\nitems: " + "[" * 200_000)


def deep_archive(path):
    data = b"x"
    for _ in range(200):
        data = gzip.compress(data)
    path.write_bytes(data)


@pytest.mark.parametrize("command", [["postmortem"], ["nodes", "--from"]], ids=["postmortem", "load"])
@pytest.mark.parametrize(
    "write", [endless_line, blank_lines, endless_document, deep_json, deep_yaml, deep_archive]
)
def test_it_is_refused_with_one_message(tmp_path, monkeypatch, write, command):
    write(path := tmp_path / "input")
    monkeypatch.setenv("POLARS_MAX_THREADS", "2")  # each thread's stack counts towards the cap
    done = nodeops(*command, path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)))
    assert done.returncode == 2, done.stderr[-500:]
    assert the_error(done)
