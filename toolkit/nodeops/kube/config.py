"""Find the cluster and its credentials by kubectl's rules, or from inside a pod.

The official client does the work. Its error texts can quote a kubeconfig, tokens included, so they
are never passed on.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml

from nodeops.errors import InputError, ReadFailed
from nodeops.text import decode, some, suggest
from nodeops.waiting import start

T = TypeVar("T")

PLUGIN_SECONDS = 120  # long enough to log in through a browser
TRY_SANDBOX = "To try nodeops without a cluster, run `nodeops sandbox` or `nodeops demo`."


@dataclass(frozen=True)
class Access:
    context: str | None  # None inside a pod
    configuration: Any = field(repr=False)  # the official client's, which holds the credentials
    plugin: str | None = None  # the command that supplies the credentials, if any


def contexts(kubeconfig: str | None = None) -> list[str]:
    """The names of all contexts, the current one first."""
    names, current, _ = _read(_files(kubeconfig))
    return sorted(names, key=lambda name: name != current)


def load(context: str | None = None, kubeconfig: str | None = None) -> Access:
    from kubernetes import client, config

    configuration = client.Configuration()
    configuration.host = ""  # not its default, localhost
    configuration.retries = False  # the transport retries
    configuration.keep_alive = True
    configuration.connection_pool_maxsize = 16
    files = _files(kubeconfig)
    try:
        if not files and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            return Access(None, configuration)
        names, current, merger = _read(files)
        context = context or current
        if not context or context not in names:
            problem = f"has no context {context!r}" if context else "sets no current context"
            advice = (
                f"{suggest(context or '', names)}Choose one with --context: {some(names) or 'none exist'}."
            )
            raise InputError(f"The kubeconfig {problem}", advice)
        loader = config.kube_config.KubeConfigLoader(
            merger.config, context, config_base_path=None, config_persister=merger.save_changes
        )
        user = loader.current_context["context"].get("user")
        entry = next((u.value["user"] for u in merger.config.value["users"] if u["name"] == user), None)
        plugin = (entry or {}).get("exec", {}).get("command")
        logging_in(lambda: loader.load_and_set(configuration), plugin)
        if not configuration.host:
            raise KeyError("server")
    except (config.ConfigException, OSError, ValueError, KeyError, TypeError):
        what = f"Context {context!r}" if context else "This pod's service account"
        advice = "Check its cluster, user and certificate files with `kubectl config view --minify`."
        raise InputError(f"{what} is incomplete or names a file that cannot be read", advice) from None
    return Access(context, configuration, plugin)


def logging_in(fetch: Callable[[], T], plugin: str | None) -> T:
    """The client runs a credentials plugin with no timeout, and one may wait for ever on a prompt."""
    try:
        return start(fetch).result(PLUGIN_SECONDS) if plugin else fetch()
    except TimeoutError:
        raise ReadFailed(f"`{plugin}` gave no credentials in time", "Log in with kubectl first.") from None


def _files(kubeconfig: str | None) -> list[Path]:
    named = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [Path(name).expanduser() for name in str(named).split(os.pathsep) if name]
    found = [path for path in paths if path.is_file() and path.stat().st_size]
    if not found and (kubeconfig or "KUBERNETES_SERVICE_HOST" not in os.environ):
        advice = f"Set KUBECONFIG, or the `kubeconfig` option. {TRY_SANDBOX}"
        raise InputError(f"There is no kubeconfig at {named}", advice)
    return found


def _read(files: list[Path]) -> tuple[list[str], str | None, Any]:
    from kubernetes.config import ConfigException, kube_config

    opened: list[str] = []

    class Merger(kube_config.KubeConfigMerger):  # type: ignore[misc]
        def load_config(self, path: str) -> None:
            """As the client's own, but like kubectl it also reads what PowerShell saves."""
            opened.append(path)
            document = self.config_files[path] = yaml.safe_load(decode(Path(path).read_bytes()))
            parts: dict[str, list[Any]] = {"clusters": [], "contexts": [], "users": []}
            self.config_merged: Any = self.config_merged or kube_config.ConfigNode(path, parts, path)
            for part in parts:
                self._merge(part, document.get(part) or [], path)

    try:
        merger = Merger(os.pathsep.join(map(str, files)))
        if merger.config is None:
            return [], None, merger
        names = [str(entry["name"]) for entry in merger.config.value["contexts"]]
    except (
        yaml.YAMLError,
        ConfigException,
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
    ) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{opened[-1]}, line {mark.line + 1}," if mark else opened[-1]
        advice = "Check it with `kubectl config view`."
        raise InputError(f"{where} is not a readable kubeconfig", advice) from None
    # kubectl takes the first file's current context and the official client the last: the wrong cluster.
    current = next(filter(None, (one.get("current-context") for one in merger.config_files.values())), None)
    return names, current, merger
