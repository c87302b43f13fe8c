"""Where a request goes: its server, what it asks that server for, and the proxy on the way."""

import base64
import contextlib
import functools
import ipaddress
import string
import urllib.request
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    """A server."""

    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        """As the Host header and signatures spell it."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"


class Address(NamedTuple):
    """A URL, taken apart."""

    origin: Origin
    target: str  # the path and the query
    login: str | None  # as the value of an Authorization header


def parse(url: str) -> Address:
    """Raises ValueError for what is no HTTP address."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:  # its message may quote a password
        raise ValueError("the host or port of a URL or proxy is malformed; in a password, escape / ? and #") from None
    if parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError("it is not an HTTP address")
    host = parts.hostname if parts.hostname.isascii() else parts.hostname.encode("idna").decode()
    origin = Origin(parts.scheme, host, port or _PORTS[parts.scheme])
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    login = None
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        login = "Basic " + base64.b64encode(pair.encode("latin-1")).decode()
    # A signature covers the URL as typed, so only what HTTP cannot carry is quoted.
    return Address(origin, quote(target, safe=string.punctuation), login)


class Proxies:
    """Those that are given by scheme, or else those of the environment, as it is now."""

    def __init__(self, given: dict[str, str] | None = None, for_all: bool = False) -> None:
        """With `for_all`, ALL_PROXY counts too."""
        self._from_environment = given is None
        named = urllib.request.getproxies() if given is None else given
        self._exempt = named.get("no", "").replace(",", " ").split()
        chosen = {scheme: named.get(scheme) or (named.get("all") if for_all else None) for scheme in _PORTS}
        self._urls = {
            scheme: url if "://" in url else f"http://{url.lstrip('/')}" for scheme, url in chosen.items() if url
        }
        self.url_for = functools.lru_cache(maxsize=1024)(self._url_for)

    def _url_for(self, origin: Origin) -> str | None:
        url = self._urls.get(origin.scheme, "")
        if not url.lower().startswith(("http://", "https://")) or (self._from_environment and self._is_exempt(origin)):
            return None
        return url

    def _is_exempt(self, origin: Origin) -> bool:
        for entry in self._exempt:
            with contextlib.suppress(ValueError):  # one of the two is a name
                if ipaddress.ip_address(origin.host) in ipaddress.ip_network(entry, strict=False):
                    return True
        return bool(urllib.request.proxy_bypass(f"{origin.host}:{origin.port}"))

    @property
    def kinds(self) -> set[str]:
        """How they are reached, such as "http" or "socks5"."""
        return {url.partition("://")[0].lower() for url in self._urls.values()}

    @property
    def are_plain(self) -> bool:
        """Whether the standard library's client can use them all."""
        return self.kinds <= {"http"}
