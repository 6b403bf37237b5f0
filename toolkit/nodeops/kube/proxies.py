"""Choose the proxy for a server by kubectl's rules. urllib3 does not read the environment itself.

A proxy's URL may hold a password, so it is taken apart here, and only the rest is ever shown.
"""

import ipaddress
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies

from nodeops.errors import InputError

_SCHEMES = ("http", "https", "socks5", "socks5h", "socks4", "socks4a")


@dataclass(frozen=True)
class Proxy:
    url: str  # Without the user and the password.
    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    @property
    def is_socks(self) -> bool:
        return self.url.startswith("socks")


def proxy_for(server: str, proxy_url: str = "") -> Proxy | None:
    """A kubeconfig's `proxy-url` is always used. The environment's is not used for loopback or NO_PROXY."""
    if proxy_url:
        return _parse(proxy_url, "The cluster's proxy-url")
    url, variables = urlsplit(server), getproxies()
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    name = url.scheme if url.scheme in variables else "all"
    exceptions = variables.get("no", "").lower().split(",")
    if name not in variables or is_loopback(host) or any(_covers(e.strip(), host, port) for e in exceptions):
        return None
    return _parse(variables[name], f"{name.upper()}_PROXY")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _covers(exception: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers this server."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(exception, strict=False)
    name = exception.removesuffix(f":{port}").strip("[]")
    if name.startswith((".", "*.")):
        return host.endswith(name.removeprefix("*"))
    return name in ("*", host) or (bool(name) and host.endswith(f".{name}"))


def _parse(text: str, source: str) -> Proxy:
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        # An `@` after the host means that a `/`, `?` or `#` in the password was taken for the host's end.
        misread = "@" in url.path + url.query + url.fragment
        if url.scheme in _SCHEMES and url.hostname and url.port != 0 and not misread:
            # kubectl lets a SOCKS proxy resolve the server's name. urllib3 calls that socks5h.
            scheme = "socks5h" if url.scheme == "socks5" else url.scheme
            address = url.netloc.rpartition("@")[2]
            return Proxy(f"{scheme}://{address}", unquote(url.username or ""), unquote(url.password or ""))
    advice = "Write it as http://, https:// or socks5://HOST:PORT, and percent-encode any password."
    raise InputError(f"{source} is not a usable proxy URL", advice)
