"""Web servers and proxies that keep to the standards, each in its own way."""

import base64
import contextlib
import gzip
import itertools
import re
import select
import socket
import socketserver
import threading

import pytest

import shardflow as sf
from shardflow.storage.store import Storage
from tests.support.data import flat, ids, numbered
from tests.support.minio import free_port
from tests.support.servers import Files, Refuse
from tests.support.storage import epoch, is_read_of_shard, on_shards, sound_batches

both_ways = pytest.mark.parametrize("index", ["auto", False])
both_clients = pytest.mark.parametrize("options", [{}, {"cookies": {"a": "b"}}], ids=["direct", "aiohttp"])
SHARDS = "/shard-00000{0..3}.tar"
ENCODED = {"Content-Encoding": "gzip"}
ALL = list(range(120))


def numbers(source, **options):
    return sorted(flat(list(ids(source, retry_deadline=5, **options))))


class Changing(Files):
    """`change(request, status, headers, data)` gives the answer."""

    def __init__(self, folder, change, **options):
        super().__init__(folder, **options)
        self._change = change

    def answer(self, request, body):
        status, headers, parts = super().answer(request, body)
        if status == 404:
            return status, headers, parts
        status, headers, data = self._change(request, status, headers, b"".join(parts))
        return status, headers | {"Content-Length": len(data)}, [data]


@both_ways
def test_replicas_with_other_etags(folder, index):
    turns = itertools.count()
    with Changing(
        folder, lambda _, status, headers, data: (status, headers | {"ETag": f'"{next(turns) % 3}"'}, data)
    ) as web:
        assert epoch(web.url + SHARDS, index=index)[0] == sound_batches(folder, index)
        assert numbers(web.url + SHARDS, index=index, verify=False) == ALL


@both_ways
def test_two_versions_that_are_served_at_once_are_never_spliced(folder, index):
    turns = itertools.count()

    def differ(request, status, headers, data):
        turn = next(turns) % 2 if request.path.endswith(".tar") and is_rolling else 0
        return status, headers | {"ETag": f'"{turn}"'}, data.replace(b"\x1d" * 99, b"\0" * 99) if turn else data

    is_rolling = False
    with Changing(folder, differ) as web:
        pipe = sf.shards(web.url + "/shard-00000{0..0}.tar", index=index, block_size="64KiB", errors="skip")
        assert len(list(pipe)) == 30
        is_rolling = True
        for cuts in range(4):
            web.fault = on_shards(*["cut"] * cuts)
            assert sorted(sample["bin"] for sample in pipe) == [bytes([i]) * 20_000 for i in range(30)]


def test_a_shard_that_is_replaced_in_part_is_not_taken_for_bad_samples(tmp_path):
    numbered(tmp_path / "a", 10, txt=lambda i: "old")
    changed = numbered(tmp_path / "b", 10, txt=lambda i: "new" if i == 7 else "old")
    with Files(tmp_path) as web:
        pipe = sf.shards(f"{web.url}/a", errors="skip")
        assert len(list(pipe)) == 10
        (changed / "shard-000000.tar").replace(tmp_path / "a/shard-000000.tar")
        with pytest.raises(sf.ShardflowError, match="changed while"):
            list(pipe)


def test_early_hints_are_not_the_answer(folder):
    with Files(folder) as web:
        web.fault = lambda request: request.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n") and None
        assert numbers(web.url) == numbers(web.url + SHARDS, index=False) == ALL


