"""The HTTP connections to one server: its TLS settings, its proxy, and the headers of every request.

A client certificate belongs to a connection and not to a request. So when the certificate is renewed, later
requests get new connections, while those that are under way finish on the old ones.
"""

import re
import socket
import threading
import warnings
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import urllib3
from urllib3.connection import HTTPConnection
from urllib3.exceptions import InsecureRequestWarning

from nodeops.kube import tls
from nodeops.kube.proxies import Proxy

CONNECTIONS_KEPT = 16
# Load balancers silently drop idle connections. Probes keep them open, or at least reveal the drop.
# Each system has only some of these options.
_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 9}
_SOCKET_OPTIONS = [
    *HTTPConnection.default_socket_options,
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), n) for name, n in _PROBES.items() if hasattr(socket, name)),
]


@dataclass(frozen=True)
class Endpoint:
    url: str  # It may have a path prefix. It has no user, no password and no final slash.
    authority: bytes = field(default=b"", repr=False)  # PEM. If it is empty, the system's CAs are trusted.
    verify: bool = True
    server_name: str = ""  # The name that the certificate must have, if it is not the URL's.
    proxy: Proxy | None = None
    compress: bool = True
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # A name may repeat.

    @property
    def is_https(self) -> bool:
        return self.url.startswith("https:")


def basic_authorization(username: str, password: str) -> str:
    return "Basic " + b64encode(f"{username}:{password}".encode()).decode()


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._certificate = b""
        self._pools: urllib3.PoolManager | None = None
        if not endpoint.verify:  # The kubeconfig asks for this, and urllib3 would warn at every request.
            hosts = [endpoint.url, *([endpoint.proxy.url] if endpoint.proxy else [])]
            names = "|".join(re.escape(urlsplit(url).hostname or "") for url in hosts)
            warnings.filterwarnings("ignore", f".* host '({names})'", InsecureRequestWarning)

    def open(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeout: urllib3.Timeout,
        certificate: bytes = b"",
    ) -> urllib3.BaseHTTPResponse:
        """Send one request, once, and follow no redirect. The caller reads the reply's body."""
        endpoint = self._endpoint
        sent = urllib3.HTTPHeaderDict({"Accept": "application/json, */*", "User-Agent": "nodeops", **headers})
        for name, value in endpoint.headers:
            sent.add(name, value.encode().decode("latin-1"))  # This puts UTF-8 on the wire.
        # The pool is called directly, because a ProxyManager would join repeated headers into one.
        pool = self._pools_for(certificate).connection_from_url(url)
        forwarded = endpoint.proxy and not endpoint.proxy.is_socks and not endpoint.is_https
        return pool.urlopen(
            method,
            url if forwarded else urllib3.util.parse_url(url).request_uri,
            body,
            sent,
            retries=False,
            redirect=False,
            assert_same_host=False,
            timeout=timeout,
            preload_content=False,
        )

    def close(self) -> None:
        if pools := self._pools:
            pools.clear()

    def _pools_for(self, certificate: bytes) -> urllib3.PoolManager:
        with self._lock:
            if self._pools is None or certificate != self._certificate:
                self.close()
                self._pools, self._certificate = self._new_pools(certificate), certificate
            return self._pools

    def _new_pools(self, certificate: bytes) -> urllib3.PoolManager:
        endpoint, proxy = self._endpoint, self._endpoint.proxy
        options: dict[str, Any] = {"maxsize": CONNECTIONS_KEPT, "socket_options": _SOCKET_OPTIONS}
        if endpoint.is_https:
            options["ssl_context"] = tls.client_context(endpoint.authority, certificate, endpoint.verify)
            options["server_hostname"] = endpoint.server_name or None
        if proxy is None:
            return urllib3.PoolManager(**options)
        if proxy.is_socks:
            from urllib3.contrib.socks import SOCKSProxyManager

            return SOCKSProxyManager(proxy.url, proxy.username or None, proxy.password or None, **options)
        if proxy.username:
            login = basic_authorization(proxy.username, proxy.password)
            options["proxy_headers"] = {"Proxy-Authorization": login}
        if proxy.url.startswith("https:"):  # Its certificate may come from the cluster's CA or a public one.
            options["proxy_ssl_context"] = tls.client_context(endpoint.authority, verify=endpoint.verify)
            options["proxy_ssl_context"].load_default_certs()
        return urllib3.ProxyManager(proxy.url, **options)
