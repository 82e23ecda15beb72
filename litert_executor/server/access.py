"""Access control: the API key, and the rules that keep other sites' web pages out."""

import hashlib
import hmac
import ipaddress
import re
import urllib.parse
from collections.abc import Callable, Iterable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from litert_executor.errors import Error
from litert_executor.server.protocol import ApiError

HEALTH_PATH = "/health"  # needs no key


class AccessRules:
    """Who may use the server: with which key, under which host names, and from which web origins."""

    def __init__(self, key: str | None, hosts: Iterable[str], origins: Iterable[str]) -> None:
        if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
            raise Error("The API key must be visible ASCII characters, and not empty. Give another, or leave it out.")
        self._key_digest = None if key is None else _digest(key)
        self._hosts = {_host_name(host) or host for host in ("localhost", *hosts)}
        self._origins = [origin.lower().removesuffix("/") for origin in origins]
        for origin in self._origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise Error(f"--allow-origin takes a scheme and a host, such as http://localhost:3000, not {origin!r}.")

    def protect(self, application: ASGIApp) -> ASGIApp:
        """Wraps an application, so that a request is refused before any of its body is read."""
        application = _guarded(application, self._check_key)
        if self._origins:  # outside the key's check, as a browser's preflight has no key
            application = CORSMiddleware(application, self._origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        return _guarded(application, self._check_site)

    def _check_site(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host = _host_name(headers.get("host", ""))
        # A page can make a name of its own point at this machine (DNS rebinding), but not an IP address.
        if host not in self._hosts and not _is_ip_address(host):
            raise ApiError(403, f"This server does not answer to the name {host!r}. Start it with --allow-host.")
        is_other_site = "origin" in headers or headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_other_site and headers.get("origin", "").lower() not in self._origins:
            raise ApiError(403, "Web pages of this origin are not let in. Start the server with --allow-origin.")

    def _check_key(self, scope: Scope) -> None:
        if self._key_digest is None or scope["path"] == HEALTH_PATH:
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if not hmac.compare_digest(_digest(key), self._key_digest) or scheme.lower() != "bearer":
            raise ApiError(401, "The API key is missing or wrong. Send it as a bearer token.", code="invalid_api_key")


def _guarded(application: ASGIApp, check: Callable[[Scope], None]) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check(scope)
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await application(scope, receive, send)

    return guard


def _digest(key: str) -> bytes:
    """Digests all have one length, so the time of a comparison does not show the key's length."""
    return hashlib.sha256(key.strip().encode()).digest()


def _host_name(header: str) -> str:
    try:
        return urllib.parse.urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