@pytest.mark.parametrize("sent", [b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 206 Partial\r\nContent-Ra"])
def test_headers_that_break_off_are_asked_for_again(folder, sent, no_hedges):
    def break_off(request):
        if len(web.requests) == 1:
            request.wfile.write(sent)
            request.connection.shutdown(socket.SHUT_WR)

    with Files(folder) as web:
        web.fault = break_off
        assert Storage().read(f"{web.url}/shardflow.json", sf.Limits()) == (folder / "shardflow.json").read_bytes()


def test_chunks_before_a_break_are_kept(folder):
    class Breaking(Files):
        def answer(self, request, body):
            status, headers, parts = super().answer(request, body)
            if not is_read_of_shard(request):
                return status, headers, parts
            (data,) = parts
            del headers["Content-Length"]
            request.close_connection = True
            return status, headers | {"Transfer-Encoding": "chunked"}, [b"%x\r\n%s" % (len(data), data[:200_000])]

    with Breaking(folder) as web:
        assert numbers(web.url + SHARDS, index=False) == ALL


def test_parts_of_an_object_of_unknown_size(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(250)))

    def cap(request, status, headers, data):
        start = int(request.headers["Range"][6:].partition("-")[0])
        span = {"Content-Range": f"bytes {start}-{start + len(data[:100]) - 1}/*"} if data else {}
        return status, span, data[:100]

    with Changing(tmp_path, cap) as web:
        assert Storage().read(f"{web.url}/a", sf.Limits()) == bytes(range(250))


def test_a_table_that_is_served_with_gzip(tmp_path):
    for name in ("t.jsonl", "t.jsonl.gz"):
        (tmp_path / name).write_bytes(gzip.compress(b'{"txt": "a"}\n' * 50))
        with Changing(tmp_path, lambda _, status, headers, data: (status, headers | ENCODED, data)) as web:
            sf.write(f"{web.url}/{name}", tmp_path / f"{name}-shards")
        assert len(sf.shards(tmp_path / f"{name}-shards")) == 50


@pytest.mark.parametrize("fate", ["dies", "expires into a page"])
def test_a_redirect_that_has_gone_bad_is_asked_for_again(folder, fate):
    with Files(folder) as front, Files(folder) as first, Files(folder) as second:
        mirrors = [first]
        front.fault = lambda request: Refuse(302, headers={"Location": mirrors[-1].url + request.path})
        pipe = ids(front.url, retry_deadline=5)
        assert len(list(pipe)) == 120
        mirrors.append(second)
        first.fault = lambda request: request.connection.shutdown(socket.SHUT_RDWR) if fate == "dies" else 200
        assert len(list(pipe)) == 120


@pytest.mark.parametrize("character", "/?#")
def test_a_password_that_is_not_escaped_stays_secret(folder, monkeypatch, character):
    with Files(folder) as web:
        login = web.url.replace("//", f"//user:hunter{character}hunter@")
        with pytest.raises(sf.ShardflowError, match="escape") as in_url:
            sf.shards(login + "/a.tar")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", login)
        with pytest.raises(sf.ShardflowError, match="escape") as in_proxy:
            sf.shards(web.url)
    assert "hunter" not in f"{in_url.value} {in_proxy.value}"


@both_ways
@pytest.mark.parametrize("status", [200, 206])
def test_a_server_may_send_less_than_was_asked_for(folder, index, status):
    def cap(request, _, headers, data):
        start, size = map(int, re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers["Content-Range"]).groups())
        data = data[:50_000]
        return status, headers | {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{size}"}, data

    with Changing(folder, cap) as web:
        batches, stats = epoch(web.url + SHARDS, index=index)
    assert batches == sound_batches(folder, index) and not stats["retries"]


def test_a_manifest_and_indexes_stored_with_gzip(folder, tmp_path):
    for path in folder.iterdir():
        (tmp_path / path.name).write_bytes(
            path.read_bytes() if path.suffix == ".tar" else gzip.compress(path.read_bytes())
        )

    def encode(request, status, headers, data):
        return status, headers | ({} if request.path.endswith(".tar") else {"Content-Encoding": "gzip"}), data

    with Changing(tmp_path, encode) as web:
        assert numbers(web.url) == ALL
        (tmp_path / "shardflow.json").write_bytes(gzip.compress(b" " * (40 << 20)))
        with pytest.raises(sf.ShardflowError, match="index"):
            sf.shards(web.url, limits=sf.Limits(index="1MiB"))
        (tmp_path / "shardflow.json").write_bytes(b"{}")
        with pytest.raises(sf.ShardflowError, match="says gzip"):
            sf.shards(web.url)


@pytest.mark.parametrize("stated", ["bytes */123", "bytes", "bytes 9-1/123", "pages 1-2", ""])
def test_a_part_that_does_not_say_which_it_is(folder, stated):
    def misstate(request, status, headers, data):
        return 206, headers | {"Content-Range": stated}, data

    with Changing(folder, misstate) as web, pytest.raises(sf.ShardflowError, match="without saying which"):
        sf.shards(web.url)


def test_chunks_and_answers_that_end_with_their_connection(folder):
    class Unsized(Files):
        def answer(self, request, body):
            status, headers, parts = super().answer(request, body)
            del headers["Content-Length"]
            if len(self.requests) % 2:
                request.close_connection = True
                return status, headers, parts
            chunks = [b"%x\r\n%s\r\n" % (len(part), part) for part in [*filter(None, parts), b""]]
            return status, headers | {"Transfer-Encoding": "chunked"}, chunks

    for ranges in (True, False):
        with Unsized(folder, ranges) as web:
            assert numbers(web.url + SHARDS) == ALL


def test_connections_are_used_again_and_may_be_dropped_while_idle(folder, no_hedges):
    ports = []
    with Files(folder) as web:
        web.fault = lambda request: ports.append((request.client_address[1], request.connection))
        storage = Storage()
        for turn in range(6):
            assert len(storage.read_range(f"{web.url}/shard-000000.tar", 0, 100_000)) == 100_000
            if turn == 2:
                ports[-1][1].shutdown(socket.SHUT_RDWR)
    assert len({port for port, _ in ports}) == 2 and not storage.counts["retries"]


def test_a_redirect_is_followed_once_and_takes_no_secret_along(folder, no_hedges):
    seen = []
    with Files(folder) as cdn, Files(folder) as front:
        cdn.fault = lambda request: seen.append(dict(request.headers))
        front.fault = lambda request: Refuse(302, headers={"Location": f"{cdn.url}{request.path}?sig=a%2Fb~"})
        options = {"headers": {"Authorization": "Bearer secret", "X-Team": "ours"}}
        assert epoch(front.url, storage_options=options)[0] == sound_batches(folder)
        assert sum(path.endswith(".tar") for _, path in front.requests) == 4
        assert all(path.endswith("?sig=a%2Fb~") for _, path in cdn.requests)
        assert all("Authorization" not in headers and headers["X-Team"] == "ours" for headers in seen)
        front.fault = lambda request: Refuse(302, headers={"Location": request.path})
        with pytest.raises(sf.ShardflowError, match="too many redirects"):
            sf.shards(front.url)
        front.fault = lambda request: Refuse(302, headers={"Location": f"file://{folder}/shardflow.json"})
        with pytest.raises(sf.ShardflowError, match="bad address"):
            sf.shards(front.url)


def test_logins_and_cookies(folder):
    def wants_both(request):
        if request.headers["Authorization"] != "Basic " + base64.b64encode(b"us@er:pass").decode():
            return 401
        if request.headers["Cookie"] != "session=1":
            return Refuse(302, headers={"Set-Cookie": "session=1; Path=/", "Location": request.path})

    with Files(folder) as web:
        web.fault = wants_both
        assert numbers(web.url.replace("//", "//us%40er:pass@")) == ALL


def test_options_of_aiohttp_apply(folder, tls, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with Files(folder, tls=tls) as web:
        with pytest.raises(sf.ShardflowError, match=r"CERTIFICATE.*SSL_CERT_FILE"):
            sf.shards(web.url)
        web.fault = lambda request: None if request.headers["X-Team"] == "ours" else 403
        assert numbers(web.url, storage_options={"ssl": False, "client_kwargs": {"headers": {"X-Team": "ours"}}}) == ALL


@both_clients
def test_a_header_stays_text(folder, options):
    with Files(folder) as web:
        with pytest.raises(sf.ShardflowError) as caught:
            sf.shards(web.url, storage_options=options | {"headers": {"X-Key": "hunter2\r\nX-Other: 1"}})
        assert not web.requests and "hunter2" not in str(caught.value)


@both_clients
def test_http_proxy(folder, monkeypatch, options):
    hidden = f"http://127.0.0.1:{free_port()}"
    with Files(folder) as proxy, Files(folder) as web:
        proxy.fault = lambda request: None if request.headers["Proxy-Authorization"] == "Basic dTpw" else 407
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.url)
        with pytest.raises(sf.ShardflowError, match="proxy wants a login"):
            sf.shards(hidden, storage_options=options)
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//u:p@"))
        assert numbers(hidden, storage_options=options) == ALL
        assert all(path.startswith(hidden) for _, path in proxy.requests)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert numbers(web.url, storage_options=options) == ALL and web.requests
        proxy.requests.clear()
        monkeypatch.setenv("no_proxy", "example.test, 127.0.0.0/8")
        assert numbers(web.url, storage_options=options) == ALL
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.url.replace("http", "socks5"))
        assert numbers(web.url, storage_options=options) == ALL and not proxy.requests


@contextlib.contextmanager
def tunnel_to(port):
    """A proxy that leads every CONNECT to one port of ours."""

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as onward:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {onward: self.connection, self.connection: onward}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_https_proxy(folder, tls, monkeypatch):
    with Files(folder, tls=tls) as web, tunnel_to(web.port) as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("https_proxy", proxy)
        assert numbers(f"https://127.0.0.1:{free_port()}") == ALL


def test_an_answer_that_is_not_http(folder):
    def babble(request):
        if is_read_of_shard(request):
            request.wfile.write(b"SSH-2.0\r\n")

    with Files(folder) as web:
        web.fault = babble
        with pytest.raises(sf.ShardflowError, match=r"gave up.*BadStatusLine"):
            list(sf.shards(web.url, retry_deadline=0.2))
