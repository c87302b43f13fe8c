"""Loopback HTTP servers that can be told to misbehave: a relay to another server, and a file server."""

import contextlib
import http.client
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Refuse(NamedTuple):
    """A fault that takes the place of the answer."""

    status: int
    code: str = "InternalError"  # as S3 gives it
    headers: dict | None = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self):
        owner = self.server.owner
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        owner.requests.append((self.command, self.path))
        fault = owner.fault(self) or None
        time.sleep(owner.latency)
        if isinstance(fault, (int, tuple)):
            status, code, headers = Refuse(*fault) if isinstance(fault, tuple) else Refuse(fault)
            text = f"<Error><Code>{code}</Code></Error>".encode()
            return self.send(status, {"Content-Length": len(text), **(headers or {})}, [text], None)
        if fault == "mute":
            owner.closed.wait(60)
        with owner.respond(self, body) as (status, headers, parts):
            self.send(status, headers, parts, fault)

    def send(self, status, headers, parts, fault):
        owner = self.server.owner
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        sent, started = 0, time.monotonic()
        most = int(headers.get("Content-Length", 0)) // 2 if fault else None
        if fault == "drip":
            return self.drip(b"".join(parts))
        for part in parts if self.command != "HEAD" else ():
            part = part if most is None else part[: most - sent]
            owner.sent.append((self.path, len(part)))
            self.wfile.write(part)
            sent += len(part)
            if owner.rate:
                time.sleep(max(0, started + sent / owner.rate - time.monotonic()))
            if sent == most:
                owner.closed.wait(30 if fault == "stall" else 0)
                self.close_connection = True
                return

    def drip(self, data):
        for at in range(len(data)):
            self.wfile.write(data[at : at + 1])
            if self.server.owner.closed.wait(0.02):
                return

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


class Quiet(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        pass  # clients hang up, and so does the server behind a relay


class _Server:
    """`fault(request)` gives None, a status, a `Refuse`, or one of these words.

    "cut" and "stall" come half way through the body, "drip" sends it byte by byte, and "mute" sends nothing at all.
    """

    def __init__(self, latency=0.0, rate=None, tls=None):
        self.fault, self.latency, self.rate = lambda request: None, latency, rate
        self.requests, self.sent, self.closed = [], [], threading.Event()
        self._server = Quiet(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)
        self.port = self._server.server_port
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def bytes_sent(self, pattern=""):
        return sum(size for path, size in self.sent if re.search(pattern, path))


class Relay(_Server):
    def __init__(self, port, **options):
        super().__init__(**options)
        self._port = port

    @contextlib.contextmanager
    def respond(self, request, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            headers = {name: value for name, value in request.headers.items() if name != "Expect"}
            connection.request(request.command, request.path, body or None, headers)
            response = connection.getresponse()
            headers, parts = dict(response.getheaders()), iter(lambda: response.read(1 << 18), b"")
            if headers.pop("Transfer-Encoding", None):
                parts = [response.read()]
                headers["Content-Length"] = len(parts[0])
            yield response.status, headers, parts


class Files(_Server):
    def __init__(self, folder, ranges=True, **options):
        super().__init__(**options)
        self._folder, self._ranges = Path(folder), ranges

    @contextlib.contextmanager
    def respond(self, request, body):
        yield self.answer(request, body)

    def answer(self, request, body):
        return self.file(request, self._folder / unquote(urlsplit(request.path).path).lstrip("/"))

    def file(self, request, path):
        if not path.is_file():
            return 404, {"Content-Length": 0}, []
        data, status, headers = path.read_bytes(), 200, {"ETag": f'"{path.stat().st_mtime_ns}"'}
        if self._ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            start, size = int(match[1]), len(data)
            data = data[start : int(match[2] or size) + 1]
            status, span = (206, f"{start}-{start + len(data) - 1}") if data else (416, "*")
            headers["Content-Range"] = f"bytes {span}/{size}"
        return status, headers | {"Content-Length": len(data)}, [data]
