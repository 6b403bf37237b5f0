"""The credentials that the user has for gcloud or for Google's libraries.

`google.auth.default()` knows neither gcloud's login nor its token variables, and on a laptop it spends
seconds probing for a metadata server. So we choose the source, and google-auth does the rest.
"""

import re
import shutil
import subprocess
import threading
import warnings
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import google.auth
import msgspec
from google.auth import compute_engine, credentials, exceptions
from google.auth.compute_engine._metadata import detect_gce_residency_linux
from google.auth.transport.requests import Request

from nodeops.errors import InputError, ReadFailed
from nodeops.providers.base import NoCredentials
from nodeops.providers.gke.gcloud import Config
from nodeops.providers.settings import read_file, variable
from nodeops.text import decode, one_line, scrub

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
TOKEN_SECONDS = 30
_google: Any = google.auth  # its functions have no types


class Token(msgspec.Struct, frozen=True):
    access_token: str
    token_expiry: datetime | None = None


class Login(credentials.Credentials):
    """One token for all threads, from any source, with failures in our own words."""

    def __init__(self, source: str, fetch: Callable[[], Token], quota_project: Any = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.source, self._fetch, self._quota_project_id = source, fetch, quota_project
        self._lock = threading.Lock()

    def refresh(self, request: object) -> None:
        with self._lock:
            if self.valid:
                return
            token = self._fetch()
            if not re.fullmatch(r"[!-~]+", token.access_token):
                problem = f"The token from {self.source} is empty, or holds a space or a stray character"
                raise InputError(problem, "Get another with `gcloud auth print-access-token`.")
            expiry = token.token_expiry
            held: Any = self  # google-auth compares naive times, in UTC
            held.token, held.expiry = (
                token.access_token,
                expiry and expiry.astimezone(UTC).replace(tzinfo=None),
            )


def find_login(config: Config) -> Login:
    if token := variable("CLOUDSDK_AUTH_ACCESS_TOKEN"):
        return Login("CLOUDSDK_AUTH_ACCESS_TOKEN", lambda: Token(token))
    if file := config.get("auth/access_token_file"):
        return Login(file, lambda: Token(read_file(file).strip()))
    gcloud = shutil.which("gcloud")
    if gcloud and config.get("auth/impersonate_service_account"):  # any other source would be someone else
        return Login("the gcloud login", partial(_ask_gcloud, gcloud))
    if named := config.get("auth/credential_file_override") or variable("GOOGLE_APPLICATION_CREDENTIALS"):
        return _from_file(Path(named))
    if (default := config.folder / "application_default_credentials.json").is_file():
        return _from_file(default)
    if gcloud and config.get("core/account"):
        return Login("the gcloud login", partial(_ask_gcloud, gcloud))
    if _on_google():
        advice = "In a pod, bind its service account to IAM with Workload Identity."
        return _from_library("the metadata server", compute_engine.Credentials(), advice)  # type: ignore[no-untyped-call]
    advice = "Run `gcloud auth login`, or set GOOGLE_APPLICATION_CREDENTIALS."
    raise NoCredentials("No Google Cloud credentials were found", advice)


def _on_google() -> bool:
    if variable("NO_GCE_CHECK").lower() == "true":
        return False
    return bool(variable("KUBERNETES_SERVICE_HOST") or detect_gce_residency_linux())  # type: ignore[no-untyped-call]


def _from_file(path: Path) -> Login:
    advice = "Run `gcloud auth application-default login`, or name a valid key file."
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about files from strangers
            found, _ = _google.load_credentials_from_dict(
                msgspec.json.decode(read_file(path), type=dict), SCOPES
            )
    except (exceptions.GoogleAuthError, msgspec.DecodeError, ValueError, TypeError, AttributeError):
        raise InputError(f"{path} does not hold Google credentials that work", advice) from None
    return _from_library(str(path), found, advice)


def _from_library(source: str, found: Any, advice: str) -> Login:
    def fetch() -> Token:
        try:
            found.refresh(partial(Request(), timeout=TOKEN_SECONDS))
        except exceptions.GoogleAuthError as error:
            why = one_line(scrub(str(next(iter(error.args), ""))))[:200]  # the rest is the whole reply
            raise ReadFailed(f"Google gave no token for {source}: {why}", advice) from None
        return Token(found.token, found.expiry and found.expiry.replace(tzinfo=UTC))

    return Login(source, fetch, found.quota_project_id)


def _ask_gcloud(gcloud: str) -> Token:
    command = [gcloud, "config", "config-helper", "--format=json", "--quiet"]
    try:
        said = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=TOKEN_SECONDS
        )
        return msgspec.convert(msgspec.json.decode(decode(said.stdout), type=dict).get("credential"), Token)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError):
        raise ReadFailed(
            "gcloud gave no token: its login may have expired", "Run `gcloud auth login`."
        ) from None
