"""GET requests on pooled connections of the standard library. A body is received straight into the bytes it becomes."""

import http.client
import io
import re
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, cast

from shardflow.errors import StorageError
from shardflow.limits import MiB
from shardflow.storage.backend import Transient, describe
from shardflow.storage.transport.addresses import Address, Origin, Proxies, parse
from shardflow.storage.transport.answers import Answer, Flow, Stalled
from shardflow.storage.waiting import TICK, Watch

MOST_IDLE = 128  # connections to one server
_IDLE_SECONDS = 20.0  # about when servers hang up by themselves


class _Receiver(io.RawIOBase):
    """The bytes of one answer. A fault looks like their end, so that those before it are not lost; `error` has it."""

    def __init__(self, connected: socket.socket, stall: float, watch: Watch) -> None:
        self._socket = connected
        self.flow = Flow(stall)
        self.watch: Watch | None = watch  # only during a read
        self.error: Exception | None = None
        self.has_received = False
        self.has_ended = False
        self._next_check = time.monotonic() + TICK

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.error:
            self.flow.waited.resume()
            try:
                count = self._socket.recv_into(buffer)
            except OSError as error:
                if not isinstance(error, TimeoutError) or error.errno:  # or else it is only the tick
                    self.error = error
                    break
                count = None
            if count == 0:
                self.has_ended = True
                break
            self._note(count or 0)
            if count:
                self.has_received = True
                return count
        return 0

    def _note(self, count: int) -> None:
        try:
            self.flow.note(count)
        except Stalled as error:
            self.error = error
        if self.watch and (now := time.monotonic()) >= self._next_check:
            self._next_check = now + TICK / 2
            self.watch.check()


class _Buffer(io.BufferedReader):
    """An interim answer and the final one are read from the same, so the first must not close it."""

    def close(self) -> None:
        pass


class _Connection:
    """Owns a socket, and stands in for it before http.client, which thus reads through a `_Receiver`."""

    receiver: _Receiver

    def __init__(self, client: http.client.HTTPConnection) -> None:
        self._socket = client.sock
        self._socket.settimeout(TICK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.sendall = self._socket.sendall
        self.idle_since = 0.0
        client.sock = None

    def get(self, target: str, headers: Mapping[str, str], stall: float, watch: Watch) -> http.client.HTTPResponse:
        self.receiver = _Receiver(self._socket, stall, watch)
        self._buffer = _Buffer(self.receiver)
        client = http.client.HTTPConnection("")
        client.sock = self
        client.request("GET", target, headers={name: _as_bytes(value) for name, value in headers.items()})
        response = client.getresponse()
        while response.status < 200:  # such as Early Hints
            response = http.client.HTTPResponse(cast(Any, self), method="GET")
            response.begin()
        if self.receiver.error or self.receiver.has_ended:
            raise http.client.RemoteDisconnected("the answer ended within its headers")
        return response

    def makefile(self, mode: str) -> io.BufferedReader:
        return self._buffer

    def close(self) -> None:
        """http.client calls this early, for an answer that ends with its connection."""

    def end(self) -> None:
        self._socket.close()

    __del__ = end


class _Response(Answer):
    """It owns its connection until it is closed."""

    def __init__(
        self, response: http.client.HTTPResponse, connection: _Connection, give_back: Callable[[_Connection], None]
    ) -> None:
        super().__init__(response.status, response.headers)
        self._response = response
        self._connection: _Connection | None = connection
        self._receiver = connection.receiver
        self._give_back = give_back

    def read(self, count: int, watch: Watch) -> bytes:
        receiver = self._receiver
        receiver.watch = watch
        try:
            data = self._read_chunks(count) if self._response.chunked else self._response.read(count)
        finally:
            receiver.watch = None
        if not data and self._response.length:
            receiver.error = receiver.error or Transient(f"the answer ended {self._response.length:,} bytes early")
        # A few drops must not pass for progress, or a server that only drips would be asked for ever.
        drops = isinstance(receiver.error, Stalled) and len(data) < min(count, receiver.flow.least)
        if receiver.error and (drops or not data):
            raise Transient(_cause(receiver.error))
        return data

    def _read_chunks(self, count: int) -> bytes:
        """http.client's own `read` would drop what came before a break."""
        parts = []
        try:
            while count and (part := self._response.read1(min(count, MiB))):
                parts.append(part)
                count -= len(part)
        except (http.client.HTTPException, ValueError) as error:
            self._receiver.error = self._receiver.error or error
        return b"".join(parts)

    def close(self) -> None:
        connection = self._connection
        self._connection = None
        if not connection:
            return
        response = self._response
        complete = response.length == 0 or (response.chunked and response.isclosed())
        response.close()
        if complete and not response.will_close and not self._receiver.error:
            self._give_back(connection)
        else:
            connection.end()


def _as_bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()


class Untrusted(StorageError):
    """The server's certificate is not one that we trust."""


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Transient) else describe(error)


