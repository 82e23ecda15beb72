"""Who is let in: the key, and the rules that keep other sites' web pages out."""

import dataclasses
import hashlib
import hmac
import ipaddress
import re
import urllib.parse
from collections.abc import Iterable
from typing import Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from litert_executor.errors import Error
from litert_executor.server.errors import ApiError

HEALTH = "/health"  # needs no key


@dataclasses.dataclass(frozen=True)
class Rules:
    key_digest: bytes | None  # digests have one length, so a comparison's time does not show the key's either
    hosts: frozenset[str]
    origins: frozenset[str]

    @classmethod
    def of(cls, key: str | None, hosts: Iterable[str], origins: Iterable[str]) -> Self:
        if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
            raise Error("The API key must be visible ASCII characters, and not empty. Give another, or leave it out.")
        allowed = frozenset(origin.lower().removesuffix("/") for origin in origins)
        for origin in allowed:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise Error(f"--allow-origin takes a scheme and a host, such as http://localhost:3000, not {origin!r}.")
        names = frozenset(_host_name(host) or host for host in ("localhost", *hosts))
        return cls(None if key is None else _digest(key.strip()), names, allowed)

    def check_site(self, headers: Headers) -> None:
        """A page can make a name of its own point at this machine (DNS rebinding), but not an IP address."""
        host, origin = _host_name(headers.get("host", "")), headers.get("origin")
        if not (host in self.hosts or _is_address(host)):
            raise ApiError(403, f"This server does not answer to the name {host!r}. Start it with --allow-host.")
        is_other_site = origin is not None or headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_other_site and (origin or "").lower() not in self.origins:
            raise ApiError(403, "Web pages of this origin are not let in. Start the server with --allow-origin.")

    def check_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self.key_digest and not (
            hmac.compare_digest(_digest(given.strip()), self.key_digest) and scheme.lower() == "bearer"
        ):
            raise ApiError(401, "The API key is missing or wrong. Send it as a bearer token.", code="invalid_api_key")


def guarded(application: ASGIApp, rules: Rules, *, by_key: bool) -> ASGIApp:
    """Refuses a request by its site, or else by its key, before any of its body is read."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not by_key:
                rules.check_site(Headers(scope=scope))
            elif scope["path"] != HEALTH:
                rules.check_key(Headers(scope=scope))
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await application(scope, receive, send)

    return guard


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _host_name(header: str) -> str:
    try:
        return urllib.parse.urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
