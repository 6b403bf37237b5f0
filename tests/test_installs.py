"""Each way to install, used from outside the checkout. These download packages."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import requests

from nodeops.sandbox.engine import wait_for

pytestmark = [pytest.mark.install, pytest.mark.timeout(1500)]
ROOT = Path(__file__).parents[1]
UV = shutil.which("uv", path=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]))
USERS_ENVIRONMENT = dict(os.environ)  # with the real home, whose settings say where packages come from


def call(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, env=USERS_ENVIRONMENT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_uv(requirement, folder):
    call(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    call(UV, "pip", "install", "--python", "env", requirement, cwd=folder)


def from_wheel(folder):
    call(UV, "build", "--out-dir", folder, cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "nodeops/_bundled/runbooks/scale.ipynb" in names and "nodeops/py.typed" in names
    assert not [name for name in names if "checkpoint" in name or name.startswith("tests")]
    with_uv(wheel, folder)


def from_git(folder):
    with_uv(f"nodeops @ git+{ROOT.as_uri()}", folder)


def from_environment_file(folder):
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None) or pytest.skip(
        "no conda is on PATH"
    )
    call("git", "clone", ROOT, "clone", cwd=folder)
    call(
        conda,
        "env",
        "create",
        "--yes",
        "--prefix",
        folder / "env",
        "-f",
        "environment.yml",
        cwd=folder / "clone",
    )
    shutil.rmtree(folder / "clone")


@pytest.mark.parametrize("install", [from_wheel, from_git, from_environment_file])
def test_demo_run_and_lab_work(install, tmp_path):
    install(tmp_path)
    nodeops = tmp_path / "env/bin/nodeops"
    assert "slow-loop" in call(nodeops, "demo", "--out", "demo", cwd=tmp_path)
    call(nodeops, "sandbox", "--", "nodeops", "run", "inspect", "--out", "run", cwd=tmp_path)
    assert json.loads((tmp_path / "run/result.json").read_text())["outcome"] == "done"

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex()

    def listing():
        try:
            return requests.get(f"http://127.0.0.1:{port}/api/contents", {"token": token}, timeout=30).json()
        except requests.ConnectionError:
            return None

    command = [nodeops, "lab", "--no-browser", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"JUPYTER_TOKEN": token}) as lab:
        try:
            assert "membership.ipynb" in [
                entry["name"] for entry in wait_for(listing, "JupyterLab")["content"]
            ]
        finally:
            lab.terminate()