class Connections:
    """A pool for any number of servers and threads, in one process."""

    def __init__(
        self,
        stall: float,
        proxies: Proxies | None = None,
        make_tls: Callable[[], ssl.SSLContext] = ssl.create_default_context,
        trust_advice: str = "SSL_CERT_FILE names the certificates to trust",
        connect_timeout: float | None = None,
        most_idle: int = MOST_IDLE,
    ) -> None:
        self.proxies = proxies or Proxies()
        self._stall = stall
        self._connect_timeout = connect_timeout or stall
        self._make_tls = make_tls
        self._tls: ssl.SSLContext | None = None
        self._tls_lock = threading.Lock()
        self._trust_advice = trust_advice
        self._most_idle = most_idle
        self._idle: dict[Origin, deque[_Connection]] = {}  # each from the oldest to the latest
        self._next_sweep = 0.0

    def _tls_context(self) -> ssl.SSLContext:
        try:
            with self._tls_lock:  # loading the certificates is slow, and all threads connect at once
                self._tls = self._tls or self._make_tls()
            return self._tls
        except OSError as error:
            raise StorageError(f"cannot load the certificates ({describe(error)}); {self._trust_advice}") from None

    def get(self, url: str, headers: Mapping[str, str], watch: Watch) -> Answer:
        """One request. A redirect is an answer like any other."""
        try:
            return self._get(parse(url), headers, watch)
        except ssl.SSLCertVerificationError as error:
            raise Untrusted(f"{describe(error)}; {self._trust_advice}") from None
        except (ValueError, TypeError, http.client.InvalidURL) as error:
            cause = "a header holds a line break or the like" if "header" in str(error) else describe(error)
            raise StorageError(cause) from None
        except (OSError, http.client.HTTPException) as error:
            if re.search(r"Tunnel connection failed: 40[0-7]", str(error)):
                raise StorageError(f"the proxy refuses ({describe(error)}); check its URL and login") from None
            raise Transient(describe(error)) from None

    def _get(self, address: Address, headers: Mapping[str, str], watch: Watch) -> Answer:
        origin, target, login = address
        proxy_url = self.proxies.url_for(origin)
        proxy = parse(proxy_url) if proxy_url else None
        sent = {"Host": origin.authority}
        if login:
            sent["Authorization"] = login
        if proxy and origin.scheme == "http":
            target = f"http://{origin.authority}{target}"
            sent |= _proxy_login(proxy)
        sent |= {name.title(): value for name, value in headers.items()}
        if idle := self._take_idle(origin):
            try:
                return self._ask(idle, origin, target, sent, watch)
            except (OSError, http.client.HTTPException):
                if idle.receiver.has_received:
                    raise
                # The server had hung up on it while it was idle, which is no fault.
        return self._ask(watch.in_thread(lambda: self._connect(origin, proxy)), origin, target, sent, watch)

    def _ask(
        self, connection: _Connection, origin: Origin, target: str, headers: Mapping[str, str], watch: Watch
    ) -> Answer:
        try:
            response = connection.get(target, headers, self._stall, watch)
        except BaseException as error:
            connection.end()
            if isinstance(error, http.client.HTTPException) and connection.receiver.error:
                raise connection.receiver.error from None
            raise
        connection.receiver.watch = None
        return _Response(response, connection, lambda done: self._keep_idle(origin, done))

    def _connect(self, origin: Origin, proxy: Address | None) -> _Connection:
        _, host, port = proxy.origin if proxy else origin
        client: http.client.HTTPConnection
        if origin.scheme == "https":
            client = http.client.HTTPSConnection(host, port, timeout=self._connect_timeout, context=self._tls_context())
            if proxy:
                client.set_tunnel(origin.host, origin.port, _proxy_login(proxy))
        else:
            client = http.client.HTTPConnection(host, port, timeout=self._connect_timeout)
        try:
            client.connect()
            return _Connection(client)
        except (ConnectionRefusedError, socket.gaierror, TimeoutError) as error:
            raise Transient(describe(error) + (f", at the proxy {proxy.origin.authority}" if proxy else "")) from None
        finally:
            client.close()

    def _take_idle(self, origin: Origin) -> _Connection | None:
        now = time.monotonic()
        if now > self._next_sweep:
            self._next_sweep = now + _IDLE_SECONDS / 4
            # Dropping a connection ends it. One that is given back meanwhile may go too, which does no harm.
            self._idle = {
                each: idle for each, idle in self._idle.copy().items() if _drop_old(idle, now - _IDLE_SECONDS)
            }
        try:
            return self._idle[origin].pop()
        except LookupError:
            return None

    def _keep_idle(self, origin: Origin, connection: _Connection) -> None:
        connection.idle_since = time.monotonic()
        self._idle.setdefault(origin, deque(maxlen=self._most_idle)).append(connection)


def _drop_old(idle: deque[_Connection], oldest: float) -> bool:
    """Whether any are left."""
    try:
        while idle[0].idle_since < oldest:
            idle.popleft()
    except IndexError:
        return False
    return True


def _proxy_login(proxy: Address) -> dict[str, str]:
    return {"Proxy-Authorization": proxy.login} if proxy.login else {}
