"""Loopback HTTP servers that can be told to misbehave: a relay to another server, and a file server."""

import contextlib
import http.client
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self):
        owner = self.server.owner
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        owner.requests.append((self.command, self.path))
        fault = owner.fault(self)
        time.sleep(owner.latency)
        if isinstance(fault, (int, tuple)):
            status, code = fault if isinstance(fault, tuple) else (fault, "InternalError")
            text = f"<Error><Code>{code}</Code></Error>".encode()
            return self.send(status, {"Content-Length": len(text)}, [text], None)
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

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


class _Quiet(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        pass  # clients hang up, and so does the server behind a relay


class _Server:
    """`fault(request)` gives None, "cut" or "stall" (half way through the body), a status, or (status, S3 code)."""

    def __init__(self, latency=0.0, rate=None):
        self.fault, self.latency, self.rate = lambda request: None, latency, rate
        self.requests, self.sent, self.closed = [], [], threading.Event()
        self._server = _Quiet(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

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
    def __init__(self, folder, ranges=True):
        super().__init__()
        self._folder, self._ranges = Path(folder), ranges

    @contextlib.contextmanager
    def respond(self, request, body):
        path = self._folder / unquote(request.path.partition("?")[0]).lstrip("/")
        if not path.is_file():
            yield 404, {"Content-Length": 0}, []
            return
        data, status, headers = path.read_bytes(), 200, {"ETag": f'"{path.stat().st_mtime_ns}"'}
        if self._ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            start, size = int(match[1]), len(data)
            data = data[start : int(match[2] or size) + 1]
            status, span = (206, f"{start}-{start + len(data) - 1}") if data else (416, "*")
            headers["Content-Range"] = f"bytes {span}/{size}"
        yield status, headers | {"Content-Length": len(data)}, [data]
