import pytest
import yaml

import nodeops
from nodeops.errors import InputError
from nodeops.kube import config

TOKEN = "planted-token-4711"


def kubeconfig(path, name, current=True, **cluster):
    document = {
        "clusters": [{"name": name, "cluster": {"server": f"http://127.0.0.1:1/{name}", **cluster}}],
        "users": [{"name": name, "user": {"token": TOKEN}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name if current else "",
    }
    path.write_text(yaml.safe_dump(document))
    return path


def test_the_first_file_s_current_context_wins_as_with_kubectl(tmp_path, monkeypatch):
    files = [
        kubeconfig(tmp_path / name, name, current=name != "idle") for name in ("idle", "staging", "prod")
    ]
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, [tmp_path / "absent", *files])))
    assert nodeops.connect().kube.address.endswith("/staging")
    assert config.contexts() == ["staging", "idle", "prod"]


def test_a_missing_kubeconfig_points_to_the_sandbox():
    with pytest.raises(InputError, match="nodeops sandbox"):
        nodeops.connect()


def test_an_unknown_context_suggests_the_nearest(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'staging'"):
        nodeops.connect("stagign", kubeconfig(tmp_path / "config", "staging"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(tmp_path, encoding):
    path = kubeconfig(tmp_path / "config", "prod")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert nodeops.connect(kubeconfig=path).kube.context == "prod"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace(TOKEN, f"{TOKEN}: ["),
        lambda text: text.replace("  user:\n    token", "  other:\n    token"),
        lambda text: text.replace("    cluster: prod", "    cluster: gone"),
        lambda text: text.replace("server:", "sever:"),
        lambda text: f"- {TOKEN}",
    ],
)
def test_a_damaged_file_gives_a_clear_error_without_its_secrets(tmp_path, damage):
    path = kubeconfig(tmp_path / "config", "prod")
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match="kubectl config view") as caught:
        nodeops.connect(kubeconfig=path)
    assert TOKEN not in str(caught.value) and (
        "Context 'prod'" in str(caught.value) or str(path) in str(caught.value)
    )
    assert caught.value.__cause__ is None
